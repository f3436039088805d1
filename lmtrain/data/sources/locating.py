"""From the `data` keys to rows of text: local files, a Hub dataset or the built-in corpus."""

import glob
import os
import re
import sys
import sysconfig
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lmtrain.config.data import BUILTIN_DATASET, DataConfig, VocabConfig
from lmtrain.data.editions import CURRENT, Rules
from lmtrain.data.files.formats import named_format, read_rows
from lmtrain.data.rows import Decode, MissingSplit, ReadError, Source, unwrapped
from lmtrain.data.sources.held_out import is_the_training_text, training_files
from lmtrain.data.sources.hub import HubSplit
from lmtrain.data.sources.token_ids import TokenIds
from lmtrain.data.vocabulary.choosing import given_vocabulary
from lmtrain.data.vocabulary.splitting import Splitting
from lmtrain.data.vocabulary.vocabulary import Vocabulary
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import file_identity, is_arpa, matching_files

__all__ = ["LocalFiles", "MissingSplit", "ReadError", "Source", "find_files", "split_source"]

_SHOWN_NOTES = 5

_TOKEN = re.compile(r"\w+|[^\w\s]")
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_BLOCK_LINES = 100  # lines that stay together in one split
_VALID_EVERY = 50  # blocks


def split_source(
    data: DataConfig,
    split: str,
    stored: Vocabulary | None = None,
    vocab: VocabConfig | None = None,
    *,
    quiet: bool = True,
) -> Source:
    """The text of one split, read as the run with the vocabulary `stored` read it, or else as a new run would.

    A column of token ids needs that vocabulary, or the one that `vocab` names. Unless `quiet`, it names the files that
    it leaves out.
    """
    vocab = vocab or VocabConfig()
    splitting = Splitting("whitespace", vocab.lowercase, vocab.normalize)
    decode = TokenIds(lambda: stored or given_vocabulary(vocab, splitting))
    rules = stored.rules if stored else CURRENT
    if split == "valid" and rules.splits_by_file and is_the_training_text(data, split):
        raise MissingSplit("data.valid names the training text")
    if patterns := getattr(data, split):
        paths = find_files(patterns, f"data.{split}")
        if split == "train" and rules.splits_by_file:
            paths, notes = training_files(paths, data)
            if notes and not quiet:
                say("\n".join(notes[:_SHOWN_NOTES]) + ("\n..." if notes[_SHOWN_NOTES:] else ""))
        return LocalFiles(paths, data.column, data.encoding, data.format, rules, decode)
    if data.dataset == BUILTIN_DATASET and split != "test":
        return StandardLibrary(split)
    if data.dataset and data.dataset != BUILTIN_DATASET:
        return HubSplit(
            data.dataset,
            data.name,
            data.revision,
            data.column,
            split,
            rules.markers,
            rules.detects_format,
            rules.edition,
            decode,
        )
    if split == "train":
        raise InputError("no training text: set data.train to files, or data.dataset to a Hub dataset")
    raise MissingSplit(f"the config has no {split} split: set data.{split}, or name a file with --data")


def has_validation_files(data: DataConfig, stored: Vocabulary) -> bool:
    """Whether the run with this vocabulary validates on the files of `data.valid`."""
    is_ignored = stored.rules.splits_by_file and is_the_training_text(data, "valid")
    return bool(data.valid) and not is_ignored


def files_to_score(paths: list[Path], data: DataConfig, form: str | None, vocabulary: Vocabulary) -> Source:
    """Files that are new to a model. Their rows lose the same `<s>` and `</s>` as its training text did."""
    rules = replace(CURRENT, markers=vocabulary.splitting.markers)
    return LocalFiles(paths, data.column, data.encoding, form, rules, TokenIds(lambda: vocabulary))


def find_files(patterns: list[str], key: str) -> list[Path]:
    files = []
    for pattern in patterns:
        if os.path.isdir(pattern):
            raise InputError(f"{key}: {pattern} is a folder. Name its files, as in '{os.path.join(pattern, '*.txt')}'")
        if os.path.exists(pattern) and not os.path.isfile(pattern):
            raise InputError(f"{key}: {pattern} is a pipe or a device. Save the text to a file first")
        found = matching_files(pattern)
        if not found:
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
    rules: Rules = CURRENT
    decode: Decode | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return str(self.paths[0]) + (f" and {len(self.paths) - 1} more" if self.paths[1:] else "")

    def identity(self) -> Any:
        reading = self.column, self.encoding, self.format, self.rules.edition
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
                rows = blank + rows
                blank = None
            yield unwrapped(rows, self.rules.markers)
        if blank is not None and self.paths[1:]:
            say(f"{path} is empty, and is skipped")

    def _read(self, path: Path) -> Iterator[list[str]]:
        form = self.format or named_format(path) or "text"
        checks = self.rules.refuses_other_files
        if not self.rules.cleans:
            form = "text" if form in ("csv", "tsv") else form
        elif form == "text" and is_arpa(path):
            raise InputError(f"{path} is an ARPA model, not a text. `lmtrain ngram` converts it when given it alone")
        elif self.rules.detects_format and not self.format:
            return read_rows(path, None, self.column, self.encoding, checks=checks, decode=self.decode)
        return read_rows(
            path, form, self.column, self.encoding, cleans=self.rules.cleans, checks=checks, decode=self.decode
        )


@dataclass
class StandardLibrary:
    """The source of Python's standard library, as a corpus that needs no download."""

    split: str

    def __str__(self) -> str:
        return f"Python's standard library ({self.split})"

    def identity(self) -> Any:
        return BUILTIN_DATASET, sys.version, sysconfig.get_path("stdlib"), self.split

    def shards(self) -> list[Any]:
        return [self]

    def rows(self) -> Generator[list[str], None, None]:
        root = Path(sysconfig.get_path("stdlib"))
        blocks = 0
        folders = [path for path in root.iterdir() if path.is_dir() and path.name not in _LEFT_OUT]
        for path in sorted([*root.glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))]):
            if _LEFT_OUT & set(path.relative_to(root).parts):
                continue
            lines = [line for line in path.read_text("utf-8", errors="replace").splitlines() if line.strip()]
            for start in range(0, len(lines), _BLOCK_LINES):
                blocks += 1
                if (blocks % _VALID_EVERY == 0) == (self.split == "valid"):
                    yield [" ".join(_TOKEN.findall(line)) for line in lines[start : start + _BLOCK_LINES]]
