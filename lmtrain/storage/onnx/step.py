"""The graph from a state and a word to the next state. Every part of the state starts as zeros."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from lmtrain.inputs.adaptive import AdaptiveInput
from lmtrain.inputs.features import FeaturesInput
from lmtrain.model import LanguageModel
from lmtrain.model.pointer import SENTINEL, Pointer
from lmtrain.stats.sequences import multipliers
from lmtrain.storage.onnx.graph import FLOAT, INT, Graph, Shape, Value

OUTSIDE = -1e30


class Part(NamedTuple):
    kind: int
    shape: Shape  # after the batch. "time" starts at 0


class Step:
    """`history` holds the last ids plus one, so that 0 is the time before the text."""

    def __init__(self, model: LanguageModel, encoder: str, int8: bool) -> None:
        self.graph, self.state, self.for_scores = Graph(int8), dict[str, Part](), dict[str, Part]()
        word, length = (
            self.graph.input("word", INT, ["batch"]),
            max(model.context_size, model.pointer.size if model.pointer else 0, model.embedding.history + 1),
        )
        history = self._carried("history", Part(INT, [length]), lambda old: self._shifted(old, word + 1))
        self.for_scores["history"] = self.state["history"]
        hidden = ENCODERS[encoder](self, model.encoder, self._embedded(model.embedding, word, history))
        self._result("hidden", hidden, model.encoder.dim)
        if model.pointer:
            self._result("attention", self._attention(model.pointer, hidden, history), model.pointer.size + 1)

    def _old(self, name: str, part: Part) -> Value:
        self.state[name] = part
        return self.graph.input(name, part.kind, ["batch", *part.shape])

    def _new(self, name: str, value: Value) -> Value:
        kind, shape = self.state[name]
        self.graph.output(f"new_{name}", value, kind, ["batch", *("new_time" if n == "time" else n for n in shape)])
        return value

    def _carried(self, name: str, part: Part, update: Callable[[Value], Value]) -> Value:
        return self._new(name, update(self._old(name, part)))

    def _result(self, name: str, value: Value, size: int) -> None:
        self.for_scores[name] = Part(FLOAT, [size])
        self.graph.output(f"new_{name}", value, FLOAT, ["batch", size])

    def _shifted(self, old: Value, latest: Value) -> Value:
        return self.graph.concat([old, latest.unsqueeze(1)], 1).cut(1, 1)

    def _embedded(self, input_: Any, word: Value, history: Value) -> Value:
        graph = self.graph
        if isinstance(input_, AdaptiveInput):
            rank, parts = graph.lookup(input_.ranks, word), []
            for band, start, stop in zip(
                input_.bands, input_.starts, [*input_.starts[1:], input_.vocab_size], strict=True
            ):
                inside = rank.op("Clip", int(start), int(stop) - 1)
                rows = graph.linear(graph.rows(band.table.weight, inside - int(start)), band.projection)
                parts.append(rows * inside.op("Equal", rank).cast(FLOAT).unsqueeze(1))
            return graph.op("Sum", *parts)
        if not isinstance(input_, FeaturesInput):
            return graph.rows(input_.weight, word)
        alone = graph.rows(input_.word_vectors(), word)
        if not input_.history:
            return alone
        places = hashes(history, input_.history + 1).cut(1, 1).op("Mod", input_.ngrams.rows)
        return alone + graph.rows(input_.ngrams.weight, places).sum(1)

    def _attention(self, pointer: Pointer, hidden: Value, history: Value) -> Value:
        width, projected = pointer.width, self._linear(hidden, pointer.projection)
        query, own, following, sentinel = projected.split(4, width)
        before = self._old("next_key", Part(FLOAT, [width]))
        self._new("next_key", following)
        keys = self._carried(
            "copy_keys", Part(FLOAT, [pointer.size, width]), lambda old: self._shifted(old, own + before)
        )
        scores = (keys @ query.unsqueeze(2)).sum(2) + pointer.by_distance
        scores = history.cut(1, -pointer.size).op("Equal", 0).op("Where", OUTSIDE, scores)
        return self.graph.concat([scores, sentinel + SENTINEL], 1).op("LogSoftmax", axis=1)

    def _linear(self, x: Value, layer: nn.Linear) -> Value:
        return self.graph.linear(x, layer.weight, layer.bias)

    def _recurrent(self, encoder: Any, x: Value) -> Value:
        embedded, dim = x, encoder.options.dim
        for index, layer in enumerate(encoder.layers):
            h = self._old(f"h{index}", Part(FLOAT, [dim]))
            from_x = self.graph.linear(x, layer.weight_ih_l0, layer.bias_ih_l0)
            from_h = self.graph.linear(h, layer.weight_hh_l0, layer.bias_hh_l0)
            gates = (from_x + from_h).split(4 if isinstance(layer, nn.LSTM) else 2, dim)
            if isinstance(layer, nn.LSTM):
                kept = gates[1].op("Sigmoid") * self._old(f"cell{index}", Part(FLOAT, [dim]))
                cell = self._new(f"cell{index}", kept + gates[0].op("Sigmoid") * gates[2].op("Tanh"))
                x = gates[3].op("Sigmoid") * cell.op("Tanh")
            else:
                fresh = (from_x.cut(1, 2 * dim) + gates[0].op("Sigmoid") * from_h.cut(1, 2 * dim)).op("Tanh")
                x = fresh + gates[1].op("Sigmoid") * (h - fresh)
            self._new(f"h{index}", x)
        x = self._linear(x, encoder.projection) if encoder.options.projection else x
        return x + embedded if encoder.options.skip else x

    def _window(self, encoder: Any, x: Value) -> Value:
        return self._carried(
            "inputs", Part(FLOAT, [encoder.options.window, encoder.dim]), lambda old: self._shifted(old, x)
        )

    def _cbow(self, encoder: Any, x: Value) -> Value:
        return self._window(encoder, x).sum(1) * (1 / encoder.options.window)

    def _feedforward(self, encoder: Any, x: Value) -> Value:
        x = self._window(encoder, x).op("Flatten")
        for layer in encoder.layers:
            x = self._linear(x, layer).op("Tanh")
        return x

    def _transformer(self, encoder: Any, x: Value) -> Value:
        """As in `Windowed`, a full window drops its first half and its cache, and is read again."""
        graph, heads = self.graph, encoder.options.heads
        width, held = encoder.dim // heads, self._old("inputs", Part(FLOAT, ["time", encoder.dim]))
        is_full = held.size(1).op("Equal", encoder.window).cast(INT)
        cached = held.size(1) - is_full * encoder.window
        held = self._new("inputs", graph.concat([held.cut(1, is_full * encoder.stride), x.unsqueeze(1)], 1))
        x, positions = held.cut(1, cached), graph.range(cached, held.size(1)).unsqueeze(1)
        angles = positions.cast(FLOAT) * 10_000 ** -(np.arange(width // 2) / (width // 2))
        cos, sin, hidden = angles.op("Cos"), angles.op("Sin"), graph.range(0, held.size(1)).op("Greater", positions)

        def rotated(x: Value) -> Value:
            a, b = x.split(2, width // 2)
            return graph.concat([a * cos - b * sin, a * sin + b * cos], -1)

        def extended(name: str, new: Value) -> Value:
            part = Part(FLOAT, [heads, "time", width])
            return self._carried(name, part, lambda old: graph.concat([old.cut(2, 0, cached), new], 2))

        for index, block in enumerate(encoder.blocks):
            qkv = self._linear(_normed(x, block.attention_norm), block.qkv).op("Reshape", [0, 0, 3 * heads, width])
            q, k, v = qkv.op("Transpose", perm=[0, 2, 1, 3]).split(3, heads, 1)
            k, v = extended(f"keys{index}", rotated(k)), extended(f"values{index}", v)
            scores = hidden.op("Where", OUTSIDE, rotated(q) @ k.op("Transpose", perm=[0, 1, 3, 2]) * width**-0.5)
            attended = (scores.op("Softmax") @ v).op("Transpose", perm=[0, 2, 1, 3]).op("Reshape", [0, 0, encoder.dim])
            x = x + self._linear(attended, block.attention_out)
            inner = self._linear(_normed(x, block.mlp_norm), block.mlp_in)
            x = x + self._linear(inner * ((inner * math.sqrt(0.5)).op("Erf") + 1.0) * 0.5, block.mlp_out)
        return _normed(x.op("Gather", -1, axis=1), encoder.norm)


ENCODERS: dict[str, Callable[[Step, Any, Value], Value]] = {
    "cbow": Step._cbow,
    "feedforward": Step._feedforward,
    "lstm": Step._recurrent,
    "gru": Step._recurrent,
    "transformer": Step._transformer,
}


def hashes(history: Value, count: int) -> Value:
    """`history_hashes` of the last `count` ids, given each plus one."""

    def shifted(x: Value, bits: int) -> Value:  # ONNX shifts only unsigned numbers
        return x.op("BitwiseAnd", -(1 << bits)).op("Div", 1 << bits)

    latest_first = history.op("Gather", np.arange(-1, -count - 1, -1), axis=1)
    hashed = (latest_first * multipliers()[:count]).op("CumSum", 1)
    return shifted(hashed.op("BitwiseXor", shifted(hashed, 31)) * multipliers()[-1], 16)


def _normed(x: Value, norm: nn.LayerNorm) -> Value:
    return x.op("LayerNormalization", norm.weight, norm.bias, epsilon=norm.eps)
