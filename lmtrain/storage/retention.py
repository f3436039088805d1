"""Which checkpoints a run folder keeps. `best.ckpt` points to the whole one with the lowest validation loss."""

import filecmp
import os
from pathlib import Path

from lmtrain.console import say
from lmtrain.errors import InputError
from lmtrain.files import PARTIAL_SUFFIX
from lmtrain.storage.checkpoint import checkpoint_path, checkpoints_in, read_checkpoint
from lmtrain.storage.checkpoint_files import DamagedCheckpoint, read_stored, remove_orphaned_shards, remove_stored


def prune(folder: Path, keep: int, best_step: int | None) -> None:
    """Keeps the latest few checkpoints and the best one."""
    saved = checkpoints_in(folder)
    if best_step in saved:
        _link_best(folder, saved[best_step])
    for step in list(saved)[:-keep]:
        if step != best_step:
            remove_stored(saved[step])


def adopt_best(folder: Path) -> None:
    """A copy of a run may hold `best.ckpt` as a file. That may be the only copy, so it gets its step's name back."""
    if (best := folder / "best.ckpt").is_file() and not best.is_symlink():
        own = checkpoint_path(folder, read_checkpoint(best, verify=False).training["progress"]["step"])
        if own.exists() and not filecmp.cmp(own, best, shallow=False):
            raise InputError(f"{best} is not one of this run's checkpoints, and would be replaced: move it away")
        best.replace(own)
        _link_best(folder, own)


def repair(folder: Path, step: int, losses: dict[int, float]) -> int | None:
    """Clears up after a kill or damage, for a run that goes on from `step`. Returns the best checkpoint's step.

    `losses` holds the validation losses by step. The checkpoints after `step` are known to be damaged.
    """
    for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
        partial.unlink()
    saved = checkpoints_in(folder)
    damaged, best_step = [path for number, path in saved.items() if number > step], None
    for number in sorted((n for n in saved if n <= step and n in losses), key=losses.__getitem__):
        try:
            read_stored(saved[number])
        except DamagedCheckpoint as error:
            say(f"{error}. best.ckpt will be the best of the others")
            damaged.append(saved[number])
        else:
            best_step = number
            break
    _link_best(folder, None if best_step is None else saved[best_step])
    for path in damaged:
        os.replace(path, path.with_suffix(".damaged"))
    remove_orphaned_shards(folder)
    return best_step


def _link_best(folder: Path, target: Path | None) -> None:
    if target is None:
        if (folder / "best.ckpt").is_symlink():
            (folder / "best.ckpt").unlink()
        return
    link = folder / f".best{PARTIAL_SUFFIX}"
    link.symlink_to(target.name)
    link.replace(folder / "best.ckpt")
