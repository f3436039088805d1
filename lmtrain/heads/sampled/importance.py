"""Importance sampling (Bengio and Senécal, 2003), as the sampled softmax of Jean, Cho, Memisevic and Bengio (2015).

    loss = -log( exp(a_y) / (exp(a_y) + Σ_k exp(a_k) / (K q_k)) ),   for the target y and K negatives k ≠ y drawn from q

The sum is an unbiased estimate of the other words' share of the normaliser, so the gradient approaches the full
softmax's as K grows.
"""

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

from lmtrain.heads.base import Head
from lmtrain.heads.kernels import softmax
from lmtrain.heads.sampled.base import SampledHead, Scores
from lmtrain.runtime import jit
from lmtrain.runtime.arithmetic import autocast, autocast_dtype


class ImportanceSampling(SampledHead):
    onnx_form = "softmax"
    is_plain_softmax = True
    rows_per_word = 1
    subtracts_log_q = True
    masks_hits = True
    adds_targets = True

    def _sampled_loss(self, scores: Scores) -> Tensor:
        return -F.logsigmoid(scores.target - scores.negatives.logsumexp(2))

    compute_loss_and_estimate = Head.compute_loss_and_estimate  # its loss is the estimate

    def compute_loss(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor:
        if not (self._is_one_product(target) and jit.runs_triton(hidden)):
            return super().compute_loss(hidden, target, context)
        from lmtrain.heads.sampled.importance_triton import importance_loss

        negatives, probs = self._draw(target[None])
        ids = torch.cat([target, negatives[0]])
        matmul_dtype = autocast_dtype(hidden.device) or hidden.dtype
        with autocast(hidden.device, None):
            rows, biases = self.table.lookup(ids, hidden.dtype)
            return importance_loss(hidden, rows, biases, ids, probs[0], self.options.negatives, matmul_dtype)

    def compute_summed_loss(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor:
        """Without replacement every target is drawn, with K q = 1, so the loss is a softmax over the drawn rows."""
        is_compiled = jit.runs_compiled(hidden) and not jit.runs_triton(hidden)
        if self.options.replacement or not (is_compiled and self._is_one_product(target)):
            return super().compute_summed_loss(hidden, target, context)
        (drawn,), (probs,) = self._draw(target[None])
        rows, biases = self.table.lookup(drawn, hidden.dtype, unique=True)
        log_expected = (self.options.negatives * probs).log().to(hidden.dtype)
        return softmax.summed_cross_entropy(hidden, rows, biases - log_expected, torch.searchsorted(drawn, target))

    def _is_one_product(self, target: Tensor) -> bool:
        """Whether all logits are one matrix product outside a compiled graph, which the fused kernels need."""
        if torch.compiler.is_compiling() or not len(target):
            return False
        return self._groups(len(target)) == 1 and not self.cap and self.maxent is None


class DistributedImportance(ImportanceSampling):
    """Importance sampling whose ranks share negatives (Jozefowicz, Vinyals, Schuster, Shazeer and Wu, 2016).

    The table is always sharded, and the first rank draws the negatives for all. Without replacement each rank adds its
    own targets, and the ranks share the other negatives if they share a seed. Every call is collective, so all ranks
    must make it, even with no tokens. In a single process this is the `importance` head.
    """

    onnx_form = "softmax"
    is_plain_softmax = True
    shards_table = True

    def _draw(self, target: Tensor) -> tuple[Tensor, Tensor]:
        if not (self.table.is_sharded and self.options.replacement):
            return super()._draw(target)
        negatives = self.proposal.draw((len(target), self.options.negatives))
        dist.broadcast(negatives, 0)
        return negatives, self.proposal.probs[negatives]

    def _groups(self, tokens: int) -> int:
        return self.options.groups if self.table.is_sharded else super()._groups(tokens)
