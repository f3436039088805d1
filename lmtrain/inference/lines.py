"""Scoring lines of text: one result for each, in order, in blocks of bounded size."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lmtrain.data.token_files import Text, warn_if_mostly_unknown
from lmtrain.data.vocabulary import UNKNOWN, Vocabulary
from lmtrain.inference import Scorer
from lmtrain.inference.evaluation import spelling_cost
from lmtrain.runtime.errors import InputError

_BLOCK_CHARACTERS = 1 << 19


@dataclass(frozen=True)
class UnknownPolicy:
    """An unknown word always stays in the context, as `<unk>`. This says what it adds to the score.

    `<unk>` stands for all unknown words together, so alone it would make each of them likelier than most known words.
    """

    oov: str
    penalty: float = 0.0

    def __post_init__(self) -> None:
        if self.oov not in ("spell", "unk", "skip"):
            raise InputError(f"oov must be 'spell', 'unk' or 'skip', not {self.oov!r}")
        if not 0 <= self.penalty < math.inf:
            raise InputError(f"the penalty is a cost in nats, so it must be finite and at least 0, not {self.penalty}")

    def scores(self, of_unk: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """For unknown words, from the log-probabilities of their `<unk>` and their ids in `encode_block`."""
        if self.oov == "skip":
            return np.full(len(ids), -self.penalty)
        return of_unk - self.penalty - (spelling_cost(ids - UNKNOWN) if self.oov == "spell" else 0)


class ScoredLine(NamedTuple):
    name: str  # its id, or empty
    text: str
    log_prob: float
    ids: np.ndarray  # with the closing <eos>, and UNKNOWN or more for unknown words
    log_probs: np.ndarray


def split_id(line: str) -> tuple[str, str]:
    name, text = [*line.split(None, 1), "", ""][:2]
    return name, text.rstrip()


def score_lines(
    scorer: Scorer, lines: Iterable[tuple[str, str]], policy: UnknownPolicy, origin: object = None
) -> Iterator[ScoredLine]:
    """For (id, text) pairs. With an `origin` to name, it warns at the end if most words were unknown."""
    unknown = words = 0
    for block in _blocks(lines):
        text, scored = _score_block(scorer, block, policy)
        unknown, words = unknown + text.oov, words + len(text) - len(block)
        yield from scored
    if origin is not None:
        warn_if_mostly_unknown(unknown, words, origin)


def _blocks(lines: Iterable[tuple[str, str]]) -> Iterator[list[tuple[str, str]]]:
    block, size = [], 0
    for line in lines:
        block.append(line)
        size += len(line[0]) + len(line[1]) + 8
        if size > _BLOCK_CHARACTERS:
            yield block
            block, size = [], 0
    if block:
        yield block


def _score_block(scorer: Scorer, lines: list[tuple[str, str]], policy: UnknownPolicy) -> tuple[Text, list[ScoredLine]]:
    vocabulary, texts = scorer.vocabulary, [text for _, text in lines]
    texts = vocabulary.splitting.unwrapped(texts)
    ids, ends = vocabulary.encode_block(texts)
    unknown = np.flatnonzero(ids >= UNKNOWN)
    text = Text(np.where(ids >= UNKNOWN, np.uint32(vocabulary.unk or 0), ids), ends, vocabulary.eos, unknown)
    log_probs = scorer.log_probs(text, by_row=True)
    log_probs[unknown] = policy.scores(log_probs[unknown], ids[unknown])
    starts = [0, *ends[:-1].tolist()]
    totals = np.add.reduceat(log_probs, starts).tolist()
    return text, [
        ScoredLine(name, row, total, ids[start:end], log_probs[start:end])
        for (name, _), row, total, start, end in zip(lines, texts, totals, starts, ends.tolist(), strict=True)
    ]


def formatted(line: ScoredLine, form: str, vocabulary: Vocabulary, *, raw: bool) -> str:
    if form != "jsonl":
        value = line.log_prob * {"ln": 1, "log10": 1 / math.log(10), "kaldi": -1}[form]
        return f"{line.name} {value:.6f}" if line.name else f"{value:.6f}"
    words = [*vocabulary.tokens(line.text, line.ids[:-1].tolist()), vocabulary.words[vocabulary.eos]]
    key = "raw_score" if raw else "log_prob"
    each = zip(words, line.log_probs.round(6).tolist(), (line.ids >= UNKNOWN).tolist(), strict=True)
    record = {key: round(line.log_prob, 6), "words": [{"word": w, key: score, "oov": oov} for w, score, oov in each]}
    return json.dumps({"id": line.name} | record if line.name else record)
