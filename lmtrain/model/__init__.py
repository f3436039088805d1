"""The language model: it reads tokens and a state, and returns a distribution at each position."""

from lmtrain.model.language_model import LanguageModel, wants_sharding
from lmtrain.model.positions import Positions

__all__ = ["LanguageModel", "Positions", "wants_sharding"]
