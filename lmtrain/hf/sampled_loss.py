"""A sampled softmax over a `transformers` model's own `lm_head` (Jean, Cho, Memisevic and Bengio, 2015).

    loss = -log( exp(a_y) / Σ_{k in S} exp(a_k) / π_k ),   where S holds piece k with probability π_k

S always holds the batch's targets. This is the loss of the `importance` head without replacement.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lmtrain.config.heads import ImportanceOptions
from lmtrain.corpus import checked_corpus
from lmtrain.corpus.counts import checked_counts
from lmtrain.encoders.hf.form import measure_form, mismatch, probe_ids, probing
from lmtrain.errors import InputError
from lmtrain.heads.proposal import Proposal
from lmtrain.hf.assembly import smoothed


class SampledLoss:
    """Stands in as the model's `loss_function`. In training, hooks take the states that `lm_head` would have got."""

    def __init__(self, model: Any, counts: Any, negatives: int) -> None:
        if isinstance(model.loss_function, SampledLoss):
            model.loss_function.remove()
        self._model, self._form, self._exact = model, measure_form(model), model.loss_function
        self._proposal = _proposal(model.get_output_embeddings().out_features, counts, negatives)
        self._negatives, self._is_sampling, self._hidden = negatives, False, list[Tensor]()
        self._hooks = (
            model.register_forward_pre_hook(self._before_model, with_kwargs=True),
            model.get_output_embeddings().register_forward_pre_hook(self._before_head),
        )
        model.loss_function = self
        with probing(model), torch.random.fork_rng(devices=[]):
            model.training, ids = True, probe_ids(model)
            try:
                model(input_ids=ids, labels=ids, use_cache=False)
            except (IndexError, RuntimeError, ValueError) as error:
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
        total, items = self._summed(hidden[counted], targets[counted]), options.get("num_items_in_batch")
        return total / torch.as_tensor(counted.sum() if items is None else items, device=total.device).clamp(min=1)

    def _summed(self, hidden: Tensor, targets: Tensor) -> Tensor:
        output = self._model.get_output_embeddings()
        drawn, probs = self._proposal._distinct(self._negatives, targets.cpu().numpy()[None])
        ids, log_included = (
            torch.from_numpy(part[0]).to(hidden.device) for part in (drawn, np.log(self._negatives * probs))
        )
        logits = self._form.logits(
            hidden, F.embedding(ids, output.weight), None if output.bias is None else output.bias[ids]
        )
        return F.cross_entropy(logits - log_included.float(), torch.searchsorted(ids, targets), reduction="sum")

    def _before_model(self, model: Any, args: Any, keywords: dict[str, Any]) -> None:
        self._is_sampling, self._hidden = model.training and keywords.get("labels") is not None, []

    def _before_head(self, output: Any, args: tuple[Tensor]) -> tuple[Tensor] | None:
        if not self._is_sampling:
            return None
        self._is_sampling, self._hidden = False, [args[0]]
        return (args[0][:, :0],)


def _proposal(rows: int, counts: Any, negatives: int) -> Proposal:
    """Without counts, ids stand for frequency ranks, as they roughly do in a learned tokenizer."""
    given = np.zeros(rows) if counts is None else checked_counts(counts).counts
    if len(given) > rows:
        raise InputError(f"there are {len(given):,} counts, but lm_head has {rows:,} rows")
    kind = "log_uniform" if counts is None else "unigram"
    options = ImportanceOptions(negatives=negatives, proposal=kind, replacement=False)
    return Proposal(checked_corpus(smoothed(np.pad(given, (0, rows - len(given))))), options)
