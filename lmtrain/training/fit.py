"""`lmtrain fit`: assembles the Lightning parts for a config, and trains from where the run folder left off."""

import logging
import signal
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler

from lmtrain.config.loader import outdated_defaults, requested_config
from lmtrain.config.recipe import Hardware
from lmtrain.config.request import Request
from lmtrain.config.schema import TrainerConfig
from lmtrain.config.stored import is_run
from lmtrain.data.seen.share import seen_by
from lmtrain.inference.evaluation import Evaluation
from lmtrain.inference.evaluator import evaluate, unigram_perplexity
from lmtrain.runtime import ranks
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import Diverged, TrainingError
from lmtrain.storage.checkpoint import Checkpoint, checkpoints_in, newest_checkpoint, read_checkpoint
from lmtrain.storage.folder_lock import FolderLock
from lmtrain.storage.progress import Progress
from lmtrain.storage.run import record_divergence, require_own_folder
from lmtrain.training.callbacks.preemption import Preempted, Preemption, requeue
from lmtrain.training.callbacks.progress_report import ProgressReport
from lmtrain.training.callbacks.run_folder import RunFolder
from lmtrain.training.callbacks.source_validation import SourceValidation
from lmtrain.training.callbacks.throughput import Throughput
from lmtrain.training.callbacks.time_limit import TimeLimit
from lmtrain.training.callbacks.validation_schedule import ValidationSchedule
from lmtrain.training.deciding import DecidedRun, decide_run
from lmtrain.training.loggers.jsonl_logger import JsonlLogger
from lmtrain.training.loggers.wandb_logger import WandbLogger, wandb_mode
from lmtrain.training.module import LanguageModelModule
from lmtrain.training.optimization.schedule import Limits
from lmtrain.training.plan import make_plan, require_room
from lmtrain.training.plugins.checkpoint_io import AtomicCheckpointIO
from lmtrain.training.plugins.strategy import RepeatableDDPStrategy
from lmtrain.training.ranks.group import process_group
from lmtrain.training.ranks.hardware import hardware_for, would_use_gpus
from lmtrain.training.ranks.placement import placed
from lmtrain.training.samples import generated_samples
from lmtrain.training.step.precision import precision_for, training_arithmetic
from lmtrain.training.user_plugins import in_step_with_run, user_parts

Result = TypeVar("Result")

_PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}


@dataclass
class Outcome:
    folder: Path
    signal: int | None  # what stopped the run early
    evaluation: Evaluation | None
    unigram_perplexity: float
    progress: Progress
    samples: list[str]  # of the last model's text


def fit(request: Request, more_callbacks: Sequence[Callback] = ()) -> Outcome:
    with process_group(requested_config(request).trainer) as device:
        with closing(FolderLock(request.folder)) as lock:
            outcome = _run(request, device, lock, more_callbacks)
        if outcome.signal is not None and ranks.place().rank == 0:
            name = signal.Signals(outcome.signal).name
            say(f"stopped by {name} and saved at step {outcome.progress.step:,}. The same command continues")
            requeue(outcome.signal)
    return outcome


def dry_run(request: Request) -> tuple[DecidedRun, Hardware]:
    """All that `fit` decides and refuses before it builds a model, without touching the run's folder.

    A login node has no GPU, so several devices are taken for GPUs unless the config says otherwise.
    """
    require_own_folder(request.folder)
    config = requested_config(request)
    options = config.trainer
    user_parts(request, options)
    wandb_mode(config.wandb.mode)
    on_gpus = would_use_gpus(options) or (options.accelerator == "auto" and options.world > 1)
    hardware = hardware_for(options, on_gpus)
    return decide_run(request, config, newest_checkpoint(request.folder), hardware), hardware


def _run(request: Request, device: torch.device, lock: FolderLock, more_callbacks: Sequence[Callback]) -> Outcome:
    checkpoint = _checkpoint_to_resume(request.folder, lock)
    with ranks.together():
        config = requested_config(request)  # now that no other job can change the folder
        callbacks, loggers = user_parts(request, config.trainer)
        wandb_mode(config.wandb.mode if ranks.place().rank == 0 else "disabled")  # refuses before the text is read
    hardware = min(ranks.gather_objects(hardware_for(config.trainer, on_gpus=device.type == "cuda")))
    run = _first_rank_first(lambda: decide_run(request, config, checkpoint, hardware))
    config = run.config
    data = run.data
    say(data.describe())
    baseline = unigram_perplexity(data.corpus.unigram, data.prepared.valid)
    folder = RunFolder(config, _lock=lock)
    if checkpoint and run.is_complete:
        return _outcome_of_complete(run, checkpoint, folder, device, baseline)
    _announce(run, request)

    with ranks.together():
        if ranks.place().rank == 0:
            plan = make_plan(run, hardware.is_gpu)
            require_room(plan, config, hardware)
            say(plan.export)
    with_placement = placed(config, data.corpus.unigram, hardware.is_gpu)
    module = _first_rank_first(lambda: _built(LanguageModelModule(with_placement, data, _decided=run)))
    with ranks.together():  # only now, so that bad input leaves no folder
        if ranks.place().rank == 0:
            lock.acquire()
        step = checkpoint.run.progress.step if checkpoint else 0
        entries = config.trainer.loggers
        loggers = [in_step_with_run(*pair, folder.path, step) for pair in zip(loggers, entries, strict=True)]
        wandb = WandbLogger(config)
    wandb.continue_run(checkpoint.run.wandb_id if checkpoint else None)
    callbacks = _callbacks(run, [*more_callbacks, *callbacks], folder)
    loggers = [JsonlLogger(folder.path), wandb, *loggers]
    trainer = _trainer(config.trainer, run.schedule.limits, device, folder.path, callbacks, loggers)
    stop, samples = _train(trainer, module, folder, checkpoint.path if checkpoint else None, wandb)
    return Outcome(folder.path, stop, module.evaluation, baseline, module.run.progress, samples)


def _outcome_of_complete(
    run: DecidedRun, checkpoint: Checkpoint, folder: RunFolder, device: torch.device, baseline: float
) -> Outcome:
    progress = checkpoint.run.progress
    prepared = run.data.prepared
    limits = " and ".join(f"trainer.{name}" for name in run.schedule.limits.reached(progress))
    has_cooled = run.config.optim.cooldown and limits == "trainer.max_steps"
    advice = "Its cooldown ends there" if has_cooled else f"Raise {limits} to go on"
    say(f"the run is complete at step {progress.step:,}. {advice}")
    with ranks.together():
        if ranks.place().rank == 0:
            folder.repair(progress)
    model = checkpoint.model(run.config.architecture).to(device)
    learned = checkpoint.run.learned
    mode = run.config.data.scoring_mode
    evaluation = evaluate(model, prepared.valid, mode, seen=lambda text: seen_by(learned, text.excerpt))
    return Outcome(folder.path, None, evaluation, baseline, progress, generated_samples(model, checkpoint.run))


def _announce(run: DecidedRun, request: Request) -> None:
    folder = request.folder
    if is_run(folder) and (own := outdated_defaults(request, run.config)):
        say(f"the run in {folder} keeps its own {' '.join(own)}")
    if run.checkpoint:
        say(f"continuing from {run.checkpoint.path}")
    elif is_run(folder):
        say(f"{folder} holds no checkpoint, so the run starts at step 0")
    if decay := run.schedule.describe():
        say(decay)


def _callbacks(run: DecidedRun, users: list[Callback], folder: RunFolder) -> list[Callback]:
    limits = run.schedule.limits
    timer = [TimeLimit(limits)] if limits.max_seconds else []
    source = [SourceValidation(folder)] if run.config.run.init_from else []
    validation = ValidationSchedule(limits, run.config.trainer.val_every_steps)
    return [Preemption(), *timer, *users, *source, validation, Throughput(), ProgressReport(report_last=False), folder]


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


def _checkpoint_to_resume(folder: Path, lock: FolderLock) -> Checkpoint | None:
    path = None
    with ranks.together():
        require_own_folder(folder)
        if ranks.place().rank == 0 and folder.exists():
            lock.acquire()
            path = (newest := newest_checkpoint(folder)) and newest.path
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
        val_check_interval=1,  # `ValidationSchedule` decides which of these chances to take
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
) -> tuple[int | None, list[str]]:
    """(the signal that stopped the run early, or else samples of the model's text)."""
    failed = True
    try:
        with training_arithmetic(str(trainer.precision)):
            trainer.fit(module, datamodule=module.data, ckpt_path=checkpoint)
        if not module.run.progress.is_validated or module.evaluation is None:  # a signal had put off the last one
            trainer.validate(module, datamodule=module.data, verbose=False)
            folder.save(trainer)
        samples = generated_samples(module.model, module.run)
        wandb.log_samples(samples)
        if module.run.config.wandb.artifact:
            with ranks.together():
                wandb.log_best_model()
        failed = False
        return None, samples
    except Preempted as stop:  # `Preemption` has ended the W&B run
        return stop.signal, []
    except SystemExit as error:
        raise error.__context__ or error from None  # Lightning turns a KeyboardInterrupt into exit status 1
    except TrainingError as error:
        if isinstance(error, Diverged) and trainer.is_global_zero:
            record_divergence(folder.path, str(error))
        saved = list(checkpoints_in(folder.path).values())
        kept = f"The last good checkpoint is {saved[-1]}" if saved else "No checkpoint had been saved yet"
        raise TrainingError(f"{error}. {kept}") from error
    finally:
        wandb.finish(failed)


def profiler_for(name: str | None, folder: Path) -> Profiler | None:
    return _PROFILERS[name](dirpath=folder, filename="profile") if name else None
