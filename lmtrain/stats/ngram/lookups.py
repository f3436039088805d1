"""The compiled lookups in a `Trie`. They check no bounds."""

import numpy as np

from lmtrain.runtime import jit
from lmtrain.stats.ngram.trie import Trie

_BLOCK = 512


@jit.inner
def child(trie: Trie, node: int, word: int) -> int:
    if node < 0:
        return -1
    first = jit.wide(trie.child_start[node])
    count = trie.child_start[node + 1] - first
    while count > 1:  # without a branch to mispredict
        half = count >> 1
        first += half * (trie.word[first + half] <= word)
        count -= half
    return first if count == 1 and trie.word[first] == word else -1


@jit.inner
def log_prob_after(trie: Trie, state: np.ndarray, word: int) -> float:
    backed_off = 0.0
    for k in range(len(state) - 1, -1, -1):
        if state[k] >= 0:
            node = child(trie, state[k], word)
            if node >= 0:
                return backed_off + trie.log_prob[node]
            backed_off += trie.backoff[state[k]]
    return backed_off + trie.log_prob[word]


@jit.inner
def find_state(trie: Trie, history: np.ndarray, state: np.ndarray) -> None:
    for k in range(len(state)):
        node = history[len(history) - 1 - k]
        for place in range(len(history) - k, len(history)):
            node = child(trie, node, history[place])
        state[k] = node


@jit.compiled
def pair_log_probs(trie: Trie, histories: np.ndarray, owner: np.ndarray, words: np.ndarray) -> np.ndarray:
    """[M] of `words[m]` after `histories[owner[m]]`, which holds at least order - 1 ids."""
    out, state = np.empty(len(words)), np.empty(len(trie.order_start) - 2, np.int64)
    for m in range(len(words)):
        if m == 0 or owner[m] != owner[m - 1]:
            find_state(trie, histories[owner[m]], state)
        out[m] = log_prob_after(trie, state, words[m])
    return out


@jit.inner
def _find_children(trie: Trie, parents: np.ndarray, words: np.ndarray, found: np.ndarray, scratch: np.ndarray) -> None:
    """`found[i] = child(trie, parents[i], words[i])`."""
    count, searching, left = scratch[0], scratch[1], 0
    for i in range(len(words)):
        found[i] = trie.child_start[max(parents[i], 0)]
        count[i] = (trie.child_start[parents[i] + 1] - found[i]) * (parents[i] >= 0)
        searching[left] = i
        left += count[i] > 1
    while left:
        turn, left = searching[:left], 0
        for i in turn:
            half = count[i] >> 1
            found[i] += half * (trie.word[found[i] + half] <= words[i])
            count[i] -= half
            jit.prefetch(trie.word[found[i] + (count[i] >> 1) :])
            searching[left] = i
            left += count[i] > 1
    for i in range(len(words)):
        if count[i] == 0 or trie.word[found[i]] != words[i]:
            found[i] = -1


@jit.inner
def _score_block(trie: Trie, tokens: np.ndarray, eos: int, start: int, out: np.ndarray, scratch: np.ndarray) -> None:
    """`out` = the scores of the tokens from `start`."""
    history = len(trie.order_start) - 2
    size = history + len(out)
    words, shorter, longer = scratch[2, :size], scratch[3, :size], scratch[4, :size]
    for i in range(size):
        words[i] = shorter[i] = jit.wide(tokens[start + i - history]) if start + i >= history else eos
    for i in range(len(out)):
        out[i] = trie.log_prob[words[history + i]]
    for length in range(1, history + 1):  # of the contexts; shorter[i] is the node of the one that ends at word i
        _find_children(trie, shorter[length - 1 : -1], words[length:], longer[length:], scratch)
        for i in range(len(out)):
            context, node = shorter[history + i - 1], longer[history + i]
            if node >= 0:
                out[i] = trie.log_prob[node]
            elif context >= 0:
                out[i] += trie.backoff[context]
        shorter, longer = longer, shorter


@jit.inner
def _score(trie: Trie, tokens: np.ndarray, eos: int, out: np.ndarray, scratch: np.ndarray) -> None:
    for start in range(0, len(tokens), _BLOCK):
        _score_block(trie, tokens, eos, start, out[start : start + _BLOCK], scratch)


def text_log_probs(trie: Trie, tokens: np.ndarray, eos: int) -> np.ndarray:
    """[N] for a text that starts a sentence. The ids must be in range.

    One lookup is a chain of cache misses. So a block of tokens climbs the trie together, an order at a time, and their
    binary searches take turns: the misses of different tokens then overlap.
    """
    out = np.empty(len(tokens))
    _score(trie, tokens, eos, out, np.empty((5, _BLOCK + trie.order), np.int64))
    return out
