"""Where the time of a real training step goes, found with hooks on the running model."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from lmtrain.bench.timing import now

PARTS = ("data", "embedding", "encoder", "head", "optimizer", "framework")


class Stopwatch(Callback):
    """Every moment goes to one part, so the parts sum to the step. What nothing else claims is the framework's.

    The head's part is all that lies between the encoder and the loss, in both passes, so it includes copying.
    It runs only in `steps`, because on a GPU each reading waits for the device.
    """

    def __init__(self, steps: range, device: torch.device) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self._steps, self._device = steps, device
        self._part, self._since = "framework", 0.0

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._progress, model = pl_module.progress, pl_module.model
        self._watch(model.embedding, "embedding")
        self._watch(model.encoder, "encoder")
        model.encoder.register_forward_hook(lambda *_: self._switch("head"))
        next(model.embedding.parameters()).register_post_accumulate_grad_hook(lambda _: self._switch("framework"))
        trainer.optimizers[0].register_step_post_hook(lambda *_: self._switch("framework"))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        make_batch = trainer.train_dataloader.make_batch
        trainer.train_dataloader.make_batch = lambda *args: self._timed("data", lambda: make_batch(*args))

    def on_before_zero_grad(self, *_: Any) -> None:
        self._switch("framework")

    def on_before_backward(self, *_: Any) -> None:
        self._switch("head")

    def on_before_optimizer_step(self, *_: Any) -> None:
        self._switch("optimizer")

    def _watch(self, module: nn.Module, part: str) -> None:
        """The part begins with the module's call, and again when the gradient of its output arrives."""

        def on_output(_: nn.Module, inputs: Any, output: Any) -> None:
            first: Tensor = output[0] if isinstance(output, tuple) else output
            if first.requires_grad:
                first.register_hook(lambda _: self._switch(part))

        module.register_forward_pre_hook(lambda *_: self._switch(part))
        module.register_forward_hook(on_output)

    def _timed(self, part: str, work: Callable[[], Any]) -> Any:
        self._switch(part)
        result = work()
        self._switch("framework")
        return result

    def _switch(self, part: str) -> None:
        if self._progress.step in self._steps:
            moment = now(self._device)
            self.seconds[self._part] += moment - (self._since or moment)
            self._part, self._since = part, moment
