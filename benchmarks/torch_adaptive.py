"""Importing this registers torch's adaptive softmax as the head `torch_adaptive`, to be trained as a peer."""

import numpy as np
import torch
from torch import Tensor, nn

from lmtrain.config.components import AdaptiveOptions
from lmtrain.heads import Head, register_head
from lmtrain.stats.bands import cheapest_cutoffs
from lmtrain.stats.corpus import Corpus


@register_head("torch_adaptive", AdaptiveOptions)
class TorchAdaptive(Head):
    ranks: Tensor

    def __init__(self, dim: int, corpus: Corpus, options: AdaptiveOptions) -> None:
        super().__init__(dim, corpus, options)
        self.register_buffer("ranks", torch.tensor(corpus.ranks))
        unigram = corpus.unigram[corpus.by_frequency]
        cutoffs = options.cutoffs or cheapest_cutoffs(unigram, lambda band: 1.0)
        self.peer = nn.AdaptiveLogSoftmaxWithLoss(dim, self.vocab_size, cutoffs, options.shrink or 4, head_bias=True)
        for layer in (self.peer.head, *self.peer.tail):  # else it fails under a CPU's autocast
            layer.register_forward_hook(lambda module, inputs, logits: logits.float())
        # Its first softmax can start as the unigram model, as lmtrain's heads do. Its tails have no biases.
        frequent, *clusters = np.split(unigram, cutoffs)
        with torch.no_grad():
            self.peer.head.bias.copy_(torch.from_numpy(np.log([*frequent, *map(np.sum, clusters)])))
            for name in ("head", *(f"tail.{index}.1" for index in range(len(clusters)))):
                self.peer.get_parameter(f"{name}.weight").zero_()

    def compute_log_prob(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor:
        return self.peer(hidden, self.ranks[target]).output

    def compute_log_probs(self, hidden: Tensor, context: Tensor | None) -> Tensor:
        return self.peer.log_prob(hidden)[:, self.ranks]
