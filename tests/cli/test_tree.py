import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from toy import TINY, metrics

from lmtrain.storage.folders import open_model

AWKWARD = "</script><script>document.title='ran'</script>"


def test_prepare_learns_the_tree_once_and_the_checkpoint_carries_it(cli, fit):
    assert "clustering" in cli("prepare", *TINY, "head.tree=learned_classes").err
    assert "clustering" not in fit("head.tree=learned_classes").err
    shutil.rmtree("cache")
    summary = cli("tree", "show", "run").out
    classes = [line.split()[2:] for line in summary.split("commonest words)\n")[1].splitlines()]
    assert sum(len(words) > 5 and len({word[0] for word in words[:5]}) == 1 for words in classes) >= 5
    assert summary in cli("tree", "build", *TINY, "head.tree=learned_classes", "--out", "tree.json").out
    assert cli("tree", "show", "tree.json").out == summary


def test_relearning_starts_from_the_encoder_with_a_better_tree(cli, fit):
    small = ["encoder.dim=4", "trainer.max_epochs=3"]  # too narrow to make up for a poor tree
    fit(*small, "head.tree=random", "run.dir=first")
    cli("tree", "build", "first", "--out", "tree.json")
    fit(*small, "head.tree=random", "run.init_from=first", "run.dir=same")
    fit(*small, "head.tree=tree.json", "run.init_from=first", "run.dir=better")
    same, better = (min(metrics(run, "val/ppl").values()) for run in ("same", "better"))
    assert better < 0.97 * same  # although only the same tree keeps its trained rows
    fit(*small, "run.init_from=first", "optim.lr=1e-12", "trainer.max_steps=1")
    for key in ("embedding.weight", "encoder.layers.0.weight_hh_l0"):
        torch.testing.assert_close(open_model("run").weights[key], open_model("first").weights[key])
    assert "doesn't fit" in fit("run.init_from=first", "run.dir=wider", status=2).err
    Path("tree.json").unlink()
    fit(*small, "head.tree=tree.json", "run.init_from=first", "run.dir=better", "trainer.max_epochs=4")


def test_classes_from_a_models_states_recover_the_groups_of_the_text(cli, fit):
    fit("head.tree=random", "head.copy_window=4", "trainer.max_epochs=2")
    summary = cli("tree", "build", "run", "--classes", "--out", "tree.json").out
    classes = [line.split()[2:] for line in summary.split("commonest words)\n")[1].splitlines()]
    assert sum(len(words) > 5 and len({word[0] for word in words[:5]}) == 1 for words in classes) >= 5
    assert "hidden states" in cli("tree", "build", *TINY, "--classes", "2", "--out", "tree.json", status=2).err


def test_mistakes(cli, fit):
    assert "Did you mean 'learned_classes'" in fit("head.tree=learned_class", status=2).err
    fit("head.name=softmax", "trainer.max_steps=1")
    assert "only hsm" in cli("tree", "show", "run", status=2).err
    assert "folder doesn't exist" in cli("tree", "build", "run", "--out", "no/tree.json", status=2).err


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_page_shows_the_models_probability_and_words_stay_text(cli, fit):
    with open("train.txt", "a") as file:
        file.write(f"a0 {AWKWARD} <!-- __proto__ TREE_DATA\n")
    fit("trainer.max_steps=40")
    cli("tree", "show", "run", "--html", "tree.html", "--context", "f0 a0", "--context", AWKWARD)
    driver = """<script>
      const seen = WORDS.map(word => {
        const box = document.getElementById("search");
        box.value = word;
        box.dispatchEvent(new Event("input"));
        const steps = [...document.querySelectorAll("#path td:nth-child(5)")].map(cell => +cell.textContent);
        return [document.getElementById("word").textContent, +document.getElementById("product").textContent, steps];
      });
      document.body.textContent = JSON.stringify(seen);
    </script>"""
    words = ["b1", AWKWARD, "__proto__", "<eos>"]
    with open("tree.html", "a") as file:
        file.write(driver.replace("WORDS", json.dumps(words).replace("<", "\\u003c")))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync user-data-dir=profile dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), Path("tree.html").absolute().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=180).stdout
    assert "<title>Word tree</title>" in dom

    checkpoint = open_model("run")
    model, ids = checkpoint.model().eval(), checkpoint.vocabulary.ids
    probs = model.head.log_probs(model(torch.tensor([[ids["<eos>"], ids["f0"], ids["a0"]]]))[0][0, -1]).exp()
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    for word, (shown, product, steps) in zip(words, seen, strict=True):
        assert shown == word
        assert [product, torch.tensor(steps).prod()] == pytest.approx([probs[ids[word]].item()] * 2, rel=5e-3)
