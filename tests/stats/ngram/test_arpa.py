import gzip
import random
import re
from pathlib import Path

import kenlm
import numpy as np
import pytest

from lmtrain.runtime.errors import InputError
from lmtrain.stats.ngram.files import read_ngram, write_ngram
from lmtrain.stats.ngram.lookups import text_log_probs
from lmtrain.stats.ngram.matched import MatchedNgram, match_words
from lmtrain.stats.ngram.trie import is_well_formed

# In SRILM's manner: no <unk>, -99, omitted back-offs, and "a b c" without its suffix "b c".
ARPA = """
\\data\\
ngram 1=5
ngram 2=4
ngram 3=2

\\1-grams:
-0.7\t</s>
-99\t<s>\t-0.3
-0.5\ta\t-0.25
-0.6\tb
-9e-1\tc\t0.1

\\2-grams:
-0.2\t<s> a\t-0.1
-0.4\ta b\t-0.15
-0.8\ta </s>
-0.3\tc a

\\3-grams:
-0.05\t<s> a b
-0.1\ta b c

\\end\\
"""
LINES = ["a b c", "", "c a b a", "b b unheard a", "a"]


def scores(cli, name):
    Path("lines.txt").write_text("\n".join(LINES))
    return [float(line) for line in cli("score", name, "lines.txt", "--format", "log10").out.split()]


def test_scores_follow_the_back_off_rule(cli):
    Path("model.arpa").write_text(ARPA)
    found, oracle = scores(cli, "model.arpa"), kenlm.Model("model.arpa")
    assert found[:2] == pytest.approx([-0.2 - 0.05 - 0.1 + (0.1 - 0.7), -0.3 - 0.7])
    assert found == pytest.approx([oracle.score(line) for line in LINES], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.arpa", b"\xef\xbb\xbf" + ARPA.lstrip().replace("\n", "\r\n").encode()),
        ("spaces.lm", ("made by some tool\n" + ARPA.replace("\t", "  ").rstrip()).encode()),
        ("lm.gz", gzip.compress(ARPA.encode(), mtime=0)),
        ("LM.ARPA.GZ", gzip.compress(ARPA.encode(), mtime=0)),
    ],
    ids=["windows", "spaces", "gzip", "capitals"],
)
def test_files_as_people_save_them(cli, name, content):
    Path("clean.arpa").write_text(ARPA)
    Path(name).write_bytes(content)
    assert scores(cli, name) == scores(cli, "clean.arpa")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-0.6\tb", "x\tb", "line 11: expected a log-probability"),
        ("-0.6\tb", "0.6\tb", "line 11: a log-probability can't be positive"),
        ("-0.6\tb", "-0.6\ta", "line 11: 'a' is already on line 10"),
        ("-0.3\tc a", "-0.3\tc z", "line 18: a word is not among the 1-grams"),
        ("-0.3\tc a", "-0.3\ta b", "line 18: this n-gram is already on line 16"),
        ("ngram 2=4", "ngram 2=5", "line 19: the 2-grams end after 4, but the header promises 5"),
        ("ngram 2=4", "ngram 2=99999999999", "line 4: a model can have at most"),
        ("\\end\\\n", "", "line 23: the file ends before"),
    ],
)
def test_malformed_file_is_refused_with_its_line(cli, old, new, message):
    Path("bad.arpa").write_text(ARPA.replace(old, new))
    assert f"bad.arpa, {message}" in cli("eval", "bad.arpa", "--data", "none.txt", status=2).err


def test_fuzzed_files_are_read_whole_or_refused_with_a_line():
    chance, outcomes = random.Random(0), set()
    scraps = [b"", b"\n", b"\t", b"\\", b"-", b"9", b"e", b"\xff", b"\0", b"<s>", b"</s>", b"nan", b"-inf", b"1e999"]
    for _ in range(1500):
        content = bytearray(ARPA.encode())
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(content) + 1)
            content[at : at + chance.choice([0, 1, 1, 5, 999])] = chance.choice(scraps)
        Path("fuzzed.arpa").write_bytes(content)
        try:
            model = read_ngram("fuzzed.arpa", lambda message: None)
        except InputError as error:
            assert re.match(r"fuzzed.arpa, line \d+: ", str(error))
            outcomes.add("refused")
        else:
            tokens = np.array(chance.choices(range(len(model.words)), k=50), np.uint32)
            assert is_well_formed(model.trie) and np.isfinite(text_log_probs(model.trie, tokens, model.eos)).all()
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


def test_damaged_compact_and_gzip_files_are_refused(cli):
    Path("model.arpa").write_text(ARPA)
    model = read_ngram("model.arpa", print)
    for name in ("cut.ngram", "cut.arpa.gz"):
        write_ngram(model, Path(name))
        Path(name).write_bytes(Path(name).read_bytes()[:-20])
    model.trie.child_start[2] = 1000
    write_ngram(model, Path("wild.ngram"))
    for name in ("cut.ngram", "cut.arpa.gz", "wild.ngram"):
        assert name in cli("score", name, "model.arpa", status=2).err


@pytest.mark.parametrize("covered", [[1, 1, 1, 1, 1, 1], [0, 1, 1, 0, 1, 0], [1, 0, 0, 1, 1, 0]])
def test_other_vocabulary_is_matched_by_spelling_and_normalised(covered):
    Path("model.arpa").write_text(ARPA.replace("ngram 1=5", "ngram 1=6").replace("-0.6\tb", "-0.6\tb\n-1\t<unk>"))
    model, oracle = read_ngram("model.arpa", print), kenlm.Model("model.arpa")
    words, covered = ["new", "<eos>", "b", "<unk>", "a", "newer"], np.array(covered, bool)
    matched = MatchedNgram(model.trie, model.unk, match_words(words, 1, model), 3, covered)
    for history in ([1, 1], [1, 4], [4, 2], [0, 4], [2, 3]):
        before = " ".join(words[index] for index in history if index != 1)

        def prob(word, before=before):
            scored = list(oracle.full_scores(f"{before} {word}", bos=True, eos=not word))
            return 10 ** scored[-1][0]

        shared = prob("<unk>") / 3  # between "new", "newer" and <unk>, which also collects "c"
        expected = np.array([shared, prob(""), prob("b"), shared + prob("c"), prob("a"), shared]) * covered
        histories, targets = np.tile(history, (covered.sum(), 1)), np.flatnonzero(covered)
        assert np.exp(matched.log_probs(histories[:1]))[0] == pytest.approx(expected / expected.sum(), rel=1e-4)
        assert np.exp(matched.log_prob(histories, targets)) == pytest.approx(
            expected[covered] / expected.sum(), rel=1e-4
        )


@pytest.mark.parametrize(
    ("start", "named"),
    [(b"mmap lm http://kheafield.com/code format version 5\n", "KenLM"), (b"SRILM_BINARY_NGRAM", "SRILM")],
)
def test_other_toolkits_binary_models_are_refused_by_name(cli, texts, start, named):
    Path("model.bin").write_bytes(start + bytes(range(256)))
    for command in (["score", "model.bin", "valid.txt"], ["ngram", "model.bin", "--out", "model.arpa"]):
        assert f"model.bin is in {named}'s binary format" in cli(*command, status=2).err
