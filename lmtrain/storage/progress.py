"""How far a run has come. Its fields are stored in checkpoints, and change only through its methods or a clock."""

import math
from dataclasses import dataclass, field

from lmtrain.data.stream import Position


@dataclass
class Progress:
    """As of the last optimizer step. Batches of an unfinished accumulation don't count."""

    step: int = 0
    batches: int = 0  # in the whole run
    epochs: int = 0  # whose last batch is done
    epoch_batches: int = 0  # in the epoch that Lightning is in
    epoch_ending: bool = False  # that epoch's last batch is done, but its on_train_epoch_end hooks haven't run
    position: Position | None = None  # in a stream
    tokens: int = 0
    seconds: float = 0.0  # in training steps, without validation and saving
    elapsed: float = 0.0  # on the clock of trainer.max_time
    validation_due: bool = False  # this step may still be validated
    scores: dict[str, float] = field(default_factory=dict)  # of the last validation
    best_step: int | None = None
    best_nll: float = math.inf
    validations_since_best: int = 0
    deadline: list[float] = field(default_factory=list)  # once planned: max_time, the step of planning, the last step
    # Sums since the last row of training metrics.
    window_loss: float = 0.0
    window_tokens: int = 0
    window_norm: float = 0.0
    window_clipped: int = 0
    window_steps: int = 0  # whose gradient norm is known

    # Transitions, in the order in which they follow a step.

    def finish_step(
        self, batches: int, tokens: int, epoch: int, epoch_batches: int, position: Position | None, *, is_last: bool
    ) -> None:
        """`is_last` says whether the step ends its epoch."""
        self.step += 1
        self.batches += batches
        self.tokens += tokens
        self.window_tokens += tokens
        self.epochs = epoch + 1 if is_last else epoch
        self.epoch_batches = epoch_batches
        self.epoch_ending = is_last
        self.position = position.for_next_epoch() if position and is_last else position
        self.validation_due = True

    def skip_validation(self) -> None:
        self.validation_due = False

    def record_validation(self, nll: float, scores: dict[str, float]) -> None:
        self.validation_due = False
        self.scores = scores
        self.validations_since_best += 1
        if nll < self.best_nll:
            self.best_step = self.step
            self.best_nll = nll
            self.validations_since_best = 0

    def finish_epoch(self) -> None:
        """It does nothing in the middle of an epoch, where Lightning also ends one if it stops."""
        if self.epoch_ending:
            self.epoch_ending = False
            self.epoch_batches = 0
            self.validation_due = False

    def reset_window(self) -> None:
        self.window_loss = self.window_norm = 0.0
        self.window_tokens = self.window_clipped = self.window_steps = 0

    # Questions

    @property
    def is_validated(self) -> bool:
        """Whether nothing is left to do for this step: it has been validated, or it won't be."""
        return not self.validation_due

    @property
    def is_at_epoch_end(self) -> bool:
        return self.epoch_ending

    def has_logged(self, step: int, *, is_validation: bool) -> bool:
        """Whether such a row of metrics was written before this point, and so won't be written again."""
        return step < self.step or (step == self.step and (self.is_validated or not is_validation))
