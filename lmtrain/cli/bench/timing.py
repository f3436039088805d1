"""Timing a step, and naming the machine."""

import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

_LEAST_STEPS = 3


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = model[1] if model else platform.machine()
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{processor} ({capability}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def median_seconds(step: Callable[[int], None], seconds: float, device: torch.device) -> float:
    """The median of `step(index)` over about `seconds`, after a first step that compiles and allocates."""
    step(0)
    times: list[float] = []
    while len(times) < _LEAST_STEPS or sum(times) < seconds:
        start = now(device)
        step(len(times) + 1)
        times.append(now(device) - start)
    return statistics.median(times)
