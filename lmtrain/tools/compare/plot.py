"""Perplexity against time."""

import math
from pathlib import Path

from lmtrain.errors import InputError
from lmtrain.files import atomic_write
from lmtrain.tools.compare.runs import Run, by_bytes, by_seed


def plot(runs: list[Run], path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"the plot's name must end in .png, .svg or .pdf, not {path.name}")
    from matplotlib.figure import Figure  # takes half a second
    from matplotlib.ticker import LogFormatter

    figure = Figure(figsize=(7, 4), layout="constrained")
    metric, title = ("val/bits_per_byte", "bits per byte") if by_bytes(runs) else ("val/ppl", "perplexity")
    axes = figure.add_subplot(xlabel="training seconds", ylabel=f"validation {title}")
    groups, firsts = by_seed(runs), []
    for color, group in enumerate(groups):
        for run in group:
            points = [(row["seconds"], row[metric]) for row in run.rows if metric in row] or [(math.nan, math.nan)]
            axes.plot(*zip(*points, strict=True), marker="o", color=f"C{color}")
        firsts.append(axes.lines[-len(group)])
    for label in axes.legend(firsts, [group[0].name for group in groups]).get_texts():
        label.set_parse_math(False)
    axes.set_xlim(left=0)
    if metric == "val/ppl":
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(LogFormatter())
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 1)))
    axes.grid(which="both", alpha=0.3)
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=150)
