"""A run's steps: those being accumulated, and those that a GPU has yet to finish.

All random draws are seeded from the batch's number, so a checkpoint needs no generator state, and a step can be taken
again. The host reads a GPU's loss and gradient norm a few steps late, so that it never waits for the step that it has
just queued. The GPU itself skips a step whose norm isn't finite. If a sharded table's exchange had too few slots, that
step and those after it are then taken again. Otherwise the run ends with an error.

A batch's microbatches are accumulated as a step's batches are. Lightning sees only the last, and `begin` runs the
others. Each is treated like one more rank: it has its own dropout and its own rows of the state, and shares the
negatives.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor

from lmtrain.encoders.base import State
from lmtrain.model.language_model import LanguageModel
from lmtrain.runtime import ranks
from lmtrain.runtime.errors import require_finite
from lmtrain.runtime.transfer import STEPS_AHEAD, Download
from lmtrain.sparse import persistent
from lmtrain.sparse.exchange import Capacities
from lmtrain.sparse.replicated import average_gradients
from lmtrain.storage.progress import Progress
from lmtrain.training.loading.loader import TrainingBatch
from lmtrain.training.optimization.optimizer import RunOptimizer
from lmtrain.training.optimization.schedule import Schedule
from lmtrain.training.step.capture import CapturedStep, can_capture

_ENCODER_DRAWS, _HEAD_DRAWS = 0, 1


class _Accumulated(NamedTuple):
    item: TrainingBatch
    loss: Tensor
    state: State  # the encoder's, after it


class _Queued(NamedTuple):
    """A step whose results the host hasn't read yet."""

    step: int  # how many came before it
    first_batch: int
    tokens: int  # before it
    items: Sequence[TrainingBatch]
    carried: State  # before it
    loss: Download
    squares: Download | None


def steps_ahead(device: torch.device) -> int:
    return 0 if device.type == "cpu" else STEPS_AHEAD


class Steps:
    """Made when training starts, from where the run stands."""

    def __init__(
        self, trainer: Trainer, model: LanguageModel, schedule: Schedule, progress: Progress, seed: int, carried: State
    ) -> None:
        self._trainer = trainer
        self._model = model
        self._schedule = schedule
        self._run_seed = seed
        self._step = progress.step
        self._first_batch = progress.batches  # of the unfinished step
        self._tokens = progress.tokens
        self.carried = carried  # the encoder's state after the last step
        self.was_captured = False  # the batch that is under way has already updated the weights
        self.microbatches = 1  # in that batch
        self.last_rate_factor = 1.0  # of the last step
        self.after_gradients: Callable[[], None] = lambda: None
        self._batches: list[_Accumulated] = []  # of the unfinished step
        self._parts: list[_Accumulated] = []  # the microbatches so far of the unfinished batch
        self._queued: deque[_Queued] = deque()
        self._losses: list[float] = []  # this rank's, of the latest steps that have been read
        self._norms: list[tuple[float, bool]] = []  # of those steps, with whether they were clipped
        self._captured: CapturedStep | None = None
        self._capacities: Capacities | None = None
        sharded = {model.get_parameter(name) for name in model.sharded_names()}
        own = dict.fromkeys([*model.embedding.parameters(), *model.head.parameters()])
        self._replicated = [param for param in own if param.requires_grad and param not in sharded]
        # A subclass of the module may have configured another optimizer.
        self._optimizer = next((each for each in trainer.optimizers if isinstance(each, RunOptimizer)), None)
        if self._optimizer is not None:
            if exchanges := model.exchanges():
                self._optimizer.capacities = self._capacities = Capacities(exchanges, model.device)
            if self._optimizer.steps_on_device():  # replicated rows must first be exchanged, as COO tensors
                persistent.write_directly(own if ranks.place() == ranks.ALONE else sharded)
        self.set_rates()

    @property
    def is_accumulating(self) -> bool:
        return bool(self._batches)

    @property
    def is_mid_batch(self) -> bool:
        return bool(self._parts)

    def capture(self) -> bool:
        """Replays the steps from a CUDA graph if they allow it, and returns whether they do."""
        trainer = self._trainer
        model = self._model
        optimizer = self._optimizer
        module: Any = trainer.lightning_module
        if module.config.data.mode != "continuous":  # only a batch that carries on from the one before is replayed
            return False
        is_plain = trainer.world_size == trainer.accumulate_grad_batches == 1 and trainer.precision != "16-mixed"
        is_plain &= trainer.gradient_clip_algorithm != "value"
        is_plain &= (module.config.trainer.microbatch_size or math.inf) >= module.config.data.batch_size
        if is_plain and can_capture(model.device) and model.is_capturable and optimizer and optimizer.steps_on_device():
            self._captured = CapturedStep(model, optimizer)
        return self._captured is not None

    def begin(self, item: TrainingBatch) -> None:
        """Accumulates the gradients of all microbatches but the last."""
        self.microbatches = len(item.earlier) + 1
        if item.earlier and not self._batches:
            for optimizer in self._trainer.optimizers:
                optimizer.zero_grad()
        for batch in item.earlier:
            self._add_gradients(item._replace(batch=batch), reduces=False)

    def forward(self, item: TrainingBatch) -> Tensor:
        """The loss to backpropagate, of the batch's next microbatch."""
        inputs, targets, context = item.batch
        place = ranks.place()
        number = self._first_batch + len(self._batches)
        carried = self._batches[-1].state if self._batches else self.carried
        carried = carried if item.continues else ()
        part = len(self._parts)
        if item.earlier:
            rows = self._rows(item, part) or range(1)
            carried = tuple(tensor[rows.start : rows.stop] for tensor in carried)
        captured = self._captured
        self._seed(number, _ENCODER_DRAWS, place.rank, *([part] if part else []))
        self.was_captured = captured is not None and captured.takes(item.batch, carried) and item.continues
        if captured is not None and self.was_captured:
            loss, carried = captured(item.batch, carried)
        else:
            with self._capacities.fixed() if self._capacities else nullcontext():
                positions, carried = self._model.read(inputs, context, carried)
                if captured is None:  # a graph can't be seeded again halfway
                    self._seed(number, _HEAD_DRAWS)  # alike on all ranks, so negatives don't depend on their number
                loss = positions.loss(targets)
        self._parts.append(_Accumulated(item, loss.detach(), carried))
        if part == len(item.earlier):
            self._finish_batch(item)
        # The module divides by the microbatches, Lightning by the batches in a step, and DDP by the ranks.
        # `finish_gradients` corrects the assumption that every batch of the step has as many tokens as its first.
        first = self._batches[0].item if self._batches else item
        return loss * (place.world * self.microbatches / first.tokens)

    def _rows(self, item: TrainingBatch, part: int) -> range:
        """A microbatch's sequences among the rank's. One that has none reads the first without scoring it."""
        return range(item.sequences)[ranks.Place(part, self.microbatches).share(item.sequences)]

    def _finish_batch(self, item: TrainingBatch) -> None:
        _, losses, states = zip(*self._parts, strict=True)
        self._parts = []
        state = states[0]
        if item.earlier:
            own = (each for part, each in enumerate(states) if self._rows(item, part))
            state = tuple(map(torch.cat, zip(*own, strict=True)))
        self._batches.append(_Accumulated(item, sum(losses[1:], losses[0]), state))

    def finish_gradients(self) -> None:
        """Makes the gradients the mean over the step's tokens, on all ranks."""
        if ranks.place() != ranks.ALONE:
            average_gradients(self._replicated, in_bf16=bool(self._optimizer and self._optimizer.in_bf16))
        tokens = [item.tokens for item, *_ in self._batches]
        if (factor := tokens[0] * self._trainer.accumulate_grad_batches / sum(tokens)) != 1:
            for gradient in (param.grad for param in self._model.parameters() if param.grad is not None):
                gradient.mul_(factor)
        self.after_gradients()

    def close(self) -> Sequence[TrainingBatch]:
        """After the optimizer's step. Returns its batches."""
        items, losses, states = zip(*self._batches, strict=True)
        self._batches = []
        loss = Download(sum(losses[1:], losses[0]))
        squares = self._optimizer.squares if self._optimizer else None
        self._queued.append(_Queued(self._step, self._first_batch, self._tokens, items, self.carried, loss, squares))
        self.last_rate_factor = self._schedule.rate_factor(self._step, self._tokens)
        self._tokens += sum(item.tokens for item in items)
        self._step += 1
        self._first_batch += len(items)
        self.carried = states[-1]
        self.set_rates()
        return items

    def settle(self, but: int = 0) -> None:
        """Reads all steps `but` the latest few. All ranks must call it."""
        while len(self._queued) > but:
            oldest = self._queued[0]
            squares = oldest.squares.sum() if oldest.squares else 0.0
            if not math.isfinite(squares) and self._capacities and self._capacities.grow():
                self._take_again()
                continue
            self._losses.append(self._queued.popleft().loss.sum())
            if not math.isfinite(squares):
                self._losses_of_all_ranks()  # a loss that isn't finite is the likelier cause
                require_finite("gradient", squares, oldest.step)
            if oldest.squares and self._optimizer:
                norm = math.sqrt(squares)
                self._norms.append((norm, norm > (self._optimizer.max_grad_norm or math.inf)))

    def add_to(self, progress: Progress) -> None:
        """The losses and gradient norms of the steps since the last call. All ranks must call it."""
        self.settle()
        for loss in self._losses_of_all_ranks():
            progress.window_loss += loss
        for norm, was_clipped in self._norms:
            progress.window_norm += norm
            progress.window_clipped += was_clipped
            progress.window_steps += 1
        self._norms = []

    def _losses_of_all_ranks(self) -> list[float]:
        own, self._losses = self._losses, []
        losses = [sum(each) for each in zip(*ranks.gather_objects(own), strict=True)]
        for step, loss in enumerate(losses, self._step - len(self._queued) - len(own)):
            require_finite("loss", loss, step)
        return losses

    def _take_again(self) -> None:
        """The oldest queued step was skipped, and so was all that came after it."""
        optimizer = self._optimizer
        assert optimizer is not None
        skipped = list(self._queued)
        unfinished = [each.item for each in self._batches]
        self._queued = deque()
        self._batches = []
        self._step = skipped[0].step
        self._first_batch = skipped[0].first_batch
        self._tokens = skipped[0].tokens
        self.carried = skipped[0].carried
        optimizer.confirm_steps()
        self.set_rates()
        trainer = self._trainer
        module = trainer.lightning_module
        for each in skipped:
            self._accumulate(each.items, is_whole=True)
            self.finish_gradients()
            module.configure_gradient_clipping(optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
            optimizer.step()
            self.close()
        self._accumulate(unfinished, is_whole=False)

    def _accumulate(self, items: Sequence[TrainingBatch], is_whole: bool) -> None:
        self._model.zero_grad()
        for count, item in enumerate(items, 1):
            self.begin(item)
            self._add_gradients(item, reduces=is_whole and count == len(items))

    def _add_gradients(self, item: TrainingBatch, *, reduces: bool) -> None:
        """Both passes, as Lightning's loop runs them. Only if it `reduces` does DDP average what has accumulated."""
        trainer = self._trainer
        strategy = trainer.strategy
        unreduced: AbstractContextManager[None] = nullcontext()
        if isinstance(strategy, ParallelStrategy) and not reduces:
            unreduced = strategy.block_backward_sync()
        with torch.enable_grad(), unreduced:
            output: Any = strategy.training_step(item, item.number)
            loss = output["loss"] if isinstance(output, dict) else output
            strategy.backward(loss / trainer.accumulate_grad_batches, trainer.optimizers[0])

    def set_rates(self) -> None:
        if self._optimizer is not None:
            self._optimizer.scale_rates(self._schedule.rate_factor(self._step, self._tokens))

    def _seed(self, *key: int) -> None:
        seed = int(np.random.SeedSequence([self._run_seed, *key]).generate_state(1, np.uint64)[0])
        torch.default_generator.manual_seed(seed)
        if self._model.device.type == "cuda":
            torch.cuda.manual_seed(seed)
