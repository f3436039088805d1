"""Which text is held out for validation: the tails of the training files, or one in a hundred of a stream's rows.

It also keeps validation and test files out of training, where the training glob matches them.
"""

import filecmp
import itertools
import os
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from lmtrain.config.data import DataConfig
from lmtrain.data.blocks import PartialRow, RawSize, row_parts
from lmtrain.data.rows import Source
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import matching_files

UNSPACED_BYTES = 40  # a text with more bytes than this for each word has next to no spaces

_HELD_OUT_SHARE = 0.02
_MOST_HELD_OUT = 100_000
_MOST_BUFFERED_BYTES = 1 << 24
_MOST_GROUPS = 64
# A group of files needs this many rows, or else words, to have its own tail held out.
_LEAST_ROWS = 10
_LEAST_WORDS = 200

_MOST_BLANK_ROWS = 2  # consecutive ones, in a held-out tail

_HELD_OUT_ONE_IN = 100
_LONGEST_WORD = 16

_START_BYTES = 1 << 12


def held_out_size(total: int, most: int = _MOST_HELD_OUT) -> int:
    return max(1, min(int(total * _HELD_OUT_SHARE), most))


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


class _FileGroup:
    """Files that share one validation tail. Their last rows are buffered until it is known where the tail begins."""

    def __init__(self, whole_rows: bool, by_words: bool, counts_blanks: bool) -> None:
        self._whole_rows = whole_rows
        self._by_words = by_words
        self._counts_blanks = counts_blanks
        self._size = RawSize()
        self._characters = 0
        self._blanks = 0
        self._buffered: deque[tuple[list[str], int, int]] = deque()  # rows, and the words and bytes up to their end
        self.rows = 0
        self.files = 0

    @property
    def _words(self) -> int:
        return self._size.words - self._blanks

    @property
    def is_long_enough(self) -> bool:
        return self.rows - self._blanks >= _LEAST_ROWS or (not self._whole_rows and self._words >= _LEAST_WORDS)

    def read(self, file: Source) -> Generator[list[str], None, None]:
        """Yields the rows that are too far from the end to be held out."""
        self.files += 1
        with closing(file.rows()) as batches:
            for rows in batches:
                if self._whole_rows:
                    rows = list(filter(str.strip, rows))
                if rows:
                    self._size.add(rows)
                    self._characters += sum(map(len, rows)) + len(rows)
                    self.rows += len(rows)
                    self._blanks += 0 if self._counts_blanks else len(rows) - sum(map(bool, map(str.strip, rows)))
                    self._buffered.append((rows, self._words, self._size.bytes))
                while self._buffered and self._is_far_from_the_end(*self._buffered[0][1:]):
                    yield self._buffered.popleft()[0]

    def cut(self, most: int) -> tuple[list[str], list[str]]:
        """Returns the remaining training rows and the held-out rows, which have at most about `most` words.

        The cut falls between two rows, unless that would double the tail.
        """
        rows = [row for waiting, _, _ in self._buffered for row in waiting]
        while not self._counts_blanks and rows and not rows[-1].strip():
            rows.pop()
        by_words = self._by_words or self._size.bytes <= UNSPACED_BYTES * self._size.words
        total = self._words if by_words else self._characters - self._blanks
        wanted = held_out_size(total, most)
        taken = 0
        first = len(rows)
        while first and taken < wanted:
            first -= 1
            if self._counts_blanks or rows[first].strip():
                taken += 1 + len(rows[first].split() if by_words else rows[first])
        if taken < total and (self._whole_rows or taken <= 2 * wanted):
            return rows[:first], rows[first:]
        if self._whole_rows or not rows:
            return rows, []
        cut = _length_of_first_words(rows[first], taken - wanted) if by_words else taken - wanted
        return [*rows[:first], PartialRow(rows[first][:cut])], [rows[first][cut:], *rows[first + 1 :]]

    def _is_far_from_the_end(self, words: int, size: int) -> bool:
        is_long = self._size.bytes - size > _MOST_BUFFERED_BYTES and not self._by_words
        return self._words - words > _MOST_HELD_OUT or is_long


class WithoutTails:
    """A source without its files' validation tails, which are in `ends` once all rows have been read.

    Small files share one tail. The tails are cut before tokenising, so every vocabulary is validated on the same text.
    """

    def __init__(
        self,
        source: Source,
        unseen: Callable[..., list[str]],
        *,
        whole_rows: bool,
        by_words: bool,
        by_file: bool,
        counts_blanks: bool,
    ) -> None:
        """`unseen(tail, rows_before)` gives the part of a tail that no earlier model was trained on.

        Unless `by_words`, a text without spaces is measured in characters. Unless `by_file`, all files share one tail.
        With `counts_blanks`, blank rows count towards a tail's size, and the tail is kept as it is.
        """
        self._source = source
        self._files = source.shards() if by_file else [source]
        self._whole_rows = whole_rows
        self._by_words = by_words
        self._counts_blanks = counts_blanks
        self._unseen = unseen
        self.ends: list[str] = []

    def __str__(self) -> str:
        return str(self._source)

    def identity(self) -> Any:
        return self._source.identity(), len(self._files), self._whole_rows, self._by_words

    def shards(self) -> list[Source]:
        return [self]

    def rows(self) -> Generator[list[str], None, None]:
        self.ends = []
        count = len(self._files)
        new_group = partial(_FileGroup, self._whole_rows, self._by_words, self._counts_blanks)
        group = new_group()
        has_text = has_end = False
        for number, file in enumerate(self._files, 1):
            rows_before = group.rows
            yield from group.read(file)
            if group.rows == rows_before and count > 1:
                say(f"{file} is empty, and is skipped")
            if number == count or (group.is_long_enough and group.files * _MOST_GROUPS >= count):
                kept, held_out = group.cut(_MOST_HELD_OUT * group.files // count)
                has_text |= any(map(str.strip, kept))
                has_end |= bool(held_out)
                self.ends += held_out if self._counts_blanks else self._unseen(_with_few_blanks(held_out), kept)
                if kept:  # the next file starts a row of its own
                    yield [*kept[:-1], str(kept[-1])] if number < count and isinstance(kept[-1], PartialRow) else kept
                group = new_group()
        if has_text and not has_end:
            raise too_few_rows()


def _with_few_blanks(rows: list[str]) -> list[str]:
    """A long run of blank rows is too easy to predict."""
    runs = (list(run) for _, run in itertools.groupby(rows, lambda row: bool(row.strip())))
    return [row for run in runs for row in (run if run[0].strip() else run[:_MOST_BLANK_ROWS])]


def _length_of_first_words(row: str, count: int) -> int:
    """How many characters the row's first `count` words take."""
    return len(row) - len("".join(row.split(None, count)[count:]))


def is_held_out(row: str) -> bool:
    """Whether a stream's row is for validation. Its first words decide, so training skips every copy of it."""
    words = row[:200].split()[:8]
    return bool(words) and zlib.crc32(" ".join(words).encode(errors="replace")) % _HELD_OUT_ONE_IN == 0


@dataclass
class FirstRows:
    """The first rows of a source: only the held-out ones, only the others, or with `held_out=None` all."""

    source: Source
    words: int  # how many to read
    held_out: bool | None
    by_words: bool = True  # else a long run of text without spaces counts as several words
    reached_the_end: bool = False

    def __str__(self) -> str:
        return f"the held-out rows of {self.source} (set data.valid)" if self.held_out else str(self.source)

    def identity(self) -> Any:
        return self.source.identity(), self.words, self.held_out

    def shards(self) -> list[Source]:
        return [self]

    def rows(self) -> Generator[list[str], None, None]:
        words = 0
        with closing(self.source.rows()) as batches:
            for rows in batches:
                kept: list[str] = []
                for row in rows:
                    if words >= self.words:
                        yield kept
                        return
                    least = 0 if self.by_words else len(row) // _LONGEST_WORD
                    words += 1 + max(least, sum(len(part.split()) for part in row_parts(row)))
                    if self.held_out in (None, is_held_out(row)):
                        kept.append(row)
                yield kept
        self.reached_the_end = True


def training_files(paths: list[Path], data: DataConfig) -> tuple[list[Path], list[str]]:
    """Returns the files to train on, and a note for each file that is left out.

    A file is read once, however many patterns match it, and not at all if it is a validation or test file or a copy of
    one. Where the files' ends are held out, copies of a training file go too, since they would hold those ends.
    """
    earlier: defaultdict[tuple[int, int], list[tuple[Path, str]]] = defaultdict(list)
    kept = []
    notes = []
    for split in ("valid", "test"):
        if is_the_training_text(data, split):
            notes.append(f"data.{split} names the training text, so that key is ignored")
            continue
        for path in _files(getattr(data, split)):
            earlier[_size_and_start(path)].append((path, split))
    drops_copies = not data.streaming and (not data.valid or is_the_training_text(data, "valid"))
    for path in paths:
        alike = earlier[_size_and_start(path)]
        for other, split in alike:
            if other.samefile(path) or ((drops_copies or split != "train") and filecmp.cmp(other, path, False)):
                reason = "is read only once" if split == "train" else f"is in data.{split}, so it is not trained on"
                notes.append(
                    f"{path} {reason}"
                    if other.resolve() == path.resolve()
                    else f"{path} is the same as {other}, which {reason}"
                )
                break
        else:
            alike.append((path, "train"))
            kept.append(path)
    if not kept:
        raise InputError(f"no training text is left: {notes[-1]}. Name other files, or leave that key out")
    return kept, notes


def is_the_training_text(data: DataConfig, split: str) -> bool:
    """Whether the split names every training file. Validation then takes their ends, as if the key weren't set."""
    train = _files(data.train)
    return bool(train) and train <= _files(getattr(data, split))


def _files(patterns: list[str]) -> set[Path]:
    return {path.resolve() for pattern in patterns for path in matching_files(pattern)}


def _size_and_start(path: Path) -> tuple[int, int]:
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_size, hash(file.read(_START_BYTES))
