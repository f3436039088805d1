"""What the module adds to Lightning's checkpoint, so that a run continues exactly on any number of ranks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer

from lmtrain.config.data import DataConfig
from lmtrain.config.schema import SCHEDULE_KEYS, Config
from lmtrain.config.stored import describe_changes, differing_keys
from lmtrain.model.language_model import LanguageModel
from lmtrain.runtime import ranks
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError, require_finite
from lmtrain.storage.checkpoint import Checkpoint
from lmtrain.storage.checkpoint_files import MODEL_PREFIX, NOT_RECORDED
from lmtrain.storage.progress import Progress
from lmtrain.storage.run_state import RunState
from lmtrain.training import lightning_internals
from lmtrain.training.optimization.schedule import Schedule

if TYPE_CHECKING:
    from lmtrain.training.ranks.encoder_shards import EncoderShards

DECAY_END = "the step at which the learning rate reaches zero"  # among a checkpoint's settings


def require_finite_weights(weights: dict[str, torch.Tensor], step: int) -> None:
    """Before a save, which might otherwise push out the last good checkpoint. All ranks must call this."""
    with ranks.together():
        for name, param in weights.items():
            if param.numel():
                require_finite(f"largest weight of {name}", float(torch.stack(param.detach().aminmax()).sum()), step)


def place_weights(
    checkpoint: dict[str, Any],
    saved: Checkpoint,
    model: LanguageModel,
    shards: "EncoderShards | None",
    *,
    is_fitting: bool,
) -> None:
    """Puts this rank's tensors into Lightning's dictionary."""
    sharded = model.sharded_names()
    chunked = shards.rows() if shards else {}

    def own(name: str, stored: Any) -> torch.Tensor:
        if name in chunked:
            return saved.rows(stored, ranks.place().owned_chunk(chunked[name]))
        return saved.tensor(stored, sharded=name in sharded)

    for name, stored in saved.weights_for(model).items():
        weights = own(name, stored)
        checkpoint["state_dict"][MODEL_PREFIX + name] = (
            shards.spread(name, weights) if shards and name in chunked else weights
        )
    for name, state in saved.moments.items() if is_fitting else ():
        state |= {key: own(name, state[key]) for key in state.keys() - {"step"}}


def place_counters(checkpoint: dict[str, Any], progress: Progress, batches_per_epoch: int | None) -> None:
    if progress.epoch_batches == NOT_RECORDED:
        progress.epoch_batches = progress.batches % batches_per_epoch if batches_per_epoch else 0
    checkpoint["loops"] = lightning_internals.loop_state(progress)


def check_schedule(saved: RunState, config: Config, schedule: Schedule, batches_per_epoch: int | None) -> None:
    """Refuses a new schedule under which a step that the run has taken would have had another rate.

    A new limit in steps or epochs gets only a warning, so that a run can be lengthened after its decay.
    """
    before = saved.config
    keys = [key for key in differing_keys(before, config) if key in SCHEDULE_KEYS]
    end = saved.settings.get(DECAY_END)  # a user's Trainer has limits that the config doesn't show
    if not keys and (DECAY_END not in saved.settings or end == schedule.decay_steps):
        return
    optim = replace(before.optim, decay_steps=end or before.optim.decay_steps)
    old = Schedule.of(replace(before, optim=optim), batches_per_epoch)
    progress = saved.progress
    for each in (old, schedule):
        if planned := each.limits.planned(progress):
            each.end_sooner(*map(int, planned))
    # The tokens before each step aren't stored. The most that there can have been show the earliest decay.
    rates = ([each.rate_factor(step, progress.tokens) for each in (old, schedule)] for step in range(progress.step))
    for step, (was, now) in enumerate(rates, 1):
        if was == now:
            continue
        change = f"step {step:,} was taken at {was:.6g} of the peak rate, and would now have {now:.6g}"
        if not keys:
            say(f"warning: the run's limits have moved the end of its decay: {change}")
            return
        example = f"optim.cooldown=[{progress.step},{progress.step + progress.step // 10 + 1}]"
        raise InputError(
            f"the run's {progress.step:,} steps must keep their rates, but {change}:"
            f"{describe_changes(before, config, keys)}\nChange only what comes later, as {example} does, "
            "or start a new run from this one with run.init_from"
        )


def on_resumed(trainer: Trainer, progress: Progress, before: dict[str, Any], now: dict[str, Any]) -> None:
    # Callbacks such as EarlyStopping may look for the last scores before the next validation.
    trainer.callback_metrics.update({name: torch.tensor(v, dtype=torch.float64) for name, v in progress.scores.items()})
    for name, value in before.items():
        if now.get(name, value) != value and name != DECAY_END:
            say(f"warning: {name} was {value} when the checkpoint was saved, and is now {now[name]}")
    interval = lightning_internals.validation_interval(trainer)
    accumulate = trainer.accumulate_grad_batches
    if isinstance(interval, int) and 1 < interval < trainer.num_training_batches and interval % accumulate:
        say("warning: val_check_interval is no multiple of accumulate_grad_batches, so a validation may be repeated")


def own_encoder_state(saved: list[list[torch.Tensor]], data: DataConfig) -> Sequence[torch.Tensor]:
    """This rank's part of the recurrent state. With another number of ranks, it is split among them again."""
    place = ranks.place()
    if len(saved) == place.world:
        return saved[place.rank]

    def has_sequences(place: ranks.Place) -> bool:
        return bool(range(data.batch_size)[place.share(data.batch_size)])

    if data.mode != "continuous" or not has_sequences(place):
        return ()
    states = [state for rank, state in enumerate(saved) if has_sequences(ranks.Place(rank, len(saved)))]
    return tuple(torch.cat(parts)[place.share(data.batch_size)] for parts in zip(*states, strict=True))
