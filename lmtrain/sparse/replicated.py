"""Averaging the gradients of replicated tables. Every rank must take part.

DDP's reducer can't do it: NCCL has no sparse all-reduce, and a head may leave a parameter unused on one rank. So the
ranks first exchange their gradients' sizes. Each then broadcasts one message, with the touched rows of all tables,
since every message pays the link's delay.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist

from lmtrain.runtime import jit, ranks
from lmtrain.sparse import buffers
from lmtrain.sparse.exchange import all_gather_counts
from lmtrain.sparse.gradients import row_gradient, rows_and_values

_ABSENT = -1
_DENSE = -2
_NO_ID = 2**63 - 1
_ALIGNMENT = 64  # bytes


class _Rows(NamedTuple):
    """One rank's gradient of one table, as views of its message."""

    ids: Tensor
    values: Tensor


@torch.no_grad()
def average_gradients(params: Sequence[nn.Parameter], in_bf16: bool = False) -> None:
    """Every rank ends with the same bits. A gradient that no rank has stays None, so the optimizer skips it.

    With `in_bf16`, sparse rows are rounded to bf16 for the journey, and then summed in their own type.
    """
    if not params:
        return
    rank, world = ranks.place()
    own = {param: None if param.grad is None else rows_and_values(param.grad) for param in params}
    sizes = dict(zip(params, all_gather_counts([*map(_size, own.values())]), strict=True))
    dense = [param for param in params if _DENSE in sizes[param]]
    sparse = [param for param in params if _DENSE not in sizes[param] and max(sizes[param]) != _ABSENT]
    transfers = []
    for param in dense:
        param.grad = torch.zeros_like(param) if param.grad is None else param.grad.to_dense().contiguous()
        transfers.append(dist.all_reduce(param.grad.div_(world), async_op=True))
    received: Sequence[dict[nn.Parameter, _Rows]] = ()
    if sparse:
        counts = ({param: max(sizes[param][sender], 0) for param in sparse} for sender in range(world))
        messages, received = zip(*(_new_message(each, in_bf16) for each in counts), strict=True)
        for param, rows in received[rank].items():
            for field, source in zip(rows, own[param] or (), strict=False):
                field.copy_(source)
        transfers += [dist.broadcast(each, sender, async_op=True) for sender, each in enumerate(messages) if len(each)]
    for transfer in transfers:
        transfer.wait()
    for param in sparse:
        param.grad = _mean([rows[param] for rows in received], param)


def _size(gradient: tuple[Tensor | None, Tensor] | None) -> int:
    """A sparse gradient's number of rows, or else `_ABSENT` or `_DENSE`."""
    if gradient is None:
        return _ABSENT
    ids, _ = gradient
    return _DENSE if ids is None else len(ids)


def _new_message(counts: dict[nn.Parameter, int], in_bf16: bool) -> tuple[Tensor, dict[nn.Parameter, _Rows]]:
    """Bytes with room for so many rows of each parameter, and the views of them."""
    fields = []
    for param, count in counts.items():
        fields.append((torch.int64, torch.Size([count])))
        fields.append((torch.bfloat16 if in_bf16 else param.dtype, torch.Size([count, *param.shape[1:]])))
    lengths = [dtype.itemsize * shape.numel() for dtype, shape in fields]
    *starts, total = accumulate((length + -length % _ALIGNMENT for length in lengths), initial=0)
    message = next(iter(counts)).new_empty(total, dtype=torch.uint8)
    views = [
        message[start : start + length].view(dtype).view(shape)
        for start, length, (dtype, shape) in zip(starts, lengths, fields, strict=True)
    ]
    return message, dict(zip(counts, map(_Rows, views[::2], views[1::2]), strict=True))


def _mean(parts: list[_Rows], param: Tensor) -> Tensor:
    ids = torch.cat([part.ids for part in parts])
    if not (jit.runs_compiled(param) and len(ids)):
        return row_gradient(ids, torch.cat([part.values for part in parts]).to(param) / len(parts), param.shape)
    bounds = np.cumsum([0, *(len(part.ids) for part in parts)])
    width = param.shape[1:].numel()
    bits = torch.uint16 if parts[0].values.dtype == torch.bfloat16 else torch.float32
    values = tuple(part.values.view(bits).numpy().reshape(-1, width) for part in parts)
    distinct = torch.empty_like(ids)
    means = buffers.empty(len(ids), *param.shape[1:])
    spans = np.stack([bounds[:-1], bounds[:-1], bounds[1:]], 1)
    found = _merge(ids.numpy(), spans, values, means.numpy().reshape(-1, width), distinct.numpy())
    return row_gradient(distinct[:found], means[:found], param.shape, unique=True)


@jit.inner
def _widened(value: Any) -> np.float32:
    """A float32 as it is, and a uint16 as the bits of a bf16."""
    if isinstance(value, np.uint16):
        return np.uint32(np.uint32(value) << 16).view(np.float32)
    return value


@jit.inner
def _merge(
    ids: np.ndarray, spans: np.ndarray, values: tuple[np.ndarray, ...], means: np.ndarray, distinct: np.ndarray
) -> int:
    """Adds the ranks' rows in the ranks' order, and returns the number of distinct ones.

    `spans` [W, 3] has the start, the cursor and the end of each rank's ascending `ids`.
    """
    share = np.float32(1 / len(values))
    found = 0
    while True:
        least = _NO_ID
        for rank in range(len(values)):
            least = min(least, ids[spans[rank, 1]] if spans[rank, 1] < spans[rank, 2] else _NO_ID)
        if least == _NO_ID:
            return found
        mean = means[found]
        is_first = True
        for rank in range(len(values)):
            start, cursor, end = spans[rank, 0], spans[rank, 1], spans[rank, 2]
            if cursor < end and ids[cursor] == least:
                row = values[rank][cursor - start]
                for j in range(len(mean)):
                    mean[j] = share * _widened(row[j]) + (np.float32(0) if is_first else mean[j])
                is_first = False
                spans[rank, 1] += 1
        distinct[found] = least
        found += 1
