"""Muon, SGD, schedules and weight averaging."""

import numpy as np
import pytest
import torch
from toy import TINY, assert_same_run, metrics

from lmtrain import load_config
from lmtrain.config.schema import OptimConfig
from lmtrain.encoders.transformer import FusedLinear
from lmtrain.model.language_model import LanguageModel
from lmtrain.stats.corpus import checked_corpus
from lmtrain.training.optimization import optimizer
from lmtrain.training.optimization.schedule import Limits, Schedule


@pytest.mark.parametrize("shape", [(64, 16), (16, 64), (20, 20), (1, 5)])
def test_newton_schulz_on_the_gram_matrix_is_the_plain_iteration(shape):
    matrix = torch.randn(shape) * torch.logspace(0, -4, shape[1])
    x = matrix.double() / matrix.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    torch.testing.assert_close(optimizer.orthogonalised(matrix), x.float(), atol=5e-3, rtol=0)
    assert not optimizer.orthogonalised(torch.zeros(shape)).any()


@pytest.mark.parametrize("in_bf16", [False, True])
def test_muon_follows_torchs(in_bf16):
    ours, mean, theirs = torch.ones(32, 8), torch.zeros(32, 8), torch.ones(32, 8, requires_grad=True)
    peer = torch.optim.Muon([theirs], lr=0.1, weight_decay=0.2)
    for grad in torch.randn(4, 32, 8):
        optimizer.muon(ours, grad, mean, 0.1, 0.98, in_bf16)
        theirs.grad = grad
        peer.step()
    torch.testing.assert_close(ours, theirs.detach(), atol=0.01, rtol=0)  # torch iterates in bf16


def test_muon_moves_each_projection_of_a_fused_matrix_as_if_it_were_alone():
    config = load_config(None, [*TINY, "encoder.name=transformer", "optim.name=muon"])
    model = LanguageModel(config.architecture, checked_corpus(np.arange(1, 20)))
    fused = next(module for module in model.modules() if isinstance(module, FusedLinear))
    fused.weight.grad = torch.randn_like(fused.weight) * torch.logspace(0, -3, len(fused.weight))[:, None]
    expected = fused.weight.detach().clone()
    for weights, grad in zip(expected.split(fused.parts), fused.weight.grad.split(fused.parts), strict=True):
        optimizer.muon(weights, grad, torch.zeros_like(grad), config.optim.muon_lr, 1)
    run = optimizer.RunOptimizer(model, config.optim, 1)
    run.scale_rates(1)
    run.step()
    torch.testing.assert_close(fused.weight.detach(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("rows", [None, torch.tensor([1, 4])])
def test_sgd_follows_torchs_on_the_touched_rows(momentum, rows):
    ours, theirs = torch.ones(6, 3), torch.ones(6 if rows is None else 2, 3, requires_grad=True)
    peer, velocity = torch.optim.SGD([theirs], 0.1, momentum, nesterov=momentum > 0), torch.zeros(6, 3)
    for grad in torch.randn(4, *theirs.shape):
        theirs.grad = grad
        optimizer.sgd(ours, rows, grad, velocity if momentum else None, 0.1, 0, momentum)
        peer.step()
    torch.testing.assert_close(ours, theirs if rows is None else torch.ones(6, 3).index_copy(0, rows, theirs))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"decay": "linear", "floor": 0.2}, {0: 0.25, 4: 1, 54: 0.6, 104: 0.2, 500: 0.2}),
        ({"decay": "cosine", "hold": 0.6}, {4: 1, 64: 1, 84: 0.5, 104: 0}),
        ({"decay": "inverse_sqrt", "floor": 0.1}, {3: 1, 15: 0.5, 99: 0.2, 10_000: 0.1}),
    ],
)
def test_schedules_have_their_worked_values(options, expected):
    schedule = Schedule(OptimConfig(warmup_steps=4, **options), Limits(104, None), 1, None)
    assert {step: schedule.rate_factor(step) for step in expected} == pytest.approx(expected)


def test_settings_that_would_do_nothing_are_refused(fit):
    assert "optim.momentum is for optim.name=sgd" in fit("optim.momentum=0.9", status=2).err
    assert "needs optim.warmup_steps" in fit("optim.decay=inverse_sqrt", status=2).err


@pytest.mark.parametrize(
    "keys",
    [
        [
            "optim.name=muon",
            "input.name=features",
            "head.copy_window=20",
            "encoder.weight_drop=0.2",
            "encoder.word_dropout=0.1",
        ],
        ["optim.name=sgd", "optim.lr=2", "encoder.skip=true"],
        [
            "optim.name=sgd",
            "optim.lr=0.5",
            "optim.momentum=0.9",
            "head.replacement=false",
            "head.name=importance",
            "head.tie=true",
        ],
    ],
)
def test_a_resumed_run_is_the_unbroken_one(fit, keys):
    fit(*keys, "trainer.max_steps=40", "run.dir=unbroken")
    for steps in (8, 40):
        fit(*keys, f"trainer.max_steps={steps}")
    assert_same_run("run", "unbroken")
    assert metrics("run", "val/ppl")[40] == metrics("unbroken", "val/ppl")[40] < metrics("run", "val/ppl")[8]
