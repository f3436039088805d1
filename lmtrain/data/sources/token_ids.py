"""Reading a column of token ids.

Held-out text, `seen` and bits per byte are all defined on text. So the ids are decoded, and each row of text keeps
its ids, which are what is trained on and scored.
"""

import re
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lmtrain.data.files.not_text import refuse_token_ids
from lmtrain.data.rows import TokenRow
from lmtrain.data.vocabulary.vocabulary import Vocabulary
from lmtrain.runtime.errors import InputError

_START_OR_PADDING = re.compile(r"\A<s>\Z|(?<![a-z])(pad|padding|bos|(begin|start)_?of_?text)(?![a-z])", re.IGNORECASE)


class _Tokenizer(NamedTuple):
    vocabulary: Vocabulary
    size: int  # without an `<eos>` that lmtrain has added
    markers: np.ndarray  # the ids that start, end or pad a document


class TokenIds:
    def __init__(self, vocabulary: Callable[[], Vocabulary | None]) -> None:
        """The vocabulary is loaded only if a column turns out to hold ids."""
        self._load = vocabulary

    @cached_property
    def _tokenizer(self) -> _Tokenizer | None:
        vocabulary = self._load()
        if vocabulary is None or vocabulary.tokenizer_json is None:
            return None
        subwords = vocabulary.subwords
        if not subwords.can_decode:
            raise InputError(
                "vocab.tokenizer has no decoder, so the bytes of token ids can't be counted. Give the text"
            )
        named = (index for token, index in subwords.special_tokens().items() if _START_OR_PADDING.search(token))
        markers = np.array([vocabulary.eos, *subwords.template_ids(), *named])
        return _Tokenizer(vocabulary, max(subwords.pieces().values()) + 1, markers)

    def __call__(self, ids: list[int], column: str, place: object) -> list[str]:
        """A row for each document among the ids. Markers are dropped, since their spelling is no part of the text."""
        if self._tokenizer is None:
            refuse_token_ids({column: ids}, column, place)
        if self._tokenizer is None or not ids:
            return [""]
        vocabulary, size, markers = self._tokenizer
        if outside := [index for index in (min(ids), max(ids)) if not 0 <= index < size]:
            raise InputError(
                f"{place}: '{column}' holds the id {outside[0]}, but the tokenizer has ids from 0 to {size - 1}. "
                "Is vocab.tokenizer the one that made them?"
            )
        array = np.array(ids, np.uint32)
        bounds = np.flatnonzero(np.diff(np.isin(array, markers), prepend=True, append=True)).reshape(-1, 2)
        rows: list[str] = []
        for start, stop in bounds.tolist():
            row = TokenRow(vocabulary.subwords.decode(ids[start:stop]))
            row.ids = None if vocabulary.splitting.normalizers() else array[start:stop]  # the text is yet to change
            rows.append(row)
        return rows
