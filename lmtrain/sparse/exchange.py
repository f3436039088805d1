"""How the ranks exchange rows and their gradients. Every rank must take part.

A sharded table fetches rows from the ranks that own them, and sends their gradients back. A replicated one can't use
DDP's reducer: NCCL has no sparse all-reduce, and a head may leave a parameter unused on one rank. So the ranks first
tell each other what they have, and then gather just the touched rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist

from lmtrain.runtime import ranks
from lmtrain.runtime.limits import first_order
from lmtrain.runtime.transfer import on_host, upload_arrays
from lmtrain.sparse.gradients import row_gradient, rows_and_values, sum_by

_ABSENT, _DENSE = -1, -2


class _Fetch(torch.autograd.Function):
    """Forward: three all-to-alls, of counts, ids and rows. Backward: one, of the rows' gradients.

    The hosts work out and exchange the counts, so ids that have a copy there make no device wait.
    """

    @staticmethod
    def forward(ctx: Any, ids: Tensor, world: int, sparse: bool, *shards: Tensor) -> Tensor:
        # Each distinct row travels once. The key sorts them by owner.
        host = on_host(ids).reshape(-1).long().numpy()
        keys, places = np.unique((host % world << 40) + host // world, return_inverse=True)
        asked = np.bincount(keys >> 40, minlength=world).tolist()
        told = torch.empty(world, 2, dtype=torch.int64)
        dist.all_to_all_single(told, torch.tensor([(count, len(keys)) for count in asked]), group=ranks.control_group())
        served, totals = told.T.tolist()
        ctx.is_used = any(totals)
        wanted, inverse = upload_arrays([keys & ((1 << 40) - 1), places], shards[0].device)
        local = ranks.all_to_all(wanted, asked, served)
        rows = torch.column_stack([shard.index_select(0, local) for shard in shards])
        ctx.save_for_backward(local, inverse)
        ctx.asked, ctx.served, ctx.sparse, ctx.shapes = asked, served, sparse, [shard.shape for shard in shards]
        return ranks.all_to_all(rows, served, asked).index_select(0, inverse)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        local, inverse = ctx.saved_tensors
        if not ctx.is_used:  # no gradient, as for a whole table that no rank used
            return (None,) * (3 + len(ctx.shapes))
        distinct = sum_by(grad, inverse, sum(ctx.asked))
        # The mean over ranks, as DDP takes it for dense parameters.
        arrived = ranks.all_to_all(distinct, ctx.asked, ctx.served) / len(ctx.asked)
        parts = arrived.split([shape[1:].numel() for shape in ctx.shapes], 1)
        gradients = (
            row_gradient(local, part.reshape(len(local), *shape[1:]), shape, unique=False, sparse=ctx.sparse)
            for part, shape in zip(parts, ctx.shapes, strict=True)
        )
        return None, None, None, *gradients


def fetch_rows(ids: Tensor, world: int, sparse: bool, *shards: Tensor) -> Tensor:
    """[..., total width] the rows of several sharded tensors, side by side."""
    return _Fetch.apply(ids, world, sparse, *shards).unflatten(0, ids.shape)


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
            param.grad = row_gradient(rows, values, param.shape, unique=False)
