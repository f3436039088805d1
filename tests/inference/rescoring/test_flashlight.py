import math
from pathlib import Path

import jiwer
import numpy as np
import pytest
from flashlight.lib.text.dictionary import Dictionary
from toy import toy_text

import lmtrain
from benchmarks.speech.ctc import BLANK, SPACE, Search, kenlm
from lmtrain.runtime.errors import InputError

LETTERS = {letter: index for index, letter in enumerate([BLANK, SPACE, *"abcdef0123456789"])}
WORDS = sorted(set(toy_text(400).split()))
SAID = toy_text(15, seed=3).splitlines()


def emissions(sentence, random):
    frames = [LETTERS[each] for letter in sentence.replace(" ", SPACE) + SPACE for each in (letter, BLANK)]
    logits = 4.5 * np.eye(len(LETTERS))[frames] + 1.5 * random.standard_normal((len(frames), len(LETTERS)))
    return (logits - np.logaddexp.reduce(logits, 1, keepdims=True)).astype(np.float32)


def test_an_arpa_file_gives_kenlms_transcripts_and_a_network_helps(fit, cli):
    fit("trainer.max_steps=150", "data.mode=sentences")
    cli("ngram", "data.train=train.txt", "--order", "3", "--out", "model.arpa")
    random = np.random.default_rng(0)
    heard = [emissions(sentence, random) for sentence in SAID]

    def transcripts(language):
        return Search(LETTERS, WORDS, language, beam=20).transcribe(heard, 2.0, 1.0)

    alone, by_kenlm = transcripts(None), transcripts(kenlm("model.arpa", WORDS))
    assert transcripts(lmtrain.load("model.arpa").flashlight(Dictionary(WORDS))) == by_kenlm != alone
    assert jiwer.wer(SAID, transcripts(lmtrain.load("run", "model.arpa").flashlight(WORDS))) < jiwer.wer(SAID, alone)


def test_scores_are_in_log10_and_kept_by_prefix(fit):
    fit("trainer.max_steps=5", "vocab.learn=bpe", "vocab.max_size=262")
    model = lmtrain.load("run")
    language = model.flashlight(WORDS)
    state, total = language.start(False), 0
    for word in SAID[0].split():
        before, (state, score) = state, language.score(state, WORDS.index(word))
        assert language.score(before, WORDS.index(word))[0] is state
        total += score
    assert (total + language.finish(state)[1]) * math.log(10) == pytest.approx(model.score(SAID[:1])[0], abs=1e-4)


def ngram(cli, text, *keys):
    Path("text.txt").write_text(text)
    cli("ngram", "text.txt", *keys, "--order", 3, "--out", "m.ngram")
    return lmtrain.load("m.ngram")


def log_prob(model, labels, heard):
    language = model.flashlight(labels)
    state, total = language.start(False), 0
    for label in heard:
        state, score = language.score(state, labels.index(label))
        total += score
    return (total + language.finish(state)[1]) * math.log(10)


@pytest.mark.parametrize(("trained", "labelled"), [(str.lower, str.upper), (str.upper, str.lower)])
@pytest.mark.parametrize("split", ["whitespace", "characters"])
def test_labels_take_the_models_case(cli, trained, labelled, split):
    model = ngram(cli, trained(toy_text(200)), f"vocab.split={split}")
    found = log_prob(model, [*map(labelled, WORDS), "<sil>", "<unk>"], ["<sil>", *labelled(SAID[0]).split()])
    assert found == pytest.approx(model.score([trained(SAID[0])])[0], abs=1e-4)


@pytest.mark.parametrize("space", ["|", "▁", "<space>", " "])
def test_a_character_model_reads_letters_as_running_text(cli, space):
    model = ngram(cli, toy_text(200), "vocab.split=characters")
    labels = ["<pad>", "<s>", "<unk>", "[UNK]", space, *"ABCDEF0123456789"]
    heard = [space, "A", "0", space, space, "B", "<pad>", "1", space]
    assert log_prob(model, labels, heard) == pytest.approx(model.score(["a0 b1"])[0], abs=1e-4)


def test_a_character_model_reads_pieces_and_unspaced_letters(cli):
    model = ngram(cli, toy_text(200), "vocab.split=characters")
    pieces = ["▁a0", "▁b", "1"]
    assert log_prob(model, pieces, pieces) == pytest.approx(model.score(["a0 b1"])[0], abs=1e-4)
    assert log_prob(model, ["a", "0"], "a0") == pytest.approx(model.score(["a0"])[0], abs=1e-4)


def test_a_model_whose_words_are_the_letters_scores_the_bar(cli):
    model = ngram(cli, "".join(" ".join(line.replace(" ", "|")) + "\n" for line in SAID))
    assert log_prob(model, list(LETTERS), "a0|b1") == pytest.approx(model.score(["a 0 | b 1"])[0], abs=1e-4)


@pytest.mark.parametrize(
    ("keys", "labels", "message"),
    [
        ([], list(LETTERS), "doesn't read characters"),
        (["vocab.learn=bpe", "vocab.max_size=300"], list(LETTERS), "doesn't read characters"),
        ([], ["▁a0", "▁b", "1"], "doesn't read characters"),
        ([], ["<unk>", "eins", "zwei"], "knows none of the decoder's labels, such as 'eins'"),
    ],
)
def test_labels_that_the_model_cant_read_are_refused(cli, keys, labels, message):
    with pytest.raises(InputError, match=message):
        ngram(cli, toy_text(200) + "a bad cab faded\n" * 50, *keys).flashlight(labels)
