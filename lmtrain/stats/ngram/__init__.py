"""N-gram models. This file has a model with its words, and its compact form: safetensors, which opens by memory map."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import atomic_path, first_splitting, format_header, parse_stored
from lmtrain.stats.ngram.trie import Trie, is_well_formed

COMPACT_SUFFIX = ".ngram"
_VERSION = 3  # version 1 has no `splitting`, and version 2 no `learned`


@dataclass
class NgramModel:
    trie: Trie
    words: list[str]
    eos: int
    unk: int
    tokenizer_json: str | None = None  # if the words are a tokenizer's pieces
    splitting: dict[str, Any] = field(default_factory=dict)  # how text becomes words, where not at whitespace
    learned: str | None = None  # a `RowSample` of its training text. Other toolkits keep none

    def describe(self) -> str:
        return ", ".join(f"{count:,} {order}-grams" for order, count in enumerate(np.diff(self.trie.order_start), 1))

    def to_tensors(self) -> dict[str, Tensor]:
        facts = {"words": self.words, "eos": self.eos, "unk": self.unk, "tokenizer": self.tokenizer_json}
        facts |= {"splitting": self.splitting, "learned": self.learned}
        header = bytearray(json.dumps(format_header("ngram", _VERSION) | facts).encode())
        arrays = {name: torch.from_numpy(array) for name, array in self.trie._asdict().items()}
        return arrays | {"header": torch.frombuffer(header, dtype=torch.uint8)}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], origin: object) -> "NgramModel":
        header = tensors["header"].numpy().tobytes().decode(errors="replace") if "header" in tensors else ""
        facts = parse_stored(header, "ngram", _VERSION, origin)
        try:
            trie = Trie(*(tensors[name].numpy() for name in Trie._fields))
            if facts["version"] == 1:
                facts["splitting"] = first_splitting(facts)
            if facts["version"] < 3 and {"<s>", "</s>"} & set(facts["words"]):  # it learned markers that stood alone
                facts["splitting"] = facts["splitting"] or {"markers": "pair"}
            notes = facts["tokenizer"], facts["splitting"], facts.get("learned")
            model = cls(trie, facts["words"], facts["eos"], facts["unk"], *notes)
        except (KeyError, TypeError) as error:
            raise InputError(f"{origin} is a damaged n-gram model: {error!r}") from error
        ids = range(len(model.words))
        if not (is_well_formed(trie) and trie.words == len(ids) and model.eos in ids and model.unk in ids):
            raise InputError(f"{origin} is a damaged n-gram model: its arrays don't fit together")
        return model


def write_compact(model: NgramModel, path: Path) -> None:
    from safetensors.torch import save_file  # heads import this module, and need only torch, numpy and numba

    with atomic_path(path) as partial:
        save_file(model.to_tensors(), partial)


def read_compact(path: Path) -> NgramModel:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return NgramModel.from_tensors(load_file(path), path)
    except SafetensorError as error:
        raise InputError(f"{path} is a damaged n-gram model: {error}") from error
