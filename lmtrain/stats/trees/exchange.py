"""Word classes by exchange clustering (Kneser and Ney, 1993), in its predictive form (Uszkoreit and Brants, 2008).

Each word in turn moves to the class that most raises the likelihood of P(class | previous word) P(word | class):

    Σ_{v,c} N(v,c) log N(v,c) - Σ_c N(c) log N(c),   where N(v,c) counts v followed by a word of class c.

In a short text, v also ranges over other contexts of the word, which `contexts` counts.

A block of words chooses in parallel against the same counts, by an approximation that vectorises. Each then moves if
that raises the exact likelihood. Blocks grow as words get rarer, since a rare word barely changes the counts. They
don't depend on the number of threads, so neither does the result.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import prange

from lmtrain.runtime import jit
from lmtrain.stats.corpus import WordCounts
from lmtrain.stats.sequences import Bigrams
from lmtrain.stats.trees.contexts import count_contexts

_MAX_PASSES = 12
_CONVERGED_GAIN = 0.003  # clustering stops once a pass gains no more than this, in nats a token
_LARGEST_BLOCK = 1024
_TABLE_SIZE = 1 << 16
_PREFETCH_DISTANCE = 4  # in bigrams
# The coefficients of log₂(1 + x) / x, the highest power first.
_LOG2_SERIES = tuple(map(np.float32, (0.0434283, -0.1877244, 0.4087189, -0.7057026, 1.4412689)))


class Clustering(NamedTuple):
    classes: np.ndarray  # [V]
    pair_counts: np.ndarray  # [contexts, classes] N(v,c)
    class_counts: np.ndarray  # [classes] N(c)
    word_counts: np.ndarray  # [V]
    x_log_x: np.ndarray  # for small counts


@jit.inner
def _growth(table: np.ndarray, count: int, added: int) -> float:
    """How much x log x grows from `count` to `count + added`."""
    total = count + added
    if total < len(table):
        return table[np.uint64(total)] - table[np.uint64(count)]
    return total * math.log(total) - count * math.log(max(count, 1))


@jit.inner
def _rough_growth(count: np.float32, added: np.float32) -> np.float32:
    """Approximates `_growth` / `added` in bits, up to a constant, by log₂ of a count near the interval's middle."""
    middle = count + added * (np.float32(0.5) - np.float32(0.132) * added / (added + np.float32(3.6) * count))
    bits = np.int32(np.float32(middle).view(np.int32))
    fraction = np.float32(np.int32(bits & 0x7FFFFF)) * np.float32(2**-23)
    series = np.float32(0)
    for coefficient in _LOG2_SERIES:
        series = (series + coefficient) * fraction
    return np.float32(np.int32(bits >> 23) - 127) + series


@jit.inner
def _add_growth(gains: np.ndarray, counts: np.ndarray, own: int, added: int, sign: int) -> None:
    """Adds to each class's gain the growth from moving `added` counts out of class `own` and into that class."""
    amount = np.float32(added)
    weight = np.float32(sign * added)
    staying = gains[own] + weight * _rough_growth(np.float32(counts[own] - added), amount)
    for c in range(len(gains)):
        gains[c] += weight * _rough_growth(np.float32(counts[c]), amount)
    gains[own] = staying


@jit.inner
def _best_class(word: int, bigrams: Bigrams, state: Clustering, gains: np.ndarray) -> int:
    own = best = state.classes[word]
    for c in range(len(gains)):
        gains[c] = 0
    _add_growth(gains, state.class_counts, own, state.word_counts[word], -1)
    for pair in range(bigrams.start[word], bigrams.start[word + 1]):
        coming = state.pair_counts[bigrams.previous[min(pair + _PREFETCH_DISTANCE, len(bigrams.previous) - 1)]]
        for line in range(0, len(coming), 16):
            jit.prefetch(coming[line:])
        _add_growth(gains, state.pair_counts[bigrams.previous[pair]], own, bigrams.times[pair], 1)
    for c in range(len(gains)):
        best = c if gains[c] > gains[best] else best
    return best


@jit.inner
def _add(word: int, sign: int, bigrams: Bigrams, state: Clustering) -> None:
    own = state.classes[word]
    state.class_counts[own] += sign * state.word_counts[word]
    for pair in range(bigrams.start[word], bigrams.start[word + 1]):
        state.pair_counts[bigrams.previous[pair], own] += sign * bigrams.times[pair]


@jit.compiled
def _fill(words: np.ndarray, bigrams: Bigrams, state: Clustering) -> None:
    for word in words:
        _add(word, 1, bigrams, state)


@jit.inner
def _gain(word: int, c: int, bigrams: Bigrams, state: Clustering) -> float:
    """The exact gain in log-likelihood from moving `word` to class `c`."""
    own = state.classes[word]
    size = state.word_counts[word]
    table = state.x_log_x
    gain = _growth(table, state.class_counts[own] - size, size) - _growth(table, state.class_counts[c], size)
    for pair in range(bigrams.start[word], bigrams.start[word + 1]):
        row = state.pair_counts[bigrams.previous[pair]]
        count = bigrams.times[pair]
        gain += _growth(table, row[c], count) - _growth(table, row[own] - count, count)
    return gain


@jit.compiled
def _move(words: np.ndarray, choices: np.ndarray, bigrams: Bigrams, state: Clustering) -> float:
    gained = 0.0
    for i, word in enumerate(words):
        gain = 0.0 if choices[i] == state.classes[word] else _gain(word, choices[i], bigrams, state)
        if gain > 1e-6:
            _add(word, -1, bigrams, state)
            state.classes[word] = choices[i]
            gained = gained + gain
            _add(word, 1, bigrams, state)
    return gained


@jit.parallel
def _choose(words: np.ndarray, bigrams: Bigrams, state: Clustering, gains: np.ndarray, choices: np.ndarray) -> None:
    for thread in prange(len(gains)):
        for i in range(thread, len(words), len(gains)):
            choices[i] = _best_class(words[i], bigrams, state, gains[thread])


def exchange(
    tokens: np.ndarray, counts: WordCounts, count: int, seed: int, report: Callable[[str], None]
) -> tuple[Clustering, Bigrams]:
    """Clusters the words into `count` classes. Words that never occur in the text go in one extra class."""
    words = len(counts.counts)
    bigrams = count_contexts(tokens, counts, count)
    word_counts = np.diff(np.concatenate([[0], np.cumsum(bigrams.times, dtype=np.int64)])[bigrams.start])
    seen = np.argsort(-word_counts, kind="stable")[: np.count_nonzero(word_counts)]
    classes = np.full(words, count)
    classes[seen] = np.random.default_rng(seed).integers(count, size=len(seen))
    classes[seen[:count]] = np.arange(min(count, len(seen)))  # each of the most frequent words starts a class
    small = np.arange(_TABLE_SIZE, dtype=np.float64)
    pair_counts = np.zeros((bigrams.previous.max(initial=0) + 1, count), np.int32)
    class_counts = np.zeros(count, np.int64)
    state = Clustering(classes, pair_counts, class_counts, word_counts, small * np.log(np.maximum(small, 1)))
    _fill(seen, bigrams, state)

    gains = np.empty((jit.threads(), count), np.float32)
    choices = np.empty(_LARGEST_BLOCK, np.int64)
    tokens_seen = int(word_counts.sum())
    report(f"clustering {words:,} tokens into {count} classes")
    for _ in range(_MAX_PASSES):
        start = 0
        gained = 0.0
        while start < len(seen):
            block = seen[start : start + min(1 + start // 32, _LARGEST_BLOCK)]
            _choose(block, bigrams, state, gains, choices)
            gained += _move(block, choices, bigrams, state) / tokens_seen
            start += len(block)
        if gained <= _CONVERGED_GAIN:
            break
    return state, bigrams
