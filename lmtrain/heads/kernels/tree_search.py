"""Exact top-k, sampling and scores of given words on a tree, on a CPU. All read only the nodes that they visit."""

import heapq
import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lmtrain.heads.kernels.maxent import Features
from lmtrain.runtime import jit
from lmtrain.runtime.jit import row_logits
from lmtrain.stats.trees import Layout

_KEPT_NODES = 256  # normalisers that a thread remembers
_LEAST_THREADED_PAIRS = 32


class _Scorer(NamedTuple):
    hidden: np.ndarray
    weight: np.ndarray
    bias: np.ndarray
    features: np.ndarray  # the flat max-ent table
    bases: np.ndarray  # [N, orders] into it


def _scorer(hidden: Tensor, weight: Tensor, bias: Tensor, features: Features | None) -> _Scorer:
    states, rows, biases = map(jit.array, (hidden, weight, bias))
    if features is None:
        return _Scorer(states, rows, biases, np.empty(0, np.float32), np.empty((len(states), 0), np.int64))
    return _Scorer(states, rows, biases, jit.array(features.weight.view(-1)), jit.array(features.bases))


@jit.compiled
def _child_log_probs(tree: Layout, node: int, scorer: _Scorer, i: int) -> np.ndarray:
    # A sigmoid is a softmax whose second logit is zero.
    logits = np.zeros(tree.child_start[node + 1] - tree.child_start[node], np.float32)
    _logits_from(tree.row_start[node], scorer, i, logits[: tree.row_start[node + 1] - tree.row_start[node]])
    top, total = logits.max(), 0.0
    for logit in logits:
        total += math.exp(logit - top)
    log_total = top + math.log(total)
    for k in range(len(logits)):
        logits[k] = min(logits[k] - log_total, 0.0)
    return logits


@jit.compiled
def _best_first(tree: Layout, scorer: _Scorer, i: int, values: np.ndarray, ids: np.ndarray) -> None:
    """A path only loses probability, so words leave the heap in their exact order."""
    words, found = len(tree.leaf_rank), 0
    frontier: list[Any] = [(0.0, words)]  # (-log probability, vertex)
    while found < len(ids):
        cost, vertex = heapq.heappop(frontier)
        if vertex < words:
            values[found], ids[found] = -cost, vertex
            found += 1
            continue
        first = tree.child_start[vertex - words]
        for k, log_prob in enumerate(_child_log_probs(tree, vertex - words, scorer, i)):
            heapq.heappush(frontier, (cost - log_prob, np.int64(tree.children[first + k])))


@jit.parallel
def _topk(tree: Layout, scorer: _Scorer, values: np.ndarray, ids: np.ndarray) -> None:
    for i in prange(len(ids)):
        _best_first(tree, scorer, i, values[i], ids[i])


@jit.compiled
def _descend(tree: Layout, scorer: _Scorer, i: int, uniform: float) -> int:
    """Inverts the leaves' cumulative distribution at `uniform`, one node at a time."""
    words = vertex = len(tree.leaf_rank)
    while vertex >= words:
        probs = np.exp(_child_log_probs(tree, vertex - words, scorer, i).astype(np.float64))
        probs /= probs.sum()
        k = 0
        while k < len(probs) - 1 and uniform >= probs[k]:
            uniform -= probs[k]
            k += 1
        uniform /= probs[k]
        vertex = tree.children[tree.child_start[vertex - words] + k]
    return vertex


@jit.parallel
def _sample(tree: Layout, scorer: _Scorer, uniform: np.ndarray, ids: np.ndarray) -> None:
    for i in prange(len(ids)):
        ids[i] = _descend(tree, scorer, i, uniform[i])


@jit.inner
def _logits_from(row: int, scorer: _Scorer, i: int, out: np.ndarray) -> None:
    row_logits(out, scorer.weight, scorer.bias, row, scorer.hidden[i])
    for base in scorer.bases[i]:
        jit.add_scaled(out, np.float32(1), scorer.features[base + row :])


@jit.inner
def _path_log_prob(
    tree: Layout, scorer: _Scorer, i: int, word: int, logits: np.ndarray, tags: np.ndarray, log_totals: np.ndarray
) -> float:
    """A state's words share the top of the tree, so a node's normaliser is kept, under a tag of state and node."""
    words, total, vertex = len(tree.leaf_rank), 0.0, jit.wide(word)
    while tree.parent[vertex] >= 0:
        node, slot = jit.wide(tree.parent[vertex]), tree.slot[vertex]
        row, count = jit.wide(tree.row_start[node]), tree.row_start[node + 1] - tree.row_start[node]
        place, tag = node % _KEPT_NODES, i * len(tree.row_start) + node
        if count == 1:
            _logits_from(row, scorer, i, logits[:1])
            logit = -logits[0] if slot else logits[0]
            total += min(logit, 0) - math.log1p(math.exp(-abs(logit)))
        elif tags[place] == tag:
            _logits_from(row + slot, scorer, i, logits[:1])
            total += logits[0] - log_totals[place]
        else:
            _logits_from(row, scorer, i, logits[:count])
            logit, top = logits[slot], jit.greatest(logits[:count])
            tags[place], log_totals[place] = tag, top + math.log(jit.exp_below(logits[:count], top))
            total += logit - log_totals[place]
        vertex = words + node
    return total


@jit.compiled
def _pairs(tree: Layout, scorer: _Scorer, owner: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    logits = np.empty(len(tree.leaf_rank), np.float32)  # room for any node. What isn't used is never touched
    tags, log_totals = np.full(_KEPT_NODES, -1), np.empty(_KEPT_NODES)
    for m in range(len(ids)):
        out[m] = _path_log_prob(tree, scorer, owner[m], ids[m], logits, tags, log_totals)


@jit.parallel
def _pairs_on(threads: int, tree: Layout, scorer: _Scorer, owner: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    for thread in prange(threads):
        first, stop = len(ids) * thread // threads, len(ids) * (thread + 1) // threads
        _pairs(tree, scorer, owner[first:stop], ids[first:stop], out[first:stop])


def tree_pair_log_probs(
    hidden: Tensor, owner: Tensor, ids: Tensor, weight: Tensor, bias: Tensor, tree: Layout, features: Features | None
) -> Tensor:
    out, scorer = hidden.new_empty(len(ids)), _scorer(hidden, weight, bias, features)
    kernel = _pairs if len(ids) < _LEAST_THREADED_PAIRS else partial(_pairs_on, jit.threads())
    kernel(tree, scorer, owner.numpy(), ids.numpy(), out.numpy())
    return out


def tree_topk(
    hidden: Tensor, k: int, weight: Tensor, bias: Tensor, tree: Layout, features: Features | None
) -> tuple[Tensor, Tensor]:
    values, ids = hidden.new_empty(len(hidden), k), torch.empty(len(hidden), k, dtype=torch.int64)
    jit.threads()
    _topk(tree, _scorer(hidden, weight, bias, features), values.numpy(), ids.numpy())
    return values, ids


def tree_sample(
    hidden: Tensor,
    generator: torch.Generator | None,
    weight: Tensor,
    bias: Tensor,
    tree: Layout,
    features: Features | None,
) -> Tensor:
    uniform = torch.rand(len(hidden), dtype=torch.float64, generator=generator)
    ids = torch.empty(len(hidden), dtype=torch.int64)
    jit.threads()
    _sample(tree, _scorer(hidden, weight, bias, features), uniform.numpy(), ids.numpy())
    return ids
