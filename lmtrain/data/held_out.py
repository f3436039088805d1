"""Holding out the ends of a training text's files. They are cut as text, so that no vocabulary changes them."""

from collections import deque
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from lmtrain.console import say
from lmtrain.data.blocks import Unfinished, WrittenSize
from lmtrain.data.rows import Source
from lmtrain.errors import InputError

UNSPACED_BYTES = 40  # a text with more bytes than this for each word has next to no spaces

_SHARE, _MOST = 0.02, 100_000
_MOST_WAITING_BYTES = 1 << 24
_MOST_PARTS = 64
_LEAST_ROWS, _LEAST_WORDS = 10, 200  # of a part that gives up its end


def held_out_size(total: int, most: int = _MOST) -> int:
    return max(1, min(int(total * _SHARE), most))


def too_few_rows() -> InputError:
    return InputError("the training text has too few rows to hold some out for validation: set data.valid")


@dataclass
class Rows:
    """A source in memory."""

    name: str
    texts: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return self.name

    def identity(self) -> Any:
        return self.texts

    def shards(self) -> list[Source]:
        return [self]

    def rows(self) -> Generator[list[str], None, None]:
        yield self.texts


class _Part:
    """Consecutive files that give up one end. Their last rows wait here until it is known where that begins."""

    def __init__(self, whole_rows: bool, by_words: bool) -> None:
        self._whole_rows, self._by_words = whole_rows, by_words
        self._size = WrittenSize()
        self._characters = 0
        self._waiting: deque[tuple[list[str], int, int]] = deque()  # rows, and the words and bytes up to their end
        self.rows = 0
        self.files = 0

    @property
    def can_spare_some(self) -> bool:
        return self.rows >= _LEAST_ROWS or (not self._whole_rows and self._size.words >= _LEAST_WORDS)

    def read(self, file: Source) -> Generator[list[str], None, None]:
        """Yields the rows that are too far from the end to be held out."""
        self.files += 1
        with closing(file.rows()) as batches:
            for rows in batches:
                if rows := list(filter(str.strip, rows)) if self._whole_rows else rows:
                    self._size.add(rows)
                    self._characters += sum(map(len, rows)) + len(rows)
                    self.rows += len(rows)
                    self._waiting.append((rows, self._size.words, self._size.bytes))
                while self._waiting and self._is_far_from_the_end(*self._waiting[0][1:]):
                    yield self._waiting.popleft()[0]

    def cut(self, most: int) -> tuple[list[str], list[str]]:
        """(the rest of the training rows, the held-out rows). The cut is between rows, unless that doubles the end."""
        rows = [row for waiting, _, _ in self._waiting for row in waiting]
        by_words = self._by_words or self._size.bytes <= UNSPACED_BYTES * self._size.words
        total = self._size.words if by_words else self._characters
        wanted, taken, first = held_out_size(total, most), 0, len(rows)
        while first and taken < wanted:
            first -= 1
            taken += 1 + len(rows[first].split() if by_words else rows[first])
        if taken < total and (self._whole_rows or taken <= 2 * wanted):
            return rows[:first], rows[first:]
        if self._whole_rows or not rows:
            return rows, []
        cut = _first_words(rows[first], taken - wanted) if by_words else taken - wanted
        return [*rows[:first], Unfinished(rows[first][:cut])], [rows[first][cut:], *rows[first + 1 :]]

    def _is_far_from_the_end(self, words: int, size: int) -> bool:
        is_long = self._size.bytes - size > _MOST_WAITING_BYTES and not self._by_words
        return self._size.words - words > _MOST or is_long


class WithoutEnds:
    """Files without their ends, which are in `ends` once all rows have been read. Small files share one end."""

    def __init__(self, source: Source, files: list[Source], whole_rows: bool, by_words: bool) -> None:
        """Unless `by_words`, a text without spaces is measured in characters."""
        self._source, self._files = source, files
        self._whole_rows, self._by_words = whole_rows, by_words
        self.ends = Rows(f"the held-out end of {source} (set data.valid)")

    def __str__(self) -> str:
        return str(self._source)

    def identity(self) -> Any:
        return self._source.identity(), len(self._files), self._whole_rows, self._by_words

    def shards(self) -> list[Source]:
        return [self]

    def rows(self) -> Generator[list[str], None, None]:
        self.ends.texts, count = [], len(self._files)
        part, has_rows = _Part(self._whole_rows, self._by_words), False
        for number, file in enumerate(self._files, 1):
            rows_before = part.rows
            yield from part.read(file)
            if part.rows == rows_before and count > 1:
                say(f"{file} is empty, and is skipped")
            if number == count or (part.can_spare_some and part.files * _MOST_PARTS >= count):
                kept, held_out = part.cut(_MOST * part.files // count)
                self.ends.texts += held_out
                has_rows |= bool(part.rows)
                if kept:  # the next file starts a row of its own
                    yield kept if number == count else [*kept[:-1], str(kept[-1])]
                part = _Part(self._whole_rows, self._by_words)
        if has_rows and not self.ends.texts:
            raise too_few_rows()


def _first_words(row: str, count: int) -> int:
    """How many characters they take."""
    return len(row) - len("".join(row.split(None, count)[count:]))
