"""The full softmax (Bengio, Ducharme, Vincent and Jauvin, 2003), which is the reference for quality.

    p(i | h) = exp(a_i) / Σ_j exp(a_j),   with the logits a_i = w_i · h + b_i

The sampled heads score by the same formula, and differ only in how they train.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lmtrain.heads.kernels import softmax, table_softmax
from lmtrain.heads.kernels.table_softmax import summed_loss
from lmtrain.heads.maxent import MaxentHead
from lmtrain.runtime.errors import InputError
from lmtrain.sparse.table import OutputTable, sharding_requested
from lmtrain.stats.bands import BandWeights
from lmtrain.stats.corpus import Corpus
from lmtrain.stats.growth import SourceComponent


class FlatHead(MaxentHead):
    """The base class of heads with one output row for each word, which score by the full softmax."""

    is_capturable = True
    #: The soft cap on a pretrained model's logits, or 0.
    cap = 0.0

    def __init__(self, dim: int, corpus: Corpus, options: Any) -> None:
        super().__init__(dim, corpus, options)
        bias = torch.from_numpy(corpus.unigram).log()
        self.table = OutputTable(bias, dim, sparse=options.sparse, sharded=self.shards_table or sharding_requested())
        self._add_maxent(corpus)

    def refresh(self) -> None:
        self.table.restore(self.vocab_size, self.dim)
        super().refresh()

    def exact_bias(self) -> Tensor:
        """The biases for exact scoring. A head whose training shifts the logits corrects for that here."""
        return self.table.bias

    def compute_log_probs(self, hidden: Tensor, context: Tensor | None) -> Tensor:
        self.require_unsharded()
        features = self._features(context)
        return softmax.all_logits(hidden, self.table.weight, self.exact_bias(), features, self.cap).log_softmax(1)

    def compute_log_prob(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor:
        features = self._features(context)
        bias = self.exact_bias()
        if self.cap:
            return -softmax.capped_cross_entropy(hidden, self.table.weight, bias, target, features, self.cap)
        return -table_softmax.losses(hidden, self.table, target, features, bias)

    def compute_ranks(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor:
        if not self.table.is_sharded:
            return super().compute_ranks(hidden, target, context)
        features = self._features(context)
        return table_softmax.sharded_ranks(hidden, self.table.weight, self.exact_bias(), target, features)

    def _target_scores(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor:
        rows, biases = self.table.lookup(target, hidden.dtype)
        scores = (hidden * rows).sum(1) + biases
        features = self._features(context)
        return scores if features is None else scores + features.of_targets(target)

    def carried_state(self, earlier: SourceComponent) -> dict[str, Tensor]:
        """Copies the output rows from a head of the same class. A plain softmax also continues other heads."""
        carried = super().carried_state(earlier) | self._identity_state()
        if earlier.kind is type(self) or (self.is_plain_softmax and earlier.kind.is_plain_softmax):
            rows = earlier.state["table.weight"], earlier.state["table.bias"]
            carried |= self._carried_maxent_state(earlier)
        elif not (self.is_plain_softmax and (rows := earlier.kind.as_softmax(earlier))):
            return {}
        weight, bias = rows
        return carried | {"table.weight": earlier.growth.rows(weight), "table.bias": earlier.growth.biases(bias)}

    def tie_weights(self, embeddings: nn.Parameter) -> None:
        if isinstance(embeddings, BandWeights):
            raise InputError("weights can't be tied: the adaptive input ties only with head.name=adaptive")
        if not isinstance(embeddings, nn.Parameter) or embeddings.shape != self.table.weight.shape:
            raise InputError(f"tied weights must be a Parameter of shape {list(self.table.weight.shape)}")
        self.table.weight = embeddings


class Softmax(FlatHead):
    """Every row gets a gradient, so gradients are dense. The logits are computed in chunks."""

    onnx_form = "softmax"
    is_plain_softmax = True

    def compute_summed_loss(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor:
        if self.cap:
            return self.compute_loss(hidden, target, context).sum()
        return summed_loss(hidden, self.table, target, self._features(context))
