"""From stretches of a text to padded tensors. Training and evaluation differ only in the stretches they choose."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmtrain.data.token_files import Text
from lmtrain.distributed.ranks import Place
from lmtrain.numerics.transfer import upload

IGNORE = -100


class Spans(NamedTuple):
    """B sequences as positions in a text. Every field is [B]."""

    feed: np.ndarray  # the first position to be predicted; the encoder reads from one before it
    score: np.ndarray  # targets count from here...
    stop: np.ndarray  # ...to here
    lower: np.ndarray  # the sequence may see lower..upper, and finds <eos> outside
    upper: np.ndarray

    def take(self, rows: slice | np.ndarray) -> "Spans":
        return Spans(*(field[rows] for field in self))

    @staticmethod
    def padding() -> "Spans":
        """One sequence with no target."""
        return Spans(*np.zeros((5, 1), np.int64))

    def unscored(self) -> "Spans":
        return self._replace(score=self.stop)

    def share(self, place: Place) -> "Spans":
        """A rank's sequences.

        One that gets none must still take part in the step, and rereads the first without scoring it. Other ids
        would name embedding rows that the batch doesn't, and momentum would move those.
        """
        own = self.take(place.share(len(self.feed)))
        return own if len(own.feed) else self.take(slice(1)).unscored()

    def tokens(self) -> int:
        return int(np.maximum(self.stop - self.score, 0).sum())

    def length(self) -> int:
        return int((self.stop - self.feed).max(initial=1))


class Batch(NamedTuple):
    inputs: Tensor  # [B, T + lookahead]
    targets: Tensor  # [B, T], IGNORE in padding
    context: Tensor  # [B, T, history] the ids before each target, latest last

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(upload(tensor, device) for tensor in self))


def gather(
    text: Text,
    spans: Spans,
    length: int,
    history: int,
    lookahead: int,
    shift: int = 0,
    renamed: np.ndarray | None = None,
) -> Batch:
    """`length` positions from each span's `feed`, in the text rotated by `shift`, with its ids `renamed`."""
    history = max(history, 1)
    positions = spans.feed[:, None] + np.arange(-history, length + lookahead)
    visible = (positions >= spans.lower[:, None]) & (positions < spans.upper[:, None])
    ids = np.where(visible, text.tokens[(positions + shift) % len(text)], text.eos).astype(np.int64)
    ids = ids if renamed is None else renamed[ids]
    own = slice(history, history + length)
    scored = (positions[:, own] >= spans.score[:, None]) & (positions[:, own] < spans.stop[:, None])
    window = torch.from_numpy(ids)
    return Batch(
        window[:, history - 1 : -1].contiguous(),
        torch.from_numpy(np.where(scored, ids[:, own], IGNORE)),
        window.unfold(1, history, 1)[:, :length].contiguous(),
    )


def row_bounds(text: Text, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.where(rows > 0, text.row_ends[rows - 1], 0), text.row_ends[rows]


def cut_by_budget(lengths: np.ndarray, budget: int) -> list[slice]:
    """Groups sequences, longest first, into batches of at most `budget` positions with their padding."""
    batches, start = [], 0
    while start < len(lengths):
        batches.append(slice(start, start + max(1, budget // int(lengths[start]))))
        start = batches[-1].stop
    return batches
