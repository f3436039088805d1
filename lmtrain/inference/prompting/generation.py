"""Generating text after a batch of prompts. Each has its own random generator, so the batch changes only rounding."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from lmtrain.inference.prompting.encoding import has_rows, prompt_ids
from lmtrain.inference.sampling import draw_sorted
from lmtrain.inference.scorer import Memory, Scorer
from lmtrain.runtime.errors import InputError

_BATCH = 32


@dataclass(frozen=True)
class Decoding:
    """How tokens are chosen, and where a text ends."""

    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    multiline: bool
    stop: Sequence[str]

    def __post_init__(self) -> None:
        has_valid_k = self.top_k is None or self.top_k > 0
        if not (0 <= self.temperature < math.inf and 0 < self.top_p <= 1 and self.max_tokens >= 0 and has_valid_k):
            raise InputError(
                "temperature and max_tokens can't be negative, top_p must be in (0, 1] and top_k above 0: got "
                f"temperature={self.temperature}, max_tokens={self.max_tokens}, top_p={self.top_p}, top_k={self.top_k}"
            )
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError(f"stop must be strings that aren't empty, not {self.stop!r}")

    def choose(self, scorer: Scorer, memories: list[Memory], generators: list[torch.Generator]) -> list[int]:
        if not self.temperature:
            return [int(ids) for _, ids in scorer.topk(memories, 1)]
        if self.top_k is not None:
            best = zip(scorer.topk(memories, min(self.top_k, len(scorer.vocabulary))), generators, strict=True)
            return [int(ids[draw_sorted(values, self.temperature, self.top_p, own)]) for (values, ids), own in best]
        pairs = zip(memories, generators, strict=True)
        if self.temperature == 1 and self.top_p == 1:
            return [scorer.sample(memory, own) for memory, own in pairs]
        return [scorer.sample_tempered(memory, self.temperature, self.top_p, own) for memory, own in pairs]


@dataclass
class _Draft:
    """A prompt and what has been generated after it."""

    prompt: str
    generator: torch.Generator
    memory: Memory
    length: int  # of the tokens that the memory has read
    tokens: int = 0
    rows: list[list[int]] = field(default_factory=lambda: [[]])

    def text(self, scorer: Scorer, stop: Sequence[str]) -> tuple[str, bool]:
        """The text up to the first of the `stop` strings after the prompt, and whether there is one."""
        # The prompt's last line is enough to space what follows it.
        line_start = (self.prompt if has_rows(scorer, self.prompt) else self.prompt.rstrip()).rfind("\n") + 1
        first = self.prompt[:line_start] + scorer.vocabulary.continued(self.prompt[line_start:], self.rows[0])
        text = "\n".join([first, *(scorer.vocabulary.continued("", row) for row in self.rows[1:])])
        start = len(text) - len(added_text(self.prompt, text))
        found = [place for each in stop if (place := text.find(each, start)) >= 0]
        return text[: min(found, default=None)], bool(found)


def added_text(prompt: str, text: str) -> str:
    """What generation added to the prompt, whose trailing spaces it may have dropped."""
    kept = len(prompt.rstrip(" "))
    return re.sub(rf"\A {{0,{len(prompt) - kept}}}", "", text[kept:])


def generate(scorer: Scorer, prompts: Sequence[str], decoding: Decoding, seeds: Sequence[int | None]) -> list[str]:
    """Each prompt with its continuation."""
    ids = prompt_ids(scorer, prompts)
    order = sorted(range(len(prompts)), key=lambda place: len(ids[place]))
    texts = dict[int, str]()
    for first in range(0, len(order), _BATCH):
        places = order[first : first + _BATCH]
        memories = scorer.read([ids[place] for place in places])
        drafts = [
            _Draft(prompts[place], _generator(scorer, seeds[place]), memory, len(ids[place]))
            for place, memory in zip(places, memories, strict=True)
        ]
        _complete(scorer, drafts, decoding)
        texts |= {place: draft.text(scorer, decoding.stop)[0] for place, draft in zip(places, drafts, strict=True)}
    return [texts[place] for place in range(len(prompts))]


def _generator(scorer: Scorer, seed: int | None) -> torch.Generator:
    generator = torch.Generator(scorer.device)
    return generator.manual_seed(generator.seed() if seed is None else seed % 2**64)


def _complete(scorer: Scorer, drafts: list[_Draft], decoding: Decoding) -> None:
    """Longer texts wait for the shortest to catch up, since only caches of one length take a step together."""
    waiting = drafts if decoding.max_tokens else []
    while waiting:
        shortest = min(draft.length for draft in waiting)
        batch = [draft for draft in waiting if draft.length == shortest]
        waiting = [draft for draft in waiting if draft.length != shortest]
        tokens = decoding.choose(scorer, [draft.memory for draft in batch], [draft.generator for draft in batch])
        going = [pair for pair in zip(batch, tokens, strict=True) if _append(scorer, *pair, decoding)]
        if not going:
            continue
        memories = scorer.advance([draft.memory for draft, _ in going], np.array([token for _, token in going]))
        for (draft, token), memory in zip(going, memories, strict=True):
            is_reset = token == scorer.vocabulary.eos and not scorer.spans_lines
            draft.memory = scorer.read([[token]])[0] if is_reset else memory
            draft.length = 1 if is_reset else draft.length + 1
            waiting.append(draft)


def _append(scorer: Scorer, draft: _Draft, token: int, decoding: Decoding) -> bool:
    """Returns whether the text goes on."""
    if token != scorer.vocabulary.eos:
        draft.rows[-1].append(token)
    elif decoding.multiline:
        draft.rows.append([])
    else:
        return False
    draft.tokens += 1
    return draft.tokens < decoding.max_tokens and not (decoding.stop and draft.text(scorer, decoding.stop)[1])
