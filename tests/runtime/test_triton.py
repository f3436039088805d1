"""Triton's kernels against the plain path: on a GPU if there is one, else under Triton's interpreter."""

import copy
import json
import math
import os
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from interpreter import ask_for_triton
from toy import ROOT, gradients, random_head, random_model

from lmtrain.optim import RowAdam
from lmtrain.sparse.exchange import plain_requests
from lmtrain.sparse.table import Table

triton = pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TREE_KERNELS = ["score_paths", "sum_paths", "sum_rows"]


@pytest.fixture
def launches(monkeypatch):
    """Asks for Triton, and lists the kernels that then run."""
    from lmtrain.sparse.adam_triton import update_rows

    ask_for_triton(monkeypatch)
    names, run = [], type(update_rows).run
    monkeypatch.setattr(type(update_rows), "run", lambda k, *a, **o: names.append(k.fn.__name__) or run(k, *a, **o))
    return names


@pytest.mark.parametrize(
    ("words", "dim", "tokens", "options"),
    [
        (300, 24, 37, {}),
        (40, 70, 5, {"arity": 3}),
        (2000, 7, 9, {"arity": 45, "tree": "random", "sparse": False}),  # most tiles have no token
        (200, 16, 40, {"tree": "frequency_classes", "maxent_order": 3, "maxent_size": 900}),
        (17, 5, 150, {"arity": 16}),  # a node with more tokens than are summed at once
        (50, 1, 1, {"maxent_order": 2, "sparse": False}),
    ],
)
def test_tree_loss_and_gradients(words, dim, tokens, options, launches):
    head = random_head("hsm", words, dim, **options).to(DEVICE)
    plain = random_head("hsm", words, dim, fused=False, **options).to(DEVICE, torch.float64)
    hidden = torch.randn(dim, tokens, device=DEVICE).T.requires_grad_()
    target, context = (torch.randint(words, shape, device=DEVICE) for shape in [(tokens,), (tokens, 2)])
    target[: tokens // 2] = target[0]
    weights, found = torch.randn(tokens, device=DEVICE), []
    for each in (head, plain):
        losses = each(hidden, target, context=context, reduction="none").double()
        found.append([losses, *gradients(losses @ weights.double(), each, hidden)])
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-5)
    assert launches == TREE_KERNELS


def test_under_autocast_the_factors_are_rounded_but_not_the_sums(launches):
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter has no bf16 products
    head = random_head("hsm", 64, 40, arity=8, tree="balanced").to(DEVICE)
    hidden = torch.randn(6, 40, device=DEVICE, requires_grad=True)
    target = torch.randint(64, (6,), device=DEVICE)
    close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)

    def rounded(tensor):
        return tensor.detach().to(dtype).double()

    def errors_of(losses, head):
        """[tokens, rows] the logits' gradients, which are those of the biases."""
        each = (torch.autograd.grad(loss, head.nodes.bias, retain_graph=True)[0] for loss in losses)
        return torch.stack([gradient.to_dense().double() for gradient in each])

    with torch.autocast(DEVICE, dtype):
        losses = head(hidden, target, reduction="none")
        exact = head.log_prob(hidden, target)
    close(exact, head.log_probs(hidden)[range(6), target])

    plain = copy.deepcopy(head).double()
    plain.nodes.weight.data = rounded(head.nodes.weight)
    expected = plain(rounded(hidden), target, reduction="none")
    errors = errors_of(losses, head)
    close([losses.double(), errors], [expected, errors_of(expected, plain)])
    products = [rounded(errors) @ rounded(head.nodes.weight), rounded(errors).T @ rounded(hidden)]
    close(gradients(losses.sum(), head, hidden), [*products, errors.sum(0)])


def test_the_kernels_run_inside_one_compiled_graph(launches):
    torch.compiler.reset()
    head = random_head("hsm", arity=5, maxent_order=2, sparse=False).to(DEVICE)
    hidden, target = torch.randn(9, 6, device=DEVICE, requires_grad=True), torch.randint(50, (9,), device=DEVICE)
    calls = torch.compile(head, backend="aot_eager", fullgraph=True), head
    found = [gradients(call(hidden, target, context=target[:, None]), head, hidden) for call in calls]
    torch.testing.assert_close(*found)
    assert launches == TREE_KERNELS * 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, about NaN
@pytest.mark.parametrize(("words", "arity"), [(2, 2), (9, 2), (30, 4)])
def test_tree_loss_has_no_floor_and_keeps_a_nan(words, arity, launches):
    heads = [random_head("hsm", words, fused=fused, arity=arity).to(DEVICE) for fused in (True, False)]
    hidden, target = 500 * torch.randn(words, 6, device=DEVICE), torch.arange(words, device=DEVICE)
    hidden[0] = torch.nan
    found = [head.log_prob(hidden, target) for head in heads]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3, equal_nan=True)
    assert launches == ["score_paths"]


@pytest.mark.parametrize("beta1", [0.9, 0.0])
@pytest.mark.parametrize("rowwise", [False, True])
def test_row_update(beta1, rowwise, launches, monkeypatch):
    shapes = [(70, 33), (90,), (5, 300), (7, 3), (130, 127), ()]
    params = [torch.nn.Parameter(torch.randn(shape, device=DEVICE)) for shape in shapes]
    exact = [torch.nn.Parameter(param.detach().double()) for param in copy.deepcopy(params)]  # takes the plain path
    options = {"lr": 0.1, "betas": (beta1, 0.99), "weight_decay": 0.1, "max_grad_norm": 3.0, "rowwise": rowwise}
    optimizers = [RowAdam(each, **options) for each in (params, exact)]
    for _ in range(3):
        for index, (param, twin) in enumerate(zip(params, exact, strict=True)):
            grad = torch.randn_like(param)
            if index < 3:
                grad[np.random.default_rng(index).permutation(len(grad))[: len(grad) // 4]] = 0
                grad = grad.to_sparse(1)
            param.grad, twin.grad = grad, grad.double()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(params, exact, rtol=1e-4, atol=1e-5, check_dtype=False)
    assert launches == (["add_runs"] * 3 + ["square_rows", "update_rows"]) * 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_skipped_step_clears_its_gradient_and_does_not_count(launches):
    table = Table(5, 3, std=1.0).to(DEVICE)
    twin, ids = copy.deepcopy(table), torch.tensor([1, 3], device=DEVICE)
    for each, scales in ((table, [1, torch.inf, 1]), (twin, [1, 1])):
        optimizer = RowAdam(each.parameters(), lr=0.1, max_grad_norm=1.0, persistent_gradients=True)
        for scale in scales:
            (each(ids + (scale > 1)).square().sum() * scale).backward()
            optimizer.step()
            assert math.isfinite(optimizer.grad_norm) == (scale == 1)
            assert optimizer.state_dict()["state"][0]["step"] <= 2
    assert torch.equal(table.weight, twin.weight)


@pytest.mark.parametrize("head", ["hsm", "softmax", "importance"])
def test_persistent_gradients_accumulate_are_dropped_and_tie_as_sparse_ones_do(head, launches, monkeypatch):
    options = {
        "hsm": ["head.tree=huffman", "head.arity=3", "head.maxent_order=2", "head.maxent_size=99"],
        "importance": ["head.negatives=5"],
    }
    model = random_model(f"head.name={head}", "head.tie=true", *options.get(head, [])).to(DEVICE)
    texts, found = torch.randint(50, (4, 1, 5), device=DEVICE), []
    for triton in ("1", "0"):
        monkeypatch.setenv("LMTRAIN_TRITON", triton)
        torch.manual_seed(0)
        each = copy.deepcopy(model)
        optimizer = RowAdam(each.parameters(), lr=0.1, eps=0.01, max_grad_norm=1.0, persistent_gradients=True)
        for text, then in zip(texts, [optimizer.step, optimizer.zero_grad, list, optimizer.step], strict=True):
            each.read(text, text[..., None])[0].loss(text.flip(1)).backward()
            shared = each.head.nodes if head == "hsm" else each.embedding
            assert shared.weight.grad.is_sparse == (triton == "0" and head != "softmax")
            gradients = [param.grad.to_dense().clone() for param in each.parameters()]
            then()
            if then == optimizer.step:
                optimizer.zero_grad()
        found.append([gradients, each.state_dict()])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("count", "width"), [(70, 3), (40, 300), (1, 1)])
def test_rows_are_added_and_taken(count, width, launches):
    from lmtrain.sparse import rows_triton

    ids, values = torch.randint(-1, 14, (count,), device=DEVICE), torch.randn(count, width + 2, device=DEVICE)[:, 2:]
    ids[: count * 19 // 20] = 5  # more than are summed at once
    table, touched = torch.randn(9, width, device=DEVICE), torch.zeros(9, dtype=torch.int8, device=DEVICE)
    inside = (ids >= 3) & (ids < 12)
    expected = table.index_add(0, ids[inside] - 3, values[inside], alpha=0.5)
    rows_triton.add(table, touched, *ids.sort(), values, 3, 0.5)
    torch.testing.assert_close(table, expected)
    assert touched.nonzero()[:, 0].tolist() == (ids[inside].unique() - 3).tolist()
    expected = values.index_put((inside,), table[ids[inside] - 3])
    rows_triton.take(table, ids, values, 3)
    assert torch.equal(values, expected)


@pytest.mark.parametrize(("count", "capacity"), [(2500, 1300), (30, 20), (30, 2), (1, 1)])
def test_requests_for_rows(count, capacity, launches):
    from lmtrain.sparse.rows_triton import requests

    ids, order = (torch.randint(count, (count,), device=DEVICE) + (3 << 40)).sort()
    excesses = torch.zeros(2, 3, dtype=torch.int64, device=DEVICE)
    found, expected = (
        ask(ids, order, capacity, own) for ask, own in zip((requests, plain_requests), excesses, strict=True)
    )
    assert torch.equal(*excesses) and excesses.any() == (capacity == 2)
    torch.testing.assert_close(found[capacity == 2 :], expected[capacity == 2 :])  # a full slot may ask for either row
    assert capacity == 2 or torch.equal(found[0][found[1]] * 3 + found[1] // capacity, ids)


@pytest.mark.parametrize(
    ("keys", "steps", "kernels"),
    [
        (["head.copy_window=40", "head.copy_matches=3", "encoder.dim=160"], [3, 37, 21], {"attend", "sum_keys"}),
        (["head.copy_window=1", "input.name=features", "input.word_order=4"], [1, 1, 5], {"attend", "hash_ngrams"}),
        (["head.name=importance", "head.negatives=300", "encoder.dim=260"], [5], {"sampled_gradients"}),
        (["head.name=importance", "head.replacement=false", "head.negatives=7", "head.copy_window=5"], [9], {"attend"}),
    ],
)
def test_a_models_loss_and_gradients(keys, steps, kernels, launches, monkeypatch):
    model, found = random_model("head.name=softmax", "encoder.name=cbow", *keys).to(DEVICE), []
    texts = torch.randint(3, (2, 2, sum(steps)), device=DEVICE).split(steps, 2)
    texts[-1][1, 0, -2:] = -100
    for each, triton in ((model, "1"), (copy.deepcopy(model).double(), "0")):
        monkeypatch.setenv("LMTRAIN_TRITON", triton)
        torch.manual_seed(0)
        state, loss = (), 0
        for inputs, target in texts:
            positions, state = each.read(inputs, inputs[..., None], state)
            loss = loss + positions.loss(target) / target.numel()
        found.append([loss.double(), *gradients(loss, each)])
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-5)
    assert kernels <= set(launches)


def test_importance_under_autocast_stays_near(launches):
    head, hidden = random_head("importance", negatives=20).to(DEVICE), torch.randn(9, 6, device=DEVICE).requires_grad_()
    found = []
    for is_low in (True, False):
        torch.manual_seed(0)
        with torch.autocast(DEVICE, torch.bfloat16 if DEVICE == "cuda" else torch.float16, enabled=is_low):
            loss = head(hidden, torch.arange(9, device=DEVICE))
        found.append([loss, *gradients(loss, head, hidden)])
    assert found[0][0] != found[1][0]
    torch.testing.assert_close(*found, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("setting", [None, "0"])
def test_triton_is_the_default_on_a_gpu_alone(launches, monkeypatch, setting):
    monkeypatch.setenv("LMTRAIN_TRITON", setting) if setting else monkeypatch.delenv("LMTRAIN_TRITON")
    head = random_head("hsm").to(DEVICE)
    head(torch.randn(3, 6, device=DEVICE), torch.arange(3, device=DEVICE)).backward()
    RowAdam(head.parameters()).step()
    assert launches == (
        [*TREE_KERNELS, "add_runs", "add_runs", "update_rows"] if DEVICE == "cuda" and not setting else []
    )


def test_kernels_compile_to_tensor_core_instructions_and_spill_no_registers(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = os.path.join(os.path.dirname(__file__), "compile_triton.py")
    found = list(map(json.loads, subprocess.check_output([sys.executable, script], env=env, timeout=600).splitlines()))
    launched = (re.findall(r"(\w+)\[[^\n]*\]\(", path.read_text()) for path in ROOT.glob("lmtrain/**/*_triton.py"))
    assert {each["kernel"] for each in found} == {name for names in launched for name in names}
    for each in found:
        assert each["mma"] == {"bf16": ["f32.bf16.bf16"], "fp16": ["f32.f16.f16"]}.get(each["factor"], []), each
        assert each["spilled"] <= each["may_spill"], each
