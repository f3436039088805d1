"""Searches in a graph whose nodes are in topological order, and whose arcs are sorted by source."""

import heapq
import math
from collections.abc import Iterator

import numpy as np

from lmtrain.numerics import jit


@jit.compiled
def costs_to_end(
    source: np.ndarray, target: np.ndarray, costs: np.ndarray, is_end: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """[nodes] twice: the least cost from each node to an end, and the arc that it starts with, or -1."""
    least, first_arc = np.where(is_end, 0.0, np.inf), np.full(len(is_end), -1)
    for arc in range(len(source) - 1, -1, -1):
        cost = costs[arc] + least[target[arc]]
        if cost <= least[source[arc]] and cost < np.inf:
            least[source[arc]], first_arc[source[arc]] = cost, arc
    return least, first_arc


def followed(first_arc: np.ndarray, target: np.ndarray, node: int) -> list[int]:
    arcs = []
    while first_arc[node] >= 0:
        arcs.append(first_arc[node])
        node = target[arcs[-1]]
    return arcs


def cheapest_path(source: np.ndarray, target: np.ndarray, costs: np.ndarray) -> list[int]:
    """The arcs from the first node to the last."""
    return followed(costs_to_end(source, target, costs, _is_last(target))[1], target, 0)


def cheapest_paths(source: np.ndarray, target: np.ndarray, costs: np.ndarray, words: np.ndarray) -> Iterator[list[int]]:
    """The cheapest path of each word sequence, best first, by A* (Mohri and Riley, 2002). Negative ids are no words."""
    least, last = costs_to_end(source, target, costs, _is_last(target))[0], int(target.max())
    # Ties go to the later node, or a lattice of equal costs would be searched in breadth.
    detours, targets, ids = (costs + least[target] - least[source]).tolist(), target.tolist(), words.tolist()
    firsts = source.searchsorted(np.arange(last + 2)).tolist()
    prefixes, seen, steps, heap = dict[tuple[int, int], int](), set(), list[tuple[int, int]](), [(0.0, 0, 0, -1, -1)]
    while heap:
        cost, negated, prefix, before, arc = heapq.heappop(heap)
        if arc >= 0 and ids[arc] >= 0:
            prefix = prefixes.setdefault((prefix, ids[arc]), len(prefixes) + 1)
        if (negated, prefix) in seen:
            continue
        seen.add((negated, prefix))
        steps.append((before, arc))
        for following in range(firsts[-negated], firsts[1 - negated]):
            if math.isfinite(detours[following]):
                heapq.heappush(
                    heap, (cost + detours[following], -targets[following], prefix, len(steps) - 1, following)
                )
        if -negated == last:
            path = []
            while arc >= 0:
                path.append(arc)
                before, arc = steps[before]
            yield path[::-1]


@jit.compiled
def fewest_errors(source: np.ndarray, target: np.ndarray, words: np.ndarray, reference: np.ndarray) -> int:
    """The least edit distance between the reference and any path."""
    errors = np.full((target.max() + 1, len(reference) + 1), 2**30, np.int32)
    errors[0] = np.arange(len(reference) + 1)
    for arc in range(len(source)):
        before, after, is_word = errors[source[arc]], errors[target[arc]], words[arc] >= 0
        for j in range(len(after)):
            after[j] = min(after[j], before[j] + is_word)
            if j:
                after[j] = min(after[j], after[j - 1] + 1)
            if j and is_word:
                after[j] = min(after[j], before[j - 1] + (words[arc] != reference[j - 1]))
    return errors[-1, -1]


def _is_last(target: np.ndarray) -> np.ndarray:
    return np.arange(target.max() + 1) == target.max()
