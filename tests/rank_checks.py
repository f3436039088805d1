"""Checks that run inside each rank."""

import copy
import itertools
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from interpreter import ask_for_triton
from lightning.pytorch import Callback
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel
from toy import TINY, assert_same_run, gradients, metrics, random_head

from lmtrain.config.request import read_request
from lmtrain.heads import build_head, head_names
from lmtrain.runtime import ranks
from lmtrain.sparse import table
from lmtrain.sparse.exchange import Capacities
from lmtrain.sparse.replicated import average_gradients
from lmtrain.training import fit as training


def sharded_head_matches_the_whole_one():
    place, counts = ranks.place(), np.arange(1, 51)
    whole, sharded = (build_head(name, 6, counts, negatives=9) for name in ("importance", "distributed_importance"))
    torch.manual_seed(0)
    whole.table.weight.data.normal_()
    sharded.table.weight.data.copy_(whole.table.weight[place.owned_rows()])
    hidden, target = torch.randn(place.world, 7, 6, requires_grad=True), torch.randint(50, (place.world, 7))
    target[-1], target[0, :2] = -100, -100  # the last rank has only padding

    torch.manual_seed(1)
    expected = whole(hidden, target, reduction="none")
    expected.sum().backward()
    own = hidden[place.rank].detach().requires_grad_()
    torch.manual_seed(1 + place.rank)  # the first rank's draw must reach the others
    found = sharded(own, target[place.rank], reduction="none")
    found.sum().backward()
    torch.testing.assert_close((found, own.grad), (expected[place.rank], hidden.grad[place.rank]))
    for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(place.world * ours.grad.to_dense(), theirs.grad.to_dense()[place.owned_rows()])
    torch.testing.assert_close(sharded.log_prob(own, target[place.rank]), whole.log_prob(hidden, target)[place.rank])

    with pytest.raises(ValueError, match="whole table"):
        sharded.topk(own, 1)
    grouped = build_head("distributed_importance", 6, counts, groups=3)
    grouped(own, target[place.rank]).backward()
    assert grouped.table.weight.grad.to_dense().any()


SHARDABLE = [
    *((name, {}) for name in head_names()),
    ("hsm", {"tree": "frequency_classes", "maxent_order": 3}),
    ("hsm", {"fused": False, "sparse": False}),
    ("softmax", {"maxent_order": 2}),
    ("nce", {"maxent_order": 2}),
    ("adaptive", {"cutoffs": [5, 20, 48]}),  # the last cluster has fewer rows than there are ranks
]


def every_sharded_head_matches_the_whole_one():
    """The last rank has only padding. Each rank's whole head scores that rank's tokens."""
    place = ranks.place()
    for name, options in SHARDABLE:
        torch.manual_seed(0)
        whole = random_head(name.removeprefix("distributed_"), **options)
        with table.sharding(True):
            sharded = random_head(name, **options)
        parts = (each for each in sharded.modules() if isinstance(each, table.Table) and each.is_sharded)
        shards = {param for part in parts for param in part.parameters()}
        assert shards, name
        rows = [place.owned_rows() if param in shards else slice(None) for param in sharded.parameters()]
        for ours, theirs, own in zip(sharded.parameters(), whole.parameters(), rows, strict=True):
            ours.data.copy_(theirs[own])
        sharded.load_state_dict(sharded.state_dict())
        torch.manual_seed(place.rank)
        hidden, context = torch.randn(30, 6, requires_grad=True), torch.randint(50, (30, 4))
        target = torch.randint(50, (30,)) if place.rank < place.world - 1 else torch.full((30,), -100)
        weights = torch.rand(30)

        def outcome(head, hidden=hidden, target=target, context=context, weights=weights, shards=shards):
            torch.manual_seed(1)
            loss = head(hidden, target, context=context, reduction="sum")
            log_prob = head.log_prob(hidden, target, context=context)
            grad_hidden, *of_params = gradients(loss + (weights * log_prob).sum(), head, hidden)
            for gradient, param in zip(of_params, head.parameters(), strict=True):
                if param not in shards:
                    gradient.copy_(ranks.all_gather(gradient).mean(0))
            return [loss, log_prob, grad_hidden], of_params

        (found, found_gradients), (expected, whole_gradients) = outcome(sharded), outcome(whole)
        expected += [gradient[own] for gradient, own in zip(whole_gradients, rows, strict=True)]
        torch.testing.assert_close(found + found_gradients, expected, rtol=1e-3, atol=1e-4, msg=f"{name}: {{}}".format)
        with pytest.raises(ValueError, match="whole table"):
            sharded.topk(hidden, 1, context=context)


def sharded_table_starts_as_its_part_of_the_whole():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "_BLOCK_ROWS", 16)
        tables = []
        for sharded in (False, True):
            torch.manual_seed(0)
            tables.append(table.Table(101, 4, std=1.0, sharded=sharded))
    assert torch.equal(tables[1].weight, tables[0].weight[dist.get_rank() :: dist.get_world_size()])


def replicated_gradients_average_as_dense_ones_do():
    for dtype, in_bf16 in itertools.product((torch.float32, torch.float64), (False, True)):
        _check_averaging(dtype, in_bf16)


def _check_averaging(dtype, in_bf16):
    """Each rank's gradient is sparse, dense, without rows or absent, in every mixture."""
    rank, world = ranks.place()
    kinds = ("sparse", "empty", "absent", "dense")
    mixtures = [(shape, mix) for shape in ((40, 5), (40,)) for mix in itertools.product(kinds, repeat=world)]
    params, expected = [], []
    for shape, mix in mixtures:
        draws = torch.Generator().manual_seed(len(params))
        values = torch.randn(world, *shape, generator=draws, dtype=dtype)
        is_touched = torch.rand(world, 40, generator=draws) < 0.4
        is_touched &= torch.tensor([kind in ("sparse", "dense") for kind in mix])[:, None]
        values[~is_touched] = 0
        param = torch.nn.Parameter(torch.zeros(shape, dtype=dtype))
        if mix[rank] != "absent":
            param.grad = values[rank].clone() if mix[rank] == "dense" else values[rank].to_sparse(1)
        params.append(param)
        sent = values.bfloat16().to(dtype) if in_bf16 and "dense" not in mix else values
        expected.append((sent.mean(0), is_touched.any(0).nonzero()[:, 0]))
    average_gradients(params, in_bf16)
    for (_, mix), param, (mean, rows) in zip(mixtures, params, expected, strict=True):
        if set(mix) == {"absent"}:
            assert param.grad is None
            continue
        torch.testing.assert_close(param.grad.to_dense(), mean)
        assert "dense" in mix or torch.equal(param.grad._indices()[0], rows)
    everyones = ranks.gather_objects([param.grad.to_dense().tolist() for param in params if param.grad is not None])
    assert all(each == everyones[0] for each in everyones)


def dense_heads_train_under_stock_ddp():
    """The last rank has no target in a tail, then none on the list, then none at all."""
    place = ranks.place()
    cases = {"adaptive": {"cutoffs": [5, 20]}, "hybrid": {"frequent": 5}, "shortlist": {"frequent": 5}}
    for name, options in cases.items():
        torch.manual_seed(0)
        head = random_head(name, sparse=False, **options)
        alone, wrapped = copy.deepcopy(head), DistributedDataParallel(head)
        by_frequency = head.ranks.argsort()
        for reduction in ("mean", "none"):
            for last in (by_frequency[0], by_frequency[-1], -100):
                torch.manual_seed(0)
                hidden, context = torch.randn(place.world, 10, 6), torch.randint(50, (10, 2))
                target = by_frequency[::5].repeat(place.world, 1)
                target[-1] = last

                def loss(module, rank, hidden=hidden, target=target, context=context, reduction=reduction):
                    torch.manual_seed(1)
                    return module(hidden[rank], target[rank], context=context, reduction=reduction).sum()

                head.zero_grad()
                loss(wrapped, place.rank).backward()
                expected = gradients(sum(loss(alone, rank) for rank in range(place.world)) / place.world, alone)
                found = [param.grad.double() for param in head.parameters()]
                torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


STATIC = [
    *("input.name=features", "input.ngram_rows=99", "head.copy_window=9", "head.negatives=9"),
    *("head.name=distributed_importance", "trainer.shard_embeddings=true"),
]


def fit(*overrides, callbacks=()):
    keys = [*TINY, "optim.eps=1e-4", f"trainer.devices={ranks.place().world}", "trainer.accelerator=cpu", *overrides]
    return training.fit(read_request(None, keys), callbacks)


def every_step_has_the_same_collectives():
    calls, steps, watch = sys.modules["__main__"].CALLS, [], Callback()
    watch.on_train_batch_start = lambda *_: steps.append(calls.copy()) or calls.clear()
    limits = ["trainer.max_steps=31", "trainer.max_time=999", "trainer.log_every_steps=99", "run.dir=constant"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "_POLL_SECONDS", 1e9)  # the ranks then ask about signals before steps 1, 3, 7, 15 and 31
        fit(*STATIC, *limits, callbacks=[watch])
    assert all(step == steps[16] for step in steps[16:30]), steps[16:30]
    assert all(is_default for _, is_default, _ in steps[16])
    names = Counter(name for name, _, _ in steps[16])
    assert names == {"alltoall_base_": 6, "broadcast_": 1, "allreduce_": 2}, names  # one of those is DDP's


def overflowing_steps_are_taken_again():
    """Also when the host learns of them late, in the middle of an accumulation, and with Triton's kernels."""
    keys, grown, grow = [*STATIC, "encoder.dropout=0.2", "trainer.accumulate_grad_batches=2"], [], Capacities.grow
    keys += ["trainer.max_steps=9", "trainer.val_every_steps=4", "optim.warmup_steps=9", "checkpoint.every_steps=3"]
    fit(*keys, "run.dir=with_headroom")
    cramp = Callback()

    def shrink(trainer, module, batch, number):
        for each in module.model.exchanges() if number in (3, 6, 11, 17) else ():
            each.capacity = 2

    cramp.on_train_batch_start = shrink
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Capacities, "grow", lambda own: grown.append(grow(own)) or grown[-1])
        for ahead in (0, 2):
            patch.setattr("lmtrain.training.module.steps_ahead", lambda device, ahead=ahead: ahead)
            grown.clear()
            fit(*keys, f"run.dir=cramped-{ahead}", callbacks=[cramp])
            assert sum(grown) >= 3
            dist.barrier()
            assert_same_run("with_headroom", f"cramped-{ahead}")
            for name in ("train/loss", "val/ppl"):
                assert metrics("with_headroom", name) == metrics(f"cramped-{ahead}", name)
        if find_spec("triton") and not torch.cuda.is_available():
            keys += ["trainer.max_steps=3", "data.seq_len=4", "data.valid=short.txt"]
            if not ranks.place().rank:
                Path("short.txt").write_text("a0 b1\n")
            fit(*keys, "run.dir=plain")
            ask_for_triton(patch)
            fit(*keys, "run.dir=triton", callbacks=[cramp])
            dist.barrier()
            assert_same_run("plain", "triton", rtol=1e-3, atol=2e-5)
