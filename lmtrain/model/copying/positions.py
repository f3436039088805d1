"""Positions whose distribution is the head's, mixed with attention over the last W words."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from lmtrain.heads.arguments import IGNORE_INDEX
from lmtrain.heads.base import Head, ranks_of
from lmtrain.heads.kernels.softmax import chunk_elements
from lmtrain.model.copying.attention import Window, log_attention, mixed, reference_loss, window_ids
from lmtrain.model.copying.attention_cpu import fused_log_prob, fused_loss
from lmtrain.model.positions import Positions
from lmtrain.runtime import jit
from lmtrain.runtime.arithmetic import autocast
from lmtrain.runtime.limits import outside_graph


class CopyingPositions(Positions):
    """Each position holds its own attention and window, so positions can be selected and batched freely."""

    def __init__(self, head: Head, hidden: Tensor, context: Tensor, attention: Tensor, held: Tensor) -> None:
        super().__init__(head, hidden, context)
        self.attention = attention  # [..., W + 1] log-weights of the window, and then of the head
        self.held = held  # [..., W] the window's ids

    @property
    def can_rank(self) -> bool:
        """Ranking under the mixture needs the whole output table, so a sharded head can't do it."""
        return not self.head.is_sharded

    def loss(self, target: Tensor) -> Tensor:
        return -self.log_prob(target).sum()

    def log_prob(self, target: Tensor) -> Tensor:
        log_prob = mixed(self.attention, self.held == target[..., None], super().log_prob(target))
        return log_prob.masked_fill(target < 0, 0)

    def log_probs(self) -> Tensor:
        generated = super().log_probs() + self.attention[..., -1:]
        copied = torch.zeros_like(generated).scatter_add_(-1, self.held, self.attention[..., :-1].exp())
        return generated.logaddexp(copied.log())

    def log_probs_of(self, ids: Tensor) -> Tensor:
        return self._mixed_pairs(torch.zeros_like(ids), ids, super().log_probs_of(ids))

    def pair_log_probs(self, owner: Tensor, ids: Tensor) -> Tensor:
        return self._mixed_pairs(owner, ids, super().pair_log_probs(owner, ids))

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """Copying only adds, so a word outside both the window and the head's best k can't be among the best k."""
        candidates = torch.cat([super().topk(k)[1], self.held], 1).sort(1).values
        is_first = candidates.diff(dim=1, prepend=candidates[:, :1] - 1) > 0
        log_probs = self.attention.new_full(candidates.shape, -torch.inf)
        log_probs[is_first] = self.pair_log_probs(is_first.nonzero()[:, 0], candidates[is_first])
        values, places = log_probs.topk(k)
        return values, candidates.gather(1, places)

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        choices = torch.cat([self.held, super().sample(generator)[:, None]], 1)
        return choices.gather(1, torch.multinomial(self.attention.exp(), 1, generator=generator))[:, 0]

    def raw_scores(self, target: Tensor) -> Tensor | None:
        raw = super().raw_scores(target)
        return None if raw is None else mixed(self.attention, self.held == target[:, None], raw)

    def parts(self) -> Sequence[Tensor]:
        return self.hidden, self.context, self.attention, self.held

    def from_parts(self, parts: Sequence[Tensor]) -> Positions:
        return CopyingPositions(self.head, *parts)

    def _copying(self) -> tuple[Tensor, Tensor]:
        return self.attention, self.held

    def _plain_ranks(self, target: Tensor) -> Tensor:
        self.head.require_unsharded()
        size = max(1, chunk_elements(target.device) // self.head.vocab_size)
        chunks = (slice(first, first + size) for first in range(0, len(target), size))
        return torch.cat([ranks_of(self.take(chunk).log_probs(), target[chunk]) for chunk in chunks])

    def _mixed_pairs(self, owner: Tensor, ids: Tensor, from_head: Tensor) -> Tensor:
        """Looks up the windows' tokens among the M (position, id) pairs, in M + N × W memory and not M × W."""
        words = self.head.vocab_size
        pairs, pair_of = (owner * words + ids).unique(return_inverse=True)
        held = torch.arange(len(self), device=ids.device)[:, None] * words + self.held
        found = torch.searchsorted(pairs, held).clamp_(max=len(pairs) - 1)
        weights = self.attention[:, :-1].exp() * (pairs[found] == held)
        copied = weights.new_zeros(len(pairs)).index_add_(0, found.flatten(), weights.flatten())
        return (from_head + self.attention[owner, -1]).logaddexp(copied[pair_of].log())


class WindowPositions(CopyingPositions):
    """[B, T] positions that share their keys. Attention is computed lazily, since training and prompts skip it."""

    def __init__(self, head: Head, hidden: Tensor, context: Tensor, window: Window) -> None:
        Positions.__init__(self, head, hidden, context)
        self._window = window

    @cached_property
    def attention(self) -> Tensor:  # type: ignore[override]
        return log_attention(self._window)

    @cached_property
    def held(self) -> Tensor:  # type: ignore[override]
        return window_ids(self._window)

    @outside_graph
    def loss(self, target: Tensor) -> Tensor:
        """The head's own loss is weighted by its share of each target's probability.

        For an exact head, that gives the mixture's gradient. For a sampled head, the share rests on an estimate.
        """
        losses, from_head = self.head.losses_and_estimates(self.hidden, target, self.context)
        if jit.runs_triton(self._window.queries, from_head):
            from lmtrain.model.copying.attention_triton import copy_loss

            return copy_loss(self._window, target, losses, from_head)
        with autocast(target.device, None):
            loss = fused_loss if jit.runs_compiled(self._window.queries, from_head) else reference_loss
            total, shares = loss(self._window, target, from_head)
        return total + (shares * (losses - losses.detach())).sum()

    def pick(self, index: Tensor) -> Positions:
        if torch.is_grad_enabled() or not jit.runs_compiled(self._window.queries):
            return super().pick(index)
        return _PickedPositions(Positions(self.head, self.hidden, self.context).pick(index), self._window, index)

    def last(self) -> Positions:
        window = self._window.last()
        hidden = self.hidden[:, -1].clone()
        context = self.context[:, -1].clone()
        return CopyingPositions(self.head, hidden, context, log_attention(window)[:, 0], window_ids(window)[:, 0])


class _PickedPositions(CopyingPositions):
    """A selection of `WindowPositions` on a CPU. The fused kernel scores its targets without storing attention."""

    def __init__(self, plain: Positions, window: Window, index: Tensor) -> None:
        Positions.__init__(self, plain.head, plain.hidden, plain.context)
        self._window = window
        self._index = index

    @cached_property
    def attention(self) -> Tensor:  # type: ignore[override]
        return log_attention(self._window).flatten(0, 1)[self._index]

    @cached_property
    def held(self) -> Tensor:  # type: ignore[override]
        return window_ids(self._window).flatten(0, 1)[self._index]

    def log_prob(self, target: Tensor) -> Tensor:
        from_head = Positions.log_prob(self, target)
        if not len(target):  # this chunk holds only the context before a scored segment
            return from_head
        log_probs = fused_log_prob(self._window, self._spread(target, IGNORE_INDEX), self._spread(from_head, 0))
        return log_probs.flatten()[self._index]

    def _spread(self, values: Tensor, elsewhere: int) -> Tensor:
        """Scatters [N] values to their places in [B, T]."""
        return values.new_full(self._window.sentinel.shape, elsewhere).put_(self._index, values)
