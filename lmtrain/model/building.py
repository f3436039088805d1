"""From an architecture to its model."""

from collections.abc import Mapping
from typing import Any

from lmtrain.config.schema import Architecture
from lmtrain.model import LanguageModel
from lmtrain.runtime.errors import InputError
from lmtrain.stats.corpus import Corpus


def build_model(architecture: Architecture, corpus: Corpus, saved: Mapping[str, Any] | None = None) -> LanguageModel:
    """`saved` are the weights that the caller will load into it, if any."""
    if architecture.encoder.name != "hf":
        return LanguageModel(architecture, corpus)
    from lmtrain.model.hf import assembly
    from lmtrain.model.hf.encoder import BLUEPRINT

    if saved is None:
        return assembly.new_model(architecture, corpus)
    if BLUEPRINT not in saved:
        raise InputError("the weights are not those of a transformers model")
    return assembly.restored_model(architecture, corpus, saved[BLUEPRINT])
