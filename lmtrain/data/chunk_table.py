"""The ids of the runs of text between spaces that have come before, in a compiled hash table.

It spares a long text a Python string and a dictionary lookup for each word, and it releases the interpreter's lock.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np

from lmtrain.data.subwords import Encoded

_ROW_END = 0xFF  # no byte of UTF-8
_MOST_CHUNKS = 1 << 21  # with more, the table starts afresh

_compiled = numba.njit(cache=True, nogil=True)


class _Arrays(NamedTuple):
    slots: np.ndarray  # each a chunk's number, or 0. Chunk 0 is a row's end
    spelled: np.ndarray  # the chunks' bytes, end to end
    bounds: np.ndarray  # [chunks + 1] in `spelled`


@_compiled
def _number(text: np.ndarray, table: _Arrays, chunks: int, found: np.ndarray) -> tuple[int, int]:
    """Writes each chunk's number to `found`, and adds the new ones. Returns (how many it wrote, how many are known)."""
    slots, spelled, bounds = table
    count = start = 0
    hashed = np.uint64(0)
    for stop, byte in enumerate(text):
        if byte != _ROW_END and byte != 32 and not 9 <= byte <= 13:
            hashed = (hashed ^ np.uint64(byte)) * np.uint64(0x9E3779B97F4A7C15)
            continue
        length, slot = stop - start, np.int64(hashed >> np.uint64(32)) & (len(slots) - 1)
        while length:
            if not slots[slot]:
                slots[slot], bounds[chunks + 1] = chunks, bounds[chunks] + length
                spelled[bounds[chunks] : bounds[chunks + 1]] = text[start:stop]
                chunks += 1
            first, same = bounds[slots[slot]], 0
            if bounds[slots[slot] + 1] - first == length:
                while same < length and spelled[first + same] == text[start + same]:
                    same += 1
            if same == length:
                found[count], count = slots[slot], count + 1
                break
            slot = (slot + 1) & (len(slots) - 1)
        if byte == _ROW_END:
            found[count], count = 0, count + 1
        start, hashed = stop + 1, np.uint64(0)
    return count, chunks


@_compiled
def _expand(chunks: np.ndarray, ids: np.ndarray, bounds: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    count = row = 0
    for chunk in chunks:
        count += bounds[chunk + 1] - bounds[chunk]
    found, ends, count = np.empty(count, np.uint32), np.empty(rows, np.int64), 0
    for chunk in chunks:
        for place in range(bounds[chunk], bounds[chunk + 1]):
            found[count], count = ids[place], count + 1
        if not chunk:
            ends[row], row = count, row + 1
    return found, ends


def _grown(array: np.ndarray, size: int) -> np.ndarray:
    return array if size <= len(array) else np.pad(array, (0, 2 * size - len(array)))


class ChunkTable:
    """For one thread. `encode` gives the ids of new chunks, each as a row of its own."""

    def __init__(self, encode: Callable[[list[str]], Encoded], eos: int) -> None:
        self._encode, self._eos = encode, eos
        self._start_afresh(_MOST_CHUNKS)

    def _start_afresh(self, room: int) -> None:
        self._room, self._chunks = room, 1
        slots = np.zeros(1 << (2 * room - 1).bit_length(), np.int32)
        self._table = _Arrays(slots, np.zeros(0, np.uint8), np.zeros(room + 1, np.int64))
        self._ids, self._id_bounds = np.array([self._eos], np.uint32), np.zeros(room + 1, np.int64)
        self._id_bounds[1] = 1

    def __call__(self, texts: list[str]) -> Encoded:
        text = bytes([_ROW_END]).join([*(row.encode(errors="surrogatepass") for row in texts), b""])
        if self._chunks + len(text) // 2 > self._room:  # every other byte may begin a new chunk
            self._start_afresh(max(_MOST_CHUNKS, len(text)))
        known, table, found = self._chunks, self._table, np.empty(len(text), np.int32)
        self._table = table = table._replace(spelled=_grown(table.spelled, table.bounds[known] + len(text)))
        count, self._chunks = _number(np.frombuffer(text, np.uint8), table, known, found)
        if self._chunks > known:
            self._learn(known)
        return Encoded(*_expand(found[:count], self._ids, self._id_bounds, len(texts)))

    def _learn(self, known: int) -> None:
        bounds, spelled = self._table.bounds[known : self._chunks + 1].tolist(), self._table.spelled.data
        ids, ends = self._encode([str(spelled[a:b], "utf-8", "surrogatepass") for a, b in itertools.pairwise(bounds)])
        first, ids = self._id_bounds[known], np.delete(ids, ends - 1)
        self._ids = _grown(self._ids, first + len(ids))
        self._ids[first : first + len(ids)] = ids
        self._id_bounds[known + 1 : self._chunks + 1] = first + ends - np.arange(1, len(ends) + 1)
