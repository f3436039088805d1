"""Whole steps of the WikiText-103 recipes, at full size on the `meta` device, where reading any value is an error.

Triton's kernels and the collectives are counted and not run.
"""

import gzip
import itertools
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from toy import random_head

from lmtrain import load_config
from lmtrain.data.batches import Batch
from lmtrain.heads import build_head
from lmtrain.heads.tree.decisions import group_decisions
from lmtrain.model.language_model import LanguageModel
from lmtrain.optim import RowAdam
from lmtrain.runtime import jit, ranks, transfer
from lmtrain.stats.corpus import checked_corpus
from lmtrain.storage.progress import Progress
from lmtrain.training.loading.loader import TrainingBatch
from lmtrain.training.optimization.optimizer import RunOptimizer
from lmtrain.training.optimization.schedule import Limits, Schedule
from lmtrain.training.ranks.placement import costs, placed
from lmtrain.training.step.steps import Steps

triton = pytest.importorskip("triton")
WORDS, META = 267_735, torch.device("meta")
ZIPF = 1 / np.arange(1, WORDS + 1) / np.sum(1 / np.arange(1, WORDS + 1))
COLLECTIVES = ("all_to_all_single", "broadcast", "all_reduce")
LIGHTNINGS = 3  # launches: it divides the loss, which has a backward pass too, and copies it


class Counted(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.__name__.split(".")[0]
        first = result[0] if isinstance(result, tuple | list) else result
        if getattr(first, "is_meta", False) and not (func.is_view or "empty" in name or name == "_unsafe_view"):
            self.names.append(name)
        return result

    def of(self, work):
        """(launches, collectives)."""
        self.names = []
        with self:
            work()
        print(Counter(self.names))
        collectives = sum(name in COLLECTIVES for name in self.names)
        return len(self.names) - collectives, collectives


@pytest.fixture
def counted(monkeypatch):
    from lmtrain.sparse.adam_triton import update_rows

    counted = Counted()
    monkeypatch.setattr(jit, "runs_triton", lambda *tensors: True)
    monkeypatch.setattr(type(update_rows), "run", lambda kernel, *_, **__: counted.names.append(kernel.fn.__name__))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(transfer.Download, "__init__", lambda *_: counted.names.append("download"))
    monkeypatch.setattr(transfer.Download, "sum", lambda _: 1.0)
    for name in COLLECTIVES:
        monkeypatch.setattr(dist, name, lambda *_, name=name: counted.names.append(name))
    return counted


@pytest.mark.parametrize("recipe", ["wt103_hsm", "wt103_distributed"])
def test_a_whole_step_reads_nothing_and_takes_few_launches(recipe, counted, monkeypatch):
    config = load_config(recipe, ["head.tree=frequency_classes"] if recipe == "wt103_hsm" else [])  # as deep, and quick
    world = config.trainer.world
    monkeypatch.setattr(ranks, "place", lambda: ranks.Place(0, world))
    with META:
        model = LanguageModel(config.architecture, checked_corpus(1e8 * ZIPF)).to(META)
    for exchange in model.exchanges():
        exchange.capacity = 1024
    optimizer = RunOptimizer(model, config.optim, 8192)
    trainer = SimpleNamespace(optimizers=[optimizer], accumulate_grad_batches=1)
    steps = Steps(trainer, model, Schedule(config.optim, Limits(9, None), 1, None), Progress(), 0, ())
    ids = torch.randint(WORDS, (config.data.batch_size // world, config.data.seq_len))

    def step():
        optimizer.zero_grad()
        batch = Batch(ids, ids, ids[..., None]).to(META)
        steps.forward(TrainingBatch(batch, True, world * ids.numel(), 0, None)).backward()
        steps.finish_gradients()
        optimizer.step()
        steps.close()

    def of_head():
        hidden = torch.empty(*ids.shape, model.encoder.dim, device=META, requires_grad=True)
        with optimizer.capacities.fixed() if world > 1 else META:
            losses, _ = model.head.losses_and_estimates(hidden, target, None)
        losses.backward(torch.empty_like(losses))

    step()
    monkeypatch.setattr(model.encoder, "forward", lambda x, state: (x, ()))
    monkeypatch.setattr(model.encoder, "drop", lambda x: x)
    # `meta` has no autocast, which would add the casts of two factors to the sampled head.
    monkeypatch.setattr("lmtrain.heads.sampled.importance.autocast_dtype", lambda device: torch.bfloat16)
    launches, collectives = counted.of(step)
    assert launches + LIGHTNINGS <= 80 and collectives <= (8 if world > 1 else 0)
    target = transfer.mark_validated(ids.to(META))
    optimizer.zero_grad()
    assert counted.of(of_head)[0] <= 25


def tree_step_bytes(head, target):
    """Each kernel reads or writes each value that it needs once."""
    rows, logits = (
        len(group_decisions(head.tree.layout, target.numpy(), len(target)).rows),
        len(target) * head.paths.columns,
    )
    of_rows = 12 * rows * (head.dim + 1)  # the loss 1, its gradients 2, the norm 1, and the update 8
    of_tokens = len(target) * (3 * head.dim + 30) + 5 * logits
    return 4 * (of_rows + of_tokens + 8 * head.units)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it watches the interpreter")
def test_the_count_of_bytes_is_what_the_kernels_load_and_store(monkeypatch):
    from triton.runtime import interpreter

    launches, run = [], interpreter.InterpretedFunction.run

    def watch(kind, access):
        def watched(builder, pointers, *args, **kwargs):
            size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            mask = np.broadcast_to(args[kind == "store"].data, pointers.data.shape).astype(bool)
            launches[-1] |= {(kind, address): size for address in pointers.data[mask].tolist()}
            return access(builder, pointers, *args, **kwargs)

        return watched

    for kind in ("load", "store"):
        name = f"create_masked_{kind}"
        monkeypatch.setattr(
            interpreter.InterpreterBuilder, name, watch(kind, getattr(interpreter.InterpreterBuilder, name))
        )
    monkeypatch.setattr(interpreter.InterpretedFunction, "run", lambda *a, **k: launches.append({}) or run(*a, **k))
    monkeypatch.setenv("LMTRAIN_TRITON", "1")
    head, target = random_head("hsm", 256, 64, tree="balanced", arity=16), torch.arange(0, 64, 4)
    optimizer = RowAdam(head.parameters(), max_grad_norm=1.0, persistent_gradients=True)
    head(torch.randn(16, 64, requires_grad=True), target).backward()
    optimizer.step()
    assert 0.9 < sum(sum(each.values()) for each in launches) / tree_step_bytes(head, target) <= 1


def full_size_bytes(counts, target, tree):
    with META:
        head = build_head("hsm", 512, counts, tree=tree)
    moved = tree_step_bytes(head, torch.from_numpy(target))
    print(f"{tree}: {moved / 1e9:.3f} GB")
    return moved


def test_huffmans_step_moves_at_most_800_mb():
    assert full_size_bytes(1e8 * ZIPF, np.random.default_rng(0).choice(WORDS, 8192, p=ZIPF), "huffman") <= 0.8e9


def test_a_class_trees_step_on_real_text_moves_at_most_800_mb(corpora):
    """Independent draws would repeat fewer words than text does. Words that text8 lacks are given a count of 1."""
    ids = defaultdict(itertools.count().__next__)
    with gzip.open(corpora / "text8/train.txt.gz") as lines:
        tokens = np.fromiter((ids[word] for line in lines for word in line.split()), np.int64)
    lanes = tokens[: len(tokens) // 128 * 128].reshape(128, -1)
    counts = np.bincount(tokens, minlength=WORDS).clip(1)
    assert full_size_bytes(counts, lanes[:, :64].flatten(), "frequency_classes") <= 0.8e9


def test_gpus_shard_the_tables_that_would_cost_them_more_replicated():
    def placement(*overrides, on_gpus=True):
        keys = ["trainer.devices=8", "input.name=features", "head.tie=false", *overrides]
        trainer = placed(load_config("wt103_hsm", keys), ZIPF, on_gpus).trainer
        return trainer.shard_embeddings, trainer.shard_head

    replicated, sharded = costs(np.full(10**6, 1e-6), 100, 2048, 8)  # hardly a word repeats
    assert replicated == pytest.approx((700 * 2048, 8800 * 2048), rel=1e-3)
    assert sharded == pytest.approx((175 * 2048, 1700 * 2048), rel=1e-3)
    assert placement("data.batch_size=1024") == (True, True)
    assert placement("data.batch_size=1024", "trainer.shard_head=false") == (True, False)
    assert placement("data.batch_size=1024", "head.name=softmax") == (True, False)
    assert placement("data.batch_size=8", "encoder.projection=32") == (False, False)
    for overrides in (["trainer.devices=1"], ["trainer.precision=16-mixed"], ["head.name=softmax", "head.tie=true"]):
        assert placement("data.batch_size=1024", *overrides) == (False, False)
    assert placement("data.batch_size=1024", "trainer.devices=2", on_gpus=False) == (False, False)
    assert placement() == (True, True)
    assert placement("data.batch_size=1024", "head.tie=true") == (True, True)
    assert placement("data.batch_size=8", "head.tie=true") == (False, False)
