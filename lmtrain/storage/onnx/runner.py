"""Runs an ONNX export with onnxruntime and numpy alone. Each export holds a copy, to use or to port.

python runner.py "a sentence"    prints its log-probability, as `lmtrain score` does. That needs `tokenizers` 0.23
"""

import json
import math
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

State = dict[str, np.ndarray]  # every array has the batch first

NATS_A_BYTE = 8 * math.log(2)


class Runner:
    def __init__(self, folder: str | Path, options: Any = None) -> None:
        """`options` are onnxruntime's `SessionOptions`."""
        self.facts = json.loads(Path(folder, "model.json").read_text(encoding="utf-8"))
        self._step = onnxruntime.InferenceSession(str(Path(folder, "step.onnx")), options)
        self._scores = onnxruntime.InferenceSession(str(Path(folder, "scores.onnx")), options)
        self._outputs = [each.name.removeprefix("new_") for each in self._step.get_outputs()]
        self._inputs = [each.name for each in self._scores.get_inputs() if each.name != "candidates"]

    def start(self, count: int = 1) -> State:
        zeros = {name: np.zeros([count, *part["shape"]], part["dtype"]) for name, part in self.facts["start"].items()}
        return self.advance(zeros, [self.facts["eos"]] * count)

    def advance(self, state: State, ids: Any) -> State:
        """`ids` is [batch]."""
        inputs = {name: state[name] for name in self.facts["start"]} | {"word": np.asarray(ids, np.int64)}
        return dict(zip(self._outputs, self._step.run(None, inputs), strict=True))

    def candidates(self, state: State, ids: Any) -> np.ndarray:
        """The natural log-probabilities of `ids`, which is [batch, candidates]."""
        inputs = {name: state[name] for name in self._inputs} | {"candidates": np.asarray(ids, np.int64)}
        return self._scores.run(None, inputs)[0]

    def score(self, ids: list[int]) -> float:
        """A sentence, with its end."""
        state, total = self.start(), 0.0
        for index in ids:
            total += float(self.candidates(state, [[index]])[0, 0])
            state = self.advance(state, [index])
        return total + float(self.candidates(state, [[self.facts["eos"]]])[0, 0])


class Line(NamedTuple):
    ids: list[int]
    spelling_cost: float  # in nats: each unknown word's bytes and one more, beside its <unk>


class Reader:
    """Turns a line of text into ids, as lmtrain does."""

    def __init__(self, folder: str | Path) -> None:
        from tokenizers import Tokenizer

        facts = json.loads(Path(folder, "model.json").read_text(encoding="utf-8"))
        self._unk = facts["unk"]
        self._rules = facts["text"]
        spec = json.loads(Path(folder, "tokenizer.json").read_text(encoding="utf-8"))
        if self._rules["split"] == "subwords":
            self._tokenizer = Tokenizer.from_str(json.dumps(spec))
            self._ids = self._tokenizer.get_vocab()
        else:  # the tokenizer only splits, since an unknown word is charged for its spelling
            no_words = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "added_tokens": []}
            self._tokenizer = Tokenizer.from_str(json.dumps(spec | no_words))
            self._ids = self._rules["other_names"] | spec["model"]["vocab"]
        self._is_plain = self._rules["split"] == "whitespace" and not spec["normalizer"]
        self._unk_spelling = next((word for word, index in self._ids.items() if index == self._unk), "")

    def read(self, text: str) -> Line:
        text = text.removeprefix("\ufeff").rstrip("\r\n").replace("\0", " ")
        for pattern, replacement in self._rules["replace"]:  # such as an opening <s>
            text = re.sub(pattern, replacement, text)
        if self._rules["split"] == "subwords":
            return self._pieces(" ".join(text.split()) if self._rules["collapse_spaces"] else text)
        tokens = self._split(text) if self._rules["split"] == "characters" else self._words(text)
        unknown_bytes = sum(len(token.encode()) + 1 for token in tokens if token not in self._ids)
        return Line([self._ids.get(token, self._unk) for token in tokens], unknown_bytes * NATS_A_BYTE)

    def _words(self, text: str) -> list[str]:
        words: list[str] = []
        for run in re.findall(r"[^ \t-\r]+", text):
            for chunk in [run] if run in self._ids else run.split():  # a known word may hold a no-break space
                is_whole = self._is_plain or chunk in ("<eos>", "<unk>", "<UNK>")
                words += [chunk] if is_whole else " ".join(self._split(chunk)).split()
        return words

    def _split(self, text: str) -> list[str]:
        if normalizer := self._tokenizer.normalizer:
            text = normalizer.normalize_str(text)
        return [token for token, _ in self._tokenizer.pre_tokenizer.pre_tokenize_str(text)]

    def _pieces(self, text: str) -> Line:
        """The unknown pieces are charged for the bytes that the others don't spell. A literal <unk> is free."""
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        places = [place for place, index in enumerate(ids) if index == self._unk]
        unknown = set(places[: max(0, len(places) - text.count(self._unk_spelling))])
        if not unknown:
            return Line(ids, 0.0)
        known = [index for place, index in enumerate(ids) if place not in unknown]
        lost = _visible_bytes(text) - _visible_bytes(self._tokenizer.decode(known, skip_special_tokens=False))
        return Line(ids, (max(lost, len(unknown)) + len(unknown)) * NATS_A_BYTE)


def _visible_bytes(text: str) -> int:
    return len("".join(text.split()).encode())


if __name__ == "__main__":
    runner = Runner(Path(__file__).parent)
    reader = Reader(Path(__file__).parent)
    for argument in sys.argv[1:]:
        line = reader.read(argument.encode(errors="surrogateescape").decode(errors="replace"))
        print(runner.score(line.ids) - line.spelling_cost)
