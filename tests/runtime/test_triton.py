"""Triton's kernels against the plain path: on a GPU if there is one, else under Triton's interpreter."""

import copy
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from toy import gradients, random_head

from lmtrain.optim import RowAdam

triton = pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TREE_KERNELS = ["score_paths", "sum_paths", "sum_rows"]


@pytest.fixture
def launches(monkeypatch):
    """Asks for Triton, and lists the kernels that then run."""
    from lmtrain.heads.kernels import tree_triton
    from lmtrain.sparse import adam_triton

    monkeypatch.setenv("LMTRAIN_TRITON", "1")
    names = []
    for kernel in (tree_triton.score_paths, tree_triton.sum_paths, tree_triton.sum_rows, adam_triton.update_rows):
        monkeypatch.setattr(kernel, "pre_run_hooks", [lambda *_, name=kernel.fn.__name__, **__: names.append(name)])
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
    head, hidden = random_head("hsm", 64, 40, arity=8, tree="balanced").to(DEVICE), torch.randn(20, 40, device=DEVICE)
    target = torch.randint(64, (20,), device=DEVICE)
    with torch.autocast(DEVICE, dtype):
        losses, exact = head(hidden, target, reduction="none"), -head.log_prob(hidden, target)
    torch.testing.assert_close(exact, -head.log_probs(hidden)[range(20), target], rtol=1e-5, atol=1e-5)
    found, expected = (gradients(each.sum(), head) for each in (losses, exact))
    torch.testing.assert_close(found, expected, rtol=0.1, atol=0.1)
    head.nodes.weight.data = head.nodes.weight.data.to(dtype).float()
    torch.testing.assert_close(losses, -head.log_prob(hidden.to(dtype), target), rtol=1e-5, atol=1e-5)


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
    shapes = [(90, 33), (1500,), (5, 1100), (7, 3)]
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
    assert launches == ["update_rows"] * 12


@pytest.mark.parametrize("setting", [None, "0"])
def test_triton_is_the_default_on_a_gpu_alone(launches, monkeypatch, setting):
    monkeypatch.setenv("LMTRAIN_TRITON", setting) if setting else monkeypatch.delenv("LMTRAIN_TRITON")
    head = random_head("hsm").to(DEVICE)
    head(torch.randn(3, 6, device=DEVICE), torch.arange(3, device=DEVICE)).backward()
    RowAdam(head.parameters()).step()
    assert launches == ([*TREE_KERNELS, "update_rows", "update_rows"] if DEVICE == "cuda" and not setting else [])


def test_kernels_compile_to_tensor_core_instructions_and_spill_no_registers(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = os.path.join(os.path.dirname(__file__), "compile_triton.py")
    found = list(map(json.loads, subprocess.check_output([sys.executable, script], env=env, timeout=600).splitlines()))
    assert {each["kernel"] for each in found} == {*TREE_KERNELS, "update_rows"}
    for each in found:
        assert each["mma"] == {"bf16": ["f32.bf16.bf16"], "fp16": ["f32.f16.f16"]}.get(each["factor"], []), each
        assert each["spilled"] == 0, each
