"""The LightningModule.

DDP averages the gradients of the encoder and of copying. It can't average row-sparse gradients, so the input and the
head exchange their own: see `sparse/exchange.py` and `sparse/replicated.py`.

`progress` changes only in an optimizer step, so a checkpoint taken at any moment describes the end of a step.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lmtrain.config.schema import Config
from lmtrain.config.stored import continued_from_checkpoint
from lmtrain.data.cache.token_files import Text
from lmtrain.data.seen.share import Seen, seen_by
from lmtrain.encoders.base import State
from lmtrain.inference.evaluation import Evaluation
from lmtrain.inference.evaluator import Evaluator, score_spans
from lmtrain.model.contracts import check_components, user_components
from lmtrain.model.language_model import LanguageModel, wants_sharding
from lmtrain.runtime import ranks
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import require_finite
from lmtrain.storage.checkpoint import Checkpoint, run_entries
from lmtrain.storage.progress import Progress
from lmtrain.storage.run_state import RunState
from lmtrain.training import lightning_internals, resuming
from lmtrain.training.initial_model import compile_for_training, empty_model, new_model
from lmtrain.training.loading.datamodule import TextDataModule
from lmtrain.training.loading.loader import EvaluationBatch, TrainingBatch
from lmtrain.training.loading.text import open_initial_model
from lmtrain.training.optimization.optimizer import RunOptimizer
from lmtrain.training.optimization.schedule import Limits, Schedule
from lmtrain.training.plugins.strategy import reduce_repeatably
from lmtrain.training.refusals import check_sharded_saving, check_trainer
from lmtrain.training.step.steps import Steps, steps_ahead

if TYPE_CHECKING:
    from lmtrain.training.deciding import DecidedRun
    from lmtrain.training.ranks.encoder_shards import EncoderShards


class LanguageModelModule(LightningModule):
    """Trains the config's model on `data`. The Trainer decides on devices, precision, accumulation and limits."""

    model: LanguageModel
    schedule: Schedule
    steps: Steps | None = None  # during training
    shards: "EncoderShards | None" = None

    def __init__(self, config: Config, data: TextDataModule, *, _decided: "DecidedRun | None" = None) -> None:
        super().__init__()
        self.data = data
        self.config = config
        self._saved = _decided and _decided.checkpoint  # until it is loaded
        self._schedule = _decided and _decided.schedule
        self._carried: State = ()  # the encoder's state that training starts from
        self.evaluation: Evaluation | None = None  # the latest one
        self.anchor = nn.Parameter(torch.zeros(()))  # DDP refuses a module with nothing to reduce, such as CBOW
        self._resumed: RunState | None = None  # that of the checkpoint, until the next batch
        # The architecture whose components have been checked. In one process, `fit` does that in its plan.
        self._checked = config.architecture if _decided and ranks.place() == ranks.ALONE else None
        self.save_hyperparameters({"lmtrain": config.to_dict()})
        if not wants_sharding(config.architecture):  # shards can be made only once the Trainer has started its ranks
            self.configure_model()

    @cached_property
    def run(self) -> RunState:
        """Made once the text has been read. Loading a checkpoint fills it in."""
        return self._new_run_state()

    def _new_run_state(self) -> RunState:
        data = self.data
        config = replace(self.config, data=replace(self.config.data, documents=data.documents))
        return RunState(config, data.prepared.vocabulary, data.fingerprint, data.origin, data.prepared.learned)

    def setup(self, stage: str) -> None:
        shards_something = wants_sharding(self.config.architecture) or self.config.trainer.shard_encoder
        check_trainer(self.trainer, self.data, shards_something)
        lightning_internals.set_logging_rank(self.trainer)
        if stage == "fit" and self.trainer.global_step == 0:
            # A new Trainer starts a new run from these weights. A checkpoint, if there is one, is loaded after this.
            self.run.progress = Progress()
            self._carried = ()
            self._resumed = None
            self.steps = None

    def configure_model(self) -> None:
        if not hasattr(self, "model"):
            self._build_model()
        trainer = lightning_internals.attached_trainer(self)
        if trainer and trainer.state.fn == "fit":
            self._check_components(trainer.strategy.root_device)
        if self.config.trainer.shard_encoder and not self.shards and trainer and trainer.world_size > 1:
            from lmtrain.training.ranks.encoder_shards import EncoderShards  # FSDP takes a second to import

            self.shards = EncoderShards(self.model.encoder, self.trainer.strategy.root_device)
        has_gradients = any(param.requires_grad for param in self.model.encoder.parameters())
        self.anchor.requires_grad_(self.shards is not None or not has_gradients)

    def _check_components(self, device: torch.device) -> None:
        architecture = self.config.architecture
        if architecture != self._checked and (sections := user_components(architecture)):
            with ranks.together():
                check_components(self.model, architecture, self.data.corpus, device, sections)
            self._checked = architecture

    def _build_model(self) -> None:
        config = self.config
        if self._saved:
            self.model = empty_model(config.architecture, self._saved, self.data.corpus)
        else:
            self.model = new_model(config.architecture, config.run, self.data.corpus, open_initial_model(config))

    def configure_optimizers(self) -> RunOptimizer:
        step_tokens = self.config.data.batch_size * self.config.data.seq_len * self.trainer.accumulate_grad_batches
        chunks = self.shards.chunks if self.shards else None
        in_bf16 = self.trainer.precision == "bf16-mixed"
        return RunOptimizer(self.model, self.config.optim, step_tokens, chunks, in_bf16=in_bf16)

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """DDP looks for this attribute. It needs every alias of a tied parameter."""
        tensors = *self.model.named_parameters(remove_duplicate=False), *self.model.named_buffers()
        reduced = ("pointer.",) if self.shards else ("encoder.", "pointer.")
        return [f"model.{name}" for name, _ in tensors if not name.startswith(reduced)]

    def forward(self, inputs: Tensor, state: State = ()) -> tuple[Tensor, State]:
        return self.model(inputs, state)

    # Training

    def on_fit_start(self) -> None:
        if self.config.trainer.compile:
            compile_for_training(self.model.encoder)
        reduce_repeatably(self.trainer.strategy.model)

    def on_train_start(self) -> None:
        trainer = self.trainer
        self.schedule = self._schedule or self._schedule_of_trainer()
        self.steps = Steps(trainer, self.model, self.schedule, self.run.progress, self.config.run.seed, self.carried)
        if self.shards:
            self.steps.after_gradients = self.shards.hand_over
        has_own_loss = type(self).training_step is LanguageModelModule.training_step
        if self.config.trainer.compile and has_own_loss and self.steps.capture():
            say("whole batches are replayed from a CUDA graph")
        if self._resumed is not None:
            self._close_window()  # a callback may have saved before `on_train_batch_end` did this
            if self._schedule is None:  # `fit` has checked its own
                resuming.check_schedule(self._resumed, self.config, self.schedule, self.data.batches_per_epoch)
            resuming.on_resumed(trainer, self.run.progress, self._resumed.settings, self._trainer_settings())

    def _schedule_of_trainer(self) -> Schedule:
        trainer = self.trainer
        batches = trainer.num_training_batches
        steps, epochs = (limit if limit and limit > 0 else None for limit in (trainer.max_steps, trainer.max_epochs))
        per_epoch = self.data.batches_per_epoch if batches == float("inf") else int(batches)
        return Schedule(self.config.optim, Limits(steps, epochs), trainer.accumulate_grad_batches, per_epoch)

    def on_train_batch_start(self, batch: TrainingBatch, batch_idx: int) -> None:
        self.batch_started = time.monotonic()  # after the callbacks, one of which may have saved a checkpoint
        if self._resumed is not None:
            lightning_internals.set_logged_steps(self.trainer, self.run.progress.step)
            self._resumed = None
        self._steps().begin(batch)

    def training_step(self, item: TrainingBatch, batch_idx: int) -> Tensor:
        loss = self._steps().forward(item)
        return loss + 0 * self.anchor if self.anchor.requires_grad else loss

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Any) -> None:
        if self._steps().microbatches == 1:  # else `Steps.begin` has done it, before the first of them
            super().optimizer_zero_grad(epoch, batch_idx, optimizer)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        steps = self._steps()
        if not steps.was_captured:
            super().backward(loss if steps.microbatches == 1 else loss / steps.microbatches, *args, **kwargs)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        steps = self._steps()

        def closure() -> Any:
            loss = optimizer_closure()
            steps.finish_gradients()
            return loss

        optimizer.step(closure=closure)
        self._count_step(epoch, steps.close())
        steps.settle(but=steps_ahead(self.device))

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """The Trainer's `gradient_clip_val` replaces `optim.clip`. Lightning's own clipping fails on sparse rows."""
        limit = self.config.optim.clip if gradient_clip_val is None else gradient_clip_val
        if not isinstance(optimizer, RunOptimizer):  # a subclass has configured another one
            self.clip_gradients(optimizer, limit, gradient_clip_algorithm)
        elif limit and gradient_clip_algorithm == "value":
            optimizer.clip_values(limit)
        else:
            optimizer.clip_norm(limit)

    def on_train_batch_end(self, outputs: Any, batch: TrainingBatch, batch_idx: int) -> None:
        progress = self.run.progress
        is_first_or_last = progress.step in (1, self.trainer.max_steps) or progress.is_at_epoch_end
        if self.writes_row() or (is_first_or_last and not self._steps().is_accumulating):
            self.read_losses()
            self.log_number("train/loss", progress.window_loss / progress.window_tokens, prog_bar=True)
            self.log_number("train/lr", self.config.optim.lr * self._steps().last_rate_factor)
            self.log_number("tokens", progress.tokens)
            if progress.window_steps:
                self.log_number("train/grad_norm", progress.window_norm / progress.window_steps)
                self.log_number("train/clipped", progress.window_clipped / progress.window_steps)
        self._close_window()

    def on_train_epoch_end(self) -> None:
        self.run.progress.finish_epoch()

    def on_train_end(self) -> None:
        self.read_losses()
        self._carried = self.carried
        self.steps = None

    def end_sooner(self, first: int, last: int) -> None:
        self.schedule.end_sooner(first, last)
        self._steps().set_rates()

    def seen(self, text: Text) -> Seen | None:
        return seen_by(self.run.learned, text.excerpt)

    @property
    def is_validating_own_text(self) -> bool:
        """False in a sanity check, and for another datamodule's text. Only this counts towards the best model."""
        return self.trainer.datamodule is self.data and not self.trainer.sanity_checking  # type: ignore[attr-defined]

    def writes_row(self) -> bool:
        """Whether the loggers get the metrics of the batch that just ended."""
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_round = every > 0 and self.run.progress.step % every == 0
        return not self._steps().is_accumulating and (self.trainer.should_stop or is_round)

    def log_number(self, name: str, value: float, **options: Any) -> None:
        """`log` in float64, which keeps a perplexity exact. In evaluation, all ranks log the same value."""
        if self.trainer.training:
            self.log(name, torch.tensor(value, dtype=torch.float64), **options)
        else:
            tensor = torch.tensor(value, dtype=torch.float64, device=self.device)
            self.log(name, tensor, sync_dist=True, reduce_fx="max", **options)

    def read_losses(self) -> None:
        """Adds the latest steps' losses to `progress`. All ranks must call it."""
        if self.steps:
            self.steps.add_to(self.run.progress)

    @property
    def carried(self) -> State:
        """The encoder's state after the last optimizer step."""
        return self.steps.carried if self.steps else self._carried

    def _steps(self) -> Steps:
        assert self.steps is not None
        return self.steps

    def _close_window(self) -> None:
        if self.writes_row():
            self.run.progress.reset_window()

    def _count_step(self, epoch: int, items: Sequence[TrainingBatch]) -> None:
        last = items[-1]
        tokens = sum(item.tokens for item in items)
        is_last = self.trainer.is_last_batch
        self.run.progress.finish_step(len(items), tokens, epoch, last.number + 1, last.position, is_last=is_last)
        for record in (item.record for item in items if item.record):
            self.run.add_learned(record)

    # Evaluation

    def on_validation_model_eval(self) -> None:
        if self.steps:
            self.steps.settle()  # while a step can still be taken again
        super().on_validation_model_eval()

    def validation_step(self, batch: EvaluationBatch, batch_idx: int) -> None:
        if batch_idx == 0:
            self._evaluator = Evaluator(self.model, batch.text)
        self._evaluator.add(batch.spans)

    def test_step(self, batch: EvaluationBatch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: EvaluationBatch, batch_idx: int) -> dict[str, Tensor]:
        """The `positions` in the text that this rank scored, their `tokens`, and the exact `log_probs` of those."""
        positions, log_probs = score_spans(self.model, batch.text, batch.spans)
        tokens = batch.text.tokens[positions].astype(np.int64)
        return {"positions": torch.from_numpy(positions), "tokens": torch.from_numpy(tokens), "log_probs": log_probs}

    def on_validation_epoch_end(self) -> None:
        evaluation, scores = self._log_evaluation("val")
        if self.is_validating_own_text:
            self.run.progress.record_validation(evaluation.nll, scores)
            self.log_number("tokens", self.run.progress.tokens)
            self.data.check_stream(self.run.learned[-1])

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def _log_evaluation(self, prefix: str) -> tuple[Evaluation, dict[str, float]]:
        evaluation = self._evaluator.result(self.seen)
        del self._evaluator
        scores = evaluation.metrics(prefix)
        if self.trainer.state.fn == "fit":
            self.read_losses()
            require_finite("validation score", scores.get("val/ppl", evaluation.nll), self.run.progress.step)
        for name, value in scores.items():
            self.log_number(name, value, prog_bar=name == "val/ppl")
        if not self.trainer.sanity_checking:
            self.evaluation = evaluation
        return evaluation, scores

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.read_losses()
        weights: dict[str, Tensor] = dict(self.model.named_parameters())
        sharded_rows = self.model.sharded_rows()
        if self.shards:
            sharded_rows |= self.shards.rows()
            weights = {name: self.shards.own(param) for name, param in weights.items()}
            checkpoint["state_dict"] = {name: self.shards.own(each) for name, each in checkpoint["state_dict"].items()}
        if sharded_rows:
            check_sharded_saving(self.trainer)
            if "optimizer_states" in checkpoint:  # a step may just have been taken again
                checkpoint["optimizer_states"] = [optimizer.state_dict() for optimizer in self.trainer.optimizers]
        resuming.require_finite_weights(weights, self.run.progress.step)
        self.run.carried = ranks.gather_objects([part.cpu().contiguous() for part in self.carried])
        self.run.settings = self._trainer_settings()
        checkpoint |= run_entries(self.run, sharded_rows)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.configure_model()
        trainer = lightning_internals.attached_trainer(self)
        is_fitting = trainer is not None and trainer.state.fn == "fit"
        saved = Checkpoint.from_stored(checkpoint, Path((trainer and trainer.ckpt_path) or "the checkpoint"))
        self._take_over(saved, is_fitting)
        resuming.place_weights(checkpoint, saved, self.model, self.shards, is_fitting=is_fitting)
        if is_fitting:
            resuming.place_counters(checkpoint, self.run.progress, self.data.batches_per_epoch)
            carried = resuming.own_encoder_state(saved.run.carried, self.config.data)
            self._carried = tuple(part.to(self.trainer.strategy.root_device, copy=True) for part in carried)
        self._resumed = saved.run if is_fitting else None
        self.steps = None

    def _take_over(self, saved: Checkpoint, is_fitting: bool) -> None:
        """Makes the saved run this one. `lmtrain fit` has built the module for it, but a user's program hasn't."""
        if self._saved is None:
            built_for = self._built_for()
            if is_fitting:
                self.config = continued_from_checkpoint(self.config, saved.config, saved.path)
                self.data.continue_run(self.config, saved)
            else:
                self.data.read_as(saved)
            if built_for != self._built_for():
                self.model = empty_model(self.config.architecture, saved, self.data.corpus)
                self.shards = None
                self.configure_model()
        self._saved = None
        self.run = self._new_run_state()
        self.run.progress = saved.run.progress
        self.run.learned = saved.run.learned or self.run.learned
        if is_fitting:
            self.run.add_learned(self.data.prepared.record)

    def _built_for(self) -> tuple[object, ...]:
        return self.config.architecture, self.data.prepared.vocabulary.to_json(), self.data.documents

    def _trainer_settings(self) -> dict[str, Any]:
        """What changes the course of a run, and is the Trainer's to set."""
        if not hasattr(self, "schedule"):
            return self._resumed.settings if self._resumed else {}
        trainer = self.trainer
        return {
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "precision": trainer.precision,
            "gradient_clip_val": trainer.gradient_clip_val,
            "limit_train_batches": trainer.limit_train_batches,
            resuming.DECAY_END: self.schedule.decay_steps,
        }
