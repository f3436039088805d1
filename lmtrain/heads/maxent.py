"""Maximum-entropy n-gram features, trained with the network (Mikolov, Deoras, Povey, Burget and Černocký, 2011).

    a_u = w_u · h + b_u + Σ_n table[hash(the last n words) + u],   for n from 1 to order - 1

The output unit u is a word, a class or a tree node.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lmtrain.config.components import MaxentOptions
from lmtrain.config.schema import OptimConfig
from lmtrain.heads.base import Head
from lmtrain.heads.kernels.maxent import ROW_WIDTH, MaxentFeatures
from lmtrain.runtime import jit
from lmtrain.runtime.errors import InputError
from lmtrain.stats.corpus import Corpus
from lmtrain.stats.growth import SourceComponent
from lmtrain.stats.sequences import history_hashes, multipliers

_WEIGHTS_PER_TOKEN = 8
_MIN_WEIGHTS = 1 << 16
_MAX_WEIGHTS = 1 << 28
_ADAM_EPS = 0.1  # as a share of one token's gradient


def table_size(options: MaxentOptions, corpus: Corpus) -> int:
    tokens = int(corpus.counts.sum())
    return options.maxent_size or min(max(_WEIGHTS_PER_TOKEN * tokens, _MIN_WEIGHTS), _MAX_WEIGHTS)


class MaxentTable(nn.Module):
    """The hashed weights of all n-gram features: one flat array, stored as rows so that its gradient is row-sparse."""

    def __init__(self, weights: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(-(-weights // ROW_WIDTH), ROW_WIDTH))
        self.register_buffer("multipliers", multipliers(), persistent=False)

    def optimizer_settings(self, optim: OptimConfig, step_tokens: int) -> dict[str, Any]:
        """Most hashed features are seen once or twice, and Adam would move each as far as a frequent one.

        With an epsilon near one token's gradient, rare features follow plain SGD and only frequent ones are normalised.
        """
        return {
            "lr": optim.maxent_lr,
            "betas": (0.0, optim.beta2),
            "weight_decay": optim.maxent_decay,
            "eps": _ADAM_EPS / step_tokens,
            "rowwise": optim.rowwise,
        }

    def bases(self, history: Tensor, units: int) -> Tensor:
        """[N, n] the offsets to which the last 1..n ids of `history` [N, n] hash. `units` weights fit after each."""
        if self.weight.numel() < units:
            raise InputError(f"the max-ent table, of shape {list(self.weight.shape)}, doesn't fit the head")
        return history_hashes(history, self.get_buffer("multipliers")) % (self.weight.numel() - units + 1)


class MaxentHead(Head):
    """A head that adds max-ent features to its logits if `options.maxent_order` is set."""

    maxent: MaxentTable | None
    optional_buffers: tuple[str, ...] = ("spare",)
    spare: Tensor | None  # the number of unused weights at the table's end
    _spare = 0

    def _add_maxent(self, corpus: Corpus) -> None:
        size = 0 if corpus.restoring else table_size(self.options, corpus)
        self.register_module("maxent", MaxentTable(size + self.units) if self.options.maxent_order else None)

    @property
    def units(self) -> int:
        """The number of output units, each of which has one logit."""
        return self.vocab_size

    @property
    def reach(self) -> int:
        """How many weights are reserved from each hashed offset on: one for each unit, and the unused ones."""
        return self.units + self._spare

    @property
    def row_units(self) -> Tensor | None:
        """[units] the offset of each output row's feature from a history's base. None if it is the row's index."""
        return None

    @property
    def context_size(self) -> int:  # type: ignore[override]
        return self.scoring_context

    @property
    def scoring_context(self) -> int:
        return max(self.options.maxent_order - 1, 0)

    def refresh(self) -> None:
        self._spare = 0 if self.spare is None else int(self.spare.sum()) % ROW_WIDTH
        if self.maxent is None and not self.options.maxent_order:
            return
        weight = torch.empty(0) if self.maxent is None else self.maxent.weight
        if weight.shape[1:] != (ROW_WIDTH,) or weight.numel() < self.reach:
            raise InputError(f"the saved max-ent table, of shape {list(weight.shape)}, doesn't fit the head")

    def _carried_maxent_state(self, earlier: SourceComponent) -> dict[str, Tensor]:
        """Each added word adds one unit. The table grows by as much, so that every history hashes to its old offset."""
        weight = earlier.state.get("maxent.weight")
        growth = earlier.growth
        if weight is None or not growth.keeps_ids or earlier.changed & {"maxent_order", "maxent_size"}:
            return {}
        used = weight.numel() - int(earlier.state.get("spare", 0)) + len(growth.hosts)
        added_rows = -(-used // ROW_WIDTH) - len(weight)
        grown = nn.functional.pad(weight, (0, 0, 0, added_rows)) if added_rows else weight
        return {"maxent.weight": grown, "spare": torch.tensor(grown.numel() - used)}

    def _features(self, context: Tensor | None) -> MaxentFeatures | None:
        if self.maxent is None or context is None:
            return None
        weight = self.maxent.weight
        bases = self.maxent.bases(context[:, -self.scoring_context :], self.reach)
        fused = getattr(self.options, "fused", True) and jit.runs_compiled(weight) and not jit.runs_triton(weight)
        return MaxentFeatures(weight, bases, self.options.sparse, fused, self.row_units)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        is_saved = f"{prefix}maxent.weight" in state_dict
        if f"{prefix}settings" in state_dict and is_saved != (self.maxent is not None):
            self.maxent = MaxentTable(0).to(next(self.parameters())) if is_saved else None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
