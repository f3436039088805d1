"""Hierarchical softmax (Morin and Bengio, 2005).

    p(i | h) = Π_n p(the child of n that leads to i | n, h),   over the nodes n on the path from the root to word i

A node with two children decides by σ(w_n · h + b_n), and a wider node by a softmax over its children. The leaves
sum to 1 without a normaliser, so training and exact scoring both cost one path.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lmtrain.config.components import HsmOptions
from lmtrain.heads.arguments import require_k
from lmtrain.heads.kernels import softmax
from lmtrain.heads.kernels.maxent import MaxentFeatures
from lmtrain.heads.maxent import MaxentHead
from lmtrain.heads.tree import loss_cpu, loss_reference
from lmtrain.heads.tree.decisions import Decisions, feature_logits, group_decisions
from lmtrain.heads.tree.loss_reference import NodeRows, TreePaths
from lmtrain.heads.tree.pruned_cpu import TreeSearch
from lmtrain.heads.tree.search_cpu import node_weights, tree_pair_log_probs, tree_sample, tree_topk
from lmtrain.heads.tree.search_reference import NodeLogits, TorchTree
from lmtrain.heads.tree.subtrees import Subtrees
from lmtrain.heads.tree.tied import PathSums
from lmtrain.runtime import jit
from lmtrain.runtime.arithmetic import autocast, autocast_dtype
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.transfer import on_host, upload
from lmtrain.sparse.persistent import is_written_directly
from lmtrain.sparse.table import OutputTable, sharding_requested
from lmtrain.stats.corpus import Corpus, as_array
from lmtrain.stats.growth import SourceComponent
from lmtrain.stats.trees.build import build_tree, tree_kind
from lmtrain.stats.trees.tree import Layout, Tree
from lmtrain.stats.trees.word_rows import softmax_rows

_SEARCH_TOKENS = 256  # contexts that the plain torch top-k searches at once
_TREE_OPTIONS = {"tree", "arity", "tree_width", "word_vectors"}


class HierarchicalSoftmax(MaxentHead):
    onnx_form = "hsm"
    rows_per_word = 8
    has_static_loss = True
    has_static_log_prob = True

    optional_buffers = ("spare", "slots", "moved_units")

    parent: Tensor
    slots: Tensor | None
    moved_units: Tensor | None

    def __init__(self, dim: int, corpus: Corpus, options: HsmOptions) -> None:
        super().__init__(dim, corpus, replace(options, tree=tree_kind(options, corpus)))
        self.tree = build_tree(options, corpus)
        self._on_device: TorchTree | None = None
        self._subtrees: Subtrees | None = None
        self.register_buffer("parent", torch.tensor(self.tree.parent))
        self.paths = TreePaths(self.tree)
        bias = torch.from_numpy(self.tree.unigram_biases(corpus.unigram))
        self.nodes = OutputTable(bias, dim, sparse=options.sparse, sharded=sharding_requested())
        self._add_maxent(corpus)

    @property
    def units(self) -> int:
        return len(self.paths.row_node)

    @property
    def row_units(self) -> Tensor | None:
        return self.moved_units

    @property
    def is_capturable(self) -> bool:  # type: ignore[override]
        return self._uses_triton(self.nodes.bias)

    def refresh(self) -> None:
        self.tree = stored_tree(dict(self.named_buffers(recurse=False)))
        self._on_device = None
        self._subtrees = None
        if self.moved_units is not None:
            _require_contiguous_units(as_array(self.moved_units), self.tree)
        self.paths = TreePaths(self.tree).to(self.parent.device)
        self.nodes.restore(self.tree.rows, self.dim)
        super().refresh()

    def carried_state(self, earlier: SourceComponent) -> dict[str, Tensor]:
        """Each added word is grafted beside its host, the most similar known word, and starts with part of its
        probability.
        """
        state = earlier.state
        growth = earlier.growth
        if earlier.kind is not type(self) or not growth.keeps_ids or earlier.changed & _TREE_OPTIONS:
            return {}
        carried = super().carried_state(earlier) | self._identity_state() | self._carried_maxent_state(earlier)
        tree_names = ("parent", "slots", "moved_units", "nodes.weight", "nodes.bias")
        carried |= {name: state[name] for name in tree_names if name in state}
        if not len(growth.hosts):
            return carried
        old = stored_tree(state)
        tree, old_rows = old.grafted(growth.hosts)
        is_old = torch.from_numpy(old_rows)
        weight = state["nodes.weight"].new_zeros(tree.rows, self.dim)
        bias = torch.from_numpy(tree.unigram_biases(growth.masses)).to(weight)
        units = torch.arange(tree.rows)
        weight[is_old] = state["nodes.weight"]
        bias[is_old] = state["nodes.bias"]
        units[is_old] = state.get("moved_units", torch.arange(old.rows))
        units[~is_old] = torch.arange(old.rows, tree.rows)
        grown = torch.from_numpy(tree.parent), torch.from_numpy(tree.layout.slot), units, weight, bias
        return carried | dict(zip(tree_names, grown, strict=True))

    @classmethod
    def as_softmax(cls, earlier: SourceComponent) -> tuple[Tensor, Tensor]:
        unigram = earlier.growth.old_masses
        rows = softmax_rows(stored_tree(earlier.state), earlier.state["nodes.weight"], unigram)
        return rows, torch.from_numpy(np.log(unigram)).to(rows)

    def compute_loss(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor:
        if not len(hidden):
            return self.nodes.empty_scores(hidden)
        if target.shape != hidden.shape[:1]:
            raise InputError(f"there are {len(hidden)} hidden states but targets of shape {list(target.shape)}")
        weight = self.nodes.weight
        bias = self.nodes.bias
        features = self._checked_features(hidden, context)
        matmul_dtype = autocast_dtype(hidden.device) or hidden.dtype
        uses_fixed_shapes = self.uses_fixed_shapes(target)
        with autocast(hidden.device, None):
            if self._uses_triton(hidden):
                return self._triton_loss(hidden, target, features, matmul_dtype)
            if self._uses_cpu_kernels(hidden) and not uses_fixed_shapes:
                return self._cpu_loss(hidden, target, features)
            if self._uses_cpu_kernels(hidden) and features is None:
                return loss_cpu.tree_loss_in_graph(hidden, weight, bias, target, self.paths.layout())
            return self._plain_loss(hidden, target, features)

    def compute_log_prob(self, hidden: Tensor, target: Tensor, context: Tensor | None) -> Tensor:
        return -self.compute_loss(hidden, target, context)

    def compute_log_probs(self, hidden: Tensor, context: Tensor | None) -> Tensor:
        return self._torch_tree().log_probs(self._logits(hidden, context))

    def compute_topk(self, hidden: Tensor, k: int, context: Tensor | None) -> tuple[Tensor, Tensor]:
        require_k(k, self.vocab_size)
        self.require_unsharded()
        if self._uses_cpu_kernels(hidden):
            return tree_topk(hidden, k, *self._kernel_inputs(hidden, context))
        parts = []
        for start in range(0, len(hidden), _SEARCH_TOKENS):
            tokens = slice(start, start + _SEARCH_TOKENS)
            node_logits = self._node_logits(hidden, None if context is None else context[tokens])
            parts.append(self._torch_tree().topk(hidden[tokens], k, node_logits))
        return torch.cat([values for values, _ in parts]), torch.cat([ids for _, ids in parts])

    def compute_sample(self, hidden: Tensor, generator: torch.Generator | None, context: Tensor | None) -> Tensor:
        self.require_unsharded()
        if self._uses_cpu_kernels(hidden):
            return tree_sample(hidden, generator, *self._kernel_inputs(hidden, context))
        return self._torch_tree().sample(hidden, generator, self._node_logits(hidden, context))

    def compute_log_probs_of(self, hidden: Tensor, ids: Tensor, context: Tensor) -> Tensor:
        return self.log_prob(hidden.expand(len(ids), -1), ids, context=context.expand(len(ids), -1))

    def compute_pair_log_probs(self, hidden: Tensor, owner: Tensor, ids: Tensor, context: Tensor) -> Tensor:
        if self._uses_cpu_kernels(hidden):
            return tree_pair_log_probs(hidden, owner, ids, *self._kernel_inputs(hidden, context))
        return self.compute_log_prob(hidden[owner], ids, context[owner])

    def search(self, hidden: Tensor, context: Tensor | None) -> TreeSearch | None:
        """Ranks and tempered samples that skip most of the tree, if the CPU's kernels can run."""
        if self.is_sharded or not self._uses_cpu_kernels(hidden):
            return None
        weight, bias, layout, features = self._kernel_inputs(hidden, context)
        self._subtrees = self._subtrees or Subtrees.of(layout)
        return TreeSearch(layout, self._subtrees, node_weights(hidden, weight, bias, features))

    def tied_embeddings(self) -> PathSums:
        return PathSums(self)

    def word_tree(self) -> Tree:
        return self.tree

    def rows_per_token(self) -> float:
        return self.tree.rows_per_token(self.word_counts().unigram)

    def describe_structure(self) -> str:
        path = "fused CPU kernel" if self._uses_cpu_kernels(self.nodes.bias) else "plain torch"
        path = "Triton kernels" if self._uses_triton(self.nodes.bias) else path
        return f"{self.options.tree} tree, {self.rows_per_token():.1f} rows a token, {path}"

    def edge_log_probs(self, hidden: Tensor, context: Tensor) -> Tensor:
        """[N, V + nodes] the log-probability of reaching each vertex from its parent."""
        tree = self._torch_tree()
        edges = tree.edge_log_probs(self._logits(hidden, context))
        return edges.new_zeros(len(self.parent), len(hidden)).index_copy(0, tree.children, edges).T

    def _plan(self, hidden: Tensor, target: Tensor) -> Decisions:
        return group_decisions(self.tree.layout, jit.array(on_host(target)), len(hidden))

    def _cpu_loss(self, hidden: Tensor, target: Tensor, features: MaxentFeatures | None) -> Tensor:
        nodes = self.nodes
        plan = self._plan(hidden, target)
        extra, runs = feature_logits(plan, features, hidden)
        if not nodes.is_sharded:
            return loss_cpu.tree_loss(hidden, nodes.weight, nodes.bias, extra, runs, plan, nodes.sparse)
        weight, bias = nodes.lookup(torch.from_numpy(plan.rows), hidden.dtype)  # a copy of the touched rows
        return loss_cpu.tree_loss(hidden, weight.contiguous(), bias, extra, runs, plan.compacted(), sparse=False)

    def _triton_loss(
        self, hidden: Tensor, target: Tensor, features: MaxentFeatures | None, matmul_dtype: torch.dtype
    ) -> Tensor:
        from lmtrain.heads.tree import loss_triton

        extra = None if features is None else features.of_each(self.paths.route(target).rows(self.paths.row_start))
        nodes = self.nodes
        writes_persistent = nodes.sparse and not nodes.is_sharded and is_written_directly(nodes.weight, nodes.bias)
        table = self.paths.whole(nodes.weight, nodes.bias) if writes_persistent else self._rows_for(hidden, target)
        return loss_triton.tree_loss(hidden, table, extra, target, self.paths, matmul_dtype, writes_persistent)

    def _plain_loss(self, hidden: Tensor, target: Tensor, features: MaxentFeatures | None) -> Tensor:
        table = self._rows_for(hidden, target)
        route = self.paths.route(target)
        extra = None if features is None else features.of_each(route.rows(self.paths.row_start))
        return loss_reference.tree_loss(hidden, table, extra, route, self.paths.root_rows)

    def _rows_for(self, hidden: Tensor, target: Tensor) -> NodeRows:
        """The node rows that the loss reads: the whole table, or a copy of the touched rows.

        A COO gradient and a sharded table need the copy. Its row ids are found on the CPU.
        """
        if not self.nodes.is_sharded and not (self.nodes.sparse and torch.is_grad_enabled()):
            return self.paths.whole(self.nodes.weight, self.nodes.bias)
        rows = upload(torch.from_numpy(self._plan(hidden, target).rows), hidden.device)
        return self.paths.part(rows, *self.nodes.lookup(rows, hidden.dtype, unique=True))

    def _uses_cpu_kernels(self, hidden: Tensor) -> bool:
        return self.options.fused and jit.runs_compiled(hidden, self.nodes.weight, self.nodes.bias)

    def _uses_triton(self, hidden: Tensor) -> bool:
        return self.options.fused and jit.runs_triton(hidden, self.nodes.weight, self.nodes.bias)

    def _logits(self, hidden: Tensor, context: Tensor | None) -> Tensor:
        self.require_unsharded()
        return softmax.all_logits(hidden, self.nodes.weight, self.nodes.bias, self._features(context))

    def _kernel_inputs(
        self, hidden: Tensor, context: Tensor | None
    ) -> tuple[Tensor, Tensor, Layout, MaxentFeatures | None]:
        return self.nodes.weight, self.nodes.bias, self.tree.layout, self._checked_features(hidden, context)

    def _checked_features(self, hidden: Tensor, context: Tensor | None) -> MaxentFeatures | None:
        """The kernels check no bounds, and a caller may have replaced the weights or skipped `forward`'s checks."""
        self.nodes.require_shape(self.units, self.dim)
        if hidden.shape[1:] != (self.dim,):
            raise InputError(f"hidden must have shape [N, {self.dim}], not {list(hidden.shape)}")
        if self.context_size and context is not None and len(context) != len(hidden):
            raise InputError(f"there are {len(hidden)} hidden states but {len(context)} contexts")
        return self._features(context)

    def _node_logits(self, hidden: Tensor, context: Tensor | None) -> NodeLogits:
        return NodeLogits(partial(self.nodes.lookup, dtype=hidden.dtype, unique=True), self._features(context))

    def _torch_tree(self) -> TorchTree:
        if self._on_device is None or self._on_device.device != self.parent.device:
            self._on_device = TorchTree(self.tree.layout, self.parent.device)
        return self._on_device


def stored_tree(state: Mapping[str, Tensor]) -> Tree:
    """The tree in a head's `state_dict`."""
    slots = as_array(state["slots"]) if "slots" in state else None
    return Tree(as_array(state["parent"]), len(state["counts"]), slots)


def _require_contiguous_units(units: np.ndarray, tree: Tree) -> None:
    """The kernels read a node's max-ent features as one contiguous run, and check no bounds."""
    starts = tree.layout.row_start[1:-1]
    is_permutation = np.array_equal(np.sort(units), np.arange(tree.rows))
    if not is_permutation or units[0] or (np.delete(np.diff(units), starts - 1) != 1).any():
        raise InputError("the saved max-ent units don't fit the head's tree")
