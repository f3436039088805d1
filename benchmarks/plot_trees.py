"""Draws the plot of trees in docs/benchmarks.md from that page's own table. Run it in a checkout."""

from itertools import groupby
from pathlib import Path
from typing import cast

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path("docs")


def table(first_column: str) -> list[dict[str, str]]:
    blocks = (DOCS / "benchmarks.md").read_text().split("\n\n")
    (block,) = (block for block in blocks if block.startswith(f"| {first_column} |"))
    header, _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in block.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def new_axes(title: str, across: str) -> Axes:
    axes = Figure(figsize=(7, 3.2), layout="constrained").add_subplot(xlabel=across, ylabel="validation perplexity")
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def label(axes: Axes, text: str, point: tuple[float, float], color: str) -> None:
    axes.annotate(text, point, xytext=(6, 3), textcoords="offset points", color=color, fontsize=9)


def against_rows() -> Axes:
    axes = new_axes("Trees on GCIDE, under one small LSTM", "rows read for a token")
    for tree, rows in groupby(table("Tree"), key=lambda row: row["Tree"]):
        points = [(float(row["Rows a token"]), float(row["Perplexity"])) for row in rows]
        color = "C0" if tree.startswith("learned") else "0.35"
        axes.plot(*zip(*points, strict=True), "o-", color=color)
        label(axes, tree, max(points), color)
    axes.margins(y=0.1)
    axes.set(xscale="log", xlim=(7, 1000))
    axes.xaxis.set_major_formatter("{x:g}")
    return axes


def main() -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lmtrain"})  # small files that repeat exactly
    cast(Figure, against_rows().figure).savefig(DOCS / "trees.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
