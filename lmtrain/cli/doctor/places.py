"""Checks of where a run reads and writes: its folder, the cache, the text and W&B."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from filelock import FileLock

from lmtrain.config.data import DataConfig, VocabConfig
from lmtrain.config.schema import Config, WandbConfig
from lmtrain.data.cache.prepared import cache_root
from lmtrain.data.sources.locating import split_source
from lmtrain.runtime import ranks
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import write_text
from lmtrain.storage.run import require_own_folder
from lmtrain.training.loggers.wandb_logger import is_installed, wandb_mode

_TAKE_LOCK = "import filelock, sys; filelock.FileLock(sys.argv[1]).acquire(blocking=False)"


def check_run_folder(config: Config) -> str:
    folder = Path(config.run.dir).expanduser()
    with ranks.together():
        require_own_folder(folder)
    if not _probe(folder, "run.dir"):
        raise InputError(f"{folder} is not the first rank's folder: put run.dir on a file system that all nodes share")
    return f"{folder} takes locks, links and renames, and has {_free_space(folder)}"


def check_cache(data: DataConfig) -> str:
    folder = cache_root(data)
    alone = "" if _probe(folder, "data.cache_dir") else ". It isn't shared, so this node will read the text itself"
    return f"{folder} takes locks, links and renames, and has {_free_space(folder)}{alone}"


def check_text(data: DataConfig, vocab: VocabConfig) -> str:
    if not (data.train or data.dataset):
        return "the config names none"
    if data.dataset and ranks.place().rank:  # one request is enough for the Hub
        return ""
    source = split_source(data, "train", vocab=vocab)
    with closing(source.rows()) as batches:
        if not any(any(map(str.strip, rows)) for rows in batches):
            raise InputError(f"{source} is empty: it holds no text")
    return f"{source} can be read"


def _probe(folder: Path, key: str) -> bool:
    """Writes, links and locks in the folder, as a run does. Returns whether this rank sees the first rank's files."""
    with ExitStack() as stack:
        with ranks.together():
            try:
                own = Path(stack.enter_context(tempfile.TemporaryDirectory(".doctor", dir=_nearest(folder))))
                write_text(own / "file", "written")
                (own / "link").symlink_to("file")
                stack.enter_context(FileLock(own / "lock", blocking=False))
            except (OSError, NotImplementedError) as error:
                raise InputError(f"cannot write, link and lock in {folder} ({error}): choose another {key}") from error
        first = ranks.gather_objects(own)[0]
        with ranks.together():  # also keeps the first rank's files until all have looked
            is_shared = (first / "file").exists()
            rival = [sys.executable, "-c", _TAKE_LOCK, str((first if is_shared else own) / "lock")]
            if subprocess.run(rival, capture_output=True).returncode == 0:
                raise InputError(
                    f"two processes can hold one lock in {folder}. Choose another {key}, or have its file system "
                    "mounted with locks across nodes: `flock` on Lustre, and no `nolock` or `local_lock` on NFS"
                )
    return is_shared


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def _free_space(folder: Path) -> str:
    return f"{shutil.disk_usage(_nearest(folder)).free / 1e9:,.0f} GB free"


def check_wandb(options: WandbConfig) -> str:
    if ranks.place().rank:  # only the first rank logs
        return ""
    mode = wandb_mode(options.mode)
    if not is_installed():
        return f"{mode}: the package wandb isn't installed"
    if mode != "online":
        advice = ". To log online, run `wandb login` and leave WANDB_MODE unset"
        return mode + advice if options.mode == "auto" else mode
    import wandb  # takes a second

    wandb.login(prompt=False, verify=True)
    return "online: the server takes the key"
