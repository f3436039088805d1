"""Hierarchical softmax in plain torch: the reference for the CPU kernels, and the path on other devices.

Everything is ragged. A token expands to its decisions and a decision to its node's rows, so no work is
spent on padding, and no Python loop runs over tokens, nodes or classes.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lmtrain.heads.kernels.maxent import Features, Runs
from lmtrain.heads.kernels.tree_plan import Plan, logit_runs
from lmtrain.runtime import jit
from lmtrain.runtime.transfer import upload_arrays
from lmtrain.sparse.gradients import sum_by
from lmtrain.stats.trees import Layout

_GATHERED_ELEMENTS = 1 << 25


def ragged(sizes: Tensor, total: int | None = None) -> tuple[Tensor, Tensor]:
    """For runs of these sizes laid end to end: each element's run, and its place within the run.

    Without their `total`, this waits for the device.
    """
    run = torch.repeat_interleave(sizes, output_size=total)
    return run, torch.arange(len(run), device=sizes.device) - (sizes.cumsum(0) - sizes)[run]


class Decisions(NamedTuple):
    """For N tokens, D decisions: all N at the root, then the rest. They touch R rows."""

    runs: Runs  # each decision's token, first row in the table, and offset among the logits
    slot: Tensor  # [D] the child taken
    place: Tensor  # [D] of the first row, in `rows`
    rows: Tensor  # [R] unique and sorted, so the root's come first


def lay_out(token: Tensor, node: Tensor, slot: Tensor, row_start: Tensor) -> Decisions:
    """In plain torch, which on a GPU would make the host wait."""
    first_row, nodes = row_start[node], node.unique()
    start = F.pad((row_start[node + 1] - first_row).cumsum(0), (1, 0))
    owner, column = ragged(row_start[nodes + 1] - row_start[nodes])
    rows = row_start[nodes[owner]] + column
    return Decisions(Runs(token, first_row, start, int(start[-1])), slot, torch.searchsorted(rows, first_row), rows)


def from_plan(plan: Plan, device: torch.device) -> Decisions:
    """Laid out on the host, and sent in one copy."""
    token, row, start, *rest = upload_arrays([*logit_runs(plan), *_slots_and_places(plan), plan.rows], device)
    return Decisions(Runs(token, row, start, plan.logits), *rest)


@jit.compiled
def _slots_and_places(plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """In the order of `logit_runs`."""
    run_stop = np.cumsum(plan.stop - plan.first)
    slot, place = np.empty_like(plan.step_slot), np.empty_like(plan.step_slot)
    for i in range(len(plan.order)):
        for step in range(plan.step_start[i], plan.step_start[i + 1]):
            group = plan.step_group[step]
            run = run_stop[group] - plan.stop[group] + i if group else plan.order[i]
            slot[run], place[run] = plan.step_slot[step], plan.row_start[group]
    return slot, place


class Scorer(NamedTuple):
    lookup: Callable[[Tensor], tuple[Tensor, Tensor]]  # unique sorted row ids -> (weights, biases), differentiably
    features: Features | None


def _run_log_softmax(logits: Tensor, run: Tensor, runs: int) -> Tensor:
    """log_softmax along the first dimension, within each run."""
    index = run.view(-1, *[1] * (logits.dim() - 1)).expand_as(logits)
    zeros = logits.new_zeros(runs, *logits.shape[1:])
    shifted = logits - zeros.scatter_reduce(0, index, logits.detach(), "amax", include_self=False)[run]
    return shifted - sum_by(shifted.exp(), run, runs).log()[run]


def _gathered_dots(hidden: Tensor, weights: Tensor, token: Tensor, row: Tensor) -> Tensor:
    return (F.embedding(token, hidden) * F.embedding(row, weights)).sum(1)


def _pair_dots(hidden: Tensor, weights: Tensor, token: Tensor, row: Tensor) -> Tensor:
    """hidden[token] · weights[row], in bounded memory."""
    pairs = (_GATHERED_ELEMENTS if hidden.is_cpu else 8 * _GATHERED_ELEMENTS) // hidden.shape[1]
    chunks = list(zip(token.split(pairs), row.split(pairs), strict=True))
    if len(chunks) > 1 and torch.is_grad_enabled():  # gather again in the backward pass
        return torch.cat([checkpoint(_gathered_dots, hidden, weights, *part, use_reentrant=False) for part in chunks])
    return torch.cat([_gathered_dots(hidden, weights, *part) for part in chunks])


class TorchTree:
    """A tree's arrays on one device, and the computations on them."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device = layout, device
        self.words = len(layout.leaf_rank)
        self.parent, self.slot, self.depth, _, self.child_start, self.children, self.row_start = map(self._put, layout)
        self.arity = self.child_start.diff()
        self.root_arity, self.root_rows = int(layout.child_start[1]), int(layout.row_start[1])

    @torch.inference_mode(False)  # these tensors outlive the call, and may be used in training later
    def _put(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, torch.int64)

    @cached_property
    def _paths(self) -> tuple[Tensor, Tensor]:
        """(offsets [V], vertices): each word's path from below the root down to the word."""
        stops = np.cumsum(self.layout.depth[: self.words], dtype=np.int64)
        path = np.empty(stops[-1], np.int32)
        vertex, place = np.arange(self.words), stops - 1
        while len(vertex):
            path[place] = vertex
            above = self.layout.parent[vertex]
            vertex, place = above[above > 0] + self.words, place[above > 0] - 1
        return self._put(stops - self.layout.depth[: self.words]), torch.from_numpy(path).to(self.device)

    @cached_property
    def _levels(self) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """For each depth, (its edges, their parents' places in the level above); and the words' places overall."""
        tree = self.layout
        edges = np.argsort(tree.depth[tree.children], kind="stable")
        levels, place = [], np.zeros(len(tree.parent), np.int64)
        for level in np.split(edges, np.flatnonzero(np.diff(tree.depth[tree.children[edges]])) + 1):
            vertices = tree.children[level]
            levels.append((self._put(level), self._put(place[self.words + tree.parent[vertices]])))
            place[vertices] = np.arange(len(level))
        place[tree.children[edges]] = np.arange(len(edges))
        return levels, self._put(place[: self.words])

    def _root_log_probs(self, hidden: Tensor, scorer: Scorer) -> Tensor:
        """[N, children]. Every token passes the root, so this is one matrix product."""
        logits = F.linear(hidden, *scorer.lookup(torch.arange(self.root_rows, device=self.device)))
        if scorer.features is not None:
            logits = logits + scorer.features.of_range(0, logits.shape[1])
        return F.pad(logits, (0, self.root_arity - logits.shape[1])).log_softmax(1)

    def _child_log_probs(self, hidden: Tensor, token: Tensor, node: Tensor, scorer: Scorer) -> tuple[Tensor, ...]:
        """For decisions (token, node): the log-probability, decision and slot of all their children, end to end."""
        arity = self.arity[node]
        decision, slot = ragged(arity)
        # A sigmoid is a softmax whose second logit is zero.
        has_row = torch.nonzero((arity[decision] > 2) | (slot == 0))[:, 0]
        rows, row = torch.unique((self.row_start[node][decision] + slot)[has_row], return_inverse=True)
        weights, biases = scorer.lookup(rows)
        logits = _pair_dots(hidden, weights, token[decision[has_row]], row) + biases[row]
        if scorer.features is not None:
            logits = logits + scorer.features.of_pairs(token[decision[has_row]], rows[row])
        logits = hidden.new_zeros(len(decision)).index_copy(0, has_row, logits)
        return _run_log_softmax(logits, decision, len(node)), decision, slot

    def decisions(self, target: Tensor) -> Decisions:
        offsets, paths = self._paths
        top, (token, place) = offsets[target], ragged(self.depth[target] - 1)
        vertex = paths[torch.cat([top, top[token] + place + 1])]
        token = torch.cat([torch.arange(len(target), device=self.device), token])
        return lay_out(token, self.parent[vertex], self.slot[vertex], self.row_start)

    def log_prob(self, hidden: Tensor, plan: Decisions, scorer: Scorer) -> Tensor:
        tokens, root = len(hidden), self.root_rows
        (weights, biases), width = scorer.lookup(plan.rows), plan.runs.start.diff()
        decision, column = ragged(width, plan.runs.logits)
        below = slice(tokens * root, None)
        row = plan.place[decision[below]] + column[below]
        logits = _pair_dots(hidden, weights, plan.runs.token[decision[below]], row) + biases[row]
        logits = torch.cat([F.linear(hidden, weights[:root], biases[:root]).flatten(), logits])
        if scorer.features is not None:
            logits = logits + scorer.features.of_runs(plan.runs)
        # A sigmoid is a softmax whose second logit is zero.
        implied = logits.new_zeros(len(width)).masked_fill(width > 1, -torch.inf)
        top = implied.scatter_reduce(0, decision, logits.detach(), "amax")
        total = sum_by((logits - top[decision]).exp(), decision, len(width)) + (implied - top).exp()
        taken = logits[plan.runs.start[:-1] + plan.slot * (width > 1)].masked_fill(plan.slot >= width, 0)
        return sum_by(taken - top - total.log(), plan.runs.token, tokens)

    def edge_log_probs(self, logits: Tensor) -> Tensor:
        """[V + nodes - 1, N], in the order of `children`, from every row's logits [N, rows]."""
        node, slot = self.parent[self.children], self.slot[self.children]
        row = torch.where((self.arity[node] == 2) & (slot == 1), logits.shape[1], self.row_start[node] + slot)
        return _run_log_softmax(F.pad(logits.T, (0, 0, 0, 1))[row], node, len(self.arity))

    def log_probs(self, logits: Tensor) -> Tensor:
        """[N, V] from every row's logits [N, rows]."""
        edges = self.edge_log_probs(logits)
        levels, word_places = self._levels
        sums = [edges.new_zeros(1, len(logits))]
        for level, above in levels:
            sums.append(sums[-1][above] + edges[level])
        return torch.cat(sums[1:])[word_places].T

    def topk(self, hidden: Tensor, k: int, scorer: Scorer) -> tuple[Tensor, Tensor]:
        """Best-first search in step for all tokens: expand the nodes among each one's k best, until all are words."""
        scores = self._root_log_probs(hidden, scorer)
        vertices = self.children[: self.root_arity].expand_as(scores)
        while True:
            # A node holds at least one word, but maybe a poor one, so nothing is dropped from the frontier.
            best, places = scores.topk(min(k, scores.shape[1]))
            best_vertices = vertices.gather(1, places)
            token, rank = torch.nonzero(best_vertices >= self.words, as_tuple=True)
            if not len(token):
                return best, best_vertices
            node = best_vertices[token, rank] - self.words
            log_probs, decision, slot = self._child_log_probs(hidden, token, node, scorer)
            owner, column = ragged(torch.bincount(token[decision], minlength=len(hidden)))
            new_scores = scores.new_full((len(hidden), int(column.max()) + 1), -torch.inf)
            new_vertices = torch.zeros_like(new_scores, dtype=torch.int64)
            new_scores[owner, column] = best[token, rank][decision] + log_probs
            new_vertices[owner, column] = self.children[self.child_start[node][decision] + slot]
            scores, vertices = torch.cat([scores, new_scores], 1), torch.cat([vertices, new_vertices], 1)
            scores[token, places[token, rank]], vertices[token, places[token, rank]] = -torch.inf, 0

    def sample(self, hidden: Tensor, generator: torch.Generator | None, scorer: Scorer) -> Tensor:
        """One walk for each token, a level at a time, by the Gumbel-max trick."""
        probs = self._root_log_probs(hidden, scorer).exp()
        vertex = self.children[torch.multinomial(probs, 1, generator=generator)[:, 0]]
        while len(token := torch.nonzero(vertex >= self.words)[:, 0]):
            node = vertex[token] - self.words
            log_probs, decision, slot = self._child_log_probs(hidden, token, node, scorer)
            noisy = log_probs - torch.empty_like(log_probs).exponential_(generator=generator).log()
            top = noisy.new_zeros(len(token)).scatter_reduce(0, decision, noisy, "amax", include_self=False)
            chosen = torch.zeros_like(token).scatter_reduce(0, decision, slot * (noisy == top[decision]), "amax")
            vertex[token] = self.children[self.child_start[node] + chosen]
        return vertex
