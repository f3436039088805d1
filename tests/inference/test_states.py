import json
import math
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from toy import OWN_ENCODERS, toy_text

import lmtrain
from lmtrain.config.components import RecurrentOptions
from lmtrain.encoders.recurrent import Lstm
from lmtrain.heads import head_names
from lmtrain.inference import histories
from lmtrain.runtime.errors import InputError

CASES = [
    *([f"head.name={name}"] for name in head_names()),
    *([f"encoder.name={name}", "head.copy_window=3"] for name in OWN_ENCODERS),
    ["head.tree=learned_classes", "head.maxent_order=4", "input.name=features", "input.word_order=3"],
    ["input.name=adaptive", "head.name=adaptive", "input.cutoffs=[9,25]", "head.cutoffs=[9,25]"],
    ["head.name=softmax", "head.maxent_order=2", "head.copy_window=20"],
    ["head.fused=false", "vocab.split=characters"],
    ["vocab.learn=bpe", "vocab.max_size=270", "encoder.name=transformer"],
    ["vocab.learn=unigram", "vocab.max_size=270"],
]
SENTENCES = ["a0 b1 c0 d2 e0 f0 a1 b0 a0 b1 e1", "", "c0 unheard e0", "d0 e0"]
WORDS = ["a0", "b1", "a9", "unheard", "a0"]


def check(model, **policy):
    """Hypotheses start at different times, so each batch joins histories of different lengths."""
    rows = [[""] * place + sentence.split() for place, sentence in enumerate(SENTENCES)]
    state, totals = model.start(len(rows)), np.zeros(len(rows))
    for time in range(max(map(len, rows))):
        words = [row[time] if time < len(row) else "" for row in rows]
        log_probs, after = model.advance(state, words, **policy)
        np.testing.assert_allclose(
            model.candidates(state, [[word] for word in words], **policy), np.c_[log_probs], atol=1e-5
        )
        state, totals = after.select([3, 1, 0, 2]).select([2, 1, 3, 0]), totals + log_probs
    assert totals + model.finish(state) == pytest.approx(model.score(SENTENCES, **policy), abs=1e-4)
    one_by_one = [model.advance(state, [word] * len(rows), **policy)[0] for word in WORDS]
    np.testing.assert_allclose(model.candidates(state, WORDS, **policy), np.transpose(one_by_one), atol=1e-4)
    # Words that are all single tokens take a shorter way, and many of them take threads.
    known = np.tile(np.transpose(one_by_one[:2]), 20)
    np.testing.assert_allclose(model.candidates(state, WORDS[:2] * 20, **policy), known, atol=1e-4)


@pytest.mark.parametrize("keys", CASES, ids=" ".join)
def test_words_add_up_to_the_sentence(fit, keys):
    fit("trainer.max_steps=8", *keys)
    check(lmtrain.load("run"))


def test_ngrams_and_mixtures(fit, cli, monkeypatch):
    monkeypatch.setattr(histories, "_BATCH", 3)
    fit("trainer.max_steps=8")
    Path("other.txt").write_text(toy_text(30, seed=5) + "its own words\n")
    cli("ngram", "data.train=other.txt", "--order", "3", "--out", "model.arpa")
    mixture = lmtrain.load("run", "model.arpa", [3, 1])
    for model in (lmtrain.load("model.arpa"), mixture, lmtrain.load("run", ngram="model.arpa")):
        check(model)
        check(model, oov="skip", oov_penalty=2.0)
        best, state = model.predict("a0", k=4), model.advance(model.start(), ["a0"])[1]
        assert model.candidates(state, [word for word, _ in best])[0] == pytest.approx([p for _, p in best], abs=1e-5)
        assert model.generate("a0", max_tokens=1, temperature=0) == f"a0 {best[0].word}".removesuffix(" <eos>")
        assert model.generate(seed=1) == model.generate(seed=1)
    assert sum(math.exp(log_prob) for _, log_prob in mixture.predict("a0", k=99)) == pytest.approx(1)
    Path("lines.txt").write_text(SENTENCES[0])
    printed = cli("score", "run", "lines.txt", "--ngram", "model.arpa", "--weights", "3,1").out
    assert mixture.score(SENTENCES[:1]) == pytest.approx([float(printed)])
    with pytest.raises(InputError, match="not negative"):
        lmtrain.load("run", "model.arpa", [2, -1])


def test_states_are_values_that_threads_can_share(fit):
    fit("trainer.max_steps=8", "encoder.name=transformer", "head.copy_window=4", "head.maxent_order=3")
    model = lmtrain.load("run")

    def wander(state, seed):
        choose, found = random.Random(seed), []
        for _ in range(12):
            log_probs, after = model.advance(state, choose.choices(WORDS, k=3))
            state, found = (state + after).select(choose.choices(range(6), k=3)), found + log_probs
        return found

    shared, own = (model.advance(model.start(3), ["a0", "b0", "c0"])[1] for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(wander, [shared] * 8, range(8)))
    np.testing.assert_allclose(found, [wander(own, seed) for seed in range(8)], atol=1e-5)
    after = model.advance(shared, ["d0", "d0", ""])[1]
    assert after.keys(1) == [("d0",), ("d0",), ("c0",)] and after.keys(3) == after.keys() and after.keys(0) == [()] * 3
    assert model.candidates(model.start(0), WORDS) == [] and model.candidates(shared, []) == [[]] * 3
    for mistake in (
        lambda: model.advance(shared, ["a0"]),
        lambda: model.advance(shared, "abc"),
        lambda: model.candidates(shared, [["a0"]]),
        lambda: shared.select([3]),
        lambda: lmtrain.load("run").finish(shared),
    ):
        with pytest.raises(InputError):
            mistake()


def test_a_transformer_generates_from_its_cache(fit):
    fit("trainer.max_steps=1", "encoder.name=transformer", "data.seq_len=64")
    model, read = lmtrain.load("run"), []
    model._scorer.model.encoder.blocks[0].register_forward_pre_hook(lambda _, args: read.append(args[0].shape[1]))
    text = max((model.generate("a0 b0", max_tokens=20, seed=seed) for seed in range(5)), key=len)
    assert len(text.split()) > 6 and set(read) == {3, 1}


@pytest.mark.parametrize("keys", [[], ["head.name=softmax", "head.copy_window=4"]])
def test_predictions_in_a_batch_are_the_best_that_are_not_excluded(fit, cli, keys):
    fit("trainer.max_steps=30", *keys)
    model, prefixes, typed = lmtrain.load("run"), ["a0 b0", "", "c1 d0", "e0"], ["", "a", "", "f"]
    exclude = [["c0", "c1", "absent"], ["a0"], [], ["f1", "a0"]]
    found = model.predict(prefixes, 3, starts_with=typed, exclude=exclude)
    for own, prefix, start, left_out in zip(found, prefixes, typed, exclude, strict=True):
        whole = [
            each for each in model.predict(prefix, 99) if each.word.startswith(start) and each.word not in left_out
        ]
        assert dict(own) == pytest.approx(dict(whole[:3]), abs=1e-5)
    assert dict(model.predict(model.advance(model.start(), ["e0"])[1])[0]) == pytest.approx(dict(model.predict("e0")))
    Path("contexts.txt").write_text("\n".join(prefixes) + "\n")
    lines = cli("predict", "run", "contexts.txt", "-k", 70, "--exclude-seen", "--exclude", "f0").out.splitlines()
    for line, prefix in zip(lines, prefixes, strict=True):
        expected = model.predict(prefix, 70, exclude=[*prefix.split(), "f0", "<eos>"])
        assert {each["word"]: each["log_prob"] for each in json.loads(line)} == pytest.approx(dict(expected), abs=1e-5)


@pytest.mark.parametrize("last", [False, True])
def test_item_metrics_leave_out_the_end_of_a_row(fit, cli, last):
    fit("trainer.max_steps=30", "data.mode=sentences")
    Path("test.txt").write_text(text := toy_text(12, seed=7) + "a0 unheard\n")
    model, ranks = lmtrain.load("run"), []
    for row in map(str.split, text.splitlines()):
        for place in range(len(row) - 1 if last else 0, len(row)):
            order = [word for word, _ in model.predict(" ".join(row[:place]), 99, exclude=["<eos>"])]
            ranks.append(order.index(row[place]) + 1 if row[place] in order else math.inf)
    ranks, scores = (
        np.array(ranks),
        cli("eval", "run", "--data", "test.txt", "--ranks", "--json", *["--last"] * last).json,
    )
    assert (scores["tokens"], scores["oov"]) == (len(ranks) + 13 * (not last), 1)
    assert scores["recall_at_5"] == pytest.approx((ranks <= 5).mean())
    assert scores["ndcg_at_10"] == pytest.approx(((ranks <= 10) / np.log2(1 + ranks)).mean())
    assert scores["mrr_without_eos"] == pytest.approx((1 / ranks).mean())


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 5e-2)])
def test_an_lstm_gives_the_same_values_and_gradients_one_step_at_a_time(bf16, tolerance):
    encoder, x = Lstm(RecurrentOptions(dim=8, layers=2), 4).eval(), torch.randn(3, 4, 8)
    with torch.autocast("cpu", enabled=bf16):
        whole, state, steps = encoder(x, ())[0], (), []
        for each in x.split(1, 1):
            hidden, state = encoder(each, state)
            steps.append(hidden.float())
    found, wanted = (
        (out, *torch.autograd.grad(out.sin().sum(), encoder.parameters(), retain_graph=True))
        for out in (torch.cat(steps, 1), whole.float())
    )
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)
