"""The embedding table (Bengio, Ducharme, Vincent and Jauvin, 2003): word i's embedding is row i of one matrix."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lmtrain.config.components import TableOptions
from lmtrain.inputs.base import Input
from lmtrain.sparse.table import Table, sharding_requested
from lmtrain.stats.corpus import Corpus

INIT_STD = 0.1


class StartToken(NamedTuple):
    """Replaces `<eos>` in the input with a pretrained model's own start token.

    In lmtrain's texts one `<eos>` ends a row of text, and is the input from which the next row is predicted. A model
    such as Llama was trained to start a text from a separate `bos` token.
    """

    eos: int
    bos: int
    at_every_eos: bool  # if False, only at a sequence's start, since a chat's other `<eos>` tokens end turns

    def inputs(self, ids: Tensor, is_beginning: bool = True) -> Tensor:
        starts = ids == self.eos
        if not self.at_every_eos:
            first_unchanged = 1 if is_beginning else 0
            starts[:, first_unchanged:] = False
        return ids.masked_fill(starts, self.bos)


class TableInput(Table, Input):
    onnx_form = "table"
    is_plain_table = True
    is_capturable = True
    rows_per_word = 1
    word_table = ""

    def __init__(self, dim: int, corpus: Corpus, options: TableOptions) -> None:
        Input.__init__(self, dim, corpus, options)
        self._allocate(self.vocab_size, dim, std=INIT_STD, sparse=True, sharded=sharding_requested())
        self._start: StartToken | None = None

    def use_start_token(self, start: StartToken) -> None:
        self._start = start
        self.history = 1  # so that `before` is None only at the start of a sequence

    def forward(self, ids: Tensor, before: Tensor | None = None) -> Tensor:
        if self._start:
            ids = self._start.inputs(ids, is_beginning=before is None)
        return super().forward(ids)

    @torch.no_grad()
    def word_vectors(self) -> Tensor:
        return super().forward(torch.arange(self.vocab_size, device=self.weight.device))

    def tied_weights(self) -> nn.Parameter:
        return self.weight

    def with_words(self, words: nn.Module) -> Input:
        """A subclass may compute more than a lookup, which would be lost."""
        return TiedInput(self, words) if type(self) is TableInput else super().with_words(words)


class TiedInput(Input):
    """What is left of a `TableInput` whose embeddings come from the head."""

    onnx_form = "table"
    is_capturable = True

    def __init__(self, table: TableInput, words: nn.Module) -> None:
        nn.Module.__init__(self)
        self.dim = table.dim
        self.vocab_size = table.vocab_size
        self.options = table.options
        self.words = words

    def forward(self, ids: Tensor) -> Tensor:
        return self.words(ids)
