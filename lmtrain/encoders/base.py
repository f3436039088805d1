"""`Encoder`, the base class of the networks that turn embeddings into hidden states, and its registry."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lmtrain.config.components import ENCODERS, EncoderOptions
from lmtrain.config.registry import Class
from lmtrain.encoders.dropout import dropout
from lmtrain.runtime.errors import InputError

State = tuple[Tensor, ...]


class Encoder(nn.Module):
    """`forward(x, state)` maps embeddings [B, T, dim] to (hidden states [B, T, dim], state).

    The state is a tuple of tensors with the batch first, and is empty at the start of a text. Outside
    training, feeding a text in chunks gives the same hidden states as feeding it whole. The model applies
    dropout to the input and the output.
    """

    #: How many extra inputs it reads past the T that get an output. An encoder that reads ahead has no perplexity.
    lookahead_tokens = 0
    #: How many positions its state holds, if it attends over a window. Evaluation sizes its batches by that.
    window: int | None = None
    #: By how many positions that window slides.
    stride = 1
    #: The config key that sets that window.
    window_key = "data.seq_len"
    #: "module:function" that builds the whole model, for an encoder that brings its own input and head.
    builder: str | None = None
    #: Whether it is the body of a `transformers` model, and can be exported as one.
    has_transformers_form = False
    #: Whether it does the same work for all inputs and states of one shape, so that a CUDA graph can replay it.
    is_capturable = False
    #: Whether, in training, `forward(x, state, positions)` keeps packed documents from seeing each other.
    #: `positions` [B, T] count from 0 in each document.
    separates_documents = False
    #: The ONNX graph that is equivalent to this encoder: "lstm", "gru", "transformer", "feedforward" or "cbow".
    #: Only a class's own declaration counts, since a subclass may compute something else.
    onnx_form: str | None = None

    def __init__(self, options: Any, seq_len: int) -> None:
        super().__init__()
        self.options = options
        self.dim: int = options.dim

    @classmethod
    def window_for(cls, options: Any, seq_len: int) -> int | None:
        """The most positions that a training sequence may have, if there is a limit. It is asked before building."""
        return None

    @classmethod
    def download(cls, options: Any) -> None:
        """Downloads the files that building it will need, for a job whose nodes have no network."""

    def floats_per_token(self, seq_len: int, on_gpu: bool) -> int:
        """About how many values a training step holds for each token at its peak. `fit --dry-run` asks."""
        return 8 * self.dim

    def multiply_adds_per_token(self, seq_len: int) -> float:
        """Of the forward pass in training. By default, each matrix counts once, and so does torch's own attention."""
        lookups = {module.weight for module in self.modules() if isinstance(module, nn.Embedding)}
        weights = sum(param.numel() for param in self.parameters() if param.dim() > 1 and param not in lookups)
        widths = (module.embed_dim for module in self.modules() if isinstance(module, nn.MultiheadAttention))
        return weights + attention_multiply_adds(sum(widths), seq_len)

    def blocks_to_shard(self) -> Sequence[nn.Module]:
        """Under `trainer.shard_encoder`, the modules whose weights are gathered one after another."""
        raise InputError(f"trainer.shard_encoder is for the transformer and hf encoders, not {type(self).__name__}")

    @property
    def run_up(self) -> int:
        """How many tokens of warm-up context evaluation should read before those that it scores."""
        return 256

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        raise NotImplementedError

    def drop(self, x: Tensor) -> Tensor:
        """Dropout, which the model applies to the embeddings and to the hidden states."""
        return dropout(x, self.options.dropout, self.training)

    def drop_words(self, x: Tensor, ids: Tensor) -> Tensor:
        """Dropout of whole words, which the model applies to the embeddings before `drop`."""
        return x


def with_history(x: Tensor, state: State, length: int) -> Tensor:
    """Prepends to `x` the `length` embeddings that came before it, which are zero at the start of a text."""
    return torch.cat([state[0] if state else x.new_zeros(len(x), length, x.shape[2]), x], 1)


def attention_multiply_adds(width: int, seq_len: int) -> int:
    """Under a causal mask, an average token meets (T + 1) / 2 keys and as many values."""
    return width * (seq_len + 1)


def encoder_names() -> list[str]:
    return ENCODERS.names()


def register_encoder(name: str, options: type[EncoderOptions] | None = None) -> Callable[[Class], Class]:
    """Class decorator that makes an `Encoder` available as `name`, with a dataclass of its options."""
    return ENCODERS.register(name, options)
