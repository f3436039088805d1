"""`Head`, the base class of all output layers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from lmtrain.heads.arguments import IGNORE_INDEX, ArgumentChecker, require_context, require_k
from lmtrain.heads.kernels.softmax import chunk_elements
from lmtrain.heads.state import StoredHead
from lmtrain.runtime.arithmetic import autocast
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.limits import outside_graph
from lmtrain.runtime.transfer import host_copy, is_validated
from lmtrain.sparse.persistent import is_written_directly
from lmtrain.stats.corpus import Corpus
from lmtrain.stats.growth import SourceComponent
from lmtrain.stats.trees.tree import Tree


class Head(StoredHead):
    """Turns hidden states into a distribution over V ids.

    `forward`, `log_prob`, `log_probs`, `topk` and `sample` check and flatten their arguments. They then call the
    `compute_*` methods with float32 or float64 `hidden` [N, dim], `target` [N] in range, `context`
    [N, context_size] or None, and N > 0. A new head needs only `compute_log_probs`. Every other method without a
    leading underscore has a correct default, which a head overrides where it can do better.
    """

    #: How many preceding ids the training loss needs in `context`.
    context_size = 0
    #: False if the scores weren't trained to be probabilities, so that their perplexity says little.
    calibrated = True
    #: Whether its table is sharded even without `trainer.shard_head`.
    shards_table = False
    #: About how many table rows each distinct token of a batch touches. With 0, `fit` shards only on request.
    rows_per_word = 0
    #: Whether it trains an ordinary softmax with one row per token, like a `transformers` model's output layer.
    is_plain_softmax = False
    #: Whether, with dense gradients, no shape in `compute_loss` depends on the ids. It can then join a compiled graph.
    has_static_loss = False
    #: Whether `compute_log_prob` has fixed shapes too.
    has_static_log_prob = False
    #: Whether its training loss runs on a GPU without a sync, so that a CUDA graph can replay it.
    is_capturable = False
    #: The ONNX graph that is equivalent to this head: "softmax", "adaptive" or "hsm".
    #: Only a class's own declaration counts, since a subclass may compute something else.
    onnx_form: str | None = None

    def __init__(self, dim: int, corpus: Corpus, options: Any) -> None:
        super().__init__(dim, corpus.counts, options)

    @property
    def scoring_context(self) -> int:
        """How many preceding ids the distribution itself depends on."""
        return 0

    def uses_fixed_shapes(self, target: Tensor) -> bool:
        """Whether to use the fixed-shape path, which is for compiled graphs and for ids that are only on a GPU."""
        if host_copy(target) is not None or is_validated(target) or self.is_sharded:
            return False
        return not self.options.sparse or is_written_directly(*self.parameters())

    def forward(
        self,
        hidden: Tensor,
        target: Tensor,
        *,
        context: Tensor | None = None,
        ignore_index: int = IGNORE_INDEX,
        reduction: str = "mean",
    ) -> Tensor:
        """The training loss, which may be an estimate. With every target ignored it is zero."""
        if reduction not in ("mean", "sum", "none"):
            raise InputError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
        require_context(context, self.context_size)
        if self.has_static_loss and self.uses_fixed_shapes(target) and target.numel():
            losses, counted = self._masked(self.compute_loss, hidden, target, context, ignore_index)
            if reduction == "mean":
                return losses.sum() / counted.sum().clamp(min=1)
            return losses.sum() if reduction == "sum" else losses
        if reduction == "none":
            return self._per_token(self.compute_loss, hidden, target, context, ignore_index)
        return self._reduced_loss(hidden, target, context, ignore_index, reduction)

    def log_prob(
        self, hidden: Tensor, target: Tensor, *, context: Tensor | None = None, ignore_index: int = IGNORE_INDEX
    ) -> Tensor:
        """[...] the exact natural log-probability of each target, and 0 where it is ignored."""
        with _full_precision(hidden):
            if self.has_static_log_prob and self.uses_fixed_shapes(target) and target.numel():
                return self._masked(self.compute_log_prob, hidden, target, context, ignore_index)[0]
            return self._per_token(self.compute_log_prob, hidden, target, context, ignore_index)

    @outside_graph
    def log_probs(self, hidden: Tensor, *, context: Tensor | None = None) -> Tensor:
        """[..., V] the whole distribution."""
        flat, context = self._checker().checked(hidden, context)
        with _full_precision(hidden):
            result = self.compute_log_probs(flat, context) if len(flat) else flat.new_empty(0)
        return result.reshape(*hidden.shape[:-1], self.vocab_size)

    @outside_graph
    @torch.no_grad()
    def topk(self, hidden: Tensor, k: int, *, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """(log-probabilities, ids) [..., k] of the likeliest ids, best first. Exact, in bounded memory."""
        require_k(k, self.vocab_size)
        flat, context = self._checker().checked(hidden, context)
        with _full_precision(hidden):
            values, ids = self.compute_topk(flat, k, context) if len(flat) else (flat, flat.long())
        return values.reshape(*hidden.shape[:-1], k), ids.reshape(*hidden.shape[:-1], k)

    @outside_graph
    @torch.no_grad()
    def sample(
        self, hidden: Tensor, *, context: Tensor | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """[...] one id drawn from each exact distribution."""
        flat, context = self._checker().checked(hidden, context)
        with _full_precision(hidden):
            ids = self.compute_sample(flat, generator, context) if len(flat) else flat.long()
        return ids.reshape(hidden.shape[:-1])

    def compute_log_probs(self, hidden: Tensor, context: Tensor | None) -> Tensor:
        raise NotImplementedError

    def compute_log_prob(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor:
        parts = self._distributions(hidden, context)
        return torch.cat([log_probs.gather(1, target[tokens, None])[:, 0] for tokens, log_probs in parts])

    def compute_loss(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor:
        return -self.compute_log_prob(hidden, target, context)

    def compute_summed_loss(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor:
        return self.compute_loss(hidden, target, context).sum()

    def compute_topk(self, hidden: Tensor, k: int, context: Tensor | None) -> tuple[Tensor, Tensor]:
        values, ids = zip(*(log_probs.topk(k) for _, log_probs in self._distributions(hidden, context)), strict=True)
        return torch.cat(values), torch.cat(ids)

    def compute_sample(self, hidden: Tensor, generator: torch.Generator | None, context: Tensor | None) -> Tensor:
        ids = torch.empty(len(hidden), 1, dtype=torch.int64, device=hidden.device)
        uniform = torch.rand(len(hidden), 1, dtype=torch.float64, device=hidden.device, generator=generator)
        for tokens, log_probs in self._distributions(hidden, context):
            cumulative = log_probs.exp().cumsum(1, dtype=torch.float64).contiguous()
            ids[tokens] = torch.searchsorted(cumulative, uniform[tokens] * cumulative[:, -1:], right=True)
        return ids[:, 0].clamp_(max=self.vocab_size - 1)

    def compute_ranks(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor:
        """[N] each target's rank by probability, from 1. Ties go to the lower id."""
        ranks = torch.empty_like(target)
        for tokens, log_probs in self._distributions(hidden, context):
            ranks[tokens] = ranks_of(log_probs, target[tokens])
        return ranks

    def compute_raw_scores(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor | None:
        """[N] unnormalised log-probabilities, if the head is trained to normalise itself. Otherwise None."""
        return None

    def compute_log_probs_of(self, hidden: Tensor, ids: Tensor, context: Tensor) -> Tensor:
        """[K] the log-probabilities of several ids in one context, for `hidden` [dim]."""
        return self.log_probs(hidden, context=context)[ids]

    def search(self, hidden: Tensor, context: Tensor | None) -> Any:
        """A `TreeSearch`, if the head can rank and sample at a temperature without scoring every word."""
        return None

    def word_tree(self) -> Tree | None:
        """The tree of all words, if there is one. An export then holds it, and `lmtrain tree show` describes it."""
        return None

    def edge_log_probs(self, hidden: Tensor, context: Tensor) -> Tensor:
        """[N, V + nodes] the log-probability of reaching each vertex of `word_tree` from its parent."""
        raise NotImplementedError

    def rows_per_token(self) -> float:
        """How many output rows the training loss reads for a token, on average."""
        return self.vocab_size

    def multiply_adds_per_token(self, batch_tokens: int) -> float:
        """Of the training loss's forward pass, on average. A head overrides it if a row isn't `dim` wide."""
        return self.rows_per_token() * self.dim

    def describe_structure(self) -> str:
        """What a run's log should say about the head's structure."""
        return ""

    def carried_state(self, earlier: SourceComponent) -> dict[str, Tensor]:
        """The `state_dict` entries to copy from the head of the model in `run.init_from`. Tables are unsharded.

        A head overrides this to grow its tables to a larger vocabulary, or to allow for changed options.
        """
        is_same_head = earlier.kind is type(self) and earlier.growth.keeps_ids and not earlier.changed
        return earlier.fitting(self) | self._identity_state() if is_same_head else {}

    @classmethod
    def as_softmax(cls, earlier: SourceComponent) -> tuple[Tensor, Tensor] | None:
        """The rows [V, dim] and biases [V] from which a plain softmax can continue an earlier head of this class."""
        return None

    def _identity_state(self) -> dict[str, Tensor]:
        """The entries that describe this run's head and text. They are never copied from an earlier model."""
        return {"counts": self.counts, "settings": self.settings}

    def tie_weights(self, embeddings: nn.Parameter) -> None:
        """Uses the input's [V, dim] matrix as the output rows."""
        raise InputError(f"weights can't be tied: {type(self).__name__} has no full-width row for each token")

    def tied_embeddings(self) -> nn.Module | None:
        """For `head.tie` in a head without a row for each word: a module that maps ids to embeddings, or None."""
        return None

    def compute_pair_log_probs(self, hidden: Tensor, owner: Tensor, ids: Tensor, context: Tensor) -> Tensor:
        """[M] the log-probability of `ids[m]` given `hidden[owner[m]]`. `owner` is sorted, and covers every state."""
        if len(ids) == len(hidden):
            return self.compute_log_prob(hidden, ids, context)
        found = hidden.new_empty(len(ids))
        for tokens, log_probs in self._distributions(hidden, context):
            pairs = (owner >= tokens.start) & (owner < tokens.stop)
            found[pairs] = log_probs[owner[pairs] - tokens.start, ids[pairs]]
        return found

    def losses_and_estimates(self, hidden: Tensor, target: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's training loss, and a cheap estimate of its log-probability that carries no gradient."""
        if type(self).compute_loss_and_estimate is Head.compute_loss_and_estimate:  # saves three kernel launches
            losses = self._per_token(self.compute_loss, hidden, target, context, IGNORE_INDEX)
            return losses, -losses.detach()
        both = self._per_token(self.compute_loss_and_estimate, hidden, target, context, IGNORE_INDEX, (2,))
        return both[..., 0], both[..., 1].detach()

    def compute_loss_and_estimate(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor:
        """[N, 2] the loss and the estimated log-probability. Override it if the loss isn't -log p."""
        losses = self.compute_loss(hidden, target, context)
        return torch.stack([losses, -losses.detach()], 1)

    def _distributions(self, hidden: Tensor, context: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        """Yields (a slice of tokens, their [n, V] log-probabilities), in chunks that bound the memory."""
        size = max(1, 2 * chunk_elements(hidden.device) // self.vocab_size)
        for start in range(0, len(hidden), size):
            tokens = slice(start, start + size)
            yield tokens, self.compute_log_probs(hidden[tokens], None if context is None else context[tokens])

    def _checker(self) -> ArgumentChecker:
        return ArgumentChecker(self.dim, self.vocab_size, self.context_size, self.scoring_context, self._dtype())

    def _dtype(self) -> torch.dtype:
        first = next(self.parameters(), None)
        return torch.float64 if first is not None and first.dtype == torch.float64 else torch.float32

    def _empty_losses(self, no_hidden: Tensor) -> Tensor:
        """An empty result that can still be backpropagated, also under a frozen encoder."""
        anchor = no_hidden.new_zeros((), requires_grad=torch.is_grad_enabled())
        return self._with_zero_gradients(self, no_hidden.sum(1) + anchor)

    def _with_zero_gradients(self, unused: nn.Module, loss: Tensor) -> Tensor:
        """With dense gradients, makes `loss` give zero gradients to the `unused` module, as torch's DDP requires."""
        if self.options.sparse or not torch.is_grad_enabled():
            return loss
        return loss + sum(param.flatten()[:0].sum() for param in unused.parameters())

    def _masked(
        self, compute: Callable[..., Tensor], hidden: Tensor, target: Tensor, context: Tensor | None, ignore_index: int
    ) -> tuple[Tensor, Tensor]:
        """Returns (each token's result, the mask of kept tokens). To fix the shapes, ignored ones are computed too."""
        counted, *filled = self._checker().masked(hidden, target, context, ignore_index)
        return compute(*filled).where(counted, 0).view(target.shape), counted

    @outside_graph
    def _reduced_loss(
        self, hidden: Tensor, target: Tensor, context: Tensor | None, ignore_index: int, reduction: str
    ) -> Tensor:
        _, *kept = self._checker().select(hidden, target, context, ignore_index)
        if not len(kept[0]) and not self.is_sharded:
            return self._empty_losses(kept[0]).sum()
        total = self.compute_summed_loss(*kept)
        return total / max(1, len(kept[0])) if reduction == "mean" else total

    @outside_graph
    def _per_token(
        self,
        compute: Callable[..., Tensor],
        hidden: Tensor,
        target: Tensor,
        context: Tensor | None,
        ignore_index: int,
        token_shape: tuple[int, ...] = (),
    ) -> Tensor:
        """Applies `compute` to the tokens that aren't ignored, and gives the others zeros."""
        positions, *kept = self._checker().select(hidden, target, context, ignore_index)
        values = (
            compute(*kept) if len(kept[0]) or self.is_sharded else self._empty_losses(kept[0]).view(0, *token_shape)
        )
        if positions is not None:
            values = values.new_zeros(target.numel(), *token_shape).index_copy(0, positions, values)
        return values.view((*target.shape, *token_shape))


def ranks_of(log_probs: Tensor, target: Tensor) -> Tensor:
    """[N] each target's rank in `log_probs` [N, V], from 1. Ties go to the lower id."""
    own = log_probs.gather(1, target[:, None])
    ids = torch.arange(log_probs.shape[1], device=target.device)
    return 1 + ((log_probs > own) | ((log_probs == own) & (ids < target[:, None]))).sum(1)


def _full_precision(hidden: Tensor) -> AbstractContextManager[Any]:
    return autocast(hidden.device, None)
