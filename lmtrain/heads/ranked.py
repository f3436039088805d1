"""Heads that treat frequent and rare words differently."""

from typing import Any

import torch
from torch import Tensor

from lmtrain.heads.base import Head
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.transfer import on_host
from lmtrain.stats import Corpus


class RankedHead(Head):
    """A batch is split by its targets' frequency ranks. That is done on the host, so that it needn't wait for a GPU."""

    ranks: Tensor  # [V] each id's place, most frequent first

    def __init__(self, dim: int, corpus: Corpus, options: Any) -> None:
        super().__init__(dim, corpus, options)
        self._host_ranks = torch.tensor(corpus.ranks)
        self.register_buffer("ranks", self._host_ranks.clone())

    def refresh(self) -> None:
        loaded = self.ranks.to("cpu", torch.int64, copy=True)
        if loaded.dim() != 1 or not torch.equal(loaded.sort().values, torch.arange(self.vocab_size)):
            raise InputError(f"the saved ranks are not an order of the head's {self.vocab_size:,} ids")
        self._host_ranks = loaded

    def _ranks_of(self, target: Tensor) -> Tensor:
        """[N] on the host."""
        return self._host_ranks.index_select(0, on_host(target))
