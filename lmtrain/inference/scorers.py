"""Whatever gives each token of a text a log-probability: a network, an n-gram model, or a mixture of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from lmtrain.data.row_sample import RowSample
from lmtrain.data.splitting import Splitting
from lmtrain.data.token_files import Text
from lmtrain.data.vocabulary import Vocabulary
from lmtrain.inference.evaluate import Segments, read_positions
from lmtrain.runtime.arithmetic import true_float32
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError
from lmtrain.stats.corpus import as_array
from lmtrain.stats.ngram.files import is_ngram_file, read_ngram
from lmtrain.stats.ngram.matched import MatchedNgram, match_words
from lmtrain.stats.ngram.model import NgramModel
from lmtrain.stats.ngram.trie import text_log_probs
from lmtrain.storage.checkpoint import Checkpoint
from lmtrain.storage.folders import open_model

_BLOCK_TOKENS = 1 << 18
_LEAST_NGRAMS = 100
_MOST_EM_STEPS, _EM_TOLERANCE = 1000, 1e-7


class Scorer(Protocol):
    vocabulary: Vocabulary
    spans_lines: bool = False  # whether it was trained to read on from one line into the next
    oov: str = "spell"  # how unknown words are scored unless the user says

    def log_probs(self, text: Text, *, by_row: bool) -> np.ndarray:
        """[N] for a text in `vocabulary`. With `by_row`, no row sees the rows before it."""

    def has_learned(self, text: Text) -> bool:
        """Whether it is known to have been trained on most of the text."""


class Network(Scorer):
    def __init__(self, checkpoint: Checkpoint, device: str | torch.device | None = None) -> None:
        self.checkpoint, self.vocabulary, self.batch_size = checkpoint, checkpoint.vocabulary, 32
        self.model = checkpoint.model().to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()
        self.segments, self.spans_lines = Segments(), checkpoint.config.data.mode != "sentences"
        self._is_raw = False

    def require_causal(self) -> None:
        if not self.model.is_causal:
            raise InputError(f"{self.checkpoint.path} reads both sides of a word, so it gives a text no probability")

    def use_raw_scores(self) -> None:
        if (name := self.checkpoint.config.head.name) != "nce":
            raise InputError(f"only an nce head is trained to normalise itself, and this head is {name}")
        self._is_raw = True

    def has_learned(self, text: Text) -> bool:
        return any(sample.covers(text.sample) for sample in self.checkpoint.learned)

    @torch.no_grad()
    @true_float32()
    def log_probs(self, text: Text, *, by_row: bool) -> np.ndarray:
        self.require_causal()
        out, mode = np.empty(len(text)), "sentences" if by_row else self.checkpoint.config.data.mode
        for positions, target, places in read_positions(self.model, text, mode, self.batch_size, self.segments):
            out[places] = as_array(positions.raw_scores(target) if self._is_raw else positions.log_prob(target))
        return out


class Ngram(Scorer):
    """Alone, an n-gram model scores as its file says, like KenLM."""

    def __init__(self, model: NgramModel) -> None:
        self.model, counts = model, np.zeros(len(model.words), np.int64)
        splitting = Splitting.from_stored(model.splitting)
        self.vocabulary = Vocabulary(model.words, model.eos, model.unk, counts, model.tokenizer_json, splitting)
        unigrams = model.trie.log_prob[: model.trie.words]
        if unigrams[model.unk] <= unigrams.min():  # it never saw <unk>, which then stands for one unseen word
            self.oov = "unk"

    def log_probs(self, text: Text, *, by_row: bool) -> np.ndarray:
        return text_log_probs(self.model.trie, text.tokens, self.model.eos)

    def has_learned(self, text: Text) -> bool:
        return RowSample.from_text(self.model.learned or "").covers(text.sample)


class Matched(Scorer):
    def __init__(self, model: NgramModel, vocabulary: Vocabulary, name: str) -> None:
        self.vocabulary, ids = vocabulary, match_words(vocabulary.words, vocabulary.eos, model)
        if missing := int((ids < 0).sum()):
            say(f"{name} lacks {missing:,} of the {len(ids):,} words. They share its <unk>")
        self.matched = MatchedNgram(model.trie, model.unk, ids, vocabulary.unk, np.ones(len(ids), bool))
        self._learned = model.learned

    def log_probs(self, text: Text, *, by_row: bool) -> np.ndarray:
        out, offsets = np.empty(len(text)), np.arange(1 - self.matched.trie.order, 1)
        for start in range(0, len(text), _BLOCK_TOKENS):
            positions = np.arange(start, min(start + _BLOCK_TOKENS, len(text)))[:, None] + offsets
            windows = np.where(positions < 0, text.eos, text.tokens[np.maximum(positions, 0)])
            out[start : start + _BLOCK_TOKENS] = self.matched.log_prob(windows[:, :-1], windows[:, -1])
        return out

    def has_learned(self, text: Text) -> bool:
        """A model without a record gives itself away: new text that is at all varied has n-grams that it lacks."""
        if self._learned is not None:
            return RowSample.from_text(self._learned).covers(text.sample)
        if not 3 <= (order := self.matched.trie.order) <= len(text):
            return False
        windows = sliding_window_view(text.tokens[:_BLOCK_TOKENS], order)
        windows = windows[~np.isin(windows, [text.eos, self.vocabulary.unk or text.eos]).any(1)]
        distinct = np.unique(windows, axis=0)
        return len(distinct) >= max(_LEAST_NGRAMS, 0.75 * len(windows)) and self.matched.lists_all(distinct)


class Renumbered(Scorer):
    def __init__(self, network: Network, vocabulary: Vocabulary, name: str) -> None:
        own = network.vocabulary
        if differing := own.ids.keys() ^ vocabulary.ids.keys():
            raise InputError(
                f"{name} can't be mixed in: the vocabularies differ in {len(differing):,} words, such as "
                f"{min(differing)!r}. Train both with one vocab.file"
            )
        self.vocabulary, self.network, self.spans_lines = vocabulary, network, network.spans_lines
        self.ids = np.array([own.ids[word] for word in vocabulary.words], np.uint32)

    def log_probs(self, text: Text, *, by_row: bool) -> np.ndarray:
        renumbered = replace(text, tokens=self.ids[text.tokens], eos=self.network.vocabulary.eos)
        return self.network.log_probs(renumbered, by_row=by_row)

    def has_learned(self, text: Text) -> bool:
        return self.network.has_learned(text)


@dataclass
class Mixture(Scorer):
    """Σ weight · P, word by word. Every member is a distribution over the one vocabulary, so the mixture is too."""

    vocabulary: Vocabulary
    members: list[Scorer]
    weights: np.ndarray
    spans_lines: bool = False

    @classmethod
    def of(cls, models: Sequence[Network | Ngram], names: Sequence[str]) -> "Mixture":
        """With equal weights, over the first network's words, or else the first n-gram's."""
        vocabulary = next((model for model in models if isinstance(model, Network)), models[0]).vocabulary
        members: list[Scorer] = [
            Renumbered(model, vocabulary, name)
            if isinstance(model, Network)
            else Matched(model.model, vocabulary, name)
            for model, name in zip(models, names, strict=True)
        ]
        weights = np.full(len(members), 1 / len(members))
        return cls(vocabulary, members, weights, any(member.spans_lines for member in members))

    def has_learned(self, text: Text) -> bool:
        return any(member.has_learned(text) for member in self.members)

    def fit(self, text: Text, *, by_row: bool) -> None:
        self.weights = fit_weights(np.stack([member.log_probs(text, by_row=by_row) for member in self.members]))

    def log_probs(self, text: Text, *, by_row: bool) -> np.ndarray:
        total = np.full(len(text), -np.inf)
        for member, weight in zip(self.members, self.weights, strict=True):
            if weight:
                total = np.logaddexp(total, np.log(weight) + member.log_probs(text, by_row=by_row))
        return total


def fit_weights(log_probs: np.ndarray) -> np.ndarray:
    """[M] the likeliest mixture weights for [M, N], by EM. The likelihood is concave, so any start will do."""
    probs, weights = np.exp(log_probs - log_probs.max(0)), np.full(len(log_probs), 1 / len(log_probs))
    for _ in range(_MOST_EM_STEPS):
        previous, weights = weights, weights * (probs / (weights @ probs)).mean(1)
        if np.abs(weights - previous).max() < _EM_TOLERANCE:
            break
    return weights


def open_scorer(location: str, device: str | torch.device | None = None) -> Network | Ngram:
    if is_ngram_file(Path(location).expanduser()):
        return Ngram(read_ngram(location, say))
    return Network(open_model(location), device)
