"""The user's own callbacks and loggers in `lmtrain fit`."""

import pkgutil
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from lmtrain.config.class_paths import look_in_working_directory
from lmtrain.config.request import Request
from lmtrain.config.schema import TrainerConfig
from lmtrain.runtime import ranks
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import digest
from lmtrain.storage.run import own_log_id, store_log_id


def user_parts(request: Request, options: TrainerConfig) -> tuple[list[Callback], list[Logger]]:
    return _built(request, options, "callbacks", Callback), _built(request, options, "loggers", Logger)


def _built(request: Request, options: TrainerConfig, name: str, base: type) -> list[Any]:
    """Importing a class runs its code, so a run's folder alone can name only Lightning's own."""
    key, built = f"trainer.{name}", []
    for entry in getattr(options, name):
        path = entry["class_path"]
        if key not in request.own_keys and not path.startswith("lightning.pytorch."):
            raise InputError(
                f"the run in {request.folder} has {path} in {key}, which is imported only if you name it. "
                f"Set {key} again, or {key}=[] to go on without it"
            )
        if key in request.own_keys:
            look_in_working_directory(path.partition(":")[0])
        try:
            found = pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"{key}: cannot import {path}: {error}. Is its folder on PYTHONPATH?") from error
        if not (isinstance(found, type) and issubclass(found, base)):
            raise InputError(f"{key}: {path} is not a subclass of Lightning's {base.__name__}")
        try:
            built.append(found(**entry["init_args"]))
        except Exception as error:  # Lightning's MisconfigurationException has no narrower base
            raise InputError(f"{key}: cannot build {path} from {entry['init_args']}: {error}") from error
    return built


def in_step_with_run(logger: Logger, entry: dict[str, Any], folder: Path, step: int) -> Logger:
    """Makes a logger count steps as `metrics.jsonl` does, and TensorBoard keep one curve for a run at `step`."""
    if isinstance(logger, TensorBoardLogger) and ranks.place().rank == 0:
        record = folder / f"tensorboard-{digest(entry)[:8]}"
        version = own_log_id(record) or str(logger.version)
        store_log_id(record, version)
        options = {
            "purge_step": step + 1,  # hides steps that are taken again
            "filename_suffix": f".{time.time_ns()}",  # tensorboardX would write over a file of the same second
        } | entry["init_args"]
        if options.get("version") is None:
            options["version"] = int(version) if version.isdigit() else version
        logger = type(logger)(**options)
    log = logger.log_metrics

    def log_from_one(metrics: dict[str, float], step: int | None = None) -> None:
        log(metrics, None if step is None else step + 1)

    logger.log_metrics = log_from_one  # type: ignore[method-assign]
    return logger
