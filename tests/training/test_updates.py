"""Muon, SGD, schedules and weight averaging."""

import pytest
import torch
from lightning.pytorch import Trainer
from toy import TINY, assert_same_run, metrics

from lmtrain import load_config
from lmtrain.config.schema import OptimConfig
from lmtrain.storage.folders import open_model
from lmtrain.training import LanguageModelModule, TextDataModule, optimizer
from lmtrain.training.schedule import Limits, Schedule

AVERAGING = ["optim.average_from=4", "optim.average_every=3", "head.name=importance", "head.tie=true"]


@pytest.mark.parametrize("shape", [(64, 16), (16, 64), (20, 20), (1, 5)])
def test_newton_schulz_on_the_gram_matrix_is_the_plain_iteration(shape):
    matrix = torch.randn(shape) * torch.logspace(0, -4, shape[1])
    x = matrix.double() / matrix.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    torch.testing.assert_close(optimizer.orthogonalised(matrix), x.float(), atol=5e-3, rtol=0)
    assert not optimizer.orthogonalised(torch.zeros(shape)).any()


def test_muon_follows_torchs():
    ours, mean, theirs = torch.ones(32, 8), torch.zeros(32, 8), torch.ones(32, 8, requires_grad=True)
    peer = torch.optim.Muon([theirs], lr=0.1, weight_decay=0.2)
    for grad in torch.randn(4, 32, 8):
        optimizer.muon(ours, grad, mean, 0.1, 0.2)
        theirs.grad = grad
        peer.step()
    torch.testing.assert_close(ours, theirs.detach(), atol=0.01, rtol=0)  # torch iterates in bf16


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
        ["optim.name=sgd", "optim.lr=2"],
        ["optim.name=sgd", "optim.lr=0.5", "optim.momentum=0.9", "head.replacement=false", *AVERAGING],
    ],
)
def test_a_resumed_run_is_the_unbroken_one(fit, keys):
    fit(*keys, "trainer.max_steps=40", "run.dir=unbroken")
    for steps in (8, 40):
        fit(*keys, f"trainer.max_steps={steps}")
    assert_same_run("run", "unbroken")
    assert metrics("run", "val/ppl")[40] == metrics("unbroken", "val/ppl")[40] < metrics("run", "val/ppl")[8]


def test_the_averaged_model_is_validated_and_exported_while_training_goes_on_from_the_latest_weights(fit, cli):
    every = "trainer.max_steps=11", "checkpoint.every_steps=1", "checkpoint.keep=20", "trainer.val_every_steps=2"
    fit(*AVERAGING, *every)
    fit(*AVERAGING[2:], *every, "run.dir=plain")
    cli("export", "run", "--out", "model")
    torch.testing.assert_close(open_model("run").weights, open_model("plain").weights, rtol=0, atol=0)
    parts = [open_model(f"plain/step-{step:08d}.ckpt").weights for step in (4, 7, 10)]
    for name, param in open_model("model").model().named_parameters(remove_duplicate=False):
        torch.testing.assert_close(param.data, sum(part[name] for part in parts) / 3)
    expected = metrics("run", "val/ppl")[11]
    assert cli("eval", "run", "--json").json["ppl"] == expected != metrics("plain", "val/ppl")[11]

    config = load_config(None, [*TINY, *AVERAGING])
    trainer = Trainer(max_steps=11, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(module := LanguageModelModule(config, data := TextDataModule(config)), datamodule=data)
    for path in (None, "run/step-00000011.ckpt"):
        assert trainer.validate(module, datamodule=data, ckpt_path=path)[0]["val/ppl"] == pytest.approx(expected)
