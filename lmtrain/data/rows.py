"""The `Source` protocol, which gives a text as lists of rows, and the cleaning and errors that all sources share."""

import re
from collections.abc import Callable, Collection, Generator
from functools import partial
from typing import Any, Protocol

import numpy as np

from lmtrain.runtime.errors import InputError, unknown

RETRY_SECONDS = (1, 2, 4, 8, 15, 30, 60, 120)  # between attempts after a ReadError

#: For each way of dropping `<s>` and `</s>` from a row, the patterns and their replacements.
MARKERS = {
    "any": [(r"\A\s*<s>(?:\s|\Z)", ""), (r"(?:\A|\s)(?:</s>|<eos>)\s*\Z", "")],
    "pair": [(r"(?s)\A\s*<s>(?:\s(.*))?\s</s>\s*\Z", r"\1")],
    "none": [],
}
_CHAT_COLUMNS = {"messages": "content", "conversation": "content", "conversations": "value"}
_PROMPT_COLUMNS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "input", "output"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
)
_SURROGATE = re.compile("[\ud800-\udfff]")


class MissingSplit(InputError):
    pass


class ReadError(InputError):
    """A failure of a disk, a network or the Hub, which may be temporary."""


class TokenRow(str):
    """A row that was decoded from token ids. A part that is cut from it has none, and is tokenised as any text."""

    ids: np.ndarray | None = None


#: Turns the token ids of a column, at a place that messages name, into rows.
Decode = Callable[[list[int], str, object], list[str]]


def given_ids(row: str) -> np.ndarray | None:
    return row.ids if isinstance(row, TokenRow) else None


def is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


class Source(Protocol):
    def identity(self) -> Any:
        """A value for cache keys. It changes when the text does, as far as can be told without reading it."""

    def shards(self) -> list["Source"]:
        """Parts that can be read independently."""

    def rows(self) -> Generator[list[str], None, None]: ...


def as_text(value: Any, column: str, origin: object) -> str:
    if value is not None and not isinstance(value, str):
        advice = advice_on_joining([column]) or _chat_advice(value, column)
        raise InputError(f"{origin}: column '{column}' holds {type(value).__name__} values, not text{advice}")
    return value or ""


def missing_column(column: str, names: Collection[str], origin: object) -> InputError:
    return InputError(f"{origin}: {unknown('data.column', column, names)}{advice_on_joining(names)}")


def advice_on_joining(names: Collection[str]) -> str:
    """Advice for columns that hold a chat, or a prompt and its completion. It is empty for any other columns."""
    chats = [("chat messages", f".{name}[].{field}") for name, field in _CHAT_COLUMNS.items() if name in names]
    exchanges = [
        ("a prompt and its completion", ", ".join(f".{name}" for name in fields))
        for fields in _PROMPT_COLUMNS
        if all(name in names for name in fields)
    ]
    found = chats + exchanges
    return _joining_advice(*found[0]) if found else ""


def _chat_advice(value: Any, column: str) -> str:
    """Advice for a column of any name whose value is a list of chat messages."""
    first = value[0] if isinstance(value, list) and value else None
    is_chat = isinstance(first, dict) and {"role", "content"} <= first.keys()
    return _joining_advice("chat messages", f".{column}[].content") if is_chat else ""


def _joining_advice(kind: str, parts: str) -> str:
    return (
        f"\nThese rows hold {kind}, and lmtrain reads one text a row. To fine-tune on them, with a chat template and "
        "masked prompts, use TRL's SFTTrainer and call lmtrain.use_sampled_loss(trainer.model): see "
        "docs/finetuning.md. To read them as plain text, join the parts first, as for JSONL with: "
        f"jq -c '{{text: ([{parts}] | join(\" \"))}}' IN.jsonl > OUT.jsonl"
    )


def unwrapped(rows: list[str], markers: str) -> list[str]:
    """The rows without an opening `<s>`, or a closing `</s>` or `<eos>`, since lmtrain adds its own."""
    if "s>" in "".join(rows):
        for pattern, replacement in MARKERS[markers]:
            dropped = partial(re.compile(pattern).sub, replacement)
            rows = [row if isinstance(row, TokenRow) else dropped(row) for row in rows]
    return rows


def encodable(text: str) -> str:
    """Half of a surrogate pair, which UTF-8 can't hold, becomes the replacement character."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
