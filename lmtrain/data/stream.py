"""Training straight from the source, with no token cache.

When an epoch begins, the source's shards are divided into one *feed* for each rank, and a feed's shards among its
workers. A worker reads and tokenises a *block* of rows. In each *round* every feed that still has text gives its next
block, and the ranks exchange these. The round is then batched like a small cached text, as a pure function of the
seed and of where its blocks start. So:

- every rank has a part in every batch, however unequal the shards are;
- a position is a few integers, and resuming reads one round again;
- a run can resume on another number of ranks, which then divide the same feeds among them.

With `data.weights`, each source has rounds of its own. The source with the greatest weight *leads*: each of its rounds
is joined by as many tokens of the others as keeps the shares, and its end is the epoch's. The others go on from where
they stopped, and start over when they run out.
"""

import itertools
import math
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from lmtrain.config.data import DataConfig
from lmtrain.data.batches import PlannedBatch, block_order
from lmtrain.data.cache.token_files import Text, encode_rows
from lmtrain.data.rows import RETRY_SECONDS, ReadError, Source
from lmtrain.data.seen.text_record import HeldOutIndex, Recorder, TextRecord
from lmtrain.data.sources.held_out import is_held_out
from lmtrain.data.vocabulary.vocabulary import OOV_ID, Vocabulary
from lmtrain.runtime import ranks
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError, TrainingError
from lmtrain.runtime.ranks import Place

_PASSAGE_TOKENS = 4096  # in continuous mode, rows stay in order for about this long
_ENCODED_CHARACTERS = 1 << 18

Cursor = tuple[int, int]  # (shard in the worker's list, row in that shard)


class FeedPosition(NamedTuple):
    cursors: tuple[Cursor | None, ...]  # where each worker's next block starts; None after its last block
    turn: int  # the worker that gives the next block
    trained: int = 0  # batches of that block that a checkpoint of format 1 had already trained on


Feeds = tuple[FeedPosition | None, ...]  # None for a feed that hasn't begun


class SourcePosition(NamedTuple):
    """Where a weighted source that doesn't lead stands."""

    feeds: Feeds  # at the start of its round
    passes: int = 0  # that it has finished
    used: int = 0  # tokens of that round
    surplus: float = 0.0  # tokens that it has given beyond its share, since it gives only whole tokens or rows


class Position(NamedTuple):
    """Where the stream stands within an epoch. It is the same on all ranks."""

    feeds: Feeds  # at the start of the round
    batch: int  # how many of the round's batches are done
    others: tuple[SourcePosition, ...] = ()  # also at the start of the round

    def for_next_epoch(self) -> "Position | None":
        return Position((None,) * len(self.feeds), 0, self.others) if self.others else None

    def to_plain(self) -> list[Any]:
        def plain(feeds: Feeds) -> list[Any]:
            return [feed and tuple(feed) for feed in feeds]

        return [plain(self.feeds), self.batch, *([plain(feeds), *rest] for feeds, *rest in self.others)]

    @classmethod
    def from_plain(cls, plain: list[Any]) -> "Position":
        def feeds(stored: list[Any]) -> Feeds:
            return tuple(feed and FeedPosition(*feed) for feed in stored)

        own, batch, *others = plain
        return cls(feeds(own), batch, tuple(SourcePosition(feeds(stored), *rest) for stored, *rest in others))


class StreamBatch(NamedTuple):
    text: Text
    planned: PlannedBatch
    after: Position
    record: TextRecord | None  # the hashes of the round's text, given only with its first batch


class _Block(NamedTuple):
    text: Text
    order_seed: int
    start: FeedPosition
    after: FeedPosition
    record: TextRecord


class _Round(NamedTuple):
    text: Text
    order_seed: int
    start: Feeds
    after: Feeds
    record: TextRecord


class _Worker:
    """Reads some shards. Of their rows it keeps every `stripe.world`-th, starting from row `stripe.rank`."""

    def __init__(self, shards: list[Source], stripe: Place, cursor: Cursor, stream: "Stream") -> None:
        self._shards = shards
        self._stripe = stripe
        self._cursor = cursor
        self._stream = stream
        self._rows = self._read()

    def close(self) -> None:
        self._rows.close()

    def next_block(self) -> tuple[Text | None, Cursor, TextRecord]:
        """The block at the cursor, unshuffled, the cursor after it, and its record."""
        stream = self._stream
        vocabulary = stream.vocabulary
        recorder = Recorder(stream.held_out)
        parts: list[np.ndarray] = []
        tokens = 0
        while tokens < stream.data.shuffle_tokens and not stream.closed:
            rows = _take(self._rows, min(_ENCODED_CHARACTERS, stream.data.shuffle_tokens))
            if not rows:
                break
            rows = stream.kept_out.removed_from(rows)
            recorder.add(rows)
            encoded = encode_rows(rows, vocabulary)
            parts += encoded
            tokens += sum(map(len, encoded))
        if not parts:
            return None, self._cursor, recorder.record()
        block = np.concatenate(parts)
        block[block == OOV_ID] = vocabulary.unk or 0
        return Text(block, np.cumsum([len(part) for part in parts]), vocabulary.eos), self._cursor, recorder.record()

    def _read(self) -> Generator[str, None, None]:
        waits = iter(RETRY_SECONDS)
        while self._cursor[0] < len(self._shards):
            shard, first = self._cursor
            try:
                with closing(self._shards[shard].rows()) as batches:
                    for number, row in itertools.islice(enumerate(itertools.chain.from_iterable(batches)), first, None):
                        self._cursor = shard, number + 1
                        if number % self._stripe.world == self._stripe.rank and self._stream.wants(row):
                            yield row
            except ReadError as error:
                waits = iter(RETRY_SECONDS) if self._cursor[1] > first else waits
                wait = next(waits, None)
                if wait is None or self._stream.closed:
                    raise
                say(f"{error}. Trying again in {wait} s", every_rank=True)
                time.sleep(wait)
            else:
                self._cursor = (shard + 1, 0)
                waits = iter(RETRY_SECONDS)


def _take(rows: Iterable[str], characters: int) -> list[str]:
    taken = []
    for row in rows:
        taken.append(row)
        characters -= len(row) + 1
        if characters <= 0:
            break
    return taken


class _Feed:
    """The blocks of one part of the source, from its workers in turn. Each worker reads one block ahead."""

    def __init__(self, stream: "Stream", epoch: int, place: Place, start: FeedPosition | None) -> None:
        order = np.random.default_rng([stream.seed, epoch]).permutation(stream.shard_count)
        shards = [stream.shards[index] for index in order]
        stripe = place
        if len(shards) >= place.world:  # with fewer shards than feeds, each reads them all and keeps every Wth row
            shards = shards[place.owned_rows()]
            stripe = ranks.ALONE
        count = min(stream.data.workers, len(shards))
        self._stream = stream
        self._epoch = epoch
        self._place = place
        self._position = start or FeedPosition(((0, 0),) * count, 0)
        self._workers = {
            index: _Worker(shards[index::count], stripe, cursor, stream)
            for index, cursor in enumerate(self._position.cursors)
            if cursor is not None
        }
        self._pool = ThreadPoolExecutor(count)
        self._coming = {index: self._pool.submit(worker.next_block) for index, worker in self._workers.items()}

    def close(self) -> None:
        self._pool.shutdown()
        for worker in self._workers.values():
            worker.close()

    def next_block(self) -> _Block | None:
        while any(self._position.cursors):
            start = self._position
            block = None
            cursors = list(start.cursors)
            turn = start.turn
            cursor = cursors[turn]
            if cursor is not None:
                block, after, record = self._coming[turn].result()
                cursors[turn] = None if block is None else after
            self._position = FeedPosition(tuple(cursors), (turn + 1) % len(cursors))
            if block is not None and cursor is not None:
                self._coming[turn] = self._pool.submit(self._workers[turn].next_block)
                random = np.random.default_rng([self._stream.seed, self._epoch, self._place.rank, turn, *cursor])
                block = _shuffled(block, random) if self._stream.data.mode == "continuous" else block
                seed = int(random.integers(2**32))
                block = self._untrained(block, seed, start.trained)
                if len(block):
                    return _Block(block, seed, start, self._position, record)
        return None

    def _untrained(self, block: Text, seed: int, trained: int) -> Text:
        """The tokens of a block that a checkpoint of format 1, whose ranks batched their own blocks, hasn't trained."""
        if not trained:
            return block
        data = self._stream.data
        lanes = len(range(data.batch_size)[self._place.share(data.batch_size)])
        order = block_order(block, replace(data, batch_size=lanes), seed)
        is_left = np.ones(len(block), bool)
        for spans in (order.batch(index).spans for index in range(trained)):
            for first, stop in zip(spans.score, spans.stop, strict=True):
                is_left[first:stop] = False
        row_ends = np.unique(np.cumsum(is_left)[block.row_ends - 1])
        return Text(block.tokens[is_left], row_ends[row_ends > 0], block.eos)


class Stream:
    """The global batches of a source. All ranks must read them together."""

    def __init__(
        self,
        source: Source,
        vocabulary: Vocabulary,
        data: DataConfig,
        seed: int,
        holds_out: bool,
        longest_row: int | None = None,
        held_out: HeldOutIndex | None = None,
        kept_out: HeldOutIndex | None = None,
    ) -> None:
        """The rows that it reads are compared with the texts `held_out`, and passages of `kept_out` are removed.

        With `holds_out`, it skips the rows that `is_held_out` picks for validation.
        """
        self.held_out = held_out or HeldOutIndex()
        self.kept_out = kept_out or HeldOutIndex()
        self.vocabulary = vocabulary
        self.data = data
        self.seed = seed
        self.closed = False
        self.source = source
        self.shards = source.shards()
        self._holds_out = holds_out
        self.shard_count = len(self.shards)
        self._longest_row = longest_row

    def wants(self, row: str) -> bool:
        return not (self._holds_out and is_held_out(row)) and (self.data.mode == "continuous" or bool(row.strip()))

    def batches(self, epoch: int, start: Position | None) -> Generator[StreamBatch, None, None]:
        """The rest of an epoch."""
        feeds, done, _ = start or Position((None,) * ranks.place().world, 0)
        with closing(self.rounds(epoch, feeds)) as rounds:
            for each in rounds:
                yield from self.batches_of(each, Position(each.start, done))
                done = 0

    def batches_of(self, each: _Round, start: Position, end: Position | None = None) -> Iterator[StreamBatch]:
        """The rest of a round. `end` may stand for the position after its last batch."""
        order = block_order(each.text, self.data, each.order_seed, self._longest_row)
        for index in range(start.batch, order.batches_per_epoch):
            after = end if end and index + 1 == order.batches_per_epoch else start._replace(batch=index + 1)
            yield StreamBatch(each.text, order.batch(index), after, each.record if index == start.batch else None)

    def rounds(self, epoch: int, positions: Feeds) -> Generator[_Round, None, None]:
        self.closed = False
        own = range(len(positions))[ranks.place().owned_rows()]
        feeds = {index: _Feed(self, epoch, Place(index, len(positions)), positions[index]) for index in own}
        try:
            while blocks := _next_round(feeds):
                text = _joined([block.text for block in blocks.values()])
                at_start = tuple(blocks[index].start if index in blocks else at for index, at in enumerate(positions))
                record = reduce(TextRecord.plus, (block.record for block in blocks.values()))
                positions = tuple(blocks[index].after if index in blocks else at for index, at in enumerate(positions))
                yield _Round(text, next(iter(blocks.values())).order_seed, at_start, positions, record)
        finally:
            self.closed = True
            for feed in feeds.values():
                feed.close()


class WeightedStream:
    """The global batches of several sources, in the shares of their weights. All ranks must read them together."""

    def __init__(self, streams: Sequence[Stream], weights: Sequence[float]) -> None:
        """The first stream leads."""
        self._lead, *self._others = streams
        self._ratios = [weight / weights[0] for weight in weights[1:]]

    def batches(self, epoch: int, start: Position | None) -> Generator[StreamBatch, None, None]:
        """The rest of an epoch."""
        fresh = (None,) * ranks.place().world
        feeds, done, places = start or Position(fresh, 0, (SourcePosition(fresh),) * len(self._others))
        with ExitStack() as stack:
            others = [stack.enter_context(closing(_Follower(*pair))) for pair in zip(self._others, places, strict=True)]
            for lead in stack.enter_context(closing(self._lead.rounds(epoch, feeds))):
                before = Position(lead.start, done, tuple(other.position for other in others))
                parts = [lead]
                for other, ratio in zip(others, self._ratios, strict=True):
                    parts += other.take(ratio * len(lead.text))
                record = reduce(TextRecord.plus, (part.record for part in parts))
                mixed = lead._replace(text=_joined([part.text for part in parts]), record=record)
                end = Position(lead.after, 0, tuple(other.position for other in others))
                yield from self._lead.batches_of(mixed, before, end)
                done = 0


class _Follower:
    """A source that doesn't lead, as a text without end."""

    def __init__(self, stream: Stream, position: SourcePosition) -> None:
        self._stream = stream
        self.position = position
        self._rounds = stream.rounds(position.passes, position.feeds)
        self._round: _Round | None = None

    def close(self) -> None:
        self._rounds.close()

    def take(self, share: float) -> list[_Round]:
        """Its next `share` tokens, as parts of its rounds. In sentences mode, rows stay whole."""
        parts = []
        owed = share - self.position.surplus
        while owed > 0:
            current = self._current()
            text = current.text
            first = self.position.used
            stop = min(first + math.ceil(owed), len(text))
            if self._stream.data.mode == "sentences":
                stop = int(text.row_ends[np.searchsorted(text.row_ends, stop)])
            ends = np.append(text.row_ends[(first < text.row_ends) & (text.row_ends < stop)], stop)
            parts.append(current._replace(text=Text(text.tokens[first:stop], ends - first, text.eos)))
            owed -= stop - first
            self.position = self.position._replace(used=stop)
            if stop == len(text):
                self.position = self.position._replace(feeds=current.after, used=0)
                self._round = None
        self.position = self.position._replace(surplus=-owed)
        return parts

    def _current(self) -> _Round:
        while self._round is None:
            self._round = next(self._rounds, None)
            if self._round is None:
                if not any(self.position.feeds):
                    raise TrainingError(f"data.weights: {self._stream.source} has no text left to train on")
                self.position = SourcePosition((None,) * len(self.position.feeds), self.position.passes + 1)
                self._rounds = self._stream.rounds(self.position.passes, self.position.feeds)
        return self._round


def _next_round(feeds: dict[int, _Feed]) -> dict[int, _Block]:
    """The next block of every rank's feeds, in the order of the feeds."""
    with ranks.together():
        try:
            own = {index: block for index, feed in feeds.items() if (block := feed.next_block())}
        except InputError as error:
            raise TrainingError(str(error)) from error
    blocks = {index: block for part in ranks.gather_objects(own) for index, block in part.items()}
    return {index: blocks[index] for index in sorted(blocks)}


def _joined(texts: list[Text]) -> Text:
    starts = np.cumsum([0, *map(len, texts[:-1])])
    row_ends = np.concatenate([text.row_ends + start for text, start in zip(texts, starts, strict=True)])
    return Text(np.concatenate([text.tokens for text in texts]), row_ends, texts[0].eos)


def _shuffled(block: Text, random: np.random.Generator) -> Text:
    """Whole passages in a random order, so that context still runs across rows."""
    cuts = np.unique(block.row_ends[np.searchsorted(block.row_ends, np.arange(1, len(block), _PASSAGE_TOKENS)[1:])])
    passages = np.split(block.tokens, cuts)
    tokens = np.concatenate([passages[index] for index in random.permutation(len(passages))])
    return replace(block, tokens=tokens, row_ends=np.array([len(tokens)]))
