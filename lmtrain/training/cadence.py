"""When `lmtrain fit` validates and stops."""

import sys
from datetime import timedelta
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Timer

from lmtrain.runtime import ranks
from lmtrain.runtime.console import say
from lmtrain.storage.run_state import Progress
from lmtrain.training.schedule import Limits


class Cadence(Callback):
    """Validates every `every_steps` optimizer steps or after each epoch, and at the end of the run.

    Lightning's `val_check_interval` counts batches, and those drift from the steps when an epoch ends with a short
    accumulation. Lightning also doesn't log or validate the last step, unless it is told to stop.
    """

    def __init__(self, limits: Limits, every_steps: int | None, patience: int | None) -> None:
        self._limits, self._every_steps, self._patience = limits, every_steps, patience
        self._step = 0

    def is_over(self, progress: Progress) -> bool:
        return self._limits.are_reached(progress) or progress.validations_since_best >= (self._patience or sys.maxsize)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._step = pl_module.run.progress.step
        _validate_next(trainer, pl_module.run.progress.validation_due)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        progress = pl_module.run.progress
        if progress.step > self._step:
            is_round = progress.step % self._every_steps == 0 if self._every_steps else progress.epoch_ending
            trainer.should_stop |= self.is_over(progress)
            self._step, progress.validation_due = progress.step, is_round or trainer.should_stop
        _validate_next(trainer, progress.validation_due)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        progress = pl_module.run.progress
        _validate_next(trainer, False)
        if self.is_over(progress) and not self._limits.are_reached(progress):
            say(f"stopping: {self._patience} validation(s) in a row were no better than step {progress.best_step:,}")
            trainer.should_stop = True


class TimeLimit(Timer):
    """Lightning's own would make the ranks confer, and wait for their GPUs, after every step."""

    def __init__(self, seconds: float) -> None:
        super().__init__(timedelta(seconds=seconds), verbose=False)
        self._poll = ranks.Poll()

    @property
    def state_key(self) -> str:
        return "Timer"

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        trainer.should_stop |= any(self._poll.sums([(self.time_remaining() or 0.0) <= 0]) or ())


def _validate_next(trainer: Trainer, is_due: bool) -> None:
    # Lightning validates when this divides the number of batches so far, which is never 0 after a step.
    trainer.val_check_batch = 1 if is_due else sys.maxsize
