"""Which keys may change when a run continues."""

from lmtrain.config.data import SPLITS
from lmtrain.config.schema import Config
from lmtrain.errors import InputError

_FREE_IN_TRAINER = (
    *("accelerator", "devices", "num_nodes", "shard_embeddings", "shard_head", "compile"),
    *("max_steps", "max_epochs", "max_time", "patience", "val_every_steps", "log_every_steps"),
    *("callbacks", "loggers", "profiler"),
)
# These keys don't change what is learned.
_FREE = ("run.dir", "data.cache_dir", "checkpoint.", "wandb.", *(f"trainer.{key}" for key in _FREE_IN_TRAINER))
# These keys say where the text is. Files may move, so the text itself is compared instead.
_LOCATIONS = ("data.dataset", "data.name", "data.revision", *(f"data.{split}" for split in SPLITS), "vocab.file")


def require_same_run(old: Config, new: Config, origin: object, same_text: bool = True) -> None:
    before, after = old.flat(), new.flat()
    changes = {
        key: f"\n  {key}: {before.get(key, '(unset)')} -> {after.get(key, '(unset)')}"
        for key in before | after
        if before.get(key) != after.get(key) and not key.startswith(_FREE)
    }
    if lines := "".join(line for key, line in changes.items() if key not in _LOCATIONS):
        advice = "Choose another run.dir, or continue that run with --config and the config.yaml in its folder"
        raise InputError(f"{origin} holds a run with a different config:{lines}\n{advice}")
    if not same_text:
        lines = "".join(changes.values()) or " a file's content has changed"
        raise InputError(f"{origin} holds a run on a different text:{lines}\nChoose another run.dir")
