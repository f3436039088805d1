"""Scoring lines, and documents of several lines: one result for each, in order, in blocks of bounded size."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from lmtrain.data.cache.token_files import Text, warn_if_mostly_unknown
from lmtrain.data.files.documents import Document
from lmtrain.data.files.lines import lines_of
from lmtrain.data.vocabulary.vocabulary import UNKNOWN, Vocabulary
from lmtrain.inference.evaluation import spelling_cost
from lmtrain.inference.scorer import Scorer
from lmtrain.runtime.errors import InputError

ANNOTATIONS = ("log_prob", "tokens", "ppl")

_BLOCK_CHARACTERS = 1 << 19
_MOST_EXPONENT = 709  # JSON has no infinity

Item = TypeVar("Item")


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
        """The scores of unknown words, given the log-probabilities of their `<unk>` and their `encode_block` ids."""
        if self.oov == "skip":
            return np.full(len(ids), -self.penalty)
        return of_unk - self.penalty - (spelling_cost(ids - UNKNOWN) if self.oov == "spell" else 0)


class _Block(NamedTuple):
    lines: list[str]
    bounds: np.ndarray  # [lines + 1] of their tokens
    ids: np.ndarray  # with each line's <eos>, and UNKNOWN or more for unknown words
    log_probs: np.ndarray
    unknown: np.ndarray  # positions


class Score(NamedTuple):
    """The score of one line, or of one document."""

    log_prob: float
    tokens: int  # that were scored, with an <eos> for each line
    block: _Block
    first_line: int
    stop_line: int

    def words(self, vocabulary: Vocabulary) -> Iterator[tuple[str, float, bool]]:
        """(spelling, log-probability, whether it is unknown) for each token."""
        for line in range(self.first_line, self.stop_line):
            span = slice(*self.block.bounds[line : line + 2])
            ids = self.block.ids[span]
            log_probs = self.block.log_probs[span]
            words = [*vocabulary.tokens(self.block.lines[line], ids[:-1].tolist()), vocabulary.words[vocabulary.eos]]
            yield from zip(words, log_probs.round(6).tolist(), (ids >= UNKNOWN).tolist(), strict=True)


def score_lines(scorer: Scorer, lines: Iterable[str], policy: UnknownPolicy, origin: object = None) -> Iterator[Score]:
    """If `origin` names the text, this warns at the end when most of its tokens were unknown."""
    return (score for _, score in _scored(scorer, _blocks(lines, len), lambda line: [line], policy, origin))


def score_documents(
    scorer: Scorer, documents: Iterable[Document], policy: UnknownPolicy, origin: object
) -> Iterator[tuple[Document, Score]]:
    """A model of documents reads each whole. Under any other, the score is the sum over its lines, each alone."""
    split = (lambda text: [text]) if scorer.reads_documents else lines_of
    blocks = _blocks(documents, lambda document: document.size)
    return _scored(scorer, blocks, lambda document: split(document.text), policy, origin)


def _blocks(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    block = []
    size = 0
    failure = None
    try:
        for item in items:
            block.append(item)
            size += size_of(item) + 8
            if size > _BLOCK_CHARACTERS:
                yield block
                block = []
                size = 0
    except InputError as error:  # a file that is cut short still gives the scores of what came before
        failure = error
    if block:
        yield block
    if failure:
        raise failure


def _scored(
    scorer: Scorer,
    blocks: Iterable[list[Item]],
    split: Callable[[Item], list[str]],
    policy: UnknownPolicy,
    origin: object,
) -> Iterator[tuple[Item, Score]]:
    unknown = words = 0
    for items in blocks:
        lines = list(map(split, items))
        block = _score_block(scorer, list(itertools.chain.from_iterable(lines)), policy)
        unknown += len(block.unknown)
        words += len(block.ids) - len(block.lines)
        line_bounds = list(itertools.accumulate(map(len, lines), initial=0))
        bounds = block.bounds[line_bounds]
        totals = np.add.reduceat(block.log_probs, bounds[:-1])
        tokens = np.diff(bounds)
        if policy.oov == "skip":
            tokens -= np.diff(np.searchsorted(block.unknown, bounds))
        scores = map(Score, totals.tolist(), tokens.tolist(), itertools.repeat(block), line_bounds, line_bounds[1:])
        yield from zip(items, scores, strict=True)
    if origin is not None:
        warn_if_mostly_unknown(unknown, words, origin)


def _score_block(scorer: Scorer, lines: list[str], policy: UnknownPolicy) -> _Block:
    vocabulary = scorer.vocabulary
    lines = vocabulary.splitting.unwrapped(lines)
    ids, ends = vocabulary.encode_lines(lines)
    unknown = np.flatnonzero(ids >= UNKNOWN)
    tokens = ids.copy()
    tokens[unknown] = vocabulary.unk or 0
    log_probs = scorer.log_probs(Text(tokens, ends, vocabulary.eos, unknown), by_row=True)
    log_probs[unknown] = policy.scores(log_probs[unknown], ids[unknown])
    return _Block(lines, np.concatenate([[0], ends]), ids, log_probs, unknown)


def formatted(document: Document, score: Score, form: str, vocabulary: Vocabulary, *, raw: bool) -> str:
    name = document.name
    if form == "annotate":
        perplexity = math.exp(min(-score.log_prob / score.tokens, _MOST_EXPONENT))
        values = round(score.log_prob, 6), score.tokens, round(perplexity, 6)
        return document.with_fields(dict(zip(ANNOTATIONS, values, strict=True)))
    if form == "jsonl":
        key = "raw_score" if raw else "log_prob"
        words = [{"word": word, key: value, "oov": oov} for word, value, oov in score.words(vocabulary)]
        record = {key: round(score.log_prob, 6), "words": words}
        return json.dumps(record if name == "" else {"id": name} | record)
    value = score.log_prob * {"ln": 1, "log10": 1 / math.log(10), "kaldi": -1}[form]
    return f"{value:.6f}" if name == "" else f"{name} {value:.6f}"
