"""The contract that every input keeps."""

from typing import Any

import torch
from torch import Tensor, nn

from lmtrain.corpus import Corpus
from lmtrain.errors import InputError


class Input(nn.Module):
    """`forward(ids)` maps ids [B, T] to embeddings [B, T, dim]. Gradients may be dense or row-sparse.

    When a model is loaded, the corpus holds only counts and spellings. Whatever an input derives from the training
    text therefore belongs in its `state_dict`.
    """

    #: How many earlier ids the input reads. If any, the model passes them to `forward` as a second argument.
    _history = 0

    def __init__(self, dim: int, corpus: Corpus, options: Any) -> None:
        super().__init__()
        self.dim, self.vocab_size, self.options = dim, len(corpus.counts), options

    def forward(self, ids: Tensor) -> Tensor:
        raise NotImplementedError

    def tied_weights(self) -> nn.Parameter:
        """The [V, dim] matrix that `head.tie` shares with the head."""
        raise InputError(f"weights can't be tied: {type(self).__name__} has no full-width row for each word")

    @torch.no_grad()
    def word_vectors(self) -> Tensor:
        """[V, dim] each word's embedding when it stands alone."""
        device = next((tensor.device for tensor in (*self.parameters(), *self.buffers())), None)
        return self(torch.arange(self.vocab_size, device=device)[:, None])[:, 0]
