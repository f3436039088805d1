"""The embedding table (Bengio, Ducharme, Vincent and Jauvin, 2003): word i's embedding is row i of one matrix."""

import torch
from torch import Tensor, nn

from lmtrain.config.inputs import TableOptions
from lmtrain.corpus import Corpus
from lmtrain.corpus.row_start import RowStart
from lmtrain.inputs.base import Input
from lmtrain.numerics.transfer import on_host, upload
from lmtrain.sparse.table import Table, sharding_requested

STD = 0.1


class TableInput(Table, Input):
    def __init__(self, dim: int, corpus: Corpus, options: TableOptions) -> None:
        Input.__init__(self, dim, corpus, options)
        self._allocate(self.vocab_size, dim, std=STD, sparse=True, sharded=sharding_requested())
        self._start: RowStart | None = None

    def start_rows_with(self, start: RowStart) -> None:
        self._start = start
        self._history = 1  # there is none where a sequence begins

    def forward(self, ids: Tensor, before: Tensor | None = None) -> Tensor:
        if self._start:  # on the host, which keeps a copy to find the distinct rows in
            ids = upload(self._start.inputs(on_host(ids), is_beginning=before is None), ids.device)
        return super().forward(ids)

    @torch.no_grad()
    def word_vectors(self) -> Tensor:
        return super().forward(torch.arange(self.vocab_size, device=self.weight.device))

    def tied_weights(self) -> nn.Parameter:
        return self.weight
