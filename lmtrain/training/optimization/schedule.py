"""How long a run is, and its learning rate at each step."""

import math
from typing import NamedTuple

from lmtrain.config.schema import Config, OptimConfig, TrainerConfig
from lmtrain.runtime.errors import InputError
from lmtrain.storage.progress import Progress


class Limits(NamedTuple):
    max_steps: int | None
    max_epochs: int | None
    max_seconds: float | None = None
    patience: int | None = None
    max_tokens: int | None = None

    @classmethod
    def of(cls, options: TrainerConfig) -> "Limits":
        epochs = options.max_epochs or (None if options.max_steps or options.max_tokens else 1)
        return cls(options.max_steps, epochs, options.max_seconds, options.patience, options.max_tokens)

    def reached(self, progress: Progress) -> list[str]:
        """The names of the limits that end the run here."""
        last_in_time = [math.inf, *self.planned(progress)][-1]
        is_reached = {
            "max_steps": progress.step >= (self.max_steps or math.inf),
            "max_epochs": progress.epochs >= (self.max_epochs or math.inf),
            "max_tokens": progress.tokens >= (self.max_tokens or math.inf),
            "max_time": progress.elapsed >= (self.max_seconds or math.inf) or progress.step >= last_in_time,
            "patience": progress.validations_since_best >= (self.patience or math.inf),
        }
        return [name for name, is_so in is_reached.items() if is_so]

    def planned(self, progress: Progress) -> list[float]:
        """[the step at which the run was fitted to its deadline, its last step], or nothing."""
        return progress.deadline[1:] if progress.deadline[:1] == [self.max_seconds] else []


class Schedule:
    def __init__(
        self, optim: OptimConfig, limits: Limits, accumulate: int, batches_per_epoch: int | None, batch_tokens: int = 1
    ) -> None:
        """A stream's `batches_per_epoch` is an estimate, or unknown. It sets the rate, never where the run ends.

        `batch_tokens` are those of a batch without padding.
        """
        self._optim = optim
        self._step_tokens = accumulate * batch_tokens
        self._cooldowns: set[tuple[int, int]] = set()
        self.limits = limits
        by_tokens = limits.max_tokens and -(-limits.max_tokens // self._step_tokens)  # more, if batches have padding
        by_epochs = None
        if limits.max_epochs and batches_per_epoch:
            by_epochs = limits.max_epochs * -(-batches_per_epoch // accumulate)
        self.steps = min(filter(None, (by_epochs, by_tokens, limits.max_steps)), default=None)
        # A linear or cosine decay ends at one of these two.
        self.decay_steps: int | None = None
        self.decay_tokens: int | None = None
        if optim.decay in ("linear", "cosine"):
            # max_steps comes last, so that stopping early and going on later follows the same curve.
            if by_tokens and not optim.decay_steps and by_tokens <= (by_epochs or math.inf):
                self.decay_tokens = limits.max_tokens
            else:
                self.decay_steps = optim.decay_steps or by_epochs or limits.max_steps
            if not (self.decay_steps or self.decay_tokens):
                raise InputError(
                    "the run's length is unknown, so optim.decay needs trainer.max_tokens, trainer.max_steps "
                    "or optim.decay_steps"
                )
        if optim.cooldown:
            self.end_sooner(*optim.cooldown)
            self.limits = limits._replace(max_steps=self.steps, max_epochs=None, max_tokens=None)

    @classmethod
    def of(cls, config: Config, batches_per_epoch: int | None) -> "Schedule":
        trainer = config.trainer
        batch_tokens = config.data.batch_size * config.data.seq_len
        return cls(config.optim, Limits.of(trainer), trainer.accumulate_grad_batches, batches_per_epoch, batch_tokens)

    @property
    def can_end_sooner(self) -> bool:
        """Whether its decay ends with the run, and so would follow a deadline."""
        return bool(self.decay_steps or self.decay_tokens) and not (self._optim.decay_steps or self._optim.cooldown)

    def describe(self) -> str | None:
        falls = f"the learning rate falls to {'its floor' if self._optim.floor else 'zero'}"
        if self._optim.cooldown:
            first, last = self._optim.cooldown
            return f"from step {first:,} {falls} at step {last:,}, where the run ends"
        if self.decay_tokens:
            return f"{falls} at {self.decay_tokens:,} tokens"
        return f"{falls} at step {self.decay_steps:,}" if self.decay_steps else None

    def end_sooner(self, first: int, last: int) -> None:
        """From step `first`, the rate falls in a straight line to its floor at step `last`."""
        self._cooldowns.add((first, last))
        self.steps = last

    def rate_factor(self, step: int, tokens: float = math.inf) -> float:
        """For the step that follows `step` finished ones, which held `tokens` in all, or else no padding."""
        tokens = min(tokens, step * self._step_tokens)
        begun = [(first, last) for first, last in self._cooldowns if first < step]
        if not begun:
            return self._factor(step, tokens)
        first, last = max(begun)
        floor = self._optim.floor
        at_first = self.rate_factor(first, tokens * first // step)
        return floor + (at_first - floor) * max(0.0, (last - step) / (last - first))

    def _factor(self, step: int, tokens: float) -> float:
        optim = self._optim
        warmup = optim.warmup_steps
        if step < warmup:
            return (step + 1) / warmup
        if optim.decay == "inverse_sqrt":
            return max(optim.floor, math.sqrt(warmup / (step + 1)))
        if self.decay_tokens:  # counted in steps without padding
            now = tokens / self._step_tokens
            end = self.decay_tokens / self._step_tokens
        else:
            now = step
            end = self.decay_steps or math.inf
        done = min(1.0, (now - warmup) / max(1, end - warmup))
        done = max(0.0, (done - optim.hold) / (1 - optim.hold))
        left = {"none": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[optim.decay]
        return optim.floor + (1 - optim.floor) * left
