"""Samples, bigram counts and n-gram hashes of a sequence of ids."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_STRETCHES = 512

_CHUNK_TOKENS = 1 << 23
_MOST_TOKENS = 1 << 28  # a longer text is sampled in evenly spaced chunks

# The hash is part of the stored formats: saved weights mean nothing under another one.
_MULTIPLIERS = [pow(0x5851F42D4C957F2D, power, 1 << 63) for power in range(1, 10)]  # all odd


def evenly_sampled(tokens: np.ndarray, most: int) -> np.ndarray:
    """The whole text if it has at most `most` tokens. Otherwise that many, in evenly spaced stretches."""
    if len(tokens) <= most:
        return tokens
    count = max(1, min(_STRETCHES, most // _STRETCHES))
    starts = (len(tokens) * index // count for index in range(count))
    return np.concatenate([tokens[start : start + most // count] for start in starts])


@dataclass(frozen=True)
class Renumbered:
    """A text with other ids, which is converted a slice at a time."""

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


def count_bigrams(tokens: np.ndarray, words: int, context_ids: np.ndarray | None = None) -> Bigrams:
    """With `context_ids`, each previous word is replaced by its entry there."""
    keys, counts = np.empty(0, np.int64), np.empty(0, np.int64)
    stride = _CHUNK_TOKENS * -(-len(tokens) // _MOST_TOKENS)
    for start in range(0, len(tokens) - 1, stride):
        chunk = tokens[start : start + _CHUNK_TOKENS + 1].astype(np.int64)
        previous = chunk[:-1] if context_ids is None else context_ids[chunk[:-1]]
        new_keys, new_counts = np.unique(chunk[1:] * words + previous, return_counts=True)
        places = np.searchsorted(keys, new_keys)
        known = places < np.searchsorted(keys, new_keys, side="right")
        counts[places[known]] += new_counts[known]
        keys = np.insert(keys, places[~known], new_keys[~known])
        counts = np.insert(counts, places[~known], new_counts[~known])
    starts = np.searchsorted(keys, np.arange(words + 1) * words)
    return Bigrams(starts, (keys % words).astype(np.int32), counts.astype(np.int32))


def multipliers() -> Tensor:
    return torch.tensor(_MULTIPLIERS, device="cpu")


def history_hashes(history: Tensor, on_device: Tensor | None = None) -> Tensor:
    """[N, n] for the last 1..n ids of `history` [N, n]. Away from the host, pass the `multipliers()` that lie there."""
    factors = multipliers() if on_device is None else on_device
    hashed = ((history.flip(1) + 1) * factors[: history.shape[1]]).cumsum(1)
    return ((hashed ^ (hashed >> 31)) * factors[-1]) >> 16
