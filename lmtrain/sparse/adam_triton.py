"""Adam's step for all parameters at once, as two Triton kernels: one for the norm, and one for the update.

The kernels find their tensors and rates in a table on the device, so a CUDA graph can replay them at any rate. A
program takes a span of one tensor's rows, and passes over those that aren't flagged.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from lmtrain.runtime.transfer import upload_into

# The int64 columns of the table. The five float32 numbers of a step begin at _RATES.
_START, _PARAM, _GRAD, _FLAGS, _FIRST, _SECOND, _SIZE, _WIDTH, _ROWWISE, _RATES = map(tl.constexpr, range(10))
FIELDS = tl.constexpr(12)
_SPAN = tl.constexpr(64)  # rows
_WIDE, _NARROW, _TILE = tl.constexpr(256), tl.constexpr(16), tl.constexpr(1024)


@triton.jit
def _own_span(table: tl.tensor, tensors: tl.tensor, TENSORS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """(this program's tensor, the first of its rows)."""
    each = tl.arange(0, TENSORS)
    starts = tl.load(table + each * FIELDS + _START, each < tensors, 1 << 62)
    index = tl.sum((starts <= tl.program_id(0)).to(tl.int32), 0) - 1
    return index, (tl.program_id(0) - tl.load(table + index * FIELDS + _START)) * _SPAN


@triton.jit
def _span_end(entry: tl.tensor, first: tl.tensor) -> tl.tensor:
    return tl.minimum(first + _SPAN, tl.cdiv(tl.load(entry + _SIZE), tl.load(entry + _WIDTH)))


@triton.jit
def _floats(entry: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(entry + FIELD).to(tl.pointer_type(tl.float32))


@triton.jit
def _are_touched(entry: tl.tensor, row: tl.tensor) -> tl.tensor:
    """A tensor without flags has a gradient in every row."""
    flags, exists = tl.load(entry + _FLAGS), row * tl.load(entry + _WIDTH) < tl.load(entry + _SIZE)
    return exists & (tl.load(flags.to(tl.pointer_type(tl.int8)) + row, exists & (flags != 0), 1) != 0)


@triton.jit
def _cells(entry: tl.tensor, row: tl.tensor, wanted: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    width = tl.load(entry + _WIDTH)
    cell = row[:, None] * width + column[None, :]
    return cell, wanted[:, None] & (column < width)[None, :] & (cell < tl.load(entry + _SIZE))


@triton.jit
def _row_squares(
    entry: tl.tensor, row: tl.tensor, wanted: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    total, done = tl.zeros([ROWS, COLUMNS], tl.float32), 0
    while done < tl.load(entry + _WIDTH):
        cell, inside = _cells(entry, row, wanted, tl.arange(0, COLUMNS) + done)
        grad = tl.load(_floats(entry, _GRAD) + cell, inside, 0.0)
        total += grad * grad
        done += COLUMNS
    return tl.sum(total, 1)


@triton.jit
def _span_square(entry: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    total = tl.zeros([ROWS], tl.float32)
    done, end = first, _span_end(entry, first)
    while done < end:
        row = done + tl.arange(0, ROWS)
        done += ROWS
        wanted = _are_touched(entry, row)
        if tl.max(wanted.to(tl.int32), 0) > 0:
            total += _row_squares(entry, row, wanted, ROWS, COLUMNS)
    return tl.sum(total, 0)


@triton.jit
def square_rows(table: tl.tensor, squares: tl.tensor, tensors: tl.tensor, TENSORS: tl.constexpr) -> None:
    index, first = _own_span(table, tensors, TENSORS)
    entry, total = table + index * FIELDS, 0.0
    if tl.max(_are_touched(entry, first + tl.arange(0, _SPAN)).to(tl.int32), 0) > 0:
        if tl.load(entry + _WIDTH) > 2 * _NARROW:
            total = _span_square(entry, first, _TILE // _WIDE, _WIDE)
        else:
            total = _span_square(entry, first, _TILE // _NARROW, _NARROW)
    tl.store(squares + tl.program_id(0), total)


@triton.jit
def _update_tile(
    entry: tl.tensor,
    rates: tl.tensor,
    row: tl.tensor,
    wanted: tl.tensor,
    scale: tl.tensor,
    is_sound: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rate1, rate2, step_size = tl.load(rates), tl.load(rates + 1), tl.load(rates + 2)
    eps, shrink = tl.load(rates + 3), tl.load(rates + 4)
    param, first, second = _floats(entry, _PARAM), _floats(entry, _FIRST), _floats(entry, _SECOND)
    width, is_rowwise, has_first = tl.load(entry + _WIDTH), tl.load(entry + _ROWWISE) != 0, tl.load(entry + _FIRST) != 0
    of_row = tl.zeros([ROWS], tl.float32)
    if is_rowwise:
        of_row = tl.load(second + row, wanted, 0.0)
        of_row += rate2 * (_row_squares(entry, row, wanted, ROWS, COLUMNS) * scale * scale / width - of_row)
        tl.debug_barrier()  # every thread of a row reads the value that one of them writes
        tl.store(second + row, of_row, wanted & is_sound)
    done = 0
    while done < width:
        cell, inside = _cells(entry, row, wanted, tl.arange(0, COLUMNS) + done)
        grad, changes = tl.load(_floats(entry, _GRAD) + cell, inside, 0.0) * scale, inside & is_sound
        variance = tl.load(second + cell, changes & ~is_rowwise, 0.0)
        mean, weights = tl.load(first + cell, changes & has_first, 0.0), tl.load(param + cell, changes, 0.0)
        variance = tl.where(is_rowwise, of_row[:, None], variance + rate2 * (grad * grad - variance))
        mean = tl.where(has_first, mean + rate1 * (grad - mean), grad)
        tl.store(second + cell, variance, changes & ~is_rowwise)
        tl.store(first + cell, mean, changes & has_first)
        tl.store(param + cell, weights * shrink - step_size * mean / (tl.sqrt(variance) + eps), changes)
        tl.debug_barrier()  # until all threads have read the gradient
        tl.store(_floats(entry, _GRAD) + cell, 0.0, inside & (tl.load(entry + _FLAGS) != 0))
        done += COLUMNS


@triton.jit
def _update_span(
    entry: tl.tensor,
    rates: tl.tensor,
    first: tl.tensor,
    scale: tl.tensor,
    is_sound: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    done, end = first, _span_end(entry, first)
    while done < end:
        row = done + tl.arange(0, ROWS)
        done += ROWS
        wanted = _are_touched(entry, row)
        if tl.max(wanted.to(tl.int32), 0) > 0:
            _update_tile(entry, rates, row, wanted, scale, is_sound, ROWS, COLUMNS)


@triton.jit
def update_rows(
    table: tl.tensor,
    as_floats: tl.tensor,
    squares: tl.tensor,
    tensors: tl.tensor,
    max_norm: tl.tensor,
    TENSORS: tl.constexpr,
) -> None:
    """The two `squares` sum to the squared norm. If that isn't finite, gradients are cleared and nothing else is."""
    index, first = _own_span(table, tensors, TENSORS)
    entry, rates = table + index * FIELDS, as_floats + 2 * (index * FIELDS + _RATES)
    row = first + tl.arange(0, _SPAN)
    touched = _are_touched(entry, row)
    if (tl.max(touched.to(tl.int32), 0) > 0) & (tl.load(entry + _SECOND) != 0):
        norm = tl.sqrt(tl.load(squares) + tl.load(squares + 1))
        scale = tl.minimum(1.0, max_norm / (norm + 1e-6))
        is_sound = tl.where(norm < float("inf"), 1, 0) > 0  # the interpreter can't broadcast a comparison of floats
        if tl.load(entry + _WIDTH) > 2 * _NARROW:
            _update_span(entry, rates, first, scale, is_sound, _TILE // _WIDE, _WIDE)
        else:
            _update_span(entry, rates, first, scale, is_sound, _TILE // _NARROW, _NARROW)
        tl.debug_barrier()  # until all threads have read the flags
        flags = tl.load(entry + _FLAGS)
        tl.store(flags.to(tl.pointer_type(tl.int8)) + row, 0, touched & (flags != 0))


class Entry(NamedTuple):
    """One parameter's contiguous float32 tensors. Without `second`, its gradient only counts in the norm."""

    param: Tensor
    grad: Tensor
    touched: Tensor | None
    first: Tensor | None
    second: Tensor | None

    def fields(self) -> list[int]:
        size, is_rowwise = self.param.numel(), self.second is not None and self.second.shape != self.param.shape
        has_rows = size and (is_rowwise or self.touched is not None)
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in self]
        return [*pointers, size, size // len(self.param) if has_rows else _WIDE.value, is_rowwise]


class Update:
    """Of these entries, whose tensors it keeps alive. `table` is [entries or more, FIELDS] int64 on their device."""

    def __init__(self, entries: Sequence[Entry], table: Tensor) -> None:
        self.entries, self._table = entries, table[: len(entries)]
        self._fields = np.zeros(self._table.shape, np.int64)
        self._fields[:, _PARAM.value : _RATES.value] = [entry.fields() for entry in entries]
        programs = -(-self._fields[:, _SIZE.value] // (self._fields[:, _WIDTH.value] * _SPAN.value))
        self._starts = [0, *programs.cumsum().tolist()]
        self._fields[:, _START.value] = self._starts[:-1]
        self._grid, self._block = (self._starts[-1],), triton.next_power_of_2(max(len(entries), 16))

    def send(self, rates: Sequence[Sequence[float]]) -> None:
        """For each entry: 1 - β1, 1 - β2, the step's size, ε, and what weight decay leaves of a weight."""
        self._fields[:, _RATES.value :].view(np.float32)[:, :5] = rates
        upload_into(self._table, torch.from_numpy(self._fields))

    def rates(self, index: int) -> Tensor:
        """One entry's, as they lie on the device."""
        return self._table[index, _RATES.value :].view(torch.float32)[:5]

    def measure(self, squares: Tensor, split: int) -> None:
        """Into `squares` [2]: the squared norm of the first `split` entries, and that of the rest if there are any."""
        parts = squares.new_empty(self._grid)
        with torch.cuda.device_of(squares):
            square_rows[self._grid](self._table, parts, len(self.entries), TENSORS=self._block)
        torch.sum(parts[: self._starts[split]], 0, out=squares[0])
        if split < len(self.entries):
            torch.sum(parts[self._starts[split] :], 0, out=squares[1])

    def apply(self, squares: Tensor, max_norm: float) -> None:
        table = self._table
        with torch.cuda.device_of(table):
            update_rows[self._grid](
                table, table.view(torch.float32), squares, len(self.entries), max_norm, TENSORS=self._block
            )
