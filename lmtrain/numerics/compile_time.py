"""The time that this process has spent compiling kernels, or loading compiled ones."""

import sys
from functools import cache

from numba.core import event


@cache
def _numba_timer() -> event.TimingListener:
    event.register("numba:compiler_lock", timer := event.TimingListener())
    return timer


def compile_seconds() -> float:
    """By numba and by `torch.compile`. Only differences between two readings mean something."""
    timer, dynamo = _numba_timer(), sys.modules.get("torch._dynamo.utils")
    by_torch = dynamo.calculate_time_spent().get("total_wall_time", 0.0) if dynamo else 0.0
    return by_torch + (timer.duration if timer.done else 0.0)
