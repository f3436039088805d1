"""The contexts by which words are clustered.

In a long text, a word's context is the word before it. A short text has too few bigrams to place a rare word. There
the words near it on both sides count too, and so does its spelling (Clark, 2003).
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from lmtrain.stats.corpus import WordCounts
from lmtrain.stats.sequences import Bigrams, count_bigrams

_MOST_CELLS = 1 << 26  # of contexts × classes. Previous words too rare to fit share the last context
_SHORT_TEXT_TOKENS = 1 << 22  # at three times this length, more neighbours gained nothing
_REACH = 2  # neighbours on each side
_NEIGHBOUR_WORDS = 4000  # rarer neighbours share a context
_MOST_ENDINGS = 1 << 14  # of each length. Further ones share a context
_SPELLING_WEIGHT = 3  # in occurrences, so that spelling sways only rare words

#: Contexts of one kind: [N] words, and [N] the id of a context for each.
Pairs = tuple[np.ndarray, np.ndarray]


def count_contexts(tokens: np.ndarray, counts: WordCounts, classes: int) -> Bigrams:
    words = len(counts.counts)
    if len(tokens) > _SHORT_TEXT_TOKENS:
        return count_bigrams(tokens, words, np.minimum(counts.ranks, _MOST_CELLS // classes - 1))
    tokens = tokens[:].astype(np.int64)
    kinds = list(neighbours(tokens, np.minimum(counts.ranks, _NEIGHBOUR_WORDS - 1)))
    if counts.words is not None:
        kinds.extend(_spellings(tokens, counts.words))
    return tally(kinds, words)


def neighbours(tokens: np.ndarray, context_ids: np.ndarray) -> Iterator[Pairs]:
    contexts = context_ids[tokens]
    for distance in range(1, _REACH + 1):
        yield tokens[distance:], contexts[:-distance]
        yield tokens[:-distance], contexts[distance:]


def _spellings(tokens: np.ndarray, words: Sequence[str]) -> Iterator[Pairs]:
    weights = np.minimum(np.bincount(tokens, minlength=len(words)), _SPELLING_WEIGHT)
    seen = np.flatnonzero(weights)
    for endings in zip(*(_endings(words[word]) for word in seen.tolist()), strict=True):
        ids: dict[Hashable, int] = {}
        ending_ids = np.minimum([ids.setdefault(ending, len(ids)) for ending in endings], _MOST_ENDINGS - 1)
        yield seen.repeat(weights[seen]), ending_ids.repeat(weights[seen])


def _endings(word: str) -> tuple[Hashable, ...]:
    """The last one, two and three characters, each with a note of how the word starts."""
    is_capital = word[:1].isupper()
    is_number = word[:1].isdigit()
    word = word.lower()
    return (is_capital, is_number, word[-1:]), (is_capital, word[-2:]), (is_capital, word[-3:])


def tally(kinds: Iterable[Pairs], words: int) -> Bigrams:
    """Counts each word's contexts. Each kind gets its own range of ids."""
    keys = []
    first_id = 0
    for word_ids, context_ids in kinds:
        keys.append((word_ids << 32) + first_id + context_ids)
        first_id += int(context_ids.max(initial=0)) + 1
    pairs, times = np.unique(np.concatenate(keys), return_counts=True)
    start = np.searchsorted(pairs, np.arange(words + 1) << 32)
    return Bigrams(start, (pairs & 0xFFFFFFFF).astype(np.int32), times.astype(np.int32))
