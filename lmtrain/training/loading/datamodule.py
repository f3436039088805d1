"""The LightningDataModule: a config's text, as batches for training and for exact evaluation."""

import math
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from lmtrain.config.data import DataConfig
from lmtrain.config.schema import Component, Config
from lmtrain.data.batches import Order, training_order
from lmtrain.data.cache.prepared import Prepared, encode_text
from lmtrain.data.cache.token_files import Text
from lmtrain.data.rows import MissingSplit, Source
from lmtrain.data.seen.share import Record
from lmtrain.data.seen.text_record import HeldOutIndex
from lmtrain.data.sources.entries import heaviest_first
from lmtrain.data.sources.origin import Origin
from lmtrain.data.stream import Stream, WeightedStream
from lmtrain.data.vocabulary.vocabulary import epoch_id_map
from lmtrain.encoders.base import ENCODERS
from lmtrain.inference.evaluator import BATCH_SIZE, Segments, span_batches
from lmtrain.runtime import ranks
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import digest
from lmtrain.stats.corpus import Corpus
from lmtrain.storage.checkpoint import Checkpoint
from lmtrain.training.loading.loader import CachedLoader, EvaluationLoader, StreamLoader
from lmtrain.training.loading.text import continued_text, new_text, require_unseen, stored_text, with_documents_decided

_MOST_UNWINDOWED = 4096  # tokens in a row, for an encoder without a window. One rank holds the whole row
_COUNTED_ROWS = 1 << 20


class TextDataModule(LightningDataModule):
    """Reads the config's `data` and `vocab` sections. `data.batch_size` is the global batch, shared by all ranks."""

    def __init__(self, config: Config, *, _prepared: Prepared | None = None, _saved: Checkpoint | None = None) -> None:
        super().__init__()
        self._loader: CachedLoader | StreamLoader | None = None
        self._use(config, _prepared, _saved)

    def continue_run(self, config: Config, saved: Checkpoint) -> None:
        """Reads the text as the checkpoint's run did. A user's Trainer names its checkpoint only after `__init__`."""
        self._use(config, continued_text(config, saved), saved)

    def read_as(self, saved: Checkpoint) -> None:
        """Reads the config's text as the checkpoint's run would, in order to evaluate that checkpoint."""
        if not self.prepared.was_read_like(saved.vocabulary):
            self._use(self._config, stored_text(self._config, saved), saved)
        if self.documents != bool(saved.config.data.documents):
            data = replace(self._data, documents=not self.documents)
            self._use(replace(self._config, data=data), self.prepared, saved)
        if saved.vocabulary.words != self.prepared.vocabulary.words:
            raise InputError(f"{saved.path} has another vocabulary than the data: set vocab.file to its vocab.json")

    def _use(self, config: Config, prepared: Prepared | None, saved: Checkpoint | None) -> None:
        self._config = config
        self._data = config.data
        self._prepared = prepared
        self._stored_origin = saved.run.origin if saved else None
        for name in ("documents", "origin", "order", "stream", "corpus", "fingerprint"):
            vars(self).pop(name, None)

    @property
    def prepared(self) -> Prepared:
        if self._prepared is None:
            self._prepared = new_text(self._config)
        return self._prepared

    @cached_property
    def documents(self) -> bool:
        """`data.documents`, which a config for a user's Trainer may have left to the text."""
        return bool(with_documents_decided(self._config, self.prepared).data.documents)

    @cached_property
    def origin(self) -> Origin:
        """Which text this is, and the length at which rows are cut. A resumed run keeps its stored length."""
        stored_origin = self._stored_origin
        longest = (
            stored_origin.longest_row if stored_origin else longest_row(self._data, self._config.architecture.encoder)
        )
        return replace(self.prepared.origin, longest_row=longest)

    @cached_property
    def order(self) -> Order:
        prepared = self.prepared
        return training_order(
            prepared.train, self._data, self._config.run.seed, self.origin.longest_row, prepared.entry_ends
        )

    @cached_property
    def stream(self) -> Stream | WeightedStream | None:
        if not self._data.streaming:
            return None
        prepared = self.prepared
        source = prepared.source(self._data, "train")
        held_out = HeldOutIndex(prepared.held_out_texts().values())
        seed = self._config.run.seed
        longest = self.origin.longest_row
        copies = HeldOutIndex([prepared.valid.excerpt if prepared.held_out and prepared.guards_held_out else []])

        def stream(entry: Source, share: float) -> Stream:
            data = replace(self._data, shuffle_tokens=math.ceil(share * self._data.shuffle_tokens))
            return Stream(entry, prepared.vocabulary, data, seed, prepared.held_out, longest, held_out, copies)

        if not self._data.weights[1:]:
            return stream(source, 1)
        entries = heaviest_first(source, self._data)
        return WeightedStream([stream(*entry) for entry in entries], [share for _, share in entries])

    @property
    def batches_per_epoch(self) -> int | None:
        """For a stream this is an estimate, or None if the stream is longer than its sample."""
        return self.order.batches_per_epoch if self.prepared.whole else None

    @cached_property
    def corpus(self) -> Corpus:
        prepared = self.prepared
        vocabulary = self.prepared.vocabulary
        has_inner_eos = vocabulary.counts[vocabulary.eos] > len(prepared.train.row_ends)
        is_packed = self._data.mode == "continuous"
        return Corpus(
            vocabulary.training_counts,
            prepared.train.tokens,
            words=vocabulary.words,
            seed=self._config.run.seed,
            eos=vocabulary.eos,
            eos_separates_rows=is_packed and (self.documents or not has_inner_eos),
            document_end=vocabulary.eos if self.documents else None,
            cache=prepared.folder,
            report=say,
            first_counts=vocabulary.first_counts,
        )

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the text wherever its files lie. For a stream, it covers the sample and the number of shards."""
        return self.prepared.fingerprint

    def check_stream(self, record: Record) -> None:
        """Refuses a stream that has held too much of the held-out text. `record` is of all that it has given."""
        if self.stream and self.prepared.guards_held_out:
            for name, rows in self.prepared.held_out_texts().items():
                require_unseen([record], rows, name, self._data, "the stream so far")

    def describe(self) -> str:
        data = self.prepared
        sample = "" if data.whole else "a sample of "
        held_out = ", held out from the training text" if data.held_out else ""
        unit = data.vocabulary.splitting.split if data.vocabulary.splitting.split == "characters" else "words"
        unit = "pieces" if data.vocabulary.tokenizer_json else unit
        documents = f" in {len(data.train.row_ends):,} documents" if self.documents else ""
        return (
            f"{len(data.vocabulary):,} {unit}, {sample}{len(data.train):,} training tokens{documents}, "
            f"{len(data.valid):,} validation tokens{held_out}"
        )

    def prepare_data(self) -> None:
        _ = self.prepared

    def train_dataloader(self) -> CachedLoader | StreamLoader:
        trainer: Any = self.trainer
        module = trainer.lightning_module
        reading = (
            lambda: (trainer.current_epoch, module.run.progress),
            partial(epoch_id_map, self.prepared.vocabulary, self._config.run.seed),
            module.model.context_size,
            module.model.encoder.lookahead_tokens,
            module.model.document_end,
            module.config.trainer.microbatch_size,
            trainer.strategy.root_device,
        )
        self._close()
        self._report_cut_rows()
        encoder = module.model.encoder
        if self.documents and encoder.window and not encoder.separates_documents:
            say("warning: this encoder attends across documents in training. data.mode=sentences keeps them apart")
        if self.stream is None:
            self._loader = CachedLoader(self.prepared.train, self.order, *reading)
        elif len(set(ranks.gather_objects(digest(asdict(self.prepared.origin))))) > 1:
            raise InputError(
                "the ranks found different versions of the text: set data.revision, or copy the files again"
            )
        else:
            self._loader = StreamLoader(self.stream, *reading)
        return self._loader

    def val_dataloader(self) -> EvaluationLoader:
        return self._evaluation_loader(self.prepared.valid)

    def test_dataloader(self) -> EvaluationLoader:
        source = self.prepared.source(self._data, "test")
        text = encode_text(source, self.prepared.vocabulary, self._data.mode)
        module: Any = self.trainer and self.trainer.lightning_module
        learned = module.run.learned if module else self.prepared.learned
        require_unseen(learned, text.excerpt, f"the test text, {source},", self._data, "the training text")
        return self._evaluation_loader(text)

    def predict_dataloader(self) -> EvaluationLoader:
        """The test text, or the validation text if the config has none."""
        try:
            return self.test_dataloader()
        except MissingSplit:
            return self.val_dataloader()

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Training batches are there already. Evaluation batches hold only positions, which are read in chunks."""
        return batch

    def teardown(self, stage: str) -> None:
        self._close()

    def on_exception(self, exception: BaseException) -> None:
        self._close()

    def _report_cut_rows(self) -> None:
        if self._data.mode == "sentences":
            longest = self.origin.longest_row or self._data.seq_len
            if note := note_on_cut_rows(self.prepared.train, longest, self._data, self._config.architecture.encoder):
                say(note)

    def _close(self) -> None:
        if self._loader is not None:
            self._loader.close()

    def _evaluation_loader(self, text: Text) -> EvaluationLoader:
        trainer: Any = self.trainer
        segments = Segments.of(trainer.lightning_module.model)
        rows = BATCH_SIZE * ranks.place().world
        mode = replace(self._data, documents=self.documents).scoring_mode
        return EvaluationLoader(text, partial(span_batches, text, mode, rows, segments))


def longest_row(data: DataConfig, encoder: Component) -> int:
    """How many tokens of a row, with its end, train as one sequence. It never depends on the number of ranks."""
    context = ENCODERS.component(encoder.name).window_for(encoder.options, data.seq_len) or _MOST_UNWINDOWED
    return max(data.seq_len, min(context, data.batch_size * data.seq_len))


def note_on_cut_rows(text: Text, longest: int, data: DataConfig, encoder: Component) -> str | None:
    cut = 0
    most = 0
    for first in range(0, len(text.row_ends), _COUNTED_ROWS):
        lengths = np.diff(
            text.row_ends[first : first + _COUNTED_ROWS], prepend=text.row_ends[first - 1] if first else 0
        )
        cut += int((lengths > longest).sum())
        most = max(most, int(lengths.max()))
    if not cut:
        return None
    rows = f"the first {len(text.row_ends):,}" if data.streaming else f"{len(text.row_ends):,}"
    key = ENCODERS.component(encoder.name).window_key if longest < data.batch_size * data.seq_len else "data.seq_len"
    return (
        f"warning: {cut:,} of {rows} training rows have more than {longest:,} tokens, and train in parts that each "
        f"start afresh. The longest has {most:,}. Raise {key} in a new run to keep more of them whole"
    )
