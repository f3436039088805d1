"""Telling the user what is being trained, and how far it has come."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar, Timer

from lmtrain.runtime.console import progress, say
from lmtrain.training.module import LanguageModelModule
from lmtrain.training.step.precision import describe_arithmetic


class ProgressReport(ProgressBar):
    """Takes the place of Lightning's progress bar: a bar on a terminal, and an occasional line in a log.

    Each validation gets a line. With `report_last=False` the one that ends the run is left to the caller.
    """

    def __init__(self, *, report_last: bool = True) -> None:
        super().__init__()
        self._report_last = report_last
        self._stack = ExitStack()
        self._show: Callable[[int, str], None] | None = None

    def enable(self) -> None:
        pass

    def disable(self) -> None:
        """Lightning calls this on all ranks but the first, where the console is silent anyway."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LanguageModelModule, *_: object) -> None:
        step = pl_module.run.progress.step
        total = pl_module.schedule.steps
        if self._show is None:
            self._show = self._stack.enter_context(progress("training", total, step))
            self._began = step, time.monotonic()  # after the first step, which compiles
        metrics = trainer.logged_metrics
        note = f"step {step:,}/{total:,}" if total else f"step {step:,}"
        note += f", loss {float(metrics['train/loss']):.3f}" if "train/loss" in metrics else ""
        note += f", {float(metrics['train/tokens_per_s']):,.0f} tokens/s" if "train/tokens_per_s" in metrics else ""
        if (left := self._seconds_left(trainer, step, total)) < math.inf:
            note += f", {timedelta(seconds=round(left))} left"
        self._show(step, note)

    def _seconds_left(self, trainer: Trainer, step: int, total: int | None) -> float:
        """Of the whole run, at the pace so far, which includes validation and saving."""
        first, began = self._began
        by_steps = (total - step) * (time.monotonic() - began) / (step - first) if total and step > first else math.inf
        timers = (each for each in trainer.callbacks if isinstance(each, Timer))  # type: ignore[attr-defined]
        return max(0.0, min([by_steps, *(timer.time_remaining() or math.inf for timer in timers)]))

    def on_fit_start(self, trainer: Trainer, pl_module: LanguageModelModule) -> None:
        config = pl_module.run.config
        model = pl_module.model
        device = trainer.strategy.root_device
        structure = f" ({model.head.describe_structure()})" if model.head.describe_structure() else ""
        size = sum(param.numel() for param in model.parameters())
        where = device.type if trainer.world_size == 1 else f"each of {trainer.world_size} {device.type} ranks"
        say(f"{config.encoder.name} + {config.head.name}{structure}, {size / 1e6:.1f}M parameters on {where}")
        say(describe_arithmetic(str(trainer.precision), device, config.trainer))
        shares_rows = not set(model.head.parameters()).isdisjoint(model.embedding.parameters())
        if shares_rows and config.optim.head_lr_scale not in (1, config.optim.embedding_lr_scale):
            say("warning: the head's rows are the input's, so optim.embedding_lr_scale sets their rate")

    def on_validation_end(self, trainer: Trainer, pl_module: LanguageModelModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            is_last = trainer.should_stop or pl_module.schedule.limits.reached(pl_module.run.progress)
            if self._report_last or not is_last:
                say(f"step {pl_module.run.progress.step:,}: validation {pl_module.evaluation}")

    def on_train_end(self, *_: object) -> None:
        self._stack.close()
        self._show = None

    def on_exception(self, *_: object) -> None:
        self.on_train_end()
