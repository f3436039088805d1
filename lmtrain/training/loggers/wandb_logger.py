"""Weights & Biases, which gets the rows of `metrics.jsonl` under the same names.

That file is the record, so no failure of W&B stops training. A resumed run asks the server how far it got. It then
sends the rows that the server lacks, and holds back those that the server has from before a kill.
"""

import math
import os
import signal
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lmtrain.config.components import HEADS
from lmtrain.config.schema import Config, WandbConfig
from lmtrain.model.flops import flops_per_token
from lmtrain.model.parameters import parameters_by_part
from lmtrain.runtime import ranks
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError
from lmtrain.storage.export import write_export
from lmtrain.storage.folders import open_model
from lmtrain.storage.metrics import Row, read_rows, validation_loss
from lmtrain.storage.run import own_log_id, store_log_id
from lmtrain.training.loggers.jsonl_logger import as_row
from lmtrain.training.module import LanguageModelModule

_CONNECT_SECONDS = 30
_FINISH_SECONDS = 15  # SLURM's SIGKILL comes 30 seconds after its SIGTERM, by default
_SAMPLES_SECONDS = 15
_ARTIFACT_SECONDS = 1800


def wandb_mode(requested: str) -> str:
    """Decided before training, because W&B without a key prompts for ever or fails late."""
    if not is_installed():
        if requested in ("online", "offline"):
            raise InputError(f"wandb.mode={requested} needs the package wandb: pip install wandb")
        return "disabled"
    if requested == "auto" and os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled"):
        return os.environ["WANDB_MODE"].replace("dryrun", "offline")
    if requested in ("offline", "disabled"):
        return requested
    if logged_in():
        return "online"
    if requested == "online":
        raise InputError("wandb.mode=online needs a key: run `wandb login` or set WANDB_API_KEY")
    return "offline"


def is_installed() -> bool:
    spec = find_spec("wandb")
    return spec is not None and spec.has_location  # a folder of W&B's logs would import too


def logged_in() -> bool:
    """Whether wandb has a key for the server that it is set to use. This asks neither the server nor the user."""
    import wandb  # takes a second

    try:
        return wandb.login(prompt=False, verify=False)
    except wandb.Error as error:
        say(f"W&B's key cannot be used: {error}")
        return False


def _sizes(module: LanguageModelModule) -> dict[str, int | None]:
    by_part = parameters_by_part(module.model)
    prepared = module.data.prepared
    return {
        "parameters": sum(by_part.values()),
        **{f"{part}_parameters": by_part.get(part, 0) for part in ("input", "encoder", "head", "copying")},
        "vocabulary": len(prepared.vocabulary),
        "text_tokens": len(prepared.train) if module.data.batches_per_epoch else None,  # unknown for a long stream
        "flops_per_token": flops_per_token(module.model, module.config.data),
    }


def _send_samples(run: Any, samples: list[str]) -> None:
    """To the summary, since a row that `metrics.jsonl` lacks would upset the count of rows when the run goes on."""
    import wandb

    try:
        run.summary["samples"] = wandb.Table(columns=["text"], data=[[text] for text in samples])
    except Exception as error:
        say(f"warning: W&B did not take the samples ({type(error).__name__}: {error})")


class WandbLogger(Logger):
    """Follows the config's `wandb` section.

    The run's id is kept in `run.dir`, so a resumed run continues under it. A copy of that folder gets a new one.
    """

    name = ""
    version = ""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config
        self._folder = Path(config.run.dir).expanduser().absolute()  # W&B's service may be in another directory
        self._mode = wandb_mode(config.wandb.mode) if ranks.place().rank == 0 else "disabled"
        self._run: Any = None
        self._run_id: str | None = None
        self._has_new_id = False
        self._rows = 0
        self._best_loss = math.inf
        self._sent_rows = 0  # how many rows the server had when this process began
        self._summary_step = 0
        self._rows_past_summary = 0  # the server's summary can lag behind its rows

    def continue_run(self, run_id: str | None) -> None:
        """For checkpoints of format 1, which held the id themselves."""
        self._run_id = run_id

    @rank_zero_only
    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Starts the run. Lightning calls this once `RunFolder` has made the folder ready."""
        if self._run is not None or self._mode == "disabled":
            return
        rows = read_rows(self._folder, report_damage=False)  # `RunFolder` has reported it
        self._rows = 0
        self._connect(is_new=not rows)
        self._harmlessly(self._catch_up, rows)

    @rank_zero_only
    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        self.log_hyperparams()
        self._harmlessly(self._send, as_row(metrics, step))

    @rank_zero_only
    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Adds the section `size` to W&B's config. This is the one hook in which Lightning shows a logger the model."""
        if isinstance(model, LanguageModelModule):
            self._harmlessly(lambda: self._run.config.update({"size": _sizes(model)}, allow_val_change=True))

    def log_samples(self, samples: list[str]) -> None:
        """Logs generated text as the table `samples`. For a table, wandb waits on its server, so a thread does it."""
        if self._run is None or not samples:
            return
        sender = threading.Thread(target=_send_samples, args=(self._run, samples), daemon=True)
        sender.start()
        sender.join(_SAMPLES_SECONDS)
        if sender.is_alive():
            say(f"warning: W&B did not take the samples within {_SAMPLES_SECONDS} seconds")

    def log_best_model(self) -> None:
        """Exports `best.ckpt`, and logs the export as a model artifact."""
        if self._run is not None:
            best = open_model(self._folder / "best.ckpt")
            export = self._folder / f"export-{best.run.progress.step:08d}"
            if not export.exists():
                write_export(best, export)
            self._harmlessly(self._upload, export)

    def finish(self, failed: bool = False) -> None:
        """Ends the run. The end of `Trainer.fit` leaves it open, so that `Trainer.test` can log to it too."""
        self._end(exit_code=int(failed))

    def finish_early(self, signal_number: int) -> None:
        """Ends a run that a signal stopped. A sweep hands it out again, unless that was Ctrl-C."""
        if signal_number != signal.SIGINT:
            self._harmlessly(lambda: self._run.mark_preempting())
        self._end(exit_code=128 + signal_number)

    def _end(self, exit_code: int) -> None:
        self._harmlessly(lambda: self._run.finish(exit_code=exit_code))
        self._run = None

    def _harmlessly(self, call: Callable[..., None], *args: Any) -> None:
        try:
            if self._run is not None:
                call(*args)
        except Exception as error:  # a dead wandb-core shows as many kinds of error
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        import wandb

        say(f"warning: W&B has stopped logging ({type(error).__name__}: {error}). metrics.jsonl still gets every row")
        self._run = None
        self._mode = "disabled"
        with suppress(Exception):  # or it would fail again at exit, with a traceback
            wandb.teardown()

    def _catch_up(self, rows: list[Row]) -> None:
        for axis in ("step", "tokens", "seconds", "flops"):
            self._run.define_metric(axis)
        self._run.define_metric("*", step_metric="step")
        if self._mode == "online":
            summary = dict(self._run.summary)
            self._run.log({}, commit=False)  # until its first `log`, a resumed run reports step 0
            self._sent_rows = self._run.step
            self._summary_step = summary.get("step", 0)
            self._rows_past_summary = self._sent_rows - summary.get("_step", -1) - 1
        elif not self._has_new_id:  # the earlier rows are in earlier offline folders
            self._sent_rows = self._rows_past_summary = len(rows)
        for row in rows:
            self._send(row)

    def _upload(self, export: Path) -> None:
        artifact = self._run.log_artifact(export, name=f"model-{self._run.id}", type="model")
        if self._mode == "online":  # `finish` wouldn't wait long enough
            artifact.wait(_ARTIFACT_SECONDS)

    def _send(self, row: Row) -> None:
        # The count alone would hold back too much where the server has more rows than the file for the same steps.
        self._rows_past_summary -= row["step"] > self._summary_step
        if self._rows >= self._sent_rows or self._rows_past_summary < 0:
            self._run.log(row)
        self._rows += 1
        if (loss := validation_loss(row)) < self._best_loss:  # the summary keeps the best row, over all restarts
            self._best_loss = loss
            counts = ("val/tokens", "val/oov")
            self._run.summary.update({f"best/{key.removeprefix('val/')}": row[key] for key in row if key not in counts})

    def _labels(self) -> dict[str, Any]:
        """A `wandb.*` key comes first, then W&B's own variable, then lmtrain's default."""
        config = self._config
        options = config.wandb
        project = options.project if options.project != WandbConfig().project else None
        marks = [] if HEADS.component(config.head.name).calibrated else ["uncalibrated"]
        tags = options.tags or filter(None, os.environ.get("WANDB_TAGS", "").split(","))
        return {
            "project": project or os.environ.get("WANDB_PROJECT") or "lmtrain",
            "name": options.name or os.environ.get("WANDB_NAME") or self._folder.resolve().name,
            "tags": list(dict.fromkeys([config.head.name, config.encoder.name, *marks, *tags])),
            "entity": options.entity,  # for None, wandb reads its variable
            "group": options.group,
        }

    def _connect(self, is_new: bool) -> None:
        """Only a new run that insists on being online is refused, since it has nothing to lose yet."""
        import wandb

        id_file = self._folder / "wandb-id"
        limits = {"init_timeout": _CONNECT_SECONDS, "finish_timeout": _FINISH_SECONDS}
        defaults: dict[str, Any] = {"silent": True, "console": "off", **limits}
        settings = {name: value for name, value in defaults.items() if f"WANDB_{name.upper()}" not in os.environ}
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            taken = id_file.read_text().strip() if id_file.exists() else None
            known = own_log_id(id_file) if taken else self._run_id
            asked = os.environ.get("WANDB_RUN_ID")
            run_id = known or (asked if asked and asked != taken else uuid.uuid4().hex[:12])
            self._run = wandb.init(
                **self._labels(),
                id=run_id,
                resume="allow",  # offline too, or syncing this part would replace the earlier ones
                dir=os.environ.get("WANDB_DIR") or self._folder,
                config=self._config.to_dict(),
                mode=self._mode,  # type: ignore[arg-type]
                settings=wandb.Settings(**settings),
            )
            self._has_new_id = not known
            store_log_id(id_file, run_id)  # only now, or an id that W&B refuses would stay with the folder
        except Exception as error:
            if is_new and (self._config.wandb.mode == "online" or isinstance(error, wandb.errors.UsageError)):
                raise InputError(f"W&B did not start: {error}") from error
            if self._mode != "online":
                return self._give_up(error)
            say(f"W&B is unreachable ({error}), so this run logs offline")
            self._mode = "offline"
            self._connect(is_new)
