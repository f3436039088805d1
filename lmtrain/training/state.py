"""What a run is, where it stands, and what may change when it continues."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from lmtrain.config.data import SPLITS
from lmtrain.config.schema import Config, OptimConfig
from lmtrain.data.stream import Position
from lmtrain.runtime.errors import InputError

_FREE_IN_TRAINER = (
    *("accelerator", "devices", "num_nodes", "shard_embeddings", "shard_head", "compile"),
    *("max_steps", "max_epochs", "max_time", "patience", "val_every_steps", "log_every_steps"),
    *("callbacks", "loggers", "profiler"),
)
# These keys don't change what is learned.
_FREE = ("run.dir", "data.cache_dir", "checkpoint.", "wandb.", *(f"trainer.{key}" for key in _FREE_IN_TRAINER))
# These keys say where the text is. Files may move, so the text itself is compared instead.
_LOCATIONS = ("data.dataset", "data.name", "data.revision", *(f"data.{split}" for split in SPLITS), "vocab.file")


@dataclass
class Progress:
    """Where a run stands after its last optimizer step. Batches of an unfinished accumulation don't count."""

    step: int = 0
    batches: int = 0  # in the whole run
    epochs: int = 0  # whose last batch is done
    epoch_batches: int = 0  # in the epoch that Lightning is in
    epoch_ending: bool = False  # that epoch's last batch is done, but its on_train_epoch_end hooks haven't run
    position: Position | None = None  # in a stream
    tokens: int = 0
    seconds: float = 0.0  # in training steps, without validation and saving
    validation_due: bool = False  # nothing has been validated since the step, so the Trainer may still want to
    scores: dict[str, float] = field(default_factory=dict)  # of the last validation
    best_step: int | None = None
    best_nll: float = math.inf
    validations_since_best: int = 0
    # Sums since the last row of training metrics.
    window_loss: float = 0.0
    window_tokens: int = 0

    def record_validation(self, nll: float, scores: dict[str, float]) -> None:
        self.validation_due, self.scores = False, scores
        self.validations_since_best += 1
        if nll < self.best_nll:
            self.best_step, self.best_nll, self.validations_since_best = self.step, nll, 0


class Limits(NamedTuple):
    max_steps: int | None
    max_epochs: int | None

    def are_reached(self, progress: Progress) -> bool:
        return progress.step >= (self.max_steps or math.inf) or progress.epochs >= (self.max_epochs or math.inf)


class Schedule:
    def __init__(self, optim: OptimConfig, limits: Limits, accumulate: int, batches_per_epoch: int | None) -> None:
        """A stream's `batches_per_epoch` is an estimate, or unknown. It sets the rate, never where the run ends."""
        self._optim, self.limits, by_epochs = optim, limits, None
        if limits.max_epochs and batches_per_epoch:
            by_epochs = limits.max_epochs * -(-batches_per_epoch // accumulate)
        self.steps = min(filter(None, (by_epochs, limits.max_steps)), default=None)
        # Epochs come before max_steps, so that stopping early and going on later follows the same curve.
        has_end = optim.decay in ("linear", "cosine")
        self.decay_steps = optim.decay_steps or by_epochs or limits.max_steps if has_end else None
        if self.decay_steps is None and has_end:
            raise InputError("the run's length is unknown, so optim.decay needs optim.decay_steps or trainer.max_steps")

    def rate_factor(self, step: int) -> float:
        """For the step that follows `step` finished ones."""
        optim, warmup = self._optim, self._optim.warmup_steps
        if step < warmup:
            return (step + 1) / warmup
        if optim.decay == "inverse_sqrt":
            return max(optim.floor, math.sqrt(warmup / (step + 1)))
        done = min(1.0, (step - warmup) / max(1, (self.decay_steps or math.inf) - warmup))
        done = max(0.0, (done - optim.hold) / (1 - optim.hold))
        left = {"none": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[optim.decay]
        return optim.floor + (1 - optim.floor) * left


def require_same_run(old: Config, new: Config, origin: object, same_text: bool = True) -> None:
    before, after = old.flat(), new.flat()
    changes = {
        key: f"\n  {key}: {before.get(key, '(unset)')} -> {after.get(key, '(unset)')}"
        for key in before | after
        if before.get(key) != after.get(key) and not key.startswith(_FREE)
    }
    if lines := "".join(line for key, line in changes.items() if key not in _LOCATIONS):
        advice = "Choose another run.dir, or continue that run with --config and the config.yaml in its folder"
        raise InputError(f"{origin} holds a run with a different config:{lines}\n{advice}")
    if not same_text:
        lines = "".join(changes.values()) or " a file's content has changed"
        raise InputError(f"{origin} holds a run on a different text:{lines}\nChoose another run.dir")
