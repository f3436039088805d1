"""Importance sampling (Bengio and Senécal, 2003), as the sampled softmax of Jean, Cho, Memisevic and Bengio (2015).

    loss = -log( exp(a_y) / (exp(a_y) + Σ_k exp(a_k) / (K q_k)) ),   for the target y and K negatives k ≠ y drawn from q

The sum is an unbiased estimate of the other words' share of the normaliser, so the gradient approaches the full
softmax's as K grows.
"""

from torch import Tensor
from torch.nn import functional as F

from lmtrain.heads.sampled import SampledHead, Scores


class ImportanceSampling(SampledHead):
    corrects = True
    masks_hits = True
    adds_targets = True

    def _sampled_loss(self, scores: Scores) -> Tensor:
        return -F.logsigmoid(scores.target - scores.negatives.logsumexp(2))

    def _estimate(self, scores: Scores, losses: Tensor) -> Tensor:
        return -losses
