"""What the module adds to Lightning's checkpoint, so that a run continues exactly on any number of ranks.

Lightning saves its loop counters wherever a callback happens to ask, and resumes wrongly from several of those
places: the last batch of an epoch, a batch that is followed by a validation, the middle of an accumulation, and the
end of a run that stopped in mid-epoch. So its counters are rebuilt from the module's `Progress` instead.
"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer

from lmtrain.config.data import DataConfig
from lmtrain.data.stream import Position
from lmtrain.encoders import State
from lmtrain.runtime import ranks
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError, require_finite
from lmtrain.storage.checkpoint import Checkpoint, run_entries
from lmtrain.storage.checkpoint_files import MODEL_PREFIX
from lmtrain.training.refusals import check_sharded_saving
from lmtrain.training.setup import empty_model
from lmtrain.training.state import Progress, require_same_run

if TYPE_CHECKING:
    from lmtrain.training.module import LanguageModelModule


def add_run(checkpoint: dict[str, Any], module: "LanguageModelModule", settings: dict[str, Any]) -> None:
    """All ranks must call this."""
    progress, sharded_rows = module.progress, module.model.sharded_rows()
    if sharded_rows:
        check_sharded_saving(module.trainer)
    with ranks.together():
        for name, param in module.model.named_parameters():
            if param.numel():
                extremes = float(torch.stack(param.detach().aminmax()).sum())
                require_finite(f"largest weight of {name}", extremes, progress.step)
    training = {
        "progress": asdict(progress) | {"position": progress.position and progress.position.to_plain()},
        "carried": ranks.gather_objects([part.cpu().contiguous() for part in module.carried]),
        "text": module.data.fingerprint,
        "origin": asdict(module.data.prepared.origin),
        "learned": module.learned,
        "settings": settings,
    }
    checkpoint |= run_entries(module.config, module.data.prepared.vocabulary, training, sharded_rows)


def saved_progress(saved: Checkpoint, batches_per_epoch: int | None) -> Progress:
    fields = dict(saved.training["progress"])
    fields["position"] = fields["position"] and Position.from_plain(fields["position"])
    if "epoch_batches" not in fields:  # version 1 counted batches only over the whole run
        is_cached = batches_per_epoch and not saved.config.data.streaming
        fields["epoch_batches"] = fields["batches"] % batches_per_epoch if is_cached else 0
    return Progress(**fields)


def restore_run(checkpoint: dict[str, Any], module: "LanguageModelModule", is_fitting: bool) -> dict[str, Any]:
    """Puts this rank's tensors and sound loop counters into `checkpoint`. Returns its Trainer settings."""
    location = module._trainer.ckpt_path if module._trainer else None
    saved = Checkpoint.from_stored(checkpoint, Path(location or "the checkpoint"))
    is_read_otherwise = saved.vocabulary.rules != module.data.prepared.vocabulary.rules
    if is_fitting or is_read_otherwise:
        module.data.continue_run(saved)
    if is_read_otherwise:  # the counts, and so the model's shapes, may differ too
        module.model = empty_model(module.config.architecture, saved, module.data.corpus)
    module.learned = saved.training.get("learned") or [module.data.prepared.train.sample.to_text()]
    if is_fitting:
        require_same_run(saved.config, module.config, saved.path, saved.training["text"] == module.data.fingerprint)
        module.data.require_same_shards(saved)
    elif saved.vocabulary.words != module.data.prepared.vocabulary.words:
        raise InputError(f"{saved.path} has another vocabulary than the data: set vocab.file to its run's vocab.json")
    sharded = module.model.sharded_names()
    for name, stored in (saved.weights if is_fitting else saved.final_weights(module.model)).items():
        checkpoint["state_dict"][MODEL_PREFIX + name] = saved.tensor(stored, sharded=name in sharded)
    module.progress = saved_progress(saved, module.data.batches_per_epoch)
    if is_fitting:
        for name, state in saved.moments.items():
            state |= {key: saved.tensor(state[key], sharded=name in sharded) for key in state.keys() - {"step"}}
        carried = _own_lanes(saved.training["carried"], module.config.data)
        module.carried = tuple(part.to(module.trainer.strategy.root_device, copy=True) for part in carried)
        checkpoint["loops"] = {"fit_loop": _fit_loop_state(module.progress)}
    return saved.training["settings"]


def on_resumed(trainer: Trainer, progress: Progress, before: dict[str, Any], now: dict[str, Any]) -> None:
    # Callbacks such as EarlyStopping may look for the last scores before the next validation.
    trainer.callback_metrics.update({name: torch.tensor(v, dtype=torch.float64) for name, v in progress.scores.items()})
    for name, value in before.items():
        if now.get(name, value) != value:
            say(f"warning: {name} was {value} when the checkpoint was saved, and is now {now[name]}")
    interval, accumulate = trainer.val_check_batch, trainer.accumulate_grad_batches
    if isinstance(interval, int) and 1 < interval < trainer.num_training_batches and interval % accumulate:
        say("warning: val_check_interval is no multiple of accumulate_grad_batches, so a validation may be repeated")


def align_logger_step(trainer: Trainer, progress: Progress) -> None:
    """Lightning's count of logged steps is off by one after some restarts, and it has no public setter."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = progress.step


def _fit_loop_state(progress: Progress) -> dict[str, Any]:
    """To Lightning this reads: the epoch is about to start, at a batch after which it may still have to validate."""

    def counters(done: int, begun: int = 0, started: int = 0) -> dict[str, int]:
        return {"ready": done + begun, "started": done + started, "processed": done, "completed": done}

    def both(total: dict[str, int], current: dict[str, int], **flags: bool) -> dict[str, Any]:
        return {"total": total, "current": current, **flags}

    epoch, steps = counters(progress.epochs - progress.epoch_ending, begun=1), {"completed": progress.step}
    due = int(progress.validation_due)
    return {
        "epoch_progress": both(epoch, epoch),
        "epoch_loop.state_dict": {"_batches_that_stepped": max(0, progress.step - 1)},
        "epoch_loop.batch_progress": both(
            counters(progress.batches), counters(progress.epoch_batches), is_last_batch=progress.epoch_ending
        ),
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {"step": both(steps | {"ready": progress.step}, {}), "zero_grad": both({}, {})}
        },
        "epoch_loop.val_loop.batch_progress": both(counters(0, due, due), counters(0), is_last_batch=False),
    }


def _own_lanes(saved: list[State], data: DataConfig) -> State:
    """This rank's part of the encoder's state. With another number of ranks, the lanes are dealt anew."""
    place, lanes = ranks.place(), range(data.batch_size)
    if len(saved) == place.world:
        return saved[place.rank]
    own = place.share(len(lanes))
    if data.mode != "continuous" or not lanes[own]:
        return ()
    with_lanes = [state for rank, state in enumerate(saved) if lanes[ranks.Place(rank, len(saved)).share(len(lanes))]]
    return tuple(torch.cat(parts)[own] for parts in zip(*with_lanes, strict=True))
