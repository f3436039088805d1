"""Starting a new head from a pretrained one, with the body frozen (Hinton, Vinyals and Dean, 2015).

    loss = E_h E_{y ~ p_original(· | h)} [ the new head's loss for y at h ]

The states h are those of the training text. Targets are drawn from the original head, so each head trains by its own
kernel, at its own cost. A tree is learned from the output matrix, and a node's row starts as the mean of its words'.
"""

import os
import zlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from lmtrain.config.components import HEADS
from lmtrain.config.schema import Architecture
from lmtrain.heads.base import Head
from lmtrain.heads.hsm import HierarchicalSoftmax
from lmtrain.heads.maxent import MaxentTable
from lmtrain.heads.softmax import FlatHead
from lmtrain.model import LanguageModel
from lmtrain.model.hf.encoder import HfEncoder
from lmtrain.model.hf.form import probing
from lmtrain.optim import RowAdam
from lmtrain.runtime import ranks
from lmtrain.runtime.console import progress
from lmtrain.runtime.files import file_identity
from lmtrain.stats import Corpus

_VERSION = 1  # in the cache's key: raise it when the result changes
_PASSES, _BATCH, _RATE = 24, 2048, 3e-3
_BLOCK = 256  # states whose whole distributions are held at once


class Teacher(NamedTuple):
    encoder: HfEncoder
    embeddings: Tensor
    output: nn.Linear

    def embedded(self, ids: Tensor) -> Tensor:
        start = self.encoder.blueprint.start
        return self.embeddings[start.inputs(ids) if start else ids]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.encoder.blueprint.form.logits(hidden, self.output.weight, self.output.bias)


class _Lesson(NamedTuple):
    positions: np.ndarray  # [N] in the text, of the input after which each state comes
    hidden: Tensor  # [N, dim]
    targets: Tensor  # [N, passes]
    mass: np.ndarray  # [V] the original head's mean distribution


def start_head(model: LanguageModel, architecture: Architecture, corpus: Corpus, teacher: Teacher) -> None:
    """The result is cached with the text, where the other ranks find it."""
    options, checksum = asdict(architecture.head.options), 0
    for tensor in (*teacher.encoder.parameters(), teacher.embeddings, teacher.output.weight):
        checksum = zlib.crc32(tensor.detach().contiguous().numpy().data, checksum)
    files = [
        file_identity(Path(value)) for value in options.values() if isinstance(value, str) and os.path.isfile(value)
    ]
    sample = corpus.seed, architecture.seq_len, teacher.encoder.options.distil_tokens, teacher.encoder.blueprint.start
    key = _VERSION, checksum, teacher.encoder.blueprint.config, architecture.head.name, options, files, sample

    def distilled() -> np.ndarray:
        state = {name: tensor.contiguous() for name, tensor in _distil(architecture, corpus, teacher).items()}
        return np.frombuffer(safetensors.torch.save(state), np.uint8)

    state, sharded = safetensors.torch.load(corpus.cached("distilled", key, distilled).tobytes()), model.sharded_names()
    teacher.encoder.shift.copy_(state.pop("shift"))
    teacher.encoder.scale.copy_(state.pop("scale"))
    own = ranks.place().owned_rows()
    model.head.load_state_dict({name: part[own] if f"head.{name}" in sharded else part for name, part in state.items()})


def _distil(architecture: Architecture, corpus: Corpus, teacher: Teacher) -> dict[str, Tensor]:
    tokens = corpus.text("a new head on a pretrained model")
    lesson = _lesson(teacher, tokens, architecture.seq_len)
    # A few of a pretrained model's dimensions are hundreds of times larger than the rest.
    spread, mean = torch.std_mean(lesson.hidden, 0, correction=0)
    spread = spread.clamp(min=1e-3 * float(spread.mean()) + 1e-12)
    weight, form = teacher.output.weight.detach(), teacher.encoder.blueprint.form
    centre = torch.from_numpy(lesson.mass).float() @ weight  # a softmax ignores what all rows share
    rows = (weight - centre) * (spread * form.logit_scale)
    counts = (corpus.counts + lesson.mass * corpus.counts.sum()) / 2
    known = replace(corpus, counts=counts, vectors=rows.numpy(), cache=None)
    head: Head = HEADS.component(architecture.head.name)(teacher.encoder.dim, known, architecture.head.options)
    with torch.no_grad():
        log_probs = teacher.logits(lesson.hidden[:: -(-len(lesson.hidden) // _BLOCK)]).log_softmax(1)
        standard = (lesson.hidden - mean) / spread
        offset = standard[:: -(-len(standard) // _BLOCK)].mean(0)
    if isinstance(head, FlatHead):
        head.table.weight.data.copy_(rows)
        head.table.bias.data += log_probs.mean(0) - rows @ offset - _start_of(head, corpus)
    if isinstance(head, HierarchicalSoftmax):
        is_exact = _start_tree(head, rows, log_probs, offset, lesson.mass) & (not form.cap)
        start = [param.detach()[is_exact] for param in head.nodes.parameters()]
        _train(head, lesson._replace(hidden=standard), tokens)
        for param, exact in zip(head.nodes.parameters(), start, strict=True):
            param.data[is_exact] = exact
    elif form.cap or not isinstance(head, FlatHead):  # a row for each word is otherwise exact as it is
        _train(head, lesson._replace(hidden=standard), tokens)
    return head.state_dict() | {"shift": mean, "scale": 1 / spread}


def _start_of(head: FlatHead, corpus: Corpus) -> Tensor:
    """The log-probabilities that a new flat head's biases stand for."""
    return torch.from_numpy(head.word_counts().unigram).log().float()


def _lesson(teacher: Teacher, tokens: np.ndarray, seq_len: int) -> _Lesson:
    length = min(seq_len, len(tokens))
    count = max(1, min(teacher.encoder.options.distil_tokens, len(tokens)) // length)
    positions = np.linspace(0, len(tokens) - length, count).astype(np.int64)[:, None] + np.arange(length)
    states, targets, mass = [], [], torch.zeros(len(teacher.embeddings), dtype=torch.float64)
    with probing(teacher.encoder), progress("reading the pretrained model's predictions", positions.size) as update:
        for ids in torch.from_numpy(tokens[positions].astype(np.int64)).split(max(1, _BATCH // length)):
            states.append(teacher.encoder.encode(teacher.embedded(ids)).flatten(0, 1))
            for hidden in states[-1].split(_BLOCK):
                probs = teacher.logits(hidden).softmax(1)
                mass += probs.sum(0)
                # One draw from each of equal slices of the mass, in a random order, which lowers the variance.
                slices = torch.rand(len(probs), _PASSES).argsort(1) + torch.rand(len(probs), _PASSES)
                running = probs.cumsum_(1)
                targets.append(torch.searchsorted(running, slices * running[:, -1:] / _PASSES).clamp(max=len(mass) - 1))
            update(done := sum(map(len, states)), f"{done:,} tokens")
    return _Lesson(positions.ravel(), torch.cat(states), torch.cat(targets), (mass / mass.sum()).numpy())


def _start_tree(head: HierarchicalSoftmax, rows: Tensor, log_probs: Tensor, offset: Tensor, mass: np.ndarray) -> Tensor:
    """Each vertex's log-probability to first order. Returns the rows that are exact: those that choose among words."""
    tree, layout, words = head.tree, head.tree.layout, head.tree.words
    mass, parent = np.maximum(mass, 1e-30), torch.from_numpy(layout.parent.astype(np.int64)) + words
    totals = tree.subtree_sums(mass)
    shares, means = torch.from_numpy(totals / totals[parent]).float(), rows.new_zeros(len(parent), rows.shape[1])
    means[:words] = rows
    for depth in range(layout.depth.max(), 0, -1):
        level = torch.from_numpy(np.flatnonzero(layout.depth == depth))
        means.index_add_(0, parent[level], means[level] * shares[level, None])
    log_mass = sum(np.log(tree.subtree_sums(each.double().clamp(min=-700).exp().numpy())) for each in log_probs)
    own, against = tree.row_vertices()
    head.nodes.weight.data.copy_(weight := means[own] - means[against])
    bias = torch.from_numpy(cast(np.ndarray, log_mass)[own] - cast(np.ndarray, log_mass)[against]) / len(log_probs)
    head.nodes.bias.data.copy_(bias - weight @ offset)
    has_nodes = np.bincount(layout.parent[words + 1 :], minlength=len(parent) - words) > 0
    return torch.from_numpy(~has_nodes[layout.parent[own]])


def _train(head: Head, lesson: _Lesson, tokens: np.ndarray) -> None:
    hashed = {part.weight for part in head.modules() if isinstance(part, MaxentTable)}  # they would learn the draws
    optimizer = RowAdam([param for param in head.parameters() if param not in hashed], _RATE)
    before = lesson.positions[:, None] + np.arange(1 - max(1, head.context_size), 1)
    context = torch.from_numpy(tokens[before.clip(0)].astype(np.int64))
    batches = [(draw, batch) for draw in range(_PASSES) for batch in torch.randperm(len(context)).split(_BATCH)]
    with torch.enable_grad(), progress("distilling the head", len(batches)) as update:
        for step, (draw, batch) in enumerate(batches):
            optimizer.param_groups[0]["lr"] = _RATE * (1 - step / len(batches))
            head(lesson.hidden[batch], lesson.targets[batch, draw], context=context[batch]).backward()
            optimizer.step()
            head.zero_grad()
            update(step, f"step {step:,} of {len(batches):,}")
