"""Generating for a batch of prompts, and past the end of a line."""

import json
from pathlib import Path

import pytest
from toy import started

import lmtrain
from lmtrain.inference.model import SEED_STEP, Model
from lmtrain.inference.network import Network
from lmtrain.inference.prompting import generation

PROMPTS = ["w3 w4 w5", "", "w2 " * 11, "w7", "w9 w2\nw4", "w8", "w3 unheard"]


@pytest.mark.parametrize("keys", [["head.name=softmax"], ["encoder.name=transformer", "head.copy_window=5"]], ids=str)
def test_a_batch_gives_what_its_prompts_give_alone(keys, monkeypatch):
    monkeypatch.setattr(generation, "_BATCH", 5)
    network, checkpoint, _ = started(["data.seq_len=8", *keys], 12)
    model = Model(Network(checkpoint, "cpu", network))
    for shape in ({}, {"temperature": 0}, {"top_k": 4, "multiline": True}, {"top_p": 0.9, "stop": ["w5", "w6 w"]}):
        options = {"max_tokens": 12, **shape}
        alone = [model.generate(each, seed=7 + SEED_STEP * place, **options) for place, each in enumerate(PROMPTS)]
        assert model.generate(PROMPTS, seed=7, **options) == alone != PROMPTS
    assert model.generate([]) == [] and model.generate(["w2", "w3"], max_tokens=0) == ["w2", "w3"]


@pytest.mark.parametrize("mode", ["continuous", "sentences"])
def test_lines_follow_each_other_until_a_stop(fit, cli, mode):
    Path("train.txt").write_text("one two three\nfour five\n" * 150)
    Path("valid.txt").write_text("one two three\nfour five\n")
    fit("trainer.max_steps=60", f"data.mode={mode}", "data.max_seen=1")
    model = lmtrain.load("run")
    greedy = {"temperature": 0, "max_tokens": 9}
    assert model.generate("one", **greedy) == "one two three"
    text = model.generate("one", multiline=True, **greedy)
    if mode == "sentences":
        first = model.generate(**greedy)
        assert f"one two three\n{first}\n{first}\n".startswith(text) and len(text.split()) + text.count("\n") == 10
        return
    assert text == "one two three\nfour five\none two three"
    assert model.generate("one two three\n", **greedy) == "one two three\nfour five"
    assert model.generate("one", multiline=True, stop=["one", "zero"], **greedy) == "one two three\nfour five\n"
    assert model.generate("one", multiline=True, stop="e\nf", **greedy) == "one two thre"
    with pytest.raises(ValueError, match="aren't empty"):
        model.generate(stop="")

    Path("prompts.txt").write_text("one\nfour\n")
    command = ["generate", "run", "--temperature", 0, "--multiline", "--stop", " three"]
    rows = cli(*command, "--prompts", "prompts.txt", "--json").out.splitlines()
    expected = [{"prompt": "one", "text": "one two"}, {"prompt": "four", "text": "four five\none two"}]
    assert list(map(json.loads, rows)) == expected
    assert cli(*command, "--prompt", "one", "--prompt", "one two", "--count", 2).out == "one two\n" * 4
