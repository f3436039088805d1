"""Keeping a run's config and checkpoints in its folder."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lmtrain.config.request import Request
from lmtrain.config.schema import KEYS_FREE_ON_RESUME, Config
from lmtrain.config.stored import CONFIG_FILE, config_of_run, continued
from lmtrain.runtime import ranks
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import write_text
from lmtrain.storage.checkpoint import checkpoint_path, checkpoints_in, newest_checkpoint
from lmtrain.storage.folder_lock import FolderLock
from lmtrain.storage.folders import prune, repair
from lmtrain.storage.progress import Progress
from lmtrain.storage.run import require_own_folder, write_facts
from lmtrain.training.loggers.jsonl_logger import drop_rows_after, validation_losses
from lmtrain.training.module import LanguageModelModule
from lmtrain.training.plugins.checkpoint_io import AtomicCheckpointIO, BackgroundWriter, InBackground

_WAITING_SHARE = 0.01  # of the run's time, for which a best model may wait its turn to be written
_WAITING_SECONDS = 1.0  # beyond that share


class _Best(NamedTuple):
    """What `best.ckpt` stands for."""

    loss: float = math.inf
    step: int | None = None


class RunFolder(Checkpoint):
    """Keeps `run.dir` as `lmtrain fit` does, and saves as the config's `checkpoint` section says.

    It saves just before a batch. By then the last step has been logged and validated, and every callback has seen it.
    With `AtomicCheckpointIO`, those checkpoints are written in the background. If the disk is still busy, a best model
    waits in memory, where a better one replaces it. It is written before any later checkpoint, so it is never lost.
    """

    def __init__(self, config: Config, *, _lock: FolderLock | None = None) -> None:
        self.path = Path(config.run.dir).expanduser()
        self._config = config
        self._lock = _lock or FolderLock(self.path)
        self._owns_lock = _lock is None
        self._saved: tuple[int, bool] | None = None  # the last checkpoint's `_save_point`
        self._saved_at = time.monotonic()
        self._writer = BackgroundWriter()
        self._is_writing = False  # on some rank, as far as all ranks know
        self._writing_since = 0.0
        self._is_queued = False
        self._best = _Best()
        require_own_folder(self.path)

    def latest(self) -> Path | None:
        """The newest checkpoint that is whole, to pass as `ckpt_path`. None if the run has none yet."""
        checkpoint = newest_checkpoint(self.path)
        return checkpoint.path if checkpoint else None

    def repair(self, progress: Progress) -> None:
        """Sets damaged checkpoints aside, and points `best.ckpt` to the best of the others. For the first rank."""
        drop_rows_after(self.path, progress)
        losses = validation_losses(self.path)
        if progress.best_step is not None:
            losses[progress.best_step] = progress.best_nll
        step = repair(self.path, progress.step, losses)
        self._best = _Best() if step is None else _Best(losses[step], step)

    def save(self, trainer: Trainer) -> None:
        """Returns once the checkpoint is on disk. All ranks must call this."""
        if self._is_new(trainer):
            self._finish_writing(trainer)
            trainer.save_checkpoint(self._next_path(trainer), weights_only=False)
            with ranks.together():
                if trainer.is_global_zero:
                    self._pruning()()
            self._mark_saved(trainer)
        else:
            self._finish_writing()

    def _save_in_background(self, trainer: Trainer, *, may_queue: bool) -> None:
        if may_queue:
            self._wait_briefly()
        else:
            self._finish_writing(trainer)
        options = InBackground(self._writer, self._pruning())
        trainer.save_checkpoint(self._next_path(trainer), weights_only=False, storage_options=options)
        self._is_queued = True
        if not self._is_writing:
            self._start_writing()
        self._mark_saved(trainer)

    def _is_new(self, trainer: Trainer) -> bool:
        return self._saved != _save_point(_progress(trainer))

    def _mark_saved(self, trainer: Trainer) -> None:
        self._saved = _save_point(_progress(trainer))
        self._saved_at = time.monotonic()

    def _next_path(self, trainer: Trainer) -> Path:
        return checkpoint_path(self.path, _progress(trainer).step)

    def _pruning(self) -> Callable[[], None]:
        return partial(prune, self.path, self._config.checkpoint.keep, self._best.step)

    def on_fit_start(self, trainer: Trainer, pl_module: LanguageModelModule) -> None:
        progress = pl_module.run.progress
        with ranks.together():
            if trainer.is_global_zero:
                self._lock.acquire()
                self._begin(pl_module)
        is_saved = checkpoint_path(self.path, progress.step).exists()
        is_saved, self._best, options = ranks.gather_objects((is_saved, self._best, self._config.checkpoint))[0]
        self._config = replace(self._config, checkpoint=options)
        self._saved = _save_point(progress) if is_saved else None
        self._saved_at = self._started_at = time.monotonic()
        self._waited = 0.0
        self._poll = ranks.RateLimitedSum()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LanguageModelModule, *_: object) -> None:
        step = pl_module.run.progress.step
        options = self._config.checkpoint
        is_late = time.monotonic() - self._saved_at > 60 * (options.every_minutes or math.inf)
        late_ranks, writing_ranks = self._poll.sums([is_late, self._writer.is_writing]) or (0, 1)
        if not writing_ranks:
            self._wait()  # so that a full disk stops the run now, and not at the next save
            self._start_writing()
        is_asked_for = bool(step and options.every_steps and step % options.every_steps == 0)
        can_overlap = options.background and isinstance(trainer.strategy.checkpoint_io, AtomicCheckpointIO)
        is_wanted = is_asked_for or self._best.step == step or (late_ranks and not self._is_writing)
        if is_wanted and self._is_new(trainer):
            if can_overlap:
                self._save_in_background(trainer, may_queue=not is_asked_for)
            else:
                self.save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LanguageModelModule) -> None:
        if pl_module.is_validating_own_text and pl_module.evaluation:
            self.consider(pl_module.evaluation.nll, pl_module.run.progress.step)

    def consider(self, loss: float, step: int) -> None:
        """A step with the best validation loss so far is saved before the next batch."""
        if loss < self._best.loss:
            self._best = _Best(loss, step)

    def on_train_end(self, trainer: Trainer, pl_module: LanguageModelModule) -> None:
        self.save(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LanguageModelModule) -> None:
        self._writer.free_memory()
        if self._owns_lock:
            self._lock.close()

    def on_exception(self, trainer: Trainer, pl_module: LanguageModelModule, exception: BaseException) -> None:
        with suppress(OSError, RuntimeError):  # `exception` came first, and is the one to report
            self._writer.wait()
        self.on_fit_end(trainer, pl_module)

    def _start_writing(self) -> None:
        if self._is_queued:
            self._is_queued = False
            self._is_writing = True
            self._writing_since = time.monotonic()
            self._writer.start()

    def _wait(self) -> None:
        if self._is_writing:
            self._is_writing = False
            with ranks.together():
                self._writer.wait()

    def _wait_briefly(self) -> None:
        """A fast disk gets every best model, and a slow one doesn't hold training up."""
        start = time.monotonic()
        allowed = _WAITING_SECONDS + _WAITING_SHARE * (start - self._started_at) - self._waited
        is_disk_slow = start - self._writing_since > _WAITING_SECONDS
        self._writer.wait_at_most(0 if is_disk_slow else max(allowed, 0))
        self._waited += time.monotonic() - start
        if not ranks.sum_numbers([self._writer.is_writing])[0]:
            self._wait()

    def _finish_writing(self, about_to_save: Trainer | None = None) -> None:
        """A queued model is dropped if a better one is about to be saved."""
        self._wait()
        if about_to_save and self._best.step == _progress(about_to_save).step:
            self._writer.drop_queued()
        self._start_writing()
        self._wait()

    def _config_for(self, learned: Config) -> Config:
        """The module's config says what is learned, and this one's how it is saved, unless the folder's does."""
        own = self._config
        free = frozenset(key for key in own.left_out if key.startswith(KEYS_FREE_ON_RESUME))
        config = replace(learned, trainer=own.trainer, checkpoint=own.checkpoint, left_out=free)
        stored = config_of_run(self.path)
        return continued(Request.of(config), stored, self.path) if stored else config

    def _begin(self, module: LanguageModelModule) -> None:
        step = module.run.progress.step
        prepared = module.data.prepared
        self._config = self._config_for(module.run.config)
        later = [path for number, path in checkpoints_in(self.path).items() if number > step]
        if later and (latest := self.latest()) in later:
            raise InputError(f"{latest} is ahead of this run: pass ckpt_path=folder.latest(), or change run.dir")
        write_facts(self.path, prepared, module.model.parameter_count())  # first, since it marks the folder as a run's
        self.repair(module.run.progress)
        config = yaml.safe_dump(self._config.to_dict(), sort_keys=False, allow_unicode=True)
        write_text(self.path / CONFIG_FILE, config)
        write_text(self.path / "vocab.json", prepared.vocabulary.to_json())


def _progress(trainer: Trainer) -> Progress:
    return cast(LanguageModelModule, trainer.lightning_module).run.progress


def _save_point(progress: Progress) -> tuple[int, bool]:
    """A step is saved again once it has been validated."""
    return progress.step, progress.is_validated
