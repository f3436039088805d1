"""Tests on the stand-in device. test_stand_in.py runs them in a process of their own."""

import copy

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from stand_in import DEVICE, Graph, Mode, counting, interpret_triton
from torch.utils._pytree import tree_map_only
from toy import OWN_ENCODERS, TINY, random_head, shuffled_counts

from lmtrain import load_config
from lmtrain.config.components import ENCODERS, INPUTS
from lmtrain.heads import head_names
from lmtrain.heads.sampled.proposal import Proposal
from lmtrain.inference.evaluator import Evaluator, span_batches
from lmtrain.optim import RowAdam
from lmtrain.runtime.transfer import STEPS_AHEAD, Download, on_host, upload
from lmtrain.stats.corpus import checked_corpus
from lmtrain.training import LanguageModelModule, Preemption, ProgressReport, TextDataModule, Throughput
from lmtrain.training.step import capture, steps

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
def mode(monkeypatch):
    monkeypatch.setattr(Proposal, "by_alias", Proposal.by_search)  # so that a CPU draws the same words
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


@pytest.mark.parametrize(("name", "options"), HEADS[: len(head_names()) + 1])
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


@pytest.fixture
def triton(monkeypatch):
    interpret_triton(monkeypatch)


@pytest.mark.parametrize(("name", "options"), HEADS)
def test_a_step_with_triton_never_waits_and_equals_the_cpus(name, options, triton, monkeypatch):
    """The tree and the sampled heads are given ids that the host has no copy of."""
    hidden, target, context = torch.randn(9, 6), torch.randint(50, (9,)), torch.randint(50, (9, 4))
    target[3] = -100 if options.get("groups", 1) == 1 else 0

    def compute(head, put):
        monkeypatch.setenv("LMTRAIN_TRITON", str(int(not head.counts.is_cpu)))
        optimizer = RowAdam(head.parameters(), lr=0.05, eps=1e-2, max_grad_norm=0.5, persistent_gradients=True)
        ids, before = (put(each).clone() if head.has_static_loss else put(each) for each in (target, context))
        states = put(hidden).clone().requires_grad_()
        with counting() as work:
            head(states, ids, context=before).backward()
            optimizer.step()
        assert not work.waits
        return [states.grad]

    assert_same_on_both(random_head(name, **options), compute)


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


def fitted(overrides, steps, callbacks=(), device=DEVICE):
    config = load_config(None, [*TINY, "data.batch_size=2", "data.seq_len=4", "optim.eps=1e-4", *overrides])
    module = LanguageModelModule(config, data := TextDataModule(config))
    place = {"strategy": SingleDeviceStrategy(DEVICE, StandInAccelerator())} if device == DEVICE else {}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "limit_val_batches": 0}
    Trainer(callbacks=[*callbacks, ProgressReport()], max_steps=steps, **place, **quiet).fit(module, datamodule=data)
    return module


RECIPE = ["input.name=features", "input.ngram_rows=99", "head.tree=learned_classes", "head.copy_window=5"]
RECIPE += ["head.copy_matches=2"]
FIT_OVERRIDES = [
    [*RECIPE, "head.maxent_order=2", "head.maxent_size=99", "data.mode=sentences"],
    ["input.name=features", "input.ngram_rows=99", "input.character_order=3", "input.classes=4", "optim.name=muon"],
    ["input.name=adaptive", "head.name=importance", "head.negatives=9"],
]


@pytest.mark.parametrize("overrides", FIT_OVERRIDES)
def test_a_whole_fit_never_waits_for_a_step_that_it_has_just_queued(texts, overrides, triton, monkeypatch):
    sent, ages, send, read = [], [], Download.__init__, Download.sum
    monkeypatch.setattr(Download, "__init__", lambda own, tensor: sent.append(own) or send(own, tensor))
    monkeypatch.setattr(Download, "sum", lambda own: ages.append(len(sent) - sent.index(own)) or read(own))
    watch = Callback()
    watch.on_train_batch_start = lambda *args: ages.clear() if args[-1] == 1 else None  # the first step is logged
    watch.on_train_batch_end = lambda *args: early.extend(ages) if args[-1] == 4 else None
    with counting() as work:
        early, counted = [], CountEachStep(work)
        module = fitted(overrides, 5, [counted, watch, Preemption(), Throughput()])
    assert counted.waits[2:] == [[]] * 3
    assert early and min(early) > 2 * STEPS_AHEAD  # a step sends its norm and its loss
    monkeypatch.setenv("LMTRAIN_TRITON", "0")
    expected = fitted(overrides, 5, device="cpu")
    torch.testing.assert_close(module.model.cpu().state_dict(), expected.model.state_dict(), **CLOSE)


@pytest.mark.parametrize("overrides", [["optim.name=sgd", "optim.momentum=0.9", *RECIPE], ["encoder.word_dropout=0.1"]])
def test_a_whole_fit_without_triton(texts, overrides):
    assert fitted(overrides, 3).run.progress.window_loss > 0


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        ([*RECIPE, "encoder.dropout=0.1", "optim.warmup_steps=9", "optim.decay=linear"], 24),
        (["encoder.name=feedforward", "head.name=importance", "head.negatives=9", "optim.name=muon"], 6),
        ([*RECIPE, "encoder.name=transformer", "encoder.layers=1", "data.documents=true"], 6),
    ],
)
def test_one_recorded_step_replayed_equals_eager_steps(texts, overrides, count, triton, monkeypatch):
    graphs, found = [], []
    monkeypatch.setattr("lmtrain.training.module.compile_for_training", lambda encoder: None)
    monkeypatch.setattr(steps, "can_capture", lambda device: True)
    monkeypatch.setattr(capture, "CudaGraph", lambda: graphs.append(Graph()) or graphs[-1])
    monkeypatch.setattr(Graph, "replay", lambda graph, replay=Graph.replay: graphs.append(graph) or replay(graph))
    for alike in (3, count + 1):
        monkeypatch.setattr(capture, "_ALIKE_STEPS", alike)
        module = fitted([*overrides, "trainer.compile=true"], count)
        moments = module.trainer.optimizers[0].state_dict()["state"]
        found.append([module.model.state_dict(), moments, module.carried, module.run.progress.window_loss])
    assert len(graphs) == 1 + count - 4 and len(set(graphs)) == 1
    torch.testing.assert_close(*tree_map_only(torch.Tensor, torch.Tensor.cpu, found), rtol=0, atol=0)


@pytest.mark.parametrize("data_mode", ["continuous", "sentences"])
def test_a_graph_is_announced_only_where_batches_can_be_replayed(texts, data_mode, triton, monkeypatch, capfd):
    monkeypatch.setattr("lmtrain.training.module.compile_for_training", lambda encoder: None)
    monkeypatch.setattr(steps, "can_capture", lambda device: True)
    fitted(["trainer.compile=true", f"data.mode={data_mode}", "head.name=softmax"], 1)
    assert ("CUDA graph" in capfd.readouterr().err) == (data_mode == "continuous")


def test_a_step_that_is_not_finite_is_skipped_and_reported(texts, triton):
    def spoil(trainer, module, optimizer):
        if module.run.progress.step == 1:
            before.update({name: param.cpu().clone() for name, param in module.model.named_parameters()})
            module.model.encoder.layers[0].bias_ih_l0.grad[0] += torch.inf
        if module.run.progress.step == 2:
            after.update({name: param.cpu().clone() for name, param in module.model.named_parameters()})

    before, after, spoiler = {}, {}, Callback()
    spoiler.on_before_optimizer_step = spoil
    with pytest.raises(RuntimeError, match=r"gradient is not finite .* after 1 steps"):
        fitted([], 9, [spoiler])
    torch.testing.assert_close(before, after, rtol=0, atol=0)


@pytest.mark.parametrize("overrides", [[*RECIPE, "head.maxent_order=2"], ["head.name=nce"]])
def test_validation_waits_only_for_its_result(texts, overrides, triton, monkeypatch):
    config = load_config(None, [*TINY, *overrides])
    data = TextDataModule(config)
    model, text = LanguageModelModule(config, data).model.eval(), data.prepared.valid
    spans = next(span_batches(text, "sentences", 1, None))
    with counting() as work:
        evaluator = Evaluator(model.to(DEVICE), text)
        work.waits.clear()
        evaluator.add(spans)
    assert not work.waits and ("score_paths" in work.operators) == (config.head.name == "hsm")
    monkeypatch.setenv("LMTRAIN_TRITON", "0")
    (expected := Evaluator(model.cpu(), text)).add(spans)
    assert evaluator.result(lambda text: None).nll == pytest.approx(expected.result(lambda text: None).nll, rel=1e-5)
