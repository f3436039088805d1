"""`lmtrain fit`: assembles the Lightning parts for a config, and trains from where the run folder left off."""

import logging
import signal
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler

from lmtrain.config.schema import Config, TrainerConfig
from lmtrain.inference.evaluate import evaluate, unigram_perplexity
from lmtrain.inference.evaluation import Evaluation
from lmtrain.runtime import ranks
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import TrainingError
from lmtrain.storage.checkpoint import Checkpoint, checkpoints_in, read_checkpoint
from lmtrain.storage.run_state import Progress, require_same_run
from lmtrain.training.cadence import Cadence, TimeLimit
from lmtrain.training.checkpoint_io import AtomicCheckpointIO
from lmtrain.training.datamodule import TextDataModule
from lmtrain.training.group import process_group
from lmtrain.training.guests import in_step_with_run, instantiate
from lmtrain.training.jsonl_logger import JsonlLogger
from lmtrain.training.module import LanguageModelModule
from lmtrain.training.placement import placed
from lmtrain.training.plan import make_plan, require_room
from lmtrain.training.precision import precision_for, training_arithmetic
from lmtrain.training.preemption import Preempted, Preemption, requeue
from lmtrain.training.reporting import ProgressReport, Throughput
from lmtrain.training.run_folder import RunFolder
from lmtrain.training.schedule import Limits, Schedule
from lmtrain.training.strategy import RepeatableDDPStrategy
from lmtrain.training.wandb_logger import WandbLogger

Result = TypeVar("Result")

_PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}


@dataclass
class Outcome:
    folder: Path
    signal: int | None  # what stopped the run early
    evaluation: Evaluation | None
    unigram_perplexity: float
    progress: Progress


def fit(config: Config, more_callbacks: Sequence[Callback] = ()) -> Outcome:
    with process_group(config.trainer) as device:
        outcome = _run(config, device, more_callbacks)
        if outcome.signal is not None and ranks.place().rank == 0:
            name = signal.Signals(outcome.signal).name
            say(f"stopped by {name} and saved at step {outcome.progress.step:,}. The same command continues")
            requeue(outcome.signal)
    return outcome


def _run(config: Config, device: torch.device, more_callbacks: Sequence[Callback]) -> Outcome:
    options = config.trainer
    limits = Limits.of(options)
    with ExitStack() as stack:
        with ranks.together():
            folder, data, wandb = RunFolder(config), TextDataModule(config), WandbLogger(config)
            callbacks = [*more_callbacks, *instantiate(options.callbacks, Callback, "trainer.callbacks")]
            guests = instantiate(options.loggers, Logger, "trainer.loggers")
        stack.callback(folder.unlock)
        if checkpoint := _checkpoint_to_resume(folder):
            data.continue_run(checkpoint.run)
        per_epoch, _ = _first_rank_first(lambda: (data.batches_per_epoch, data.fingerprint))
        schedule = Schedule(config.optim, limits, options.accumulate_grad_batches, per_epoch)
        cadence = Cadence(limits, options.val_every_steps, options.patience)
        say(data.describe())
        baseline = unigram_perplexity(data.corpus.unigram, data.prepared.valid)

        if checkpoint:
            require_same_run(checkpoint.config, config, folder.path, checkpoint.run.text == data.fingerprint)
            progress = checkpoint.run.progress
            if cadence.is_over(progress) and not progress.validation_due:
                say(f"the run is complete at step {progress.step:,}. Raise its limits in `trainer` to go on")
                with ranks.together():
                    if ranks.place().rank == 0:
                        folder.repair(progress)
                model = checkpoint.model(config.architecture).to(device)
                evaluation = evaluate(model, data.prepared.valid, config.data.mode)
                return Outcome(folder.path, None, evaluation, baseline, progress)
            say(f"continuing from {checkpoint.path}")
            wandb.continue_run(checkpoint.run.wandb_id)
        elif (folder.path / "config.yaml").exists():
            say(f"{folder.path} holds no checkpoint, so the run starts at step 0")
        if schedule.decay_steps:
            lowest = "its floor" if config.optim.floor else "zero"
            say(f"the learning rate falls to {lowest} at step {schedule.decay_steps:,}")

        config = placed(config, data.corpus.unigram, on_gpus=device.type == "cuda")
        with ranks.together():
            if ranks.place().rank == 0:
                require_room(make_plan(config, data, device.type == "cuda", checkpoint), config, device)
        module = _first_rank_first(lambda: _built(LanguageModelModule(config, data, _saved=checkpoint)))
        with ranks.together():  # only now, so that bad input leaves no folder
            if ranks.place().rank == 0:
                folder.lock()
        timer = [TimeLimit(limits)] if options.max_seconds else []
        callbacks = [Preemption(), *timer, *callbacks, cadence, Throughput(), ProgressReport(report_last=False), folder]
        with ranks.together():
            step = checkpoint.run.progress.step if checkpoint else 0
            guests = [in_step_with_run(*pair, folder.path, step) for pair in zip(guests, options.loggers, strict=True)]
        loggers = [JsonlLogger(folder.path), wandb, *guests]
        trainer = _trainer(options, limits, device, folder.path, callbacks, loggers)
        stop = _train(trainer, module, folder, checkpoint.path if checkpoint else None, wandb)
        return Outcome(folder.path, stop, module.evaluation, baseline, module.run.progress)


def _built(module: LanguageModelModule) -> LanguageModelModule:
    module.configure_model()
    return module


def _first_rank_first(work: Callable[[], Result]) -> Result:
    """The first rank fills the cache while the others wait. Then they read it."""
    results = []
    for its_turn in (ranks.place().rank == 0, ranks.place().rank > 0):
        with ranks.together():
            results += [work()] if its_turn else []
    return results[0]


def _checkpoint_to_resume(folder: RunFolder) -> Checkpoint | None:
    path = None
    with ranks.together():
        if ranks.place().rank == 0 and folder.path.exists():
            folder.lock()
            path = folder.latest()
    path = ranks.gather_objects(path)[0]
    with ranks.together():
        return read_checkpoint(path, verify=False) if path else None


def _trainer(
    options: TrainerConfig,
    limits: Limits,
    device: torch.device,
    folder: Path,
    callbacks: list[Callback],
    loggers: list[Logger],
) -> Trainer:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for advice in ("LeafSpec", "`srun` command is available", "smaller than the logging interval", "Be aware that"):
        warnings.filterwarnings("ignore", message=f".*{advice}.*")  # none of these is the user's to act on
    is_distributed = options.world > 1
    return Trainer(
        accelerator=device.type,
        devices=options.devices,
        num_nodes=options.num_nodes,
        strategy=RepeatableDDPStrategy() if is_distributed else "auto",
        plugins=[TorchElasticEnvironment()] if is_distributed else [AtomicCheckpointIO(), LightningEnvironment()],
        precision=precision_for(options.precision, device),  # type: ignore[arg-type]
        accumulate_grad_batches=options.accumulate_grad_batches,
        max_steps=limits.max_steps or -1,
        max_epochs=limits.max_epochs or -1,
        log_every_n_steps=options.log_every_steps,
        val_check_interval=1,  # `Cadence` decides which of these chances to take
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        callbacks=callbacks,
        logger=loggers,
        profiler=profiler_for(options.profiler, folder),
        default_root_dir=folder,
        enable_model_summary=False,
    )


def _train(
    trainer: Trainer, module: LanguageModelModule, folder: RunFolder, checkpoint: Path | None, wandb: WandbLogger
) -> int | None:
    """Returns the signal that stopped the run, if any."""
    failed = True
    try:
        with training_arithmetic(str(trainer.precision)):
            trainer.fit(module, datamodule=module.data, ckpt_path=checkpoint)
        if module.run.progress.validation_due or module.evaluation is None:  # a signal had put off the last validation
            trainer.validate(module, datamodule=module.data, verbose=False)
            folder.save(trainer)
        if module.run.config.wandb.artifact:
            with ranks.together():
                wandb.log_best_model()
        failed = False
        return None
    except Preempted as stop:  # `Preemption` has ended the W&B run
        return stop.signal
    except SystemExit as error:
        raise error.__context__ or error from None  # Lightning turns a KeyboardInterrupt into exit status 1
    except TrainingError as error:
        saved = list(checkpoints_in(folder.path).values())
        kept = f"The last good checkpoint is {saved[-1]}" if saved else "No checkpoint had been saved yet"
        raise TrainingError(f"{error}. {kept}") from error
    finally:
        wandb.finish(failed)


def profiler_for(name: str | None, folder: Path) -> Profiler | None:
    return _PROFILERS[name](dirpath=folder, filename="profile") if name else None
