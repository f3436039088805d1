"""One optimizer for dense and row-sparse gradients."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lmtrain.runtime.errors import InputError
from lmtrain.runtime.limits import outside_graph
from lmtrain.sparse import adam
from lmtrain.sparse.adam import inspect_gradients, moment_dtype

__all__ = ["RowAdam"]


class RowAdam(torch.optim.Optimizer):
    """AdamW that reads and writes only the rows that a sparse gradient names.

    Untouched rows keep their weights and moments, as in `torch.optim.SparseAdam`. With dense gradients it is
    `torch.optim.AdamW`. Moments are at least float32, and bf16 weights are rounded stochastically.

    Args:
        betas: with a first beta of 0 no first moment is kept, which saves its memory and its traffic.
        weight_decay: decoupled. A row decays in the steps that touch it.
        max_grad_norm: clips dense and sparse gradients of all groups by their one joint norm. That norm is then
            left in `grad_norm`, and a step in which it isn't finite changes nothing.
        rowwise: keep one second moment for each row of a matrix, which nearly halves the optimizer's memory.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        max_grad_norm: float | None = None,
        rowwise: bool = False,
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0 and eps > 0):
            raise ValueError(f"lr and weight_decay can't be negative, nor eps zero: got {lr}, {weight_decay}, {eps}")
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be in [0, 1), not {betas}")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, not {max_grad_norm}")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "rowwise": rowwise}
        super().__init__(params, defaults)
        self.max_grad_norm = max_grad_norm
        self.grad_norm: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "max_grad_norm": self.max_grad_norm, "grad_norm": self.grad_norm}

    @outside_graph
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = {param: group for group in self.param_groups for param in group["params"] if param.grad is not None}
        for param in groups:
            _require_fit(self.state.get(param), param, self._needs_second_moment(groups[param]))
        measured = self._measured_apart(groups) if self.max_grad_norm is not None and groups else []
        gradients, squares = inspect_gradients(list(groups), self._repeating, measured)
        scale = 1.0
        if self.max_grad_norm is not None and groups:
            self.grad_norm = math.sqrt(self._squared_norm(squares))
            if not math.isfinite(self.grad_norm):
                return loss
            scale = min(1.0, self.max_grad_norm / (self.grad_norm + 1e-6))
        for param, (rows, values) in gradients.items():
            self._update(groups[param], param, rows, values, scale)
        return loss

    @cached_property
    def _repeating(self) -> set[Tensor]:
        return set()

    def _measured_apart(self, groups: dict[Tensor, dict[str, Any]]) -> list[list[Tensor]]:
        """The lists of parameters whose gradients' squared norms `_squared_norm` gets."""
        return [list(groups)]

    def _squared_norm(self, squares: list[float]) -> float:
        return squares[0]

    def _needs_second_moment(self, group: dict[str, Any]) -> bool:
        return True

    def _state_of(self, group: dict[str, Any], param: Tensor) -> dict[str, Any]:
        state = self.state[param]
        if not state:
            state["step"] = 0
            if self._needs_second_moment(group):
                shape = (len(param), 1) if group["rowwise"] and param.dim() == 2 else param.shape
                state["exp_avg_sq"] = param.new_zeros(shape, dtype=moment_dtype(param))
        return state

    def _update(self, group: dict[str, Any], param: Tensor, rows: Tensor | None, grad: Tensor, scale: float) -> None:
        state = self._state_of(group, param)
        state["step"] += 1
        lr, (beta1, beta2) = float(group["lr"]), group["betas"]
        if beta1 and "exp_avg" not in state:
            state["exp_avg"] = param.new_zeros(param.shape, dtype=moment_dtype(param))
        correction = math.sqrt(1 - beta2 ** state["step"])
        step_size = lr * correction / (1 - beta1 ** state["step"])
        step = adam.Step(scale, beta1, beta2, step_size, group["eps"] * correction, 1 - lr * group["weight_decay"])
        adam.update(param, rows, grad, state.get("exp_avg"), state["exp_avg_sq"], step)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The base class would round the moments to their parameter's dtype, and checks no shape.
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        params, loaded = ((group, param) for group in self.param_groups for param in group["params"]), {}
        for key, (group, param) in zip(keys, params, strict=False):  # the base class refuses groups of other sizes
            if saved := state_dict["state"].get(key):
                loaded[param] = {"step": int(saved.get("step", -1))} | {
                    name: saved[name].to(param.device, moment_dtype(param), copy=True).contiguous()
                    for name in ("exp_avg", "exp_avg_sq")
                    if name in saved
                }
                _require_fit(loaded[param], param, self._needs_second_moment(group))
        super().load_state_dict({**state_dict, "state": {}})
        self.state.update(loaded)


def _require_fit(state: dict[str, Any] | None, param: Tensor, needs_second_moment: bool) -> None:
    """The kernels check no bounds, and anyone may have replaced the state or the parameter's data."""
    if not state:
        return
    if (needs_second_moment and "exp_avg_sq" not in state) or state.get("step", -1) < 0:
        raise InputError(f"RowAdam's state needs a step count and exp_avg_sq, but has {sorted(state)}")
    for name in state.keys() & {"exp_avg", "exp_avg_sq"}:
        moment = state[name]
        is_rowwise = name == "exp_avg_sq" and param.dim() == 2 and moment.shape == (len(param), 1)
        if not (moment.shape == param.shape or is_rowwise) or moment.device != param.device:
            raise InputError(
                f"the moments don't fit their parameter: {name} is {list(moment.shape)} on {moment.device}, and the "
                f"parameter {list(param.shape)} on {param.device}"
            )
