"""Runs an ONNX export with onnxruntime and numpy alone. Each export holds a copy, to use or to port.

python runner.py "a sentence"    prints its log-probability. That needs `tokenizers` too
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

State = dict[str, np.ndarray]  # every array has the batch first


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


if __name__ == "__main__":
    from tokenizers import Tokenizer

    here = Path(__file__).parent
    runner, tokenizer = Runner(here), Tokenizer.from_file(str(here / "tokenizer.json"))
    for sentence in sys.argv[1:]:
        print(runner.score(tokenizer.encode(sentence, add_special_tokens=False).ids))
