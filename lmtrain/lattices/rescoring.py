"""Rescoring lattices under given or tuned weights, and what is written of the result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmtrain.decoding.nbest import NBest, tune
from lmtrain.lattices.expansion import ACOUSTIC, NETWORK, NGRAM, WORDS, Expanded, Expander
from lmtrain.lattices.graph import Lattice, Spoken
from lmtrain.lattices.paths import cheapest_path, cheapest_paths, fewest_errors

NAMES = {"network": NETWORK, "ngram": NGRAM, "words": WORDS}
_BATCH_LATTICES, _BATCH_ARCS = 128, 500_000
_TUNING_ROUNDS, _TUNING_PATHS = 6, 50
_TUNING_SCALE = 10.0  # where tuning starts if the file states none: the usual one for hybrid recognisers


class Candidate(NamedTuple):
    words: tuple[int, ...]
    costs: np.ndarray  # [4]


class Rescored(NamedTuple):
    expanded: Expanded
    weights: np.ndarray

    def best(self) -> Candidate:
        graph = self.expanded
        return self._along(cheapest_path(graph.source, graph.target, graph.costs @ self.weights))

    def nbest(self, count: int) -> list[Candidate]:
        graph = self.expanded
        paths = cheapest_paths(graph.source, graph.target, graph.costs @ self.weights, graph.words)
        return [self._along(path) for path in islice(paths, count)]

    def language(self, costs: np.ndarray) -> np.ndarray:
        """The interpolated cost, which the sum of the two weights scales."""
        shares = self.weights[[NETWORK, NGRAM]]
        return costs[..., [NETWORK, NGRAM]] @ (shares / shares.sum() if shares.sum() else np.array([1, 0]))

    def lattice(self) -> Lattice:
        graph, old = self.expanded, self.expanded.lattice
        return replace(
            old,
            source=graph.source,
            target=graph.target,
            acoustic=graph.costs[:, ACOUSTIC],
            language=self.language(graph.costs),
            labels=[old.labels[arc] for arc in graph.arc],
            notes=[old.notes[arc] for arc in graph.arc],
            levels=old.levels[graph.node],
            node_notes=[old.node_notes[node] for node in graph.node],
            scale=float(self.weights[NETWORK] + self.weights[NGRAM]),
            penalty=float(self.weights[WORDS]),
        )

    def _along(self, path: list[int]) -> Candidate:
        words = self.expanded.words[path]
        return Candidate(tuple(words[words >= 0].tolist()), self.expanded.costs[path].sum(0))


def weights_for(lattice: Lattice, given: dict[str, float], models: int, scale: float = 1.0) -> np.ndarray:
    """By default the lattice's stated scale is shared by the new models, and its own language scores are dropped."""
    share = (scale if lattice.scale is None else lattice.scale) / models
    weights = {"network": share, "ngram": share * (models - 1), "words": lattice.penalty or 0.0} | given
    return np.array([1.0, *(weights[name] for name in NAMES)])


def rescore(expander: Expander, lattices: Iterable[Lattice], given: dict[str, float]) -> Iterator[Rescored]:
    for batch in _batches(lattices):
        weights = np.array([weights_for(lattice, given, len(expander.models)) for lattice in batch])
        yield from map(Rescored, expander.expand(batch, weights), weights)


def _batches(lattices: Iterable[Lattice]) -> Iterator[list[Lattice]]:
    batch, arcs = [], 0
    for lattice in lattices:
        batch.append(lattice)
        arcs += len(lattice.source)
        if len(batch) == _BATCH_LATTICES or arcs >= _BATCH_ARCS:
            yield batch
            batch, arcs = [], 0
    if batch:
        yield batch


class References:
    def __init__(self, texts: dict[str, str], spoken: Spoken) -> None:
        self._spoken = spoken
        self._ids = {name: np.array([*map(spoken.of_word, text.split())], np.int64) for name, text in texts.items()}

    def errors(self, name: str, words: Sequence[int]) -> int:
        nodes = np.arange(len(words) + 2)
        return fewest_errors(nodes[:-1], nodes[1:], np.array([*words, -1]), self._ids[name])

    def oracle_errors(self, lattice: Lattice) -> int:
        return fewest_errors(lattice.source, lattice.target, self._spoken.ids(lattice.labels), self._ids[lattice.name])

    def first_pass_errors(self, lattice: Lattice, scale: float, penalty: float) -> int:
        """Of the best path by the lattice's own scores, under its own weights if it states any."""
        scale, penalty = (scale, penalty) if lattice.scale is None else (lattice.scale, lattice.penalty or 0.0)
        words = self._spoken.ids(lattice.labels)
        costs = lattice.acoustic + scale * lattice.language + penalty * (words >= 0)
        return self.errors(lattice.name, words[cheapest_path(lattice.source, lattice.target, costs)].tolist())


def tuned(
    expander: Expander, lattices: Sequence[Lattice], given: dict[str, float], references: References
) -> dict[str, float]:
    """Minimum error rate training (Och, 2003). Pruning depends on the weights, so each round expands the lattices
    again, adds their best paths to a pool, and tunes on the pool. The round with the fewest errors wins."""
    start = weights_for(lattices[0], given, len(expander.models), _TUNING_SCALE)
    weights = {name: float(start[column]) for name, column in NAMES.items()}
    if len(expander.models) == 1 and not any(lattice.language.any() for lattice in lattices):
        given = {"ngram": 0.0} | given
    pools: list[dict[tuple[int, ...], tuple[np.ndarray, int]]] = [{} for _ in lattices]
    rounds: list[tuple[int, dict[str, float]]] = []
    while len(rounds) < _TUNING_ROUNDS and all(weights != earlier for _, earlier in rounds):
        errors = 0
        for pool, lattice, result in zip(pools, lattices, rescore(expander, lattices, weights), strict=True):
            found = result.nbest(_TUNING_PATHS)
            pool |= {words: (costs, references.errors(lattice.name, words)) for words, costs in found}
            errors += pool[found[0].words][1]
        rounds.append((errors, weights))
        costs, counts = map(np.array, zip(*(entry for pool in pools for entry in pool.values()), strict=True))
        pooled = NBest([], np.cumsum([0, *map(len, pools)]), [], [], Path(), "")
        weights = tune(
            pooled, costs[:, ACOUSTIC], {name: costs[:, column] for name, column in NAMES.items()}, given, counts
        )
    return min(rounds, key=lambda each: each[0])[1]
