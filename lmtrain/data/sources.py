"""From the `data` keys to rows of text: local files, a Hub dataset or the built-in corpus."""

import glob
import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmtrain.config.data import DataConfig
from lmtrain.console import say
from lmtrain.data import stdlib
from lmtrain.data.formats import named_format, read_rows
from lmtrain.data.hub import HubSplit
from lmtrain.data.rows import EDITION, MissingSplit, ReadError, Source, unwrapped
from lmtrain.data.vocabulary import Vocabulary
from lmtrain.errors import InputError
from lmtrain.files import file_identity, is_arpa

__all__ = ["LocalFiles", "MissingSplit", "ReadError", "Source", "find_files", "source_for", "split_source"]


def split_source(data: DataConfig, split: str, *, released: bool = False, edition: int = EDITION) -> Source:
    """`released` reads the text as the first release did, and `edition` by that edition's rules, for their runs."""
    unwraps = not released
    if patterns := getattr(data, split):
        paths = find_files(patterns, f"data.{split}")
        return LocalFiles(
            paths, data.column, data.encoding, data.format, released, unwraps, edition, sniffs=edition >= 3
        )
    if data.dataset == stdlib.NAME and split != "test":
        return stdlib.StandardLibrary(split)
    if data.dataset and data.dataset != stdlib.NAME:
        return HubSplit(data.dataset, data.name, data.revision, data.column, split, unwraps, edition)
    if split == "train":
        raise InputError("no training text: set data.train to files, or data.dataset to a Hub dataset")
    raise MissingSplit(f"the config has no {split} split: set data.{split}, or name a file with --data")


def source_for(stored: Vocabulary | None, data: DataConfig, split: str) -> Source:
    """Read by the rules of the run that has this vocabulary, or without one, by today's."""
    if stored is None:
        return split_source(data, split)
    return split_source(data, split, released=stored.released, edition=stored.splitting.edition)


def find_files(patterns: list[str], key: str) -> list[Path]:
    files = []
    for pattern in patterns:
        if os.path.isdir(pattern):
            raise InputError(f"{key}: {pattern} is a folder. Name its files, as in '{os.path.join(pattern, '*.txt')}'")
        if os.path.exists(pattern) and not os.path.isfile(pattern):
            raise InputError(f"{key}: {pattern} is a pipe or a device. Save the text to a file first")
        matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not (found := [Path(match).absolute() for match in matches if os.path.isfile(match)]):
            problem = "no file matches" if glob.has_magic(pattern) else "there is no file"
            raise InputError(f"{key}: {problem} {pattern}")
        files += found
    return files


@dataclass
class LocalFiles:
    paths: list[Path]
    column: str
    encoding: str
    format: str | None = None  # else each file's suffix says, or its content
    released: bool = False
    unwraps: bool = True
    edition: int = EDITION  # of the rules on markers
    sniffs: bool = True  # else a file is text unless its suffix says otherwise

    def __str__(self) -> str:
        return str(self.paths[0]) + (f" and {len(self.paths) - 1} more" if self.paths[1:] else "")

    def identity(self) -> Any:
        reading = self.column, self.encoding, self.format, self.released, self.unwraps, self.edition, self.sniffs
        return [file_identity(path) for path in self.paths], *reading

    def shards(self) -> list[Source]:
        return [replace(self, paths=[path]) for path in self.paths]

    def rows(self) -> Generator[list[str], None, None]:
        for path in self.paths:
            try:
                yield from self._rows_of(path)
            except OSError as error:
                raise ReadError(f"cannot read {path}: {error.strerror or error}") from error

    def _rows_of(self, path: Path) -> Iterator[list[str]]:
        blank: list[str] | None = []  # held back until the file shows some text
        for rows in self._read(path):
            if blank is not None:
                if not any(map(str.strip, rows)):
                    blank += rows
                    continue
                rows, blank = blank + rows, None
            yield unwrapped(rows, self.edition) if self.unwraps else rows
        if blank is not None and self.paths[1:]:
            say(f"{path} is empty, and is skipped")

    def _read(self, path: Path) -> Iterator[list[str]]:
        form = self.format or named_format(path) or "text"
        if self.released:
            form = "text" if form in ("csv", "tsv") else form
        elif form == "text" and is_arpa(path):
            raise InputError(f"{path} is an ARPA model, not a text. `lmtrain ngram` converts it when given it alone")
        elif self.sniffs and not self.format:
            return read_rows(path, None, self.column, self.encoding)
        return read_rows(path, form, self.column, self.encoding, released=self.released)
