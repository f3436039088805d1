"""`model.loglikelihood` against whole distributions, taken one token at a time."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from toy import OWN_ENCODERS, started, toy_text

import lmtrain
from lmtrain.heads import head_names
from lmtrain.inference import evaluator
from lmtrain.inference.model import Model
from lmtrain.inference.network import Network
from lmtrain.inference.prompting import likelihood

BYTE = 8 * math.log(2)
CASES = [
    *([f"head.name={name}", "head.copy_window=5"] for name in head_names()),
    *([f"encoder.name={name}"] for name in OWN_ENCODERS),
    ["encoder.name=transformer", "head.name=softmax", "head.copy_window=20"],
    ["head.maxent_order=3", "input.name=features", "input.word_order=3"],
]


def reference(model, context, continuation):
    """The arguments are lists of tokens, as the vocabulary spells them."""
    scorer, vocabulary = model._scorer, model._vocabulary
    [memory] = scorer.read([[vocabulary.eos]])
    total, is_greedy = 0.0, True
    for place, word in enumerate([*context, *continuation]):
        token = vocabulary.ids.get(word, vocabulary.unk)
        if place >= len(context):
            log_probs = scorer.distribution(memory)
            total += float(log_probs[token]) - (0 if word in vocabulary.ids else BYTE * (len(word.encode()) + 1))
            is_greedy &= int(log_probs.topk(1).indices) == token and word in vocabulary.ids
        [memory] = scorer.advance([memory], np.array([token]))
    return pytest.approx(total, abs=2e-4), is_greedy


def decoded(model, context, ranks):
    """The words that are the likeliest or the second likeliest, each after those before it."""
    words = []
    for rank in ranks:
        text = " ".join(context + words)
        best = model.predict(text, k=1)[0].word
        words.append(model.predict(text, k=1, exclude=[best])[0].word if rank else best)
    return words


def check(model, words):
    pairs = [([], words[:3]), (words[:2], []), (words[:3], words[3:30]), (words[:21], words[21:23]), ([], [])]
    pairs += [(["unheard", words[0]], [words[1], "naïve", words[2]])]
    for length in (0, 4, 13):
        ranks = [[0] * 6, *np.eye(6, dtype=int).tolist()]
        pairs += [(words[:length], decoded(model, words[:length], own)) for own in ranks]
    found = model.loglikelihood([" ".join(context) for context, _ in pairs], [" " + " ".join(own) for _, own in pairs])
    assert found == [reference(model, *pair) for pair in pairs]
    assert sum(each.is_greedy for each in found) == 5


@pytest.mark.parametrize("keys", CASES, ids=" ".join)
def test_batches_agree_with_single_steps(keys, monkeypatch):
    monkeypatch.setattr(evaluator, "_CHUNK", 7)
    monkeypatch.setattr(likelihood, "BLOCK", 20)
    network, checkpoint, _ = started(["data.seq_len=8", *keys], 40)
    scorer = Network(checkpoint, "cpu", network)
    scorer.batch_size = 2
    check(Model(scorer), [f"w{index}" for index in np.random.default_rng(0).integers(2, 12, 30)])


def test_ngrams_and_mixtures(fit, cli):
    fit("trainer.max_steps=8")
    cli("ngram", "train.txt", "--order", "3", "--out", "model.arpa")
    for model in (lmtrain.load("model.arpa"), lmtrain.load("run", "model.arpa", [3, 1])):
        check(model, toy_text(9, seed=3).split())
        assert model.loglikelihood(["a0 b0\nc0"], [" d0\n\ne0"]) == [
            reference(model, ["a0", "b0", "<eos>", "c0"], ["d0", "<eos>", "<eos>", "e0"])
        ]


def test_boundaries_between_words_and_lines(fit):
    fit("trainer.max_steps=8")
    model = lmtrain.load("run")
    cases = {
        ("a0 ", "b0"): (["a0"], ["b0"]),
        ("a0 b", "0 c0"): (["a0"], ["b0", "c0"]),
        ("a0 b0", "x"): (["a0"], ["b0x"]),
        ("a0\n", "b0"): (["a0"], ["<eos>", "b0"]),
        ("a0\nb0", " c0\n"): (["a0", "<eos>", "b0"], ["c0", "<eos>"]),
        (" ", "a0"): ([], ["a0"]),
    }
    assert model.loglikelihood(*zip(*cases, strict=True)) == [reference(model, *each) for each in cases.values()]
    assert model.loglikelihood(["a0 unhe"], ["ard"]) == [(pytest.approx(-3 * BYTE), False)]
    assert model.loglikelihood([""], ["a0 unheard\n"])[0].log_prob == pytest.approx(model.score(["a0 unheard"])[0])
    assert model.loglikelihood([], []) == []
    for arguments, message in [
        (("a0", "b0"), "a list"),
        ((["a0"], []), "0 continuations for 1"),
        (([1], [""]), "is 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.loglikelihood(*arguments)


def test_a_model_of_sentences_reads_each_line_alone(fit):
    fit("trainer.max_steps=8", "data.mode=sentences")
    model = lmtrain.load("run")
    [(found, _), (rest, _)] = model.loglikelihood(["e0 f0\na0", "a0"], [" b0\nc0 d0\n", " b0\n"])
    assert found == pytest.approx(rest + model.score(["c0 d0"])[0])


@pytest.mark.parametrize("has_documents", [False, True])
def test_pieces_and_their_line_breaks(fit, has_documents):
    lines = toy_text(400).splitlines()
    rows = ["\n".join(lines[first : first + 4]) for first in range(0, 400, 4)] if has_documents else lines
    Path("train.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    fit("trainer.max_steps=8", "data.train=train.jsonl", "vocab.learn=bpe", "vocab.max_size=300")
    model = lmtrain.load("run")
    vocabulary = model._vocabulary

    def pieces(text):
        return [vocabulary.words[index] for index in vocabulary.encode([text])[0]]

    first, [merged] = pieces("a0"), pieces("a0 b")[len(pieces("a0")) :]
    assert pieces("a0 b0")[: len(first)] == first and merged != pieces("a0 ")[-1]
    rest = pieces("a0 b0")[len(first) :]
    assert model.loglikelihood(["a0", "a0 "], [" b0", "b0"]) == [reference(model, first, rest)] * 2
    across = pieces("a0\nb0")[len(first) :] if has_documents else ["<eos>", *pieces("b0")]
    assert model.loglikelihood(["a0"], ["\nb0"]) == [reference(model, first, across)]
    best = model.predict("a0\nb0", k=1)[0]
    assert model.loglikelihood(["a0\nb0"], [best.word]) == [(pytest.approx(best.log_prob, abs=1e-5), True)]
