"""An outside package adds one component of each kind, with public names only."""

import math
import os
import runpy
from pathlib import Path

import pytest
import torch
from toy import TINY, assert_same_run, metrics, run_process

import lmtrain
import lmtrain.encoders
import lmtrain.heads
import lmtrain.inputs
import lmtrain.optim
from lmtrain.config.schema import COMPONENTS

PLUGIN = """
from dataclasses import dataclass
import torch
from lightning.pytorch import Callback
from torch import nn
from lmtrain.encoders import Encoder, register_encoder
from lmtrain.heads import Head, HeadOptions, register_head
from lmtrain.inputs import Input, InputOptions, register_input

@dataclass
class LowRankOptions(HeadOptions):
    rank: int = 4

@register_head("low_rank", LowRankOptions)
class LowRank(Head):
    calibrated = False

    def __init__(self, dim, corpus, options):
        super().__init__(dim, corpus, options)
        self.layers = nn.Sequential(nn.Linear(dim, options.rank), nn.Linear(options.rank, self.vocab_size))

    def compute_log_probs(self, hidden, context):
        return self.layers(hidden).log_softmax(1)

    def compute_raw_scores(self, hidden, target, context):
        return self.compute_log_prob(hidden, target, context) + 1

    def describe_structure(self):
        return f"rank {self.options.rank}"

    def rows_per_token(self):
        return 7

@dataclass
class NarrowOptions(InputOptions):
    width: int = 2

@register_input("narrow", NarrowOptions)
class Narrow(Input):
    def __init__(self, dim, corpus, options):
        super().__init__(dim, corpus, options)
        self.rows, self.up = nn.Embedding(self.vocab_size, options.width, sparse=True), nn.Linear(options.width, dim)

    def forward(self, ids):
        return self.up(self.rows(ids))

class HashedTable(nn.Embedding):
    def optimizer_settings(self, optim, step_tokens):
        return {"lr": 0.25, "betas": (0.0, optim.beta2), "eps": 1 / step_tokens}

@register_input("hashed")
class Hashed(Input):
    def __init__(self, dim, corpus, options):
        super().__init__(dim, corpus, options)
        self.table = HashedTable(31, dim, sparse=True)
        self.mix = nn.Linear(dim, dim)
        nn.init.zeros_(self.table.weight)

    def forward(self, ids):
        return self.mix(self.table(ids % 31))

class Width(Callback):
    def on_validation_epoch_end(self, trainer, module):
        module.log("val/width", float(module.model.embedding.options.width))

@register_encoder("last_words")
class LastWords(Encoder):
    def forward(self, x, state):
        before = torch.cat([state[0] if state else torch.zeros_like(x[:, :1]), x[:, :-1]], 1)
        return x + before / 2, (x[:, -1:],)
"""


def test_public_surface():
    assert lmtrain.heads.__all__ == ["Head", "HeadOptions", "build_head", "head_names", "register_head"]
    assert lmtrain.encoders.__all__ == [
        *("Encoder", "EncoderOptions", "Windowed", "WindowedOptions"),
        *("encoder_names", "register_encoder"),
    ]
    assert lmtrain.inputs.__all__ == ["Input", "InputOptions", "input_names", "register_input"]
    assert lmtrain.optim.__all__ == ["RowAdam"]


def test_outside_components_are_found_through_entry_points(texts):
    Path("site/plugin-1.dist-info").mkdir(parents=True)
    Path("site/plugin.py").write_text(PLUGIN)
    Path("site/plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    groups = "[lmtrain.heads]\nlow_rank = plugin\n[lmtrain.encoders]\nlast_words = plugin\n"
    groups += "[lmtrain.inputs]\nnarrow = plugin\n"
    Path("site/plugin-1.dist-info/entry_points.txt").write_text(groups)
    choices = ["head.name=low_rank", "head.rank=8", "encoder.name=last_words"]
    choices += ["input.name=narrow", "input.width=6", "trainer.callbacks=plugin.Width"]
    result = run_process("fit", *TINY, *choices, env=os.environ | {"PYTHONPATH": "site"})
    assert result.returncode == 0, result.stderr
    assert min(metrics("run", "val/ppl").values()) < 20
    assert "low_rank (rank 8)" in result.stderr and set(metrics("run", "train/rows_per_token").values()) == {7}
    assert list(metrics("run", "val/width").values()) == [6]


@pytest.fixture
def plugged(monkeypatch):
    for registry in COMPONENTS.values():
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    Path("plugin.py").write_text(PLUGIN)
    runpy.run_path("plugin.py")
    return ["input.name=narrow", "encoder.name=last_words", "head.name=low_rank", "encoder.dropout=0.1"]


@pytest.mark.parametrize("window", [0, 7])
def test_outside_components_resume_evaluate_decode_and_export(plugged, fit, cli, window):
    keys = *plugged, f"head.copy_window={window}"
    fit(*keys, "trainer.max_steps=30", "run.dir=unbroken")
    for steps in (11, 30):
        fit(*keys, f"trainer.max_steps={steps}")
    assert_same_run("run", "unbroken")

    cli("export", "run", "--out", "model", "--word-vectors")
    assert Path("model/vectors.txt").read_text().startswith("62 16\n")
    assert "(uncalibrated)" in Path("model/README.md").read_text()
    for model in ("run", "model"):
        assert cli("eval", model, "--data", "valid.txt", "--json").json["ppl"] == metrics("run", "val/ppl")[30]
    for form, reason in (("onnx", "has no"), ("transformers", "encoder.name=last_words prevents it")):
        assert reason in cli("export", "run", "--format", form, "--out", form, status=2).err

    model, words = lmtrain.load("model"), ["a0", "b1", "c0", "a0"]
    state, total = model.start(), 0
    for word in words:
        [log_prob], state = model.advance(state, [word])
        total += log_prob
    assert total + model.finish(state)[0] == pytest.approx(model.score([" ".join(words)])[0], abs=1e-4)
    assert sum(math.exp(log_prob) for _, log_prob in model.predict(state, k=62)[0]) == pytest.approx(1, abs=1e-5)


def test_an_outside_head_gives_its_own_raw_scores(plugged, fit, cli):
    fit(*plugged, "trainer.max_steps=1")
    Path("line.txt").write_text("a0 b0")
    exact, raw = (float(cli("score", "run", "line.txt", *flag).out) for flag in ([], ["--unnormalised"]))
    assert raw == pytest.approx(exact + 3, abs=1e-4)


@pytest.mark.parametrize("method", ["adam", "sgd"])
def test_an_outside_table_trains_with_its_own_optimizer_settings(plugged, fit, method):
    keys = "input.name=hashed", f"optim.name={method}", "optim.lr=0.001", "optim.warmup_steps=0", "optim.decay=none"
    fit(*plugged, *keys, "trainer.max_steps=1")
    checkpoint = torch.load(next(Path("run").glob("step-*.ckpt")), weights_only=True)
    groups = {group["name"]: group for group in checkpoint["optimizer_states"][0]["param_groups"]}
    table = groups["embedding.table.weight"]
    assert (table["method"], table["peak_lr"], table["betas"][0]) == ("adam", 0.25, 0)
    other = groups["embedding.mix.weight"]
    assert (other["method"], other["peak_lr"]) == (method, 0.001)
    # The table starts at zero, and Adam's first step moves no weight further than its rate.
    assert 0.001 < checkpoint["state_dict"]["model.embedding.table.weight"].abs().max() <= 0.25


@pytest.mark.parametrize(("settings", "cause"), [({"rate": 0.1}, "'rate'"), ({"lr": -1.0}, "at least 0")])
def test_a_table_with_bad_optimizer_settings_is_named(plugged, cli, texts, monkeypatch, settings, cause):
    monkeypatch.setattr(torch.nn.Embedding, "optimizer_settings", lambda *_: settings, raising=False)
    message = cli("fit", *TINY, *plugged, status=2).err
    assert "Embedding.optimizer_settings" in message and cause in message
