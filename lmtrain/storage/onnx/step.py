"""The graph from a state and a word to the next state. Every part of the state starts as zeros.

These graphs are written by hand because `torch.onnx.export` can't trace the transformer's sliding window, or the
inputs that find their rows on the host.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from lmtrain.encoders.transformer import EMBEDDING_SCALE, FIRST_SINUSOID
from lmtrain.inputs.adaptive import AdaptiveInput
from lmtrain.inputs.base import Input
from lmtrain.inputs.features import FeaturesInput
from lmtrain.model.copying.pointer import CACHE_GAIN, EPSILON, SENTINEL, WORD_GAIN, CachePointer, Pointer
from lmtrain.model.language_model import LanguageModel
from lmtrain.stats.sequences import multipliers
from lmtrain.storage.onnx.graph import FLOAT, INT, Graph, Shape, Value, Weights

OOV_ID = -1e30


class StateTensor(NamedTuple):
    """The type and shape of one tensor of the state."""

    kind: int
    shape: Shape  # after the batch. "time" starts at 0


class StepGraph:
    """Builds the step's graph. `history` holds the last ids, each plus one, so that 0 means before the text."""

    def __init__(self, model: LanguageModel, weights: Weights) -> None:
        self.graph = Graph(weights)
        self.state: dict[str, StateTensor] = {}
        word = self.graph.input("word", INT, ["batch"])
        length = max(model.context_size, model.pointer.size if model.pointer else 0, model.embedding.history + 1)
        history = self.carried("history", StateTensor(INT, [length]), lambda old: _shifted(old, word + 1))
        self.for_scores = {"history": self.state["history"]}
        embedded = INPUT_FORMS[model.embedding.onnx_form or ""](model.embedding, word, history)
        hidden = ENCODER_FORMS[model.encoder.onnx_form or ""](self, model.encoder, embedded)
        self._result("hidden", hidden, model.encoder.dim)
        if model.pointer:
            attention = _attention(self, model.pointer, hidden, embedded, history)
            self._result("attention", attention, model.pointer.size + 1)

    def old(self, name: str, part: StateTensor) -> Value:
        """Declares a tensor of the state as an input of the graph."""
        self.state[name] = part
        return self.graph.input(name, part.kind, ["batch", *part.shape])

    def new(self, name: str, value: Value) -> Value:
        """Declares the next value of a tensor of the state as an output."""
        kind, shape = self.state[name]
        self.graph.output(f"new_{name}", value, kind, ["batch", *("new_time" if n == "time" else n for n in shape)])
        return value

    def carried(self, name: str, part: StateTensor, update: Callable[[Value], Value]) -> Value:
        return self.new(name, update(self.old(name, part)))

    def _result(self, name: str, value: Value, size: int) -> None:
        self.for_scores[name] = StateTensor(FLOAT, [size])
        self.graph.output(f"new_{name}", value, FLOAT, ["batch", size])


def _table(input_: Input, word: Value, history: Value) -> Value:
    return word.graph.rows(input_.word_vectors(), word)


def _adaptive(input_: AdaptiveInput, word: Value, history: Value) -> Value:
    graph = word.graph
    rank = graph.lookup(input_.ranks, word)
    parts = []
    for band, start, stop in zip(input_.bands, input_.starts, [*input_.starts[1:], input_.vocab_size], strict=True):
        inside = rank.op("Clip", int(start), int(stop) - 1)
        rows = graph.linear(graph.rows(band.table.weight, inside - int(start)), band.projection)
        parts.append(rows * inside.op("Equal", rank).cast(FLOAT).unsqueeze(1))
    return graph.op("Sum", *parts)


def _features(input_: FeaturesInput, word: Value, history: Value) -> Value:
    alone = word.graph.rows(input_.word_vectors(), word)
    if not input_.history:
        return alone
    places = hashes(history, input_.history + 1).cut(1, 1).op("Mod", input_.ngrams.rows)
    return alone + word.graph.rows(input_.ngrams.weight, places).sum(1)


def _recurrent(cell: Callable[..., Value], step: StepGraph, encoder: Any, x: Value) -> Value:
    embedded = x
    for index, layer in enumerate(encoder.layers):
        h = step.old(f"h{index}", StateTensor(FLOAT, [encoder.options.dim]))
        from_x = step.graph.linear(x, layer.weight_ih_l0, layer.bias_ih_l0)
        from_h = step.graph.linear(h, layer.weight_hh_l0, layer.bias_hh_l0)
        x = step.new(f"h{index}", cell(step, index, encoder.options.dim, h, from_x, from_h))
    x = _linear(x, encoder.projection) if encoder.options.projection else x
    return x + embedded if encoder.options.skip else x


def _lstm_cell(step: StepGraph, index: int, dim: int, h: Value, from_x: Value, from_h: Value) -> Value:
    input_gate, forget_gate, candidate, output_gate = (from_x + from_h).split(4, dim)
    kept = forget_gate.op("Sigmoid") * step.old(f"cell{index}", StateTensor(FLOAT, [dim]))
    cell = step.new(f"cell{index}", kept + input_gate.op("Sigmoid") * candidate.op("Tanh"))
    return output_gate.op("Sigmoid") * cell.op("Tanh")


def _gru_cell(step: StepGraph, index: int, dim: int, h: Value, from_x: Value, from_h: Value) -> Value:
    reset_gate, update_gate = (from_x + from_h).split(2, dim)
    candidate = (from_x.cut(1, 2 * dim) + reset_gate.op("Sigmoid") * from_h.cut(1, 2 * dim)).op("Tanh")
    return candidate + update_gate.op("Sigmoid") * (h - candidate)


def _window(step: StepGraph, encoder: Any, x: Value) -> Value:
    return step.carried(
        "inputs", StateTensor(FLOAT, [encoder.options.window, encoder.dim]), lambda old: _shifted(old, x)
    )


def _cbow(step: StepGraph, encoder: Any, x: Value) -> Value:
    return _window(step, encoder, x).sum(1) * (1 / encoder.options.window)


def _feedforward(step: StepGraph, encoder: Any, x: Value) -> Value:
    x = _window(step, encoder, x).op("Flatten")
    for layer in encoder.layers:
        x = _linear(x, layer).op("Tanh")
    return x


def _transformer(step: StepGraph, encoder: Any, x: Value) -> Value:
    """As in `Windowed`, a full window drops its first stride and its cache, and is read again."""
    graph = step.graph
    options = encoder.options
    heads = options.heads
    key_heads = options.key_heads
    width = options.head_dim
    held = step.old("inputs", StateTensor(FLOAT, ["time", encoder.dim]))
    is_full = held.size(1).op("Equal", encoder.window).cast(INT)
    cached = held.size(1) - is_full * encoder.window
    held = step.new("inputs", graph.concat([held.cut(1, is_full * encoder.stride), x.unsqueeze(1)], 1))
    x = held.cut(1, cached)
    positions = graph.range(cached, held.size(1)).unsqueeze(1)
    is_rotary = options.is_rotary
    hidden = graph.range(0, held.size(1)).op("Greater", positions)
    angles = (positions + (0 if is_rotary else FIRST_SINUSOID)).cast(FLOAT) * encoder.frequencies("cpu").numpy()
    cos, sin = angles.op("Cos"), angles.op("Sin")
    if options.is_qwen3:
        x = x * float(EMBEDDING_SCALE) + encoder.scaled_and_offset(torch.zeros(encoder.dim))
    elif not is_rotary:
        x = x * encoder.dim**0.5 + graph.concat([sin, cos], 1)

    def rotated(x: Value) -> Value:
        if not is_rotary:
            return x
        a, b = x.split(2, width // 2)
        return graph.concat([a * cos - b * sin, a * sin + b * cos], -1)

    def extended(name: str, new: Value) -> Value:
        part = StateTensor(FLOAT, [key_heads, "time", width])
        whole = step.carried(name, part, lambda old: graph.concat([old.cut(2, 0, cached), new], 2))
        return whole if key_heads == heads else whole.op("Gather", np.arange(heads) * key_heads // heads, axis=1)

    def activation(x: Value) -> Value:
        if options.is_qwen3:
            gate, value = x.split(2, options.inner_dim)
            return gate * gate.op("Sigmoid") * value
        return x * ((x * math.sqrt(0.5)).op("Erf") + 1.0) * 0.5 if is_rotary else x.op("Relu")

    for index, block in enumerate(encoder.blocks):
        qkv = _linear(_normed(x, block.attention_norm), block.qkv).op("Reshape", [0, 0, -1, width])
        qkv = qkv.op("Transpose", perm=[0, 2, 1, 3])
        q = qkv.cut(1, 0, heads)
        k, v = qkv.cut(1, heads).split(2, key_heads, 1)
        if options.is_qwen3:
            q, k = _normed(q, block.query_norm), _normed(k, block.key_norm)
        k, v = extended(f"keys{index}", rotated(k)), extended(f"values{index}", v)
        scores = hidden.op("Where", OOV_ID, rotated(q) @ k.op("Transpose", perm=[0, 1, 3, 2]) * width**-0.5)
        attended = (scores.op("Softmax") @ v).op("Transpose", perm=[0, 2, 1, 3]).op("Reshape", [0, 0, encoder.dim])
        x = x + _linear(attended, block.attention_out)
        x = x + _linear(activation(_linear(_normed(x, block.mlp_norm), block.mlp_in)), block.mlp_out)
    last = x.op("Gather", -1, axis=1)
    return _normed(last, encoder.norm) if is_rotary else last


def _attention(step: StepGraph, pointer: Pointer, hidden: Value, embedded: Value, history: Value) -> Value:
    width = pointer.width
    projected = _linear(hidden, pointer.projection)
    if isinstance(pointer, CachePointer):
        query = projected.cut(1, 0, width)
        own = _linear(_over_rms(embedded, EPSILON), pointer.word_keys) * WORD_GAIN
        following = _over_rms(query, EPSILON) * (CACHE_GAIN * width**-0.5)
    else:
        query, own, following = projected.split(3, width)
    sentinel, *gains = projected.cut(1, pointer.vectors * width).split(1 + pointer.matches, 1)
    before = step.old("next_key", StateTensor(FLOAT, [width]))
    step.new("next_key", following)
    keys = step.carried("copy_keys", StateTensor(FLOAT, [pointer.size, width]), lambda old: _shifted(old, own + before))
    scores = (keys @ query.unsqueeze(2)).sum(2) + pointer.by_distance
    held = history.cut(1, -pointer.size)
    matches: Value | float = 1.0
    for length, gain in zip(range(1, pointer.size), gains, strict=False):
        same = held.cut(1, 0, -length).op("Equal", held.op("Gather", [-length], axis=1))
        matches = same.cast(FLOAT).op("Pad", [0, length, 0, 0]) * matches
        scores = scores + gain * matches
    scores = held.op("Equal", 0).op("Where", OOV_ID, scores)
    return step.graph.concat([scores, sentinel + SENTINEL], 1).op("LogSoftmax", axis=1)


INPUT_FORMS: dict[str, Callable[[Any, Value, Value], Value]] = {
    "table": _table,
    "adaptive": _adaptive,
    "features": _features,
}
ENCODER_FORMS: dict[str, Callable[[StepGraph, Any, Value], Value]] = {
    "lstm": partial(_recurrent, _lstm_cell),
    "gru": partial(_recurrent, _gru_cell),
    "transformer": _transformer,
    "feedforward": _feedforward,
    "cbow": _cbow,
}


def hashes(history: Value, count: int) -> Value:
    """`history_hashes` of the last `count` ids, given each plus one."""

    def shifted(x: Value, bits: int) -> Value:  # ONNX shifts only unsigned numbers
        return x.op("BitwiseAnd", -(1 << bits)).op("Div", 1 << bits)

    latest_first = history.op("Gather", np.arange(-1, -count - 1, -1), axis=1)
    hashed = (latest_first * multipliers()[:count]).op("CumSum", 1)
    return shifted(hashed.op("BitwiseXor", shifted(hashed, 31)) * multipliers()[-1], 16)


def _shifted(old: Value, latest: Value) -> Value:
    return old.graph.concat([old, latest.unsqueeze(1)], 1).cut(1, 1)


def _linear(x: Value, layer: nn.Linear) -> Value:
    return x.graph.linear(x, layer.weight, layer.bias)


def _normed(x: Value, norm: nn.LayerNorm | nn.RMSNorm) -> Value:
    if isinstance(norm, nn.RMSNorm):
        return _over_rms(x, norm.eps) * norm.weight
    return x.op("LayerNormalization", norm.weight, norm.bias, epsilon=norm.eps)


def _over_rms(x: Value, epsilon: float | None) -> Value:
    return x.op("Div", ((x * x).op("ReduceMean", [-1]) + epsilon).op("Sqrt"))
