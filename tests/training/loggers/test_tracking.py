"""What a run logs, in W&B and without it."""

import json
import math
import os
import shutil
import struct
import time
from pathlib import Path

import numpy as np
import pytest
import yaml
from lightning.pytorch import Callback
from numba.core.compiler_lock import global_compiler_lock
from toy import ROOT, TINY, metrics, run_process
from wandb.proto.wandb_internal_pb2 import Record

from lmtrain.config.loader import load_config
from lmtrain.config.request import read_request
from lmtrain.training.fit import fit as fit_config


def wandb_records(path):
    """The file has a 7-byte header, then 32 KiB blocks of fragments, each after its own 7 bytes."""
    data, position, record = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if -position % 32768 in range(1, 7):
            position += -position % 32768
        _, size, kind = struct.unpack_from("<IHB", data, position)
        record, position = record + data[position + 7 : position + 7 + size], position + 7 + size
        if kind in (1, 4):  # whole, or last
            yield Record.FromString(record)
            record = b""


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_sweep_trial_reaches_wandb_whole_under_one_id(texts):
    env = os.environ | {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial"}
    settings = ["wandb.mode=auto", "wandb.group=heads", "wandb.tags=[toy]", "trainer.val_every_steps=5"]
    settings += ["--optim.clip=None", "--head.fused=True", "--head.tree=huffman", "--optim.lr=3e-02"]
    for more in (["trainer.max_steps=5"], ["trainer.max_steps=10", "wandb.artifact=true"]):
        result = run_process("fit", *TINY, *settings, *more, env=env)
        assert result.returncode == 0, result.stderr
    paths = sorted(Path("run/trial/wandb").glob("offline-*/*.wandb"))
    records = [record for path in paths for record in wandb_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len(runs) >= 2 and {run.run_id for run in runs} == {"trial"} and all(run.resume for run in runs)
    assert (runs[0].run_group, set(runs[0].tags)) == ("heads", {"hsm", "lstm", "toy"})
    assert values(runs[0].config.update)["optim"].items() >= {"clip": None, "lr": 0.03}.items()

    rows = [json.loads(line) for line in Path("run/trial/metrics.jsonl").read_text().splitlines()]
    history = [values(record.history.item) for record in records if record.HasField("history")]
    assert [{key: value for key, value in row.items() if key[0] != "_"} for row in history] == rows
    assert 4 < rows[0]["train/rows_per_token"] < 6 and rows[0]["train/peak_memory_mb"] > 100
    summary = values(item for record in records for item in record.summary.update)
    best = min(rows[1::2], key=lambda row: row["val/ppl"])
    assert (summary["best/ppl"], summary["best/step"]) == (best["val/ppl"], best["step"])
    (artifact,) = (record.artifact for record in records if record.artifact.type == "model")
    assert "model.safetensors" in {entry.path for entry in artifact.manifest.contents}


def test_only_a_copy_gets_a_new_wandb_run_and_that_has_the_whole_history(fit, monkeypatch):
    def id_after(folder, steps):
        fit("wandb.mode=offline", f"run.dir={folder}", f"trainer.max_steps={steps}")
        return Path(folder, "wandb-id").read_text()

    monkeypatch.setenv("WANDB_RUN_ID", "first")
    assert id_after("run", 5) == "first"
    os.rename("run", "moved")
    assert id_after("moved", 10) == "first"
    shutil.copytree("moved", "copy")
    branch = id_after("copy", 15)
    assert branch != "first"
    (log,) = Path("copy/wandb").glob(f"offline-*/run-{branch}.wandb")
    history = [values(record.history.item) for record in wandb_records(log) if record.HasField("history")]
    assert {row["step"] for row in history} == {5, 10, 15}
    assert id_after("copy", 20) == branch


def test_shipped_sweep_names_real_keys():
    sweep = yaml.safe_load((ROOT / "scripts/sweep.yaml").read_text())
    for key, choices in sweep["parameters"].items():
        for value in choices["values"]:
            assert load_config(sweep["command"][3].removeprefix("--config="), [f"{key}={value}"]).flat()[key] == value


def test_frequency_bands_split_the_loss(fit, cli):
    for name, size in (("train", 9000), ("valid", 900)):
        Path(f"{name}.txt").write_text(" ".join(f"w{i}" for i in np.random.default_rng(size).zipf(1.3, size) % 400))
    fit("trainer.max_steps=1", "optim.lr=1e-9")  # still the unigram model
    vocabulary, scores = json.loads(Path("run/vocab.json").read_text()), cli("eval", "run", "--json").json
    counts = dict(zip(vocabulary["words"], vocabulary["counts"], strict=True))
    top = sorted(counts, key=counts.get, reverse=True)[:100]
    losses = [-math.log(counts[w] / sum(counts.values())) for w in Path("valid.txt").read_text().split() if w in top]
    assert scores["ppl_rank_1_100"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-3)
    assert metrics("run", "val/ppl_rank_100_1k") == {1: scores["ppl_rank_100_1k"]} and "ppl_rank_1k_10k" not in scores


class CompilesOnce(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 2:
            with global_compiler_lock:
                time.sleep(2)


def test_compiling_is_not_training_time(texts):
    config = read_request(None, [*TINY, "trainer.max_steps=3", "trainer.log_every_steps=1"])
    fit_config(config, [CompilesOnce()])
    seconds = metrics("run", "seconds")
    assert 0 < seconds[3] - seconds[2] < 2
