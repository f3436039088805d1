"""The run format: `run.json`, which says whether the perplexities of two runs can be compared."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lmtrain.errors import InputError
from lmtrain.files import digest, format_header, parse_stored, read_text, write_text

if TYPE_CHECKING:  # `compare` reads this file without importing torch
    from lmtrain.data.cache import Prepared

_FILE, _VERSION = "run.json", 3  # version 1 has no `text` or `lossless`, and version 2 no `parameters`


def write_facts(folder: Path, prepared: "Prepared", parameters: int) -> None:
    """Stores digests of the words and of the validation text. They don't depend on which ids the words have."""
    words, tokens = prepared.vocabulary.words, prepared.valid.tokens
    order = sorted(range(len(words)), key=words.__getitem__)
    spelled = np.argsort(order).astype(np.uint32)[tokens]
    facts: dict[str, Any] = {
        "vocabulary": digest(sorted(words)),
        "validation": hashlib.sha256(spelled.data).hexdigest()[:20],
    }
    vocabulary, size = prepared.vocabulary, prepared.valid.size
    as_written = vocabulary.tokenizer_json is not None or vocabulary.splitting.split == "characters"
    facts["text"] = size and [size.bytes, size.checksum]
    facts["parameters"] = parameters
    facts["lossless"] = as_written and not vocabulary.splitting.lowercase
    write_text(folder / _FILE, json.dumps(format_header("run", _VERSION) | facts))


def read_facts(folder: Path) -> dict[str, Any]:
    if not (folder / _FILE).is_file():
        raise InputError(f"{folder} is not a run folder: it has no {_FILE}")
    older = {"text": None, "lossless": False, "parameters": None}
    return older | parse_stored(read_text(folder / _FILE), "run", _VERSION, folder / _FILE)
