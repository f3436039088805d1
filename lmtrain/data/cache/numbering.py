"""Giving words their ids while a training text is read, and adding words to an earlier model's vocabulary."""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lmtrain.config.data import VocabConfig
from lmtrain.data.blocks import blocks
from lmtrain.data.cache.token_files import read_chunks
from lmtrain.data.excerpts import Excerpt, observed
from lmtrain.data.rows import Source
from lmtrain.data.seen.share import Record, seen_by
from lmtrain.data.vocabulary.choosing import choose_tokens
from lmtrain.data.vocabulary.files import for_new_run
from lmtrain.data.vocabulary.splitting import EOS, UNK, UPPER_UNK, Splitting
from lmtrain.data.vocabulary.vocabulary import Vocabulary, unknown_id
from lmtrain.runtime.errors import InputError

_LEAST_NEW_COUNT = 2  # words that come once stay unknown, and so teach how likely an unknown word is


class Numbering:
    """Gives words their ids in one pass over the text.

    Unless the vocabulary is fixed, words get provisional ids as they appear, and final ids once all are counted.
    """

    def __init__(
        self, vocab: VocabConfig, train: Source, sample_words: int, stored: Vocabulary | None = None, state: Any = None
    ) -> None:
        """`stored` is the vocabulary of the run that is being continued, and `state` that of a killed job."""
        self._vocab = vocab
        if state:  # pieces that were learned again might differ
            stored = Vocabulary.from_json(state["fixed"], "the cache") if state["fixed"] else None
        self._fixed = replace(stored) if stored else None
        if stored:
            self._splitting = stored.splitting
        else:
            self._splitting, self._fixed = choose_tokens(vocab, train, sample_words)
        self.is_separator = (self._fixed.splitting if self._fixed else self._splitting).is_separator
        met = state["met"] if state else []
        self._seen = defaultdict(itertools.count(2 + len(met)).__next__, {EOS: 0, UNK: 1, UPPER_UNK: 1})  # as in KenLM
        self._seen.update(zip(met, itertools.count(2)))
        self.encode = self._fixed.encode_block if self._fixed else self._splitting.encoder(self._seen, self._seen[EOS])

    def state(self) -> dict[str, Any]:
        return {"fixed": self._fixed and self._fixed.to_json(), "met": self._words_so_far()}

    def _words_so_far(self) -> list[str]:
        """The words so far, by provisional id. Those ids depend on the threads' timing, but the final ones don't."""
        seen = self._seen.copy()
        return sorted(seen.keys() - {EOS, UNK, UPPER_UNK}, key=seen.__getitem__)

    def finish(self, train: Path) -> tuple[Vocabulary, np.ndarray | None]:
        """The vocabulary, and each provisional id's final one."""
        if self._fixed:
            return self._fixed, None
        words = [EOS, UNK, *self._words_so_far()]
        kept = _choose_words(words, train, self._vocab)
        new_ids = np.fromiter(map(unknown_id, words), np.uint32, len(words))
        new_ids[kept] = np.arange(len(kept))
        return Vocabulary.from_words([words[index] for index in kept], self._splitting), new_ids


def _choose_words(words: list[str], train: Path, vocab: VocabConfig) -> np.ndarray:
    """The provisional ids of the words to keep, by falling count and then by spelling."""
    counts = np.zeros(len(words), np.int64)
    for chunk in read_chunks(train):
        counts += np.bincount(chunk, minlength=len(words))
    frequent = (np.flatnonzero(counts[2:] >= vocab.min_count) + 2).tolist()
    if not frequent:
        raise InputError(f"no word occurs vocab.min_count={vocab.min_count} times in the training text")
    frequent.sort(key=words.__getitem__)
    kept = np.array(frequent)[np.argsort(-counts[frequent], kind="stable")]
    return np.concatenate([[0, 1], kept])[: vocab.max_size]


def can_keep_vocabulary(earlier: Vocabulary, vocab: VocabConfig) -> bool:
    """Whether the `vocab` keys let a run keep the tokens of the model that it starts from."""
    if vocab.file or vocab.tokenizer or (vocab.learn and not earlier.tokenizer_json):
        return False
    keys = ("split", "lowercase", "normalize")
    allowed = {key: (getattr(earlier.splitting, key), getattr(Splitting(), key), "auto") for key in keys}
    return all(getattr(vocab, key) in values for key, values in allowed.items())


def with_new_words(
    earlier: Vocabulary, learned: list[Record], train: Source, parts: list[Source], vocab: VocabConfig
) -> Vocabulary:
    """`earlier`, followed by the frequent words of `train` that it lacks. `parts` are the sources of `train`.

    A word that was too rare for the earlier model isn't added only because the text that it `learned` comes again.
    """
    counts, excerpt = _unknown_words(earlier, train)
    founding = np.delete(earlier.layout_counts, [earlier.eos, earlier.unk or earlier.eos])
    least_kept_count = math.ceil(founding.min()) if len(founding) and founding.all() else math.inf
    share = 0.0
    for own, rows in [_unknown_words(earlier, part) for part in parts] if parts[1:] else [(counts, excerpt)]:
        seen = seen_by(learned, rows)
        if seen and seen.is_most:
            counts = counts - Counter({word: int(min(count, least_kept_count)) for word, count in own.items()})
            share = earlier.unknown_share  # that text may have no unknown word of its own
    frequent = [word for word, count in counts.items() if count >= max(vocab.min_count, _LEAST_NEW_COUNT)]
    frequent.sort(key=lambda word: (-counts[word], word))
    room = max(0, vocab.max_size - len(earlier)) if vocab.max_size else None
    words = earlier.words + frequent[:room]
    return replace(for_new_run(earlier), words=words, counts=np.zeros(len(words), np.int64), unknown_share=share)


def _unknown_words(vocabulary: Vocabulary, source: Source) -> tuple[Counter[str], list[str]]:
    """Returns the count of each word that the vocabulary lacks, and an excerpt of the text."""
    known = {UPPER_UNK: 0} | dict.fromkeys(vocabulary.words, 0)
    ids = defaultdict(itertools.count(1).__next__, known)
    encode = vocabulary.splitting.encoder(ids, 0)
    counts = Counter[int]()
    excerpt = Excerpt()
    for block in blocks(observed(source, excerpt.add), keep_blank=False):
        found = encode(block).ids
        counts.update(found[found > 0].tolist())
    return Counter({word: counts[index] for word, index in ids.items() if index}), excerpt.rows
