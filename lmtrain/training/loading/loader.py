"""The iterables that stand in for DataLoaders.

Slicing a batch from the token cache takes microseconds, and streams read ahead in their own threads, so worker
processes would gain nothing. Every rank plans the same global batch and takes its own part of it.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch

from lmtrain.data.batches import Batch, Order, PlannedBatch, Spans, gather
from lmtrain.data.cache.token_files import Text
from lmtrain.data.seen.text_record import TextRecord
from lmtrain.data.stream import Position, Stream, WeightedStream
from lmtrain.runtime import ranks
from lmtrain.stats.sequences import within_document
from lmtrain.storage.progress import Progress

PlannedBatches = Generator[tuple[Text, PlannedBatch, Position | None, TextRecord | None], None, None]


class TrainingBatch(NamedTuple):
    batch: Batch  # this rank's sequences, or the last microbatch of them
    continues: bool  # whether each sequence carries on from the batch before
    tokens: int  # on all ranks
    number: int  # in its epoch
    position: Position | None  # in the stream, after this batch
    record: TextRecord | None = None  # the hashes of the stream's next part, with that part's first batch
    earlier: tuple[Batch, ...] = ()  # the other microbatches. All ranks have equally many
    sequences: int = 0  # on this rank, which the microbatches divide as `Spans.share` does


class EvaluationBatch(NamedTuple):
    text: Text
    spans: Spans  # of all ranks


class _TrainingLoader:
    def __init__(
        self,
        where: Callable[[], tuple[int, Progress]],
        epoch_id_map: Callable[[int], np.ndarray | None],
        history: int,
        lookahead: int,
        document_end: int | None,
        microbatch_size: int | None,
        device: torch.device,
    ) -> None:
        """`where` gives the Trainer's epoch and the module's progress, at the moment when an epoch's batches start."""
        self._where = where
        self._ids_in_pass = epoch_id_map
        self._history = history
        self._lookahead = lookahead
        self._document_end = document_end
        self._microbatch_size = microbatch_size
        self._device = device
        self._running: Generator[TrainingBatch, None, None] | None = None

    def __iter__(self) -> Iterator[TrainingBatch]:
        self.close()
        self._running = self._rest_of_epoch()
        return self._running

    def close(self) -> None:
        if self._running is not None:
            self._running.close()

    def make_batch(self, text: Text, planned: PlannedBatch, id_map: np.ndarray | None = None) -> list[Batch]:
        """This rank's microbatches. Each takes part in collectives, so the rank with most sequences sets how many."""
        spans, shift, _ = planned
        place = ranks.place()
        count = -(-len(spans.feed) // (place.world * self._microbatch_size)) if self._microbatch_size else 1
        own = spans.share(place)
        parts = (own.share(ranks.Place(index, count)) for index in range(count))
        batches = [gather(text, part, spans.length(), self._history, self._lookahead, shift, id_map) for part in parts]
        if (eos := self._document_end) is None:
            return batches
        return [batch._replace(context=within_document(batch.context, eos, padding=eos)) for batch in batches]

    # The position is saved with the module, because Lightning may have fetched a batch that isn't trained yet.
    # These two methods tell Lightning that the loader does resume.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def _rest_of_epoch(self) -> Generator[TrainingBatch, None, None]:
        epoch, progress = self._where()
        if epoch < progress.epochs:
            return
        first, position = (progress.epoch_batches, progress.position) if epoch == progress.epochs else (0, None)
        id_map = self._ids_in_pass(epoch)
        with closing(self._plan(epoch, first, position)) as plan:
            ready: list[TrainingBatch] = []  # one batch ahead, so that its copy is queued early
            for index, (text, planned, after, record) in enumerate(plan, first):
                *earlier, last = (part.to(self._device) for part in self.make_batch(text, planned, id_map))
                item = TrainingBatch(last, planned.continues, planned.spans.tokens(), index, after, record)
                sequences = len(planned.spans.share(ranks.place()).feed)
                ready.append(item._replace(earlier=tuple(earlier), sequences=sequences))
                if len(ready) > 1:
                    yield ready.pop(0)
            yield from ready

    def _plan(self, epoch: int, first: int, position: Position | None) -> PlannedBatches:
        raise NotImplementedError


class CachedLoader(_TrainingLoader):
    def __init__(self, text: Text, order: Order, *args: Any) -> None:
        super().__init__(*args)
        self._text = text
        self._order = order

    def __len__(self) -> int:
        return self._order.batches_per_epoch

    def _plan(self, epoch: int, first: int, position: Position | None) -> PlannedBatches:
        for index in range(first, len(self)):
            yield self._text, self._order.batch(epoch * len(self) + index), None, None


class StreamLoader(_TrainingLoader):
    def __init__(self, stream: Stream | WeightedStream, *args: Any) -> None:
        super().__init__(*args)
        self._stream = stream

    def _plan(self, epoch: int, first: int, position: Position | None) -> PlannedBatches:
        yield from self._stream.batches(epoch, position)


class EvaluationLoader:
    def __init__(self, text: Text, spans: Callable[[], Iterator[Spans]]) -> None:
        self._text = text
        self._spans = spans
        self._length = sum(1 for _ in spans())

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[EvaluationBatch]:
        return (EvaluationBatch(self._text, spans) for spans in self._spans())
