"""`lmtrain compare`: its table and its figure."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import yaml
from toy import metrics

from lmtrain.cli.compare.entries import entries_of
from lmtrain.cli.compare.figure import draw
from lmtrain.cli.compare.runs import read_runs
from lmtrain.config.loader import sized_config
from lmtrain.config.recipe import Hardware, TextSize
from lmtrain.config.request import read_request


def test_compare_shows_what_differs_and_keeps_text_as_text(fit, cli):
    names = ["=1+1", "_a|<b>$\\x$"]
    fit("trainer.max_steps=10", "trainer.val_every_steps=5", f"run.dir={names[0]}")
    fit("trainer.max_steps=10", "head.name=importance", "optim.lr=0.01", f"run.dir={names[1]}")
    with Path(names[0], "metrics.jsonl").open("a") as file:
        file.write('{"step": 15, "tok')
    result = cli("compare", *names, "--format", "csv", "--plot", "plot.svg")
    first, second = csv.DictReader(result.out.splitlines())
    assert list(first)[:4] == ["run", "head.name", "optim.lr", "best ppl"] and not result.err
    assert (first["run"], second["head.name"], second["rows/token"]) == ("'=1+1", "importance", "1025.0")
    assert float(second["best ppl"]) == pytest.approx(metrics(names[1], "val/ppl")[10], abs=0.005)
    assert "<!-- importance, lr=0.01 -->" in Path("plot.svg").read_text()
    assert r"| \_a\|\<b\>\$\\x\$ | importance | 0.01 |" in cli("compare", *names, "--format", "markdown").out
    assert len({len(line) for line in cli("compare", *names).out.splitlines()}) == 1


def test_compare_warns_when_perplexities_mean_different_things(fit, cli):
    fit("trainer.max_steps=1")
    fit("trainer.max_steps=1", "vocab.max_size=30", "run.dir=small")
    fit("trainer.max_steps=1", "data.valid=train.txt", "head.name=ranking", "run.dir=other")
    error = cli("compare", "run", "small", "other").err
    assert "small and run have different vocabularies" in error and "other is uncalibrated" in error
    assert "other and run have different validation texts" in error
    assert "not a run folder" in cli("compare", "run", "cache", status=2).err


def test_compare_makes_one_row_of_seeds_for_a_paper(fit, cli):
    Path("test.txt").write_text("a0 b1 c0\n")
    keys = ["data.test=test.txt", "trainer.val_every_steps=5", "head.tree=huffman"]
    seeds = ["[a]_50%&#", "b", "c"]
    for seed, name in enumerate(seeds):
        fit(*keys, "trainer.max_steps=20", f"run.seed={seed}", f"run.dir={name}")
    fit(*keys, "trainer.max_steps=20", "encoder.dim=8", "run.dir=\\input{x}--~^")
    best = [min(metrics(name, "val/ppl").values()) for name in seeds]
    tests = [cli("eval", f"{name}/best.ckpt", "--split", "test", "--json").json["ppl"] for name in seeds]
    arguments = "compare", *seeds, "\\input{x}--~^", "--target", "1000", "--target", str(sorted(best)[1])
    result = cli(*arguments, "--test", "--format", "csv")
    together, alone = csv.DictReader(result.out.splitlines())
    assert (together["seeds"], alone["seeds"], alone["best ppl sd"]) == ("3", "1", "") and "warning" not in result.err
    expected = {"best ppl": np.mean(best), "best ppl sd": np.std(best, ddof=1), "test ppl": np.mean(tests)}
    assert {name: float(together[name]) for name in expected} == pytest.approx(expected, abs=0.005)
    first_validations = [metrics(name, "seconds")[5] for name in seeds]
    assert float(together["seconds to 1000"]) == pytest.approx(np.mean(first_validations), abs=0.05)
    assert together[f"seconds to {sorted(best)[1]:g}"] == ""  # one seed never got there
    assert int(together["parameters"]) == 62 * 16 + 2 * 4 * 16 * 17 + 61 * 17
    latex = cli(*arguments, "--format", "latex").out
    assert rf"dim=16 & 16 & 3 & {np.mean(best):.2f} $\pm$ {np.std(best, ddof=1):.2f} &" in latex
    assert r"\textbackslash{}input\{x\}-{}-\textasciitilde{}\textasciicircum{} & 8" in latex
    assert r"{[}a{]}\_50\%\&\# &" in cli("compare", seeds[0], "--format", "latex").out
    rows = Path("c/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("c/metrics.jsonl").write_text("".join(rows[:2]))
    assert "trained for another length" in cli("compare", *seeds).err


def test_compare_counts_up_to_the_best_validation_and_shows_the_chosen_columns(fit, cli):
    fit("trainer.max_steps=1")
    rows = [
        {"step": 5, "tokens": 50, "seconds": 2.0, "train/grad_norm": 0.25},
        {"step": 5, "tokens": 50, "seconds": 2.0, "val/ppl": 20.0, "val/nll": 3.0},
        {"step": 9, "tokens": 90, "seconds": 4.5, "val/ppl": 55.0, "val/nll": 4.0, "train/grad_norm": 7.0},
    ]
    Path("run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    columns = "best ppl, steps,seconds,checkpoint.keep,train/grad_norm"
    table = cli("compare", "run", "--format", "csv", "--columns", columns).out
    assert table.splitlines() == [
        "run,checkpoint.keep,best ppl,steps,seconds,train/grad_norm",
        "run,2,20.00,5,2.0,0.2500",
    ]
    assert "'seconds'" in cli("compare", "run", "--columns", "secunds", status=2).err


def write_run(folder, *keys, ppl=(90, 80), seconds=(1, 2), steps=(10, 20), **logged):
    """A run's folder with the recipe's config and the given validations, but no model."""
    request = read_request(None, ["data.train=train.txt", f"wandb.name={len(folder)}", *keys])
    config = sized_config(request, TextSize(200_000, 10**6, 5000), Hardware(False, 1 << 33))
    facts = {"format": "lmtrain-run", "version": 3, "vocabulary": "v", "validation": "v", "parameters": 1000}
    rows = [
        {"step": step, "tokens": 8 * step, "seconds": time, "val/ppl": score, "val/nll": math.log(score)} | logged
        for step, time, score in zip(steps, seconds, ppl, strict=False)
    ]
    Path(folder).mkdir(parents=True)
    Path(folder, "run.json").write_text(json.dumps(facts))
    Path(folder, "config.yaml").write_text(yaml.safe_dump(config.to_dict()))
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def labels(folder):
    return [entry.label for entry in entries_of(read_runs([Path(folder)]))]


def axes_of(folder, axis):
    return draw(entries_of(read_runs([Path(folder)])), axis).axes[0]


def test_entries_are_named_by_what_the_user_varied():
    for index, keys in enumerate(["encoder.name=transformer head.name=importance", "", "encoder.dim=512"]):
        write_run(f"derived/{index}", *keys.split())
    assert labels("derived") == ["lstm, dim=128, hsm", "lstm, dim=512, hsm", "transformer, dim=128, importance"]
    for dim, rate in ((128, 0.001), (64, 0.002)):
        write_run(f"chosen/{dim}", f"encoder.dim={dim}", f"optim.lr={rate}")
    assert labels("chosen") == ["dim=64, lr=0.002", "dim=128, lr=0.001"]


def test_best_averages_seeds_passes_over_diverged_trials_and_reports_the_edge(cli, monkeypatch):
    scores = {
        "hsm": {1: (70, 100), 2: (80, 82), 4: (60, None)},
        "softmax": {1: (90, 92), 2: (95, 97), 4: (50, 50)},
    }
    for head, by_rate in scores.items():
        for rate, by_seed in by_rate.items():
            for seed, ppl in enumerate(by_seed):
                keys = f"head.name={head}", f"optim.lr={rate}e-3", f"run.seed={seed}"
                write_run(f"grid/{head}{rate}{seed}", *keys, ppl=[ppl or math.nan])
    Path("grid/softmax41/trial.json").write_text('{"state": "diverged"}')
    Path("grid/waiting").mkdir()
    result = cli("compare", *sorted(Path("grid").iterdir()))
    assert len(result.out.splitlines()) == 7 and "nan" not in result.out and "grid/" not in result.out
    assert all(text in result.err for text in ("waiting is left out", "hsm41 has no validation", "softmax41 diverged"))

    monkeypatch.setattr("lmtrain.inference.ensemble.best_on_test", lambda folder: 200 - int(folder.name[-2:]))
    result = cli("compare", "grid", "--best", "optim.lr", "--test", "--columns", "best ppl,test ppl")
    assert [" ".join(line.split()) for line in result.out.splitlines()] == [
        "head.name optim.lr seeds best ppl test ppl",
        "hsm 0.002 2 81.00 ± 1.41 179.50 ± 0.71",
        "softmax 0.001 2 91.00 ± 1.41 189.50 ± 0.71",
    ]
    assert result.err.count("edge") == 1 and "for softmax, the best optim.lr, 0.001, is at the edge" in result.err
    assert "'optim.lr'" in cli("compare", "grid", "--best", "optim.rl", status=2).err
    assert "averaged" in cli("compare", "grid", "--best", "run.seed", status=2).err


def test_any_metric_has_a_deviation_and_digits_that_suit_it(cli):
    for seed in (1, 2):
        write_run(f"grid/{seed}", f"run.seed={seed}", flops=seed * 1e15, **{"a/small": seed * 1e-6, "a/b": seed / 4})
    arguments = "compare", "grid", "--columns", "flops,a/small,a/b"
    assert cli(*arguments).out.endswith("1.500e+15 ± 7.1e+14  1.500e-06 ± 7.1e-07  0.3750 ± 0.1768\n")
    assert r"$1.500 \times 10^{15}$ $\pm$" in cli(*arguments, "--format", "latex").out
    assert "run,seeds,flops,flops sd,a/small,a/small sd," in cli(*arguments, "--format", "csv").out


@pytest.mark.parametrize(
    ("steps", "axis", "expected"),
    [
        ((10, 20), "seconds", [[1.5, 95], [3.5, 75]]),
        ((10, 40), "seconds", [[2, 92.5], [3, 82.5]]),
        ((10, 40), "parameters", [[1000, 75]]),
    ],
)
def test_seeds_validated_at_different_times_give_a_mean_and_a_band(steps, axis, expected):
    write_run("grid/a", ppl=(90, 80), seconds=(1, 3))
    write_run("grid/b", "run.seed=1", ppl=(100, 70), seconds=(2, 4), steps=steps)
    axes = axes_of("grid", axis)
    assert [line.get_xydata().tolist() for line in axes.lines] == [expected] and len(axes.collections) == 1


def test_figure_fits_a_column_and_keeps_text_as_text(cli):
    for name in ("_$\\x$", "b" * 90):
        write_run(name, flops=1e9)
    for name in ("plot.pdf", "plot.svg"):
        cli("compare", ".", "--plot", name, "--x", "flops")
    pdf = Path("plot.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/MediaBox [ 0 0 234 " in pdf
    assert "<!-- _$\\x$ -->" in Path("plot.svg").read_text()
    write_run("older")
    assert "older, since earlier releases" in cli("compare", ".", "--plot", "a.pdf", "--x", "flops", status=2).err
    assert "needs --plot" in cli("compare", ".", "--x", "tokens", status=2).err
