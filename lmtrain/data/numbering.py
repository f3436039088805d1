"""Giving words their ids while a training text is read."""

import itertools
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from lmtrain.config.data import ModelVocab, VocabConfig
from lmtrain.console import say
from lmtrain.data.learning import choose_splitting, learn_subwords
from lmtrain.data.rows import Source
from lmtrain.data.rules import TODAY
from lmtrain.data.splitting import EOS, UNK, UPPER_UNK, Splitting
from lmtrain.data.token_files import read_chunks
from lmtrain.data.vocabulary import Vocabulary, unknown_id
from lmtrain.data.vocabulary_files import read_model_vocabulary, read_tokenizer, read_vocabulary
from lmtrain.errors import InputError


class Numbering:
    """One pass: unless the vocabulary is fixed, words are numbered as they appear, and again once all are counted."""

    def __init__(self, vocab: VocabConfig, train: Source, sample_words: int, stored: Vocabulary | None = None) -> None:
        """`stored` is the vocabulary of the run that is being continued."""
        self._vocab = vocab
        self._splitting = stored.splitting if stored else choose_splitting(vocab, train)
        if stored and not (vocab.file and stored.rules == TODAY):  # a file is read again, so that a change shows
            self._fixed: Vocabulary | None = replace(stored)
        elif vocab.learn:
            self._fixed = learn_subwords(vocab, self._splitting, train, sample_words)
        else:
            self._fixed = _given_vocabulary(vocab, self._splitting)
        self._seen = defaultdict(itertools.count(2).__next__, {EOS: 0, UNK: 1, UPPER_UNK: 1})  # as KenLM reads <UNK>
        self.encode = self._fixed.encode_block if self._fixed else self._splitting.encoder(self._seen, self._seen[EOS])

    def finish(self, train: Path) -> tuple[Vocabulary, np.ndarray | None]:
        """The vocabulary, and each provisional id's final one."""
        if self._fixed:
            return self._fixed, None
        words = [EOS, UNK, *(word for word, index in self._seen.items() if index > 1)]
        kept = _choose_words(words, train, self._vocab)
        new_ids = np.fromiter(map(unknown_id, words), np.uint32, len(words))
        new_ids[kept] = np.arange(len(kept))
        return Vocabulary.from_words([words[index] for index in kept], self._splitting), new_ids


def _given_vocabulary(vocab: VocabConfig, splitting: Splitting) -> Vocabulary | None:
    if not (vocab.file or vocab.tokenizer):
        return None
    if vocab.min_count > 1 or vocab.max_size:
        say("vocab.min_count and vocab.max_size don't apply to a vocabulary from a file or a tokenizer")
    if isinstance(vocab, ModelVocab):
        return read_model_vocabulary(vocab, splitting)
    if vocab.tokenizer:
        return read_tokenizer(vocab.tokenizer, vocab.eos, splitting)
    return read_vocabulary(Path(vocab.file or ""), splitting)


def _choose_words(words: list[str], train: Path, vocab: VocabConfig) -> np.ndarray:
    """By falling count, then spelling."""
    counts = np.zeros(len(words), np.int64)
    for chunk in read_chunks(train):
        counts += np.bincount(chunk, minlength=len(words))
    frequent = (np.flatnonzero(counts[2:] >= vocab.min_count) + 2).tolist()
    if not frequent:
        raise InputError(f"no word occurs vocab.min_count={vocab.min_count} times in the training text")
    frequent.sort(key=words.__getitem__)
    kept = np.array(frequent)[np.argsort(-counts[frequent], kind="stable")]
    return np.concatenate([[0, 1], kept])[: vocab.max_size]
