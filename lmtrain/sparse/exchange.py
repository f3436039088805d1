"""How the ranks exchange rows and their gradients. Every rank must take part.

A sharded table fetches rows from the ranks that own them, and sends their gradients back. Each rank sends every other
the same number of slots, so the hosts needn't know the ids. In training that *capacity* is fixed. A batch that needs
more gets wrong rows, so the optimizer skips its step, and the step is taken again with more room.

A replicated table can't use DDP's reducer: NCCL has no sparse all-reduce, and a head may leave a parameter unused on
one rank. So the ranks first tell each other what they have, and then gather just the touched rows.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F

from lmtrain.runtime import jit, ranks
from lmtrain.runtime.limits import first_order
from lmtrain.sparse import persistent
from lmtrain.sparse.gradients import row_gradient, rows_and_values, sum_by
from lmtrain.sparse.persistent import Runs

_ABSENT, _DENSE = -1, -2


def roomy(need: int) -> int:
    """A capacity that batches like one with this need will seldom exceed."""
    return need + need // 8 + 4 * math.isqrt(need) + 1


class Exchange:
    """One place in a model at which rows are fetched."""

    def __init__(self) -> None:
        self.capacity = 0  # distinct rows that a rank may ask of one owner in training
        self.excess: Tensor | None = None  # [W] in training: by how much that has been exceeded, for each owner

    def fetch(self, ids: Sequence[Tensor], tables: Sequence[Sequence[Tensor]], sparse: bool) -> tuple[Tensor, ...]:
        """Each table is a shard of weights, and perhaps one of biases. For each of those, the rows of all the ids."""
        world = ranks.place().world
        # Several tables travel as one. Some ranks have a row more than others, but all must agree on where each starts.
        firsts = [index << 40 for index in range(len(tables))]
        later = [own.flatten() + first * world for own, first in zip(ids[1:], firsts[1:], strict=True)]
        joined = (torch.cat([ids[0].flatten(), *later]) if later else ids[0].flatten()).long()
        if self.excess is None:
            room = _greatest_need(joined), joined.new_zeros(world)
        else:
            self.capacity = self.capacity or roomy(_greatest_need(joined))
            room = self.capacity, self.excess
        return _Fetch.apply(joined, *room, firsts, sparse, *(shard for table in tables for shard in table))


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
        """On this rank. It stays true until they grow, so that no later step overtakes the one that was skipped."""
        return self._excess.any()

    def grow(self) -> bool:
        """Makes room for all that any rank has needed. Returns whether one had needed more."""
        excesses = torch.tensor(ranks.gather_objects(self._excess.amax(1).tolist())).amax(0).tolist()
        for exchange, excess in zip(self._exchanges, excesses, strict=True):
            exchange.capacity = roomy(exchange.capacity + int(excess)) if excess else exchange.capacity
        self._excess.zero_()
        return any(excesses)


def _greatest_need(ids: Tensor) -> int:
    """The most distinct rows that any rank asks of any owner. This waits for the device."""
    own = torch.bincount(ids.unique() % ranks.place().world, minlength=1).max()
    return max(all_counts([int(own)])[0])


def plain_requests(ids: Tensor, order: Tensor, capacity: int, excess: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For sorted ids: (the row that each slot asks for or -1, each id's slot, the same in the ids' first order)."""
    world = len(excess)
    owner, is_new = ids % world, ids.diff(prepend=ids[:1] - 1) != 0
    counts = (F.one_hot(owner, world) * is_new[:, None]).cumsum(0)
    slots = owner * capacity + counts.gather(1, owner[:, None])[:, 0].clamp(max=capacity) - 1
    if len(ids):
        torch.maximum(excess, counts[-1] - capacity, out=excess)
    wanted = ids.new_full((world * capacity,), -1).scatter_(0, slots, ids // world)
    return wanted, slots, torch.empty_like(slots).scatter_(0, order, slots)


def _slots_of(shard: Tensor, asked: Tensor, first: int) -> Tensor:
    return torch.nonzero((asked >= first) & (asked < first + len(shard)))[:, 0]


class _Fetch(torch.autograd.Function):
    """Forward: two all-to-alls, of ids and of rows. Backward: one, of the rows' gradients. Each row travels once."""

    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, capacity: int, excess: Tensor, firsts: list[int], sparse: bool, *shards: Tensor
    ) -> tuple[Tensor, ...]:
        if in_triton := jit.runs_triton(*shards):
            from lmtrain.sparse import rows_triton
        parts, (ordered, order) = shards[: len(shards) // len(firsts)], Runs.of(ids)
        requests = rows_triton.requests if in_triton and len(ids) else plain_requests
        wanted, ordered_slots, slots = requests(ordered, order, max(capacity, 1), excess)
        asked, ends = ranks.all_to_all(wanted), list(accumulate(part.shape[1:].numel() for part in parts))
        ctx.columns = [slice(end - part.shape[1:].numel(), end) for part, end in zip(parts, ends, strict=True)]
        ctx.places = [(first, columns) for first in firsts for columns in ctx.columns]
        served = parts[0].new_empty(len(asked), ends[-1])
        for shard, (first, columns) in zip(shards, ctx.places, strict=True):
            if in_triton:
                rows_triton.take(shard, asked, served[:, columns], first)
            elif len(own := _slots_of(shard, asked, first)):
                served[own, columns] = shard[asked[own] - first].view(len(own), -1)
        ctx.save_for_backward(asked, ordered_slots, order, slots)
        ctx.shards, ctx.sparse, ctx.is_used = shards, sparse, capacity > 0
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
        arrived, world = ranks.all_to_all(summed), ranks.place().world  # a shard takes the mean, as DDP does
        runs = Runs.of(asked) if ctx.sparse and persistent.is_written_directly(*ctx.shards) else None
        for index, (shard, (first, columns)) in enumerate(zip(ctx.shards, ctx.places, strict=True), 5):
            if runs:
                persistent.opened(shard).add(runs, arrived[:, columns], first, 1 / world)
            else:
                own = _slots_of(shard, asked, first)
                values = (arrived[own, columns] / world).view(len(own), *shard.shape[1:])
                gradients[index] = row_gradient(asked[own] - first, values, shard.shape, sparse=ctx.sparse)
        return tuple(gradients)


def all_counts(own: Sequence[int]) -> list[list[int]]:
    """For each of this rank's counts, that of every rank. They travel between the hosts, so no device is waited for."""
    rank, world = ranks.place()
    totals = ranks.sum_numbers([count * (other == rank) for count in own for other in range(world)])
    return [[int(count) for count in totals[start : start + world]] for start in range(0, len(totals), world)]


@torch.no_grad()
def average_gradients(params: Sequence[nn.Parameter]) -> None:
    """Every rank ends with the same bits. A gradient that no rank has stays None, so the optimizer skips it."""
    if not params:
        return
    world, device = ranks.place().world, params[0].device
    own = [None if param.grad is None else rows_and_values(param.grad) for param in params]
    sizes = [_ABSENT if part is None else _DENSE if part[0] is None else len(part[0]) for part in own]
    all_sizes = all_counts(sizes)
    for param, part, sizes in zip(params, own, all_sizes, strict=True):
        if _DENSE in sizes:
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad.to_dense().contiguous()
            dist.all_reduce(param.grad)
            param.grad /= world
        elif max(sizes) != _ABSENT:
            rows, values = part or (torch.empty(0, dtype=torch.int64, device=device), param[:0])
            assert rows is not None
            counts = [max(size, 0) for size in sizes]
            rows, values = ranks.all_gather_rows(rows, counts), ranks.all_gather_rows(values / world, counts)
            param.grad = row_gradient(rows, values, param.shape)
