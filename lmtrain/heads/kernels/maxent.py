"""Hashed n-gram features that add to output logits.

Each of a token's histories hashes to a *base* in one flat table, and output unit u takes the weight at base + u.
So the children of a tree node, or a range of words, read one contiguous *run*. The table is shaped into rows of
one cache line, and its gradient names the rows that the runs cross.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lmtrain.runtime import jit
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.limits import first_order
from lmtrain.sparse import buffers, persistent
from lmtrain.sparse.gradients import row_gradient

LANES = 16
_AHEAD = 8  # runs


class Runs(NamedTuple):
    token: Tensor  # [R]
    unit: Tensor  # [R] the first of each run
    start: Tensor  # [R + 1] offsets into the flat logits
    logits: int  # the last offset, which the host knows


@jit.inner
def _gather_range(flat: np.ndarray, places: np.ndarray, start: np.ndarray, out: np.ndarray) -> None:
    for run in range(len(places)):
        for place in places[min(run + _AHEAD, len(places) - 1)]:
            jit.prefetch(flat[place:])
        logits = out[start[run] : start[run + 1]]
        for j in range(len(logits)):
            logits[j] = 0
        for place in places[run]:
            jit.add_scaled(logits, np.float32(1), flat[place:])


@jit.parallel
def _gather(flat: np.ndarray, places: np.ndarray, start: np.ndarray, out: np.ndarray, cuts: np.ndarray) -> None:
    for thread in prange(len(cuts) - 1):
        _gather_range(flat, places[cuts[thread] : cuts[thread + 1]], start[cuts[thread] :], out)


@jit.inner
def _scatter_range(
    flat: np.ndarray, places: np.ndarray, start: np.ndarray, grad: np.ndarray, lower: int, upper: int
) -> None:
    for run in range(len(places)):
        for place in places[run]:
            first, stop = max(place, lower), min(place + start[run + 1] - start[run], upper)
            if first < stop:
                jit.add_scaled(flat[first:stop], np.float32(1), grad[start[run] + first - place :])


@jit.parallel
def _scatter(flat: np.ndarray, places: np.ndarray, start: np.ndarray, grad: np.ndarray, threads: int) -> None:
    """Each thread owns a part of `flat`, so there are no atomics and sums have one order."""
    for thread in prange(threads):
        _scatter_range(flat, places, start, grad, len(flat) * thread // threads, len(flat) * (thread + 1) // threads)


@jit.inner
def _ones(bits: np.uint64) -> np.int64:
    """Written so that LLVM turns it into one instruction."""
    count = np.int64(0)
    while bits:
        bits, count = bits & (bits - np.uint64(1)), count + 1
    return count


@jit.compiled
def _compact(places: np.ndarray, start: np.ndarray, table_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """(the touched rows in order, `places` in a table of only those). A bitmap does it without sorting."""
    one, touched = np.uint64(1), np.zeros(table_rows // 64 + 1, np.uint64)
    for run in range(len(places)):
        for k in range(places.shape[1]):
            last = places[run, k] + start[run + 1] - start[run] - 1
            for row in range(places[run, k] // LANES, last // LANES + 1):
                touched[row >> 6] |= one << np.uint64(row & 63)
    before = np.zeros(len(touched) + 1, np.int32)
    for word in range(len(touched)):
        before[word + 1] = before[word] + _ones(touched[word])
    rows, moved = np.empty(before[-1], np.int64), np.empty_like(places)
    for word in range(len(touched)):
        bits = touched[word]
        for index in range(before[word], before[word + 1]):
            rows[index], bits = 64 * word + _ones(~bits & (bits - one)), bits & (bits - one)
    for run in range(len(places)):
        for k in range(places.shape[1]):
            row, lane = places[run, k] // LANES, places[run, k] % LANES
            below = touched[row >> 6] & ((one << np.uint64(row & 63)) - one)
            moved[run, k] = (before[row >> 6] + _ones(below)) * LANES + lane
    return rows, moved


@jit.compiled
def _fit(places: np.ndarray, start: np.ndarray, weights: int) -> bool:
    fits = len(start) == len(places) + 1
    for run in range(len(places) if fits else 0):
        for k in range(places.shape[1]):
            fits &= 0 <= places[run, k] <= weights - (start[run + 1] - start[run])
    return fits


def _require_inside(table: Tensor, places: Tensor, start: Tensor) -> None:
    if table.shape[1:] != (LANES,) or not _fit(jit.array(places), jit.array(start), table.numel()):
        raise InputError(f"an output unit is out of range for the max-ent table of shape {list(table.shape)}")


def _each_place(places: Tensor, start: Tensor, logits: int) -> Tensor:
    """[logits, orders] for the plain path, which has no runs."""
    run = torch.repeat_interleave(start.diff(), output_size=logits)
    return places[run] + (torch.arange(len(run), device=run.device) - start[run])[:, None]


def _add_at(table: Tensor, places: Tensor, grad: Tensor) -> None:
    """Adds `grad` [logits] at each of `places` [logits, orders]."""
    table.view(-1).index_add_(0, places.flatten(), grad[:, None].expand_as(places).flatten())


def _add_gradient(table: Tensor, places: Tensor, start: Tensor, grad: Tensor, fused: bool) -> Tensor:
    if fused:
        _scatter(table.numpy().reshape(-1), jit.array(places), jit.array(start), jit.array(grad), jit.threads())
    else:
        _add_at(table, _each_place(places, start, len(grad)), grad)
    return table


class _RunLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, places: Tensor, start: Tensor, logits: int, sparse: bool, fused: bool
    ) -> Tensor:
        ctx.save_for_backward(places, start)
        ctx.weight, ctx.shape, ctx.sparse, ctx.fused = weight, weight.shape, sparse, fused
        if not fused:
            dtype = torch.promote_types(weight.dtype, torch.float32)
            return weight.view(-1)[_each_place(places, start, logits)].sum(1, dtype=dtype)
        _require_inside(weight, places, start)
        offsets, out = jit.array(start), buffers.empty(logits)
        cuts = np.searchsorted(offsets, np.linspace(0, offsets[-1], jit.threads() + 1))
        _gather(jit.array(weight).reshape(-1), jit.array(places), offsets, out.numpy(), cuts)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        places, start = ctx.saved_tensors
        if ctx.fused:
            rows, places = map(torch.from_numpy, _compact(jit.array(places), jit.array(start), ctx.shape[0]))
            values = _add_gradient(buffers.empty(len(rows), LANES).zero_(), places, start, grad, fused=True)
        else:
            places = _each_place(places, start, len(grad))
            if ctx.sparse and persistent.is_written_directly(ctx.weight):
                gradient = persistent.opened(ctx.weight)
                _add_at(gradient.values, places, grad)
                gradient.touched.index_fill_(0, places.flatten() // LANES, 1)
                gradient.is_clear = False
                return (None,) * 6
            rows, moved = torch.unique(places // LANES, return_inverse=True)
            _add_at(values := grad.new_zeros(len(rows), LANES), moved * LANES + places % LANES, grad)
        return row_gradient(rows, values, ctx.shape, unique=True, sparse=ctx.sparse), *[None] * 5


class Features(NamedTuple):
    """The features of N tokens."""

    weight: Tensor  # [rows, LANES]
    bases: Tensor  # [N, orders]
    sparse: bool
    fused: bool
    #: [rows] each row's unit, in a tree that has grown. A node's units are consecutive, and the root's come first.
    units: Tensor | None = None

    def take(self, tokens: slice | Tensor) -> "Features":
        return self._replace(bases=self.bases[tokens])

    def of_runs(self, runs: Runs) -> Tensor:
        places = self.bases.index_select(0, runs.token).add_(self._moved(runs.unit)[:, None])
        return _RunLogits.apply(self.weight, places, runs.start, runs.logits, self.sparse, self.fused)

    def of_pairs(self, token: Tensor, unit: Tensor) -> Tensor:
        """In the shape to which `token` and `unit` broadcast."""
        token, unit = torch.broadcast_tensors(token, unit)
        if not self.sparse and (torch.compiler.is_compiling() or not unit.is_cpu):
            dtype = torch.promote_types(self.weight.dtype, torch.float32)
            return self.weight.view(-1)[self.bases[token] + self._moved(unit)[..., None]].sum(-1, dtype=dtype)
        runs = Runs(
            token.flatten(), unit.flatten(), torch.arange(token.numel() + 1, device=token.device), token.numel()
        )
        return self.of_runs(runs).view(token.shape)

    def of_targets(self, unit: Tensor) -> Tensor:
        """[N] for one unit of each token."""
        return self.of_pairs(torch.arange(len(unit), device=unit.device), unit)

    def of_range(self, first: int, stop: int) -> Tensor:
        """[N, stop - first]."""
        tokens, width = len(self.bases), stop - first
        runs = self.bases + first, self._starts(width), tokens * width
        logits = _RunLogits.apply(self.weight, *runs, self.sparse, self.fused).view(tokens, width)
        return logits if self.units is None else logits[:, self.units[:stop]]  # a tree asks for its root or for all

    def of_each(self, units: Tensor) -> Tensor:
        """[N, U] for each token's own units [N, U], or for the same units [U] of every token."""
        return self.of_pairs(torch.arange(len(self.bases), device=units.device)[:, None], units)

    def add_units_gradient(self, dense: Tensor, units: Tensor, grad: Tensor) -> None:
        """Adds to `dense`, shaped like the table, the gradient of `of_each(units)` for `grad` [N, U]."""
        _add_at(dense, (self.bases[:, None] + units[:, None]).flatten(0, 1), grad.flatten())

    def add_range_gradient(self, dense: Tensor, grad: Tensor) -> None:
        """Adds to `dense`, shaped like the table, the gradient of `of_range(0, units)` for `grad` [N, units]."""
        start = self._starts(grad.shape[1])
        if self.fused:
            _require_inside(dense, self.bases, start)
        _add_gradient(dense, self.bases, start, grad.flatten(), self.fused)

    def _moved(self, rows: Tensor) -> Tensor:
        return rows if self.units is None else self.units[rows]

    def _starts(self, width: int) -> Tensor:
        return torch.arange(len(self.bases) + 1, device=self.bases.device) * width
