"""The fused CPU loss of copying. It computes only the band of scores that the windows cover.

A thread takes a whole sequence, and scores a block of its positions against the keys that they can reach. One pass
over each window then leaves its loss, and turns its scores into their gradients, so the forward pass also finishes the
backward one. The scores never leave the thread's cache, and results don't depend on the number of threads.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lmtrain.model.copying.attention import Window
from lmtrain.runtime import jit
from lmtrain.runtime.limits import first_order
from lmtrain.runtime.tiles import matmul, transpose

_BLOCK = 32  # positions. Each is scored against up to this many keys outside its window
_BUCKETS = 4096


@jit.inner
def _score_gradients(scores: np.ndarray, ids: np.ndarray, target: np.int32, sentinel: float, from_head: float) -> Any:
    """Turns a window's scores into their gradients. Returns (the loss, the sentinel's gradient, the head's share)."""
    top = max(jit.greatest(scores), np.float32(sentinel))
    total = np.float64(jit.shifted_exp(scores, top))
    copied = np.float32(0)
    for j in range(len(scores)):
        copied += scores[j] if ids[j] == target else np.float32(0)
    gate = math.exp(sentinel - top)
    generated = sentinel - top + from_head
    total += gate
    log_mass = math.log(copied + math.exp(generated)) if copied > 0 else generated
    miss = np.float32(1 / total)
    hit = np.float32(miss - math.exp(-log_mass)) if copied > 0 else miss
    for j in range(len(scores)):
        scores[j] *= hit if ids[j] == target else miss
    share = math.exp(generated - log_mass)
    return math.log(total) - log_mass, gate / total - share, share


@jit.inner
def _link(ids: np.ndarray, back: np.ndarray, latest: np.ndarray) -> None:
    """Chains equal ids: `back` gets the distance from each position to the previous one in the same hash bucket."""
    latest[:] = -len(ids)
    for place, word in enumerate(ids):
        bucket = jit.at(word) % jit.at(_BUCKETS)
        back[place] = place - latest[bucket]
        latest[bucket] = place


@jit.inner
def _find_matches(ids: np.ndarray, back: np.ndarray, longest: int, matches: np.ndarray) -> int:
    """Fills `matches` with (position, match length) after each earlier copy of the last token. Returns the count."""
    last = len(ids) - 1
    count = 0
    place = last - back[last]
    while place >= 0 and longest:
        length = 0
        while length < min(longest, place + 1) and ids[place - length] == ids[last - length]:
            length += 1
        matches[count, 0] = place + 1
        matches[count, 1] = length
        place = place - back[place]
        count = count + (length > 0)
    return count


class _Inputs(NamedTuple):
    queries: np.ndarray
    sentinel: np.ndarray
    keys: np.ndarray  # those of earlier batches too
    ids: np.ndarray
    by_distance: np.ndarray
    by_match: np.ndarray
    reach: np.ndarray
    target: np.ndarray
    from_head: np.ndarray


class _Outputs(NamedTuple):
    """The kernel's outputs. The gradients are those of the summed loss."""

    losses: np.ndarray  # [B, T]
    shares: np.ndarray  # [B, T]
    grad_queries: np.ndarray  # [B, T, K]
    grad_sentinel: np.ndarray  # [B, T]
    grad_keys: np.ndarray  # [B, T, K]
    grad_distance: np.ndarray  # [B, W]
    grad_match: np.ndarray  # [B, T, M]


class _Scratch(NamedTuple):
    """One thread's working arrays."""

    columns: np.ndarray  # [K, P + T] the keys
    scores: np.ndarray  # [block, reach]
    grad_keys: np.ndarray  # [reach, K]
    back: np.ndarray  # [P + T]
    latest: np.ndarray  # [buckets]
    matches: np.ndarray  # [reach, 2]


@jit.inner
def _window(b: int, t: int, band: np.ndarray, inputs: _Inputs, outputs: _Outputs, scratch: _Scratch) -> None:
    """Turns the scores of one position's window into their gradients."""
    stop = inputs.ids.shape[1] - inputs.target.shape[1] + t + 1
    nearest = len(inputs.by_distance) - len(band)
    held = inputs.ids[b, stop - len(band) : stop]
    back = scratch.back[stop - len(band) : stop]
    gains = inputs.by_match[b, t]
    matches = scratch.matches
    count = _find_matches(held, back, len(gains), matches)
    jit.add_scaled(band, np.float32(1), inputs.by_distance[nearest:])
    for match in range(count):
        for length in range(matches[match, 1]):
            band[matches[match, 0]] += gains[length]
    logits = np.float64(inputs.sentinel[b, t]), np.float64(inputs.from_head[b, t])
    results = _score_gradients(band, held, np.int32(inputs.target[b, t]), *logits)
    outputs.losses[b, t], outputs.grad_sentinel[b, t], outputs.shares[b, t] = results
    jit.add_scaled(outputs.grad_distance[b, nearest:], np.float32(1), band)
    for match in range(count):
        for length in range(matches[match, 1]):
            outputs.grad_match[b, t, length] += band[matches[match, 0]]


@jit.inner
def _block(b: int, start: int, stop: int, train: bool, inputs: _Inputs, outputs: _Outputs, scratch: _Scratch) -> None:
    past = inputs.ids.shape[1] - inputs.target.shape[1]
    size = len(inputs.by_distance)
    first, last = max(0, past + start + 1 - size), past + stop  # the keys that these positions reach
    queries = inputs.queries[b, start:stop]
    scores = scratch.scores[: stop - start, : last - first]
    matmul(scores, queries, scratch.columns[:, first:last])
    for t in range(start, stop):
        row = scratch.scores[t - start, : last - first]
        end = past + t + 1 - first
        begin = max(0, end - min(size, inputs.reach[b, t] + 1)) if inputs.target[b, t] >= 0 else end
        row[:begin], row[end:] = 0, 0
        if begin < end:
            _window(b, t, row[begin:end], inputs, outputs, scratch)
    if train:
        matmul(outputs.grad_queries[b, start:stop], scores, inputs.keys[b, first:last])
        own = max(first, past)  # earlier batches' keys have no gradient
        matmul(scratch.grad_keys[: last - own], scores[:, own - first :].T, queries)
        for key in range(last - own):
            jit.add_scaled(outputs.grad_keys[b, own - past + key], np.float32(1), scratch.grad_keys[key])


@jit.compiled
def _sequences(first: int, stop: int, inputs: _Inputs, outputs: _Outputs, train: bool) -> None:
    _, length, width = inputs.keys.shape
    steps = inputs.target.shape[1]
    reach = min(length, len(inputs.by_distance) + _BLOCK)
    scratch = _Scratch(
        np.empty((width, length), np.float32),
        np.empty((_BLOCK, reach), np.float32),
        np.empty((reach, width), np.float32),
        np.empty(length, np.int64),
        np.empty(_BUCKETS, np.int64),
        np.empty((reach, 2), np.int64),
    )
    for b in range(first, stop):
        transpose(scratch.columns, inputs.keys[b])
        _link(inputs.ids[b], scratch.back, scratch.latest)
        for start in range(0, steps, _BLOCK):
            _block(b, start, min(start + _BLOCK, steps), train, inputs, outputs, scratch)


@jit.parallel
def _all_sequences(inputs: _Inputs, outputs: _Outputs, train: bool, threads: int) -> None:
    batch = len(inputs.target)
    for thread in prange(threads):
        _sequences(batch * thread // threads, batch * (thread + 1) // threads, inputs, outputs, train)


def _run(window: Window, target: Tensor, from_head: Tensor, train: bool) -> list[Tensor]:
    """Runs the kernel, and returns its outputs in the order of `_Outputs`."""
    queries, sentinel, _, keys, ids, by_distance, by_match, reach = window
    reach = torch.full(target.shape, len(by_distance)) if reach is None else reach
    given = queries, sentinel, keys, ids.int(), by_distance, by_match, reach, target, from_head
    inputs = _Inputs(*map(jit.array, given))
    each = target.shape
    by_key = queries.shape
    by_place = (len(target), len(by_distance))
    outputs = [queries.new_zeros(shape) for shape in (each, each, by_key, each, by_key, by_place, by_match.shape)]
    _all_sequences(inputs, _Outputs(*map(jit.array, outputs)), train, jit.threads())
    return outputs


class _CopyLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: Tensor, from_head: Tensor, *parts: Tensor) -> tuple[Tensor, Tensor]:
        losses, shares, *of_projection, by_distance, by_match = _run(Window(*parts), target, from_head, train=True)
        ctx.gradients = *of_projection, by_distance.sum(0), by_match
        ctx.mark_non_differentiable(shares)
        return losses.sum(), shares

    @staticmethod
    @first_order
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        queries, sentinel, keys, by_distance, by_match = (gradient * scale for gradient in ctx.gradients)
        return None, None, queries, sentinel, keys, None, None, by_distance, by_match, None


def fused_log_prob(window: Window, target: Tensor, from_head: Tensor) -> Tensor:
    """[B, T] the mixture's log-probabilities, without a gradient. An ignored target gets 0."""
    return -_run(window, target, from_head, train=False)[0]


def fused_loss(window: Window, target: Tensor, from_head: Tensor) -> tuple[Tensor, Tensor]:
    """`reference_loss`, for float32 on a CPU."""
    return _CopyLoss.apply(target, from_head, *window)
