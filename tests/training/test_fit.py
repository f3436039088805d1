import itertools
import math
import shlex
from pathlib import Path

import pytest
import torch
from toy import OWN_ENCODERS, assert_same_run, metrics, newest

from lmtrain.config.loader import load_config
from lmtrain.heads import head_names
from lmtrain.training.optimization.schedule import Limits, Schedule


def unigram_perplexity(result):
    return float(result.out.split("unigram model's perplexity is ")[1].split()[0])


@pytest.mark.parametrize(("head", "encoder"), list(zip(head_names(), itertools.cycle(OWN_ENCODERS))))
def test_every_head_and_every_encoder_learns(fit, cli, encoder, head):
    options = {"cbow": ["encoder.window=2"], "transformer": ["encoder.layers=1"]}.get(encoder, [])
    result = fit(f"encoder.name={encoder}", f"head.name={head}", "trainer.max_steps=60", *options)
    scores = cli("eval", "run", "--json").json
    assert scores["ppl"] == metrics("run", "val/ppl")[60]
    if head == "ranking":
        assert scores["top10"] > 0.6
    else:
        assert scores["ppl"] < 0.7 * unigram_perplexity(result)


@pytest.mark.parametrize(
    "overrides",
    [
        ["trainer.precision=bf16-mixed"],
        ["trainer.precision=bf16-mixed", "encoder.name=gru", "head.name=softmax", "head.tie=true"],
        ["data.mode=sentences", "optim.rowwise=true", "optim.weight_decay=0.01"],
        ["head.name=importance", "head.proposal=log_uniform", "head.tie=true", "encoder.projection=8"],
        ["head.tree=learned_binary", "head.fused=false", "optim.decay=cosine"],
    ],
    ids=" ".join,
)
def test_options_learn(fit, overrides):
    result = fit("trainer.max_steps=60", *overrides)
    assert metrics("run", "val/ppl")[60] < 0.7 * unigram_perplexity(result)


def test_run_folder_and_metrics(fit):
    fit("trainer.max_epochs=2", "checkpoint.every_steps=10")
    tokens = len(Path("train.txt").read_text().split()) + 400
    steps = math.ceil(tokens / 48)
    assert list(metrics("run", "val/ppl")) == [steps, 2 * steps]
    assert metrics("run", "tokens")[2 * steps] == 2 * tokens
    assert list(metrics("run", "train/loss")) == list(metrics("run", "train/tokens_per_s"))
    assert list(metrics("run", "seconds").values()) == sorted(metrics("run", "seconds").values())
    kept = [f"step-{step:08d}.ckpt" for step in ((2 * steps - 1) // 10 * 10, 2 * steps)]
    assert sorted(path.name for path in Path("run").glob("[!.]*")) == [
        "best.ckpt",
        "config.yaml",
        "metrics.jsonl",
        "run.json",
        *kept,
        "vocab.json",
    ]


def test_accumulating_two_batches_equals_one_of_twice_the_length(fit):
    same = ["encoder.name=cbow", "encoder.window=1", "trainer.max_steps=10", "data.batch_size=1", "optim.eps=1e-4"]
    fit(*same, "data.seq_len=32", "run.dir=whole")
    fit(*same, "data.seq_len=16", "trainer.accumulate_grad_batches=2", "run.dir=halves")
    assert_same_run("whole", "halves", rtol=1e-4, atol=1e-5)


def test_rates_of_the_head_and_the_embeddings_are_separate(fit):
    fit("trainer.max_steps=1", "optim.head_lr_scale=2", "optim.embedding_lr_scale=0", "optim.warmup_steps=4")
    first = newest("run").weights
    assert first["head.nodes.weight"].abs().max().item() == pytest.approx(2 * 0.02 / 4, rel=1e-3)
    fit("trainer.max_steps=5", "optim.head_lr_scale=2", "optim.embedding_lr_scale=0", "optim.warmup_steps=4")
    assert torch.equal(newest("run").weights["embedding.weight"], first["embedding.weight"])


@pytest.mark.parametrize(("head", "rows"), [("softmax", "embedding.weight"), ("hsm", "head.nodes.weight")])
def test_fit_says_when_the_heads_rate_does_not_reach_its_tied_rows(fit, head, rows):
    keys = f"head.name={head}", "head.tie=true", "trainer.max_steps=1"
    assert "embedding_lr_scale" not in fit(*keys, "run.dir=plain").err
    is_warned = "embedding_lr_scale sets their rate" in fit(*keys, "optim.head_lr_scale=2").err
    is_unchanged = torch.equal(newest("plain").weights[rows], newest("run").weights[rows])
    assert is_warned == is_unchanged == (head == "softmax")


def test_schedule():
    def schedule(*overrides):
        config = load_config(None, ["optim.warmup_steps=2", "optim.decay=linear", *overrides])
        limits = Limits(config.trainer.max_steps, config.trainer.max_epochs)
        return Schedule(config.optim, limits, config.trainer.accumulate_grad_batches, 3)

    whole = schedule("trainer.max_epochs=2")
    assert [whole.rate_factor(step) for step in range(whole.steps)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    stopped = schedule("trainer.max_epochs=2", "trainer.max_steps=4")
    assert (stopped.steps, stopped.rate_factor(3)) == (4, 0.75)
    assert schedule("trainer.max_steps=50").steps == 50
    assert schedule("trainer.max_epochs=3", "trainer.accumulate_grad_batches=2").steps == 6


def test_sampled_losses_and_raw_scores_never_pass_for_a_perplexity(fit, cli):
    fit("head.name=nce", "trainer.max_steps=5", "run.dir=nce")
    assert set(metrics("nce", "val/log_z_mean")) == set(metrics("nce", "val/log_z_std")) == {5}
    assert "train/ppl" not in Path("nce/metrics.jsonl").read_text()
    assert "(uncalibrated)" in fit("head.name=ranking", "trainer.max_steps=5").out
    assert metrics("run", "val/calibrated") == {5: False} and metrics("run", "val/mrr")
    assert "(uncalibrated)" in cli("eval", "run").out


def test_a_run_ends_with_a_sample_of_its_text_and_the_next_command(fit, cli):
    *_, sample, command = fit("trainer.max_steps=30", "run.dir=my run").err.splitlines()
    words = sample.removeprefix("a sample of its text: ").strip("'").split()
    assert words and set(words) <= set(Path("train.txt").read_text().split()) | {"<unk>"}
    assert cli(*shlex.split(command.removeprefix("to use it: lmtrain "))).out.startswith("TEXT")


def test_two_sided_cbow_reports_a_loss_and_no_perplexity(fit, cli):
    result = fit("encoder.name=cbow", "encoder.two_sided=true", "encoder.window=1", "head.name=negative_sampling")
    assert "validation two-sided loss" in result.out and "perplexity" not in result.out + result.err
    assert "ppl" not in Path("run/metrics.jsonl").read_text()
    scores = cli("eval", "run", "--json").json
    assert set(scores) == {"tokens", "oov", "seen", "loss"} and 1 < scores["loss"] < 3  # near 0 if it saw its target


@pytest.mark.parametrize(("has_bf16", "chosen"), [(True, "bf16-mixed"), (False, "32-true")])
def test_auto_precision_follows_the_processor_and_says_so(fit, monkeypatch, has_bf16, chosen):
    monkeypatch.setattr("lmtrain.training.step.precision.has_fast_bf16", lambda device: has_bf16)
    common = "trainer.max_steps=5", "encoder.name=feedforward"
    assert f"precision {chosen}" in fit(*common, "trainer.precision=auto").err
    fit(*common, f"trainer.precision={chosen}", "run.dir=named")
    assert_same_run("run", "named")


def test_a_compiled_encoder_trains_the_same_run(fit, monkeypatch):
    calls, compile = [], torch.compile

    def backend(graph, inputs):
        return lambda *args: calls.append(graph) or graph(*args)

    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend=backend))
    common = "trainer.max_steps=5", "encoder.name=feedforward"
    fit(*common, "run.dir=eager")
    assert "torch.compile" in fit(*common, "trainer.compile=true").err
    assert len(calls) == 5 and "linear" in calls[0].code  # every training step, and no evaluation
    assert_same_run("run", "eager", rtol=1e-3, atol=1e-4)
