"""Kaldi's text tables, in which a line is an id and its value: hypotheses, costs and references."""

from collections.abc import Container, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from lmtrain.data.lines import line_blocks
from lmtrain.errors import InputError
from lmtrain.scoring.lines import split_id


class Row(NamedTuple):
    line: int
    name: str
    text: str


def numbered_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    return enumerate(chain.from_iterable(line_blocks(path, encoding)), 1)


def read_rows(path: Path, encoding: str) -> list[Row]:
    rows = [Row(number, *split_id(line)) for number, line in numbered_lines(path, encoding) if line.strip()]
    if not rows:
        raise InputError(f"{path} is empty")
    return rows


def by_id(rows: Iterable[Row], path: Path) -> dict[str, Row]:
    table: dict[str, Row] = {}
    for row in rows:
        if table.setdefault(row.name, row) is not row:
            raise InputError(f"{path}, line {row.line}: {row.name!r} is already on line {table[row.name].line}")
    return table


def require_all(names: Iterable[str], table: Container[str], path: Path, what: str) -> None:
    if missing := [name for name in names if name not in table]:
        raise InputError(f"{path} has no {what} for {some(missing)}")


def some(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1:,} more" if names[1:] else "")
