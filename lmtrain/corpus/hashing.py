"""The hash of word n-grams. It is part of the stored formats: saved weights mean nothing under another one."""

import torch
from torch import Tensor

_MULTIPLIERS = [pow(0x5851F42D4C957F2D, power, 1 << 63) for power in range(1, 10)]  # all odd


def multipliers() -> Tensor:
    return torch.tensor(_MULTIPLIERS, device="cpu")


def history_hashes(history: Tensor, on_device: Tensor | None = None) -> Tensor:
    """[N, n] for the last 1..n ids of `history` [N, n]. Away from the host, pass the `multipliers()` that lie there."""
    factors = multipliers() if on_device is None else on_device
    hashed = ((history.flip(1) + 1) * factors[: history.shape[1]]).cumsum(1)
    return ((hashed ^ (hashed >> 31)) * factors[-1]) >> 16
