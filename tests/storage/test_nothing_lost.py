"""No command writes over what it didn't make, and a run folder stands for its best model."""

import json
import shutil
from pathlib import Path

import pytest
from toy import TINY, metrics

import lmtrain
from lmtrain.storage.folders import open_model

OVERFITTED = "data.train=few.txt", "trainer.max_steps=120", "trainer.val_every_steps=20", "optim.lr=0.05"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def best(fit):
    """The perplexity of a run whose last checkpoint is far worse."""
    Path("few.txt").write_text("".join(Path("train.txt").read_text().splitlines(keepends=True)[:30]))
    fit(*OVERFITTED)
    history = metrics("run", "val/ppl")
    assert history[120] > 1.2 * min(history.values())
    return min(history.values())


@pytest.mark.parametrize(
    "name", ["config.yaml", "vocab.json", "run.json", "metrics.jsonl", "best.ckpt", "config.json", "model.safetensors"]
)
def test_fit_leaves_a_folder_that_is_not_its_run(fit, name):
    Path("run").mkdir()
    Path("run", name).write_text("{}")
    assert f"is not the folder of a run, but holds {name}" in fit(status=2).err
    assert contents("run") == {Path("run", name): b"{}"}


def test_fit_shares_a_folder_with_logs_and_texts(fit):
    fit("trainer.max_steps=1", "run.dir=.")
    fit("trainer.max_steps=2", "run.dir=.")
    assert list(metrics(".", "val/ppl")) == [1, 2]


def test_a_copied_best_checkpoint_outlives_resuming(best, fit, cli):
    shutil.copytree("run", "copy")
    Path("copy", Path("run/best.ckpt").readlink()).unlink()
    fit(*OVERFITTED, "run.dir=copy", "trainer.max_steps=140")
    assert cli("eval", "copy", "--json").json["ppl"] == best


def test_a_run_folder_is_its_best_model(best, fit, cli):
    cli("export", "run", "--out", "model")
    for model in ("run", "model"):
        assert cli("eval", model, "--data", "valid.txt", "--json").json["ppl"] == best
    assert lmtrain.load("run").score(["a0 b0"]) == lmtrain.load("run/best.ckpt").score(["a0 b0"])
    assert "run/best.ckpt" in fit("run.init_from=run", "run.dir=next", "trainer.max_steps=1").err
    assert f"the folder stands for its best model, of perplexity {best:,.2f}" in fit(*OVERFITTED).out
    Path("run/best.ckpt").unlink()  # as some ways of copying do
    assert cli("eval", "run", "--json").json["ppl"] == best
    open_model("run").path.write_bytes(b"damaged")
    result = cli("eval", "run", "--json")
    assert result.json["ppl"] == metrics("run", "val/ppl")[120] and "missing or damaged" in result.err


@pytest.mark.parametrize(
    "command",
    [
        "ngram train.txt --out train.txt",
        "ngram *.txt --out valid.txt",
        "ngram train.txt --out link.txt",
        "ngram train.txt vocab.file=words.lst --out words.lst",
        "ngram --config leaf.yaml --out valid.txt",
        "ngram --config leaf.yaml --out leaf.yaml",
        "ngram --config leaf.yaml train.txt --out run/config.yaml",
        "tree build --config leaf.yaml --out train.txt",
        "tree build --config leaf.yaml head.tree=words.lst --out words.lst",
        "tree build run --out train.txt",
        "tree build run --out run/vocab.json",
        "tree build run/best.ckpt --out run/step-00000001.ckpt",
        "tree show run --html run/config.yaml",
        "tree show model --html model/README.md",
        "tree show model/tree.json --html model/tree.json",
        "rescore run in.lat --lattice kaldi --words words.lst --lattice-out in.lat",
        "rescore run in.lat --lattice kaldi --words words.lst --lattice-out words.lst",
        "rescore run in.lat --lattice kaldi --words words.lst --lattice-out run/best.ckpt",
    ],
)
def test_no_output_overwrites_an_input(fit, cli, command):
    fit("trainer.max_steps=1")
    cli("export", "run", "--out", "model")
    Path("link.txt").hardlink_to("train.txt")
    Path("words.lst").write_text("<eps> 0\na0 1\n")
    Path("in.lat").write_text("utt\n0 1 1 0,0,\n1 0,0,\n\n")
    Path("leaf.yaml").write_text("extends: run/config.yaml\n")
    before = contents(".")
    assert "would overwrite the input" in cli(*command.split(), status=2).err
    assert contents(".") == before


def test_a_result_in_the_run_folder_can_be_written_again(cli, texts):
    cli("fit", *TINY, "trainer.max_steps=1")
    Path("run/tree.html").write_text("old")
    cli("tree", "show", "run", "--html", "run/tree.html")
    assert "a0" in Path("run/tree.html").read_text()


def test_an_export_notices_a_changed_vocabulary(fit, cli):
    fit("trainer.max_steps=1")
    cli("export", "run", "--out", "model")
    stored = json.loads(Path("model/vocab.json").read_text())
    stored["words"][2:4] = stored["words"][3], stored["words"][2]
    Path("model/vocab.json").write_text(json.dumps(stored))
    assert "model/vocab.json is damaged" in cli("score", "model", "valid.txt", status=2).err
