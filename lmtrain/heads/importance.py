"""Importance sampling (Bengio and Senécal, 2003), as the sampled softmax of Jean, Cho, Memisevic and Bengio (2015).

    loss = -log( exp(a_y) / (exp(a_y) + Σ_k exp(a_k) / (K q_k)) ),   for the target y and K negatives k ≠ y drawn from q

The sum is an unbiased estimate of the other words' share of the normaliser, so the gradient approaches the full
softmax's as K grows.
"""

from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

from lmtrain.heads.sampled import SampledHead, Scores


class ImportanceSampling(SampledHead):
    onnx_form = "softmax"
    is_plain_softmax = True
    corrects = True
    masks_hits = True
    adds_targets = True

    def _sampled_loss(self, scores: Scores) -> Tensor:
        return -F.logsigmoid(scores.target - scores.negatives.logsumexp(2))

    def _estimate(self, scores: Scores, losses: Tensor) -> Tensor:
        return -losses


class DistributedImportance(ImportanceSampling):
    """With negatives shared across devices (Jozefowicz, Vinyals, Schuster, Shazeer and Wu, 2016).

    The table is always sharded, and the first rank draws the negatives for all. Without replacement each rank adds its
    own targets, and the ranks share the other negatives if they share a seed. Every call is collective, so all ranks
    must make it, even with no tokens. In a single process this is the `importance` head.
    """

    onnx_form = "softmax"
    is_plain_softmax = True
    shards_table = True

    def _draw(self, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        negatives, negative_q, target_q = super()._draw(target)
        if self.table.is_sharded and self.options.replacement:
            dist.broadcast(negatives, 0)
            negative_q = self.proposal.probs[negatives]
        return negatives, negative_q, target_q

    def _groups(self, tokens: int) -> int:
        return self.options.groups if self.table.is_sharded else super()._groups(tokens)
