"""Logging a run's cost, speed and memory."""

import resource
import sys
import time
from collections import deque
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, Trainer

from lmtrain.model.flops import flops_per_token
from lmtrain.runtime.jit import compile_seconds
from lmtrain.training.callbacks.gpu_peaks import peak_flops
from lmtrain.training.module import LanguageModelModule

_SHORTEST_STEP = 1e-6  # seconds. Another thread may have compiled too
_MOST_MARKS = 4096


class _StepPhases:
    """Times the phases of a step. On a GPU it records CUDA events, so nothing waits until they are read."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: deque[tuple[str, Any]] = deque(maxlen=_MOST_MARKS)

    def begin(self, part: str) -> None:
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append((part, event))
        else:
            self._marks.append((part, time.perf_counter()))

    def shares(self) -> dict[str, float]:
        """Since the last call."""
        times = dict.fromkeys(("forward", "backward", "optimizer", "between"), 0.0)
        if self._on_gpu:
            self._marks[-1][1].synchronize()
        for (part, start), (_, end) in pairwise(self._marks):
            times[part] += start.elapsed_time(end) if self._on_gpu else end - start
        self._marks = deque([self._marks[-1]], maxlen=_MOST_MARKS)
        return {part: spent / sum(times.values()) for part, spent in times.items()}


class _Reading(NamedTuple):
    tokens: int
    seconds: float
    wall_clock: float


class Throughput(Callback):
    """Logs `seconds`, `flops`, the speed, the peak memory and `time/*`.

    `seconds` runs from the end of one batch to the end of the next, and leaves out validation, saving and compiling.
    `train/wall_tokens_per_s` leaves out nothing.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LanguageModelModule) -> None:
        progress = pl_module.run.progress
        self._rows_per_token = float(pl_module.model.head.rows_per_token())
        self._flops_per_token = flops_per_token(pl_module.model, pl_module.config.data)
        self._peak_flops = _peak_of_all_ranks(trainer, pl_module.device)
        self._last_row = _Reading(progress.tokens, progress.seconds, time.monotonic())
        self._phases = _StepPhases(pl_module.device)
        self._restart_clock()

    def _restart_clock(self) -> None:
        self._clock = time.monotonic()
        self._compile_seconds = compile_seconds()
        self._has_saved = False

    def on_save_checkpoint(self, *_: object) -> None:
        self._has_saved = True

    def on_validation_end(self, *_: object) -> None:
        self._restart_clock()

    def on_before_backward(self, *_: object) -> None:
        self._phases.begin("backward")

    def on_after_backward(self, trainer: Trainer, pl_module: LanguageModelModule) -> None:
        self._phases.begin("forward" if pl_module.steps and pl_module.steps.is_mid_batch else "optimizer")

    def on_train_batch_start(self, *_: object) -> None:
        self._phases.begin("forward")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LanguageModelModule, *_: object) -> None:
        self._phases.begin("between")
        started = pl_module.batch_started if self._has_saved else self._clock
        compiling = compile_seconds() - self._compile_seconds
        pl_module.run.progress.seconds += max(time.monotonic() - started - compiling, _SHORTEST_STEP)
        self._restart_clock()
        if pl_module.writes_row():
            self._log_row(pl_module)

    def _log_row(self, module: LanguageModelModule) -> None:
        before = self._last_row
        now = self._last_row = _Reading(module.run.progress.tokens, module.run.progress.seconds, time.monotonic())
        tokens = now.tokens - before.tokens
        tokens_per_second = tokens / (now.seconds - before.seconds)
        module.log_number("seconds", now.seconds)
        module.log_number("flops", float(now.tokens * self._flops_per_token))
        module.log_number("train/tokens_per_s", tokens_per_second)
        if self._peak_flops:
            module.log_number("train/mfu", tokens_per_second * self._flops_per_token / self._peak_flops)
        module.log_number("train/wall_tokens_per_s", tokens / (now.wall_clock - before.wall_clock))
        module.log_number("train/rows_per_token", self._rows_per_token)
        module.log_number("train/peak_memory_mb", _peak_megabytes(module.device))
        for phase, share in self._phases.shares().items():
            module.log_number(f"time/{phase}", share)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LanguageModelModule) -> None:
        progress = pl_module.run.progress
        per_token = flops_per_token(pl_module.model, pl_module.config.data)  # training may not have started
        pl_module.log_number("seconds", progress.seconds)
        pl_module.log_number("flops", float(progress.tokens * per_token))


def _peak_of_all_ranks(trainer: Trainer, device: torch.device) -> float | None:
    """Operations per second, if all ranks have this rank's GPU."""
    if device.type != "cuda":
        return None
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    peak = peak_flops(torch.cuda.get_device_name(device), str(trainer.precision), allows_tf32)
    return peak and peak * trainer.world_size


def _peak_megabytes(device: torch.device) -> float:
    """Of this rank's tensors on a GPU, or of its whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
