"""How the ranks exchange rows and their gradients. Every rank must take part.

A sharded table fetches rows from the ranks that own them, and sends their gradients back. Each rank sends every other
the same number of slots, so the CPUs needn't know the ids. In training that *capacity* is fixed. A batch that needs
more gets wrong rows, so the optimizer skips its step, and the step is taken again with more room.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

from lmtrain.runtime import jit, ranks
from lmtrain.runtime.limits import first_order
from lmtrain.sparse import persistent
from lmtrain.sparse.gradients import row_gradient, sum_by
from lmtrain.sparse.persistent import SortedIds


def with_headroom(need: int) -> int:
    """A capacity with enough headroom that batches like one that needs `need` rows will seldom exceed it."""
    return need + need // 8 + 4 * math.isqrt(need) + 1


class Exchange:
    """The all-to-all lookup of one sharded table, with its capacity."""

    def __init__(self) -> None:
        self.capacity = 0  # distinct rows that a rank may ask of one owner in training
        self.excess: Tensor | None = None  # [W] in training: the rows requested beyond the capacity, for each owner

    def fetch(self, ids: Sequence[Tensor], tables: Sequence[Sequence[Tensor]], sparse: bool) -> tuple[Tensor, ...]:
        """Looks up `ids[t]` in `tables[t]`, which is a shard of weights and perhaps one of biases.

        Returns the weights, and any biases, each with the rows of all tables concatenated.
        """
        world = ranks.place().world
        # The tables share one exchange. Shard sizes differ between ranks, so each table starts at a fixed large offset.
        table_offsets = [index << 40 for index in range(len(tables))]
        later = [own.flatten() + first * world for own, first in zip(ids[1:], table_offsets[1:], strict=True)]
        joined = (torch.cat([ids[0].flatten(), *later]) if later else ids[0].flatten()).long()
        if self.excess is None:
            capacity = _max_rows_requested(joined)
            excess = joined.new_zeros(world)
        else:
            self.capacity = self.capacity or with_headroom(_max_rows_requested(joined))
            capacity = self.capacity
            excess = self.excess
        return _Fetch.apply(
            joined, capacity, excess, table_offsets, sparse, *(shard for table in tables for shard in table)
        )


class Capacities:
    """Fixes the capacities of a model's exchanges for its training steps, and notices when one is too small."""

    def __init__(self, exchanges: Sequence[Exchange], device: torch.device) -> None:
        self._exchanges = exchanges
        self._excess = torch.zeros(len(exchanges), ranks.place().world, dtype=torch.int64, device=device)

    @contextmanager
    def fixed(self) -> Iterator[None]:
        for exchange, excess in zip(self._exchanges, self._excess, strict=True):
            exchange.excess = excess
        try:
            yield
        finally:
            for exchange in self._exchanges:
                exchange.excess = None

    def are_exceeded(self) -> Tensor:
        """Whether this rank exceeded a capacity. It stays true until `grow`, so later steps are skipped too."""
        return self._excess.any()

    def grow(self) -> bool:
        """Raises each capacity to cover the largest request of any rank. Returns whether any was exceeded."""
        excesses = torch.tensor(ranks.gather_objects(self._excess.amax(1).tolist())).amax(0).tolist()
        for exchange, excess in zip(self._exchanges, excesses, strict=True):
            exchange.capacity = with_headroom(exchange.capacity + int(excess)) if excess else exchange.capacity
        self._excess.zero_()
        return any(excesses)


def _max_rows_requested(ids: Tensor) -> int:
    """The most distinct rows that any rank asks of any owner. This waits for the device."""
    own = torch.bincount(ids.unique() % ranks.place().world, minlength=1).max()
    return max(all_gather_counts([int(own)])[0])


def plain_requests(ids: Tensor, order: Tensor, capacity: int, excess: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Assigns sorted ids to slots, in plain torch.

    Returns (the row that each slot requests or -1, each sorted id's slot, the slots in the ids' original order).
    """
    world = len(excess)
    owner = ids % world
    is_new = ids.diff(prepend=ids[:1] - 1) != 0
    counts = (F.one_hot(owner, world) * is_new[:, None]).cumsum(0)
    slots = owner * capacity + counts.gather(1, owner[:, None])[:, 0].clamp(max=capacity) - 1
    if len(ids):
        torch.maximum(excess, counts[-1] - capacity, out=excess)
    wanted = ids.new_full((world * capacity,), -1).scatter_(0, slots, ids // world)
    return wanted, slots, torch.empty_like(slots).scatter_(0, order, slots)


def _slots_in_shard(shard: Tensor, asked: Tensor, first: int) -> Tensor:
    return torch.nonzero((asked >= first) & (asked < first + len(shard)))[:, 0]


class _Fetch(torch.autograd.Function):
    """Forward: two all-to-alls, of ids and of rows. Backward: one, of the rows' gradients. Each row travels once."""

    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, capacity: int, excess: Tensor, table_offsets: list[int], sparse: bool, *shards: Tensor
    ) -> tuple[Tensor, ...]:
        in_triton = jit.runs_triton(*shards)
        if in_triton:
            from lmtrain.sparse import rows_triton
        parts = shards[: len(shards) // len(table_offsets)]
        ordered, order = SortedIds.of(ids)
        requests = rows_triton.requests if in_triton and len(ids) else plain_requests
        wanted, ordered_slots, slots = requests(ordered, order, max(capacity, 1), excess)
        asked = ranks.all_to_all(wanted)
        ends = list(accumulate(part.shape[1:].numel() for part in parts))
        ctx.columns = [slice(end - part.shape[1:].numel(), end) for part, end in zip(parts, ends, strict=True)]
        ctx.places = [(first, columns) for first in table_offsets for columns in ctx.columns]
        served = parts[0].new_empty(len(asked), ends[-1])
        for shard, (first, columns) in zip(shards, ctx.places, strict=True):
            if in_triton:
                rows_triton.take(shard, asked, served[:, columns], first)
            else:
                own = _slots_in_shard(shard, asked, first)
                if len(own):
                    served[own, columns] = shard[asked[own] - first].view(len(own), -1)
        ctx.save_for_backward(asked, ordered_slots, order, slots)
        ctx.shards = shards
        ctx.sparse = sparse
        ctx.is_used = capacity > 0
        rows = ranks.all_to_all(served).index_select(0, slots)
        return tuple(rows[:, own].view(len(ids), *part.shape[1:]) for part, own in zip(parts, ctx.columns, strict=True))

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        asked, ordered_slots, order, slots = ctx.saved_tensors
        gradients: list[Tensor | None] = [None] * (5 + len(ctx.shards))
        if not ctx.is_used:  # no gradient, as for a whole table that no rank used
            return tuple(gradients)
        if jit.runs_triton(*grads):
            from lmtrain.sparse import rows_triton

            summed = grads[0].new_zeros(len(asked), ctx.columns[-1].stop)
            for grad, columns in zip(grads, ctx.columns, strict=True):
                rows_triton.add(summed[:, columns], None, ordered_slots, order, grad, 0, 1.0)
        else:
            summed = sum_by(torch.column_stack(grads), slots, len(asked))
        arrived = ranks.all_to_all(summed)
        world = ranks.place().world  # a shard takes the mean, as DDP does
        sorted_ids = SortedIds.of(asked) if ctx.sparse and persistent.is_written_directly(*ctx.shards) else None
        for index, (shard, (first, columns)) in enumerate(zip(ctx.shards, ctx.places, strict=True), 5):
            if sorted_ids is not None:
                persistent.ensure_gradient(shard).add(sorted_ids, arrived[:, columns], first, 1 / world)
            else:
                own = _slots_in_shard(shard, asked, first)
                values = (arrived[own, columns] / world).view(len(own), *shard.shape[1:])
                gradients[index] = row_gradient(asked[own] - first, values, shard.shape, sparse=ctx.sparse)
        return tuple(gradients)


def all_gather_counts(own: Sequence[int]) -> list[list[int]]:
    """All-gathers each of this rank's counts. They travel between the CPUs, so there is no GPU sync."""
    if ranks.place() == ranks.ALONE:
        return [[count] for count in own]
    sent = torch.tensor(own, dtype=torch.int64).repeat(ranks.place().world, 1)
    arrived = torch.empty_like(sent)
    dist.all_to_all_single(arrived, sent, group=ranks.control_group())  # gloo's all-gather would go round a ring
    return arrived.T.tolist()
