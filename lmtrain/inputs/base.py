"""`Input`, the base class of the layers that turn token ids into embeddings, and its registry."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lmtrain.config.components import INPUTS, InputOptions
from lmtrain.config.registry import Class
from lmtrain.runtime.errors import InputError
from lmtrain.stats.corpus import Corpus
from lmtrain.stats.growth import SourceComponent


class Input(nn.Module):
    """`forward(ids)` maps ids [B, T] to embeddings [B, T, dim]. Gradients may be dense or row-sparse.

    When a model is loaded, the corpus holds only counts and spellings. Whatever an input derives from the training
    text therefore belongs in its `state_dict`.
    """

    #: How many earlier ids the input reads. If any, the model passes them to `forward` as a second argument.
    history = 0
    #: Whether it is one [V, dim] matrix and nothing more, as the embeddings of a `transformers` model are.
    is_plain_table = False
    #: The name of the submodule that is its [V, dim] table, or "" if it is one itself. `run.init_from` grows it.
    word_table: str | None = None
    #: Whether it runs on a GPU without a sync, so that a CUDA graph can replay it.
    is_capturable = False
    #: About how many table rows each distinct token of a batch touches. With 0, `fit` shards only on request.
    rows_per_word = 0
    #: The ONNX graph that is equivalent to this input: "table", "adaptive" or "features".
    #: Only a class's own declaration counts, since a subclass may compute something else.
    onnx_form: str | None = None

    def __init__(self, dim: int, corpus: Corpus, options: Any) -> None:
        super().__init__()
        self.dim = dim
        self.vocab_size = len(corpus.counts)
        self.options = options

    @classmethod
    def without_history(cls, options: Any) -> Any:
        """These options, changed so that no earlier ids are read. They would leak a two-sided encoder's target."""
        return options

    def forward(self, ids: Tensor) -> Tensor:
        raise NotImplementedError

    def multiply_adds_per_token(self, unigram: np.ndarray) -> float:
        """Of the forward pass, for a token drawn from `unigram` [V]. Lookups are free, and linear layers count."""
        return sum(module.weight.numel() for module in self.modules() if isinstance(module, nn.Linear))

    def carried_state(self, earlier: SourceComponent) -> dict[str, Tensor]:
        """The `state_dict` entries to copy from the input of the model in `run.init_from`. Tables are unsharded."""
        is_alike = earlier.kind is type(self) and earlier.growth.keeps_ids and not earlier.changed
        state = earlier.fitting(self) if is_alike else {}
        own = self.word_table_name()
        theirs = earlier.kind.word_table_name()
        if own in self.state_dict() and theirs in earlier.state:
            state[own] = earlier.growth.rows(earlier.state[theirs])
        return state

    @classmethod
    def word_table_name(cls) -> str:
        """The word table's entry in a `state_dict`. It is absent under a tied tree, and "" for an input without one."""
        return "" if cls.word_table is None else f"{cls.word_table}.weight".lstrip(".")

    def tied_weights(self) -> nn.Parameter:
        """The [V, dim] matrix that `head.tie` shares with the head."""
        raise InputError(f"weights can't be tied: {type(self).__name__} has no full-width row for each token")

    def with_words(self, words: nn.Module) -> "Input":
        """For a tied tree: this input, with `words` in the place of its `word_table`."""
        if not self.word_table:
            raise InputError(f"weights can't be tied: {type(self).__name__} has no word table for a tree to replace")
        self.set_submodule(self.word_table, words, strict=True)
        return self

    @torch.no_grad()
    def word_vectors(self) -> Tensor:
        """[V, dim] each word's embedding when it stands alone."""
        device = next((tensor.device for tensor in (*self.parameters(), *self.buffers())), None)
        return self(torch.arange(self.vocab_size, device=device)[:, None])[:, 0]


def input_names() -> list[str]:
    return INPUTS.names()


def register_input(name: str, options: type[InputOptions] | None = None) -> Callable[[Class], Class]:
    """Class decorator that makes an `Input` available as `name`, with a dataclass of its options."""
    return INPUTS.register(name, options)
