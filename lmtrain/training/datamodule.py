"""The LightningDataModule: a config's text, as batches for training and for exact evaluation."""

from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from lmtrain.config.data import DataConfig
from lmtrain.config.schema import Component, Config
from lmtrain.data.batches import Order, training_order
from lmtrain.data.cache import Prepared, encode_text, grown_vocabulary, prepare
from lmtrain.data.held_out import is_trained_on
from lmtrain.data.numbering import can_continue
from lmtrain.data.origin import Origin
from lmtrain.data.sources import MissingSplit
from lmtrain.data.stream import Stream
from lmtrain.data.token_files import Text
from lmtrain.data.vocabulary import Vocabulary, ids_in_pass
from lmtrain.encoders import ENCODERS
from lmtrain.inference.evaluate import BATCH_SIZE, Segments, span_batches
from lmtrain.runtime import ranks
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import digest
from lmtrain.stats import Corpus
from lmtrain.storage.checkpoint import Checkpoint
from lmtrain.storage.folders import open_model
from lmtrain.storage.run_state import RunState
from lmtrain.training.loader import CachedLoader, EvaluationLoader, StreamLoader

_MOST_UNWINDOWED = 4096  # one rank holds the whole row, however many share the batch
_COUNTED_ROWS = 1 << 20


class TextDataModule(LightningDataModule):
    """Reads the config's `data` and `vocab` sections. `data.batch_size` is the global batch, shared by all ranks."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._data, self._vocab, self._seed = config.data, config.vocabulary_keys, config.run.seed
        self._encoder, self._init_from = config.architecture.encoder, config.run.init_from
        self._loader: CachedLoader | StreamLoader | None = None
        self._stored: Vocabulary | None = None
        self._began_on: Origin | None = None

    def continue_run(self, saved: RunState) -> None:
        """The text then comes from the commit, and is split and batched in the way, that the run began with."""
        if self._stored is None:
            for name in ("prepared", "order", "stream", "corpus", "fingerprint"):  # made as for a new run
                vars(self).pop(name, None)
        self._stored = saved.vocabulary
        self._began_on = saved.origin

    def require_same_shards(self, saved: RunState, name: object) -> None:
        if self._data.streaming:
            saved.origin.require_same_stream(self.prepared.origin, self._data, saved.vocabulary.rules, name)

    def open_source(self) -> Checkpoint | None:
        """The model that `run.init_from` names."""
        if not self._init_from:
            return None
        if ENCODERS.component(self._encoder.name).has_transformers_form:
            raise InputError(
                "run.init_from is not for encoder.name=hf: export that run with --format transformers, "
                "and give the folder as encoder.model"
            )
        return open_model(self._init_from)

    @cached_property
    def prepared(self) -> Prepared:
        if self._stored is not None and self._began_on is not None:
            prepared = prepare(self._data, self._vocab, self._stored, self._began_on.commit_for(self._data))
            longest, first_counts = self._began_on.longest_row, self._stored.first_counts
        else:
            longest = longest_row(self._data, self._encoder)  # which refuses a bad model before any text
            prepared, first_counts = self._prepared_anew()
        vocabulary = replace(prepared.vocabulary, first_counts=first_counts)
        return replace(prepared, vocabulary=vocabulary, origin=replace(prepared.origin, longest_row=longest))

    def _prepared_anew(self) -> tuple[Prepared, np.ndarray | None]:
        """(the text, the counts that laid out the source's tables if its words keep their ids)."""
        if (source := self.open_source()) is None:
            return prepare(self._data, self._vocab), None
        earlier, grown = source.vocabulary, None
        if can_continue(earlier, self._vocab):
            grown = grown_vocabulary(self._data, self._vocab, earlier, source.run.learned)
        prepared = prepare(self._data, self._vocab, grown)
        keeps_ids = prepared.vocabulary.words[: len(earlier)] == earlier.words
        return prepared, earlier.founding_counts if keeps_ids else None

    @cached_property
    def order(self) -> Order:
        prepared = self.prepared
        return training_order(prepared.train, self._data, self._seed, prepared.origin.longest_row, prepared.entry_ends)

    @cached_property
    def stream(self) -> Stream | None:
        if not self._data.streaming:
            return None
        prepared = self.prepared
        source = prepared.source(self._data, "train")
        return Stream(
            source, prepared.vocabulary, self._data, self._seed, prepared.held_out, prepared.origin.longest_row
        )

    @property
    def batches_per_epoch(self) -> int | None:
        """For a stream this is an estimate, or None if the stream is longer than its sample."""
        return self.order.batches_per_epoch if self.prepared.whole else None

    @cached_property
    def corpus(self) -> Corpus:
        prepared, vocabulary = self.prepared, self.prepared.vocabulary
        has_inner_eos = vocabulary.counts[vocabulary.eos] > len(prepared.train.row_ends)
        return Corpus(
            vocabulary.training_counts,
            prepared.train.tokens,
            words=vocabulary.words,
            seed=self._seed,
            eos=vocabulary.eos,
            eos_parts_rows=self._data.mode == "continuous" and not has_inner_eos,
            cache=prepared.folder,
            report=say,
            first_counts=vocabulary.first_counts,
        )

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the text wherever its files lie. For a stream, it covers the sample and the number of shards."""
        return self.prepared.run_fingerprint(self.stream.shard_count if self.stream else None)

    def describe(self) -> str:
        data = self.prepared
        sample = "" if data.whole else "a sample of "
        held_out = ", held out from the training text" if data.held_out else ""
        unit = "characters" if data.vocabulary.splitting.split == "characters" else "words"
        return (
            f"{len(data.vocabulary):,} {unit}, {sample}{len(data.train):,} training tokens, "
            f"{len(data.valid):,} validation tokens{held_out}"
        )

    def prepare_data(self) -> None:
        _ = self.prepared

    def train_dataloader(self) -> CachedLoader | StreamLoader:
        trainer: Any = self.trainer
        module = trainer.lightning_module
        reading = (
            lambda: (trainer.current_epoch, module.run.progress),
            partial(ids_in_pass, self.prepared.vocabulary, self._seed),
            module.model.context_size,
            module.model.encoder.lookahead_tokens,
            trainer.strategy.root_device,
        )
        self._close()
        self._report_cut_rows()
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
        text = encode_text(source, vocabulary := self.prepared.vocabulary, self._data.mode)
        module: Any = self.trainer and self.trainer.lightning_module
        learned = [self.prepared.train.sample, *(module.run.learned if module else ())]
        if any(each.covers(text.sample) for each in learned) or is_trained_on(self._data, "test", vocabulary.rules):
            raise InputError(f"most of the test text, {source}, is also in the training text")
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
            longest = self.prepared.origin.longest_row or self._data.seq_len
            if note := note_on_cut_rows(self.prepared.train, longest, self._data, self._encoder):
                say(note)

    def _close(self) -> None:
        if self._loader is not None:
            self._loader.close()

    def _evaluation_loader(self, text: Text) -> EvaluationLoader:
        trainer: Any = self.trainer
        segments, rows = Segments.of(trainer.lightning_module.model), BATCH_SIZE * ranks.place().world
        return EvaluationLoader(text, partial(span_batches, text, self._data.mode, rows, segments))


def longest_row(data: DataConfig, encoder: Component) -> int:
    """How many tokens of a row, with its end, train as one sequence. It never depends on the number of ranks."""
    context = ENCODERS.component(encoder.name).window_for(encoder.options, data.seq_len) or _MOST_UNWINDOWED
    return max(data.seq_len, min(context, data.batch_size * data.seq_len))


def note_on_cut_rows(text: Text, longest: int, data: DataConfig, encoder: Component) -> str | None:
    cut, most = 0, 0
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
        f"warning: {cut:,} of {rows} training rows have more than {longest:,} tokens, and train in pieces that each "
        f"start afresh. The longest has {most:,}. Raise {key} in a new run to keep more of them whole"
    )
