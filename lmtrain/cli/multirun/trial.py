"""One trial of a grid, and `trial.json`, which records how it ended so that skipping it needs no checkpoint."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lmtrain.config.loader import requested_config
from lmtrain.config.request import Request
from lmtrain.config.schema import KEYS_FREE_ON_RESUME
from lmtrain.config.stored import FACTS_FILE, config_of_run, continued, differing_keys
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import digest, format_header, parse_stored, read_text, write_text
from lmtrain.storage.folder_lock import try_lock
from lmtrain.storage.run import read_facts

State = Literal["unfinished", "finished", "diverged"]

RECORD_FILE = "trial.json"
_VERSION = 1
_CLAIM_FILE = ".trial.lock"
_IRRELEVANT_TO_OUTCOME = ("run.dir", "data.cache_dir", "checkpoint.", "wandb.", "trainer.devices")


@dataclass(frozen=True)
class Trial:
    name: str
    request: Request  # in the trial's folder
    overrides: list[str]  # with which a single `fit` makes that request
    swept_keys: frozenset[str]

    @property
    def folder(self) -> Path:
        return self.request.folder

    def state(self) -> State:
        """A recorded end counts only while the config, the text's files and the checkpoints are as they were."""
        record = _read_record(self.folder)
        has_ended = record.get("state") in ("finished", "diverged") and record["fingerprint"] == self._fingerprint()
        return record["state"] if has_ended else "unfinished"

    def has_diverged(self) -> bool:
        """Whether `fit` recorded that when it last trained the run."""
        return (self.folder / FACTS_FILE).is_file() and bool(read_facts(self.folder)["diverged"])

    def divergence(self) -> str:
        return _read_record(self.folder)["error"]

    def record(self, state: State, error: str | None = None) -> None:
        defining_keys = {key for key in self.request.own_keys if not key.startswith(KEYS_FREE_ON_RESUME)}
        swept_keys = {*self.swept_keys, *_read_record(self.folder).get("swept_keys", [])}
        record = {
            "state": state,
            "error": error,
            "defining_keys": sorted(defining_keys | swept_keys),
            "swept_keys": sorted(swept_keys),
            "fingerprint": None if state == "unfinished" else self._fingerprint(),
        }
        write_text(self.folder / RECORD_FILE, json.dumps(format_header("trial", _VERSION) | record))

    @contextmanager
    def claim(self) -> Iterator[bool]:
        """Yields whether no other job has the trial, and keeps other copies of the grid out until the end.

        The folder's own lock can't do that, since the trial's process takes it only once it has started.
        """
        lock = try_lock(self.folder, _CLAIM_FILE)
        if lock is None:
            yield False
            return
        with closing(lock):
            if probe := try_lock(self.folder):
                probe.close()
            yield probe is not None

    def is_stored_in(self, folder: Path) -> bool:
        """Whether a grid that swept other keys, and so gave it another name, began this same trial in that folder."""
        record = _read_record(folder)
        if not record or not self.request.own_keys.issuperset(record["defining_keys"]):
            return False
        try:
            stored = config_of_run(folder)
            if stored is None:
                return False
            changed = differing_keys(stored, continued(self.request, stored, folder))
        except InputError:
            return False
        swept_keys = {*self.swept_keys, *record["swept_keys"]}
        return all(key.startswith(KEYS_FREE_ON_RESUME) and key not in swept_keys for key in changed)

    def _fingerprint(self) -> str:
        config = requested_config(self.request)
        keys = {key: value for key, value in config.flat().items() if not key.startswith(_IRRELEVANT_TO_OUTCOME)}
        texts = [(each.st_size, each.st_mtime_ns) for each in map(os.stat, config.text_files())]
        return digest([keys, texts, sorted(path.name for path in self.folder.glob("step-*.ckpt"))])


def _read_record(folder: Path) -> dict[str, Any]:
    path = folder / RECORD_FILE
    return parse_stored(read_text(path), "trial", _VERSION, path) if path.is_file() else {}
