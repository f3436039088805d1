"""The soft cap that some pretrained models put on their logits (Gemma Team, 2024): cap · tanh(a / cap)."""

from torch import Tensor


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    """A cap of 0 is none."""
    return cap * (logits / cap).tanh() if cap else logits
