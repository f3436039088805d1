"""The embedding table (Bengio, Ducharme, Vincent and Jauvin, 2003): word i's embedding is row i of one matrix."""

from torch import nn

from lmtrain.config.inputs import TableOptions
from lmtrain.corpus import Corpus
from lmtrain.inputs.base import Input
from lmtrain.sparse.table import Table, sharding_requested

STD = 0.1


class TableInput(Table, Input):
    def __init__(self, dim: int, corpus: Corpus, options: TableOptions) -> None:
        Input.__init__(self, dim, corpus, options)
        self._allocate(self.vocab_size, dim, std=STD, sparse=True, sharded=sharding_requested())

    def tied_weights(self) -> nn.Parameter:
        return self.weight
