"""Tests on the stand-in device. test_stand_in.py runs them in a process of their own."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from stand_in import DEVICE, Mode, counting, interpret_triton
from toy import OWN_ENCODERS, TINY, random_head, shuffled_counts

from lmtrain import load_config
from lmtrain.config.components import ENCODERS, INPUTS
from lmtrain.heads import head_names
from lmtrain.optim import RowAdam
from lmtrain.runtime.transfer import on_host, upload
from lmtrain.stats import checked_corpus
from lmtrain.training import LanguageModelModule, Preemption, ProgressReport, TextDataModule, Throughput

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
HEADS = [
    *((name, {}) for name in head_names()),
    ("hsm", {"tree": "frequency_classes", "maxent_order": 3}),
    ("hsm", {"arity": 3, "sparse": False}),
    ("softmax", {"maxent_order": 2}),
    ("importance", {"proposal": "log_uniform", "negatives": 9, "groups": 4, "maxent_order": 2}),
    ("adaptive", {"cutoffs": [5, 20]}),
    ("importance", {"replacement": False, "negatives": 9, "groups": 4}),
]


@pytest.fixture(autouse=True)
def mode():
    with Mode(), torch.autograd.set_multithreading_enabled(False):
        yield


def assert_same_on_both(module, compute):
    """`compute(module, put)` returns tensors. `put` brings one to the module's device, as a batch is brought."""
    found = []
    for device in (torch.device("cpu"), DEVICE):
        placed = copy.deepcopy(module).to(device)
        torch.manual_seed(1)
        results = compute(placed, lambda tensor, device=device: upload(tensor, device))
        assert all(result.device == device for result in results)
        found.append([tensor.detach().cpu() for tensor in (*results, *placed.parameters())])
    torch.testing.assert_close(*found, **CLOSE)


def train(module, loss, steps=2):
    params = [*module.parameters(), torch.zeros(1, requires_grad=True)]  # an encoder may have none
    optimizer = RowAdam(params, lr=0.05, eps=1e-2, max_grad_norm=0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def test_controls_fail():
    tensor = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="two devices"):
        tensor + torch.ones(3)
    with pytest.raises((RuntimeError, TypeError), match="numpy"):
        tensor.numpy()


def test_waits_are_seen():
    tensor = torch.ones(3, device=DEVICE)
    waiting = [tensor.tolist, tensor.nonzero, tensor.unique, lambda: float(tensor[0]), lambda: tensor[tensor > 0]]
    waiting += [lambda: torch.ones(3).to(DEVICE, non_blocking=True), lambda: tensor.new_tensor([1.0])]
    for wait in waiting:
        with counting() as work:
            wait()
        assert len(work.waits) == 1
    with counting() as work:
        on_host(upload(torch.ones(3), DEVICE))
    assert not work.waits


def test_host_copy_is_dropped_when_the_ids_change():
    head, target = random_head("hsm").to(DEVICE), upload(torch.arange(3), DEVICE)
    with pytest.raises(ValueError, match="target 50 is out of range"):
        head(torch.ones(3, 6, device=DEVICE), target.add_(48))


@pytest.mark.parametrize("name", INPUTS.names())
def test_input(name):
    corpus = checked_corpus(shuffled_counts(50), np.arange(50))
    ids, weights = torch.randint(50, (4, 9)), torch.randn(4, 9, 16)

    def compute(module, put):
        train(module, lambda: (module(put(ids)) * put(weights)).sum() + module(put(ids).flip(0)).square().sum())
        return [module.word_vectors()]

    assert_same_on_both(INPUTS.component(name)(16, corpus, INPUTS.options(name, {})), compute)


@pytest.mark.parametrize("name", OWN_ENCODERS)
def test_encoder(name):
    x = torch.randn(2, 9, 16)

    def compute(encoder, put):
        inputs = put(x).clone().requires_grad_()
        train(encoder, lambda: encoder(inputs, encoder(inputs, ())[1])[0].sin().sum(), steps=1)
        hidden, state = encoder.eval()(inputs, encoder(inputs, ())[1])
        return [inputs.grad, hidden, *state]

    assert_same_on_both(ENCODERS.component(name)(ENCODERS.options(name, {"dim": 16}), 8), compute)


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize(("dtype", "stays"), [(torch.bfloat16, False), (torch.float16, True)])
def test_recurrence_leaves_bf16_autocast(name, dtype, stays, monkeypatch):
    encoder, seen = ENCODERS.component(name)(ENCODERS.options(name, {"dim": 4}), 8).to(DEVICE), []

    def run(layer, x, state):  # the stand-in has none of autocast's casts, so no operator may run under it
        seen.append((torch.is_autocast_enabled(DEVICE.type), x.dtype))
        return x, x

    monkeypatch.setattr(encoder, "_run", run)
    x = torch.ones(1, 2, 4, dtype=dtype, device=DEVICE)
    with torch.autocast(DEVICE.type, dtype):
        encoder(x, ())
    assert seen == [(stays, dtype if stays else torch.float32)]


@pytest.mark.parametrize(("name", "options"), HEADS)
def test_head(name, options):
    hidden, target, context = torch.randn(3, 7, 6), torch.randint(50, (3, 7)), torch.randint(50, (3, 7, 4))
    target[0, :2] = -100

    def compute(head, put):
        head.load_state_dict(head.state_dict())
        states, ids, before = put(hidden).clone().requires_grad_(), put(target), put(context)
        train(
            head, lambda: head(states, ids, context=before) + head(states, ids, context=before, reduction="none")[1, 1]
        )
        assert head.sample(states, context=before).device == states.device
        scores = head.log_prob(states, ids.clone(), context=before.clone()), head.log_probs(states, context=before)
        return [states.grad, *scores, head.topk(states, 3, context=before)[0]]

    assert_same_on_both(random_head(name, **options), compute)


@pytest.mark.parametrize("rowwise", [False, True])
@pytest.mark.parametrize("rows", [[], [2, 5], [5, 2, 5, 5, 0]])
def test_optimizer(rows, rowwise):
    values = torch.randn(len(rows), 4)

    def compute(layer, put):
        optimizer = RowAdam(layer.parameters(), lr=0.1, max_grad_norm=0.5, rowwise=rowwise)
        for _ in range(2):
            ids = put(torch.tensor([rows], dtype=torch.int64))
            layer.weight.grad = torch.sparse_coo_tensor(ids, put(values), (6, 4), check_invariants=False)
            layer.bias.grad = put(torch.ones(6))
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        return [optimizer.state[layer.weight]["exp_avg_sq"], put(torch.tensor(optimizer.grad_norm))]

    assert_same_on_both(torch.nn.Linear(4, 6), compute)


@pytest.mark.parametrize("rows", [[1, 6], [-1, 2], [2, 6, 1], [2, -1, 3]])
def test_optimizer_refuses_rows_out_of_range(rows):
    param = torch.ones(6, device=DEVICE, requires_grad=True)
    ids, values = torch.tensor([rows], device=DEVICE), torch.ones(len(rows), device=DEVICE)
    param.grad = torch.sparse_coo_tensor(ids, values, (6,), check_invariants=False)
    with pytest.raises(ValueError, match=r"names row (6|-1) of"):
        RowAdam([param]).step()


def step_work(name, words, tokens, put=upload, **options):
    """Of the second step: the head's forward and backward passes, and a clipped update."""
    head = random_head(name, words, **options).to(DEVICE)
    optimizer, hidden = RowAdam(head.parameters(), max_grad_norm=1.0), torch.randn(tokens, 6, device=DEVICE)
    target, context = (put(torch.randint(words, shape), DEVICE) for shape in [(tokens,), (tokens, 4)])
    for _ in range(2):
        optimizer.zero_grad()
        with counting() as work:
            head(hidden.detach().requires_grad_(), target, context=context).backward()
            optimizer.step()
    return work


@pytest.mark.parametrize(("name", "options"), HEADS)
def test_a_step_waits_once_and_its_operators_do_not_grow_with_tokens_or_words(name, options):
    small, large = (step_work(name, *size, **options) for size in [(400, 200), (3000, 1000)])
    assert len(large.waits) == 1, large.waits
    deeper = 4 if name in ("hsm", "hybrid") else 0  # plain torch climbs a tree with one operator for each level
    assert 0 <= len(large.operators) - len(small.operators) <= deeper
    print(f"{name} {options}: {len(large.operators)} operators, {len(large.views)} views")


def test_targets_without_a_host_copy_cost_one_more_wait():
    assert len(step_work("hsm", 400, 200, put=torch.Tensor.to).waits) == 2
    assert len(step_work("hsm", 400, 200, put=lambda ids, _: ids).waits) == 1


@pytest.mark.parametrize("tree", ["huffman", "frequency_classes"])
def test_a_tree_step_takes_at_most_40_launches_with_triton(tree, monkeypatch):
    pytest.importorskip("triton")
    interpret_triton(monkeypatch)
    work = step_work("hsm", 100, 8, tree=tree)
    print(f"hsm, {tree}, Triton: {len(work.operators)} operators, {len(work.views)} views", Counter(work.operators))
    assert {"score_paths", "sum_paths", "sum_rows", "update_rows"} <= set(work.operators)
    assert len(work.launches) <= 40 and len(work.waits) == 1, work


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("tree", ["huffman", "learned_classes"])
def test_a_trees_loss_and_gradients_take_at_most_25_launches_and_no_wait(tree, sparse, monkeypatch):
    pytest.importorskip("triton")
    interpret_triton(monkeypatch)
    head, hidden = random_head("hsm", tree=tree, sparse=sparse).to(DEVICE), torch.randn(8, 6, device=DEVICE)
    target = upload(torch.arange(8), DEVICE)
    with counting() as work:
        head(hidden.requires_grad_(), target).backward()
    print(f"hsm, {tree}, sparse={sparse}: {len(work.operators)} operators", Counter(work.operators))
    assert len(work.launches) <= 25 and not work.waits, work


@pytest.mark.parametrize(
    ("name", "options"), [("hsm", {"maxent_order": 2}), ("importance", {"negatives": 9, "replacement": False})]
)
def test_a_dense_head_needs_no_copy_of_the_ids_on_the_host(name, options):
    head, hidden = random_head(name, sparse=False, **options), torch.randn(8, 6)
    target, context = torch.randint(50, (8,)), torch.randint(50, (8, 2))
    torch.manual_seed(0)
    expected = head(hidden, target, context=context)
    head, hidden, target, context = (each.to(DEVICE) for each in (head, hidden, target, context))
    torch.manual_seed(0)
    with counting() as work:
        (loss := head(hidden, target, context=context)).backward()
    assert not work.waits and loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for bad in (50, -1):
        with pytest.raises(IndexError):
            head(hidden, torch.full_like(target, bad), context=context)


class StandInAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass

    @staticmethod
    def name():
        return DEVICE.type


class CountEachStep(Callback):
    """From the start of one batch to the start of the next, so with the loader and all of Lightning's work."""

    def __init__(self, work):
        self.work, self.waits = work, []

    def on_train_batch_start(self, *_):
        self.waits.append(list(self.work.waits))
        self.work.waits.clear()


FIT_OVERRIDES = [
    [],
    ["head.maxent_order=3", "data.mode=sentences"],
    ["head.name=importance"],
    ["input.name=features", "input.character_order=4", "input.classes=4", "head.copy_window=12", "optim.name=muon"],
    ["input.name=adaptive", "head.name=adaptive", "head.tie=true", "optim.name=sgd", "optim.momentum=0.9"],
    ["encoder.word_dropout=0.1", "encoder.locked_dropout=true"],
]


@pytest.mark.parametrize("overrides", FIT_OVERRIDES)
def test_a_whole_fit_step_waits_once(texts, overrides):
    config = load_config(None, [*TINY, "encoder.dropout=0.1", *overrides])
    data = TextDataModule(config)
    with counting() as work:
        Trainer(
            strategy=SingleDeviceStrategy(DEVICE, StandInAccelerator()),
            callbacks=[steps := CountEachStep(work), Preemption(), Throughput(), ProgressReport()],
            max_steps=7,
            limit_val_batches=0,
            logger=False,
            enable_checkpointing=False,
        ).fit(LanguageModelModule(config, data), datamodule=data)
    assert [len(waits) for waits in steps.waits[3:]] == [1] * 4, steps.waits
