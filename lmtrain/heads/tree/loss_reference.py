"""A tree's paths on the head's device, and its loss in plain torch: the reference for the CPU and GPU kernels.

A token's logits fill one row of a matrix as wide as the tree's widest path, the root's logits first. No shape depends
on the targets, so there is no GPU sync, and the loss can be traced into one graph.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lmtrain.runtime import jit
from lmtrain.stats.trees.tree import Layout, Tree

_LAYOUT = ["child" if name == "children" else name for name in Layout._fields]  # a module has `children` already
_GATHERED_ELEMENTS = 1 << 25
_PRODUCT_SPEEDUP = 32  # a matrix product scores about this many rows in the time that it takes to gather one


class NodeRows(NamedTuple):
    """The nodes' table, or a copy of only those rows that a batch reaches."""

    weight: Tensor
    bias: Tensor
    row_start: Tensor  # [nodes + 1] offsets into `weight`. A node that was left out has no rows
    row_node: Tensor  # [rows] the node that owns each row


class Route(NamedTuple):
    """The decisions of N tokens from the root down. Padding decisions have no rows, and every path ends in one."""

    node: Tensor  # [N, depth + 1]
    slot: Tensor  # [N, depth + 1] the child taken
    width: Tensor  # [N, depth + 1] the node's rows
    start: Tensor  # [N, depth + 1] the column of its first logit
    decision: Tensor  # [N, columns] the decision that each column belongs to

    def rows(self, row_start: Tensor) -> Tensor:
        """[N, columns] the row that each column scores. Padding gets row 0, which every batch reads anyway."""
        column = torch.arange(self.decision.shape[1], device=row_start.device)
        rows = (row_start[self.node] - self.start).gather(1, self.decision) + column
        return rows.where(self.is_used(), 0)

    def is_used(self) -> Tensor:
        return self.decision < self.node.shape[1] - 1


@jit.compiled
def _columns_and_leaves(tree: Layout) -> tuple[np.ndarray, np.ndarray]:
    words = len(tree.leaf_rank)
    nodes = len(tree.row_start) - 1
    column = np.zeros(nodes, np.int32)
    leaves = np.empty((nodes, 2), np.int32)
    for node in range(1, nodes):  # in preorder, so after its parent
        above = tree.parent[words + node]
        column[node] = column[above] + tree.row_start[above + 1] - tree.row_start[above]
    for node in range(nodes - 1, -1, -1):
        left = tree.children[tree.child_start[node]]
        right = tree.children[tree.child_start[node + 1] - 1]
        leaves[node, 0] = tree.leaf_rank[left] if left < words else leaves[left - words, 0]
        leaves[node, 1] = tree.leaf_rank[right] + 1 if right < words else leaves[right - words, 1]
    return column, leaves


class TreePaths(nn.Module):
    """The tree's arrays as buffers, which move with the head. They are derived from the tree, so none is saved."""

    parent: Tensor
    slot: Tensor
    leaf_rank: Tensor
    row_start: Tensor
    above: Tensor  # [V + nodes] the parent as a vertex, and the root for the root
    column: Tensor  # [nodes] where a node's logits start, on every path through it
    leaves: Tensor  # [nodes, 2] the range of `leaf_rank` below a node
    row_node: Tensor  # [rows]
    step_row: Tensor  # [V + nodes] the row that scores the step down to a vertex
    step_sign: Tensor  # [V + nodes]

    def __init__(self, tree: Tree) -> None:
        super().__init__()
        layout = tree.layout
        widths = np.diff(tree.layout.row_start)
        column, leaves = _columns_and_leaves(layout)
        row_node = np.repeat(np.arange(len(widths), dtype=np.int32), widths)
        arrays = *layout, tree.words + layout.parent.clip(min=0), column, leaves, row_node, *tree.steps()
        names = *_LAYOUT, "above", "column", "leaves", "row_node", "step_row", "step_sign"
        for name, array in zip(names, arrays, strict=True):
            self.register_buffer(name, torch.from_numpy(array), persistent=False)
        self.max_depth = int(layout.depth.max())
        self.columns = int((column + widths).max())
        self.root_rows = int(widths[0])

    def layout(self) -> list[Tensor]:
        return [getattr(self, name) for name in _LAYOUT]

    def whole(self, weight: Tensor, bias: Tensor) -> NodeRows:
        return NodeRows(weight, bias, self.row_start, self.row_node)

    def part(self, rows: Tensor, weight: Tensor, bias: Tensor) -> NodeRows:
        """`NodeRows` for a copy of these sorted rows, which must include all of a node's rows or none."""
        row_start = torch.searchsorted(rows.int(), self.row_start, out_int32=True)
        return NodeRows(weight, bias, row_start, self.row_node.index_select(0, rows))

    def steps(self, words: Tensor) -> tuple[Tensor, Tensor]:
        """[N, depth] the rows on each word's path, and their signs. Padding has the sign 0."""
        vertex = self._vertices(words)
        return self.step_row[vertex], self.step_sign[vertex]

    def _vertices(self, words: Tensor) -> Tensor:
        """[N, depth] the vertices on the way down to each word. A shorter path is padded in front with the root."""
        self.leaf_rank.index_select(0, words)  # a bounds check on the ids
        vertices = [words.int()]
        for _ in range(self.max_depth - 1):
            vertices.append(self.above.index_select(0, vertices[-1]))
        return torch.stack(vertices[::-1], 1)

    def route(self, target: Tensor) -> Route:
        words = len(self.leaf_rank)
        vertex = F.pad(self._vertices(target), (0, 1), value=words)  # the root, which no decision leads to
        node = self.parent[vertex].clamp(min=0).long()
        width = (self.row_start[node + 1] - self.row_start[node]).long() * (vertex != words)  # padding has no rows
        stop = width.cumsum(1)
        column = torch.arange(self.columns, device=target.device).repeat(len(target), 1)
        decision = torch.searchsorted(stop, column, right=True).clamp(max=self.max_depth)
        return Route(node, self.slot[vertex].long(), width, stop - width, decision)


def _dots_by_gather(hidden: Tensor, weight: Tensor, rows: Tensor) -> Tensor:
    return (F.embedding(rows, weight).to(hidden.dtype) * hidden[:, None]).sum(2)


def _dots_by_matmul(hidden: Tensor, weight: Tensor, rows: Tensor) -> Tensor:
    return F.linear(hidden, weight.to(hidden.dtype)).gather(1, rows)


def _row_dots(hidden: Tensor, weight: Tensor, rows: Tensor) -> Tensor:
    """[N, K] hidden[n] · weight[rows[n, k]], in bounded memory."""
    if len(weight) <= _PRODUCT_SPEEDUP * rows.shape[1]:
        dots = _dots_by_matmul
        elements = len(weight)
    else:
        dots = _dots_by_gather
        elements = rows.shape[1] * hidden.shape[1]
    size = max(1, (_GATHERED_ELEMENTS if hidden.is_cpu else 8 * _GATHERED_ELEMENTS) // max(1, elements))
    if size >= len(hidden):
        return dots(hidden, weight, rows)
    chunks = zip(hidden.split(size), rows.split(size), strict=True)
    return torch.cat([checkpoint(dots, part, weight, ids, use_reentrant=False) for part, ids in chunks])


def tree_loss(hidden: Tensor, table: NodeRows, maxent_logits: Tensor | None, route: Route, root_rows: int) -> Tensor:
    """-log P(target) [N]. `maxent_logits` [N, columns] is added to the logits."""
    rows = route.rows(table.row_start)
    at_root = F.linear(hidden, table.weight[:root_rows].to(hidden.dtype))
    logits = torch.cat([at_root, _row_dots(hidden, table.weight, rows[:, root_rows:])], 1) + table.bias[rows]
    logits = (logits if maxent_logits is None else logits + maxent_logits).where(route.is_used(), -torch.inf)
    # A sigmoid is a softmax whose second logit is zero. Padding has only that one, and so costs nothing.
    implied = torch.zeros_like(route.width, dtype=logits.dtype).masked_fill(route.width > 1, -torch.inf)
    top = implied.scatter_reduce(1, route.decision, logits.detach(), "amax")
    terms = (logits - top.gather(1, route.decision)).exp()
    total = (implied - top).exp().scatter_add(1, route.decision, terms)
    has_row = route.slot < route.width
    target_logit = logits.gather(1, (route.start + route.slot) * has_row).where(has_row, 0)
    return (top - target_logit + total.log()).sum(1)
