"""Linear interpolation of models (Jelinek and Mercer, 1980).

    P(w | h) = Σ_m weight_m · P_m(w | h)

Every member is a distribution over the one vocabulary, so the mixture is too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from lmtrain.data.cache.token_files import Text
from lmtrain.data.seen.share import Seen, most_seen
from lmtrain.data.vocabulary.vocabulary import Vocabulary
from lmtrain.inference.scorer import Memory, Scorer
from lmtrain.runtime.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

_MOST_EM_STEPS = 1000
_EM_TOLERANCE = 1e-7


class ReorderedScorer(Scorer):
    """Adapts a model to a vocabulary that has the same tokens in another order."""

    def __init__(self, model: Scorer, vocabulary: Vocabulary, name: str) -> None:
        own = model.vocabulary
        if differing := own.ids.keys() ^ vocabulary.ids.keys():
            raise InputError(
                f"{name} can't be mixed in: the vocabularies differ in {len(differing):,} tokens, such as "
                f"{min(differing)!r}. Train both with one vocab.file"
            )
        self.vocabulary = vocabulary
        self.spans_lines = model.spans_lines
        self.reads_documents = model.reads_documents
        self._model = model
        self._own_ids = np.array([own.ids[word] for word in vocabulary.words], np.int64)

    def log_probs(self, text: Text, *, by_row: bool) -> np.ndarray:
        tokens = self._own_ids.astype(np.uint32)[text.tokens]
        return self._model.log_probs(replace(text, tokens=tokens, eos=self._model.vocabulary.eos), by_row=by_row)

    def seen(self, text: Text) -> Seen | None:
        return self._model.seen(text)

    def read(self, rows: Sequence[Sequence[int]]) -> list[Memory]:
        return self._model.read([self._own_ids[list(row)].tolist() for row in rows])

    def advance(self, memories: Sequence[Memory], ids: np.ndarray) -> list[Memory]:
        return self._model.advance(memories, self._own_ids[ids])

    def next_log_probs(self, memories: Sequence[Memory], owner: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return self._model.next_log_probs(memories, owner, self._own_ids[ids])

    def distribution(self, memory: Memory) -> "Tensor":
        return self._model.distribution(memory).cpu()[self._own_ids]

    def keeps_newlines(self) -> bool:
        return self._model.keeps_newlines()

    def require_causal(self) -> None:
        self._model.require_causal()


class Mixture(Scorer):
    """It starts with equal weights. A member without weight is never run, and its memories are left out."""

    def __init__(self, members: Sequence[Scorer]) -> None:
        self.members = members
        self.vocabulary = members[0].vocabulary
        self.spans_lines = any(member.spans_lines for member in members)
        self.reads_documents = any(member.reads_documents for member in members)
        self.weights = np.full(len(members), 1 / len(members))

    def fit(self, text: Text, *, by_row: bool) -> None:
        self.weights = fit_weights(np.stack([member.log_probs(text, by_row=by_row) for member in self.members]))

    def log_probs(self, text: Text, *, by_row: bool) -> np.ndarray:
        return self._mixed([member.log_probs(text, by_row=by_row) for member in self._used()])

    def seen(self, text: Text) -> Seen | None:
        return most_seen(member.seen(text) for member in self.members)

    def read(self, rows: Sequence[Sequence[int]]) -> list[Memory]:
        return list(zip(*(member.read(rows) for member in self._used()), strict=True))

    def advance(self, memories: Sequence[Memory], ids: np.ndarray) -> list[Memory]:
        return list(zip(*(member.advance(own, ids) for member, own in self._with(memories)), strict=True))

    def next_log_probs(self, memories: Sequence[Memory], owner: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return self._mixed([member.next_log_probs(own, owner, ids) for member, own in self._with(memories)])

    def distribution(self, memory: Memory) -> "Tensor":
        import torch

        each = [member.distribution(own).numpy() for member, [own] in self._with([memory])]
        return torch.from_numpy(self._mixed(each))

    def keeps_newlines(self) -> bool:
        return any(member.keeps_newlines() for member in self.members)

    def require_causal(self) -> None:
        for member in self._used():
            member.require_causal()

    def _used(self) -> list[Scorer]:
        return [member for member, weight in zip(self.members, self.weights, strict=True) if weight]

    def _with(self, memories: Sequence[Memory]) -> Iterator[tuple[Scorer, Sequence[Memory]]]:
        return zip(self._used(), zip(*memories, strict=True), strict=True)

    def _mixed(self, log_probs: list[np.ndarray]) -> np.ndarray:
        return np.logaddexp.reduce(np.log(self.weights[self.weights > 0])[:, None] + log_probs)


def fit_weights(log_probs: np.ndarray) -> np.ndarray:
    """[M] the likeliest mixture weights for [M, N], by EM. The likelihood is concave, so any start will do."""
    probs = np.exp(log_probs - log_probs.max(0))
    weights = np.full(len(log_probs), 1 / len(log_probs))
    for _ in range(_MOST_EM_STEPS):
        previous = weights
        weights = weights * (probs / (weights @ probs)).mean(1)
        if np.abs(weights - previous).max() < _EM_TOLERANCE:
            break
    return weights
