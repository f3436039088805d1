"""The text column of a CSV or TSV file."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator

from lmtrain.data.rows import on_joining
from lmtrain.runtime.errors import InputError, unknown

_DELIMITERS = {"csv": ",;\t|", "tsv": "\t"}  # spreadsheets save "CSV" with the delimiter of their locale
_WHOLE_LINES = "read whole lines with data.format=text, or --data-format text"
_MOST_TITLE_LINES = 20
_MOST_FIELD_CHARACTERS = 2**31 - 1


def table_column(lines: Iterator[str], form: str, column: str, origin: object) -> Iterator[str]:
    csv.field_size_limit(_MOST_FIELD_CHARACTERS)
    first = list(itertools.islice(lines, _MOST_TITLE_LINES))
    if not any(map(str.strip, first)):
        return
    skipped, delimiter, header, place = _find_header(first, form, column, origin)
    records = _Records(itertools.chain(first[skipped:], lines), skipped, delimiter, len(header), origin)
    for number, fields in records:
        if fields == header or not any(map(str.strip, fields)):  # a header repeats where files were joined
            continue
        if len(fields) <= place or any(map(str.strip, fields[len(header) :])):
            raise InputError(
                f"{origin}, line {number}: there are {len(fields)} fields, but the header has {len(header)}. "
                f"Quote fields that hold {delimiter!r}, or {_WHOLE_LINES}"
            )
        yield fields[place]


def _find_header(lines: list[str], form: str, column: str, origin: object) -> tuple[int, str, list[str], int]:
    """(its line number, the delimiter, its fields, the column's place). Title lines may come before it."""
    widest: list[str] = []
    for (number, line), delimiter in itertools.product(enumerate(lines, 1), _DELIMITERS[form]):
        fields = next(csv.reader([line.replace("\r", " ")], delimiter=delimiter, skipinitialspace=True), [])
        names, wanted = [field.strip() for field in fields], column.strip()
        widest = max(widest, names, key=len)
        if wanted not in names:
            names, wanted = [name.casefold() for name in names], wanted.casefold()
        if names.count(wanted) > 1:
            raise InputError(f"{origin}, line {number}: two columns are named '{column}'. Rename one")
        if wanted in names:
            return number, delimiter, fields, names.index(wanted)
    raise InputError(
        f"{origin}, line 1: {unknown('data.column', column, (name[:40] for name in widest))}. "
        f"If the file has no header, add one, or {_WHOLE_LINES}{on_joining(widest)}"
    )


class _Records:
    """Yields (line number, fields). Many TSV files don't quote, so there a quote that doesn't parse is text."""

    def __init__(self, lines: Iterator[str], number: int, delimiter: str, width: int, origin: object) -> None:
        self._lines, self._number, self._delimiter, self._width, self._origin = lines, number, delimiter, width, origin
        self._put_back: deque[str] = deque()

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        while (line := self._next_line()) is not None:
            fields, lines = self._quoted(line) if '"' in line else (line.split(self._delimiter), 1)
            yield self._number + 1, fields
            self._number += lines

    def _next_line(self) -> str | None:
        return self._put_back.popleft() if self._put_back else next(self._lines, None)

    def _quoted(self, line: str) -> tuple[list[str], int]:
        taken: list[str] = []

        def feed() -> Iterator[str]:
            for each in itertools.chain([line], iter(self._next_line, None)):
                taken.append(each)
                yield each.replace("\r", " ") + "\n"

        is_tsv, literal = self._delimiter == "\t", line.split(self._delimiter)
        try:
            fields = next(csv.reader(feed(), delimiter=self._delimiter, strict=True, skipinitialspace=not is_tsv))
            swallowed_rows = taken[1:] and len(literal) == self._width and "\t" in "".join(fields)
            if not is_tsv or (len(fields) == self._width and not swallowed_rows):
                return fields, len(taken)
        except csv.Error as error:
            if not is_tsv:
                raise InputError(
                    f"{self._origin}, line {self._number + 1}: a quoted field is malformed ({error}). "
                    f"Double the quotes within a field, or {_WHOLE_LINES}"
                ) from error
        self._put_back.extendleft(reversed(taken[1:]))
        return literal, 1
