"""A bounded excerpt of a text of any length, drawn evenly from all of it in one pass."""

import random
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmtrain.data.rows import Source

_CHECKED_CHARACTERS = 1 << 23  # how much of a held-out text is compared with the training text
_STRETCH_CHARACTERS = 1 << 14
_LONGEST_ROW = 1 << 18
_THINNING = 0.8


class Excerpt:
    """The whole text if it is short enough, and else random stretches of consecutive rows."""

    def __init__(self, characters: int = _CHECKED_CHARACTERS) -> None:
        self._most = characters
        self._random = random.Random(0)
        self._stretches: list[tuple[float, int, list[str]]] = []  # each with its random draw and its length
        self._characters = 0
        self._rate = 1.0

    @property
    def rows(self) -> list[str]:
        return [row for _, _, rows in self._stretches for row in rows]

    def add(self, rows: list[str]) -> None:
        if max(map(len, rows), default=0) > _LONGEST_ROW:
            rows = [row[at : at + _LONGEST_ROW] for row in rows for at in range(0, len(row) or 1, _LONGEST_ROW)]
        starts = np.concatenate([[0], np.fromiter(map(len, rows), np.int64, len(rows)).cumsum()])
        _, firsts = np.unique(starts[:-1] // _STRETCH_CHARACTERS, return_index=True)
        for first, stop in zip(firsts, [*firsts[1:], len(rows)], strict=False):
            draw = self._random.random()
            if draw < self._rate:
                length = int(starts[stop] - starts[first])
                self._stretches.append((draw, length, rows[first:stop]))
                self._characters += length
            self._thin()

    def _thin(self) -> None:
        """Lowers the sampling rate until the excerpt fits. One stretch always stays."""
        while self._characters > self._most and self._stretches[1:]:
            self._rate *= _THINNING
            lowest = min(draw for draw, _, _ in self._stretches)
            self._stretches = [each for each in self._stretches if each[0] < self._rate or each[0] == lowest]
            self._characters = sum(length for _, length, _ in self._stretches)


def excerpt_of(source: Source, characters: int = _CHECKED_CHARACTERS) -> list[str]:
    excerpt = Excerpt(characters)
    read_into(source, excerpt.add)
    return excerpt.rows


def read_into(source: Source, add: Callable[[list[str]], None]) -> None:
    with closing(source.rows()) as batches:
        for rows in batches:
            add(rows)


@dataclass
class MappedSource:
    """A source whose rows pass through `change` as they are read."""

    source: Source
    change: Callable[[list[str]], list[str]]
    note: str = ""  # follows the source's name in messages

    def __str__(self) -> str:
        return f"{self.source}{self.note}"

    def identity(self) -> Any:
        return self.source.identity()

    def shards(self) -> list[Source]:
        return [self]

    def rows(self) -> Generator[list[str], None, None]:
        with closing(self.source.rows()) as batches:
            yield from map(self.change, batches)


def observed(source: Source, add: Callable[[list[str]], None]) -> Source:
    """The source, which now also passes its rows to `add`."""

    def unchanged(rows: list[str]) -> list[str]:
        add(rows)
        return rows

    return MappedSource(source, unchanged)
