"""The race's clock: the process's CPU-seconds in training steps."""

import time

from lightning.pytorch import Callback, Trainer


class StepClock(Callback):
    """Runs from the end of one step to the end of the next, and stands still while the model is validated and saved.

    The first step compiles, so it is charged as an average one.
    """

    def __init__(self) -> None:
        self.steps: list[float] = []
        self.curve: list[tuple[float, float]] = []  # (seconds, validation bits per byte)
        self._since: float | None = None

    @property
    def seconds(self) -> float:
        return sum(self.steps[1:]) * len(self.steps) / max(1, len(self.steps) - 1)

    def on_train_batch_start(self, *_: object) -> None:
        if self._since is None:
            self._since = time.process_time()

    def on_train_batch_end(self, *_: object) -> None:
        assert self._since is not None
        now = time.process_time()
        self.steps.append(now - self._since)
        self._since = now

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        self.curve.append((self.seconds, float(trainer.callback_metrics["val/bits_per_byte"])))
        self._since = None
