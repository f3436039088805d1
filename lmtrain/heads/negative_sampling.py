"""Negative sampling (Mikolov, Sutskever, Chen, Corrado and Dean, 2013), which is NCE without the correction.

    loss = -log σ(a_y) - Σ_k log σ(-a_k),   for the target y and K negatives k drawn from q

The logits learn a_i ≈ log(p_i / (K q_i)), so log q_i is added back before they are normalised.
"""

import torch
from torch import Tensor

from lmtrain.config.heads import NegativeSamplingOptions
from lmtrain.corpus import Corpus
from lmtrain.heads.kernels.logistic import logistic_loss
from lmtrain.heads.sampled import SampledHead, Scores


class NegativeSampling(SampledHead):
    def __init__(self, dim: int, corpus: Corpus, options: NegativeSamplingOptions) -> None:
        super().__init__(dim, corpus, options)
        with torch.no_grad():
            self.table.bias.sub_((options.negatives * self._own_probs()).log())

    def _sampled_loss(self, scores: Scores) -> Tensor:
        return logistic_loss(scores.target, scores.negatives)

    def _estimate(self, scores: Scores, losses: Tensor) -> Tensor:
        return (scores.target + scores.target_log_expected - scores.negatives.logsumexp(2)).clamp(max=0)

    def _exact_bias(self) -> Tensor:
        return self.table.bias + self._own_probs().log().to(self._dtype())

    def _own_probs(self) -> Tensor:
        return self.proposal.probs[self.table.place.owned_rows()]
