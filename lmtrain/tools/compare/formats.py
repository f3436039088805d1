"""Rows of cells as text. The first row is the header, the first `texts` columns hold text, and the rest numbers."""

import csv
import io
import re

Rows = list[list[str]]

_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[+-]?\d+)?")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # at a row's start they would belong to the \\ before
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
)


def _plain(rows: Rows, texts: int) -> str:
    rows = _printable(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if index < texts else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)) for row in rows)


def _markdown(rows: Rows, texts: int) -> str:
    rows = [[re.sub(r"[\\`*_|<>\[\]&~$]", r"\\\g<0>", cell) for cell in row] for row in _printable(rows)]
    rows.insert(1, ["---"] * texts + ["---:"] * (len(rows[0]) - texts))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _csv(rows: Rows, texts: int) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([map(_never_a_formula, row) for row in rows])
    return text.getvalue().removesuffix("\n")


def _latex(rows: Rows, texts: int) -> str:
    """It needs no package. Hyphens are kept from joining into dashes."""
    escaped = ((re.sub("-(?=-)", "-{}", cell.translate(_LATEX)) for cell in row) for row in _printable(rows))
    header, *body = (" & ".join(row) + r" \\" for row in escaped)
    columns = "l" * texts + "r" * (len(rows[0]) - texts)
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    )


def _printable(rows: Rows) -> Rows:
    return [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]


def _never_a_formula(cell: str) -> str:
    return f"'{cell}" if cell.lstrip().startswith(tuple("=+-@")) and not _NUMBER.fullmatch(cell) else cell


FORMATS = {"table": _plain, "markdown": _markdown, "csv": _csv, "latex": _latex}
