"""Word embeddings that are read from a tree's rows: weight tying (Press and Wolf, 2017) for a hierarchical softmax.

    x_w = g ⊙ Σ_s sign_s · row_s,   over the steps s on the path from the root to word w

A step's row is the one that scores the child taken. Under a binary node that is the node's one row, negated for the
second child. A rare word thus shares its class's row, and its own row learns as an input and as an output.
"""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lmtrain.heads.tree.loss_reference import TreePaths
from lmtrain.runtime import jit
from lmtrain.runtime.limits import outside_graph
from lmtrain.sparse.exchange import Exchange
from lmtrain.sparse.table import OutputTable, Table

_ROW_STD = 0.05


class _TreeHead(Protocol):
    """Loading a state replaces the head's paths, so they are read from it on every call."""

    dim: int
    options: Any
    nodes: OutputTable
    paths: TreePaths


class PathSums(nn.Module):
    """Maps ids [...] to embeddings [..., dim]. Only the gain is its own: the rows stay the head's."""

    def __init__(self, head: _TreeHead) -> None:
        super().__init__()
        self._head = (head,)  # in a tuple, so that it is no submodule
        self.gain = nn.Parameter(torch.ones(head.dim))
        self.exchange = Exchange()  # the head's own has room for whole nodes, which is far more than paths need
        head.nodes.weight = Table(head.nodes.rows, head.dim, std=_ROW_STD, sharded=self.is_sharded).weight

    @property
    def is_sharded(self) -> bool:
        return self._head[0].nodes.is_sharded

    @outside_graph
    def forward(self, ids: Tensor) -> Tensor:
        head = self._head[0]
        rows, signs = head.paths.steps(ids.flatten())
        is_compiled = head.options.fused and jit.runs_compiled(self.gain) and not jit.runs_triton(self.gain)
        if is_compiled and not self.is_sharded:
            sums = head.nodes.weighted_sums(rows, signs)
        else:  # the reference, in which no shape depends on the ids
            sums = (self._lookup(rows) * signs[..., None]).sum(1)
        return (sums * self.gain).view(*ids.shape, head.dim)

    def _lookup(self, rows: Tensor) -> Tensor:
        nodes = self._head[0].nodes
        if not nodes.is_sharded:
            return nodes(rows)
        return self.exchange.fetch([rows], [[nodes.weight]], nodes.sparse)[0].unflatten(0, rows.shape)
