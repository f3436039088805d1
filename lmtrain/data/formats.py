"""The rows of one local file: its lines, or one column of JSON, JSONL, CSV, TSV or parquet."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmtrain.config.data import DataConfig
from lmtrain.console import say
from lmtrain.data.lines import line_blocks
from lmtrain.data.rows import ReadError, as_text, encodable, missing_column
from lmtrain.data.sniffing import FIRST_LINES, format_of_lines, is_parquet
from lmtrain.data.tables import table_column
from lmtrain.errors import InputError
from lmtrain.files import COMPRESSIONS

_BATCH_ROWS = 2000
_JSON = dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl")
_FORMATS = _JSON | {".txt": "text", ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
_DECODER = json.JSONDecoder(strict=False)  # some writers leave tabs unescaped
_EXPECTED = "expected one JSON object a line, or one array of them"
_WHOLE_LINES = "If it is plain text, set data.format=text, or --data-format text"


def named_format(path: Path) -> str | None:
    """The format that the file's suffix names."""
    suffixes = [suffix for suffix in map(str.lower, path.suffixes) if suffix[1:] not in COMPRESSIONS]
    if len(suffixes) > 1 and suffixes[-2] in _JSON:  # shards such as rows.jsonl.003
        return "jsonl"
    return _FORMATS.get(suffixes[-1]) if suffixes else None


def read_rows(
    path: Path | None, form: str | None, column: str, encoding: str, *, cleans: bool = True
) -> Iterator[list[str]]:
    """Without a `path`, of standard input. Without a `form`, the suffix gives it, or else the content."""
    origin = path or "standard input"
    form = form or _trusted_format(path, column)
    if form == "parquet" or (form is None and path and is_parquet(path)):
        return _parquet(path, column)
    blocks = line_blocks(path, encoding, cleans=cleans)
    if form is None:
        first, blocks = _first_lines(blocks)
        form = format_of_lines(first, column)
    if form == "text":
        return blocks
    lines = itertools.chain.from_iterable(blocks)
    rows = _json(lines, column, origin, cleans) if form == "jsonl" else table_column(lines, form, column, origin)
    return iter(lambda: list(itertools.islice(rows, _BATCH_ROWS)), [])


def _trusted_format(path: Path | None, column: str) -> str | None:
    """Spreadsheets save tables as .txt, so that suffix settles nothing once a column is asked for."""
    form = named_format(path) if path else None
    return None if form == "text" and column != DataConfig.column else form


def _first_lines(blocks: Iterator[list[str]]) -> tuple[list[str], Iterator[list[str]]]:
    """Those that aren't blank, and all the blocks again."""
    read, first = [], list[str]()
    while len(first) < FIRST_LINES and (block := next(blocks, None)) is not None:
        read.append(block)
        first += itertools.islice(filter(str.strip, block), FIRST_LINES - len(first))
    return first, itertools.chain(read, blocks)


def _json(lines: Iterator[str], column: str, origin: object, cleans: bool) -> Iterator[str]:
    has_warned = False
    for place, record, has_escapes in _json_records(lines, column, origin):
        if not isinstance(record, dict):
            raise InputError(f"{place}: {_EXPECTED}. {_WHOLE_LINES}")
        if column not in record:
            raise missing_column(column, record, place)
        text = as_text(record[column], column, place)
        if cleans and has_escapes and (whole := encodable(text).replace("\0", " ")) != text:
            if not has_warned:
                say(f"warning: {place}: an escape gives no character of text, and is replaced")
            text, has_warned = whole, True
        yield text


def _json_records(lines: Iterator[str], column: str, origin: object) -> Iterator[tuple[str, Any, bool]]:
    """(its place, its value, whether it may hold a \\u escape) for each line, or each item of one array."""
    is_first = True
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if is_first and line.lstrip().startswith("["):
            for index, item in enumerate(_decoded("\n".join([line, *lines]), origin, number), 1):
                yield f"{origin}, item {index}", {column: item} if isinstance(item, str) else item, True
            return
        is_first = False
        yield f"{origin}, line {number}", _decoded(line, origin, number), "\\u" in line


def _decoded(text: str, origin: object, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        problem = getattr(error, "msg", error)
        raise InputError(f"{origin}, line {line}: {_EXPECTED} ({problem}). {_WHOLE_LINES}") from error


def _parquet(path: Path | None, column: str) -> Iterator[list[str]]:
    import pyarrow.parquet  # takes a tenth of a second

    if path is None:
        raise InputError("parquet can't be read from standard input: name the file")
    if not path.stat().st_size:
        return
    try:
        with path.open("rb") as file, pyarrow.parquet.ParquetFile(file) as table:
            if column not in table.schema_arrow.names:
                raise missing_column(column, table.schema_arrow.names, path)
            for batch in table.iter_batches(_BATCH_ROWS, columns=[column], use_threads=False):
                yield [as_text(value, column, path) for value in batch[column].to_pylist()]
    except (OSError, pyarrow.ArrowException, UnicodeError) as error:
        kind = ReadError if getattr(error, "errno", None) else InputError
        raise kind(f"cannot read {path} as parquet: {error}") from error
