"""The floating-point operations of training (Kaplan et al., 2020).

    flops per token = 6 · (the weights that a token multiplies + the multiply-adds of its attention)

A multiply-add is 2 operations, and the backward pass has two products for each one of the forward pass. Lookups,
biases, norms, nonlinearities, the optimizer, padding and recomputation aren't counted.
"""

from lmtrain.config.schema import DataConfig
from lmtrain.model.copying.pointer import Pointer
from lmtrain.model.language_model import LanguageModel

_FLOPS_PER_MULTIPLY_ADD = 6


def flops_per_token(model: LanguageModel, data: DataConfig) -> int:
    """For an average token of the training text, as if one process computed the whole batch."""
    multiply_adds = (
        model.embedding.multiply_adds_per_token(model.head.word_counts().unigram)
        + model.encoder.multiply_adds_per_token(data.seq_len)
        + model.head.multiply_adds_per_token(data.batch_size * data.seq_len)
        + (_copying_multiply_adds(model.pointer) if model.pointer else 0)
    )
    return round(_FLOPS_PER_MULTIPLY_ADD * multiply_adds)


def _copying_multiply_adds(pointer: Pointer) -> int:
    """The projections, and one query against the window's keys. Copying has no values to sum."""
    projections = sum(param.numel() for param in pointer.parameters() if param.dim() == 2)
    return projections + pointer.size * pointer.width
