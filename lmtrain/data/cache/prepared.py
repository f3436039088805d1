"""A config's text as tokens. It is read once, into a cache folder whose name hashes the source and its options."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from lmtrain.config.data import DataConfig, VocabConfig
from lmtrain.data.cache.building import CacheBuilder, write_scored
from lmtrain.data.cache.folder import build_once
from lmtrain.data.cache.numbering import Numbering, with_new_words
from lmtrain.data.cache.token_files import Text, finish_tokens, open_text, warn_about_text, warn_if_unspaced
from lmtrain.data.cache.writing import write_tokens
from lmtrain.data.editions import CURRENT
from lmtrain.data.excerpts import observed
from lmtrain.data.rows import Source
from lmtrain.data.seen.share import Record
from lmtrain.data.seen.text_record import Recorder, TextRecord
from lmtrain.data.sources.entries import training_entries, validation_entries
from lmtrain.data.sources.hub import commit_of, is_on_hub
from lmtrain.data.sources.locating import split_source
from lmtrain.data.sources.origin import Origin
from lmtrain.data.sources.splits import checked_test_source, named_sources, train_and_valid
from lmtrain.data.vocabulary.files import for_new_run, local_tokenizer_files
from lmtrain.data.vocabulary.vocabulary import Vocabulary
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import checksum, digest, read_text

_VERSION = 6  # part of every key, so a new layout never meets an old folder


@dataclass
class Prepared:
    vocabulary: Vocabulary
    train: Text
    valid: Text
    held_out: bool  # whether `valid` comes from the training source
    whole: bool  # False if `train` is only the beginning of a stream
    folder: Path
    origin: Origin
    entry_ends: list[int]  # with data.weights, the row of `train` where each entry ends
    shards: int | None  # of a stream
    record: TextRecord  # of `train`
    earlier: list[Record]  # what the model that the run starts from has learned
    test_excerpt: list[str]  # if the test text was checked too

    @property
    def learned(self) -> list[Record]:
        return [*self.earlier, self.record]

    def held_out_texts(self) -> dict[str, list[str]]:
        """The held-out excerpts that were compared with the training text, by the names that messages give them."""
        sets = {f"the validation set '{name}'": part.excerpt for name, part in self.valid.parts.items()}
        return sets | {"the validation text": self.valid.excerpt, "the test text": self.test_excerpt}

    @property
    def fingerprint(self) -> str:
        """A hash of the tokens, by which a checkpoint recognises its text even if the files have moved."""
        return digest([digest([self.train.fingerprint, self.valid.fingerprint, self.vocabulary.words]), self.shards])

    def source(self, data: DataConfig, split: str) -> Source:
        """A split's raw text, at the same commit and read in the same way as the prepared text."""
        return split_source(self.origin.pinned(data), split, self.vocabulary)

    @property
    def guards_held_out(self) -> bool:
        """Whether a stream must keep the held-out text out of training as it is read."""
        return self.vocabulary.rules.removes_copies

    def was_read_like(self, stored: Vocabulary) -> bool:
        """Whether the run with that vocabulary reads and splits a text in the same way."""
        return self.vocabulary.rules == stored.rules


def can_check_vocabulary_file(stored: Vocabulary) -> bool:
    """Whether its file still gives the same tokens. The first releases read such files in other ways."""
    return stored.rules.splits_by_file


def cache_root(data: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lmtrain"
    return Path(data.cache_dir or os.environ.get("LMTRAIN_CACHE") or default).expanduser()


def prepare(
    data: DataConfig,
    vocab: VocabConfig,
    stored: Vocabulary | None = None,
    commit: str | None = None,
    earlier: Sequence[Record] = (),
) -> Prepared:
    """The vocabulary and the training and validation tokens, from the cache if it has them.

    `stored` and `commit` are those of a run that has begun. Its text is read and split as it was then.
    """
    if data.streaming and is_on_hub(data.dataset):  # unlike a cached text, it needs the Hub in any case
        commit = commit or commit_of(data.dataset or "", data.revision)
    key = [*_key(data, vocab, stored, quiet=False), [each.to_text() for each in earlier]]

    def cached(key: list[object], stored: Vocabulary | None) -> Prepared:
        builder = CacheBuilder(data, vocab, stored, commit, earlier)
        return _open(build_once(cache_root(data) / digest(key), builder.build), earlier)

    prepared = cached(key, None) if stored is None or (cache_root(data) / digest(key)).is_dir() else None
    if (
        prepared is None
        or commit not in (None, prepared.origin.commit)
        or (stored and _tokenisation(prepared.vocabulary) != _tokenisation(stored))
    ):
        prepared = cached([*key, commit, stored and _tokenisation(stored)], stored)
    if prepared.vocabulary.rules == CURRENT:
        _check_training_text(prepared.train, prepared.vocabulary, vocab)
    warn_about_text(prepared.valid, "the validation text", "See vocab.split and vocab.lowercase")
    return prepared


def extended_vocabulary(data: DataConfig, vocab: VocabConfig, earlier: Vocabulary, learned: list[Record]) -> Vocabulary:
    """The vocabulary `earlier` with the new text's frequent words added. `learned` records its model's texts."""
    if earlier.tokenizer_json:  # pieces spell any word
        return for_new_run(earlier)

    def build(folder: Path) -> None:
        whole, _ = named_sources(data, vocab)
        parts = list(training_entries(whole, data).values()) if data.train[1:] and not data.streaming else []
        train = train_and_valid(data, vocab).train
        (folder / "vocab.json").write_text(with_new_words(earlier, learned, train, parts, vocab).to_json())

    key = [*_key(data, vocab), data.train, earlier.to_json(), [record.to_text() for record in learned]]
    path = build_once(cache_root(data) / digest(key), build) / "vocab.json"
    return Vocabulary.from_json(read_text(path), path)


def encode_text(source: Source, vocabulary: Vocabulary, mode: str) -> Text:
    """Tokenises a text with an existing vocabulary, into temporary files that last as long as their memory map."""
    with tempfile.TemporaryDirectory(prefix="lmtrain-") as folder:
        stem = Path(folder) / "text"
        text = open_text(stem, vocabulary.eos, write_scored(source, vocabulary, mode == "continuous", stem))
    warn_about_text(text, source)
    return text


def read_training_text(data: DataConfig, vocab: VocabConfig) -> tuple[Vocabulary, Text, TextRecord]:
    """The whole training source and its vocabulary, with nothing held out and nothing cached."""
    with tempfile.TemporaryDirectory(prefix="lmtrain-") as folder:
        stem = Path(folder) / "text"
        source = split_source(data, "train", vocab=vocab, quiet=False)
        numbering = Numbering(vocab, source, data.sample_words)
        recorder = Recorder()
        size = write_tokens(observed(source, recorder.add), numbering.encode, data.mode == "continuous", stem)
        vocabulary, new_ids = numbering.finish(stem)
        facts, vocabulary.counts = finish_tokens(stem, vocabulary, size, new_ids)
        text = open_text(stem, vocabulary.eos, facts)
    _check_training_text(text, vocabulary, vocab)
    return vocabulary, text, recorder.record()


def _key(data: DataConfig, vocab: VocabConfig, stored: Vocabulary | None = None, *, quiet: bool = True) -> list[object]:
    train, valid = named_sources(data, vocab, stored, quiet=quiet)
    test = checked_test_source(data, vocab, stored)
    files = [checksum(path) for path in _vocabulary_files(vocab)]
    sample = (data.streaming or vocab.learn or vocab.split == "auto") and [data.streaming, data.sample_words]
    key = [_VERSION, train.identity(), valid and valid.identity(), test and test.identity()]
    key += [data.mode, asdict(vocab), files, sample]
    entries = [training_entries(train, data) if data.weights else {}, validation_entries(valid, data)]
    if any(entries):
        key.append([{name: part.identity() for name, part in each.items()} for each in entries])
    if data.streaming and data.weights:  # they divide the sample
        key.append(data.shares)
    return key


def _vocabulary_files(vocab: VocabConfig) -> list[Path]:
    files = [Path(vocab.file)] if vocab.file and os.path.isfile(vocab.file) else []
    return files + (local_tokenizer_files(vocab.tokenizer) if vocab.tokenizer else [])


def _tokenisation(vocabulary: Vocabulary) -> list[object]:
    """Everything in a vocabulary that affects the tokens of a text."""
    known = [vocabulary.words, vocabulary.eos, vocabulary.tokenizer_json, vocabulary.unknown_share]
    return [*known, asdict(vocabulary.splitting), vocabulary.rules.edition]


def _check_training_text(text: Text, vocabulary: Vocabulary, vocab: VocabConfig) -> None:
    given = vocab.file or vocab.tokenizer
    if given and text.oov >= len(text) - len(text.row_ends):
        raise InputError(
            f"{given} matches none of the training text: it starts with {vocabulary.words[0]!r}. "
            "Check vocab.file or vocab.tokenizer, vocab.split and vocab.lowercase"
        )
    advice = f"{given} matches little of it: see" if given else "See vocab.min_count, vocab.max_size,"
    warn_about_text(text, "the training text", f"{advice} vocab.split and vocab.lowercase")
    warn_if_unspaced(text, vocabulary)


def _open(folder: Path, earlier: Sequence[Record]) -> Prepared:
    facts = json.loads(read_text(folder / "facts.json"))
    vocabulary = Vocabulary.from_json(read_text(folder / "vocab.json"), folder / "vocab.json")
    valid = open_text(folder / "valid", vocabulary.eos, facts["valid"])
    for number, (name, own) in enumerate(facts["parts"].items()):
        valid.parts[name] = open_text(folder / f"valid-{number}", vocabulary.eos, own)
    return Prepared(
        vocabulary,
        open_text(folder / "train", vocabulary.eos, facts["train"]),
        valid,
        facts["held_out"],
        facts["whole"],
        folder,
        Origin(**facts["origin"]),
        facts["entry_ends"],
        facts["shards"],
        TextRecord.from_text(facts["record"]),
        list(earlier),
        facts["test"],
    )
