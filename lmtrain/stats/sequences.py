"""Samples, bigram counts and n-gram hashes of a sequence of ids."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lmtrain.runtime import jit

_STRETCHES = 512

_CHUNK_TOKENS = 1 << 23
_MOST_TOKENS = 1 << 27  # a longer text is sampled in evenly spaced chunks

# The hash is part of the stored formats: saved weights mean nothing under another one.
_MULTIPLIERS = [pow(0x5851F42D4C957F2D, power, 1 << 63) for power in range(1, 10)]  # all odd


def evenly_sampled(tokens: np.ndarray, most: int) -> np.ndarray:
    """The whole text if it has at most `most` tokens. Otherwise that many, in evenly spaced stretches."""
    if len(tokens) <= most:
        return tokens
    count = max(1, min(_STRETCHES, most // _STRETCHES))
    starts = (len(tokens) * index // count for index in range(count))
    return np.concatenate([tokens[start : start + most // count] for start in starts])


def document_positions(ids: Tensor, eos: int) -> Tensor:
    """[B, T] each id's distance from the latest `eos`, which opens its document, or else from its sequence's start."""
    places = torch.arange(ids.shape[1], device=ids.device)
    return places - places.where(ids == eos, 0).cummax(1).values


def within_document(histories: Tensor, eos: int, padding: int) -> Tensor:
    """Histories [..., n], the latest id last, with `padding` in place of the ids before each one's latest `eos`."""
    ends = (histories == eos).cumsum(-1)
    return histories.masked_fill(ends < ends[..., -1:], padding)


@dataclass(frozen=True)
class RemappedTokens:
    """A view of a text with its ids mapped through `new_ids`. It is converted a slice at a time."""

    tokens: np.ndarray
    new_ids: np.ndarray

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, positions: slice) -> np.ndarray:
        return self.new_ids[self.tokens[positions]]


class Bigrams(NamedTuple):
    """Grouped by the second word: word w follows previous[start[w] : start[w + 1]]."""

    start: np.ndarray
    previous: np.ndarray
    times: np.ndarray


@jit.compiled
def _scatter_predecessors(chunk: np.ndarray, context_ids: np.ndarray, filled: np.ndarray, before: np.ndarray) -> None:
    """The counting sort's scatter: writes each token's predecessor into that token's part of `before`."""
    for place in range(1, len(chunk)):
        before[filled[chunk[place]]] = context_ids[chunk[place - 1]]
        filled[chunk[place]] += 1


@jit.inner
def _tally(before: np.ndarray, seen: np.ndarray, previous: np.ndarray, times: np.ndarray) -> int:
    """Returns the number of distinct ids in `before`. Unless `previous` is empty, fills it and their `times`."""
    distinct = 0
    for context in before:
        seen[context] += 1
    for context in before:
        if seen[context]:
            if len(previous):
                previous[distinct] = context
                times[distinct] = seen[context]
            seen[context] = 0
            distinct = distinct + 1
    return distinct


@jit.parallel
def _tally_all(before: np.ndarray, bounds: np.ndarray, found: Bigrams, distinct: np.ndarray, seen: np.ndarray) -> None:
    for thread in prange(len(seen)):
        for word in range(thread, len(distinct), len(seen)):
            first, stop = found.start[word], found.start[word + 1]
            own = before[bounds[word] : bounds[word + 1]]
            distinct[word] = _tally(own, seen[thread], found.previous[first:stop], found.times[first:stop])


def count_bigrams(tokens: np.ndarray, words: int, context_ids: np.ndarray | None = None) -> Bigrams:
    """With `context_ids`, each previous word is replaced by its entry there. A counting sort groups them by word."""
    stride = _CHUNK_TOKENS * -(-len(tokens) // _MOST_TOKENS)
    chunks = [slice(start, start + _CHUNK_TOKENS + 1) for start in range(0, len(tokens) - 1, stride)]
    bounds = np.zeros(words + 1, np.int64)
    for chunk in chunks:
        bounds[1:] += np.bincount(tokens[chunk][1:].astype(np.int64), minlength=words).cumsum()
    before = np.empty(bounds[-1], np.int32)
    filled = bounds.copy()
    context_ids = (np.arange(words) if context_ids is None else context_ids).astype(np.int32)
    for chunk in chunks:
        _scatter_predecessors(tokens[chunk].astype(np.uint32), context_ids, filled, before)
    distinct = np.zeros(words, np.int64)
    seen = np.zeros((jit.threads(), words), np.int32)
    for _ in range(2):  # the first pass only sizes the result
        start = np.concatenate([[0], distinct.cumsum()])
        found = Bigrams(start, np.empty(start[-1], np.int32), np.empty(start[-1], np.int32))
        _tally_all(before, bounds, found, distinct, seen)
    return found


def multipliers() -> Tensor:
    return torch.tensor(_MULTIPLIERS, device="cpu")


def history_hashes(history: Tensor, on_device: Tensor | None = None) -> Tensor:
    """[N, n] hashes of the last 1..n ids of `history` [N, n]. On a GPU, pass `multipliers()` as `on_device`."""
    factors = multipliers() if on_device is None else on_device
    hashed = ((history.flip(1) + 1) * factors[: history.shape[1]]).cumsum(1)
    return ((hashed ^ (hashed >> 31)) * factors[-1]) >> 16
