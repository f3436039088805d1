"""A small record of a text, by which a model recognises the text that it learned from.

Each row is known by a checksum of its end, and the record keeps the rows with the lowest checksums (Broder, 1997). Two
records therefore sample the same rows, whatever the order, the files and the vocabulary. Only rows that the training
text has once count as a match: a row that it repeats, such as "Thank you.", is as likely to come up in new text.
"""

import base64
import zlib
from dataclasses import dataclass, field

import numpy as np

_KEPT = 1 << 14
_END_BYTES = 128  # the end, since holding text out may cut a row
_LEAST_BYTES = 40  # of matching text. Less is no evidence
_SPACES = bytes(code for code in range(128) if chr(code).isspace())
_LENGTH = np.uint64(0xFF)


@dataclass
class RowSample:
    """`keys` ascend. A key is a checksum above a byte of length, and comes twice for a row that is repeated."""

    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    def add(self, rows: list[str]) -> None:
        new = np.array([zlib.crc32(end) << 8 | len(end) for end in map(_end_of, rows) if end], np.uint64)
        keys = np.sort(np.concatenate([self.keys, new[new <= self._limit()]]))
        is_third = np.zeros(len(keys), bool)
        is_third[2:] = keys[2:] == keys[:-2]
        self.keys = keys[~is_third][:_KEPT]

    def covers(self, other: "RowSample") -> bool:
        """Whether most of the other text, by length, is in this one."""
        own, counts = np.unique(self.keys, return_counts=True)
        theirs = other.keys[other.keys <= self._limit()]
        matching = int((theirs[np.isin(theirs, own[counts == 1])] & _LENGTH).sum())
        return matching >= _LEAST_BYTES and 2 * matching > int((theirs & _LENGTH).sum())

    def to_text(self) -> str:
        return base64.b64encode(self.keys.astype("<u8").tobytes()).decode()

    @classmethod
    def from_text(cls, text: str) -> "RowSample":
        return cls(np.frombuffer(base64.b64decode(text), "<u8"))

    def _limit(self) -> np.uint64:
        """Every row of the text with a key up to this is in the sample."""
        return self.keys[-1] if len(self.keys) == _KEPT else np.uint64(2**64 - 1)


def _end_of(row: str) -> bytes:
    """Without its spaces. Most rows are ASCII, which needs no list of words."""
    if (end := row[-2 * _END_BYTES :]).isascii():
        return end.encode().translate(None, _SPACES)[-_END_BYTES:]
    return "".join(end.split()).encode(errors="replace")[-_END_BYTES:]
