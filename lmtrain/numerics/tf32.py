"""Whether a GPU may round float32 factors to TF32's 10 bits, so that its tensor cores can multiply them.

torch's defaults allow that in cuDNN's recurrences and forbid it in matrix products. Its settings belong to the whole
process, and come in an older and a newer form. Parts of torch and Lightning raise if the two disagree, so both are set.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_BACKENDS: Any = torch.backends
_GPU_PRODUCTS = _BACKENDS.cuda.matmul
_GPU_RECURRENCES = _BACKENDS.cudnn.rnn
_CPU_PRODUCTS = _BACKENDS.mkldnn.matmul
_GPU_OPERATORS = (_GPU_PRODUCTS, _GPU_RECURRENCES, _BACKENDS.cudnn.conv)
_CPU_OPERATORS = (_CPU_PRODUCTS, _BACKENDS.mkldnn.rnn, _BACKENDS.mkldnn.conv)


@contextmanager
def true_float32() -> Iterator[None]:
    """A context in which float32 arithmetic keeps all its bits, whatever the program has set."""
    in_use = (*_GPU_OPERATORS, *_CPU_OPERATORS) if torch.cuda.is_initialized() else _CPU_OPERATORS
    if all(operator.fp32_precision in ("ieee", "none") for operator in in_use):  # a decoder comes here at every step
        yield
    else:
        with tf32(allowed=False):
            yield


@contextmanager
def tf32(*, allowed: bool) -> Iterator[None]:
    """A context that allows or forbids TF32 on a GPU. A CPU keeps all bits either way."""
    before = {operator: operator.fp32_precision for operator in (*_GPU_OPERATORS, *_CPU_OPERATORS)}
    _apply(dict.fromkeys(_GPU_OPERATORS, "tf32" if allowed else "ieee") | dict.fromkeys(_CPU_OPERATORS, "ieee"))
    try:
        yield
    finally:
        _apply(before)


def describe_tf32() -> str:
    operators = {"matrix products": _GPU_PRODUCTS, "recurrences": _GPU_RECURRENCES}
    rounded = [name for name, operator in operators.items() if operator.fp32_precision == "tf32"]
    return f"TF32 in training's float32 {' and '.join(rounded)}" if rounded else "no TF32"


def _apply(precisions: dict[Any, str]) -> None:
    """The older settings go first, since they write over the newer ones."""
    if precisions[_CPU_PRODUCTS] == "bf16":
        torch.set_float32_matmul_precision("medium")
    else:
        _BACKENDS.cuda.matmul.allow_tf32 = precisions[_GPU_PRODUCTS] == "tf32"
    _BACKENDS.cudnn.allow_tf32 = precisions[_GPU_RECURRENCES] == "tf32"
    for operator, precision in precisions.items():
        operator.fp32_precision = precision
