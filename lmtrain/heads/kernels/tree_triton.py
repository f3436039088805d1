"""The fused GPU loss of a hierarchical softmax, in Triton. It has the two passes of the CPU kernel.

One program for each token walks its path, and leaves the loss, the hidden state's gradient and each logit's error.
One program for each touched row then sums that row's gradient, so there are no atomics and results repeat.
The root sees every token, so its products are matrix multiplications. The host makes the plan, as for the CPU
kernel, and sends it in one copy.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from lmtrain.heads.kernels.maxent import Runs
from lmtrain.heads.kernels.tree_plan import Plan
from lmtrain.runtime.limits import first_order
from lmtrain.runtime.transfer import upload_arrays
from lmtrain.sparse.gradients import row_gradient

_TILE = 4096  # elements of a matrix that a program holds at once
_ROW_TOKENS, _ROW_COLUMNS = 16, 256
_ROOT_BLOCK = 256


@triton.jit
def _child_logits(
    h: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    extra: tl.tensor,
    child: tl.tensor,
    width: tl.tensor,
    dim: tl.tensor,
    COLUMNS: tl.constexpr,
    HAS_EXTRA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """(logits, rows) of some children of a node, from pointers to its first child's. Past `width`, -inf and 0."""
    column, present = tl.arange(0, COLUMNS), child < width
    rows = tl.load(weight + child[:, None] * dim + column[None, :], present[:, None] & (column < dim)[None, :], 0.0)
    logits = tl.sum(rows * h[None, :], 1) + tl.load(bias + child, present, 0.0)
    if HAS_EXTRA:
        logits += tl.load(extra + child, present, 0.0)
    return tl.where(present, logits, -float("inf")), rows


@triton.jit
def _root_logits(
    products: tl.tensor, extra: tl.tensor, child: tl.tensor, width: tl.tensor, HAS_EXTRA: tl.constexpr
) -> tl.tensor:
    logits = tl.load(products + child, child < width, -float("inf"))
    if HAS_EXTRA:
        logits += tl.load(extra + child, child < width, 0.0)
    return logits


@triton.jit
def _decide_root(
    products: tl.tensor,
    extra: tl.tensor,
    errors: tl.tensor,
    width: tl.tensor,
    slot: tl.tensor,
    BLOCK: tl.constexpr,
    HAS_EXTRA: tl.constexpr,
) -> tl.tensor:
    """One token's loss at the root, from pointers to its first child. A sigmoid is a softmax with a second logit 0."""
    top, total = tl.where(width == 1, 0.0, -float("inf")), tl.where(width == 1, 1.0, 0.0)
    taken, done = tl.zeros([], tl.float32), tl.zeros([], tl.int64)
    while done < width:
        child = done + tl.arange(0, BLOCK)
        logits = _root_logits(products, extra, child, width, HAS_EXTRA)
        higher = tl.maximum(top, tl.max(logits, 0))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(logits - higher), 0)
        taken += tl.sum(tl.where((child == slot) & (child < width), logits, 0.0), 0)
        top, done = higher, done + BLOCK
    done = tl.zeros([], tl.int64)
    while done < width:
        child = done + tl.arange(0, BLOCK)
        probs = tl.exp(_root_logits(products, extra, child, width, HAS_EXTRA) - top) / total
        tl.store(errors + child, probs - tl.where(child == slot, 1.0, 0.0), child < width)
        done += BLOCK
    return tl.log(total) + (top - taken)


@triton.jit
def walk_paths(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    extra: tl.tensor,
    root_products: tl.tensor,
    order: tl.tensor,
    step_start: tl.tensor,
    step_group: tl.tensor,
    step_slot: tl.tensor,
    first: tl.tensor,
    error_start: tl.tensor,
    row_start: tl.tensor,
    touched: tl.tensor,
    errors: tl.tensor,
    losses: tl.tensor,
    grad_hidden: tl.tensor,
    dim: tl.tensor,
    ROOT_BLOCK: tl.constexpr,
    CHILDREN: tl.constexpr,
    COLUMNS: tl.constexpr,
    HAS_EXTRA: tl.constexpr,
) -> None:
    i, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    token, step, stop = tl.load(order + i), tl.load(step_start + i), tl.load(step_start + i + 1)
    h, dh = tl.load(hidden + token * dim + column, column < dim, 0.0), tl.zeros([COLUMNS], tl.float32)
    root = tl.load(row_start + 1)
    at = token * root
    loss = _decide_root(
        root_products + at, extra + at, errors + at, root, tl.load(step_slot + step), ROOT_BLOCK, HAS_EXTRA
    )
    step += 1
    while step < stop:
        group, slot = tl.load(step_group + step), tl.load(step_slot + step)
        place = tl.load(row_start + group)
        row, width = tl.load(touched + place), tl.load(row_start + group + 1) - place
        start = tl.load(error_start + group) + (i - tl.load(first + group)) * width
        if width == 1:
            vector = tl.load(weight + row * dim + column, column < dim, 0.0)
            logit = tl.sum(vector * h, 0) + tl.load(bias + row)
            if HAS_EXTRA:
                logit += tl.load(extra + start)
            sign = (1 - 2 * slot).to(tl.float32)
            small = tl.exp(-tl.abs(logit))
            error = -sign * tl.where(sign * logit > 0, small, 1.0) / (1 + small)
            loss += tl.log(1 + small) + tl.where(sign * logit > 0, 0.0, -sign * logit)
            dh += error * vector
            tl.store(errors + start, error)
        else:
            # A running log-sum-exp, then the logits again: by then their rows are in cache.
            top, total, done = tl.full([], -float("inf"), tl.float32), tl.zeros([], tl.float32), tl.zeros([], tl.int64)
            while done < width:
                child = done + tl.arange(0, CHILDREN)
                logits, rows = _child_logits(
                    h, weight + row * dim, bias + row, extra + start, child, width, dim, COLUMNS, HAS_EXTRA
                )
                higher = tl.maximum(top, tl.max(logits, 0))
                total = total * tl.exp(top - higher) + tl.sum(tl.exp(logits - higher), 0)
                top, done = higher, done + CHILDREN
            done = tl.zeros([], tl.int64)
            while done < width:
                child = done + tl.arange(0, CHILDREN)
                logits, rows = _child_logits(
                    h, weight + row * dim, bias + row, extra + start, child, width, dim, COLUMNS, HAS_EXTRA
                )
                child_errors = tl.exp(logits - top) / total - tl.where(child == slot, 1.0, 0.0)
                loss += tl.sum(tl.where(child == slot, tl.log(total) + (top - logits), 0.0), 0)
                dh += tl.sum(child_errors[:, None] * rows, 0)
                tl.store(errors + start + child, child_errors, child < width)
                done += CHILDREN
        step += 1
    tl.store(losses + token, loss)
    tl.store(grad_hidden + token * dim + column, dh, column < dim)


@triton.jit
def sum_rows(
    hidden: tl.tensor,
    errors: tl.tensor,
    scale: tl.tensor,
    order: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    error_start: tl.tensor,
    row_start: tl.tensor,
    row_group: tl.tensor,
    grad_rows: tl.tensor,
    grad_bias: tl.tensor,
    dim: tl.tensor,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.load(row_start + 1) + tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    group = tl.load(row_group + row)
    done, end, place = tl.load(first + group), tl.load(stop + group), tl.load(row_start + group)
    width = tl.load(row_start + group + 1) - place
    origin = tl.load(error_start + group) + (row - place) - done * width  # of sorted token 0, were it in the group
    total, bias_total = tl.zeros([TOKENS, COLUMNS], tl.float32), tl.zeros([TOKENS], tl.float32)
    while done < end:
        i = done + tl.arange(0, TOKENS)
        present = i < end
        token = tl.load(order + i, present, 0)
        error = tl.load(errors + (origin + i * width), present, 0.0) * tl.load(scale + token, present, 0.0)
        h = tl.load(hidden + token[:, None] * dim + column[None, :], present[:, None] & (column < dim)[None, :], 0.0)
        total += error[:, None] * h
        bias_total += error
        done += TOKENS
    tl.store(grad_rows + row * dim + column, tl.sum(total, 0), column < dim)
    if tl.program_id(1) == 0:
        tl.store(grad_bias + row, tl.sum(bias_total, 0))


class _TreeLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        extra: Tensor,
        runs: Runs | None,
        plan: Plan,
        sparse: bool,
    ) -> Tensor:
        """`extra` is empty, or is added to the logits that `runs` name."""
        (tokens, dim), root, columns = hidden.shape, int(plan.row_start[1]), triton.next_power_of_2(hidden.shape[1])
        row_group = np.repeat(np.arange(len(plan.first)), np.diff(plan.row_start))
        arrays = upload_arrays([*plan, row_group], hidden.device)
        order, step_start, step_group, step_slot, first, stop, error_start, row_start, rows, groups = arrays
        errors, losses, grad_hidden = hidden.new_empty(plan.logits), hidden.new_empty(tokens), torch.empty_like(hidden)
        walk_paths[(tokens,)](
            *(hidden, weight, bias, errors if runs is None else extra, F.linear(hidden, weight[:root], bias[:root])),
            *(order, step_start, step_group, step_slot, first, error_start, row_start, rows),
            *(errors, losses, grad_hidden, dim),
            ROOT_BLOCK=_ROOT_BLOCK,
            CHILDREN=min(16, max(2, _TILE // columns)),
            COLUMNS=columns,
            HAS_EXTRA=runs is not None,
        )
        ctx.save_for_backward(
            hidden, weight, errors, grad_hidden, rows, order, first, stop, error_start, row_start, groups
        )
        ctx.runs, ctx.root, ctx.sparse = runs, root, sparse
        return losses

    @staticmethod
    @first_order
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, errors, unscaled, rows, *groups = ctx.saved_tensors
        (tokens, dim), runs, root, scale = hidden.shape, ctx.runs, ctx.root, scale.contiguous()
        grad_rows, grad_bias, grad_extra = hidden.new_empty(len(rows), dim), hidden.new_empty(len(rows)), None
        root_errors = errors[: tokens * root].view(tokens, root) * scale[:, None]
        torch.mm(root_errors.T, hidden, out=grad_rows[:root])
        torch.sum(root_errors, 0, out=grad_bias[:root])
        if len(rows) > root:
            columns = min(triton.next_power_of_2(dim), _ROW_COLUMNS)
            sum_rows[(len(rows) - root, triton.cdiv(dim, columns))](
                *(hidden, errors, scale, *groups, grad_rows, grad_bias, dim), TOKENS=_ROW_TOKENS, COLUMNS=columns
            )
        if runs is not None:
            grad_extra = errors * scale[runs.token].repeat_interleave(runs.start.diff(), output_size=runs.logits)
        # Autograd would copy a gradient whose rows share their memory with the plan.
        return (
            (unscaled * scale[:, None]).addmm_(root_errors, weight[:root]),
            row_gradient(rows.clone(), grad_rows, weight.shape, unique=True, sparse=ctx.sparse),
            row_gradient(rows.clone(), grad_bias, weight.shape[:1], unique=True, sparse=ctx.sparse),
            grad_extra,
            *[None] * 3,
        )


def tree_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor, extra: Tensor, runs: Runs | None, plan: Plan, sparse: bool
) -> Tensor:
    """-log P(target) [N] for float32 `hidden` [N, d]."""
    with torch.cuda.device_of(hidden):
        return _TreeLoss.apply(hidden.contiguous(), weight.contiguous(), bias.contiguous(), extra, runs, plan, sparse)
