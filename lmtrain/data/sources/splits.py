"""Splitting a source into training and held-out text."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from lmtrain.config.data import DataConfig, VocabConfig
from lmtrain.data.editions import CURRENT
from lmtrain.data.excerpts import MappedSource, read_into
from lmtrain.data.rows import MissingSplit, Source
from lmtrain.data.seen.share import Record, unseen_part
from lmtrain.data.seen.text_record import HeldOutIndex
from lmtrain.data.sources.entries import JoinedSources, training_entries
from lmtrain.data.sources.held_out import FirstRows, WithoutTails, is_the_training_text
from lmtrain.data.sources.locating import StandardLibrary, split_source
from lmtrain.data.vocabulary.vocabulary import Vocabulary
from lmtrain.runtime.files import matching_files

_STREAM_HELD_OUT_WORDS = 10_000_000  # of which one row in a hundred is held out


class Splits(NamedTuple):
    train: Source
    valid: Source | None  # if the user or the dataset names one
    held_out: dict[str, Callable[[], list[str]]]  # else each entry's held-out rows, once `train` has been read
    removes_copies: bool  # whether the held-out rows must share no passage with `train`
    is_whole: Callable[[], bool] = lambda: True  # whether `train` has reached the source's end


def named_sources(
    data: DataConfig, vocab: VocabConfig, stored: Vocabulary | None = None, *, quiet: bool = True
) -> tuple[Source, Source | None]:
    """The training text, and the validation text if the config or the dataset names one."""
    train = split_source(data, "train", stored, vocab, quiet=quiet)
    try:
        return train, split_source(data, "valid", stored, vocab)
    except MissingSplit:
        return train, None


def checked_test_source(data: DataConfig, vocab: VocabConfig, stored: Vocabulary | None) -> Source | None:
    """The test files, if they exist, so that they can be compared with the training text. A run doesn't need them."""
    is_there = data.test and all(map(matching_files, data.test)) and not is_the_training_text(data, "test")
    rules = stored.rules if stored else CURRENT
    return split_source(data, "test", stored, vocab) if is_there and rules.removes_copies else None


def train_and_valid(
    data: DataConfig,
    vocab: VocabConfig,
    stored: Vocabulary | None = None,
    earlier: Sequence[Record] = (),
    kept_out: HeldOutIndex | None = None,
) -> Splits:
    """The training and validation text, split as by the run with the vocabulary `stored`, or else as by a new run.

    Nothing is held out that the `earlier` records have seen. The training text loses its copies of `kept_out`. If the
    result has no validation text at all, the caller holds out the last tokens, as some stored subword runs need.
    """
    rules = stored.rules if stored else CURRENT
    cuts_tokens = bool(stored and stored.tokenizer_json and not rules.measures_text)
    source, valid = named_sources(data, vocab, stored)
    valid = valid if valid is not None and _has_split(valid) else None
    own_split = None
    if isinstance(valid, StandardLibrary) and rules.removes_copies:  # lmtrain chose it, so it must be unseen
        own_split = valid
        valid = None
    by_words = not rules.measures_text or not (vocab.tokenizer or vocab.learn or vocab.split != "whitespace")
    unseen = partial(unseen_part, earlier if rules.removes_copies else ())

    def cleaned(train: Source) -> Source:
        note = ", without its copies of the held-out text (set data.valid),"
        return MappedSource(train, kept_out.removed_from, note) if kept_out else train

    def unseen_rows(rows: Source) -> list[str]:
        return unseen(_all_rows(rows), [])

    if own_split is not None and not data.streaming:
        return Splits(cleaned(source), None, {"": partial(unseen_rows, own_split)}, rules.removes_copies)

    keep_blank = data.mode == "continuous"
    entries = training_entries(source, data, are_required=True) if data.weights else {"": source}
    held_out: dict[str, Callable[[], list[str]]] = {}
    samples: list[FirstRows] = []
    for (name, entry), share in zip(entries.items(), data.shares, strict=True):
        if data.streaming:  # only a sample is kept, for the counts and the tree
            if valid is None:
                words = math.ceil(share * min(data.sample_words, _STREAM_HELD_OUT_WORDS))
                held_out[name] = partial(unseen_rows, FirstRows(entry, words, True, by_words))
            entry = FirstRows(entry, math.ceil(share * data.sample_words), None if valid else False, by_words)
            samples.append(entry)
        elif valid is None and not cuts_tokens:
            entry = WithoutTails(
                entry,
                unseen,
                whole_rows=not keep_blank,
                by_words=by_words,
                by_file=rules.splits_by_file,
                counts_blanks=not rules.removes_copies,
            )
            held_out[name] = partial(getattr, entry, "ends")
        entries[name] = cleaned(entry)
    train = JoinedSources(entries, keep_blank) if data.weights else entries[""]
    return Splits(train, valid, held_out, rules.removes_copies, lambda: all(each.reached_the_end for each in samples))


def _all_rows(source: Source) -> list[str]:
    rows: list[str] = []
    read_into(source, rows.extend)
    return rows


def _has_split(source: Source) -> bool:
    try:
        return bool(source.shards())
    except MissingSplit:
        return False
