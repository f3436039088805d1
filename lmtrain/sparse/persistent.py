"""Gradients that stay allocated on a GPU, so that no shape depends on which rows a batch touches.

Such a gradient is as large as its table, and zero but for the rows that are flagged. It is an ordinary dense `.grad`
to everyone else. The optimizer visits only the flagged rows, and clears them.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lmtrain.runtime import jit
from lmtrain.sparse.gradients import rows_and_values

_gradients = WeakIdKeyDictionary()
_written_directly = WeakIdKeyDictionary()


class Runs(NamedTuple):
    """Row ids in an order in which equal ones are neighbours."""

    ids: Tensor
    order: Tensor  # where each of them was before

    @classmethod
    def of(cls, ids: Tensor) -> "Runs":
        return cls(*ids.sort(stable=True))


class PersistentGradient:
    def __init__(self, param: Tensor) -> None:
        self.values = torch.zeros_like(param, memory_format=torch.contiguous_format)
        self.touched = torch.zeros(len(param), dtype=torch.int8, device=param.device)
        self.is_clear = True
        param.register_hook(self._flag)

    def add(self, runs: Runs, values: Tensor, first: int = 0, factor: float = 1.0) -> None:
        """Row `first` is the table's first. Ids outside the table are passed over."""
        from lmtrain.sparse import rows_triton

        rows_triton.add(self.values, self.touched, *runs, values, first, factor)
        self.is_clear = False

    def take_in(self, gradient: Tensor) -> None:
        rows, values = rows_and_values(gradient)
        if rows is None:
            self.values += values
            self.touched.fill_(1)
            self.is_clear = False
        else:
            self.touched.index_select(0, rows)  # refuses a row that the table lacks
            self.add(Runs.of(rows), values)

    def _flag(self, gradient: Tensor | None) -> None:
        """Autograd is about to add a gradient from elsewhere, as a tied softmax gives."""
        if gradient is not None and not self.is_clear:
            rows, _ = rows_and_values(gradient)
            self.touched[slice(None) if rows is None else rows] = self.touched.new_ones(())


def write_directly(params: Iterable[Tensor]) -> None:
    """Has the backward pass put these parameters' row gradients into persistent ones, past autograd."""
    _written_directly.update(dict.fromkeys(params))


def is_written_directly(*params: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return all(param in _written_directly and param.requires_grad for param in params) and jit.runs_triton(*params)


def current(param: Tensor) -> PersistentGradient | None:
    """The parameter's `.grad`, if that is a persistent one."""
    gradient = _gradients.get(param)
    return gradient if gradient is not None and param.grad is gradient.values else None


def opened(param: Tensor) -> PersistentGradient:
    """Makes the parameter's `.grad` a persistent one with the same values, which the caller may add to."""
    if gradient := current(param):
        return gradient
    gradient = _gradients.get(param)
    if gradient is None or (gradient.values.shape, gradient.values.device) != (param.shape, param.device):
        gradient = _gradients[param] = PersistentGradient(param)
    elif not gradient.is_clear:  # it was dropped without a step
        gradient.values.zero_()
        gradient.touched.zero_()
        gradient.is_clear = True
    if param.grad is not None:
        gradient.take_in(param.grad)
    param.grad = gradient.values
    return gradient
