"""The way into a run, which `fit`, `--dry-run`, `prepare`, `doctor` and a user's own Trainer share.

1. `read_request`: files and overrides become the keys that the user set.
2. `requested_config`: if the folder holds a run, its config is the base, and each change is allowed or refused.
3. `new_text` or `continued_text`: the text is prepared and measured.
4. `sized_config`: for a new run, the recipe fills in the rest from the text and the device.

The `DecidedRun` that results never changes, and the model, the optimizer and the Trainer are built from it once.
"""

from dataclasses import dataclass, replace

from lmtrain.config.loader import sized_config
from lmtrain.config.recipe import Hardware
from lmtrain.config.request import Request
from lmtrain.config.schema import Config
from lmtrain.config.stored import continued_from_checkpoint
from lmtrain.data.cache.prepared import Prepared
from lmtrain.runtime.console import say
from lmtrain.storage.checkpoint import Checkpoint
from lmtrain.training.loading.datamodule import TextDataModule
from lmtrain.training.loading.text import continued_text, measured, new_text, with_documents_decided
from lmtrain.training.optimization.schedule import Schedule
from lmtrain.training.resuming import check_schedule

_SHOWN_CHOICES = ("encoder.dim", "data.batch_size", "optim.lr", "trainer.max_epochs")


@dataclass(frozen=True)
class DecidedRun:
    config: Config
    data: TextDataModule
    schedule: Schedule
    checkpoint: Checkpoint | None  # from which it continues

    @property
    def is_complete(self) -> bool:
        if self.checkpoint is None:
            return False
        progress = self.checkpoint.run.progress
        return bool(self.schedule.limits.reached(progress)) and progress.is_validated


def decide_run(request: Request, config: Config, checkpoint: Checkpoint | None, hardware: Hardware) -> DecidedRun:
    """`config` is the request's `requested_config`, and `checkpoint` the newest in its folder."""
    if checkpoint:  # config.yaml may have been edited or lost
        config = continued_from_checkpoint(config, checkpoint.config, request.folder)
        prepared = continued_text(config, checkpoint)
    else:
        config, prepared = begun(request, config, hardware)
    data = TextDataModule(config, _prepared=prepared, _saved=checkpoint)
    schedule = Schedule.of(config, data.batches_per_epoch)
    if checkpoint:
        check_schedule(checkpoint.run, config, schedule, data.batches_per_epoch)
    return DecidedRun(replace(config, left_out=frozenset()), data, schedule, checkpoint)


def begun(request: Request, config: Config, hardware: Hardware) -> tuple[Config, Prepared]:
    """The config and the text of a run that has no checkpoint yet."""
    prepared = new_text(config)
    if config.is_sized_by_recipe and config.left_out:
        config = sized_config(request, measured(prepared, config.data), hardware)
        values = config.flat()
        if choices := [f"{key}={values[key]}" for key in _SHOWN_CHOICES if key in config.left_out and values[key]]:
            say(f"for this text, the recipe chose {' '.join(choices)}")
    return with_documents_decided(config, prepared), prepared
