import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from toy import ROOT

from lmtrain.config.loader import load_config
from lmtrain.config.yaml_files import builtin_configs


@pytest.mark.parametrize("name", builtin_configs())
def test_builtin_configs_load_and_survive_being_saved(name):
    config = load_config(name)
    assert config.run.dir == f"runs/{name}"
    Path("saved.yaml").write_text(yaml.safe_dump(config.to_dict()))
    assert load_config("saved.yaml") == config


def test_files_build_on_each_other_and_interpolations_see_overrides():
    Path("configs").mkdir()
    Path("configs/base.yaml").write_text("extends: quickstart\noptim: {lr: 0.5, clip: 3}\n")
    leaf = "extends: base.yaml\r\noptim:\r\n  lr: 1e-4\r\nrun:\r\n  dir: runs/${head.name}-${encoder.dim}\r\n"
    Path("configs/leaf.yaml").write_bytes(leaf.encode("utf-8-sig"))
    config = load_config("configs/leaf.yaml", ["encoder.dim=32"])
    assert (config.optim.lr, config.optim.clip, config.trainer.max_epochs, config.run.dir) == (
        1e-4,
        3,
        1,
        "runs/hsm-32",
    )


def test_values_keep_the_meaning_that_was_typed():
    Path("a.yaml").write_text("data: {name: no, column: 010}\ntrainer: {max_steps: 1e3, precision: 32}\n")
    config = load_config("a.yaml", ["wandb.name=007", "optim.clip=null", "head.fused=false", "vocab.max_size=100_000"])
    assert (config.data.name, config.data.column, config.wandb.name) == ("no", "010", "007")
    assert (config.trainer.max_steps, config.optim.clip, config.vocab.max_size) == (1000, None, 100_000)
    assert config.head_options.fused is False
    assert load_config(None, ["head.name=adaptive", "head.cutoffs=[10,200]"]).head_options.cutoffs == [10, 200]


def test_changing_a_component_or_the_source_drops_the_old_settings():
    config = load_config("wt103_hsm", ["head.name=nce", "encoder.name=cbow", "data.train=a.txt"])
    assert "tree" not in config.to_dict()["head"] and config.encoder_options.dim == 256
    assert (config.data.dataset, config.data.name, config.data.batch_size) == (None, None, 128)
    assert load_config(str(ROOT / "benchmarks/configs/ptb_hsm.yaml"), ["data.train=a.txt"]).data.valid == []
    assert load_config("wt103_hsm", ["encoder.name=lstm"]).encoder_options.dim == 1024


def test_an_ablation_of_heads_stays_tied_wherever_it_can():
    assert load_config("wt2_hsm", ["head.name=importance"]).head.tie
    assert not load_config("wt2_hsm", ["head.name=adaptive"]).head.tie
    assert not load_config("wt103_adaptive_inputs", ["head.name=hsm"]).head.tie


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1", "Did you mean 'optim.lr'"),
        ("model.dim=16", "Did you mean 'encoder.dim'"),
        ("lr=1", "Did you mean 'optim.lr'"),
        ("head.tre=huffman", "Did you mean 'head.tree'"),
        ("head.name=hsn", "Did you mean 'hsm'"),
        ("head.negatives=5", "for head hsm"),
        ("data.mode=sentence", "data.mode: unknown value 'sentence'. Did you mean 'sentences'"),
        ("data.batch_size=big", "data.batch_size"),
        ("data.batch_size=", "data.batch_size"),
        ("data.batch_size=[1]", "data.batch_size"),
        ("data.train=[[a]]", "data.train"),
        ("data.batch_size=0", "data.batch_size must be at least 1"),
        ("encoder.dropout=1", "encoder.dropout must be below 1"),
        ("optim.lr=nan", "optim.lr must be finite"),
        ("data.encoding=klingon", "data.encoding"),
        ("run.dir=${nope}", "run.dir"),
        ("optim.lr", "write key=value"),
    ],
)
def test_mistakes_name_the_key(cli, override, message):
    assert message in cli("fit", "--config", "quickstart", override, status=2).err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("optim:\n\tlr: 1\n", "a.yaml, line 2"),
        ("optim: {lr: 1}\noptim: {clip: 1}\n", "line 2: 'optim' is set twice"),
        ("extends: a.yaml", "extends itself"),
        ("extends: quickstrat", "Did you mean 'quickstart'"),
        ("- a", "must hold sections"),
        ("optimizer: {lr: 1}", "Did you mean 'optim'"),
        ("head: softmax", "must hold keys"),
        ("run: !!python/object/apply:os.getcwd []", "line 1"),
    ],
)
def test_bad_files_are_named(cli, content, message):
    Path("a.yaml").write_text(content)
    assert message in cli("fit", "--config", "a.yaml", status=2).err


@pytest.mark.parametrize("args", [["--help"], ["list"], ["fit", "--config", "quickstart", "head.tre=1"]])
def test_help_and_typos_never_wait_for_torch(args):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lmtrain", *args], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "lmtrain.cli" in imported and not imported & {"torch", "numpy", "numba", "lightning", "datasets"}
    assert result.returncode == (2 if "fit" in args else 0)
