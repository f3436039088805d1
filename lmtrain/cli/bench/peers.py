"""Other libraries' output layers, each with torch's fused Adam."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# As shares of the vocabulary. At 267,735 words they run from 100/1k/10k/50k to 20k/60k.
_CUTOFF_SHARES = (
    (0.000374, 0.00374, 0.0374, 0.187),
    (0.000934, 0.00934, 0.0467, 0.187),
    (0.000747, 0.00747, 0.0747),
    (0.00187, 0.0187, 0.187),
    (0.00187, 0.0112, 0.0747),
    (0.00374, 0.0374, 0.187),
    (0.00747, 0.0374, 0.187),
    (0.0747, 0.224),
)


class CrossEntropy(nn.Linear):
    def forward(self, hidden: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        return F.cross_entropy(super().forward(hidden), target)


class ChunkedCrossEntropy(nn.Linear):
    def forward(self, hidden: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        options = nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(hidden, self.weight, target, linear_bias=self.bias, options=options)


class CutCrossEntropy(nn.Linear):
    def forward(self, hidden: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        from cut_cross_entropy import linear_cross_entropy

        return linear_cross_entropy(hidden.bfloat16(), self.weight.bfloat16(), target)  # it needs 16 bits


class Liger(nn.Linear):
    def forward(self, hidden: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        loss = import_module("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss()
        return loss(self.weight, hidden, target)


class Adaptive(nn.AdaptiveLogSoftmaxWithLoss):
    def forward(self, hidden: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        if hidden.is_cpu and torch.is_autocast_enabled("cpu"):  # there it needs its input in the logits' dtype
            hidden = hidden.bfloat16()
        return super().forward(hidden, target).loss


def full_peers(dim: int, words: int, device: torch.device) -> dict[str, Callable[[], nn.Module]]:
    peers: dict[str, Callable[[], nn.Module]] = {"torch cross_entropy": partial(CrossEntropy, dim, words)}
    if device.type == "cuda" and hasattr(nn, "LinearCrossEntropyOptions"):  # on a CPU a step takes minutes
        peers["torch linear_cross_entropy, chunked"] = partial(ChunkedCrossEntropy, dim, words)
    if device.type == "cuda" and find_spec("cut_cross_entropy"):
        peers["cut-cross-entropy"] = partial(CutCrossEntropy, dim, words, bias=False)
    if device.type == "cuda" and find_spec("liger_kernel"):
        peers["Liger"] = partial(Liger, dim, words, bias=False)
    return peers


def adaptive_peers(dim: int, words: int) -> dict[str, Callable[[], nn.Module]]:
    """Candidate cutoffs, at torch's default `div_value` of 4. They need ids in order of frequency."""
    peers: dict[str, Callable[[], nn.Module]] = {}
    for shares in _CUTOFF_SHARES:
        cutoffs = sorted({max(1, int(float(f"{share * words:.2g}"))) for share in shares})
        while len(cutoffs) > 1 and dim < 4 ** len(cutoffs):  # the last tail would have no width
            cutoffs.pop()
        peers[f"torch adaptive {'/'.join(map(str, cutoffs))}"] = partial(Adaptive, dim, words, cutoffs)
    return peers


def peer_optimizer(peer: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(peer.parameters(), lr=1e-3, fused=True)
