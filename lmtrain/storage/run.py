"""Which files of a folder belong to a run, and `run.json`, which tells whether two runs can be compared."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lmtrain.config.stored import FACTS_FILE, is_run
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import atomic_write, digest, format_header, parse_stored, read_text, write_text

if TYPE_CHECKING:  # `compare` reads this file without importing torch
    from lmtrain.data.cache.prepared import Prepared

_VERSION = 3  # version 1 has no `text` or `lossless`, and version 2 no `parameters`
_OWN_FILES = (FACTS_FILE, "config.yaml", "vocab.json", "metrics.jsonl", "best.ckpt", "step-*")
_OTHER_MODELS = ("config.json", "model.json", "*.safetensors")


def run_files(folder: Path) -> list[Path]:
    """What lies in `folder` under the names that a run uses."""
    return _matches(folder, _OWN_FILES)


def require_own_folder(folder: Path) -> None:
    """A run may share its folder with logs and notes, but not with a model, or with files that it would replace."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"run.dir: {folder} is a file, not a folder")
    if is_run(folder):
        return
    has_checkpoints = any(folder.glob("step-*.ckpt"))  # resuming checks that they are this run's
    found = _matches(
        folder, ("config.yaml", "vocab.json", FACTS_FILE) if has_checkpoints else _OWN_FILES + _OTHER_MODELS
    )
    if found:
        raise InputError(
            f"run.dir: {folder} is not the folder of a run, but holds {found[0].name}. Choose a new folder. "
            "To start from a model, set run.init_from, or encoder.model for a transformers model"
        )


def own_log_id(path: Path) -> str | None:
    """The id under which a run is logged elsewhere, from its file. A copy of the folder has none of its own yet.

    A folder is a copy if the one in which the id was last stored still holds it. Otherwise it has only moved.
    """
    if not path.exists():
        return None
    stored = read_text(path).strip()
    home = _home_file(path)
    original = Path(os.fsdecode(home.read_bytes()), path.name) if home.exists() else path
    with suppress(OSError):  # it is gone, or out of reach
        if not original.parent.samefile(path.parent) and original.read_bytes().strip() == stored.encode():
            return None
    return stored


def store_log_id(path: Path, log_id: str) -> None:
    write_text(path, log_id)
    with atomic_write(_home_file(path)) as file:
        file.write(os.fsencode(path.parent.resolve()))


def _home_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.folder")


def _matches(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in entries if any(map(path.match, patterns))]


def write_facts(folder: Path, prepared: "Prepared", parameters: int) -> None:
    """Stores digests of the words and of the validation text. They don't depend on which ids the words have."""
    words = prepared.vocabulary.words
    tokens = prepared.valid.tokens
    order = sorted(range(len(words)), key=words.__getitem__)
    spelled = np.argsort(order).astype(np.uint32)[tokens]
    facts: dict[str, Any] = {
        "vocabulary": digest(sorted(words)),
        "validation": hashlib.sha256(spelled.data).hexdigest()[:20],
    }
    vocabulary = prepared.vocabulary
    size = prepared.valid.size
    as_written = vocabulary.tokenizer_json is not None or vocabulary.splitting.split == "characters"
    facts["text"] = size and [size.bytes, size.checksum]
    facts["parameters"] = parameters
    facts["lossless"] = as_written and not vocabulary.splitting.lowercase
    write_text(folder / FACTS_FILE, json.dumps(format_header("run", _VERSION) | facts))


def record_divergence(folder: Path, message: str) -> None:
    """It lasts until the run next starts, which writes its facts anew."""
    write_text(folder / FACTS_FILE, json.dumps(read_facts(folder) | {"diverged": message}))


def read_facts(folder: Path) -> dict[str, Any]:
    if not (folder / FACTS_FILE).is_file():
        raise InputError(f"{folder} is not a run folder: it has no {FACTS_FILE}")
    older = {"text": None, "lossless": False, "parameters": None, "diverged": None}
    return older | parse_stored(read_text(folder / FACTS_FILE), "run", _VERSION, folder / FACTS_FILE)
