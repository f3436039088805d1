"""Prompts as ids. Each starts with `<eos>`, and a line break is `<eos>` too unless the model has a token for it."""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from lmtrain.data.vocabulary.vocabulary import UNKNOWN
from lmtrain.inference.scorer import Scorer


def has_rows(scorer: Scorer, text: str) -> bool:
    """Whether the model reads the text as several rows."""
    return "\n" in text and not scorer.keeps_newlines()


def encoded(scorer: Scorer, texts: Sequence[str]) -> list[np.ndarray]:
    """Each text's ids, where an unknown word is UNKNOWN plus its length in bytes."""
    rows = [text.split("\n") if has_rows(scorer, text) else [text] for text in texts]
    ids, ends = scorer.vocabulary.encode_lines(list(chain.from_iterable(rows)), are_whole=False)
    stops = ends[np.cumsum([len(own) for own in rows], dtype=np.int64) - 1]
    ids = np.roll(ids, 1).astype(np.int64)  # the <eos> that closes one text now opens the next
    return [ids[start:stop] for start, stop in pairwise([0, *stops.tolist()])]


def with_unk(scorer: Scorer, ids: np.ndarray) -> np.ndarray:
    return np.where(ids >= UNKNOWN, scorer.vocabulary.unk or 0, ids)


def prompt_ids(scorer: Scorer, prompts: Sequence[str]) -> list[list[int]]:
    """What the model reads of each prompt. One that was trained on single rows reads only the last."""
    if not scorer.spans_lines:
        prompts = [prompt.rpartition("\n")[2] if has_rows(scorer, prompt) else prompt for prompt in prompts]
    return [with_unk(scorer, ids).tolist() for ids in encoded(scorer, prompts)]
