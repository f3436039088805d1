"""Word counts, the `Corpus` that adds the training text to them, and the cache of arrays learned from it.

A `Corpus` is all that a head or an input may know about the training text. It is handed to constructors only.
"""

import hashlib
import io
import sys
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import atomic_write, digest

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class WordCounts:
    counts: np.ndarray  # [V] float64, in any order, zeros allowed
    words: Sequence[str] | None = field(default=None, kw_only=True)  # spellings, for files that name words

    @cached_property
    def unigram(self) -> np.ndarray:
        """[V] probabilities. Unseen words get half the smallest count each, and at most 1% together."""
        seen = self.counts > 0
        if not seen.any():
            return np.full(len(seen), 1 / len(seen))
        weights = self.counts / self.counts.max()
        weights[~seen] = min(weights[seen].min() / 2, 0.01 * weights.sum() / max(1, int((~seen).sum())))
        return np.maximum(weights / weights.sum(), np.finfo(np.float64).tiny)

    @cached_property
    def by_frequency(self) -> np.ndarray:
        """[V] the ids, most frequent first."""
        return np.argsort(-self.counts, kind="stable")

    @cached_property
    def ranks(self) -> np.ndarray:
        """[V] each id's place in `by_frequency`."""
        return np.argsort(self.by_frequency)

    def spellings(self) -> Sequence[str]:
        return [str(index) for index in range(len(self.counts))] if self.words is None else self.words


def as_array(values: Any) -> np.ndarray:
    if (torch := sys.modules.get("torch")) and isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    return np.asarray(values)


def checked_counts(counts: Any, words: Sequence[str] | None = None) -> WordCounts:
    counts = as_array(counts).astype(np.float64)
    if counts.ndim != 1 or len(counts) < 2:
        raise InputError(f"counts must be a vector with at least 2 entries, but has shape {counts.shape}")
    bad = np.flatnonzero(~np.isfinite(counts) | (counts < 0))
    if len(bad):
        raise InputError(f"counts must be finite and not negative, but counts[{bad[0]}] is {counts[bad[0]]}")
    if words is not None and len(words) != len(counts):
        raise InputError(f"there are {len(words)} words but {len(counts)} counts")
    return WordCounts(counts, words=words)


@dataclass(frozen=True)
class Corpus(WordCounts):
    tokens: np.ndarray | None = None  # the text as ids
    _: KW_ONLY
    seed: int = 0
    eos: int | None = None  # the id that ends a sentence, if it isn't spelled <eos>
    eos_separates_rows: bool = False  # sequences run across rows, and no row has <eos> inside it
    document_end: int | None = None  # `eos`, if sequences hold documents that must not see each other
    cache: Path | None = None  # a folder that belongs to exactly this text and vocabulary
    restoring: bool = False  # a state_dict is about to be loaded, so nothing needs to be learned or read
    report: Callable[[str], None] = lambda message: None
    learned: dict[Any, Any] = field(default_factory=dict)  # shared by a model's two builds, on `meta` and for real
    first_counts: np.ndarray | None = None  # [V₀] for an adapted model, the counts of its first training text

    @cached_property
    def first(self) -> WordCounts:
        """The counts from which to choose a table's size or bands, so that they stay when the model is adapted."""
        return WordCounts(self.counts if self.first_counts is None else self.first_counts)

    @cached_property
    def first_order(self) -> np.ndarray:
        """[V] the ids by their frequency in `first`, and then those that were added."""
        return np.concatenate([self.first.by_frequency, np.arange(len(self.first.counts), len(self.counts))])

    @cached_property
    def first_ranks(self) -> np.ndarray:
        """[V] each id's place in `first_order`."""
        return np.argsort(self.first_order)

    def text(self, purpose: str) -> np.ndarray:
        if self.tokens is None:
            raise InputError(f"{purpose} is learned from text: pass the training ids as build_head(..., tokens=ids)")
        return self.tokens

    def cached(self, name: str, key: Any, build: Callable[[], np.ndarray]) -> np.ndarray:
        """What `build` returns, which is kept in the cache under `name` and `key`."""
        if self.cache is None:
            return build()
        return cached_array(self.cache / f"{name}-{digest(key)}.npy", build, self.report)


def checked_corpus(
    counts: Any, tokens: Any = None, words: Sequence[str] | None = None, seed: int = 0, *, restoring: bool = False
) -> Corpus:
    """A `Corpus` from a caller's values. Kernels check no bounds, so nothing unchecked may pass."""
    checked = checked_counts(counts, words)
    if tokens is not None:
        tokens = as_array(tokens).reshape(-1)
        if len(tokens) < 2 or tokens.dtype.kind not in "iu" or tokens.min() < 0 or tokens.max() >= len(checked.counts):
            raise InputError(f"tokens must be at least 2 integer ids from 0 to {len(checked.counts) - 1}")
    return Corpus(checked.counts, tokens, words=words, seed=seed, restoring=restoring)


def cached_array(path: Path, build: Callable[[], np.ndarray], report: Callable[[str], None]) -> np.ndarray:
    """The file is in numpy's format, followed by a SHA-256 of its name and content.

    The arrays index into unchecked kernels, so one whose checksum is wrong is never read. It is learned again.
    """
    try:
        stored = path.read_bytes()
        if stored[-_CHECKSUM_BYTES:] == _checksum(path, memoryview(stored)[:-_CHECKSUM_BYTES]):
            return np.load(io.BytesIO(stored))
        report(f"{path} is damaged or has no checksum, so it is made again")
    except FileNotFoundError:
        pass
    array = build()
    content = io.BytesIO()
    np.save(content, array)
    try:
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path) as file:
            file.write(content.getbuffer())
            file.write(_checksum(path, content.getbuffer()))
    except OSError as error:  # a shared cache may be read-only
        report(f"warning: cannot write {path}, so the next run will make it again: {error.strerror}")
    return array


def _checksum(path: Path, content: memoryview) -> bytes:
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(content)
    return checksum.digest()
