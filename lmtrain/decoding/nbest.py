"""Choosing among a recogniser's n-best hypotheses by a weighted sum of costs."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jiwer
import numpy as np

from lmtrain.console import say
from lmtrain.data.lines import line_blocks
from lmtrain.data.rows import unwrapped
from lmtrain.errors import InputError
from lmtrain.scoring.lines import UnknownPolicy, score_lines, split_id
from lmtrain.scoring.scorers import Scorer

_NAME = re.compile(r"(.+)-(\d{1,9})", re.ASCII)
_SIZES = np.geomspace(0.01, 100, 41)
_STARTS = (0.1, 1.0, 10.0)


def _table(path: Path, encoding: str) -> Iterator[tuple[int, str, str]]:
    """(line number, id, the rest) of a Kaldi text table."""
    seen: dict[str, int] = {}
    lines = itertools.chain.from_iterable(line_blocks(path, encoding))
    for number, (name, rest) in enumerate(map(split_id, lines), 1):
        if name and seen.setdefault(name, number) != number:
            raise InputError(f"{path}, line {number}: {name!r} is already on line {seen[name]}")
        if name:
            yield number, name, rest
    if not seen:
        raise InputError(f"{path} is empty")


def _words(text: str) -> list[str]:
    return unwrapped([text])[0].split()


class WordErrors(NamedTuple):
    of_hypotheses: np.ndarray
    unanswered: int  # the words of references without any hypothesis, which count as deletions
    words: int  # of all references

    def rate(self, chosen: np.ndarray) -> float:
        return (self.of_hypotheses[chosen].sum() + self.unanswered) / self.words


@dataclass
class NBest:
    """Hypotheses grouped by utterance, in the order of the file, and within one by the recogniser's rank."""

    utterances: list[str]
    start: np.ndarray  # [utterances + 1] offsets into the lists below
    names: list[str]
    texts: list[str]
    path: Path
    encoding: str  # of its file, and of the costs and references that go with it

    @classmethod
    def read(cls, path: Path, encoding: str = "utf-8") -> "NBest":
        grouped: dict[str, list[tuple[int, str, str]]] = {}
        for number, name, text in _table(path, encoding):
            if not (match := _NAME.fullmatch(name)):
                raise InputError(f"{path}, line {number}: expected 'UTTERANCE-N words', but the id is {name[:60]!r}")
            grouped.setdefault(match[1], []).append((int(match[2]), name, text))
        _, names, texts = zip(*(entry for entries in grouped.values() for entry in sorted(entries)), strict=True)
        start = np.cumsum([0, *map(len, grouped.values())])
        return cls(list(grouped), start, list(names), list(texts), path, encoding)

    def stored_costs(self, path: Path) -> np.ndarray:
        costs = {}
        for number, name, text in _table(path, self.encoding):
            try:
                costs[name] = float(text)
            except ValueError:
                costs[name] = math.nan
            if not math.isfinite(costs[name]):
                raise InputError(f"{path}, line {number}: expected 'UTTERANCE-N cost', but the cost is {text[:60]!r}")
        _require_all(self.names, costs, path, "cost")
        return np.array([costs[name] for name in self.names])

    def model_costs(self, scorer: Scorer, policy: UnknownPolicy) -> np.ndarray:
        lines = score_lines(scorer, (("", text) for text in self.texts), policy, self.path)
        return -np.array([line.log_prob for line in lines])

    def lengths(self) -> np.ndarray:
        return np.array([len(_words(text)) for text in self.texts])

    def word_errors(self, path: Path) -> WordErrors:
        references, unanswered, words = read_references(path, self.encoding, self.utterances, self.path)
        errors = []
        for utterance, start, stop in zip(self.utterances, self.start[:-1], self.start[1:], strict=True):
            reference = references[utterance]
            aligned = (jiwer.process_words(reference, " ".join(_words(text))) for text in self.texts[start:stop])
            errors += [each.substitutions + each.deletions + each.insertions for each in aligned]
        return WordErrors(np.array(errors), unanswered, words)

    def cheapest(self, costs: np.ndarray) -> np.ndarray:
        """[utterances] the index of each one's best hypothesis. Ties go to the recogniser's choice."""
        lowest = np.repeat(np.minimum.reduceat(costs, self.start[:-1]), np.diff(self.start))
        winners = np.flatnonzero(costs == lowest)
        return winners[np.searchsorted(winners, self.start[:-1])]


def read_references(
    path: Path, encoding: str, utterances: list[str], origin: object
) -> tuple[dict[str, str], int, int]:
    """(each utterance's reference, the words of those without a hypothesis, the words of all)."""
    references = {name: " ".join(_words(text)) for _, name, text in _table(path, encoding)}
    _require_all(utterances, references, path, "reference")
    if not (words := sum(len(text.split()) for text in references.values())):
        raise InputError(f"the references in {path} hold no words")
    answered = set(utterances)
    missed = [name for name in references if name not in answered]
    unanswered = sum(len(references[name].split()) for name in missed)
    if missed:
        say(
            f"warning: {origin} has no hypothesis for {_some(missed)}. "
            f"The {unanswered:,} reference words count as deletions"
        )
    return references, unanswered, words


def _require_all(names: list[str], table: dict[str, float] | dict[str, str], path: Path, what: str) -> None:
    if missing := [name for name in names if name not in table]:
        raise InputError(f"{path} has no {what} for {_some(missing)}")


def _some(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1:,} more" if names[1:] else "")


def tune(
    nbest: NBest, base: np.ndarray, costs: dict[str, np.ndarray], given: dict[str, float], errors: np.ndarray
) -> dict[str, float]:
    """Weights for `costs`, beside those `given`, under which base + Σ weight · cost makes the fewest errors.

    Errors are a step function of the weights, so this searches a grid, one weight at a time and all together.
    """
    names, matrix = list(costs), np.stack(list(costs.values()))
    is_free = np.array([name not in given for name in names])

    def errors_at(weights: np.ndarray) -> int:
        return int(errors[nbest.cheapest(base + weights @ matrix)].sum())

    def neighbours(weights: np.ndarray) -> Iterator[list[np.ndarray]]:
        yield [np.where(is_free, weights * factor, weights) for factor in _SIZES]
        for index in np.flatnonzero(is_free):
            values = [*(-_SIZES[::-1] if names[index] == "words" else ()), 0, *_SIZES]
            yield [np.where(np.arange(len(names)) == index, value, weights) for value in values]

    def descend(weights: np.ndarray) -> np.ndarray:
        for line in neighbours(weights):
            found = np.array([errors_at(candidate) for candidate in line])
            if found.min() < errors_at(weights):
                best = np.flatnonzero(found == found.min())
                return descend(line[best[len(best) // 2]])  # the middle of a plateau is the safest on new speech
        return weights

    starts = (np.array([given.get(name, size * (name != "words")) for name in names]) for size in _STARTS)
    return dict(zip(names, min(map(descend, starts), key=errors_at).tolist(), strict=True))
