"""The full softmax (Bengio, Ducharme, Vincent and Jauvin, 2003), which is the reference for quality.

    p(i | h) = exp(a_i) / Σ_j exp(a_j),   with the logits a_i = w_i · h + b_i

Every row gets a gradient, so gradients are dense. The logits are computed in chunks.
"""

from torch import Tensor

from lmtrain.heads.flat import FlatHead
from lmtrain.heads.kernels.table_softmax import summed_loss


class Softmax(FlatHead):
    def compute_summed_loss(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor:
        if self._cap:
            return self.compute_loss(hidden, target, context).sum()
        return summed_loss(hidden, self.table, target, self._features(context))
