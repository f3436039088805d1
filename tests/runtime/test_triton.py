"""Triton's kernels against the plain path: on a GPU if there is one, else under Triton's interpreter."""

import copy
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


@pytest.fixture
def launches(monkeypatch):
    """Asks for Triton, and lists the kernels that then run."""
    from lmtrain.heads.kernels import tree_triton
    from lmtrain.sparse import adam_triton

    monkeypatch.setenv("LMTRAIN_TRITON", "1")
    names = []
    for kernel in (tree_triton.walk_paths, tree_triton.sum_rows, adam_triton.update_rows):
        monkeypatch.setattr(kernel, "pre_run_hooks", [lambda *_, name=kernel.fn.__name__, **__: names.append(name)])
    return names


@pytest.mark.parametrize(
    ("words", "dim", "tokens", "options"),
    [
        (300, 24, 37, {}),
        (40, 300, 5, {"arity": 3}),
        (2000, 7, 9, {"arity": 45, "tree": "random"}),
        (200, 16, 40, {"tree": "frequency_classes", "maxent_order": 3, "maxent_size": 900}),
        (90000, 3, 4, {"arity": 300}),
        (50, 1, 1, {"maxent_order": 2, "sparse": False}),
    ],
)
def test_tree_loss_and_gradients(words, dim, tokens, options, launches):
    heads = [random_head("hsm", words, dim, fused=fused, **options).to(DEVICE) for fused in (True, False)]
    hidden = torch.randn(dim, tokens, device=DEVICE).T.requires_grad_()
    target, context = (torch.randint(words, shape, device=DEVICE) for shape in [(tokens,), (tokens, 2)])
    target[: tokens // 2] = target[0]
    weights = torch.randn(tokens, device=DEVICE)
    losses = [head(hidden, target, context=context, reduction="none") for head in heads]
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)
    found = [gradients(loss @ weights, head, hidden) for loss, head in zip(losses, heads, strict=True)]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    assert launches == ["walk_paths", "sum_rows"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, about NaN
@pytest.mark.parametrize(("words", "arity"), [(2, 2), (9, 2), (30, 4)])
def test_tree_loss_has_no_floor_and_keeps_a_nan(words, arity, launches):
    heads = [random_head("hsm", words, fused=fused, arity=arity).to(DEVICE) for fused in (True, False)]
    hidden, target = 500 * torch.randn(words, 6, device=DEVICE), torch.arange(words, device=DEVICE)
    hidden[0] = torch.nan
    found = [head.log_prob(hidden, target) for head in heads]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3, equal_nan=True)
    assert launches == ["walk_paths"]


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


def test_triton_is_not_the_default(launches, monkeypatch):
    monkeypatch.delenv("LMTRAIN_TRITON")
    head = random_head("hsm").to(DEVICE)
    head(torch.randn(3, 6, device=DEVICE), torch.arange(3, device=DEVICE)).backward()
    RowAdam(head.parameters()).step()
    assert not launches


def test_kernels_compile_for_a100_and_h100(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = os.path.join(os.path.dirname(__file__), "compile_triton.py")
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    kernels = ("walk_paths", "sum_rows", "update_rows")
    assert set(done.stdout.splitlines()) == {f"{name} sm_{arch}" for name in kernels for arch in ("80", "90a")}
