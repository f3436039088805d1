"""Making a vocabulary while a training text is read: how to split it, which pieces to learn, and the words' ids."""

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lmtrain.config.data import ModelVocab, VocabConfig
from lmtrain.data.blocks import Unfinished, blocks
from lmtrain.data.row_sample import RowSample
from lmtrain.data.rows import TODAY, Source
from lmtrain.data.splitting import EOS, UNK, UPPER_UNK, Splitting, with_spacing
from lmtrain.data.subwords import BYTE_LETTERS, byte_level, tokenizer_spec
from lmtrain.data.token_files import read_chunks
from lmtrain.data.vocabulary import Vocabulary, unknown_id
from lmtrain.data.vocabulary_files import (
    for_new_run,
    from_tokenizer,
    read_model_vocabulary,
    read_tokenizer,
    read_vocabulary,
    with_normalizers,
)
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError

_DEFAULT_PIECES, _FEWEST_PIECES = 32_000, 300
_FEWEST_CHARACTERS = 35_000  # from which pieces are learned
_PIECES_BY_ROOT = 4  # times the square root of the text's length
_CHARACTERS_A_WORD = 6  # turns data.sample_words into an amount of text, in scripts with or without spaces
_SPACING_CHARACTERS = 1 << 20
# `split=auto` reads a little text, and then more unless the share of unknown words is hopeless.
_AUTO_CHARACTERS, _HOPELESS = (1 << 21, 1 << 25), 0.15
# An unknown word is dear to spell, so pieces soon cost fewer bits. Text that comes tokenised gets more leeway.
_MOST_UNKNOWN = {"whitespace": 0.02, "words": 0.005}
_LEAST_NEW_COUNT = 2  # words that come once stay unknown, and so teach how likely an unknown word is
_SPACE = BYTE_LETTERS[ord(" ")]


class Numbering:
    """One pass: unless the vocabulary is fixed, words are numbered as they appear, and again once all are counted."""

    def __init__(
        self, vocab: VocabConfig, train: Source, sample_words: int, stored: Vocabulary | None = None, state: Any = None
    ) -> None:
        """`stored` is the vocabulary of the run that is being continued, and `state` that of a killed job."""
        self._vocab = vocab
        self._splitting, vocab = (stored.splitting, vocab) if stored else choose_tokens(vocab, train)
        if state and state["fixed"]:  # pieces that were learned again might differ
            self._fixed: Vocabulary | None = Vocabulary.from_json(state["fixed"], "the cache")
        elif stored and not (vocab.file and stored.rules == TODAY):  # a file is read again, so that a change shows
            self._fixed = replace(stored)
        elif vocab.learn:
            self._fixed = learn_subwords(vocab, self._splitting, train, sample_words)
        else:
            self._fixed = _given_vocabulary(vocab, self._splitting)
        met = state["met"] if state else []
        self._seen = defaultdict(itertools.count(2 + len(met)).__next__, {EOS: 0, UNK: 1, UPPER_UNK: 1})  # as in KenLM
        self._seen.update(zip(met, itertools.count(2)))
        self.encode = self._fixed.encode_block if self._fixed else self._splitting.encoder(self._seen, self._seen[EOS])

    def state(self) -> dict[str, Any]:
        return {"fixed": self._fixed and self._fixed.to_json(), "met": self._met()}

    def _met(self) -> list[str]:
        """In the order of their provisional ids. Those depend on which thread came first, but the final ones don't."""
        seen = self._seen.copy()
        return sorted(seen.keys() - {EOS, UNK, UPPER_UNK}, key=seen.__getitem__)

    def finish(self, train: Path) -> tuple[Vocabulary, np.ndarray | None]:
        """The vocabulary, and each provisional id's final one."""
        if self._fixed:
            return self._fixed, None
        words = [EOS, UNK, *self._met()]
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


def can_continue(earlier: Vocabulary, vocab: VocabConfig) -> bool:
    """Whether the keys leave a run the tokens of the model that it starts from."""
    if vocab.file or vocab.tokenizer or (vocab.learn and not earlier.tokenizer_json):
        return False
    keys = ("split", "lowercase", "normalize")
    allowed = {key: (getattr(earlier.splitting, key), getattr(Splitting(), key), "auto") for key in keys}
    return all(getattr(vocab, key) in values for key, values in allowed.items())


def with_new_words(
    earlier: Vocabulary, learned: list[RowSample], train: Source, parts: list[Source], vocab: VocabConfig
) -> Vocabulary:
    """`earlier`, followed by the frequent words of `train` that it lacks. `parts` are the sources of `train`.

    A word that was too rare for the earlier model isn't added only because the text that it `learned` comes again.
    """
    counts, sample = _unknown_words(earlier, train)
    founding = np.delete(earlier.founding_counts, [earlier.eos, earlier.unk or earlier.eos])
    too_rare = math.ceil(founding.min()) if len(founding) and founding.all() else math.inf
    share = 0.0
    for own, own_sample in [_unknown_words(earlier, part) for part in parts] if parts[1:] else [(counts, sample)]:
        if any(each.covers(own_sample) or np.array_equal(each.keys, own_sample.keys) for each in learned):
            counts = counts - Counter({word: int(min(count, too_rare)) for word, count in own.items()})
            share = earlier.unknown_share  # that text may have no unknown word of its own
    frequent = [word for word, count in counts.items() if count >= max(vocab.min_count, _LEAST_NEW_COUNT)]
    frequent.sort(key=lambda word: (-counts[word], word))
    words = earlier.words + frequent[: vocab.max_size and max(0, vocab.max_size - len(earlier))]
    return replace(for_new_run(earlier), words=words, counts=np.zeros(len(words), np.int64), unknown_share=share)


def _unknown_words(vocabulary: Vocabulary, source: Source) -> tuple[Counter[str], RowSample]:
    """(the count of each word that the vocabulary lacks, the text's record)."""
    known, sample, counts = {UPPER_UNK: 0} | dict.fromkeys(vocabulary.words, 0), RowSample(), Counter[int]()
    ids = defaultdict(itertools.count(1).__next__, known)
    encode = vocabulary.splitting.encoder(ids, 0)
    for block in blocks(source, keep_blank=False):
        sample.add(block[:-1] if isinstance(block[-1], Unfinished) else block)
        found = encode(block).ids
        counts.update(found[found > 0].tolist())
    return Counter({word: counts[index] for word, index in ids.items() if index}), sample


def _beginning(source: Source, characters: int) -> Iterator[list[str]]:
    with closing(blocks(source, keep_blank=False)) as batches:
        for rows in batches:
            yield rows
            if (characters := characters - sum(map(len, rows))) <= 0:
                return


def choose_tokens(vocab: VocabConfig, source: Source) -> tuple[Splitting, VocabConfig]:
    """Settles `split=auto`: words as they stand, words apart from punctuation, or else learned pieces or characters."""
    splitting = Splitting("whitespace" if vocab.split == "auto" else vocab.split, vocab.lowercase, vocab.normalize)
    if vocab.split == "auto" and not (vocab.file or vocab.tokenizer or vocab.learn):
        for split, most in _MOST_UNKNOWN.items():
            if (share := _unknown_share(replace(splitting, split=split), source, vocab)) <= most:
                break
        else:
            return _smaller_than_words(splitting, vocab, source, share)
        splitting = replace(splitting, split=split)
    if splitting.split == "words":
        splitting = with_spacing(splitting, [row for rows in _beginning(source, _SPACING_CHARACTERS) for row in rows])
    return splitting, vocab


def _smaller_than_words(
    splitting: Splitting, vocab: VocabConfig, source: Source, unknown: float
) -> tuple[Splitting, VocabConfig]:
    characters = sum(len(row) for rows in _beginning(source, _AUTO_CHARACTERS[-1]) for row in rows)
    unit = "characters" if characters < _FEWEST_CHARACTERS else "pieces of words"
    say(f"about {unknown:.1%} of the words would be unknown, so the text is split into {unit}")
    if unit == "characters":
        return replace(splitting, split=unit), vocab
    pieces = min(round(_PIECES_BY_ROOT * math.sqrt(characters)), vocab.max_size or _DEFAULT_PIECES)
    return splitting, replace(vocab, learn="bpe", max_size=max(pieces, _FEWEST_PIECES))


def _unknown_share(splitting: Splitting, source: Source, vocab: VocabConfig) -> float:
    """Of new text's tokens, estimated by leaving out each token in turn."""
    for characters in _AUTO_CHARACTERS:
        chunks, counts = Counter[str](), Counter[str]()
        for rows in _beginning(source, characters):
            chunks.update(" ".join(rows).split())
        for words, count in zip(splitting.words(list(chunks)), chunks.values(), strict=True):
            for word in words:
                counts[word] += count
        known = sum(count for _, count in counts.most_common(vocab.max_size) if count > vocab.min_count)
        if (share := 1 - known / max(1, counts.total())) > _HOPELESS and counts:
            break
    return share if counts else 0.0


def learn_subwords(vocab: VocabConfig, splitting: Splitting, source: Source, sample_words: int) -> Vocabulary:
    """Byte-level, so that any text encodes, and decodes to itself."""
    import tokenizers

    library: Any = tokenizers
    size = (vocab.max_size or _DEFAULT_PIECES) - 1  # <eos> is no piece
    options = {"vocab_size": size, "initial_alphabet": BYTE_LETTERS, "show_progress": False}
    if vocab.learn == "bpe":
        model, trainer = library.models.BPE(), library.trainers.BpeTrainer(min_frequency=vocab.min_count, **options)
    else:
        model, trainer = library.models.Unigram(), library.trainers.UnigramTrainer(**options)
    steps: dict[str, Any] = {"pre_tokenizer": byte_level(use_regex=True), "decoder": byte_level()}
    untrained = tokenizer_spec(json.loads(library.Tokenizer(model).to_str())["model"], **steps)
    tokenizer = library.Tokenizer.from_str(with_normalizers(untrained, splitting))
    say(f"learning up to {size + 1:,} {vocab.learn} pieces")
    sample = list(_beginning(source, sample_words * _CHARACTERS_A_WORD))  # the trainer would mask a reading error
    if not any(sample):
        raise InputError(f"{source} is empty: it holds no text")
    tokenizer.train_from_iterator(sample, trainer)
    learned = json.loads(tokenizer.to_str())["model"]
    if vocab.learn == "unigram":
        # The trainer's order and last digits vary between runs.
        learned["vocab"] = sorted(([piece, round(score, 3)] for piece, score in learned["vocab"]), key=_likeliest_first)
        # tokenizers 1.0, which may read an export, allows the byte-level pre-tokeniser only before BPE.
        words = {"Regex": f"{_SPACE}?[^{_SPACE}]+|{_SPACE}+(?![^{_SPACE}])"}
        steps["normalizer"] = {"type": "ByteLevel"}
        steps["pre_tokenizer"] = {"type": "Split", "pattern": words, "behavior": "Isolated", "invert": False}
    return from_tokenizer(with_normalizers(tokenizer_spec(learned, **steps), splitting), splitting)


def _likeliest_first(entry: list[Any]) -> tuple[float, str]:
    return -entry[1], entry[0]
