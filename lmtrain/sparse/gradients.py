"""Row-sparse gradients are ordinary sparse COO tensors.

On a CPU their row ids are unique and sorted. On a GPU they may repeat, because counting the distinct ones would cause
a sync. The optimizer sums the repeats. In `fit`, a GPU has persistent gradients instead.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lmtrain.runtime import jit
from lmtrain.runtime.errors import InputError


def row_gradient(
    rows: Tensor, values: Tensor, shape: torch.Size, *, unique: bool = False, sparse: bool = True
) -> Tensor:
    """The gradient of a table with `values` at `rows`. `unique` promises sorted rows without repeats."""
    if not sparse and not values.is_cpu:
        return sum_by(values, rows, shape[0])
    if not unique and len(rows) and jit.runs_compiled(values) and not values.requires_grad:
        rows, values = summed_rows(rows, values)
        unique = True
    gradient = torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=unique, check_invariants=False)
    if not sparse:
        return gradient.to_dense()
    return gradient.coalesce() if values.is_cpu else gradient


def stable_order(ids: np.ndarray) -> np.ndarray:
    """A stable `argsort`. The keys are made unique, so that numpy's faster unstable sort gives the same order."""
    return np.sort(ids.astype(np.int64) * len(ids) + np.arange(len(ids))) % len(ids)


def summed_rows(
    rows: Tensor, values: Tensor, source: Tensor | None = None, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The distinct rows and their sums, on a CPU. Term i is weights[i] · values[source[i]], or else values[i]."""
    ids = jit.array(rows.long())
    order = torch.from_numpy(stable_order(ids))
    ordered = ids[order.numpy()]
    starts = np.flatnonzero(np.diff(ordered, prepend=ordered[:1] - 1))
    sums = F.embedding_bag(
        order if source is None else source[order],
        values.reshape(len(values), values.shape[1:].numel()),
        torch.from_numpy(starts),
        mode="sum",
        per_sample_weights=None if weights is None else weights[order],
    )
    return torch.from_numpy(ordered[starts]), sums.view(len(starts), *values.shape[1:])


def rows_and_values(gradient: Tensor) -> tuple[Tensor | None, Tensor]:
    """(rows, their values) of a sparse gradient, and (None, itself) of a dense one.

    On a CPU the rows are unique and in range. On a GPU they are unchecked, and may repeat.
    """
    if not gradient.is_sparse:
        return None, gradient
    # The public accessors need a coalesced tensor.
    indices = gradient._indices()  # noqa: SLF001
    values = gradient._values()  # noqa: SLF001
    # Autograd drops the coalesced flag when it stores a gradient. Checking is far cheaper than sorting again.
    if len(indices) == 1 and gradient.is_cpu:
        ids = indices.numpy()[0]
        if len(ids) and (ids[1:] > ids[:-1]).all():
            require_rows(int(ids[0]), int(ids[-1]), len(gradient))
            return indices[0], values
    if indices.numel() and (len(indices) != 1 or gradient.is_cpu):
        for axis, size in zip(indices, gradient.shape, strict=False):
            require_rows(int(axis.min()), int(axis.max()), size)
    if len(indices) != 1:
        return None, gradient.to_dense()
    rows = indices[0]
    if gradient.is_cpu and len(rows):
        gradient = row_gradient(rows, values, gradient.shape, unique=False)
        return gradient.indices()[0], gradient.values()
    return rows, values


def require_rows(least: int, greatest: int, rows: int) -> None:
    if least < 0 or greatest >= rows:
        raise InputError(f"a sparse gradient names row {least if least < 0 else greatest} of a tensor with {rows} rows")


def sum_by(values: Tensor, index: Tensor, size: int) -> Tensor:
    """Sums `values` by `index`, deterministically. On a GPU that takes `index_put`, since `index_add` uses atomics."""
    zeros = values.new_zeros(size, *values.shape[1:])
    return zeros.index_add_(0, index, values) if values.is_cpu else zeros.index_put_((index,), values, accumulate=True)
