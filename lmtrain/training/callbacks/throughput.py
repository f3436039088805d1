"""The speed and the cost of training."""

import resource
import sys
import time
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from lmtrain.numerics.compile_time import compile_seconds

_SHORTEST_STEP = 1e-6  # seconds. Another thread may have compiled too


class Throughput(Callback):
    """Logs `seconds`, `train/tokens_per_s`, `train/rows_per_token` and `train/peak_memory_mb`.

    The clock runs from the end of one batch to the end of the next, and leaves out validation, saving and compiling.
    """

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._rows_per_token = float(pl_module.model.head.rows_per_token())
        self._last_row = pl_module.progress.tokens, pl_module.progress.seconds
        self._clock, self._has_saved, self._compiled = time.monotonic(), False, compile_seconds()

    def on_save_checkpoint(self, *_: Any) -> None:
        self._has_saved = True

    def on_validation_end(self, *_: Any) -> None:
        self._clock, self._compiled = time.monotonic(), compile_seconds()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        progress, now = pl_module.progress, time.monotonic()
        elapsed, compiled = now - (pl_module.batch_started if self._has_saved else self._clock), compile_seconds()
        progress.seconds += max(elapsed - (compiled - self._compiled), _SHORTEST_STEP)
        self._clock, self._has_saved, self._compiled = now, False, compiled
        if pl_module.writes_row():
            (tokens, seconds), self._last_row = self._last_row, (progress.tokens, progress.seconds)
            pl_module.log_number("seconds", progress.seconds)
            pl_module.log_number("train/tokens_per_s", (progress.tokens - tokens) / (progress.seconds - seconds))
            pl_module.log_number("train/rows_per_token", self._rows_per_token)
            pl_module.log_number("train/peak_memory_mb", _peak_megabytes(pl_module.device))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.log_number("seconds", pl_module.progress.seconds)


def _peak_megabytes(device: torch.device) -> float:
    """Of this rank's tensors on a GPU, or of its whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
