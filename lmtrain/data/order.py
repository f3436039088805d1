"""The order of training. Global batch k is a pure function of (text, seed, k), so resuming needs only k."""

from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from lmtrain.config.data import DataConfig
from lmtrain.data.batches import Spans, cut_by_budget, row_bounds
from lmtrain.data.token_files import Text
from lmtrain.errors import InputError

_BLOCK_ROWS = 1 << 16


class Planned(NamedTuple):
    spans: Spans
    shift: int  # of the text, for `gather`
    continues: bool  # whether each sequence carries on from the batch before


class Order(Protocol):
    batches_per_epoch: int

    def batch(self, index: int) -> Planned: ...


def training_order(text: Text, data: DataConfig, seed: int, longest_row: int | None = None) -> Order:
    if len(text) < data.batch_size * data.seq_len:
        raise InputError(
            f"the training text has {len(text):,} tokens, fewer than one batch of data.batch_size × data.seq_len = "
            f"{data.batch_size} × {data.seq_len}. Lower those, or add text"
        )
    return block_order(text, data, seed, longest_row)


def block_order(text: Text, data: DataConfig, seed: int, longest_row: int | None = None) -> Order:
    """For a text of any length."""
    if data.mode == "continuous":
        return _Lanes(text, data.batch_size, data.seq_len, seed)
    return _Rows(text, data.batch_size * data.seq_len, longest_row or data.seq_len, seed)


class _Lanes:
    """The text is cut into `batch_size` lanes that advance together. Each later pass rotates it first."""

    def __init__(self, text: Text, batch_size: int, seq_len: int, seed: int) -> None:
        self._tokens, self._seq_len, self._seed = len(text), seq_len, seed
        self.batches_per_epoch = -(-len(text) // (batch_size * seq_len))
        self._lanes = np.arange(batch_size) * self.batches_per_epoch * seq_len

    def batch(self, index: int) -> Planned:
        epoch, step = divmod(index, self.batches_per_epoch)
        shift = int(np.random.default_rng([self._seed, epoch]).integers(self._tokens)) if epoch else 0
        start = self._lanes + step * self._seq_len
        stop = np.minimum(start + self._seq_len, self._tokens)
        return Planned(
            Spans(start, start, stop, 0 * start - shift, 0 * start + self._tokens), shift, continues=step > 0
        )


class _Rows:
    """Independent rows, batched with others of their length, so that there is next to no padding.

    Rows are dealt into blocks like cards, so a block samples the whole text and memory doesn't grow with it.
    A row longer than `longest` is cut into pieces, each starting from the word before it.
    """

    def __init__(self, text: Text, budget: int, longest: int, seed: int) -> None:
        self._text = text
        self._budget = budget
        self._longest = longest
        self._seed = seed
        self._blocks = -(-len(text.row_ends) // _BLOCK_ROWS)
        self._shuffled = lru_cache(1)(self._shuffle)
        # Shuffling only reorders rows of equal length, so a block has as many batches in every pass.
        self._sizes = np.array([len(self._shuffle(0, block)) for block in range(self._blocks)])
        self.batches_per_epoch = int(self._sizes.sum())

    def batch(self, index: int) -> Planned:
        epoch, step = divmod(index, self.batches_per_epoch)
        blocks = np.random.default_rng([self._seed, epoch]).permutation(self._blocks)
        ends = np.cumsum(self._sizes[blocks])
        place = int(np.searchsorted(ends, step, side="right"))
        return Planned(self._shuffled(epoch, int(blocks[place]))[step - ends[place]], 0, continues=False)

    def _shuffle(self, epoch: int, block: int) -> list[Spans]:
        lower, upper = row_bounds(self._text, np.arange(block, len(self._text.row_ends), self._blocks))
        pieces = -(-(upper - lower) // self._longest)
        lower, upper = np.repeat(lower, pieces), np.repeat(upper, pieces)
        start = lower + self._longest * (np.arange(len(lower)) - np.repeat(np.cumsum(pieces) - pieces, pieces))
        spans = Spans(start, start, np.minimum(start + self._longest, upper), lower, upper)
        random = np.random.default_rng([self._seed, epoch, block + 1])
        spans = spans.take(np.lexsort((random.random(len(start)), spans.feed - spans.stop)))
        batches = cut_by_budget(spans.stop - spans.feed, self._budget)
        return [spans.take(batches[index]) for index in random.permutation(len(batches))]
