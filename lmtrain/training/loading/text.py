"""A run's text: prepared as for a new run or as the run began with it, checked, and measured for the recipe."""

import os
from dataclasses import replace

import numpy as np

from lmtrain.config.data import BUILTIN_DATASET, DataConfig, VocabConfig
from lmtrain.config.recipe import TextSize
from lmtrain.config.schema import LOCATION_KEYS, Config
from lmtrain.config.stored import describe_changes, differing_keys
from lmtrain.data.batches import amounts_per_epoch
from lmtrain.data.cache.numbering import can_keep_vocabulary
from lmtrain.data.cache.prepared import Prepared, can_check_vocabulary_file, extended_vocabulary, prepare
from lmtrain.data.files.formats import named_format
from lmtrain.data.seen.share import Record, seen_by
from lmtrain.data.vocabulary.choosing import given_vocabulary
from lmtrain.encoders.base import ENCODERS
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import matching_files
from lmtrain.storage.checkpoint import Checkpoint
from lmtrain.storage.folders import open_model

_SAMPLED_ROWS = 1 << 20
_RARE = 0.05  # a share of the rows
_BLANK_TOKENS = 2  # a space and <eos>
_SENTENCE_BYTES = 200  # more than the mean of a corpus of sentences


def open_initial_model(config: Config) -> Checkpoint | None:
    """The model that `run.init_from` names."""
    if not config.run.init_from:
        return None
    if ENCODERS.component(config.encoder.name).has_transformers_form:
        raise InputError(
            "run.init_from is not for encoder.name=hf: export that run with --format transformers, "
            "and give the folder as encoder.model"
        )
    return open_model(config.run.init_from)


def new_text(config: Config) -> Prepared:
    """Prepares the text of a new run, which may start from another model."""
    data = config.data
    vocab = config.vocabulary_keys
    ENCODERS.component(config.encoder.name).window_for(config.encoder_options, data.seq_len)  # refuses a bad model
    source = open_initial_model(config)
    if source is None:
        prepared = prepare(data, vocab)
    else:
        old = source.vocabulary
        learned = source.run.learned
        grown = extended_vocabulary(data, vocab, old, learned) if can_keep_vocabulary(old, vocab) else None
        prepared = prepare(data, vocab, grown, earlier=learned)
        keeps_ids = prepared.vocabulary.words[: len(old)] == old.words
        prepared = _with_first_counts(prepared, old.layout_counts if keeps_ids else None)
    for name, rows in prepared.held_out_texts().items():
        require_unseen([prepared.record], rows, name, data, "the training text")
        require_unseen(prepared.earlier, rows, name, data, f"what run.init_from={config.run.init_from} was trained on")
    return prepared


def continued_text(config: Config, saved: Checkpoint) -> Prepared:
    """Prepares the text of a resumed run. It refuses another text or vocabulary, but the files may have moved."""
    run = saved.run
    data = config.data
    _require_same_vocabulary(config.vocabulary_keys, saved)
    prepared = stored_text(config, saved)
    if data.streaming:
        run.origin.require_same_stream(prepared.origin, prepared.source(data, "train"), saved.path)
    if prepared.fingerprint != run.text:
        moved = [key for key in differing_keys(run.config, config) if key in LOCATION_KEYS]
        changes = describe_changes(run.config, config, moved) or " a file's content has changed"
        raise InputError(f"{saved.path} holds a run on a different text:{changes}\nChoose another run.dir")
    return prepared


def stored_text(config: Config, saved: Checkpoint) -> Prepared:
    """Prepares the config's text from the same commit, and split in the same way, as the checkpoint's run did."""
    run = saved.run
    commit = saved.run.origin.commit_for(config.data)
    prepared = prepare(config.data, config.vocabulary_keys, run.vocabulary, commit, run.learned[:-1])
    return _with_first_counts(prepared, run.vocabulary.first_counts)


def require_unseen(records: list[Record], rows: list[str], name: str, data: DataConfig, learned: str) -> None:
    """Refuses held-out rows of which more than `data.max_seen` was trained on. `name` and `learned` are for the
    message.
    """
    seen = seen_by(records, rows)
    if seen and seen.least > data.max_seen:
        raise InputError(
            f"{seen.share:.0%} of {name} is also in {learned}, so its perplexity would be too low. "
            f"Name unseen text, or take the copies out of training. To accept it, raise data.max_seen"
        )


def with_documents_decided(config: Config, prepared: Prepared) -> Config:
    if config.data.documents is not None:
        return config
    return replace(config, data=replace(config.data, documents=_are_documents(config, prepared)))


def _are_documents(config: Config, prepared: Prepared) -> bool:
    """The rows of a table or a dataset are documents, unless they look like the lines of a running text."""
    data = config.data
    formats = {data.format or named_format(path) for pattern in data.train for path in matching_files(pattern)}
    if data.mode != "continuous" or data.dataset == BUILTIN_DATASET or formats & {"text", None}:
        return False
    train = prepared.train
    rows = len(train.row_ends)
    if prepared.vocabulary.counts[train.eos] > (1 + _RARE) * rows:  # <eos> also ends the turns of a chat
        return False
    excerpt = prepared.valid.excerpt
    if sum("\n" in row.strip() for row in excerpt) > _RARE * len(excerpt):
        return True
    if (np.diff(train.row_ends[:_SAMPLED_ROWS], prepend=0) <= _BLANK_TOKENS).mean() > _RARE:
        return False
    is_fine_tuning = getattr(config.encoder_options, "pretrained", False)  # its rows are examples, however short
    assert train.size is not None
    return is_fine_tuning or train.size.bytes > _SENTENCE_BYTES * rows


def measured(prepared: Prepared, data: DataConfig) -> TextSize:
    train = prepared.train
    tokens = len(prepared.train)
    if prepared.entry_ends[1:]:
        sizes = np.diff(train.row_ends[np.subtract(prepared.entry_ends, 1)], prepend=0)
        tokens = int(amounts_per_epoch(sizes, data.weights).sum())
    assert train.size is not None
    return TextSize(tokens, train.size.bytes * tokens // len(train), len(prepared.vocabulary), prepared.whole)


def _with_first_counts(prepared: Prepared, first_counts: np.ndarray | None) -> Prepared:
    return replace(prepared, vocabulary=replace(prepared.vocabulary, first_counts=first_counts))


def _require_same_vocabulary(vocab: VocabConfig, saved: Checkpoint) -> None:
    """A run needs only its stored vocabulary. A file is read again if it is at hand, so that a change shows."""
    before = saved.config.vocabulary_keys
    own = saved.vocabulary
    name = vocab.file or vocab.tokenizer
    is_renamed = name != (before.file or before.tokenizer)
    if not (name and can_check_vocabulary_file(own) and (is_renamed or os.path.exists(name))):
        return
    given = given_vocabulary(vocab, own.splitting)
    if given is None or (given.words, given.eos) != (own.words, own.eos):
        raise InputError(f"{saved.path} holds a run with another vocabulary than {name}. Choose another run.dir")
