"""The races' table and plot."""

import math
import statistics
from itertools import cycle
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.race.entries import RACES, Race
from benchmarks.race.runners import Result
from lmtrain.cli.compare.report import FORMATS

Results = dict[str, dict[str, list[Result]]]  # by race and entry, with one for each seed


def _mean(values: list[float], digits: int) -> str:
    spread = f" ± {statistics.stdev(values):.{digits}f}" if values[1:] else ""
    return f"{statistics.fmean(values):.{digits}f}{spread}"


def table(results: Results) -> str:
    rows = [["Race", "Entry", "Seeds", "Validation", "Test", "Seconds", "Size"]]
    for race, entries in results.items():
        for name, seeds in entries.items():
            tested = [each.test_ppl for each in seeds if each.test_ppl is not None]
            test = _mean(tested, 2) if tested else ""
            valid, seconds = _mean([each.ppl for each in seeds], 2), _mean([each.seconds for each in seeds], 0)
            rows.append([race, name, str(len(seeds)), valid, test, seconds, seeds[0].size])
    return FORMATS["markdown"](rows, 2)


def plot(results: Results, path: Path) -> None:
    """A panel for each race, and a line for each seed. Peers are grey."""
    columns = min(2, len(results))
    rows = -(-len(results) // columns)
    figure = Figure(figsize=(4.8 * columns, 3.1 * rows), layout="constrained")
    for place, (race, entries) in enumerate(results.items(), 1):
        axes = figure.add_subplot(rows, columns, place, xlabel="seconds from raw text", ylabel="validation perplexity")
        colors = {True: cycle(("0.25", "0.6")), False: cycle(("C0", "C1", "C2"))}
        for name, seeds in entries.items():
            color = next(colors[RACES[race].entries[name].is_peer])
            for seed, result in enumerate(seeds):
                label = name if seed == 0 else None
                axes.plot(*zip(*result.curve, strict=True), "o-", color=color, markersize=2.5, linewidth=1, label=label)
        axes.set_title(RACES[race].title, loc="left", fontsize=10)
        axes.set_xlim(left=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(fontsize=8, frameon=False)
    _save(figure, path)


def plot_against_published(race: Race, entries: dict[str, list[Result]], path: Path) -> None:
    """A point for each whole run, and a line for each published result."""
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="seconds from raw text", ylabel="test perplexity")
    for name, perplexity in race.published:
        axes.axhline(perplexity, color="0.45", linestyle="--", linewidth=1)
        label = f"published: {name}, {perplexity:g}"
        axes.annotate(
            label, (0, perplexity), (4, -11), axes.get_yaxis_transform(), "offset points", color="0.35", size=9
        )
    for name, seeds in entries.items():
        points = [(each.seconds, each.test_ppl or math.nan) for each in seeds]
        axes.plot(*zip(*points, strict=True), "o", color="C0")
        axes.annotate(name, points[0], (0, 8), textcoords="offset points", color="C0", ha="center", size=9)
    axes.set_title(race.title, loc="left", fontsize=11)
    axes.set_xticks([30, 90, 300, 1000, 3600], ["30", "90", "300", "1,000", "3,600"])
    axes.set_xlim(8, 9000)
    axes.margins(y=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "lmtrain"}):  # a small file that repeats
        figure.savefig(path, metadata={"Date": None, "Creator": None})
