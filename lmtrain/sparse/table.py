"""Embedding and output tables, whole or sharded. A table's gradient holds only the rows that were looked up."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmtrain.runtime import ranks
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.limits import first_order, outside_graph
from lmtrain.sparse import persistent
from lmtrain.sparse.exchange import Exchange
from lmtrain.sparse.gradients import row_gradient, summed_rows

_BLOCK_ROWS = 1 << 16
_sharding = ContextVar("sharding", default=False)


@contextmanager
def sharding(requested: bool) -> Iterator[None]:
    """Asks the components built in this block to shard their big tables, without an argument in each constructor."""
    token = _sharding.set(requested)
    try:
        yield
    finally:
        _sharding.reset(token)


def sharding_requested() -> bool:
    return _sharding.get()


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, ids: Tensor, sparse: bool, unique: bool) -> Tensor:
        ids = ids.reshape(-1)
        ctx.save_for_backward(ids)
        ctx.matrix = matrix
        ctx.sparse = sparse
        ctx.unique = unique
        return matrix.index_select(0, ids)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ids,) = ctx.saved_tensors
        matrix = ctx.matrix
        if ctx.sparse and persistent.is_written_directly(matrix):
            persistent.ensure_gradient(matrix).add(persistent.SortedIds.of(ids.long()), grad)
            return (None,) * 4
        rows = ids.clone()  # autograd may add to a gradient in place
        return row_gradient(rows, grad.contiguous(), matrix.shape, unique=ctx.unique, sparse=ctx.sparse), *[None] * 3


class _WeightedSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, ids: Tensor, weights: Tensor, sparse: bool) -> Tensor:
        ctx.save_for_backward(ids, weights)
        ctx.shape = matrix.shape
        ctx.sparse = sparse
        return F.embedding_bag(ids, matrix.detach(), mode="sum", per_sample_weights=weights)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ids, weights = ctx.saved_tensors
        terms = weights.nonzero(as_tuple=True)
        rows, sums = summed_rows(ids[terms], grad.contiguous(), terms[0], weights[terms])
        return row_gradient(rows, sums, ctx.shape, unique=True, sparse=ctx.sparse), *[None] * 3


class Table(nn.Module):
    """[rows, dim] weights, starting at zero unless `std` is given.

    If `sharded`, and a process group exists, `weight` holds only this rank's rows and lookups are collective.
    """

    def __init__(self, rows: int, dim: int, *, std: float = 0.0, sparse: bool = True, sharded: bool = False) -> None:
        super().__init__()
        self._allocate(rows, dim, std=std, sparse=sparse, sharded=sharded)

    def _allocate(self, rows: int, dim: int, *, std: float, sparse: bool, sharded: bool) -> None:
        self.rows = rows
        self.sparse = sparse
        self.place = ranks.place() if sharded else ranks.ALONE
        self.asks_for_sharding = sharded
        self.exchange = Exchange()
        self.weight = nn.Parameter(torch.zeros(len(range(rows)[self.place.owned_rows()]), dim))
        if not std:
            return
        # Every rank draws every block, so the values don't depend on the placement and the whole is never held.
        for start in range(0, rows, _BLOCK_ROWS):
            block = torch.empty(min(_BLOCK_ROWS, rows - start), dim).normal_(std=std)
            own = block[(self.place.rank - start) % self.place.world :: self.place.world]
            first = self._owned_below(start)
            self.weight.data[first : first + len(own)] = own

    @property
    def is_sharded(self) -> bool:
        return self.place != ranks.ALONE

    def _owned_below(self, row: int) -> int:
        return len(range(row)[self.place.owned_rows()])

    @outside_graph
    def forward(self, ids: Tensor) -> Tensor:
        if self.is_sharded:
            return self.exchange.fetch([ids], [[self.weight]], self.sparse)[0].unflatten(0, ids.shape)
        return self._rows(self.weight, ids)

    def weighted_sums(self, ids: Tensor, weights: Tensor) -> Tensor:
        """[N, dim] Σ_k weights[n, k] · row ids[n, k], for a whole table on a CPU. A weight of 0 touches no row."""
        return _WeightedSums.apply(self.weight, ids, weights.to(self.weight.dtype), self.sparse)

    def _rows(self, matrix: Tensor, ids: Tensor, unique: bool = False) -> Tensor:
        if torch.compiler.is_compiling():  # only dense tables get here
            return matrix[ids]
        return _Rows.apply(matrix, ids, self.sparse, unique).view((*ids.shape, *matrix.shape[1:]))

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, {self.weight.shape[1]}, sparse={self.sparse}"


class OutputTable(Table):
    """A table with a bias for each row. With zero weights, the biases alone set the starting distribution."""

    def __init__(self, bias: Tensor, dim: int, *, sparse: bool = True, sharded: bool = False) -> None:
        super().__init__(len(bias), dim, sparse=sparse, sharded=sharded)
        self.bias = nn.Parameter(bias[self.place.owned_rows()].to(self.weight, copy=True))

    def empty_scores(self, no_hidden: Tensor) -> Tensor:
        """An empty result for a rank without tokens, which must still join the sharded lookup and its backward pass."""
        rows, biases = self.lookup(no_hidden.new_empty(0, dtype=torch.int64), no_hidden.dtype)
        return (no_hidden * rows).sum(1) + biases

    def require_shape(self, rows: int, dim: int) -> None:
        own = self._owned_below(rows)
        if self.weight.shape != (own, dim) or self.bias.shape != (own,):
            holder = "this rank's shard of the table" if self.is_sharded else "the table"
            raise InputError(
                f"the weights don't fit the head: {holder} needs {own:,} rows of width {dim}, but has weights "
                f"{list(self.weight.shape)} and biases {list(self.bias.shape)}"
            )

    def restore(self, rows: int, dim: int) -> None:
        """Checks loaded weights, whose number of rows may differ from the one that the table was built with."""
        self.require_shape(rows, dim)
        self.rows = rows

    def lookup(self, ids: Tensor, dtype: torch.dtype, *, unique: bool = False) -> tuple[Tensor, Tensor]:
        """(weights, biases). `unique` promises sorted ids without repeats, so the gradient needs no sort."""
        if self.is_sharded:
            found = self.exchange.fetch([ids], [[self.weight, self.bias]], self.sparse)
            weights, biases = (part.unflatten(0, ids.shape).to(dtype) for part in found)
            return weights, biases
        return self._rows(self.weight, ids, unique).to(dtype), self._rows(self.bias, ids, unique).to(dtype)
