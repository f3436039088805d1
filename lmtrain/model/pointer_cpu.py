"""The fused CPU loss of copying. It computes only the band of scores that the windows cover.

BLAS scores a block of positions against the keys that it can reach. One pass over each window then leaves its loss,
and turns its scores into their gradients, so the forward pass also finishes the backward one. Threads take whole
sequences, and results don't depend on their number.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lmtrain.model.pointer import Window
from lmtrain.runtime import jit
from lmtrain.runtime.limits import first_order
from lmtrain.sparse import buffers

_BLOCK = 64  # positions. Each is scored against up to this many keys outside its window


@jit.inner
def _errors(scores: np.ndarray, ids: np.ndarray, target: np.int32, sentinel: float, from_head: float) -> Any:
    """Turns a window's scores into their gradients. Returns (the loss, the sentinel's gradient, the head's share)."""
    top = max(jit.greatest(scores), np.float32(sentinel))
    total, copied = np.float64(jit.exp_below(scores, top)), np.float32(0)
    for j in range(len(scores)):
        copied += scores[j] if ids[j] == target else np.float32(0)
    gate, generated = math.exp(sentinel - top), sentinel - top + from_head
    total += gate
    log_mass = math.log(copied + math.exp(generated)) if copied > 0 else generated
    miss = np.float32(1 / total)
    hit = np.float32(miss - math.exp(-log_mass)) if copied > 0 else miss
    for j in range(len(scores)):
        scores[j] *= hit if ids[j] == target else miss
    share = math.exp(generated - log_mass)
    return math.log(total) - log_mass, gate / total - share, share


@jit.inner
def _sequence(
    b: int, start: int, scores: np.ndarray, given: tuple[np.ndarray, ...], found: tuple[np.ndarray, ...]
) -> None:
    """`scores` [block, reach] are those of the positions from `start`, and end with the block's own keys."""
    (sentinel, ids, by_distance, target, from_head), (loss, share, grad_sentinel, grad_distance) = given, found
    (block, reach), past = scores.shape, ids.shape[1] - target.shape[1]
    for i in range(block):
        t, row, stop = start + i, scores[i], reach - block + i + 1
        size = min(stop, len(by_distance)) if target[b, t] >= 0 else 0
        band, nearest = row[stop - size : stop], len(by_distance) - size
        for outside in (row[: stop - size], row[stop:]):
            for j in range(len(outside)):
                outside[j] = 0
        if size:
            jit.add_scaled(band, np.float32(1), by_distance[nearest:])
            held, logits = ids[b, past + t + 1 - size :], (np.float64(sentinel[b, t]), np.float64(from_head[b, t]))
            loss[b, t], grad_sentinel[b, t], share[b, t] = _errors(band, held, np.int32(target[b, t]), *logits)
            jit.add_scaled(grad_distance[b, nearest:], np.float32(1), band)


@jit.parallel
def _band(start: int, scores: np.ndarray, given: Any, found: Any, threads: int) -> None:
    for thread in prange(threads):
        for b in range(len(scores) * thread // threads, len(scores) * (thread + 1) // threads):
            _sequence(b, start, scores[b], given, found)


class _CopyLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        queries, sentinel, _, keys, ids, by_distance, target, from_head = tensors
        (batch, steps), size = target.shape, len(by_distance)
        past, grad_queries, grad_keys = ids.shape[1] - steps, [], queries.new_zeros(queries.shape)
        (loss, share, grad_sentinel), grad_distance = queries.new_zeros(3, batch, steps), queries.new_zeros(batch, size)
        given = tuple(map(jit.array, (sentinel, ids.int(), by_distance, target, from_head)))
        found = tuple(map(jit.array, (loss, share, grad_sentinel, grad_distance)))
        for start in range(0, steps, _BLOCK):
            block = queries[:, start : start + _BLOCK]
            first, stop = max(0, past + start + 1 - size), past + start + block.shape[1]
            reached, errors = keys[:, first:stop], buffers.empty(batch, block.shape[1], stop - first)
            _band(start, torch.bmm(block, reached.mT, out=errors).numpy(), given, found, jit.threads())
            grad_queries.append(errors @ reached)
            own = max(first, past)
            grad_keys[:, own - past : stop - past] += errors[..., own - first :].mT @ block
        ctx.gradients = torch.cat(grad_queries, 1), grad_sentinel, grad_keys, grad_distance.sum(0)
        ctx.mark_non_differentiable(share := share.clone())
        return loss.sum(), share

    @staticmethod
    @first_order
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        queries, sentinel, keys, by_distance = (gradient * scale for gradient in ctx.gradients)
        return queries, sentinel, keys, None, None, by_distance, None, None


def fused_loss(window: Window, target: Tensor, from_head: Tensor) -> tuple[Tensor, Tensor]:
    """`reference_loss`, for float32 on a CPU."""
    return _CopyLoss.apply(*window, target, from_head)
