"""The entries of `data.train` and `data.valid` as sources of their own, for weighting them and reporting them apart."""

import os
import re
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lmtrain.config.data import DataConfig
from lmtrain.data.blocks import PartialRow
from lmtrain.data.sources.locating import LocalFiles, Source, find_files
from lmtrain.runtime.errors import InputError


def training_entries(train: Source, data: DataConfig, *, are_required: bool = False) -> dict[str, Source]:
    """Each entry of `data.train` as a source, by its name. A file belongs to the first entry that matches it."""
    assert isinstance(train, LocalFiles)
    left = set(train.paths)
    entries = dict[str, Source]()
    for name, pattern in zip(_names(data.train), data.train, strict=True):
        if paths := [path for path in find_files([pattern], "data.train") if path in left]:
            entries[name] = replace(train, paths=paths)
            left -= set(paths)
        elif are_required:
            raise InputError(f"data.weights: {pattern} has no text of its own, since another key or entry names it")
    return entries


def heaviest_first(train: Source, data: DataConfig) -> list[tuple[Source, float]]:
    """The weighted entries with their shares. Among equal shares, the one with the smallest files comes first."""

    def size(entry: Any) -> int:
        return sum(path.stat().st_size for path in entry.paths)

    shared = zip(training_entries(train, data, are_required=True).values(), data.shares, strict=True)
    return sorted(shared, key=lambda pair: (-pair[1], size(pair[0])))


def validation_entries(valid: Source | None, data: DataConfig) -> dict[str, Source]:
    """Each entry of `data.valid` as a source, by its name. It is empty unless there are several."""
    if not (isinstance(valid, LocalFiles) and data.valid[1:]):
        return {}
    named = zip(_names(data.valid), data.valid, strict=True)
    return {name: replace(valid, paths=find_files([pattern], "data.valid")) for name, pattern in named}


def _names(patterns: list[str]) -> list[str]:
    """The entries' names in metrics: their paths, without suffixes and without the folder that they share."""
    paths = [Path(os.path.abspath(pattern)) for pattern in patterns]
    shared = os.path.commonpath([path.parent for path in paths])
    stems = (path.parent.relative_to(shared) / path.name.partition(".")[0] for path in paths)
    names = [re.sub(r"[^\w-]+", "_", str(stem)).strip("_") for stem in stems]
    if all(names) and len(set(names)) == len(names):
        return names
    return [f"{name}_{number}".lstrip("_") for number, name in enumerate(names, 1)]


@dataclass
class JoinedSources:
    """One source after another. Once all are read, `ends` holds the number of rows up to the end of each."""

    entries: dict[str, Source]
    keep_blank: bool  # whether blank rows count
    ends: list[int] = field(default_factory=list)
    is_separator: Callable[[str], bool] = lambda row: False  # such a row gives no tokens, and doesn't count

    def __str__(self) -> str:
        return " and ".join(map(str, self.entries.values()))

    def identity(self) -> Any:
        return [entry.identity() for entry in self.entries.values()]

    def shards(self) -> list[Source]:
        return [self]

    def rows(self) -> Generator[list[str], None, None]:
        self.ends = []
        count = 0
        for entry in self.entries.values():
            has_text = False
            for rows in _finished(entry):
                counted = rows if self.keep_blank else filter(str.strip, rows)
                count += sum(not (isinstance(row, PartialRow) or self.is_separator(row)) for row in counted)
                has_text = has_text or any(map(str.strip, rows))
                yield rows
            if not has_text:
                raise InputError(f"data.weights: {entry} is empty, so it can't have a share")
            self.ends.append(count)


def _finished(source: Source) -> Generator[list[str], None, None]:
    """A last row whose end was held out ends here, so that it doesn't run into the next source."""
    is_open = False
    with closing(source.rows()) as batches:
        for rows in filter(None, batches):
            is_open = isinstance(rows[-1], PartialRow)
            yield rows
    if is_open:
        yield [""]
