"""A run's folder: its lock, its config and its checkpoints."""

import math
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lmtrain.config.loader import load_config
from lmtrain.config.schema import Config
from lmtrain.runtime import ranks
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import write_text
from lmtrain.storage.checkpoint import checkpoint_path, checkpoints_in, newest_checkpoint
from lmtrain.storage.folders import adopt_best, prune, repair
from lmtrain.storage.run import require_own_folder, write_facts
from lmtrain.storage.run_state import Progress, require_same_run
from lmtrain.training.checkpoint_io import AtomicCheckpointIO, BackgroundWriter, InBackground
from lmtrain.training.jsonl_logger import drop_rows_after, validation_losses


class RunFolder(Checkpoint):
    """Keeps `run.dir` as `lmtrain fit` does, and saves as the config's `checkpoint` section says.

    It saves just before a batch. By then the last step has been logged and validated, and every callback has seen it.
    With `AtomicCheckpointIO`, those checkpoints are written in the background.
    """

    def __init__(self, config: Config) -> None:
        self._config, self.path = config, Path(config.run.dir).expanduser()
        self._lock: FileLock | None = None
        self._saved: tuple[int, bool] | None = None  # the last checkpoint's step, and whether it awaited a validation
        self._saved_at, self._writer, self._is_writing = time.monotonic(), BackgroundWriter(), False
        self._best: tuple[float, int | None] = math.inf, None  # the loss and the step that `best.ckpt` stands for
        require_own_folder(self.path)

    def latest(self) -> Path | None:
        """The newest checkpoint that is whole, to pass as `ckpt_path`. None if the run has none yet."""
        checkpoint = newest_checkpoint(self.path)
        return checkpoint.path if checkpoint else None

    def lock(self) -> None:
        """Also checks the config. The lock belongs to the process, so the kernel frees it when a job is killed."""
        if self._lock is None:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                (lock := FileLock(self.path / ".lock")).acquire(blocking=False)
            except Timeout:
                raise InputError(f"another job is writing to {self.path}. Stop it, or choose another run.dir") from None
            self._lock = lock
        if (self.path / "config.yaml").exists():
            require_same_run(load_config(str(self.path / "config.yaml")), self._config, self.path)
        adopt_best(self.path)

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def repair(self, progress: Progress) -> None:
        """Sets damaged checkpoints aside, and points `best.ckpt` to the best of the others. For the first rank."""
        drop_rows_after(self.path, progress)
        losses = validation_losses(self.path) | ({progress.best_step: progress.best_nll} if progress.best_step else {})
        step = repair(self.path, progress.step, losses)
        self._best = math.inf if step is None else losses[step], step

    def save(self, trainer: Trainer, *, background: bool = False) -> None:
        """All ranks must call this. It writes nothing if the run hasn't moved since the last checkpoint."""
        progress = _progress(trainer)
        if is_new := self._saved != (progress.step, progress.validation_due):
            self._finish_writing()
            path = checkpoint_path(self.path, progress.step)
            then = partial(prune, self.path, self._config.checkpoint.keep, self._best[1])
            self._is_writing = background and isinstance(trainer.strategy.checkpoint_io, AtomicCheckpointIO)
            options = InBackground(self._writer, then) if self._is_writing else None
            trainer.save_checkpoint(path, weights_only=False, storage_options=options)
            with ranks.together():
                if trainer.is_global_zero and not options:
                    then()
        if not (background or is_new):
            self._finish_writing()
        self._saved, self._saved_at = (progress.step, progress.validation_due), time.monotonic()

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._owns_lock, progress = self._lock is None, pl_module.run.progress
        with ranks.together():
            if trainer.is_global_zero:
                self.lock()
                self._begin(pl_module)
        is_saved = checkpoint_path(self.path, progress.step).exists()
        is_saved, self._best = ranks.gather_objects((is_saved, self._best))[0]
        self._saved = (progress.step, progress.validation_due) if is_saved else None
        self._saved_at, self._poll = time.monotonic(), ranks.Poll()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        progress, options = _progress(trainer), self._config.checkpoint
        is_late = time.monotonic() - self._saved_at > 60 * (options.every_minutes or float("inf"))
        is_round = options.every_steps and progress.step % options.every_steps == 0
        late_ranks, writing_ranks = self._poll.sums([is_late, self._writer.is_writing]) or (0, 1)
        if not writing_ranks:
            self._finish_writing()  # so that a full disk stops the run now, and not at the next save
        if late_ranks or (progress.step and is_round) or self._best[1] == progress.step:
            self.save(trainer, background=options.background)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        is_own_text = trainer.datamodule is pl_module.data  # type: ignore[attr-defined]
        if is_own_text and not trainer.sanity_checking and pl_module.evaluation.nll < self._best[0]:
            self._best = pl_module.evaluation.nll, pl_module.run.progress.step

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.save(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if getattr(self, "_owns_lock", False):
            self.unlock()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        with suppress(OSError, RuntimeError):  # `exception` came first, and is the one to report
            self._writer.wait()
        self.on_fit_end(trainer, pl_module)

    def _finish_writing(self) -> None:
        if self._is_writing:
            self._is_writing = False
            with ranks.together():
                self._writer.wait()

    def _begin(self, module: Any) -> None:
        step, prepared = module.run.progress.step, module.data.prepared
        later = [path for number, path in checkpoints_in(self.path).items() if number > step]
        if later and (latest := self.latest()) in later:
            raise InputError(f"{latest} is ahead of this run: pass ckpt_path=folder.latest(), or change run.dir")
        write_facts(self.path, prepared, module.model.parameter_count())  # first, since it marks the folder as a run's
        self.repair(module.run.progress)
        config = yaml.safe_dump(self._config.to_dict(), sort_keys=False, allow_unicode=True)
        write_text(self.path / "config.yaml", config)
        write_text(self.path / "vocab.json", prepared.vocabulary.to_json())


def _progress(trainer: Trainer) -> Progress:
    module: Any = trainer.lightning_module
    return module.run.progress
