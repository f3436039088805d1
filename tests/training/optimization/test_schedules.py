"""A run's length in tokens, and changing its schedule when it resumes."""

import shutil
from pathlib import Path

import pytest
from toy import assert_same_run, metrics

BASE = ["encoder.dropout=0.3", "optim.warmup_steps=2", "trainer.log_every_steps=1"]
STEP_TOKENS = 48


def test_without_padding_tokens_give_the_schedule_of_steps(fit):
    keys = [*BASE, "optim.decay=cosine", "trainer.accumulate_grad_batches=2"]
    fit(*keys, "trainer.max_steps=9", "run.dir=steps")
    fit(*keys, f"trainer.max_tokens={18 * STEP_TOKENS}")
    assert_same_run("run", "steps")
    assert "Raise trainer.max_tokens to go on" in fit().err


def test_the_run_and_its_decay_count_real_tokens_over_several_epochs(fit):
    keys = ["encoder.dropout=0.3", "trainer.log_every_steps=1", "optim.decay=linear", "trainer.max_tokens=5e3"]
    keys += ["data.mode=sentences", "data.batch_size=40"]
    fit(*keys, "run.dir=unbroken")
    tokens = [0, *metrics("unbroken", "tokens").values()]
    assert tokens[-2] < 5000 <= tokens[-1] < 0.97 * 320 * (len(tokens) - 1)
    rates = list(metrics("unbroken", "train/lr").values())
    assert rates == pytest.approx([0.02 * (1 - before / 5000) for before in tokens[:-1]])
    fit(*keys, "trainer.max_steps=7")
    fit(*keys, "trainer.max_steps=null")
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize(
    ("main", "branch"),
    [
        (["trainer.max_steps=8"], ["optim.cooldown=[8,12]"]),
        (["trainer.max_steps=8"], ["optim.decay=linear", "optim.hold=0.6", "trainer.max_steps=12"]),
        (
            ["optim.decay=cosine", "trainer.max_tokens=1e3", "trainer.max_steps=8", "data.streaming=true"],
            ["optim.cooldown=[7,12]", "trainer.max_steps=null"],
        ),
    ],
)
def test_a_branch_equals_a_run_that_always_had_its_schedule(fit, cli, main, branch):
    fit(*BASE, *main)
    shutil.copytree("run", "branch")
    assert "warning" not in cli("fit", "run.dir=branch", *branch).err
    fit(*BASE, *main, *branch, "run.dir=unbroken")
    assert_same_run("branch", "unbroken")
    rates = metrics("branch", "train/lr")
    assert rates == metrics("unbroken", "train/lr") and max(rates) == 12
    assert rates[11] == pytest.approx(2 * rates[12]) and max(metrics("run", "train/lr")) == 8


def test_steps_that_were_taken_keep_their_rates(fit):
    fit(*BASE, "optim.decay=linear", "optim.hold=0.5", f"trainer.max_tokens={22 * STEP_TOKENS}", "trainer.max_steps=8")
    before = Path("run/config.yaml").read_text()
    for key, step in {"optim.cooldown=[6,12]": 8, "optim.warmup_steps=4": 1, "trainer.max_tokens=480": 8}.items():
        error = fit(key, "trainer.max_steps=20", status=2).err
        assert f"step {step} was taken at" in error and key.partition("=")[0] in error
    assert "a step and a later one" in fit("optim.cooldown=12", status=2).err
    assert Path("run/config.yaml").read_text() == before
    fit(f"trainer.max_tokens={12 * STEP_TOKENS}", "trainer.max_steps=null")
    assert max(metrics("run", "train/lr")) == 12


def test_a_run_may_still_be_lengthened_after_its_decay(fit):
    fit(*BASE, "optim.decay=linear", "trainer.max_steps=6")
    assert "warning: the run's limits have moved the end of its decay: step 4" in fit("trainer.max_steps=8").err
