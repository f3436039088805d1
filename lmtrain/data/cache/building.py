"""Filling a folder of the token cache: the vocabulary, each split's tokens, and the hashes of the training text.

Text that lmtrain holds out itself loses every passage that the training text has too. Where that would be most of
it, as in a text that repeats itself, the training text loses those passages instead.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lmtrain.config.data import DataConfig, VocabConfig
from lmtrain.data.blocks import RawSize
from lmtrain.data.cache.numbering import Numbering
from lmtrain.data.cache.token_files import finish_tokens, move_tail
from lmtrain.data.cache.writing import RECORD, Shards, finished_shards, write_tokens
from lmtrain.data.excerpts import Excerpt, excerpt_of, observed, read_into
from lmtrain.data.rows import Source
from lmtrain.data.seen.share import Record
from lmtrain.data.seen.spans import share_within, without
from lmtrain.data.seen.text_record import HeldOutIndex, Recorder, TextRecord
from lmtrain.data.sources.entries import JoinedSources, validation_entries
from lmtrain.data.sources.held_out import Rows
from lmtrain.data.sources.locating import split_source
from lmtrain.data.sources.origin import Origin
from lmtrain.data.sources.splits import Splits, checked_test_source, train_and_valid
from lmtrain.data.vocabulary.spelled import SpelledSizeCounter
from lmtrain.data.vocabulary.vocabulary import Vocabulary, unknown_share
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError

Facts = dict[str, Any]


@dataclass
class _Validation:
    source: Source
    excerpt: list[str]
    parts: dict[str, tuple[Source, list[str]]]  # each set that is reported apart, with its excerpt

    @classmethod
    def named(cls, source: Source, data: DataConfig) -> "_Validation":
        parts = {name: (part, excerpt_of(part)) for name, part in validation_entries(source, data).items()}
        excerpt = excerpt_of(source)
        if not any(map(str.strip, excerpt)):
            raise InputError(f"{source} is empty: it holds no text")
        return cls(source, excerpt, parts)

    @classmethod
    def held_out(cls, parts: dict[str, list[str]], train: Source) -> "_Validation":
        rows = [row for part in parts.values() for row in part]
        apart = {name: (Rows(name, part), part) for name, part in parts.items() if len(parts) > 1}
        return cls(Rows(f"the held-out part of {train} (set data.valid)", rows), rows, dict(apart))

    @property
    def excerpts(self) -> list[list[str]]:
        return [self.excerpt, *(excerpt for _, excerpt in self.parts.values())]


class _TrainingPass(NamedTuple):
    """What is known once the training text has been read."""

    splits: Splits
    numbering: Numbering
    size: RawSize
    named: _Validation | None  # the validation text, if the config or the dataset names one
    ends: dict[str, list[str]]  # else the rows that lmtrain holds out, by entry of data.train
    record: TextRecord


@dataclass
class CacheBuilder:
    data: DataConfig
    vocab: VocabConfig
    stored: Vocabulary | None  # of a run that has begun, or of the model that one starts from
    commit: str | None
    earlier: Sequence[Record]  # what that model has learned from

    @property
    def _keeps_blank(self) -> bool:
        return self.data.mode == "continuous"

    def build(self, folder: Path) -> None:
        origin = Origin.of(self.data, split_source(self.data, "train", self.stored), self.commit)
        data = origin.pinned(self.data)
        test_source = checked_test_source(data, self.vocab, self.stored)
        test = excerpt_of(test_source) if test_source else []
        read = self._read(data, test, folder)
        if read.splits.removes_copies and any(_is_mostly_seen(rows, read.record) for rows in read.ends.values()):
            say("the held-out text comes again in the training text, so those copies are not trained on")
            for path in folder.iterdir():
                path.unlink()
            read = self._read(data, test, folder, kept_out=HeldOutIndex(read.ends.values()))
        splits = read.splits
        valid, record = self._unseen(read) if read.ends else (read.named, read.record)
        if valid is None:
            move_tail(folder / "train", folder / "valid", whole_rows=not self._keeps_blank)

        vocabulary, new_ids = read.numbering.finish(folder / "train")
        train, vocabulary.counts = finish_tokens(folder / "train", vocabulary, read.size if valid else None, new_ids)
        share = unknown_share(vocabulary) if splits.is_whole() else 0.0  # the rest of a stream has unknown words too
        vocabulary.unknown_share = self.stored.unknown_share if self.stored else share
        facts = self._write_validation(valid, vocabulary, folder) | {
            "train": train,
            "test": test,
            "held_out": splits.valid is None,
            "whole": splits.is_whole(),
            "origin": asdict(origin),
            "entry_ends": splits.train.ends if isinstance(splits.train, JoinedSources) else [],
            "shards": len(split_source(data, "train", self.stored).shards()) if data.streaming else None,
            "record": record.to_text(),
        }
        (folder / "vocab.json").write_text(vocabulary.to_json())
        (folder / "facts.json").write_text(json.dumps(facts))

    def _read(
        self, data: DataConfig, test: list[str], folder: Path, kept_out: HeldOutIndex | None = None
    ) -> _TrainingPass:
        """Writes the training tokens, and checks the held-out texts against them."""
        splits = train_and_valid(data, self.vocab, self.stored, self.earlier, kept_out)
        # The validation text is read first, so that a mistake in it shows at once.
        named = _Validation.named(splits.valid, data) if splits.valid else None
        finished, state = finished_shards(folder)
        numbering = Numbering(self.vocab, splits.train, data.sample_words, self.stored, state)
        if isinstance(splits.train, JoinedSources):
            splits.train.is_separator = numbering.is_separator
        shards = None if kept_out else Shards(folder, numbering.state, finished)
        recorder = Recorder(HeldOutIndex([*named.excerpts, test] if named else []))
        train = splits.train if splits.held_out else observed(splits.train, recorder.add)
        size = write_tokens(train, numbering.encode, self._keeps_blank, folder / "train", shards=shards)
        ends = {name: rows() for name, rows in splits.held_out.items()}
        if ends:  # they are known only now, so checking them takes a second pass
            recorder = Recorder(HeldOutIndex([*_Validation.held_out(ends, train).excerpts, test]))
            read_into(train, recorder.add)
        (folder / RECORD).unlink(missing_ok=True)  # from here on the tokens change in place
        return _TrainingPass(splits, numbering, size, named, ends, recorder.record())

    def _unseen(self, read: _TrainingPass) -> tuple[_Validation, TextRecord]:
        """The held-out rows without the passages that training has too, and the record with those rows checked."""
        ends = read.ends
        record = read.record
        train = read.splits.train
        if not read.splits.removes_copies:
            return _Validation.held_out(ends, train), record
        valid = _Validation.held_out({name: without(rows, record.seen_in(rows)) for name, rows in ends.items()}, train)
        if self.earlier and not any(map(str.strip, valid.excerpt)):
            raise InputError(
                f"the model of run.init_from was trained on all that could be held out of {train}. "
                "Set data.valid to text that it hasn't seen"
            )
        return valid, record.with_unseen(valid.excerpts)

    def _write_validation(self, valid: _Validation | None, vocabulary: Vocabulary, folder: Path) -> Facts:
        if valid is None:
            return {"valid": finish_tokens(folder / "valid", vocabulary, None)[0], "parts": {}}
        whole = write_scored(valid.source, vocabulary, self._keeps_blank, folder / "valid", valid.excerpt)
        parts: Facts = {}
        for name, (source, excerpt) in valid.parts.items():
            if any(map(str.strip, excerpt)) or (excerpt and self._keeps_blank):
                stem = folder / f"valid-{len(parts)}"
                parts[name] = write_scored(source, vocabulary, self._keeps_blank, stem, excerpt, may_be_blank=True)
        return {"valid": whole, "parts": parts}


def write_scored(
    source: Source,
    vocabulary: Vocabulary,
    keep_blank: bool,
    stem: Path,
    excerpt: list[str] | None = None,
    *,
    may_be_blank: bool = False,
) -> Facts:
    """Writes a text that will be scored. Unless it is given, its excerpt is taken on the way."""
    speller = SpelledSizeCounter(vocabulary)
    taken = Excerpt()
    source = observed(source, taken.add) if excerpt is None else source
    encode = vocabulary.encode_block
    size = write_tokens(source, encode, keep_blank, stem, may_be_blank=may_be_blank, on_block=speller.add)
    facts, _ = finish_tokens(stem, vocabulary, size)
    return facts | {"spelled": asdict(speller.size), "excerpt": excerpt or taken.rows}


def _is_mostly_seen(rows: list[str], record: TextRecord) -> bool:
    return share_within(rows, record.seen_in(rows)) > 0.5
