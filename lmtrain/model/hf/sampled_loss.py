"""A sampled softmax over a `transformers` model's own `lm_head` (Jean, Cho, Memisevic and Bengio, 2015).

    loss = -log( exp(a_y) / Σ_{k in S} exp(a_k) / π_k ),   where S holds piece k with probability π_k

S always holds the batch's targets. This is the loss of the `importance` head without replacement.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.hooks import RemovableHandle

from lmtrain.config.components import ImportanceOptions
from lmtrain.heads.proposal import Proposal
from lmtrain.model.hf import loading
from lmtrain.model.hf.assembly import smoothed
from lmtrain.model.hf.form import measure_form, mismatch, probe_ids, probing
from lmtrain.runtime.errors import InputError
from lmtrain.stats import checked_corpus, checked_counts

_BYPASSED = (
    "use_sampled_loss can't serve this training step, which doesn't take its loss from `model(..., labels=...)`. "
    "TRL's trainers compute their own, and so does a Trainer with label smoothing or compute_loss_func: use a plain "
    "Trainer, or leave use_sampled_loss out. If a wrapper calls the model, give it the wrapper"
)


class SampledLoss:
    """Stands in as the model's `loss_function`. In training, hooks take the states that `lm_head` would have got.

    Trainers and adapters have many ways around a `loss_function`. All of them run the model's body, so a hook there
    refuses the gradient of any training pass that wasn't sampled.
    """

    def __init__(self, called: Any, counts: Any, negatives: int) -> None:
        """`called` is the model, or a wrapper around it such as PEFT's."""
        self._model = model = _unwrapped(called)
        if isinstance(model.loss_function, SampledLoss):
            model.loss_function.remove()
        self._rows = _plain_head(model).out_features
        self._form = measure_form(model)
        self._exact = model.loss_function
        self._proposal = _proposal(self._rows, counts, negatives)
        self._negatives = negatives
        self._hidden: list[Tensor] = []
        self._head_hook: RemovableHandle | None = None  # only during a sampled pass, since lm_head may be replaced
        self._was_sampled = False
        self._hooks = (
            called.register_forward_pre_hook(self._before_model, with_kwargs=True),
            called.register_forward_hook(self._require_sampled),
            called.register_forward_hook(self._after_model, always_call=True),
            loading.body_of(model).get_decoder().register_forward_hook(self._after_body),
        )
        model.loss_function = self
        with probing(called), torch.random.fork_rng(devices=[]):
            called.training = True
            ids = probe_ids(model)
            try:
                called(input_ids=ids, labels=ids, use_cache=False)
            except (IndexError, InputError, RuntimeError, ValueError) as error:
                self.remove()
                raise mismatch(model, "it computes its loss without `loss_function`") from error

    def remove(self) -> None:
        """Gives the model its own loss back."""
        self._model.loss_function = self._exact
        for hook in self._hooks:
            hook.remove()

    def __call__(self, logits: Tensor, labels: Tensor, *args: Any, **options: Any) -> Tensor:
        if not self._hidden:
            return self._exact(logits, labels, *args, **options)
        hidden, ignored, targets = self._hidden.pop(), options.get("ignore_index", -100), options.get("shift_labels")
        targets = (F.pad(labels[..., 1:], (0, 1), value=ignored) if targets is None else targets).to(hidden.device)
        counted = targets != ignored
        self._was_sampled = True
        total, items = self._summed(hidden[counted], targets[counted]), options.get("num_items_in_batch")
        return total / torch.as_tensor(counted.sum() if items is None else items, device=total.device).clamp(min=1)

    def _summed(self, hidden: Tensor, targets: Tensor) -> Tensor:
        output = self._model.get_output_embeddings()
        drawn, probs = self._proposal.distinct(targets.cpu()[None], self._negatives, adds_targets=True)
        ids, log_included = drawn[0].to(hidden.device), (self._negatives * probs[0]).log().to(hidden.device)
        logits = self._form.logits(
            hidden, F.embedding(ids, output.weight), None if output.bias is None else output.bias[ids]
        )
        return F.cross_entropy(logits - log_included.float(), torch.searchsorted(ids, targets), reduction="sum")

    def _before_model(self, called: nn.Module, args: Any, keywords: dict[str, Any]) -> None:
        if not called.training or keywords.get("labels") is None:
            return
        head = _plain_head(self._model)
        if head.out_features != self._rows:
            raise InputError(
                f"lm_head had {self._rows:,} rows and now has {head.out_features:,}: "
                "call use_sampled_loss after resizing the embeddings"
            )
        self._head_hook = head.register_forward_pre_hook(self._before_head)

    def _before_head(self, head: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        self._hidden = [args[0]]
        return (args[0][:, :0],)

    def _after_body(self, body: nn.Module, args: Any, output: Any) -> None:
        if body.training and torch.is_grad_enabled() and self._head_hook is None:
            output[0].requires_grad_().register_hook(_refuse_gradient)  # a frozen body's states would have none

    def _require_sampled(self, *_: Any) -> None:
        if self._head_hook is not None and not self._was_sampled:
            raise InputError(_BYPASSED)

    def _after_model(self, *_: Any) -> None:
        if self._head_hook is not None:
            self._head_hook.remove()
        self._head_hook = None
        self._hidden = []
        self._was_sampled = False


def _refuse_gradient(gradient: Tensor) -> None:
    raise InputError(_BYPASSED)


def _unwrapped(called: nn.Module) -> Any:
    for module in called.modules():
        if isinstance(module, loading.library().PreTrainedModel):
            return module
    raise InputError(f"use_sampled_loss needs a transformers model, not {type(called).__name__}")


def _plain_head(model: Any) -> nn.Linear:
    """Only its weight and bias are read, so whatever else it computed would be lost."""
    head = model.get_output_embeddings()
    if getattr(type(head), "forward", None) is not nn.Linear.forward:
        raise InputError(
            f"use_sampled_loss needs lm_head to be a plain nn.Linear, but it is {type(head).__module__}."
            f"{type(head).__name__}. With PEFT, leave it out of modules_to_save and target_modules, "
            "or leave use_sampled_loss out"
        )
    return head


def _proposal(rows: int, counts: Any, negatives: int) -> Proposal:
    """Without counts, ids stand for frequency ranks, as they roughly do in a learned tokenizer."""
    given = np.zeros(rows) if counts is None else checked_counts(counts).counts
    if len(given) > rows:
        raise InputError(f"there are {len(given):,} counts, but lm_head has {rows:,} rows")
    kind = "log_uniform" if counts is None else "unigram"
    options = ImportanceOptions(negatives=negatives, proposal=kind, replacement=False)
    return Proposal(checked_corpus(smoothed(np.pad(given, (0, rows - len(given))))), options)
