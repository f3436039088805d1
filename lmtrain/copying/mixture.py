"""Exact scores of a head mixed with copying. The methods are those of `Head`.

Each position brings all that it needs, so positions can be picked and batched freely: `hidden` is the encoder's state
followed by `log_attention`, and `context` ends with the window's ids.
"""

import torch
from torch import Tensor

from lmtrain.copying.window import mixed
from lmtrain.heads.base import Head, ranks_of
from lmtrain.heads.kernels.softmax import chunk_elements


class CopyMixture:
    def __init__(self, head: Head, size: int) -> None:
        self._head, self._size = head, size
        self.context_size = max(head.context_size, size)

    def log_prob(self, hidden: Tensor, target: Tensor, *, context: Tensor) -> Tensor:
        hidden, attention, held = self._parts(hidden, context)
        return mixed(attention, held == target[..., None], self._head.log_prob(hidden, target, context=context))

    def log_probs(self, hidden: Tensor, *, context: Tensor) -> Tensor:
        hidden, attention, held = self._parts(hidden, context)
        generated = self._head.log_probs(hidden, context=context) + attention[..., -1:]
        copied = torch.zeros_like(generated).scatter_add_(-1, held, attention[..., :-1].exp())
        return generated.logaddexp(copied.log())

    def compute_log_probs_of(self, hidden: Tensor, ids: Tensor, context: Tensor) -> Tensor:
        hidden, attention, held = self._parts(hidden, context)
        from_head = self._head.compute_log_probs_of(hidden, ids, context)
        words, place = held.unique(return_inverse=True)
        copied = attention.new_zeros(len(words)).index_add_(0, place, attention[:-1].exp()).log()
        found = torch.searchsorted(words, ids).clamp_(max=len(words) - 1)
        return (from_head + attention[-1]).logaddexp(copied[found].masked_fill(words[found] != ids, -torch.inf))

    def topk(self, hidden: Tensor, k: int, *, context: Tensor) -> tuple[Tensor, Tensor]:
        """In one context. Copying only adds, so a word outside the window and the head's best k can't be among them."""
        plain, _, held = self._parts(hidden, context)
        candidates = torch.cat([self._head.topk(plain, k, context=context)[1], held]).unique()
        values, places = self.compute_log_probs_of(hidden, candidates, context).topk(k)
        return values, candidates[places]

    def sample(self, hidden: Tensor, *, context: Tensor, generator: torch.Generator | None = None) -> Tensor:
        hidden, attention, held = self._parts(hidden, context)
        choices = torch.cat([held, self._head.sample(hidden, context=context, generator=generator)[..., None]], -1)
        chosen = torch.multinomial(attention.exp().reshape(-1, self._size + 1), 1, generator=generator)
        return choices.gather(-1, chosen.view(*hidden.shape[:-1], 1))[..., 0]

    def compute_ranks(self, hidden: Tensor, target: Tensor, context: Tensor) -> Tensor:
        self._head._require_whole()
        size = max(1, chunk_elements(hidden.device) // self._head.vocab_size)
        parts = zip(hidden.split(size), target.split(size), context.split(size), strict=True)
        return torch.cat([ranks_of(self.log_probs(h, context=c), y) for h, y, c in parts])

    def compute_raw_scores(self, hidden: Tensor, target: Tensor, context: Tensor) -> Tensor | None:
        hidden, attention, held = self._parts(hidden, context)
        raw = self._head.compute_raw_scores(hidden, target, context)
        return None if raw is None else mixed(attention, held == target[..., None], raw)

    def _pair_log_probs(self, hidden: Tensor, owner: Tensor, ids: Tensor, context: Tensor) -> Tensor:
        hidden, attention, held = self._parts(hidden, context)
        from_head = self._head._pair_log_probs(hidden, owner, ids, context) + attention[owner, -1]
        pairs, places = torch.nonzero(held[owner] == ids[:, None], as_tuple=True)
        copied = torch.zeros_like(from_head).index_add_(0, pairs, attention[owner[pairs], places].exp())
        return from_head.logaddexp(copied.log())

    def _parts(self, hidden: Tensor, context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(the encoder's state, the log-attention, the window's ids)."""
        return hidden[..., : self._head.dim], hidden[..., self._head.dim :], context[..., -self._size :]
