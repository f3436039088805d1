"""A word tree of any arity and depth.

One array defines a tree: `parent[vertex]` is the node above a vertex, where vertices 0..V-1 are the words
and vertex V + n is node n. Builders produce any such array, and `Tree` derives the layout that kernels read.
"""

from typing import NamedTuple

import numpy as np

from lmtrain.runtime import jit
from lmtrain.runtime.errors import InputError


class Layout(NamedTuple):
    """A tree of V words and N nodes. Vertex w < V is a word, and vertex V + n is node n.

    Nodes are numbered in preorder, so the root is node 0 and every node covers a run of leaves. A node
    with two children owns one row of the weight table, whose sigmoid is its first child's probability.
    A wider node owns a row for each child.
    """

    parent: np.ndarray  # [V + N] the node above a vertex; -1 for the root
    slot: np.ndarray  # [V + N] a vertex's place among its siblings
    depth: np.ndarray  # [V + N] decisions between the root and a vertex
    leaf_rank: np.ndarray  # [V] a word's place among the leaves, left to right
    child_start: np.ndarray  # [N + 1] offsets into `children`
    children: np.ndarray  # [V + N - 1] vertices, grouped by parent
    row_start: np.ndarray  # [N + 1] offsets into the weight table


class Tree:
    def __init__(self, parent: np.ndarray, words: int, slot: np.ndarray | None = None) -> None:
        """Drops nodes with no word below them or a single child, and numbers the rest in preorder.

        Siblings come in the order of their `slot`, or else of their vertices.
        """
        parent = np.asarray(parent).astype(np.int64)
        nodes = len(parent) - words
        in_range = parent.ndim == 1 and words >= 2 and nodes >= 1 and parent.max() < nodes and parent.min() >= -1
        if not in_range or parent[:words].min() < 0 or np.count_nonzero(parent < 0) != 1:
            raise InputError("not a tree: every word and node but one root needs a parent among the nodes")
        if slot is not None and slot.shape != parent.shape:
            raise InputError("not a tree: it needs one slot for each word and node")
        order = _preorder(parent, words, _sibling_order(parent, slot))
        if len(order) != len(parent):
            raise InputError("not a tree: its nodes form a cycle")
        simplified = _simplified(parent, words, order)
        if slot is not None:
            if len(simplified) != len(parent):
                raise InputError("not a tree with slots: one of its nodes has fewer than two children")
            slot = np.concatenate([slot[:words], slot[order[order >= words]]])
        self.words = words
        self.layout = _layout(simplified, words, _sibling_order(simplified, slot))

    @property
    def parent(self) -> np.ndarray:
        return self.layout.parent

    @property
    def rows(self) -> int:
        return int(self.layout.row_start[-1])

    def subtree_sums(self, weights: np.ndarray) -> np.ndarray:
        """[V + N] the total weight of the words under each vertex."""
        return _subtree_sums(self.parent, np.asarray(weights, np.float64))

    def row_vertices(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns two [rows] arrays: the child that each row scores, and its sibling or, if it has many, its parent."""
        tree = self.layout
        node = np.repeat(np.arange(len(tree.row_start) - 1), np.diff(tree.row_start))
        child = tree.child_start[node] + np.arange(self.rows) - tree.row_start[node]
        is_binary = np.diff(tree.child_start)[node] == 2
        return tree.children[child], np.where(is_binary, tree.children[tree.child_start[node] + 1], self.words + node)

    def steps(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns two [V + N] arrays: the row that scores the step down to a vertex, and its sign. The root's is 0."""
        tree = self.layout
        node = tree.parent.clip(min=0)
        is_negated = (np.diff(tree.child_start)[node] == 2) & (tree.slot == 1)
        signs = np.where(is_negated, -1, 1) * (tree.parent >= 0)
        return (tree.row_start[node] + tree.slot - is_negated).astype(np.int64), signs.astype(np.int8)

    def unigram_biases(self, unigram: np.ndarray) -> np.ndarray:
        """[rows] the biases that, with zero weights, give each word its probability in `unigram`."""
        log_mass = np.log(self.subtree_sums(unigram))
        own, against = self.row_vertices()
        return log_mass[own] - log_mass[against]

    def rows_per_token(self, unigram: np.ndarray) -> float:
        """The expected number of rows on a token's path."""
        return float(self.subtree_sums(unigram)[self.words :] @ np.diff(self.layout.row_start))

    def rows_per_batch(self, unigram: np.ndarray, tokens: int) -> float:
        """The expected number of distinct rows that `tokens` independent tokens touch."""
        missed = np.clip(1 - self.subtree_sums(unigram)[self.words :], 0, 1) ** tokens
        return float((1 - missed) @ np.diff(self.layout.row_start))

    def grafted(self, hosts: np.ndarray) -> tuple["Tree", np.ndarray]:
        """Adds a new word beside each word in `hosts`. Returns the new tree, and [rows] which of its rows are old.

        A host's place goes to a binary node, with the host on one side and a balanced tree of its new words on the
        other. Every old decision therefore stays as it was, and the old rows keep their order.
        """
        old = self.words
        added = len(hosts)
        nodes = len(self.parent) - self.words
        new_by_host = np.argsort(hosts, kind="stable")
        distinct, first, sizes = np.unique(hosts[new_by_host], return_index=True, return_counts=True)
        # A host's k words and k new nodes form a heap: place p is under place p // 2, and the words are at k..2k - 1.
        top = nodes + np.repeat(first, sizes)
        node_place = np.arange(added) - np.repeat(first, sizes)
        word_place = node_place + np.repeat(sizes, sizes)
        unset = np.zeros(added, np.int64)
        parent = np.concatenate([self.parent[:old], unset, self.parent[old:], top + node_place // 2])
        slot = np.concatenate([self.layout.slot[:old], unset, self.layout.slot[old:], node_place % 2])
        parent[old + new_by_host] = top + word_place // 2
        slot[old + new_by_host] = word_place % 2
        forks = old + added + nodes + first
        parent[forks] = parent[distinct]
        slot[forks] = slot[distinct]
        parent[distinct] = nodes + first
        slot[distinct] = 0
        tree = Tree(parent, old + added, slot)
        is_old_node = tree.subtree_sums(np.arange(tree.words) < old)[tree.words :] > 1
        return tree, np.repeat(is_old_node, np.diff(tree.layout.row_start))


def _sibling_order(parent: np.ndarray, slot: np.ndarray | None) -> np.ndarray:
    return np.arange(len(parent)) if slot is None else np.argsort(slot, kind="stable")


@jit.compiled
def _children(parent: np.ndarray, words: int, siblings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    start = np.zeros(len(parent) - words + 1, np.int64)
    for node in parent:
        if node >= 0:
            start[node + 1] += 1
    start = np.cumsum(start)
    children = np.empty(len(parent) - 1, np.int64)
    filled = start.copy()
    for vertex in siblings:
        node = parent[vertex]
        if node >= 0:
            children[filled[node]] = vertex
            filled[node] += 1
    return start, children


@jit.compiled
def _preorder(parent: np.ndarray, words: int, siblings: np.ndarray) -> np.ndarray:
    """The vertices that the root reaches. Iterative, since a tree can be as deep as it has words."""
    start, children = _children(parent, words, siblings)
    order = np.empty(len(parent), np.int64)
    stack = np.empty(len(parent), np.int64)
    stack[0] = np.argmin(parent)
    pending = 1
    done = 0
    while pending:
        pending -= 1
        order[done] = vertex = stack[pending]
        done += 1
        if vertex >= words:
            for k in range(start[vertex - words + 1] - 1, start[vertex - words] - 1, -1):
                stack[pending] = children[k]
                pending += 1
    return order[:done]


@jit.compiled
def _simplified(parent: np.ndarray, words: int, order: np.ndarray) -> np.ndarray:
    """The parent array without the nodes that have fewer than two children with words below them."""
    live_children = np.zeros(len(parent), np.int64)
    for vertex in order[:0:-1]:
        if vertex < words or live_children[vertex]:
            live_children[words + parent[vertex]] += 1
    result = np.empty(words + np.count_nonzero(live_children > 1), np.int64)
    nearest_kept = np.empty(len(parent) - words, np.int64)
    kept = 0
    for vertex in order:
        above = nearest_kept[parent[vertex]] if parent[vertex] >= 0 else -1
        if vertex < words:
            result[vertex] = above
        elif live_children[vertex] > 1:
            result[words + kept] = above
            nearest_kept[vertex - words] = kept
            kept += 1
        else:
            nearest_kept[vertex - words] = above
    return result


@jit.compiled
def _depths(parent: np.ndarray, words: int) -> np.ndarray:
    depth = np.zeros(len(parent), np.int32)
    for vertex in range(words + 1, len(parent)):
        depth[vertex] = depth[words + parent[vertex]] + 1
    for word in range(words):
        depth[word] = depth[words + parent[word]] + 1
    return depth


@jit.compiled
def _subtree_sums(parent: np.ndarray, weights: np.ndarray) -> np.ndarray:
    words = len(weights)
    sums = np.zeros(len(parent))
    for word in range(words):
        sums[word] = weights[word]
        sums[words + parent[word]] += weights[word]
    for vertex in range(len(parent) - 1, words, -1):
        sums[words + parent[vertex]] += sums[vertex]
    return sums


def _layout(parent: np.ndarray, words: int, siblings: np.ndarray) -> Layout:
    child_start, children = _children(parent, words, siblings)
    slot = np.zeros(len(parent), np.int32)
    slot[children] = np.arange(len(children)) - child_start[parent[children]]
    order = _preorder(parent, words, siblings)
    leaf_rank = np.empty(words, np.int32)
    leaf_rank[order[order < words]] = np.arange(words)
    arity = np.diff(child_start)
    row_start = np.concatenate([[0], np.cumsum(np.where(arity == 2, 1, arity))])
    arrays = parent, slot, _depths(parent, words), leaf_rank, child_start, children, row_start
    return Layout(*(array.astype(np.int32) for array in arrays))
