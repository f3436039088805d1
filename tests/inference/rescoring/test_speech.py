"""A speech engineer's job: score lines, and rescore n-best lists."""

import json
import math
import random
from pathlib import Path

import pytest
from toy import run_process, toy_text

import lmtrain
from lmtrain.inference import lines as scoring

LINES = ["a0 b0 c1", "", "b1 <unk> naïve d0", "  ", "c0\u2028d0\x0ce0\rf0", " ".join(["a0 b0"] * 200)]


@pytest.fixture
def score(fit, cli):
    fit("trainer.max_steps=60", "data.mode=sentences", "head.maxent_order=3")

    def run(lines, *args):
        Path("lines.txt").write_bytes("".join(f"{line}\n" for line in lines).encode())
        return cli("score", "run", "lines.txt", *args).out.splitlines()

    return run


def test_one_result_for_each_line_whatever_its_neighbours(score, cli, monkeypatch):
    together = list(map(float, score(LINES)))
    assert together == pytest.approx([float(*score([line])) for line in LINES], rel=1e-5)
    assert (
        together[1]
        == together[3]
        == pytest.approx(lmtrain.load("run").predict("", 1, starts_with="<eos>")[0][1], abs=1e-5)
    )
    monkeypatch.setattr(scoring, "_BLOCK_CHARACTERS", 20)
    assert list(map(float, score(LINES))) == pytest.approx(together, rel=1e-5)
    assert score([]) == []
    valid = cli("eval", "run", "--json").json
    total = sum(map(float, score(Path("valid.txt").read_text().splitlines())))
    assert total == pytest.approx(-valid["nll"] * valid["tokens"])


def test_standard_input_with_a_bom_and_crlf(score):
    result = run_process("score", "run", input="\ufeffa0 b0\r\n\r\nc0\td0")
    assert result.stdout.splitlines() == score(["a0 b0", "", "c0 d0"])


def test_formats(score):
    ln = [float(value) for value in score(["a0 b0", ""])]
    assert float(*score(["a0 b0"], "--format", "log10")) == pytest.approx(ln[0] / math.log(10))
    assert score(["u-1 a0 b0", "u-2"], "--format", "kaldi") == [f"u-1 {-ln[0]:.6f}", f"u-2 {-ln[1]:.6f}"]
    assert score(["u-1 a0 b0", "u-2"], "--ids") == [f"u-1 {ln[0]:.6f}", f"u-2 {ln[1]:.6f}"]
    record = json.loads(*score(['u-1 a0 "é'], "--format", "jsonl", "--ids"))
    assert [(word["word"], word["oov"]) for word in record["words"]] == [("a0", False), ('"é', True), ("<eos>", False)]
    assert (record["id"], record["log_prob"]) == ("u-1", pytest.approx(sum(w["log_prob"] for w in record["words"])))


def test_unknown_word_policies(score, cli):
    line = ["b1 <unk> unheard d0"]
    each = [word["log_prob"] for word in json.loads(*score(line, "--format", "jsonl", "--oov=unk"))["words"]]
    assert score(line, "--oov=unk") == score(["b1 <unk> <unk> d0"])
    assert float(*score(line, "--oov=unk", "--oov-penalty", 3)) == pytest.approx(sum(each) - 3)
    assert float(*score(line, "--oov", "skip")) == pytest.approx(sum(each) - each[2])
    found = cli("eval", "run", "--data", "lines.txt", "--json").json
    assert (found["oov"], found["ppl_known"]) == (1, pytest.approx(math.exp((each[2] - sum(each)) / 4), rel=1e-5))


def test_raw_scores_are_named_and_only_for_nce(fit, cli):
    fit("head.name=nce", "trainer.max_steps=60", "data.mode=sentences")
    exact, raw = (
        [json.loads(line) for line in cli("score", "run", "valid.txt", "--format", "jsonl", *flag).out.splitlines()]
        for flag in ([], ["--unnormalised"])
    )
    scores = cli("eval", "run", "--json").json
    gap = sum(record["raw_score"] for record in raw) - sum(record["log_prob"] for record in exact)
    assert gap / scores["tokens"] == pytest.approx(scores["log_z_mean"], abs=1e-5)
    fit("trainer.max_steps=1", "run.dir=tree")
    assert "only an nce head" in cli("score", "tree", "valid.txt", "--unnormalised", status=2).err


@pytest.fixture
def nbest(fit):
    """Each list holds the reference and four corruptions of it, ranked by a noisy acoustic cost."""
    fit("trainer.max_steps=150", "data.mode=sentences")
    chance, tables = random.Random(0), {"references": [], "nbest": [], "acoustic": []}
    for number, line in enumerate(toy_text(40, seed=3).splitlines()):
        tables["references"].append(f"spk-{number} {line}")
        words, hypotheses = line.split(), [(chance.gauss(0, 1), line)]
        for place in chance.choices(range(len(words)), k=4):
            wrong = [*words[:place], words[place - 1], *words[place + 1 :]]
            hypotheses.append((chance.gauss(0.5, 1), " ".join(wrong)))
        for rank, (cost, text) in enumerate(sorted(hypotheses), 1):
            tables["nbest"].append(f"spk-{number}-{rank} {text}")
            tables["acoustic"].append(f"spk-{number}-{rank} {cost}")
    chance.shuffle(tables["acoustic"])
    for name, rows in tables.items():
        Path(name).write_text("\n".join(rows) + "\n")


def test_rescoring_lowers_the_error_rate_and_its_weights_can_be_reused(nbest, cli):
    cli("ngram", "train.txt", "--order", 2, "--out", "model.arpa")
    command = ["rescore", "run", "nbest", "--acoustic", "acoustic"]
    tuned = cli(*command, "--ngram", "model.arpa", "--references", "references")
    weights, report = tuned.err.splitlines()[-2:]
    before, after, oracle = (float(part.split()[-1].rstrip("%")) for part in report.split(": ")[1].split(","))
    assert before > 3 * after >= oracle == 0
    pairs = zip(tuned.out.split(), Path("references").read_text().split(), strict=True)
    assert after == round(100 * sum(a != b for a, b in pairs) / (len(tuned.out.split()) - 40), 2)
    Path("costs").write_text(cli("score", "model.arpa", "nbest", "--format", "kaldi").out)
    assert cli(*command, "--ngram-costs", "costs", *weights.split(": ")[1].split()).out == tuned.out
    firsts = [line.replace("-1 ", " ") for line in Path("nbest").read_text().splitlines()[::5]]
    assert cli(*command, "--network-weight", 0).out.splitlines() == firsts


def test_empty_hypotheses_and_references_count(fit, cli):
    fit("trainer.max_steps=1")
    Path("nbest").write_text("u-2\nu-1 a0\nv-1 b0 c0\n")
    Path("references").write_text("u\nv b0 d0\n")
    result = cli("rescore", "run", "nbest", "--references", "references", "--word-penalty", 100)
    assert result.out == "u\nv b0 c0\n" and "before 100.00%, after 50.00%, oracle 50.00%" in result.err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("nbest", "u-1 a\nu b", "nbest, line 2: expected 'UTTERANCE-N words'"),
        ("nbest", "u-1 a\nu-1 b", "nbest, line 2: 'u-1' is already on line 1"),
        ("nbest", "\n", "nbest is empty"),
        ("acoustic", "u-1 nan", "acoustic, line 1: expected 'UTTERANCE-N cost'"),
        ("acoustic", "u-2 1", "acoustic has no cost for 'u-1'"),
        ("references", "v a", "references has no reference for 'u'"),
    ],
)
def test_bad_tables_are_named_before_the_model_is_read(cli, name, content, message):
    for table, text in ({"nbest": "u-1 a", "acoustic": "u-1 2", "references": "u a"} | {name: content}).items():
        Path(table).write_text(text)
    arguments = ["no-run", "nbest", "--acoustic", "acoustic", "--references", "references"]
    assert message in cli("rescore", *arguments, status=2).err
