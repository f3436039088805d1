"""Reading a source in blocks of bounded size, however long its rows are, and counting its bytes and words."""

import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from lmtrain.data.rows import Source, given_ids

_BLOCK_CHARACTERS = 1 << 21
_PART_CHARACTERS = 1 << 18
_WHITESPACE = re.compile(r"\s")
_WIDE_SPACES = [letter for letter in map(chr, range(0x80, 0x3001)) if letter.isspace()]


class PartialRow(str):
    """The first part of a row that continues in the next string, so that no `<eos>` follows it."""


def row_parts(row: str) -> Iterator[str]:
    """A row cut at whitespace into parts that are small enough to split into words at once."""
    if given_ids(row) is not None:  # it won't be split
        yield row
        return
    start = 0
    while len(row) - start > _PART_CHARACTERS and (gap := _WHITESPACE.search(row, start + _PART_CHARACTERS)):
        yield PartialRow(row[start : gap.start()])
        start = gap.start()
    yield type(row)(row[start:])


def blocks(source: Source, keep_blank: bool) -> Generator[list[str], None, None]:
    """The source's rows, in lists of bounded size. Only the last string of a list can be `PartialRow`."""
    with closing(source.rows()) as batches:
        for rows in batches:
            rows = rows if keep_blank else list(filter(str.strip, rows))
            lengths = np.fromiter(map(len, rows), np.int64, len(rows))
            if lengths.sum() <= _BLOCK_CHARACTERS and lengths.max(initial=0) <= _PART_CHARACTERS:
                if rows:
                    yield rows
                continue
            block = []
            size = 0
            for part in (part for row in rows for part in row_parts(row)):
                block.append(part)
                size += len(part)
                if size > _BLOCK_CHARACTERS or isinstance(part, PartialRow):
                    yield block
                    block = []
                    size = 0
            if block:
                yield block


@dataclass
class RawSize:
    """The raw text's counts of bytes and words, and its checksum. A row's end counts as one byte and one word."""

    bytes: int = 0
    words: int = 0  # between spaces
    checksum: int = 0

    def add(self, rows: list[str]) -> None:
        is_unfinished = isinstance(rows[-1], PartialRow)
        ends = len(rows) - 1 if is_unfinished else len(rows)
        text = "\n".join(rows) + ("" if is_unfinished else "\n")
        encoded = text.encode(errors="surrogatepass")
        self.bytes += len(encoded)
        self.checksum = zlib.crc32(encoded, self.checksum)
        if any(space in text for space in _WIDE_SPACES):
            self.words += ends + len(text.split())
        elif text:  # the same count, ten times as fast
            codes = np.frombuffer(encoded, np.uint8)
            is_space = (codes - np.uint8(9) < 5) | (codes - np.uint8(28) < 5)  # ASCII 9 to 13, and 28 to 32
            self.words += ends + int(not is_space[0]) + int(np.count_nonzero(is_space[:-1] > is_space[1:]))
