"""Converting between a tree's rows and a row for each word, for a run that starts from another kind of model."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lmtrain.sparse.gradients import sum_by
from lmtrain.stats.trees.tree import Tree


def path_sums(tree: Tree, rows: Tensor) -> Tensor:
    """[V, dim] Σ_s sign_s · row_s, over the steps s on the path to each word."""
    row, sign = map(torch.from_numpy, tree.steps())
    return _summed_down(tree, rows[row] * sign[:, None])


def softmax_rows(tree: Tree, rows: Tensor, unigram: np.ndarray) -> Tensor:
    """[V, dim] the gradient of log p(word | h) in h, where the tree predicts the unigram distribution.

        Σ_s (row_s - Σ_c p(c | the node of s) · row_c),   where the second child of a binary node has a row of zeros

    These are the paths' sums, less what each node's normaliser cancels. A flat softmax with them agrees with the tree
    to first order.
    """
    row, sign = map(torch.from_numpy, tree.steps())
    steps = rows[row] * (sign > 0)[:, None]
    above = _above(tree)
    mass = torch.from_numpy(tree.subtree_sums(unigram))
    means = sum_by(steps * (mass / mass[above]).to(steps)[:, None], above, len(above))
    return _summed_down(tree, steps - means[above])


def fitted_rows(tree: Tree, vectors: Tensor, unigram: np.ndarray) -> Tensor:
    """[rows, dim] whose `path_sums` are near the words' `vectors` [V, dim].

    From the root down, a step's row is the mean of what the words below it still lack. That is exact for a word with
    a row of its own. A binary node has one row for both children, and can only give them their difference.
    """
    row, sign = map(torch.from_numpy, tree.steps())
    above = _above(tree)
    mass = torch.from_numpy(tree.subtree_sums(unigram)).to(vectors)[:, None]
    means = torch.cat([vectors, vectors.new_zeros(len(above) - tree.words, vectors.shape[1])])
    for level in reversed(list(_levels(tree))):
        means.index_add_(0, above[level], means[level] * mass[level] / mass[above[level]])
    sharers = torch.bincount(row[sign != 0])[:, None]
    rows = vectors.new_zeros(tree.rows, vectors.shape[1])
    sums = torch.zeros_like(means)
    for level in _levels(tree):
        lacking = means[level] - sums[above[level]]
        rows.index_add_(0, row[level], lacking * sign[level, None] / sharers[row[level]])
        sums[level] = sums[above[level]] + rows[row[level]] * sign[level, None]
    return rows


def _summed_down(tree: Tree, steps: Tensor) -> Tensor:
    """[V, dim] from a vector for the step down to each vertex. It overwrites them."""
    above = _above(tree)
    steps[tree.words] = 0  # no step leads to the root
    for level in _levels(tree):
        steps[level] += steps[above[level]]
    return steps[: tree.words]


def _above(tree: Tree) -> Tensor:
    """[V + N] each vertex's parent as a vertex, and the root for the root."""
    return torch.from_numpy(tree.words + tree.parent.clip(min=0)).long()


def _levels(tree: Tree) -> Iterator[Tensor]:
    """The vertices at each depth below the root."""
    depth = torch.from_numpy(tree.layout.depth)
    yield from depth.argsort(stable=True).split(torch.bincount(depth).tolist())[1:]
