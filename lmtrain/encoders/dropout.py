"""Dropout for CPUs. The mask is a hash of (seed, position), so it is computed in parallel and never stored."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional as F

from lmtrain.runtime import jit
from lmtrain.runtime.limits import operator


@jit.inner
def _mask_range(x: np.ndarray, out: np.ndarray, offset: int, seed: int, p: float) -> None:
    threshold = np.uint32(p * 2**32)
    scale = np.float32(1 / (1 - p))
    low = np.uint32(seed + offset)
    high = np.uint32(seed >> 32)
    for j in range(len(x)):
        # MurmurHash3's finaliser, with half of the seed mixed in midway so that streams don't overlap.
        bits = np.uint32(low + np.uint32(j))
        bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
        bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13)) ^ high) * np.uint32(0xC2B2AE35))
        bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
        out[j] = x[j] * (scale if bits >= threshold else np.float32(0))


@jit.parallel
def _mask(x: np.ndarray, out: np.ndarray, seed: int, p: float, threads: int) -> None:
    for thread in prange(threads):
        start = len(x) * thread // threads
        stop = len(x) * (thread + 1) // threads
        _mask_range(x[start:stop], out[start:stop], start, seed, p)


@operator("dropout", shapes=lambda x, *_: x.new_empty(x.shape))
def _masked(x: Tensor, p: float, seed: Tensor) -> Tensor:
    """Compiled graphs call this too, since their own random numbers would double a small transformer's time."""
    out = x.new_empty(x.shape, dtype=torch.float32)
    _mask(jit.array(x.float()).reshape(-1), out.numpy().reshape(-1), int(seed), p, jit.threads())
    return out.to(x.dtype)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, seed: Tensor) -> Tensor:
        ctx.p = p
        ctx.save_for_backward(seed)
        return _masked(x, p, seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(grad, ctx.p, *ctx.saved_tensors), None, None


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    if not training or p == 0:
        return x
    if not x.is_cpu or x.dtype == torch.float64:
        return F.dropout(x, p)
    return _Dropout.apply(x, p, torch.randint(2**62, ()))
