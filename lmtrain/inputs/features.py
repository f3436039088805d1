"""An embedding as the sum of several rows.

    x_t = word[w_t] + class[c(w_t)] + mean_g spelling[hash(g)] + Σ_n ngram[hash(w_{t-n+1} .. w_t)]

g runs over the word's character n-grams (Bojanowski, Grave, Joulin and Mikolov, 2017), and the last term over the
word n-grams that end in it (Huang et al., 2025). All but the word's own row start at zero. With classes, that row
starts from the classes that follow the word. Both hashes are part of the stored format.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lmtrain.config.components import FeaturesOptions
from lmtrain.config.schema import OptimConfig
from lmtrain.inputs.base import Input
from lmtrain.inputs.table import INIT_STD
from lmtrain.runtime import jit
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.limits import outside_graph
from lmtrain.runtime.transfer import on_host, upload_arrays
from lmtrain.sparse.gradients import sum_by
from lmtrain.sparse.table import Table, sharding_requested
from lmtrain.stats.corpus import Corpus
from lmtrain.stats.growth import SourceComponent
from lmtrain.stats.sequences import history_hashes, multipliers, within_document
from lmtrain.stats.trees.build import learned_classes
from lmtrain.stats.trees.vectors import class_profiles

_MIN_NGRAM_CHARACTERS = 3  # the markers of the word's start and end count as characters
_MAX_WORD_CHARACTERS = 64  # longer words are truncated
_ROWS_PER_WORD = 2
_TOKENS_PER_ROW = 8
_MAX_NGRAM_ROWS = 1 << 24
_BLOCK_WORDS = 1 << 14
# With classes, a word's row starts as a weighted sum of random values and its profile of following classes.
_RANDOM_SCALE = 0.3
_PROFILE_SCALE = 0.15
_ADAM_EPS = 0.01  # as a share of one token's gradient


class NgramTable(Table):
    """The embeddings of hashed word n-grams."""

    def optimizer_settings(self, optim: OptimConfig, step_tokens: int) -> dict[str, Any]:
        """Most rows are seen once or twice. A large epsilon keeps Adam from moving them as far as frequent ones."""
        return {"lr": optim.ngram_lr, "betas": (0.0, optim.beta2), "rowwise": True, "eps": _ADAM_EPS / step_tokens}


@jit.compiled
def _character_rows(
    codes: np.ndarray, start: np.ndarray, words: np.ndarray, longest: int, rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """(the FNV-1a hash of each n-gram of these words, its word's place in `words`)."""
    most = (start[words + 1] - start[words]).sum() * (longest - _MIN_NGRAM_CHARACTERS + 1)
    found = np.empty(most, np.int64)
    owner = np.empty(most, np.int64)
    count = 0
    for place, word in enumerate(words):
        for first in range(start[word], start[word + 1]):
            hashed = 2166136261
            for last in range(first, min(first + longest, start[word + 1])):
                hashed = ((hashed ^ jit.wide(codes[last])) * 16777619) & 0xFFFFFFFF
                if last - first + 1 >= _MIN_NGRAM_CHARACTERS:
                    found[count] = hashed % rows
                    owner[count] = place
                    count = count + 1
    return found[:count], owner[:count]


def _code_points(words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    marked = [f"<{word[:_MAX_WORD_CHARACTERS]}>" for word in words]
    codes = np.frombuffer("".join(marked).encode("utf-32-le", "surrogatepass"), np.uint32)
    return codes, np.cumsum([0, *map(len, marked)])


class FeaturesInput(Input):
    onnx_form = "features"
    word_table = "words"
    rows_per_word = 3

    word_classes: Tensor
    multipliers: Tensor

    def __init__(self, dim: int, corpus: Corpus, options: FeaturesOptions) -> None:
        super().__init__(dim, corpus, options)
        sharded = sharding_requested()
        self.history = options.word_order - 1
        self._document_end = corpus.document_end
        self.words = Table(self.vocab_size, dim, std=INIT_STD, sharded=sharded)
        # Hashed tables are sized by the first training text, since resizing one would change every hash.
        original_size = len(corpus.first.counts)
        if options.word_order > 1:
            rows = min(max(int(corpus.first.counts.sum()) // _TOKENS_PER_ROW, original_size), _MAX_NGRAM_ROWS)
            self.ngrams = NgramTable(options.ngram_rows or rows, dim, sharded=sharded)
            self.register_buffer("multipliers", multipliers(), persistent=False)
        self.is_capturable = not options.character_order  # a word's character n-grams are found on the CPU
        if options.character_order:
            self.spellings = Table(options.character_rows or _ROWS_PER_WORD * original_size, dim, sharded=sharded)
            self._codes = _code_points(corpus.spellings())
        if options.classes:
            count = min(options.classes, original_size)
            self.classes = Table(count + 1, dim, sharded=sharded)  # the last is for words that the text lacks
            classes = np.zeros(self.vocab_size, np.int64) if corpus.restoring else learned_classes(corpus, count)
            self.register_buffer("word_classes", torch.from_numpy(classes))
            self.register_load_state_dict_post_hook(FeaturesInput.check_classes)
            if not corpus.restoring and not self.words.weight.is_meta:
                profiles = class_profiles(corpus, classes, dim)[self.words.place.owned_rows()]
                self.words.weight.data.mul_(_RANDOM_SCALE).add_(torch.from_numpy(profiles), alpha=_PROFILE_SCALE)

    @classmethod
    def without_history(cls, options: FeaturesOptions) -> FeaturesOptions:
        return replace(options, word_order=1)

    @outside_graph
    def forward(self, ids: Tensor, before: Tensor | None = None) -> Tensor:
        """`before` holds the ids that precede `ids`, as far as the text has any."""
        if not self.history:
            return self._add_word_features(self.words(ids), ids)
        rows = self._ngram_rows(ids, before)
        if not (isinstance(self.words, Table) and self.words.is_sharded):
            return sum(self.ngrams(rows), self._add_word_features(self.words(ids), ids))
        (found,) = self.words.exchange.fetch([ids, rows], [[self.words.weight], [self.ngrams.weight]], sparse=True)
        return self._add_word_features(found.view(-1, *ids.shape, self.dim).sum(0), ids)

    def _ngram_rows(self, ids: Tensor, before: Tensor | None) -> Tensor:
        """[history, B, T] the table rows of the n-grams of 2 or more words that end at each position."""
        text = ids if before is None else torch.cat([before, ids], 1)
        missing = self.history + ids.shape[1] - text.shape[1]
        if missing:
            text = nn.functional.pad(text, (missing, 0), value=-1)
        if self._document_end is None and jit.runs_triton(self.ngrams.weight):
            from lmtrain.inputs.features_triton import ngram_rows

            return ngram_rows(text.long(), self.history, self.multipliers, self.ngrams.rows)
        ngrams = text.unfold(1, self.history + 1, 1).flatten(0, 1)
        if self._document_end is not None:
            ngrams = within_document(ngrams, self._document_end, padding=-1)
        hashes = history_hashes(ngrams, self.multipliers)[:, 1:]
        return hashes.T.remainder(self.ngrams.rows).unflatten(1, ids.shape)

    def carried_state(self, earlier: SourceComponent) -> dict[str, Tensor]:
        """A new word joins the most similar known word's class. Hashed tables are kept if their hashes still hold."""
        state = super().carried_state(earlier)
        if earlier.kind is not type(self):
            return state
        keeps_meaning = {
            "ngrams.weight": earlier.growth.keeps_ids and "word_order" not in earlier.changed,
            "spellings.weight": "character_order" not in earlier.changed,
            "classes.weight": True,
        }
        state |= {name: tensor for name, tensor in earlier.fitting(self).items() if keeps_meaning.get(name)}
        if "classes.weight" in state:
            state["word_classes"] = earlier.growth.rows(earlier.state["word_classes"])
        return state

    def tied_weights(self) -> nn.Parameter:
        return self.words.weight

    @torch.no_grad()
    def word_vectors(self) -> Tensor:
        ids = torch.arange(self.vocab_size, device=next(self.words.parameters()).device)
        return torch.cat([self._add_word_features(self.words(block), block) for block in ids.split(_BLOCK_WORDS)])

    def _add_word_features(self, embedded: Tensor, ids: Tensor) -> Tensor:
        """Adds the features that depend only on the word: its class and its character n-grams."""
        if self.options.classes:
            embedded = embedded + self.classes(self.word_classes[ids])
        if self.options.character_order:
            words, place = np.unique(on_host(ids).numpy().reshape(-1), return_inverse=True)
            rows, owner = _character_rows(*self._codes, words, self.options.character_order, self.spellings.rows)
            found = rows, owner, place, np.bincount(owner, minlength=len(words)).clip(1)
            embedded = embedded + self._mean_rows(*found, device=ids.device).view(embedded.shape)
        return embedded

    def _mean_rows(self, *arrays: np.ndarray, device: torch.device) -> Tensor:
        rows, owner, place, sizes = upload_arrays(arrays, device)
        sums = sum_by(self.spellings(rows), owner, len(sizes))
        return (sums / sizes[:, None]).index_select(0, place)

    def check_classes(self, _: object) -> None:
        loaded = self.word_classes.cpu()
        if loaded.min() < 0 or loaded.max() >= self.classes.rows:
            raise InputError(f"the saved token classes don't fit the input's {self.classes.rows - 1} classes")
