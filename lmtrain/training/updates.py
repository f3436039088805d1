"""The updates that a run's optimizer has beside Adam's. Weight decay is decoupled in all of them."""

import math

import torch
from torch import Tensor

_MUON_MOMENTUM = 0.95
_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


def sgd(
    param: Tensor, rows: Tensor | None, grad: Tensor, velocity: Tensor | None, lr: float, decay: float, momentum: float
) -> None:
    """v = μ v + g, and w -= rate · (g + μ v) (Sutskever, Martens, Dahl and Hinton, 2013), on the touched rows only."""
    index = ... if rows is None else rows
    if velocity is not None:
        velocity[index] = moved = grad.add(velocity[index], alpha=momentum)
        grad = grad.add(moved, alpha=momentum)
    param[index] = (param[index] * (1 - lr * decay)).sub_(grad, alpha=lr)


def muon(param: Tensor, grad: Tensor, mean: Tensor, lr: float, decay: float) -> None:
    """w -= rate · U Vᵀ, where U S Vᵀ is the gradient with Nesterov's momentum (Jordan et al., 2024)."""
    direction = orthogonalised(grad.lerp(mean.lerp_(grad, 1 - _MUON_MOMENTUM), _MUON_MOMENTUM))
    param.mul_(1 - lr * decay).sub_(direction, alpha=lr * math.sqrt(max(1, len(param) / param.shape[1])))


def orthogonalised(matrix: Tensor) -> Tensor:
    """Newton-Schulz steps X ← P X, with P = a + b A + c A² and A = X Xᵀ, which bring all singular values near 1.

    They run on the small square A ← P A P, and X is multiplied once, by the product of all P.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    (a, b, c), matrix = _QUINTIC, matrix / matrix.norm().clamp(min=1e-20)
    gram, total = matrix @ matrix.T, None
    for left in reversed(range(_ITERATIONS)):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        total = factor if total is None else factor @ total
        gram = factor @ gram @ factor if left else gram
    return total @ matrix  # type: ignore[operator]
