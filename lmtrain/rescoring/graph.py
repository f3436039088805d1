"""A lattice as arrays, whatever its file's format."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmtrain.errors import InputError

MOST_ARCS = 2_000_000
END = -1  # the node that all final states lead to


class Arc(NamedTuple):
    source: int
    target: int
    label: str
    acoustic: float  # a cost in nats, like the next
    language: float
    note: str  # what its file says beside that, to be written back
    line: int


@dataclass
class Lattice:
    """Nodes are in topological order, and each lies on a path from the first to the last. Arcs are sorted by source.

    The arcs into the last node stand for the end of the sentence.
    """

    name: str
    origin: str
    source: np.ndarray
    target: np.ndarray
    acoustic: np.ndarray
    language: np.ndarray
    labels: list[str]
    notes: list[str]
    levels: np.ndarray  # [nodes] the most arcs on a path to each
    node_notes: list[str]
    scale: float | None = None  # the weights that its file states
    penalty: float | None = None


@dataclass
class Draft:
    """A lattice while it is read."""

    path: Path
    line: int
    name: str = ""
    arcs: list[Arc] = field(default_factory=list)
    nodes: dict[int, str] = field(default_factory=dict)  # the declared ones, with their notes

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {problem}")

    def number(self, text: str, line: int) -> float:
        try:
            if math.isfinite(value := float(text)):
                return value
        except ValueError:
            pass
        raise self.error(line, f"expected a finite number, not {text[:40]!r}")

    def node(self, text: str, line: int) -> int:
        if not (text.isascii() and text.isdecimal() and len(text) < 19):
            raise self.error(line, f"expected a whole number, not {text[:40]!r}")
        return int(text)

    def add(self, arc: Arc) -> None:
        if len(self.arcs) >= MOST_ARCS:
            raise self.error(arc.line, f"a lattice may have at most {MOST_ARCS:,} arcs: prune it first")
        self.arcs.append(arc)

    def require_nodes(self) -> None:
        for arc in self.arcs:
            for node in arc[:2]:
                if node not in self.nodes and node != END:
                    raise self.error(arc.line, f"node {node} is missing")

    def finished(self, start: int) -> Lattice:
        leaving: defaultdict[int, list[Arc]] = defaultdict(list)
        for arc in self.arcs:
            leaving[arc.source].append(arc)
        order, levels, alive = self._in_order(leaving), {start: 0}, {END}
        for node in reversed(order):
            if any(arc.target in alive for arc in leaving[node]):
                alive.add(node)
        if start not in alive:
            raise self.error(self.line, f"no path leads from the start of {self.name!r} to its end")
        for arc in (arc for node in order if node in levels for arc in leaving[node] if arc.target in alive):
            levels[arc.target] = max(levels.get(arc.target, 0), levels[arc.source] + 1)
        place = {node: index for index, node in enumerate(sorted(levels, key=levels.__getitem__))}
        kept = [arc for node in place for arc in leaving[node] if arc.target in place]
        source, target, labels, acoustic, language, notes, _ = zip(*kept, strict=True)
        return Lattice(
            self.name,
            f"{self.path}, line {self.line}",
            np.array([place[node] for node in source]),
            np.array([place[node] for node in target]),
            np.array(acoustic, float),
            np.array(language, float),
            list(labels),
            list(notes),
            np.array([levels[node] for node in place]),
            [self.nodes.get(node, "") for node in place],
        )

    def _in_order(self, leaving: dict[int, list[Arc]]) -> list[int]:
        """By depth-first search, which meets an arc of any cycle."""
        is_done: dict[int, bool] = {}
        order = []
        for root in list(leaving):
            stack = [] if root in is_done else [(root, iter(leaving[root]))]
            is_done.setdefault(root, False)
            while stack:
                for arc in stack[-1][1]:
                    if arc.target not in is_done:
                        is_done[arc.target] = False
                        stack.append((arc.target, iter(leaving[arc.target])))
                        break
                    if not is_done[arc.target]:
                        raise self.error(arc.line, f"the arc from {arc.source} to {arc.target} closes a cycle")
                else:
                    order.append(node := stack.pop()[0])
                    is_done[node] = True
        return order[::-1]
