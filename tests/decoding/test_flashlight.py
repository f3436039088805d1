import math

import jiwer
import numpy as np
import pytest
from flashlight.lib.text.dictionary import Dictionary
from toy import toy_text

import lmtrain
from lmtrain.bench.speech.ctc import BLANK, SPACE, Search, kenlm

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
