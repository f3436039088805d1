"""The fused CPU loss of copying. It computes only the band of scores that the windows cover.

BLAS scores a block of positions against the keys that it can reach. One pass over each window then leaves its loss,
and turns its scores into their gradients, so the forward pass also finishes the backward one. Threads take whole
sequences, and results don't depend on their number.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lmtrain.model.pointer import Window
from lmtrain.runtime import jit
from lmtrain.runtime.limits import first_order
from lmtrain.sparse import buffers

_BLOCK = 64  # positions. Each is scored against up to this many keys outside its window
_SCAN = 64  # ids that are searched for a word at once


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
def _add_matches(scores: np.ndarray, ids: np.ndarray, gains: np.ndarray, places: np.ndarray) -> int:
    """Leaves the places that follow the latest word in `places`, and returns their number."""
    last, count = len(ids) - 1, 0
    word = ids[last]
    for start in range(0, last if len(gains) else 0, _SCAN):
        block, found = ids[start : min(start + _SCAN, last)], False
        for j in range(len(block)):  # this loop vectorises, and most blocks lack the word
            found |= block[j] == word
        for j in range(len(block) if found else 0):
            places[count] = start + j + 1
            count += block[j] == word
    for place in places[:count]:
        for length in range(_matched(ids, place, len(gains))):
            scores[place] += gains[length]
    return count


@jit.inner
def _matched(ids: np.ndarray, place: int, most: int) -> int:
    """How many of the words before `place` are the latest words."""
    length = 0
    while length < min(most, place) and ids[place - 1 - length] == ids[len(ids) - 1 - length]:
        length += 1
    return length


@jit.inner
def _sequence(b: int, start: int, scores: np.ndarray, given: Any, found: Any, places: np.ndarray) -> None:
    """`scores` [block, reach] are those of the positions from `start`, and end with the block's own keys."""
    sentinel, ids, by_distance, by_match, target, from_head = given
    loss, share, grad_sentinel, grad_distance, grad_match = found
    (block, reach), past = scores.shape, ids.shape[1] - target.shape[1]
    for i in range(block):
        t, row, stop = start + i, scores[i], reach - block + i + 1
        size = min(stop, len(by_distance)) if target[b, t] >= 0 else 0
        band, nearest = row[stop - size : stop], len(by_distance) - size
        for outside in (row[: stop - size], row[stop:]):
            for j in range(len(outside)):
                outside[j] = 0
        if not size:
            continue
        held = ids[b, past + t + 1 - size : past + t + 1]
        jit.add_scaled(band, np.float32(1), by_distance[nearest:])
        matches = _add_matches(band, held, by_match[b, t], places)
        logits = np.float64(sentinel[b, t]), np.float64(from_head[b, t])
        loss[b, t], grad_sentinel[b, t], share[b, t] = _errors(band, held, np.int32(target[b, t]), *logits)
        jit.add_scaled(grad_distance[b, nearest:], np.float32(1), band)
        for place in places[:matches]:
            for length in range(_matched(held, place, by_match.shape[2])):
                grad_match[b, t, length] += band[place]


@jit.parallel
def _band(start: int, scores: np.ndarray, given: Any, found: Any, threads: int) -> None:
    for thread in prange(threads):
        places = np.empty(scores.shape[2], np.int32)
        for b in range(len(scores) * thread // threads, len(scores) * (thread + 1) // threads):
            _sequence(b, start, scores[b], given, found, places)


class _Found(NamedTuple):
    """What the kernel leaves. The gradients are those of the summed loss."""

    losses: Tensor  # [B, T]
    shares: Tensor  # [B, T]
    grad_sentinel: Tensor  # [B, T]
    grad_distance: Tensor  # [B, W]
    grad_match: Tensor  # [B, T, M]

    @classmethod
    def zeros(cls, window: Window) -> "_Found":
        (batch, steps), size = window.sentinel.shape, len(window.by_distance)
        shapes = (batch, steps), (batch, steps), (batch, steps), (batch, size), window.by_match.shape
        return cls(*map(window.queries.new_zeros, shapes))


def _blocks(window: Window, target: Tensor, from_head: Tensor, found: _Found) -> Iterator[tuple[slice, slice, Tensor]]:
    """Fills `found`. Yields (some positions, the keys that they reach, the gradients of those scores)."""
    (batch, steps), size = target.shape, len(window.by_distance)
    past = window.ids.shape[1] - steps
    tensors = window.sentinel, window.ids.int(), window.by_distance, window.by_match, target, from_head
    given, results = tuple(map(jit.array, tensors)), tuple(map(jit.array, found))
    for start in range(0, steps, _BLOCK):
        block = slice(start, min(start + _BLOCK, steps))
        reach = slice(max(0, past + start + 1 - size), past + block.stop)
        errors = buffers.empty(batch, block.stop - start, reach.stop - reach.start)
        torch.bmm(window.queries[:, block], window.all_keys[:, reach].mT, out=errors)
        _band(start, errors.numpy(), given, results, jit.threads())
        yield block, reach, errors


class _CopyLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: Tensor, from_head: Tensor, *parts: Tensor) -> tuple[Tensor, Tensor]:
        window = Window(*parts)
        found, past = _Found.zeros(window), window.ids.shape[1] - target.shape[1]
        grad_queries, grad_keys = [], window.keys.new_zeros(window.keys.shape)
        for block, reach, errors in _blocks(window, target, from_head, found):
            grad_queries.append(errors @ window.all_keys[:, reach])
            own = max(reach.start, past)  # earlier batches' keys have no gradient
            grad_keys[:, own - past : block.stop] += errors[..., own - reach.start :].mT @ window.queries[:, block]
        of_projection = torch.cat(grad_queries, 1), found.grad_sentinel, grad_keys
        ctx.gradients = *of_projection, found.grad_distance.sum(0), found.grad_match
        ctx.mark_non_differentiable(found.shares)
        return found.losses.sum(), found.shares

    @staticmethod
    @first_order
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        queries, sentinel, keys, by_distance, by_match = (gradient * scale for gradient in ctx.gradients)
        return None, None, queries, sentinel, keys, None, None, by_distance, by_match


def fused_log_prob(window: Window, target: Tensor, from_head: Tensor) -> Tensor:
    """[B, T] the mixture's log-probabilities, without a gradient. An ignored target gets 0."""
    found = _Found.zeros(window)
    for _ in _blocks(window, target, from_head, found):
        pass
    return -found.losses


def fused_loss(window: Window, target: Tensor, from_head: Tensor) -> tuple[Tensor, Tensor]:
    """`reference_loss`, for float32 on a CPU."""
    return _CopyLoss.apply(target, from_head, *window)
