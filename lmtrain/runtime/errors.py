"""Failures that the command line reports as one message, without a traceback."""

import difflib
import importlib
import math
import signal
import traceback
from collections.abc import Iterable
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGUSR1, signal.SIGTERM)  # if several arrive, the first here counts


class InputError(ValueError):
    """A mistake in what the user gave. The message names the file, line or key."""


class TrainingError(RuntimeError):
    """A run that started and cannot go on. Its checkpoints are intact."""


class Diverged(TrainingError):
    """A loss, a gradient or a weight is not finite."""


def describe_failure(error: BaseException, where: str = "") -> tuple[int, str]:
    """The exit status, and what to print. Only a failure that lmtrain didn't foresee gets a traceback."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT, ""
    if isinstance(error, InputError | TrainingError | OSError):
        status = 1 if isinstance(error, TrainingError) else 2
        return status, f"lmtrain: error: {where}{error}\n"
    return 1, f"{''.join(traceback.format_exception(error))}lmtrain: error: {where}{type(error).__name__}: {error}\n"


def require_finite(what: str, value: float, steps: int) -> None:
    if not math.isfinite(value):
        raise Diverged(f"the {what} is not finite ({value}) after {steps:,} steps")


def require_extra(module: str, extra: str, purpose: str) -> Any:
    """Imports an optional dependency."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"{purpose} needs the package {error.name}: pip install 'lmtrain[{extra}]'") from error


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that doesn't exist, with the closest one that does."""
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f"Did you mean '{close[0]}'? " if close else ""
    return InputError(f"unknown {kind} '{name}'. {hint}Choose from: {', '.join(choices) or '(none)'}")
