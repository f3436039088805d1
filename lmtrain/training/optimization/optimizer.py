"""A run's optimizer: one parameter group for each parameter, with its own method, rate, decay and placement."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from lmtrain.config.schema import OptimConfig
from lmtrain.encoders.transformer import FusedLinear
from lmtrain.model.language_model import LanguageModel
from lmtrain.optim import Group, RowAdam
from lmtrain.runtime.arithmetic import has_fast_bf16
from lmtrain.runtime.errors import InputError
from lmtrain.sparse.adam import Step, moment_dtype
from lmtrain.sparse.exchange import Capacities
from lmtrain.sparse.gradients import sum_by
from lmtrain.sparse.table import Table

if TYPE_CHECKING:
    from lmtrain.sparse.adam_triton import Update

_DECLARABLE_SETTINGS = ("lr", "betas", "eps", "weight_decay", "rowwise")

_MUON_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


def _declared_settings(module: nn.Module, optim: OptimConfig, step_tokens: int) -> dict[str, Any]:
    """What the module's `optimizer_settings` method asks for, as keys of a parameter group that uses Adam."""
    declare = getattr(module, "optimizer_settings", None)
    declared = {} if declare is None else dict(declare(optim, step_tokens))
    if not declared:
        return {}
    source = f"{type(module).__name__}.optimizer_settings"
    for key in declared:
        if key not in _DECLARABLE_SETTINGS:
            raise InputError(f"{source} returned {key!r}, but may set only {', '.join(_DECLARABLE_SETTINGS)}")
    try:  # torch checks no values in a parameter group, so let the constructor check them
        RowAdam([torch.zeros(1)], **declared)
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
    if "lr" in declared:
        declared["peak_lr"] = declared.pop("lr")
    return {"method": "adam"} | declared


def _special_settings(model: LanguageModel, optim: OptimConfig, step_tokens: int) -> dict[Tensor, dict[str, Any]]:
    """The settings of the parameters that don't follow the run's defaults."""
    settings: dict[Tensor, dict[str, Any]] = {}
    if optim.name == "muon":
        lookups = {part.weight for part in model.encoder.modules() if isinstance(part, nn.Embedding | Table)}
        matrices = (param for param in model.encoder.parameters() if param.dim() == 2 and param not in lookups)
        settings |= {param: {"method": "muon", "peak_lr": optim.muon_lr} for param in matrices}
    for module in model.modules():
        declared = _declared_settings(module, optim, step_tokens)
        if declared:
            settings |= dict.fromkeys(module.parameters(recurse=False), declared)
    if not optim.lr:  # a rate of 0 freezes the whole model
        settings = {param: own | {"peak_lr": 0.0} for param, own in settings.items()}
    return settings


class RunOptimizer(RowAdam):
    """Its state is saved under the parameters' names, so that checkpoints can find the sharded ones."""

    def __init__(
        self,
        model: LanguageModel,
        optim: OptimConfig,
        step_tokens: int,
        chunks: dict[str, nn.Parameter] | None = None,
        in_bf16: bool = False,
    ) -> None:
        """`chunks` stand in for the parameters of a sharded encoder. `in_bf16` is for the precision bf16-mixed."""
        chunks = chunks or {}
        sharded = model.sharded_names() | set(chunks)
        special = _special_settings(model, optim, step_tokens)
        tables = {module.weight for module in model.modules() if isinstance(module, Table)}
        scales = dict.fromkeys(model.head.parameters(), optim.head_lr_scale)
        scales |= dict.fromkeys(model.embedding.parameters(), optim.embedding_lr_scale)  # also when tied
        groups = [
            {
                "params": [chunks.get(name, param)],
                "name": name,
                "sharded": name in sharded,
                "method": "sgd" if optim.name == "sgd" else "adam",
                "momentum": optim.momentum,
                "peak_lr": optim.lr * scales.get(param, 1.0),
                "weight_decay": optim.weight_decay if param.dim() > 1 else 0.0,
                "rowwise": optim.rowwise and param in tables,
            }
            | special.get(param, {})
            for name, param in model.named_parameters()
        ]
        super().__init__(groups, optim.lr, (optim.beta1, optim.beta2), optim.eps)
        self.clip_norm(optim.clip)
        self.in_bf16 = in_bf16
        self._parts = {part.weight: part.parts for part in model.modules() if isinstance(part, FusedLinear)}
        self._is_sharded = bool(sharded)
        self._uses_sgd = optim.name == "sgd"
        #: If set, a step in which a sharded lookup exceeded its capacity is skipped.
        self.capacities: Capacities | None = None

    def moment_sizes(self) -> dict[Tensor, int]:
        """How many values its state will hold for each parameter that trains."""
        sizes = {}
        for param, group in self._groups().items():
            size = param.numel() if self._needs_first_moment(group) else 0
            if self._needs_second_moment(group):
                size += len(param) if group["rowwise"] and param.dim() == 2 else param.numel()
            sizes[param] = size if param.requires_grad else 0
        return sizes

    def scale_rates(self, factor: float) -> None:
        for group in self.param_groups:
            group["lr"] = group["peak_lr"] * factor

    def clip_norm(self, limit: float | None) -> None:
        """Applies in the next step. Without a limit the norm is still measured, to catch one that isn't finite."""
        self.max_grad_norm = limit or math.inf

    def clip_values(self, limit: float) -> None:
        self.clip_norm(None)
        for param in (group["params"][0] for group in self.param_groups):
            if param.grad is not None and param.grad.is_sparse:
                param.grad = param.grad.coalesce()
                param.grad.values().clamp_(-limit, limit)
            elif param.grad is not None:
                param.grad.clamp_(-limit, limit)

    def state_dict(self) -> dict[str, Any]:
        numbered = super().state_dict()
        groups = [group | {"params": [group["name"]]} for group in numbered["param_groups"]]
        state = {groups[index]["name"]: dict(moments) for index, moments in numbered["state"].items()}
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A table's placement is this run's own, since it may have changed with the number of ranks."""
        saved = {group["name"]: group for group in state_dict["param_groups"]}
        groups = [
            group | saved.get(group["name"], {}) | {"sharded": group["sharded"]}
            for group in self.state_dict()["param_groups"]
        ]
        super().load_state_dict({"state": state_dict["state"], "param_groups": groups})

    def _needs_second_moment(self, group: dict[str, Any]) -> bool:
        return group["method"] == "adam"

    def _needs_first_moment(self, group: Group) -> bool:
        return bool({"adam": group["betas"][0], "muon": True, "sgd": group["momentum"]}[group["method"]])

    def _next_step(self, group: Group, param: Tensor, scale: float = 1.0) -> Step:
        step = super()._next_step(group, param, scale)
        return step if group["method"] == "adam" else step._replace(step_size=float(group["lr"]))

    def _update(self, group: Group, param: Tensor, rows: Tensor | None, grad: Tensor, step: Step) -> None:
        if group["method"] == "adam":
            return super()._update(group, param, rows, grad, step)
        grad = grad.to(moment_dtype(param)) * step.grad_scale
        mean = self.state[param].get("exp_avg")
        if group["method"] == "muon":
            dense = grad if rows is None else sum_by(grad, rows, len(param))
            return self._muon(param, (param, dense, mean), step.step_size, step.shrink)
        return sgd(param, rows, grad, mean, step.step_size, group["weight_decay"], group["momentum"])

    def _muon(self, param: Tensor, tensors: tuple[Tensor, ...], lr: float | Tensor, shrink: float | Tensor) -> None:
        """Takes `param`'s (weights, gradient, mean). Projections that share a matrix are orthogonalised one by one."""
        in_bf16 = self.in_bf16 and has_fast_bf16(param.device)
        parts = (tensor.split(self._parts.get(param, len(param))) for tensor in tensors)
        for weights, grad, mean in zip(*parts, strict=True):
            muon(weights, grad, mean, lr, shrink, in_bf16)

    def steps_on_device(self) -> bool:
        return not self._uses_sgd and super().steps_on_device()

    def launch(self, update: "Update") -> Tensor:
        squares = super().launch(update)
        by_muon = [(index, entry) for index, entry in enumerate(update.entries) if entry.second is None]
        if by_muon:
            norm = squares.sum().sqrt()
            is_finite = norm.isfinite()
            scale = ((self.max_grad_norm or math.inf) / (norm + 1e-6)).clamp(max=1)
            for index, (param, grad, _, mean, _) in by_muon:
                assert mean is not None
                _, _, rate, _, shrink = update.rates(index)
                moved = param.clone()
                moved_mean = mean.clone()
                self._muon(param, (moved, grad * scale, moved_mean), rate, shrink)
                param.copy_(moved.where(is_finite, param))
                mean.copy_(moved_mean.where(is_finite, mean))
        return squares

    def _by_placement(self, groups: dict[Tensor, Group]) -> tuple[list[Tensor], list[Tensor]]:
        sharded = [param for param, group in groups.items() if group["sharded"]]
        return [param for param, group in groups.items() if not group["sharded"]], sharded

    def _sum_over_ranks(self, squares: Tensor) -> None:
        """Sums the shards' squared norms. An exceeded capacity makes the sum infinite, which skips the step."""
        if self.capacities is not None:
            squares[1:].masked_fill_(self.capacities.are_exceeded(), math.inf)
        if self._is_sharded:
            dist.all_reduce(squares[1:])


def sgd(
    param: Tensor, rows: Tensor | None, grad: Tensor, velocity: Tensor | None, lr: float, decay: float, momentum: float
) -> None:
    """v = μ v + g, and w -= rate · (g + μ v) (Sutskever, Martens, Dahl and Hinton, 2013), on the touched rows only."""
    index = ... if rows is None else rows
    if velocity is not None:
        velocity[index] = moved = grad.add(velocity[index], alpha=momentum)
        grad = grad.add(moved, alpha=momentum)
    param[index] = (param[index] * (1 - lr * decay)).sub_(grad, alpha=lr)


def muon(
    param: Tensor, grad: Tensor, mean: Tensor, lr: float | Tensor, shrink: float | Tensor, in_bf16: bool = False
) -> None:
    """w = shrink · w - rate · U Vᵀ, where U S Vᵀ is the gradient with Nesterov's momentum (Jordan et al., 2024)."""
    direction = orthogonalised(grad.lerp(mean.lerp_(grad, 1 - _MUON_MOMENTUM), _MUON_MOMENTUM), in_bf16)
    param.mul_(shrink).sub_(direction.mul_(lr * math.sqrt(max(1, len(param) / param.shape[1]))))


def orthogonalised(matrix: Tensor, in_bf16: bool = False) -> Tensor:
    """Newton-Schulz steps X ← P X, with P = a + b A + c A² and A = X Xᵀ, which bring all singular values near 1.

    They run on the small square A ← P A P, and X is multiplied once, by the product of all P. That is
    unstable in bf16, where each step multiplies X itself.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T, in_bf16).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-20)
    if in_bf16:
        x = matrix.bfloat16()
        for _ in range(_NEWTON_SCHULZ_STEPS):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x.to(matrix.dtype)
    gram = matrix @ matrix.T
    total = None
    for left in reversed(range(_NEWTON_SCHULZ_STEPS)):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        total = factor if total is None else factor @ total
        gram = factor @ gram @ factor if left else gram
    return total @ matrix  # type: ignore[operator]
