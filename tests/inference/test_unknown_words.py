"""Unknown words are neither a bargain in `score` nor a surprise to the model."""

import math
from pathlib import Path

import numpy as np
import pytest
from toy import assert_same_run, metrics, toy_text

import lmtrain
from lmtrain.storage.folders import open_model

NATS_A_BYTE = 8 * math.log(2)


def with_names(lines, seed):
    """A tenth of the words are names that never come again."""
    random = np.random.default_rng(seed)
    rows = (row.split() for row in toy_text(lines, seed).splitlines())
    named = ([f"n{random.integers(10**9)}" if random.random() < 0.1 else word for word in row] for row in rows)
    return "".join(" ".join(row) + "\n" for row in named)


@pytest.fixture
def names(texts):
    Path("train.txt").write_text(with_names(600, 0))
    Path("valid.txt").write_text(with_names(60, 1))


@pytest.mark.parametrize("model", ["run", "model.arpa"])
def test_junk_ranks_below_prose(names, fit, cli, model):
    fit("vocab.min_count=2", "head.copy_window=8", "trainer.max_steps=60")
    cli("ngram", "train.txt", "vocab.min_count=2", "--order", 2, "--out", "model.arpa")
    lines = ["a5 b6 c4 d5 e6 f5", "q zé kkk w pj xo"]
    Path("lines.txt").write_text("\n".join(lines))
    spelled, bare = (
        np.loadtxt(cli("score", model, "lines.txt", *flag).out.splitlines()) for flag in ([], ["--oov=unk"])
    )
    assert bare[1] > bare[0] == spelled[0] > spelled[1]
    assert bare[1] - spelled[1] == pytest.approx(NATS_A_BYTE * (len(lines[1].encode()) + 1))
    assert cli("eval", model, "--data", "lines.txt", "--json").json["tokens"] == 14

    loaded = lmtrain.load(model)
    assert loaded.score(lines) == pytest.approx(spelled, abs=1e-4)
    state, total = loaded.start(), 0
    for word in lines[1].split():
        [log_prob], state = loaded.advance(state, [word])
        total += log_prob
    assert total + loaded.finish(state)[0] == pytest.approx(spelled[1], abs=1e-4)


@pytest.mark.parametrize("keys", [[], ["head.name=softmax"], ["data.streaming=true"], ["data.mode=sentences"]], ids=str)
def test_unk_is_trained_when_the_vocabulary_keeps_every_word(names, fit, keys):
    fit("trainer.max_epochs=2", *keys)
    assert len(open_model("run").vocabulary) > 500
    model = lmtrain.load("run")
    contexts = [" ".join(row.split()[:2]) for row in toy_text(60, 1).splitlines()]
    of_unk = [math.exp(model.predict(context, 1, starts_with="<unk>")[0][1]) for context in contexts]
    assert 0.03 < np.mean(of_unk) < 0.15  # three quarters of the names, which are a tenth of the words
    fit("trainer.max_epochs=2", *keys, "vocab.min_count=2", "run.dir=without")
    assert min(metrics("run", "val/ppl").values()) < 1.2 * min(metrics("without", "val/ppl").values())


def test_words_that_stand_in_for_unk_are_the_same_after_resuming(names, fit):
    fit("trainer.max_steps=130", "run.dir=unbroken")
    fit("trainer.max_steps=100")
    fit("trainer.max_steps=130")
    assert_same_run("run", "unbroken")


def test_a_closed_vocabulary_spends_nothing_on_unk(names, fit):
    Path("words.txt").write_text(
        "\n".join({*Path("train.txt").read_text().split(), *Path("valid.txt").read_text().split()})
    )
    fit("vocab.file=words.txt", "trainer.max_steps=50")
    assert math.exp(lmtrain.load("run").predict("a0 b0", 1, starts_with="<unk>")[0][1]) < 1e-3
