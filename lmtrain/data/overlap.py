"""Keeping the validation and test text out of the training text."""

import filecmp
import os
from collections import defaultdict
from pathlib import Path

from lmtrain.config.data import DataConfig
from lmtrain.errors import InputError
from lmtrain.files import matching_files

_START_BYTES = 1 << 12


def training_files(paths: list[Path], data: DataConfig) -> tuple[list[Path], list[str]]:
    """(the files to train on, a note for each that is left out).

    A file is read once, however many patterns match it, and not at all if it is a validation or test file or a copy of
    one. Where the files' ends are held out, copies of a training file go too, since they would hold those ends.
    """
    earlier: defaultdict[tuple[int, int], list[tuple[Path, str]]] = defaultdict(list)
    for split in ("valid", "test"):
        for path in (path for pattern in getattr(data, split) for path in matching_files(pattern)):
            earlier[_summary(path)].append((path, split))
    kept, notes = [], []
    drops_copies = not (data.valid or data.streaming)
    for path in paths:
        alike = earlier[_summary(path)]
        for other, split in alike:
            if other.samefile(path) or ((drops_copies or split != "train") and filecmp.cmp(other, path, False)):
                reason = "is read only once" if split == "train" else f"is in data.{split}, so it is not trained on"
                notes.append(f"{path} {reason}" if other == path else f"{path} is the same as {other}, which {reason}")
                break
        else:
            alike.append((path, "train"))
            kept.append(path)
    if not kept:
        raise InputError(f"no training text is left: {notes[0]}. Name other files, or leave that key out")
    return kept, notes


def shares_a_file(data: DataConfig, split: str) -> bool:
    """Whether the training patterns match a file of that split."""

    def files(patterns: list[str]) -> set[Path]:
        return {path.resolve() for pattern in patterns for path in matching_files(pattern)}

    return bool(files(data.train) & files(getattr(data, split)))


def _summary(path: Path) -> tuple[int, int]:
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_size, hash(file.read(_START_BYTES))
