"""From what a user calls MODEL to its weights."""

from os import PathLike
from pathlib import Path

from lmtrain.console import say
from lmtrain.errors import InputError
from lmtrain.storage.checkpoint import Checkpoint, checkpoint_path, newest_checkpoint, read_checkpoint
from lmtrain.storage.checkpoint_files import DamagedCheckpoint
from lmtrain.storage.export import is_export, read_export
from lmtrain.storage.run import run_files


def open_model(location: str | PathLike[str]) -> Checkpoint:
    """A checkpoint file, a run folder's best, or an export."""
    path = Path(location).expanduser()
    if not path.exists():
        raise InputError(f"there is no run folder, checkpoint or export at {path}")
    if not path.is_dir():
        return read_checkpoint(path)
    if (checkpoint := _best_checkpoint(path)) is not None:
        return checkpoint
    if not is_export(path):
        raise InputError(f"{path} holds no checkpoint")
    return read_export(path)


def model_files(location: str | PathLike[str]) -> list[Path]:
    """What a command that reads this model must not overwrite. A run's folder may hold the command's results too."""
    path = Path(location).expanduser()
    if path.is_dir() and not is_export(path):
        return run_files(path)
    return [path, *run_files(path.parent)] if path.suffix == ".ckpt" else [path]


def _best_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest stands in until a validation is saved. It also names the best, where a copy has lost the link."""
    if (link := folder / "best.ckpt").exists():
        try:
            return read_checkpoint(link)
        except DamagedCheckpoint as error:
            say(f"{error}. Trying the run's other checkpoints")
    if (newest := newest_checkpoint(folder)) is None:
        return None
    step = newest.training["progress"]["best_step"]
    if step is None or (best := checkpoint_path(folder, step)) == newest.path:
        return newest
    try:
        return read_checkpoint(best)
    except DamagedCheckpoint:
        say(f"warning: the best checkpoint, {best}, is missing or damaged, so {newest.path} is used")
        return newest
