"""The loss of the pointer-sentinel mixture in Triton: two log-sum-exps over a band, one of them masked.

    log p(y) = log(exp(sentinel) · p_head(y) + Σ_{j: x_j = y} exp(s_j)) - log(exp(sentinel) + Σ_j exp(s_j))

A program takes 16 neighbouring positions of a sequence, and walks along the keys that they reach.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmtrain.model.copying.attention import Window
from lmtrain.runtime.limits import first_order

_TILE = tl.constexpr(16)
_FEATURES = tl.constexpr(32)  # multiplied at once. A float32 product holds both its factors in registers
_OUTSIDE = tl.constexpr(-1e30)


@triton.jit
def _vectors(
    matrix: tl.tensor, row: tl.tensor, wanted: tl.tensor, stride: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return tl.load(matrix + row.to(tl.int64)[:, None] * stride + column, wanted[:, None] & (column < WIDTH), 0.0)


@triton.jit
def _band(step: tl.tensor, place: tl.tensor, steps: tl.tensor, past: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Returns each (position, key) pair's column in the window, the farthest first, and whether it is inside."""
    column = place[None, :] - (past + step[:, None]) + size - 1
    return column, (column >= 0) & (column < size) & (step < steps)[:, None]


@triton.jit
def _add_terms(top: tl.tensor, total: tl.tensor, scores: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A running log-sum-exp, as its greatest term and the sum of all relative to that."""
    scores = tl.where(inside, scores, _OUTSIDE)
    higher = tl.maximum(top, tl.max(scores, 1))
    return higher, total * tl.exp(top - higher) + tl.sum(tl.exp(scores - higher[:, None]), 1)


@triton.jit
def _matched(
    text: tl.tensor, stop: tl.tensor, latest: tl.tensor, place: tl.tensor, size: tl.tensor, MATCHES: tl.constexpr
) -> tl.tensor:
    """For each (position, key) pair, how many tokens before the key match those that end at `latest`."""
    matched = tl.zeros([_TILE, _TILE], tl.int32)
    for length in tl.static_range(1, MATCHES + 1):
        own = tl.load(text + latest + 1 - length, (latest + 1 >= length) & (latest < stop), -1)
        earlier = tl.load(text + place - length, (place >= length) & (place < stop), -2)
        matched += ((matched == length - 1) & (earlier[None, :] == own[:, None])).to(tl.int32)
    return tl.minimum(matched, place[None, :] - latest[:, None] + size - 1)  # a match lies inside the window


@triton.jit
def attend(
    queries: tl.tensor,
    sentinel: tl.tensor,
    keys: tl.tensor,
    ids: tl.tensor,
    by_distance: tl.tensor,
    by_match: tl.tensor,
    target: tl.tensor,
    from_head: tl.tensor,
    reach: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    errors: tl.tensor,
    grad_queries: tl.tensor,
    grad_match: tl.tensor,
    per_token: tl.tensor,
    steps: tl.tensor,
    past: tl.tensor,
    size: tl.tensor,
    query_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    MATCHES: tl.constexpr,
    HAS_REACH: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
) -> None:
    """The forward pass leaves both log-sum-exps in `sums`, and the losses in `per_token`.

    The backward pass leaves the scores' gradients in `errors`, and those of the sentinel and the head in `per_token`.
    """
    step = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    sequence = tl.program_id(1).to(tl.int64)
    token = sequence * steps + step
    tokens = tl.num_programs(1) * steps
    exists = step < steps
    word = tl.load(target + token, exists, -1)
    feature = tl.arange(0, PADDED)[None, :]
    not_copied = tl.load(sentinel + token, exists, 0.0)
    generated = not_copied + tl.load(from_head + token, exists, 0.0)
    if IS_BACKWARD:
        of_all = tl.load(sums + token, exists, 0.0)
        of_word = tl.load(sums + tokens + token, exists, 0.0)
        weight = tl.where(word >= 0, tl.load(scale), 0.0)
        grad = tl.zeros([_TILE, PADDED], tl.float32)
        lane = tl.arange(0, _TILE)[None, :]
        grad_gains = tl.zeros([_TILE, _TILE], tl.float32)
    else:
        of_all = not_copied
        of_word = generated
        all_total = tl.full([_TILE], 1.0, tl.float32)
        word_total = tl.full([_TILE], 1.0, tl.float32)
    done = past + tl.program_id(0) * _TILE + 1 - size
    while done < past + (tl.program_id(0) + 1) * _TILE:
        place = done + tl.arange(0, _TILE)
        is_held = (place >= 0) & (place < past + steps)
        held = sequence * (past + steps) + place
        column, in_window = _band(step, place, steps, past, size)
        inside = in_window & is_held[None, :]
        if HAS_REACH:
            in_document = column - (size - 1) + tl.load(reach + token, exists, 0).to(tl.int32)[:, None]
            inside &= in_document >= 0
        is_word = inside & (tl.load(ids + held, is_held, -1)[None, :] == word[:, None])
        scores = tl.load(by_distance + column, inside, 0.0)
        for offset in tl.range(0, WIDTH, _FEATURES, num_stages=1):  # loading ahead would take more registers
            part = offset + tl.arange(0, _FEATURES)[None, :]
            query = _vectors(queries, token, exists, query_stride, part, WIDTH)
            key = _vectors(keys, held, is_held, WIDTH, part, WIDTH)
            scores = tl.dot(query, tl.trans(key), scores, input_precision="ieee")
        matched = _matched(ids + sequence * (past + steps), past + steps, past + step, place, size, MATCHES)
        if HAS_REACH:
            matched = tl.minimum(matched, in_document)
        for length in tl.static_range(MATCHES):
            scores += tl.where(
                matched > length, tl.load(by_match + token * MATCHES + length, exists, 0.0)[:, None], 0.0
            )
        if IS_BACKWARD:
            error = tl.exp(tl.where(inside, scores - of_all[:, None], _OUTSIDE))
            error = (error - tl.exp(tl.where(is_word, scores - of_word[:, None], _OUTSIDE))) * weight[:, None]
            tl.store(errors + token[:, None] * size + column, error, in_window)
            grad = tl.dot(error, _vectors(keys, held, is_held, WIDTH, feature, WIDTH), grad, input_precision="ieee")
            for length in tl.static_range(MATCHES):
                grad_gains += tl.where(lane == length, tl.sum(tl.where(matched > length, error, 0.0), 1)[:, None], 0.0)
        else:
            of_all, all_total = _add_terms(of_all, all_total, scores, inside)
            of_word, word_total = _add_terms(of_word, word_total, scores, is_word)
        done += _TILE
    if IS_BACKWARD:
        share = tl.exp(generated - of_word)
        tl.store(grad_queries + token[:, None] * WIDTH + feature, grad, exists[:, None] & (feature < WIDTH))
        tl.store(grad_match + token[:, None] * MATCHES + lane, grad_gains, exists[:, None] & (lane < MATCHES))
        tl.store(per_token + token, weight * (tl.exp(not_copied - of_all) - share), exists)
        tl.store(per_token + tokens + token, weight * share, exists)
    else:
        of_all = of_all + tl.log(all_total)
        of_word = of_word + tl.log(word_total)
        tl.store(sums + token, of_all, exists)
        tl.store(sums + tokens + token, of_word, exists)
        tl.store(per_token + token, tl.where(word >= 0, of_all - of_word, 0.0), exists)


@triton.jit
def sum_keys(
    queries: tl.tensor,
    errors: tl.tensor,
    grad_keys: tl.tensor,
    steps: tl.tensor,
    size: tl.tensor,
    query_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A key's gradient is the sum of the queries, each times its score's gradient. Earlier batches' keys get none."""
    done = tl.program_id(0) * _TILE
    first = tl.program_id(1).to(tl.int64) * steps
    place = done + tl.arange(0, _TILE)
    total = tl.zeros([_TILE, PADDED], tl.float32)
    feature = tl.arange(0, PADDED)[None, :]
    while done < tl.minimum(steps, (tl.program_id(0) + 1) * _TILE + size):
        step = done + tl.arange(0, _TILE)
        column, inside = _band(step, place, steps, 0, size)
        error = tl.load(errors + (first + step)[:, None] * size + column, inside, 0.0)
        query = _vectors(queries, first + step, step < steps, query_stride, feature, WIDTH)
        total = tl.dot(tl.trans(error), query, total, input_precision="ieee")
        done += _TILE
    tl.store(
        grad_keys + (first + place)[:, None] * WIDTH + feature, total, (place < steps)[:, None] & (feature < WIDTH)
    )


def constants(width: int) -> dict[str, int]:
    return {"WIDTH": width, "PADDED": max(16, triton.next_power_of_2(width))}


def _attend(given: list[Tensor], found: list[Tensor], has_reach: bool, is_backward: bool) -> None:
    queries, _, keys, _, by_distance, by_match, target, *_ = given
    batch, steps = target.shape
    with torch.cuda.device_of(queries):
        attend[triton.cdiv(steps, _TILE.value), batch](
            *(*given, *found, steps, keys.shape[1] - steps, len(by_distance), queries.stride(0)),
            **constants(queries.shape[1]),
            MATCHES=by_match.shape[2],
            HAS_REACH=has_reach,
            IS_BACKWARD=is_backward,
        )


class _CopyLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, own_keys: Tensor, has_reach: bool, queries: Tensor, *others: Tensor) -> Tensor:
        """The first two arguments, the head's losses and this batch's keys, are passed only to receive gradients."""
        batch, steps = own_keys.shape[:2]
        sums = queries.new_empty(2, batch, steps)
        losses = queries.new_empty(batch, steps)
        given = [queries.flatten(0, 1), *(tensor.contiguous() for tensor in others), sums]
        _attend(given, [losses] * 5, has_reach, is_backward=False)
        ctx.has_reach = has_reach
        ctx.save_for_backward(*given)
        return losses.sum()

    @staticmethod
    @first_order
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        given = list(ctx.saved_tensors)
        queries, _, _, _, by_distance, by_match, target, *_ = given
        batch, steps = target.shape
        width = queries.shape[1]
        size = len(by_distance)
        errors = queries.new_empty(batch * steps, size)
        per_token = queries.new_empty(2, batch, steps)
        grad_queries, grad_keys = (queries.new_empty(batch, steps, width) for _ in range(2))
        grad_match = torch.empty_like(by_match)
        _attend(given, [scale, errors, grad_queries, grad_match, per_token], ctx.has_reach, is_backward=True)
        with torch.cuda.device_of(queries):
            sum_keys[triton.cdiv(steps, _TILE.value), batch](
                queries, errors, grad_keys, steps, size, queries.stride(0), **constants(width)
            )
        of_window = grad_queries, per_token[0], None, None, errors.sum(0), grad_match
        return per_token[1], grad_keys, None, *of_window, None, None, None


def copy_loss(window: Window, target: Tensor, losses: Tensor, from_head: Tensor) -> Tensor:
    """The summed loss. The head's `losses` get its share of each target's probability as their gradient."""
    queries, sentinel, keys, all_keys, ids, by_distance, by_match, reach = window
    given = queries, sentinel, all_keys, ids, by_distance, by_match, target, from_head
    return _CopyLoss.apply(losses, keys, reach is not None, *given, target if reach is None else reach)
