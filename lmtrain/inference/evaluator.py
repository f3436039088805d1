"""Exact evaluation: every token is scored once, by the head's normalised `log_prob`.

A continuous text is cut at fixed positions into segments, and the encoder reads the tokens before a segment
without scoring them. The cuts depend on nothing but the text, so neither does the result. Each document is such a
text of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmtrain.data.batches import IGNORE, Spans, cut_by_budget, gather, row_bounds
from lmtrain.data.cache.token_files import Text
from lmtrain.data.seen.text_record import is_among
from lmtrain.encoders.base import State
from lmtrain.inference.evaluation import Evaluation, SeenShare, Tally, last_items, perplexity, ranking_metrics
from lmtrain.inference.scorer import Continuation, Likelihood
from lmtrain.model.language_model import LanguageModel
from lmtrain.model.positions import Positions
from lmtrain.runtime import ranks
from lmtrain.runtime.arithmetic import true_float32
from lmtrain.runtime.console import progress
from lmtrain.runtime.transfer import upload, with_host_copy
from lmtrain.stats.corpus import as_array

SEGMENT = 4096
BATCH_SIZE = 32  # sequences on a rank
_CHUNK = 256  # positions fed at once
TOKENS_AT_ONCE = BATCH_SIZE * _CHUNK
_CACHED_TOKENS = 8192  # positions whose keys and values a rank holds at once
_BLOCK_ROWS = 1 << 16
_ROW_POSITIONS = 64  # rows are batched by a budget of this many for each sequence
_UNREAD_CHUNKS = 256  # chunks whose scores stay on the GPU before they are read, so that the host seldom waits


class Segments(NamedTuple):
    """How a continuous text is cut."""

    context: int  # tokens that are read before a segment
    stride: int  # tokens that it scores

    @classmethod
    def of(cls, model: LanguageModel) -> "Segments":
        """Segments with all the context that the model can use, aligned so that windows fall as in one pass."""
        slide = model.encoder.stride
        copied = model.pointer.size if model.pointer else 0
        return cls(model.encoder.run_up + -(-copied // slide) * slide, -(-SEGMENT // slide) * slide)


class Chunk(NamedTuple):
    """Positions that are to be scored, with their targets."""

    positions: Positions  # [N]
    target: Tensor  # [N]
    places: np.ndarray  # [N] in the text

    def only(self, kept: np.ndarray) -> "Chunk":
        index = torch.from_numpy(np.flatnonzero(kept)).to(self.target.device)
        return Chunk(self.positions.take(index), self.target[index], self.places[kept])


def span_batches(text: Text, mode: str, batch_size: int, segments: Segments) -> Iterator[Spans]:
    """Batches of sequences that together score every token once."""
    if mode == "continuous":
        context, stride = (min(size, len(text)) for size in segments)
        for first in range(0, len(text), max(1, stride * batch_size)):
            start = np.arange(first, min(first + stride * batch_size, len(text)), stride)
            stop = np.minimum(start + stride, len(text))
            yield Spans(np.maximum(start - context, 0), start, stop, 0 * start, 0 * start + len(text))
        return
    if mode == "documents":
        yield from _by_length(_document_segments(text, segments), batch_size * _CHUNK)
        return
    for first in range(0, len(text.row_ends), _BLOCK_ROWS):
        lower, upper = row_bounds(text, np.arange(first, min(first + _BLOCK_ROWS, len(text.row_ends))))
        yield from _by_length(Spans(lower, lower, upper, lower, upper), batch_size * _ROW_POSITIONS)


def _document_segments(text: Text, segments: Segments) -> Spans:
    """As in training, any `<eos>` ends a document, even one inside a row."""
    context, stride = (min(size, len(text)) for size in segments)
    ends = np.union1d(np.flatnonzero(text.tokens == text.eos) + 1, [len(text)])
    lengths = np.diff(ends, prepend=0)
    counts = -(-lengths // stride)
    lower = (ends - lengths).repeat(counts)
    upper = ends.repeat(counts)
    start = lower + stride * (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts))
    return Spans(np.maximum(start - context, lower), start, np.minimum(start + stride, upper), lower, upper)


def _by_length(spans: Spans, positions: int) -> Iterator[Spans]:
    spans = spans.take(np.argsort(spans.feed - spans.stop, kind="stable"))
    return map(spans.take, cut_by_budget(spans.stop - spans.feed, positions))


@contextmanager
def _exact_arithmetic(device: torch.device) -> Iterator[None]:
    """Full float32 without gradients. Inference mode is off, since training may later use what a head caches."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False), true_float32():
        yield


def _chunks(model: LanguageModel, text: Text, spans: Spans) -> Iterator[Chunk]:
    """This rank's part of a batch. All ranks yield equally often, some with N = 0, as sharded tables need."""
    rows = len(spans.feed)
    if model.encoder.window:
        rows = max(1, _CACHED_TOKENS // min(model.encoder.window, spans.length())) * ranks.place().world
    for first in range(0, len(spans.feed), rows):
        yield from _chunks_of_rows(model, text, spans.take(slice(first, first + rows)))


def _chunks_of_rows(model: LanguageModel, text: Text, all_spans: Spans) -> Iterator[Chunk]:
    device = model.device
    spans = all_spans.share(ranks.place())
    longest = all_spans.length()
    state: State = ()
    for offset in range(0, longest, _CHUNK):
        length = min(_CHUNK, longest - offset)
        chunk = spans._replace(feed=spans.feed + offset)
        batch = gather(text, chunk, length, model.context_size, model.encoder.lookahead_tokens)
        row, column = np.nonzero(batch.targets.numpy() != IGNORE)
        scored = torch.from_numpy(row * length + column)
        target = upload(batch.targets.flatten()[scored], device)  # heads check the host's copy, and so needn't wait
        context = batch.context.flatten(0, 1)[scored]
        with _exact_arithmetic(device):
            inputs, _, contexts = batch.to(device)
            positions, state = model.read(inputs, contexts, state)
            positions = positions.pick(upload(scored, device))
            with_host_copy(positions.context, context)
        yield Chunk(positions, target, chunk.feed[row] + column)


def read_positions(
    model: LanguageModel, text: Text, mode: str, batch_size: int = BATCH_SIZE, segments: Segments | None = None
) -> Iterator[Chunk]:
    """Yields every token of the text once, on one of the ranks."""
    for spans in span_batches(text, mode, batch_size * ranks.place().world, segments or Segments.of(model)):
        yield from _chunks(model, text, spans)


def score_spans(model: LanguageModel, text: Text, spans: Spans) -> tuple[np.ndarray, Tensor]:
    """The positions that this rank scores in one batch, in order, and their log-probabilities on the CPU."""
    with _exact_arithmetic(model.device):
        chunks = [(each.places, each.positions.log_prob(each.target).cpu()) for each in _chunks(model, text, spans)]
    places = np.concatenate([places for places, _ in chunks])
    order = places.argsort()
    return places[order], torch.cat([log_probs for _, log_probs in chunks])[order]


def score_continuations(
    model: LanguageModel, continuations: Sequence[Continuation], eos: int, batch_size: int
) -> list[Likelihood]:
    """The head scores no context. Its best token costs more than a score, and is sought only while it matters."""
    upper = np.cumsum([len(each.ids) for each in continuations])
    lower = np.concatenate([[0], upper[:-1]])
    text = Text(np.concatenate([each.ids for each in continuations]), upper, eos)
    spans = Spans(lower + 1, lower + [each.start for each in continuations], upper, lower, upper)
    totals = np.zeros(len(upper))
    is_greedy = np.ones(len(upper), bool)
    batches = _by_length(spans, batch_size * _ROW_POSITIONS)
    chunks = (chunk for batch in batches for chunk in _chunks(model, text, batch))
    with _exact_arithmetic(model.device):
        for chunk in chunks:
            log_probs = as_array(chunk.positions.log_prob(chunk.target))
            owner = np.searchsorted(upper, chunk.places, side="right")
            np.add.at(totals, owner, log_probs)
            # A continuation's least likely token nearly always settles it.
            order = log_probs.argsort()
            is_least = np.zeros(len(owner), bool)
            is_least[order[np.unique(owner[order], return_index=True)[1]]] = True
            for candidates in (is_least, ~is_least):
                if (asked := candidates & is_greedy[owner]).any():
                    positions, target, _ = chunk.only(asked)
                    is_greedy[owner[asked][as_array(positions.topk(1)[1][:, 0] != target)]] = False
    return list(map(Likelihood, totals.tolist(), is_greedy.tolist()))


class Evaluator:
    """Accumulates the scores of batches from `span_batches`. `ranked` adds ranking metrics, which cost |V| a token.

    With `last`, only the token before each row's `<eos>` counts.
    """

    def __init__(self, model: LanguageModel, text: Text, ranked: bool = False, last: bool = False) -> None:
        self._model = model
        self._text = text
        self._ranked = ranked
        self._tally = Tally(text, as_array(model.head.counts))
        self._only = last_items(text) if last else None
        self._unread: list[tuple[np.ndarray, Tensor, Tensor | None, dict[str, np.ndarray]]] = []

    def add(self, spans: Spans, on_chunk: Callable[[int], None] = lambda tokens: None) -> None:
        with _exact_arithmetic(self._model.device):
            for scored in _chunks(self._model, self._text, spans):
                on_chunk(len(scored.target))
                if self._only is None:
                    self._add_chunk(scored)
                elif (kept := is_among(scored.places, self._only)).any():
                    self._add_chunk(scored.only(kept))

    def _add_chunk(self, scored: Chunk) -> None:
        positions, target, places = scored
        log_prob = positions.log_prob(target)
        extras = dict[str, np.ndarray]()
        raw = positions.raw_scores(target)
        log_z = None if raw is None else raw - log_prob
        if self._ranked or (positions.can_rank and not self._model.head.calibrated):
            eos = self._text.eos
            eos_log_prob = positions.log_prob(torch.full_like(target, eos))
            is_below_eos = (eos_log_prob > log_prob) | ((eos_log_prob == log_prob) & (target > eos))
            extras |= ranking_metrics(self._text, places, as_array(positions.ranks(target)), as_array(is_below_eos))
        self._unread.append((places, log_prob, log_z, extras))
        if len(self._unread) == _UNREAD_CHUNKS:
            self._read()

    def _read(self) -> None:
        for places, log_prob, log_z, extras in self._unread:
            if log_z is not None:
                moments = {"log_z_mean": as_array(log_z), "log_z_std": np.square(as_array(log_z), dtype=np.float64)}
                extras = moments | extras
            self._tally.add(places, as_array(log_prob), extras)
        self._unread = []

    def result(self, seen: SeenShare) -> Evaluation:
        """All ranks must call this."""
        self._read()
        return self._tally.result(self._model.is_causal, self._model.head.calibrated, seen)


def evaluate(
    model: LanguageModel,
    text: Text,
    mode: str,
    *,
    batch_size: int = BATCH_SIZE,
    ranked: bool = False,
    segments: Segments | None = None,
    last: bool = False,
    seen: SeenShare = lambda text: None,
) -> Evaluation:
    evaluator = Evaluator(model, text, ranked, last)
    done = 0
    world = ranks.place().world
    was_training = model.training
    model.eval()
    try:
        with progress("evaluating", len(text)) as update:

            def count(tokens: int) -> None:
                nonlocal done
                done += tokens * world
                update(done, f"{done:,} tokens")

            for spans in span_batches(text, mode, batch_size * world, segments or Segments.of(model)):
                evaluator.add(spans, count)
    finally:
        model.train(was_training)
    return evaluator.result(seen)


def unigram_perplexity(unigram: np.ndarray, text: Text) -> float:
    log_probs = np.log(unigram)
    total = sum(log_probs[text.tokens[start : start + 2**22]].sum() for start in range(0, len(text), 2**22))
    return perplexity(-total / len(text))
