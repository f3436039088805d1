"""Writing an ONNX graph as expressions, with weights in float32 or int8."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lmtrain.runtime.errors import require_extra

Shape = Sequence[int | str]

FLOAT, INT = 1, 7  # ONNX's numbers for float32 and int64
TO_THE_END = 2**62
_OPSET, _IR_VERSION = 18, 8


@dataclass(frozen=True)
class Value:
    graph: "Graph"
    name: str

    def op(self, kind: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.op(kind, self, *others, **attributes)

    def __add__(self, other: Any) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.op("Mul", other)

    def __matmul__(self, other: Any) -> "Value":
        return self.op("MatMul", other)

    def cut(self, axis: int, start: Any, stop: Any = TO_THE_END) -> "Value":
        return self.op("Slice", *(end if isinstance(end, Value) else [end] for end in (start, stop, axis)))

    def split(self, parts: int, size: int, axis: int = -1) -> list["Value"]:
        return [self.cut(axis, part * size, (part + 1) * size) for part in range(parts)]

    def unsqueeze(self, *axes: int) -> "Value":
        return self.op("Unsqueeze", list(axes))

    def sum(self, axis: int) -> "Value":
        return self.op("ReduceSum", [axis], keepdims=0)

    def cast(self, kind: int) -> "Value":
        return self.op("Cast", to=kind)

    def size(self, axis: int) -> "Value":
        """[1]."""
        return self.op("Shape", start=axis, end=axis + 1)


class Graph:
    """With `int8`, each row of a matrix is stored as bytes and one scale. Arithmetic stays in float32."""

    def __init__(self, int8: bool) -> None:
        self._onnx, self._int8 = require_extra("onnx", "onnx", "--format onnx"), int8
        self._nodes, self._constants, self._inputs, self._outputs = (list[Any]() for _ in range(4))
        self._tables: dict[int, tuple[Value, ...]] = {}
        self.bytes = 0

    def input(self, name: str, kind: int, shape: Shape) -> Value:
        self._inputs.append(self._onnx.helper.make_tensor_value_info(name, kind, shape))
        return Value(self, name)

    def output(self, name: str, value: Value, kind: int, shape: Shape) -> None:
        self._nodes.append(self._onnx.helper.make_node("Identity", [value.name], [name]))
        self._outputs.append(self._onnx.helper.make_tensor_value_info(name, kind, shape))

    def constant(self, value: Any) -> Value:
        if isinstance(value, Value):
            return value
        array = _array(value)
        self._constants.append(self._onnx.numpy_helper.from_array(array, name := f"c{len(self._constants)}"))
        self.bytes += array.nbytes
        return Value(self, name)

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        names, name = [self.constant(each).name for each in inputs], f"v{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(kind, names, [name], **attributes))
        return Value(self, name)

    def concat(self, parts: Sequence[Any], axis: int) -> Value:
        return self.op("Concat", *parts, axis=axis)

    def range(self, start: Any, stop: Value) -> Value:
        return self.op("Range", start.op("Squeeze") if isinstance(start, Value) else start, stop.op("Squeeze"), 1)

    def lookup(self, table: Any, ids: Value) -> Value:
        """In a vector of integers, which is stored narrow."""
        return self.op("Gather", _array(table).astype(np.int32), ids).cast(INT)

    def rows(self, matrix: Tensor, ids: Value) -> Value:
        if not self._int8:
            return self.op("Gather", matrix, ids)
        values, scales = _quantised(matrix)
        return self.op("Gather", values, ids).cast(FLOAT) * self.op("Gather", scales, ids)

    def elements(self, matrix: Tensor, places: Value) -> Value:
        """Of the flattened matrix."""
        if (key := id(matrix)) not in self._tables:  # the root and the nodes below it read one table
            parts = _quantised(matrix) if self._int8 else [_array(matrix)]
            self._tables[key] = tuple(self.constant(part.ravel()) for part in parts)
        values, *scales = self._tables[key]
        found = values.op("Gather", places)
        return found.cast(FLOAT) * scales[0].op("Gather", places.op("Div", matrix.shape[1])) if scales else found

    def linear(self, x: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
        """A runtime widens int8 matrices once, as it loads the graph."""
        if self._int8:
            values, scales = _quantised(weight)
            product = x @ (self.op("Cast", values.T, to=FLOAT) * scales.T)
        else:
            product = x @ weight.T
        return product if bias is None else product + bias

    def model(self, name: str) -> Any:
        helper = self._onnx.helper
        graph = helper.make_graph(self._nodes, name, self._inputs, self._outputs, self._constants)
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="lmtrain")


def _array(value: Any) -> np.ndarray:
    array = value.detach().numpy() if isinstance(value, Tensor) else np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _quantised(matrix: Tensor) -> tuple[np.ndarray, np.ndarray]:
    scales = np.abs(values := _array(matrix)).max(1, keepdims=True) / 127
    return np.rint(values / np.where(scales > 0, scales, 1)).astype(np.int8), scales
