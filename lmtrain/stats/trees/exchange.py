"""Word classes by exchange clustering (Kneser and Ney, 1993), in its predictive form (Uszkoreit and Brants, 2008).

Each word in turn moves to the class that most raises the likelihood of P(class | previous word) P(word | class):

    Σ_{v,c} N(v,c) log N(v,c) - Σ_c N(c) log N(c),   where N(v,c) counts v followed by a word of class c.

A block of words chooses in parallel against the same counts, then each moves if that still pays, so the likelihood
only rises. Blocks grow as words get rarer, since a rare word barely changes the counts. They don't depend on the
number of threads, so neither does the result.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import prange

from lmtrain.runtime import jit
from lmtrain.stats import WordCounts
from lmtrain.stats.sequences import Bigrams, count_bigrams

_MOST_CELLS = 1 << 26  # of N(v,c). Previous words too rare to fit share its last row
_MOST_PASSES = 12
_SETTLED = 0.002  # share of the tokens that may still move in the last pass
_LARGEST_BLOCK = 1024
_TABLE_SIZE = 1 << 16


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
def _best_class(word: int, bigrams: Bigrams, state: Clustering, gains: np.ndarray) -> int:
    own, size, table = state.classes[word], state.word_counts[word], state.x_log_x
    for c in range(len(gains)):
        gains[c] = -_growth(table, state.class_counts[c], size)
    staying = -_growth(table, state.class_counts[own] - size, size)
    for pair in range(bigrams.start[word], bigrams.start[word + 1]):
        row, count = state.pair_counts[bigrams.previous[pair]], bigrams.times[pair]
        for c in range(len(gains)):
            gains[c] += _growth(table, row[c], count)
        staying += _growth(table, row[own] - count, count)
    best, best_gain = own, staying + 1e-6
    for c in range(len(gains)):
        if c != own and gains[c] > best_gain:
            best, best_gain = c, gains[c]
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
    """Of adding `word`, which is in no class at the moment, to class `c`."""
    gain = -_growth(state.x_log_x, state.class_counts[c], state.word_counts[word])
    for pair in range(bigrams.start[word], bigrams.start[word + 1]):
        gain += _growth(state.x_log_x, state.pair_counts[bigrams.previous[pair], c], bigrams.times[pair])
    return gain


@jit.compiled
def _move(words: np.ndarray, choices: np.ndarray, bigrams: Bigrams, state: Clustering) -> int:
    moved = 0
    for i, word in enumerate(words):
        if choices[i] != state.classes[word]:
            _add(word, -1, bigrams, state)
            if _gain(word, choices[i], bigrams, state) > _gain(word, state.classes[word], bigrams, state):
                state.classes[word] = choices[i]
                moved += state.word_counts[word]
            _add(word, 1, bigrams, state)
    return moved


@jit.parallel
def _choose(words: np.ndarray, bigrams: Bigrams, state: Clustering, gains: np.ndarray, choices: np.ndarray) -> None:
    for thread in prange(len(gains)):
        for i in range(thread, len(words), len(gains)):
            choices[i] = _best_class(words[i], bigrams, state, gains[thread])


def exchange(
    tokens: np.ndarray, counts: WordCounts, count: int, seed: int, report: Callable[[str], None]
) -> tuple[Clustering, Bigrams]:
    """`count` classes. Words that the text never shows go in one more, where they cost the others nothing."""
    words = len(counts.counts)
    contexts = min(words, _MOST_CELLS // count)
    bigrams = count_bigrams(tokens, words, np.minimum(counts.ranks, contexts - 1))
    word_counts = np.diff(np.concatenate([[0], np.cumsum(bigrams.times, dtype=np.int64)])[bigrams.start])
    seen = np.argsort(-word_counts, kind="stable")[: np.count_nonzero(word_counts)]
    classes = np.full(words, count)
    classes[seen] = np.random.default_rng(seed).integers(count, size=len(seen))
    classes[seen[:count]] = np.arange(min(count, len(seen)))  # the commonest words start apart
    small = np.arange(_TABLE_SIZE, dtype=np.float64)
    pair_counts, class_counts = np.zeros((contexts, count), np.int32), np.zeros(count, np.int64)
    state = Clustering(classes, pair_counts, class_counts, word_counts, small * np.log(np.maximum(small, 1)))
    _fill(seen, bigrams, state)

    gains, choices = np.empty((jit.threads(), count)), np.empty(_LARGEST_BLOCK, np.int64)
    for number in range(1, _MOST_PASSES + 1):
        start = moved = 0
        while start < len(seen):
            block = seen[start : start + min(1 + start // 32, _LARGEST_BLOCK)]
            _choose(block, bigrams, state, gains, choices)
            moved += _move(block, choices, bigrams, state)
            start += len(block)
        share = moved / word_counts.sum()
        report(f"clustering {words:,} words into {count} classes: pass {number} moved {share:.1%} of the tokens")
        if share <= _SETTLED:
            break
    return state, bigrams
