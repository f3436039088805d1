"""The language model: an input, an encoder and a head. It reads tokens and a state, and returns positions."""

import pkgutil
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lmtrain.config.components import ENCODERS, HEADS, INPUTS
from lmtrain.config.schema import Architecture
from lmtrain.encoders.base import Encoder, State
from lmtrain.heads.base import Head
from lmtrain.heads.tree.tied import PathSums
from lmtrain.inputs.base import Input
from lmtrain.model.copying.attention import Window
from lmtrain.model.copying.pointer import POINTERS
from lmtrain.model.copying.positions import WindowPositions
from lmtrain.model.exportable import fold_biases
from lmtrain.model.positions import Positions
from lmtrain.runtime.errors import InputError
from lmtrain.sparse.exchange import Exchange
from lmtrain.sparse.table import Table, sharding
from lmtrain.stats.corpus import Corpus
from lmtrain.stats.sequences import document_positions


def build_model(architecture: Architecture, corpus: Corpus, saved: Mapping[str, Any] | None = None) -> "LanguageModel":
    """`saved` are the weights that the caller will load into it, if any."""
    if builder := ENCODERS.component(architecture.encoder.name).builder:
        return pkgutil.resolve_name(builder)(architecture, corpus, saved)
    return LanguageModel(architecture, corpus)


def wants_sharding(architecture: Architecture) -> bool:
    """Whether the model will hold sharded tables if it is built on several ranks."""
    return any(_placements(architecture))


def _placements(architecture: Architecture) -> tuple[bool, bool]:
    """Whether the input's table is sharded, and whether the head's is. If they are tied, either shards both."""
    input_ = architecture.shard_embeddings
    head = architecture.shard_head or HEADS.component(architecture.head.name).shards_table
    is_either = input_ or head
    return (is_either, is_either) if architecture.tie else (input_, head)


def tied(embedding: Input, head: Head) -> Input:
    """Makes the two share their rows, and returns the input to use. A tree holds them, and otherwise the input does."""
    if (words := head.tied_embeddings()) is not None:
        return embedding.with_words(words)
    head.tie_weights(embedding.tied_weights())
    return embedding


def _require_table(part: nn.Module, name: str) -> None:
    if not any(isinstance(module, Table) for module in part.modules()):
        raise InputError(f"the {name} has no table that can be sharded")


class LanguageModel(nn.Module):
    """Training packs documents into one sequence, and the model keeps them apart. Other callers read each alone."""

    def __init__(self, architecture: Architecture, corpus: Corpus, encoder: Encoder | None = None) -> None:
        super().__init__()
        input_ = architecture.input
        name, options = architecture.encoder
        head = architecture.head
        self.encoder: Encoder = ENCODERS.component(name)(options, architecture.seq_len) if encoder is None else encoder
        input_class = INPUTS.component(input_.name)
        input_options = input_.options if self.is_causal else input_class.without_history(input_.options)
        shards_input, shards_head = _placements(architecture)
        # The input is built before the head, so that one seed gives every head the same embeddings.
        with sharding(shards_input):
            self.embedding: Input = input_class(self.encoder.dim, corpus, input_options)
        if self.embedding.history and not self.is_causal:
            raise InputError(f"the input {input_.name} would show a two-sided encoder its target")
        if shards_input:
            _require_table(self.embedding, f"input {input_.name}")
        with sharding(shards_head):
            self.head: Head = HEADS.component(head.name)(self.encoder.dim, corpus, head.options)
        if shards_head:
            _require_table(self.head, f"head {head.name}")
        if architecture.tie:
            self.embedding = tied(self.embedding, self.head)
        fold_biases(architecture, self.head)
        self.document_end = corpus.document_end
        size = architecture.copy_window
        pointer_class = POINTERS[architecture.copy_keys]
        self.pointer = pointer_class(self.encoder.dim, size, architecture.copy_matches) if size else None

    @property
    def context_size(self) -> int:
        """How many ids up to each position `read` needs as its `context`."""
        return max(1, self.head.context_size)

    @property
    def device(self) -> torch.device:
        return self.head.counts.device

    @property
    def is_causal(self) -> bool:
        return not self.encoder.lookahead_tokens

    @property
    def is_capturable(self) -> bool:
        return all(part.is_capturable for part in (self.embedding, self.encoder, self.head))

    def exchanges(self) -> list[Exchange]:
        """The sharded tables' row exchanges that can use fixed-size buffers. Other heads plan a batch on the CPU."""
        parts = [*self.embedding.modules(), *(self.head.modules() if self.head.has_static_loss else ())]
        return [part.exchange for part in parts if isinstance(part, Table | PathSums) and part.is_sharded]

    def sharded_rows(self) -> dict[str, int]:
        """The parameters of which this rank holds only its own rows, each with its number of rows on all ranks."""
        tables = ((name, part) for name, part in self.named_modules() if isinstance(part, Table) and part.is_sharded)
        return {name: table.rows for prefix, table in tables for name, _ in table.named_parameters(prefix)}

    def parameter_count(self) -> int:
        """The number of parameters on all ranks together."""
        rows = self.sharded_rows()
        named = self.named_parameters()
        return sum(rows[name] * param.shape[1:].numel() if name in rows else param.numel() for name, param in named)

    def aliases(self) -> dict[str, str]:
        """Maps each further name of a tied parameter to its first name."""
        first = {param: name for name, param in self.named_parameters()}
        named = self.named_parameters(remove_duplicate=False)
        return {name: first[param] for name, param in named if name != first[param]}

    def sharded_names(self) -> set[str]:
        return set(self.sharded_rows())

    def forward(self, inputs: Tensor, state: State = ()) -> tuple[Tensor, State]:
        """Hidden states [B, T, dim] for ids [B, T], and the detached state that continues the text."""
        hidden, _, state = self._encode(inputs, state)
        return hidden, state

    def read(self, inputs: Tensor, context: Tensor, state: State = ()) -> tuple[Positions, State]:
        """The distribution after each of the ids [B, T], and the detached state that continues the text.

        `context` [B, T, context_size] holds the ids up to each position, with `<eos>` before the text.
        """
        hidden, window, state = self._encode(inputs, state)
        if window is None:
            return Positions(self.head, hidden, context), state
        return WindowPositions(self.head, hidden, context, window), state

    def _encode(self, inputs: Tensor, state: State) -> tuple[Tensor, Window | None, State]:
        """The state is the input's, then the pointer's, then the encoder's."""
        history = self.embedding.history
        encoder = self.encoder
        window = None
        pointer_start = 1 if history else 0
        encoder_start = pointer_start + (self.pointer.state_size if self.pointer else 0)
        before = state[:pointer_start]
        copied = state[pointer_start:encoder_start]
        state = state[encoder_start:]
        embedded = self.embedding(inputs, *before)
        dropped = encoder.drop(encoder.drop_words(embedded, inputs))
        document_end = self.document_end if self.training else None
        if document_end is not None and encoder.separates_documents:
            hidden, state = encoder(dropped, state, document_positions(inputs, document_end))
        else:
            hidden, state = encoder(dropped, state)
        encoded, hidden = hidden, encoder.drop(hidden)
        if self.pointer:
            steps = hidden.shape[1]
            read = hidden if self.pointer.reads_dropout else encoded
            window, copied = self.pointer(read, embedded[:, :steps], inputs[:, :steps], copied, document_end)
        if history:
            recent = inputs if inputs.shape[1] >= history else torch.cat([*before, inputs], 1)
            before = (recent[:, -history:],)
        return hidden, window, (*before, *(part.detach() for part in (*copied, *state)))
