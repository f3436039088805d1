"""What other recognisers write gives the plain file's result, or a refusal that says how to convert it."""

import gzip
import re
import subprocess
from pathlib import Path

import pytest

import lmtrain

SAID = "the ship sailed at dawn"
HEARD = "the sheep sailed at dawn"
TRAINING = f"{SAID}\nthe ship sailed\na sheep ate at noon\nwe sailed at dawn\n"
FIXED = "--network-weight=1", "--ngram-weight=0", "--word-penalty=0"
NON_WORDS = [
    *("sil", "sp", "SIL", "<sil>", "!SIL", "SPN", "NSN", "silB", "silE", "-pau-", "SENT-START", "SENT_END", "!ENTER"),
    *("<s>", "</s>", "[noise]", "<laughter>", "++UM++", "+BREATH+", "{COUGH}", "<|endoftext|>", "[BLANK_AUDIO]", "♪"),
    *("<pad>", "|", "sil(2)"),
]


@pytest.fixture
def rescore(cli):
    cli("ngram", write("train.txt", TRAINING), "--order", 2, "--out", "m.arpa")
    return lambda *args, status=0: cli("rescore", "m.arpa", *args, status=status)


def write(name, text):
    Path(name).write_text(text, "utf-8")
    return name


def slf(*choices, header="UTTERANCE=u"):
    """A lattice with a node between any two choices, each of which holds its links' fields."""
    nodes = [f"I={node} t={node}" for node in range(len(choices) + 1)]
    links = [f"J=0 S={node} E={node + 1} {link}" for node, links in enumerate(choices) for link in links.split("; ")]
    return write("in.slf", "\n".join([header, *nodes, *links]) + "\n"), "--lattice=slf"


def as_input(form, text):
    return slf(*(f"W={word}" for word in text.split())) if form == "lattice" else [write("list", f"u-1 {text}\n")]


def cost(text):
    return -lmtrain.load("m.arpa").score([text], oov="unk")[0]


def written_cost(table):
    return float(Path("out", table).read_text().split()[1])


@pytest.mark.parametrize("form", ["list", "lattice"])
def test_silence_and_noise_are_no_words_anywhere(rescore, form):
    marked = SAID.replace("sailed", " ".join([*NON_WORDS, "uh", "sailed(2)"]))
    references = "--references", write("said", f"u {marked}\n")
    result = rescore(*as_input(form, marked), *references, *FIXED, "--non-word=uh", "--nbest-out=out")
    assert result.out == f"u {SAID}\n"
    assert "on 5 words: before 0.00%, after 0.00%, oracle 0.00%" in result.err
    assert written_cost("language") == pytest.approx(cost(SAID), abs=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        "the ship [noise] sailed <laughter> at dawn",
        "<s> the ship sailed at dawn",
        "<s>the ship sailed at dawn</s>",
        "<|en|><|0.00|>the ship sailed [door slams] at dawn<|2.00|>",
    ],
)
def test_tags_dont_make_a_hypothesis_lose(rescore, text):
    assert rescore(write("list", f"u-1 {HEARD}\nu-2 {text}\n")).out == f"u {SAID}\n"


def test_a_word_that_looks_like_silence_stays_if_the_model_knows_it(cli):
    cli("ngram", write("tr.txt", "bunu sil\nonu da sil\n"), "--order", 2, "--out", "tr.arpa")
    assert cli("rescore", "tr.arpa", write("list", "u-1 sp bunu sil #1\n")).out == "u bunu sil #1\n"


@pytest.mark.parametrize("form", ["list", "lattice"])
def test_an_unknown_word_is_a_word_however_it_is_spelled(rescore, form):
    result = rescore(*as_input(form, "the [unk] [UNK] <oov> !UNK ⁇"), "--nbest-out=out")
    assert result.out == f"u the{' <unk>' * 5}\n"
    assert written_cost("language") == pytest.approx(cost("the" + " <unk>" * 5), abs=1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("u-1 a b\t-4.25\nu-2 a c\t-4.5", "line 1: '-4.25' is in a column of scores"),
        ("u-1\t4\ta b\nu-2\t4.5\ta c", "line 1: '4' is in a column of scores"),
        ("u-1 a b 1.5e2\nu-2 151.5", "line 1: '1.5e2' is in a column of scores"),
        ("u-1 -7 a b", "line 1: '-7' is in a column of scores"),
        ("1-2-0000 the ship sailed\n1-2-0001 the sheep ate", "line 1: '1-2-0000' looks like an utterance's whole id"),
        ("call-A_98-1156 we sailed\ncall-A_1980-2131 at dawn", "as in call-A_98-1156-1"),
        ("u the ship", "End each id in its rank"),
    ],
)
def test_lists_that_would_be_misread_are_refused(rescore, text, message):
    assert message in rescore(write("list", text), status=2).err


def test_numbers_and_padded_ranks_in_real_lists_pass(rescore):
    assert rescore(write("list", f"u-001 {HEARD} 4.50\nu-002 {SAID} 4.50\n")).out == f"u {SAID} 4.50\n"
    assert rescore(write("list", "u-1 at 5\nv-1 at 6\n")).out == "u at 5\nv at 6\n"


def test_a_moses_list_is_refused_with_a_command_that_converts_it(rescore):
    write("moses", f"0 ||| {HEARD} ||| LM0= -3 ||| -2.25\n0 ||| {SAID} ||| LM0= -2 ||| -2.5\n")
    problem, command = rescore("moses", status=2).err.split("--acoustic: ")
    assert "Moses" in problem
    subprocess.run(command, shell=True, check=True)
    assert Path("costs").read_text() == "0-1 2.25\n0-2 2.5\n"
    assert rescore("nbest", "--acoustic=costs").out == f"0 {SAID}\n"


def test_references_in_sclites_format(rescore):
    write("list", f"u-1 {HEARD}\nu-2 {SAID}\nv-1 we sailed\nw-1\n")
    write("said.trn", f";; a comment\n<s> {SAID} </s> (u)\nwe sailed at dawn(2) (v)\n(w)\n")
    assert "on 9 words: before 33.33%, after 22.22%" in rescore("list", "--references=said.trn", *FIXED).err
    write("said.trn", "{ a / the } ship (u)\n")
    assert "line 1: sclite's { a / b }" in rescore("list", "--references=said.trn", status=2).err
    write("said.trn", "the ship (u)\nthe sheep\n")
    assert "line 2: expected 'words (UTTERANCE)'" in rescore("list", "--references=said.trn", status=2).err
    write("said.mlf", '#!MLF!#\n"*/u.lab"\nthe\n.\n')
    assert "HTK master label file" in rescore("list", "--references=said.mlf", status=2).err


@pytest.mark.parametrize("name", ["u", "u.plp", "data/dev/u.plp"])
def test_an_utterance_that_is_a_path_finds_its_reference(rescore, name):
    lattice = slf("W=we", "W=sailed", header="UTTERANCE=data/dev/u.plp")
    result = rescore(*lattice, "--references", write("said", f"{name} we sailed\n"))
    assert result.out == f"{name} we sailed\n"
    assert "on 2 words: before 0.00%, after 0.00%" in result.err


def test_two_paths_dont_share_a_reference(rescore):
    write("in.slf", "U=a/u.plp\nI=0 W=we\nU=b/u.plp\nI=0 W=we\n")
    result = rescore("in.slf", "--lattice=slf", "--references", write("said", "u we\n"), status=2)
    assert "'u' fits both 'a/u.plp' and 'b/u.plp'" in result.err


def test_slf_scales_apply(rescore):
    lattice = slf("W=we a=-10 r=-1", "W=sailed a=-20", header="UTTERANCE=u tscale=0.01 acscale=0.5 prscale=3")
    rescore(*lattice, "--nbest-out=out", "--lattice-out=new")
    assert written_cost("acoustic") == 0.5 * 30 + 3 * 1
    assert set(re.findall(r"\tt=(\S+)", Path("new/u.slf").read_text())) == {"0", "0.01", "0.02"}
    rescore("new/u.slf", "--lattice=slf", "--nbest-out=again")
    assert Path("again/acoustic").read_text() == Path("out/acoustic").read_text()


def test_the_word_penalty_isnt_charged_on_silence(rescore):
    lattice = slf("W=we", "W=sil a=-1; W=sailed", header="UTTERANCE=u lmscale=0 wdpenalty=-5")
    assert rescore(*lattice).out == "u we\n"


@pytest.mark.parametrize(
    "body",
    [
        "I=0\nI=1\nI=2\nI=3\nJ=0 S=0 E=1 W=<s>\nJ=1 S=1 E=2 W=SIL\nJ=2 S=2 E=3 W=we\n",
        "I=0 W=<s>\nI=1 W=SIL\nI=2 W=we\nJ=0 S=0 E=1\nJ=1 S=1 E=2\n",
    ],
)
def test_nor_does_a_written_lattice_make_htk_charge_it(rescore, body):
    for penalty, labels in ((2, ["<s>", "we"]), (0, ["<s>", "SIL", "we"])):
        rescore(write("u.slf", body), "--lattice=slf", f"--word-penalty={penalty}", f"--lattice-out={penalty}")
        assert re.findall(r"W=(?!!NULL)(\S+)", Path(f"{penalty}/u.slf").read_text()) == labels


def test_a_kaldi_lattice_with_words_needs_no_table(rescore):
    write("in.lat", "u\n0 1 the 1,1,\n1 2 sheep 1,1,\n1 2 ship 1,1.1,\n2 3 <eps>\n3 4 sailed\n4\n\nv\n0 1 1\n1\n")
    expected = "u the ship sailed\nv 1\n"
    assert rescore("in.lat", "--lattice=kaldi", "--lattice-out=out.lat").out == expected
    write("words.txt", "<eps> 0\nthe 1\n")
    assert rescore("out.lat", "--lattice=kaldi").out == expected


def test_a_binary_kaldi_lattice_is_refused_with_a_command_that_converts_it(rescore):
    binary = b"u \xd6\xfd\xb2\x7e\x06\0\0\0vector\x10\0\0\0compactlattice44"
    Path("lat").write_bytes(binary)
    Path("lat.gz").write_bytes(gzip.compress(binary))
    assert "lattice-copy ark:lat ark,t:-" in rescore("lat", "--lattice=kaldi", status=2).err
    assert "lattice-copy 'ark:gunzip -c lat.gz|' ark,t:-" in rescore("lat.gz", "--lattice=kaldi", status=2).err


def test_the_two_outputs_need_two_paths(rescore):
    result = rescore(*slf("W=we"), "--lattice-out=out", "--nbest-out=out", status=2)
    assert "give each its own path" in result.err
    assert not Path("out").exists()
