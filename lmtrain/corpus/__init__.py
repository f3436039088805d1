"""What a head or an input may know about the training text when it is built.

A `Corpus` is handed to constructors only. They pass on just the part that each step needs: `WordCounts` to trees
and proposals, and the tokens to what is learned from text.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmtrain.corpus.bigrams import Bigrams, count_bigrams
from lmtrain.corpus.cache import cached_array
from lmtrain.corpus.counts import WordCounts, as_array, checked_counts
from lmtrain.errors import InputError
from lmtrain.files import digest


@dataclass(frozen=True)
class Corpus(WordCounts):
    tokens: np.ndarray | None = None  # the text as ids
    _: KW_ONLY
    seed: int = 0
    eos: int | None = None  # the id that ends a sentence, if it isn't spelled <eos>
    eos_parts_rows: bool = False  # sequences run across rows, and no row has <eos> inside it
    vectors: np.ndarray | None = None  # [V, d] a pretrained output matrix, from which trees are then learned
    cache: Path | None = None  # a folder that belongs to exactly this text and vocabulary
    restoring: bool = False  # a state_dict is about to be loaded, so nothing needs to be learned or read
    report: Callable[[str], None] = lambda message: None

    def text(self, purpose: str) -> np.ndarray:
        if self.tokens is None:
            raise InputError(f"{purpose} is learned from text: pass the training ids as build_head(..., tokens=ids)")
        return self.tokens

    def bigrams(self, purpose: str, context_ids: np.ndarray | None = None) -> Bigrams:
        return count_bigrams(self.text(purpose), len(self.counts), context_ids)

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
