"""A run is decided once: the same command resumes it, and a key that is left out never changes."""

import os
import random
import shutil
from pathlib import Path

import pytest
import yaml
from lightning.pytorch import Trainer
from toy import TINY, assert_same_run, newest, toy_text

import lmtrain
from lmtrain.storage.checkpoint import checkpoints_in
from lmtrain.training import LanguageModelModule, RunFolder, TextDataModule


def stored(folder="run"):
    sections = yaml.safe_load(Path(folder, "config.yaml").read_text())
    return {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}


def changes(before, after):
    return {key: after[key] for key in after if before[key] != after[key]}


def test_resuming_with_one_key_keeps_the_checkpoints_the_deadline_and_all_else(fit, cli):
    keys = "checkpoint.keep=100", "checkpoint.every_steps=10", "trainer.max_time=1:00:00", "trainer.max_epochs=1"
    fit(*keys)
    before, saved = stored(), checkpoints_in(Path("run")).keys()
    cli("fit", "run.dir=run", "trainer.max_epochs=2")
    assert changes(before, stored()) == {"trainer.max_epochs": 2}
    assert len(saved) == 8 and saved < checkpoints_in(Path("run")).keys()
    assert not Path("run/wandb").exists()


OPTIONS = {
    "head": {"hsm": {"tree": "balanced", "arity": 3}, "importance": {"negatives": 5}, "softmax": {"sparse": False}},
    "encoder": {"lstm": {"layers": 2}, "feedforward": {"window": 2}, "transformer": {"heads": 2, "layers": 1}},
    "input": {"table": {}, "features": {"ngram_rows": 50}},
}
OTHER_KEYS = {
    "checkpoint": {"keep": 7, "every_minutes": 3.0},
    "trainer": {"max_time": "2:00:00", "patience": 9, "log_every_steps": 2, "val_every_steps": 7},
    "optim": {"clip": 0.3, "beta2": 0.9},
    "wandb": {"group": "g"},
    "data": {"test": "test.txt"},
    "head": {"copy_window": 4},
}


def random_layer(chance, current):
    """It names a component, sets options of the one that is current, or both."""
    layer = {section: {} for section in (*OPTIONS, *OTHER_KEYS)}
    for section, components in OPTIONS.items():
        if chance.random() < 0.5:
            current[section] = layer[section]["name"] = chance.choice(list(components))
        if current[section] and chance.random() < 0.6:
            layer[section] |= components[current[section]]
    for section, keys in OTHER_KEYS.items():
        layer[section] |= {key: value for key, value in keys.items() if chance.random() < 0.3}
    return layer


def random_command(seed):
    chance = random.Random(seed)
    adapts = seed % 3 == 0
    current = {"head": "hsm", "encoder": "lstm", "input": None}
    base, leaf, typed = (random_layer(chance, current) for _ in range(3))
    built_in = chance.choice([[], ["text"], ["quickstart"]])
    Path("base.yaml").write_text(yaml.safe_dump({"extends": built_in} | base))
    Path("leaf.yaml").write_text(yaml.safe_dump({"extends": "base.yaml"} | leaf))
    overrides = [f"{section}.{key}={value}" for section, keys in typed.items() for key, value in keys.items()]
    fixed = ["data.train=new.txt", "data.valid=valid.txt", "encoder.dim=16", "run.dir=run", "wandb.mode=disabled"]
    fixed += ["data.batch_size=4", "data.seq_len=8", "trainer.max_steps=2"]
    return ["fit", "--config", "leaf.yaml", *overrides, *fixed, *["run.init_from=source"] * adapts], adapts


@pytest.mark.parametrize("seed", range(24))
def test_the_same_command_always_resumes_and_a_key_that_is_left_out_never_changes(fit, cli, seed):
    Path("new.txt").write_text(toy_text(60, seed=5))
    Path("test.txt").write_text(toy_text(10, seed=6))
    command, adapts = random_command(seed)
    if adapts:
        fit("run.dir=source", "trainer.max_steps=1")
    cli(*command)
    shutil.rmtree("source", ignore_errors=True)
    first = stored()
    assert "continuing from" in cli(*command, "trainer.max_steps=3").err
    assert changes(first, stored()) == {"trainer.max_steps": 3}
    cli("fit", "run.dir=run", "trainer.max_steps=4")
    assert changes(first, stored()) == {"trainer.max_steps": 4}
    assert newest("run").run.progress.step == 4


@pytest.mark.parametrize(
    ("file", "key"), [("head: {tree: balanced}", "head.name=softmax"), ("encoder: {skip: true}", "encoder.name=cbow")]
)
def test_an_ablation_of_a_file_resumes(cli, texts, file, key):
    Path("file.yaml").write_text(file)
    command = ["fit", "--config", "file.yaml", *TINY, key]
    cli(*command, "trainer.max_steps=4", "run.dir=unbroken")
    cli(*command, "trainer.max_steps=2")
    cli(*command, "trainer.max_steps=4")
    assert_same_run("run", "unbroken")


def test_another_built_in_config_is_another_run_but_leaving_one_out_is_not(cli, texts):
    keys = [*TINY, "trainer.max_steps=1", "encoder.projection=8", "head.copy_window=2"]
    cli("fit", "--config", "wt103_hsm", *keys)
    assert "head.name: hsm -> softmax" in cli("fit", "--config", "wt103_softmax", *keys, status=2).err
    for source in (["--config", "wt103_hsm"], []):
        assert "complete at step 1" in cli("fit", *source, "run.dir=run").err


def test_a_project_moves_with_its_tokenizer_and_its_tree(fit, cli):
    fit("vocab.learn=bpe", "vocab.max_size=280", "trainer.max_steps=1", "run.dir=first")
    fit("vocab.learn=bpe", "vocab.max_size=260", "trainer.max_steps=1", "run.dir=second")
    cli("export", "first", "--out", "old/model")
    cli("export", "second", "--out", "other")

    def keys(project):
        model = Path(project, "model").absolute()
        return f"vocab.tokenizer={model}", f"head.tree={model}/tree.json", f"run.dir={project}/run"

    fit(*keys("old"), "trainer.max_steps=4", "run.dir=unbroken")
    fit(*keys("old"), "trainer.max_steps=2")
    os.rename("old", "new")
    fit(*keys("new"), "trainer.max_steps=4")
    assert_same_run("new/run", "unbroken")
    assert "another vocabulary than other" in fit(*keys("new"), "vocab.tokenizer=other", status=2).err
    shutil.copy("other/tokenizer.json", "new/model")
    assert "another vocabulary" in fit(*keys("new"), status=2).err


@pytest.mark.parametrize(
    "keys",
    [
        ["run.dir=begun", "optim.lr=0.5"],
        ["run.dir=begun", "data.mode=sentences"],
        ["run.dir=begun", "data.test=null", "data.valid=null", "data.encoding=latin-1"],
        ["run.dir=taken"],
        ["run.dir=train.txt"],
        ["trainer.callbacks=missing.Callback"],
        ["wandb.mode=online"],
        ["run.init_from=begun", "data.valid=null"],
        ["input.name=features", "input.ngram_rows=4e9", "encoder.dim=4096"],
        ["trainer.devices=2", "trainer.accelerator=cpu", "trainer.shard_encoder=true"],
        ["trainer.devices=2", "trainer.accelerator=cpu", "trainer.shard_head=true", "trainer.precision=16-mixed"],
    ],
    ids=" ".join,
)
def test_a_dry_run_refuses_what_fit_refuses(fit, keys):
    fit("run.dir=begun", "trainer.max_steps=1")
    Path("taken").mkdir()
    Path("taken/config.json").write_text("{}")
    refusal = fit(*keys, "--dry-run", status=2).err.splitlines()[-1]
    assert refusal in fit(*keys, status=2).err


def test_a_dry_run_and_prepare_know_that_the_text_has_changed(fit, cli):
    fit("trainer.max_steps=1")
    Path("train.txt").write_text(toy_text(400, seed=9))
    for command in (["fit", "--dry-run"], ["prepare"]):
        assert "different text" in cli(*command, "run.dir=run", status=2).err


def test_a_run_that_the_clock_ended_is_complete(fit):
    fit("trainer.max_time=0.001")
    step = newest("run").run.progress.step
    assert "Raise trainer.max_time to go on" in fit("trainer.max_time=0.001").err
    assert newest("run").run.progress.step == step
    fit("trainer.max_time=1:00:00", f"trainer.max_steps={step + 2}")
    assert newest("run").run.progress.step == step + 2


def test_a_folder_alone_brings_back_lightnings_classes_and_no_others(fit, cli):
    monitor = "lightning.pytorch.callbacks.DeviceStatsMonitor"
    fit("trainer.max_steps=1", "trainer.callbacks={class_path: " + monitor + ", init_args: {cpu_stats: false}}")
    cli("fit", "run.dir=run", "trainer.max_steps=2")
    assert stored()["trainer.callbacks"][0]["class_path"] == monitor
    Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace(monitor, "this.Callback"))
    result = cli("fit", "run.dir=run", "trainer.max_steps=3", status=2)
    assert "imported only if you name it" in result.err and "Zen" not in result.out
    cli("fit", "run.dir=run", "trainer.max_steps=3", "trainer.callbacks=[]")


def test_a_users_trainer_keeps_what_the_program_leaves_out(texts):
    def train(steps, *keys):
        config = lmtrain.load_config(None, [*TINY, *keys])
        data, folder = TextDataModule(config), RunFolder(config)
        trainer = Trainer(max_steps=steps, callbacks=[folder], logger=False, enable_progress_bar=False)
        trainer.fit(LanguageModelModule(config, data), datamodule=data, ckpt_path=folder.latest())

    keys = "checkpoint.keep=9", "checkpoint.every_steps=1", "encoder.layers=2", "vocab.max_size=30"
    train(6, *keys, "run.dir=unbroken")
    train(4, *keys)
    train(6)
    assert list(checkpoints_in(Path("run"))) == [1, 2, 3, 4, 5, 6]
    assert_same_run("run", "unbroken")


def test_a_list_of_files_that_the_shell_took_apart_is_refused(cli, texts):
    error = cli("prepare", "data.train=train.txt", "data.train=valid.txt", status=2, as_typed=True).err
    assert "'data.train=[train.txt,valid.txt]'" in error


@pytest.mark.parametrize("key", ["run.dir", "run.init_from", "data.cache_dir", "data.test"])
@pytest.mark.parametrize("address", ["memory://bucket/first", "zip::first"])
def test_an_address_is_no_path(fit, key, address):
    assert f"{key}: {address} is an address" in fit(f"{key}={address}", status=2).err
    assert sorted(os.listdir()) == ["train.txt", "valid.txt"]


def test_a_glob_works_in_a_folder_whose_name_has_brackets(cli, monkeypatch):
    Path("exp[v2]").mkdir()
    monkeypatch.chdir("exp[v2]")
    Path("a.txt").write_text(toy_text(400))
    for pattern in ("*.txt", f"{Path.cwd()}/[ab].txt"):
        assert "held out from the training text" in cli("prepare", f"data.train={pattern}", "run.recipe=plain").out
