"""The fused CPU loss of copying. It computes only the band of scores that the windows cover.

Keys lie along the text, so every loop runs over a window's neighbouring positions and vectorises. One pass over a
token leaves its loss and all its gradients. Threads take whole sequences, so results don't depend on their number.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lmtrain.copying.window import Window
from lmtrain.numerics import jit
from lmtrain.numerics.jit import add_scaled, add_scaled4, dot4
from lmtrain.numerics.limits import first_order


@jit.inner
def _errors(scores: np.ndarray, ids: np.ndarray, target: int, sentinel: float, from_head: float) -> tuple[float, ...]:
    """Turns a window's scores into their gradients. Returns (the loss, the sentinel's gradient, the head's share)."""
    top = max(jit.greatest(scores), np.float32(sentinel))
    total, copied = float(jit.exp_below(scores, top)), np.float32(0)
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
def _sequence(b: int, given: tuple[np.ndarray, ...], found: tuple[np.ndarray, ...], scratch: np.ndarray) -> None:
    queries, sentinel, all_keys, ids, by_distance, target, from_head = given
    loss, share, grad_queries, grad_sentinel, all_grad_keys, grad_distance = found
    keys, grad_keys, steps = all_keys[b], all_grad_keys[b], target.shape[1]
    past = keys.shape[1] - steps
    for t in range(steps):
        if target[b, t] < 0:
            continue
        stop, q = past + t + 1, queries[b, t]
        size = min(stop, len(by_distance))
        first, scores, biases = stop - size, scratch[:size], by_distance[len(by_distance) - size :]
        for j in range(size):
            scores[j] = biases[j]
        for k in range(0, len(q), 4):
            rows = keys[k, first:], keys[k + 1, first:], keys[k + 2, first:], keys[k + 3, first:]
            add_scaled4(scores, (q[k], q[k + 1], q[k + 2], q[k + 3]), rows)
        loss[b, t], grad_sentinel[b, t], share[b, t] = _errors(
            scores, ids[b, first:], np.int32(target[b, t]), float(sentinel[b, t]), float(from_head[b, t])
        )
        add_scaled(grad_distance[b, len(by_distance) - size :], np.float32(1), scores)
        out = grad_queries[b, t]
        for k in range(0, len(q), 4):
            rows = keys[k, first:], keys[k + 1, first:], keys[k + 2, first:], keys[k + 3, first:]
            out[k], out[k + 1], out[k + 2], out[k + 3] = dot4(rows, scores)
        for j in range(max(first, past), stop):
            error, out = scores[j - first], grad_keys[j - past]
            for k in range(len(q)):
                out[k] += error * q[k]


@jit.parallel
def _batch(given: tuple[np.ndarray, ...], found: tuple[np.ndarray, ...], scratch: np.ndarray) -> None:
    for thread in prange(len(scratch)):
        for b in range(thread, len(given[0]), len(scratch)):
            _sequence(b, given, found, scratch[thread])


class _CopyLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        queries, sentinel, keys, past_keys, ids, by_distance, target, from_head = tensors
        given = queries, sentinel, torch.cat([past_keys, keys], 2), ids.int(), by_distance, target, from_head
        shapes = target.shape, target.shape, queries.shape, target.shape, queries.shape, (len(ids), len(by_distance))
        found = loss, share, *ctx.gradients = [queries.new_zeros(shape) for shape in shapes]
        scratch = np.empty((jit.threads(), len(by_distance) + 16), np.float32)  # so that threads share no cache line
        _batch(tuple(map(jit.array, given)), tuple(map(jit.array, found)), scratch)
        ctx.mark_non_differentiable(share)
        return loss.sum(), share

    @staticmethod
    @first_order
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        queries, sentinel, keys, by_distance = (gradient * scale for gradient in ctx.gradients)
        return queries, sentinel, keys.mT, None, None, by_distance.sum(0), None, None


def fused_loss(window: Window, target: Tensor, from_head: Tensor) -> tuple[Tensor, Tensor]:
    """`reference_loss`, for float32 on a CPU and keys whose width is a multiple of 4."""
    return _CopyLoss.apply(*window, target, from_head)
