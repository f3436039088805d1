"""Whole words under any vocabulary, in lmtrain and in an ONNX export's runner."""

import itertools
import math
import re
import runpy
import sys
from pathlib import Path

import pytest
from toy import ROOT, toy_text

import lmtrain

PROSE = "we don't stand, we didn't start.\nstars don't stop\nthey stare at a star\nwe stand at the start, it's done\n"
VOCABULARIES = {
    "characters": ["vocab.split=characters"],
    "pieces": ["vocab.learn=bpe", "vocab.max_size=272"],
    "words": ["vocab.split=words"],
}


@pytest.fixture
def trained(fit, cli):
    def train(vocabulary):
        Path("train.txt").write_text(PROSE * 20)
        Path("valid.txt").write_text("they don't start\n")
        copying = "head.copy_window=8", "head.copy_matches=2", "head.maxent_order=2"
        fit(*VOCABULARIES[vocabulary], *copying, "encoder.dim=32", "trainer.max_steps=150")
        cli("export", "run", "--format", "onnx", "--out", "onnx")
        return lmtrain.load("run"), runpy.run_path("onnx/runner.py")["Runner"]("onnx")

    return train


def assert_same(found, expected):
    assert [word for word, _ in found] == [word for word, _ in expected]
    assert [value for _, value in found] == pytest.approx([value for _, value in expected], abs=1e-4)


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_whole_words_and_contractions_are_completed_alike_on_a_device(trained, vocabulary):
    model, runner = trained(vocabulary)
    for typed in ("do", "don", "don'"):
        assert "don't" in dict(model.predict("stars ", 2, starts_with=typed))
    assert "stand" in dict(model.predict("we", 8, starts_with="st"))
    assert "stand" not in dict(model.predict("we", 8, starts_with="st", exclude=["stand"]))
    for context, typed in itertools.product(["", "we", "it's done\nthey stare at a"], [None, "", "st", "didn'"]):
        found = model.predict(context, 3, starts_with=typed)
        assert_same(runner.predict(context, 3, starts_with=typed), found)
        assert all(word.startswith(typed or "") for word, _ in found)
        assert sum(math.exp(value) for _, value in found) <= 1


def test_a_words_probability_is_that_of_its_characters_and_of_its_end(trained):
    model, _ = trained("characters")

    def following(text):
        return {token: math.exp(value) for token, value in model.predict(text, 100)}

    def probability(context, word):
        spelled = f" {word}"
        letters = math.prod(following(context + spelled[:place])[letter] for place, letter in enumerate(spelled))
        ends = (
            share for token, share in following(context + spelled).items() if not re.fullmatch(r"[\w']|<unk>", token)
        )
        return letters * sum(ends)

    found = dict(model.predict("they stare at a", 4, starts_with="st"))
    assert found == pytest.approx({word: math.log(probability("they stare at a", word)) for word in found}, abs=1e-4)
    others = set(re.findall(r"\bst\w*", PROSE)) - found.keys()
    assert others and all(math.log(probability("they stare at a", word)) < min(found.values()) for word in others)


def test_the_keyboard_example_counts_keystrokes(fit, cli, monkeypatch, capfd):
    """With every word on offer, each takes one tap."""
    fit("trainer.max_steps=2")
    cli("export", "run", "--format", "onnx", "--out", "onnx")
    cli("ngram", "train.txt", "--out", "five.ngram")
    Path("typed.txt").write_text(toy_text(1))
    words = len(toy_text(1).split())
    monkeypatch.setattr(sys, "argv", ["keyboard.py", "typed.txt", "onnx", "five.ngram", "--suggestions", "70"])
    runpy.run_path(str(ROOT / "examples/keyboard.py"))
    assert capfd.readouterr().out.count(f": {words} keystrokes, 66.7% saved") == 2
