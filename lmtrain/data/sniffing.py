"""The format of a file whose name doesn't give it. Whatever isn't plainly something else is text."""

import csv
import json
import os
import re
from pathlib import Path

from lmtrain.config.data import DataConfig

FIRST_LINES = 20

_PARQUET_MARK = b"PAR1"
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_NAME = re.compile(r"[A-Za-z_][\w.-]*|", re.ASCII)  # pandas leaves its index unnamed
_DELIMITERS = {"\t": "tsv", ",": "csv", ";": "csv", "|": "csv"}


def is_parquet(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        if file.read(len(_PARQUET_MARK)) != _PARQUET_MARK:
            return False
        file.seek(-len(_PARQUET_MARK), os.SEEK_END)
        return file.read() == _PARQUET_MARK


def format_of_lines(first: list[str], column: str) -> str:
    """By the first lines that aren't blank."""
    if _are_json_objects(first) or _begin_one_json_value(first):
        return "jsonl"
    if column != DataConfig.column and first[:1] in ([column], [f'"{column}"']):  # a table of one column
        return "csv"
    return next((form for mark, form in _DELIMITERS.items() if _are_a_table(first, mark, column)), "text")


def _are_json_objects(lines: list[str]) -> bool:
    """Most of them are enough, so that a damaged line is reported."""
    return 2 * sum(_JSON_START.match(line) is not None and _json_end(line) == "whole" for line in lines) > len(lines)


def _begin_one_json_value(lines: list[str]) -> bool:
    text = "\n".join(lines)
    return _JSON_START.match(text) is not None and _json_end(text) != "broken"


def _json_end(text: str) -> str:
    try:
        json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        return "open" if error.pos >= len(text.rstrip()) else "broken"
    except (ValueError, RecursionError):
        return "broken"
    return "whole"


def _are_a_table(lines: list[str], delimiter: str, column: str) -> bool:
    """A header, maybe under a title, and then mostly records of its width."""
    try:
        records = list(csv.reader((line[:10_000].replace("\r", " ") for line in lines), delimiter=delimiter))
    except csv.Error:
        return False
    for number, header in enumerate(records):
        below = records[number + 1 :]
        if len(header) < 2 or 2 * sum(len(record) == len(header) for record in below) <= len(below):
            continue
        names = [name.strip() for name in header]
        if column in names and (names == header or _are_names(names)):  # prose has spaces, and several words
            return True
        if number == 0 and _are_names(header) and all(len(record) == len(header) for record in below[:-1]):
            return len(below) > 2 and not any(map(_are_names, below))
    return False


def _are_names(fields: list[str]) -> bool:
    return sum(map(bool, fields)) > 1 and all(map(_NAME.fullmatch, fields))
