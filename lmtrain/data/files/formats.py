"""The rows of one local file: its lines, or one column of JSON, JSONL, CSV, TSV or parquet."""

import csv
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lmtrain.config.data import DataConfig
from lmtrain.data.files.lines import is_undecoded, line_blocks, wrong_encoding
from lmtrain.data.files.not_text import refuse_token_ids
from lmtrain.data.files.tables import distinct_names, table_column
from lmtrain.data.rows import Decode, ReadError, as_text, encodable, is_token_ids, missing_column
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import COMPRESSIONS

_BATCH_ROWS = 2000
_JSON = dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl")
_FORMATS = _JSON | {".txt": "text", ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
DECODER = json.JSONDecoder(strict=False)  # some writers leave tabs unescaped
_EXPECTED = "expected one JSON object a line, or one array of them"
_WHOLE_LINES = "If it is plain text, set data.format=text, or --data-format text"

FIRST_LINES = 20

_PARQUET_MARK = b"PAR1"
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_NAME = re.compile(r"[A-Za-z_][\w.-]*|", re.ASCII)  # pandas leaves its index unnamed
_DELIMITERS = {"\t": "tsv", ",": "csv", ";": "csv", "|": "csv"}


#: A row's place, its value or else the InputError that says why it has none, and its line if it is JSONL.
Record = tuple[str, Any, str]


def named_format(path: Path) -> str | None:
    """The format that the file's suffix names."""
    suffixes = [suffix for suffix in map(str.lower, path.suffixes) if suffix[1:] not in COMPRESSIONS]
    if len(suffixes) > 1 and suffixes[-2] in _JSON:  # shards such as rows.jsonl.003
        return "jsonl"
    return _FORMATS.get(suffixes[-1]) if suffixes else None


def read_rows(
    path: Path | None,
    form: str | None,
    column: str,
    encoding: str,
    *,
    cleans: bool = True,
    checks: bool = True,
    decode: Decode | None = None,
) -> Iterator[list[str]]:
    """The rows of `path`, or of standard input. Without a `form`, the suffix gives the format, or else the content."""
    origin = path or "standard input"
    form = form or trusted_format(path, column)
    if form == "parquet" or (form is None and path and is_parquet(path)):
        return (column_rows(batch[column], column, path, decode) for batch in parquet_batches(path, column))
    blocks = line_blocks(path, encoding, cleans=cleans, checks=checks)
    if form is None:
        first, blocks = first_lines(blocks)
        form = format_of_lines(first, column)
    if form == "text":
        return blocks
    if form == "jsonl":
        rows = _texts(json_records(blocks, column, encoding, origin), column, cleans, decode)
    else:
        rows = table_column(itertools.chain.from_iterable(blocks), form, column, origin)
    return iter(lambda: list(itertools.islice(rows, _BATCH_ROWS)), [])


def trusted_format(path: Path | None, column: str) -> str | None:
    """The format that the suffix names. With a `column` set, .txt names none, since spreadsheets save tables so."""
    form = named_format(path) if path else None
    return None if form == "text" and column != DataConfig.column else form


def first_lines(blocks: Iterator[list[str]]) -> tuple[list[str], Iterator[list[str]]]:
    """Peeks at the first lines that aren't blank. Returns them, and an iterator over all the blocks."""
    read = []
    first = list[str]()
    while len(first) < FIRST_LINES and (block := next(blocks, None)) is not None:
        read.append(block)
        first += itertools.islice(filter(str.strip, block), FIRST_LINES - len(first))
    return first, itertools.chain(read, blocks)


def column_rows(values: Iterable[Any], column: str, origin: object, decode: Decode | None) -> list[str]:
    rows = []
    for value in values:
        if isinstance(value, str):
            rows.append(value)
        elif decode and is_token_ids(value):
            rows += decode(value, column, origin)
        else:
            rows.append(text_of({column: value}, column, str(origin)))
    return rows


def _texts(records: Iterator[Record], column: str, cleans: bool, decode: Decode | None) -> Iterator[str]:
    has_warned = False
    for place, value, written in records:
        if decode and isinstance(value, dict) and is_token_ids(value.get(column)):
            yield from decode(value[column], column, place)
            continue
        text = text_of(value, column, place)
        has_escapes = not written or "\\u" in written
        cleaned = encodable(text).replace("\0", " ") if cleans and has_escapes else text
        if cleaned != text:
            if not has_warned:
                say(f"warning: {place}: a \\u escape is NUL or half of a surrogate pair, and is replaced")
            text = cleaned
            has_warned = True
        yield text


def text_of(record: Any, column: str, place: str) -> str:
    if not isinstance(record, dict):
        raise record if isinstance(record, InputError) else InputError(f"{place}: {_EXPECTED}. {_WHOLE_LINES}")
    text = record.get(column)
    if isinstance(text, str):
        return text
    refuse_token_ids(record, column, place)
    if column not in record:
        raise missing_column(column, record, place)
    return as_text(record[column], column, place)


def json_records(blocks: Iterator[list[str]], column: str, encoding: str, origin: object) -> Iterator[Record]:
    """One for each line, or for each item of one array."""
    first, blocks = first_lines(blocks)
    lines = itertools.chain.from_iterable(blocks)
    name = str(origin)
    if first and first[0].lstrip().startswith("[") and not are_json_objects(first[1:]):
        whole = "\n".join(lines)
        if is_undecoded(whole):
            raise wrong_encoding(name, encoding)
        for number, item in enumerate(_decoded(whole, name, 1), 1):
            yield f"{name}, item {number}", {column: item} if isinstance(item, str) else item, ""
        return
    for number, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        place = f"{name}, line {number}"
        try:
            value = wrong_encoding(place, encoding) if is_undecoded(line) else _decoded(line, name, number)
        except InputError as failure:
            value = failure
        yield place, value, line


def _decoded(text: str, origin: object, first_line: int) -> Any:
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        problem = getattr(error, "msg", error)
        raise InputError(f"{origin}, line {line}: {_EXPECTED} ({problem}). {_WHOLE_LINES}") from error


def parquet_batches(path: Path | None, column: str, *, every_column: bool = False) -> Iterator[dict[str, list[Any]]]:
    import pyarrow.parquet  # takes a tenth of a second

    if path is None:
        raise InputError("parquet can't be read from standard input: name the file")
    if not path.stat().st_size:
        return
    try:
        with path.open("rb") as file, pyarrow.parquet.ParquetFile(file) as table:
            names = table.schema_arrow.names
            if column not in names:
                for first in itertools.islice(table.iter_batches(1), 1):
                    refuse_token_ids(first.to_pylist()[0], column, path)
                raise missing_column(column, names, path)
            for batch in table.iter_batches(_BATCH_ROWS, columns=None if every_column else [column], use_threads=False):
                yield batch.rename_columns(distinct_names(batch.schema.names)).to_pydict()
    except (OSError, pyarrow.ArrowException, UnicodeError) as error:
        kind = ReadError if getattr(error, "errno", None) else InputError
        raise kind(f"cannot read {path} as parquet: {error}") from error


def is_parquet(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        if file.read(len(_PARQUET_MARK)) != _PARQUET_MARK:
            return False
        file.seek(-len(_PARQUET_MARK), os.SEEK_END)
        return file.read() == _PARQUET_MARK


def format_of_lines(first: list[str], column: str) -> str:
    """Guesses a file's format from its first lines that aren't blank. If in doubt, it is plain text."""
    if are_json_objects(first) or _begin_one_json_value(first):
        return "jsonl"
    if column != DataConfig.column and first[:1] in ([column], [f'"{column}"']):  # a table of one column
        return "csv"
    return next((form for mark, form in _DELIMITERS.items() if _are_a_table(first, mark, column)), "text")


def are_json_objects(lines: list[str]) -> bool:
    """Whether most lines are JSON objects. A damaged line is then reported, and not read as plain text."""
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
    """Whether the lines are a header, maybe under a title, and then mostly records of its width."""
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
