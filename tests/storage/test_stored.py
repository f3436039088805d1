"""Files that earlier releases wrote still open, score the same and resume. Never regenerate them: add a folder."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from toy import ROOT, TINY, metrics

from lmtrain.cli.dispatch import parse
from lmtrain.config.loader import load_config
from lmtrain.config.yaml_files import builtin_configs
from lmtrain.heads import build_head
from lmtrain.storage.folders import open_model
from lmtrain.storage.onnx.runner import Runner

MOVED = ["data.train=train.txt", "data.valid=valid.txt", "trainer.devices=1"]
RELEASED_HEADS = [
    *("softmax", "hsm", "adaptive", "hybrid", "shortlist"),
    *("importance", "distributed_importance", "nce", "negative_sampling", "ranking"),
]
PERPLEXITIES = {"tree": 36.3448, "export": 36.3448, "shortlist": 27.1326, "sharded": 41.4389, "model.ngram": 23.7472}


@pytest.fixture(autouse=True)
def stored(isolated):
    shutil.copytree(ROOT / "tests/stored/v1", ".", symlinks=True, dirs_exist_ok=True)


@pytest.mark.parametrize("model", PERPLEXITIES)
def test_models_score_as_when_they_were_saved(cli, model):
    assert cli("eval", model, "--data", "valid.txt", "--json").json["ppl"] == pytest.approx(PERPLEXITIES[model], 1e-5)


@pytest.mark.parametrize("run", ["tree", "shortlist", "sharded"])
def test_runs_resume(cli, run):
    cli("fit", "--config", f"{run}/config.yaml", *MOVED, "trainer.max_steps=15")
    history = metrics(run, "val/ppl")
    assert history[15] < history[10] == pytest.approx(PERPLEXITIES[run], 1e-5)
    assert f"{history[15]:.2f}" in cli("compare", run).out


def test_vocabulary_and_tree_start_a_new_run(cli):
    cli("fit", *TINY, "vocab.file=tree/vocab.json", "head.tree=export/tree.json", "trainer.max_steps=1")
    for name in ("run", "tree"):
        cli("export", name, "--out", f"{name}-again")
    assert open_model("run").vocabulary.words == open_model("tree").vocabulary.words
    assert Path("run-again/tree.json").read_text() == Path("tree-again/tree.json").read_text()


def test_preempted_run_ends_as_the_release_would_have_ended_it(cli):
    cli("fit", "--config", "preempted/config.yaml", *MOVED)
    unbroken = {8: 41.180275, 16: 41.430699, 24: 41.096574, 32: 41.056719, 36: 41.030632}
    assert metrics("preempted", "val/ppl") == pytest.approx(unbroken, 1e-6)


def test_second_releases_tied_run_and_export_score_and_resume_as_they_did(cli):
    shutil.copytree(ROOT / "tests/stored/v2", "v2", symlinks=True)
    for model in ("v2/tied", "v2/export"):
        assert cli("eval", model, "--data", "valid.txt", "--json").json["ppl"] == pytest.approx(41.864597, 1e-6)
    assert "41.86" in cli("compare", "v2/tied").out
    cli("fit", "--config", "v2/tied/config.yaml", *MOVED, "run.dir=v2/tied", "trainer.max_steps=12")
    assert metrics("v2/tied", "val/ppl")[12] == pytest.approx(41.604148, 1e-6)


THIRD = {  # perplexities on valid.txt, on the run's own validation text, and after eight more steps
    "copying": (40.595538, 28.609019, 25.438163, "data.train=[v3/first.txt,v3/second.txt]"),
    "lines": (41.425394, 30.119910, 29.956570, "data.train=train.txt"),
}


@pytest.fixture
def third():
    shutil.copytree(ROOT / "tests/stored/v3", "v3", symlinks=True)


@pytest.mark.parametrize("run", THIRD)
def test_third_releases_runs_score_and_resume_as_they_did(third, cli, run):
    on_file, validated, resumed, moved = THIRD[run]
    assert cli("eval", f"v3/{run}", "--data", "valid.txt", "--json").json["ppl"] == pytest.approx(on_file, 1e-6)
    for steps in (10, 14):  # the second time from a checkpoint of today's format
        cli(
            "fit",
            "--config",
            f"v3/{run}/config.yaml",
            *moved.split(),
            f"run.dir=v3/{run}",
            f"trainer.max_steps={steps}",
        )
    history = metrics(f"v3/{run}", "val/ppl")
    assert (history[6], history[14]) == pytest.approx((validated, resumed), 1e-6)
    assert cli("eval", f"v3/{run}", "--json").json["ppl"] == pytest.approx(min(history.values()), 1e-6)


@pytest.mark.parametrize(
    ("run", "expected"),
    [("extras", 40.823074), ("extras-export", 40.823074), ("extras-tied", 40.893083), ("distilled", 413.80285)],
)
def test_models_that_averaged_or_distilled_or_drew_bigrams_score_as_they_did(third, cli, run, expected):
    assert cli("eval", f"v3/{run}", "--data", "valid.txt", "--json").json["ppl"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("run", "expected"), [("extras", 40.812067), ("extras-tied", 40.878660), ("distilled", 403.79706)]
)
def test_runs_that_averaged_or_distilled_or_drew_bigrams_resume_as_in_the_fourth_release(third, cli, run, expected):
    """One step moves the perplexity by as little as 0.03%, so the tolerance must be far below that."""
    cli("fit", "--config", f"v3/{run}/config.yaml", *MOVED, f"run.dir=v3/{run}", "trainer.max_steps=7")
    assert metrics(f"v3/{run}", "val/ppl")[7] == pytest.approx(expected, 1e-6)


def test_third_releases_exports_score_as_they_did(third, cli):
    assert cli("eval", "v3/export", "--data", "valid.txt", "--json").json["ppl"] == pytest.approx(40.595538, 1e-6)
    line = Path("valid.txt").read_text().splitlines()[0]
    ids = open_model("v3/export").vocabulary.encode([line])[0]
    assert Runner("v3/onnx").score(ids) == pytest.approx(-32.408239, abs=1e-4)


FOURTH = {  # perplexities on valid.txt, on the run's own validation text, and after eight more steps
    "recipe": (38.908756, 33.273321, 32.853276, "data.train=[v3/first.txt,v3/second.txt]"),
    "adapted": (40.645091, 40.645091, 41.981657, "data.train=v4/other.txt data.valid=valid.txt run.init_from=recipe"),
    "stream": (17.578069, 17.578069, 17.576854, "data.train=train.txt data.valid=valid.txt"),
}


@pytest.fixture
def fourth(third):
    shutil.copytree(ROOT / "tests/stored/v4", "v4", symlinks=True)


@pytest.mark.parametrize("run", FOURTH)
def test_fourth_releases_runs_score_and_resume_as_they_did(fourth, cli, run):
    on_file, validated, resumed, moved = FOURTH[run]
    assert cli("eval", f"v4/{run}", "--data", "valid.txt", "--json").json["ppl"] == pytest.approx(on_file, 1e-6)
    for steps in (10, 14):
        cli("fit", *moved.split(), f"run.dir=v4/{run}", f"trainer.max_steps={steps}")
    history = metrics(f"v4/{run}", "val/ppl")
    assert (history[6], history[14]) == pytest.approx((validated, resumed), 1e-6)


def test_fourth_releases_run_that_the_clock_ended_is_complete(fourth, cli):
    assert "Raise trainer.max_time" in cli("fit", *MOVED, "run.dir=v4/timed").err


@pytest.mark.parametrize(
    ("model", "expected", "learned"),
    [
        ("export", 38.908756, "v3/first.txt"),
        ("model.ngram", 24.771405, "train.txt"),
        ("model.arpa", 24.771405, "train.txt"),
    ],
)
def test_fourth_releases_models_score_as_they_did_and_know_their_training_text(fourth, cli, model, expected, learned):
    unseen = cli("eval", f"v4/{model}", "--data", "valid.txt", "--json").json
    assert (unseen["ppl"], unseen["seen"]) == (pytest.approx(expected, 1e-6), 0)
    assert cli("eval", f"v4/{model}", "--data", learned, "--json").json["seen"] > 0.9


def test_fourth_releases_export_protects_a_run_that_starts_from_it(fourth, cli):
    keys = "run.init_from=v4/export", "data.train=v4/other.txt", "data.valid=v3/first.txt"
    assert "also in what run.init_from=v4/export was trained on" in cli("fit", *keys, status=2).err
    line = Path("valid.txt").read_text().splitlines()[0]
    ids = open_model("v4/export").vocabulary.encode([line])[0]
    assert Runner("v4/onnx").score(ids) == pytest.approx(-31.924109, abs=1e-4)


@pytest.mark.parametrize(
    ("release", "name"),
    [("v3", "nce-bigram"), *((release, name) for release in ("v3", "v4") for name in RELEASED_HEADS)],
)
def test_later_releases_head_states_load(fourth, release, name):
    tensors, head = load_file(f"{release}/heads.safetensors"), build_head(name.partition("-")[0], 2, np.ones(12))
    head.load_state_dict({key.partition("/")[2]: value for key, value in tensors.items() if key.startswith(f"{name}/")})
    found = head.log_probs(torch.ones(1, 2), context=torch.ones(1, 4, dtype=torch.long))
    torch.testing.assert_close(found, tensors[f"expected/{name}"])


def test_sharded_stream_of_two_ranks_goes_on_without_losing_or_repeating_a_token(cli):
    cli("fit", "--config", "stream/config.yaml", *MOVED, "trainer.max_steps=null")
    assert max(metrics("stream", "tokens").values()) == 2 * 556


@pytest.mark.parametrize("name", RELEASED_HEADS)
def test_head_state_loads_after_its_class_is_renamed_and_is_saved_under_the_registered_name(name, request):
    tensors, head = load_file("heads.safetensors"), build_head(name, 2, np.ones(12))
    request.addfinalizer(partial(setattr, type(head), "__name__", type(head).__name__))
    type(head).__name__ = "Renamed"
    head.load_state_dict({key.partition("/")[2]: value for key, value in tensors.items() if key.startswith(f"{name}/")})
    found = head.log_probs(torch.ones(1, 2), context=torch.ones(1, 4, dtype=torch.long))
    torch.testing.assert_close(found, tensors[f"expected/{name}"])
    settings = json.loads(bytes(head.state_dict()["settings"].tolist()))
    assert (settings["version"], settings["head"]["name"]) == (4, name)


def test_head_state_of_another_head_is_refused():
    state = {key[4:]: value for key, value in load_file("heads.safetensors").items() if key.startswith("nce/")}
    with pytest.raises(ValueError, match="from a head 'nce' of 12 ids and width 2, but this is a head 'importance'"):
        build_head("importance", 2, np.ones(12)).load_state_dict(state)


def test_released_flags_keys_and_defaults_are_all_there(capsys):
    released = json.loads(Path("surface.json").read_text())
    for command, flags in released["flags"].items():
        with pytest.raises(SystemExit):
            parse([*command.split(), "--help"])
        assert set(flags) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out)), command
    released["keys"] |= {"trainer.shard_embeddings": None, "trainer.shard_head": None}  # as the changelog says
    for choice in released["options"].keys() & {"head.name=adaptive", "input.name=adaptive"}:
        released["options"][choice]["shrink"] = None
    for options in (released["keys"], *released["options"].values()):
        options |= dict.fromkeys(options.keys() & {"tree", "head.tree"}, "auto")
    released["options"]["encoder.name=transformer"]["design"] = "qwen3"
    assert released["keys"].items() <= load_config(None).flat().items()
    for_benchmarks = {path.stem for path in (ROOT / "benchmarks/configs").iterdir()}
    assert set(released["configs"]) <= builtin_configs().keys() | for_benchmarks
    for choice, options in released["options"].items():
        assert options.items() <= load_config(None, [choice]).to_dict()[choice.split(".")[0]].items()
