"""Refusing archives, documents, databases and token ids, which would otherwise be read as noise."""

import re
from typing import Any

from lmtrain.data.rows import is_token_ids
from lmtrain.runtime.errors import InputError

_READABLE = "lmtrain reads plain text, JSON, JSONL, CSV, TSV and parquet"
_UNPACK = "Unpack it, and name the text files in it"
_EXTRACT = "Save its text in one of those formats"
_DECODE = (
    "Give the text that any token ids were made from. "
    "Training also takes lists of ids, with their column in data.column and their tokenizer in vocab.tokenizer"
)
#: How a file starts once it is decompressed, what it is, and what the user can do.
_KINDS = [
    (rb"(?s).{257}ustar( {2})?\0", "a tar archive", _UNPACK),
    (rb"PK\x03\x04", "a zip archive, as .docx, .xlsx, .epub, .npz and .pt files also are", f"{_EXTRACT}, or unpack it"),
    (rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07|\x04\x22\x4d\x18", "a 7z, RAR or LZ4 archive", _UNPACK),
    (rb"\x1f\x8b\x08|\xfd7zXZ\0|\x28\xb5\x2f\xfd|BZh\d1AY&SY", "compressed twice", _UNPACK),
    (rb"WARC/\d\.\d+\r?\nWARC-", "a WARC or WET crawl, with headers around its pages", f"{_EXTRACT}, as with warcio"),
    (rb"%PDF-\d\.\d\s*[\r\n%]", "a PDF document", f"{_EXTRACT}, as with pdftotext"),
    (rb"\xd0\xcf\x11\xe0\xa1\xb1|\{\\rtf1", "an Office or RTF document", _EXTRACT),
    (rb"SQLite format 3\0", "an SQLite database", _EXTRACT),
    (rb"ARROW1\0\0|\xff{4}(?s:..)\0\0", "an Arrow file", f"{_EXTRACT}, or give its dataset's folder as data.dataset"),
    (rb"PAR1\x15", "parquet that is compressed or piped", "Name the .parquet file itself"),
    (rb"\x80(\x02[\](}cX]|\x03[\](}cX]|[\x04\x05]\x95)", "a Python pickle", _EXTRACT),
    (rb"\x93NUMPY|\x89HDF\r\n|MMIDIDX\0", "an array of numbers", _DECODE),
]
_CHECKED_BYTES = 4096
_CONTROL_BYTE = re.compile(rb"[\x01-\x07\x10-\x19]")  # not those that terminals and 7-bit encodings use
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_FEWEST_CONTROL_BYTES = 4
_MOST_ODD_SHARE = 0.02
_LEAST_SPACE_SHARE = 0.005


def require_text(start: bytes, encoding: str, origin: object) -> None:
    """Refuses a file whose first bytes show that it isn't text in this encoding."""
    start = start[:_CHECKED_BYTES]
    for signature, kind, advice in _KINDS:
        if re.match(signature, start):
            raise _not_text(origin, f"is {kind}", advice)
    if not _is_noise(start, encoding):
        return
    for wide in _WIDE_ENCODINGS:
        text = start.decode(wide, "replace")
        if _is_prose(text) and _has_spacing(text):
            raise InputError(f"{origin} seems to be {wide}, not {encoding}. Set data.encoding, or --encoding, to that")
    raise _not_text(origin, "holds binary data, such as token ids", _DECODE)


def refuse_token_ids(record: dict[str, Any], column: str, origin: object) -> None:
    """Refuses a row that has token ids in place of text, in its `column` or, if it lacks that, in another."""
    fields = {column: record[column]} if column in record else record
    if any(isinstance(value, str) for value in fields.values()):
        return
    for name, value in fields.items():
        if is_token_ids(value) and value:
            raise _not_text(origin, f"has token ids in '{name}'", _DECODE)


def _not_text(origin: object, problem: str, advice: str) -> InputError:
    return InputError(f"{origin} {problem}. {_READABLE}. {advice}")


def _is_noise(start: bytes, encoding: str) -> bool:
    """Whether it has control bytes, and is no text in this encoding."""
    if len(_CONTROL_BYTE.findall(start)) < _FEWEST_CONTROL_BYTES:
        return False
    if b"\0" not in start and "\ufffd" not in start.decode(errors="replace")[:-1]:
        return False
    return not _is_prose(start.decode(encoding, "replace"))


def _has_spacing(text: str) -> bool:
    """Read as UTF-16, token ids may be all letters, but they seldom give spaces or line ends."""
    return text.startswith("\ufeff") or text.count(" ") + text.count("\n") > _LEAST_SPACE_SHARE * len(text)


def _is_prose(text: str) -> bool:
    text = text.replace("\0", "")
    odd = sum(each == "\ufffd" or not (each.isprintable() or each in "\t\n\r\xa0\u3000") for each in text)
    return odd <= 1 + _MOST_ODD_SHARE * len(text)
