"""The log-likelihood of a continuation, as lm-evaluation-harness defines it (Biderman et al., 2024).

    log P(continuation | context) = Σ_{t ≥ s} log P(x_t | x_<t) − the cost of spelling its unknown words

x is the two texts tokenised as one, and s is how many tokens x shares with the context, tokenised without its trailing
whitespace. A token that spans the boundary is thus scored with the continuation, and no character of that is free.
"""

from collections.abc import Sequence
from itertools import islice, pairwise

import numpy as np

from lmtrain.data.vocabulary.vocabulary import UNKNOWN
from lmtrain.inference.evaluation import spelling_cost
from lmtrain.inference.prompting.encoding import encoded, has_rows, with_unk
from lmtrain.inference.scorer import Continuation, Likelihood, Scorer

BLOCK = 1024  # requests that are tokenised, and sorted into batches, at once


def loglikelihoods(
    scorer: Scorer, contexts: Sequence[str], continuations: Sequence[str], window: int | None = None
) -> list[Likelihood]:
    """With `window`, long texts are cut into pieces that the model reads apart, as the harness cuts them."""
    blocks = (slice(first, first + BLOCK) for first in range(0, len(contexts), BLOCK))
    return [each for block in blocks for each in _score_block(scorer, contexts[block], continuations[block], window)]


def _score_block(
    scorer: Scorer, contexts: Sequence[str], continuations: Sequence[str], window: int | None
) -> list[Likelihood]:
    texts = [context + continuation for context, continuation in zip(contexts, continuations, strict=True)]
    context_ids = encoded(scorer, [context.rstrip() for context in contexts])
    costs = []
    pieces = []
    for text, ids, context in zip(texts, encoded(scorer, texts), context_ids, strict=True):
        known = with_unk(scorer, ids)
        start = _shared_length(known, with_unk(scorer, context))
        costs.append(_spelling_cost(ids) - _spelling_cost(context[:start]))
        whole = Continuation(known, start)
        is_cut = not scorer.spans_lines and (scorer.reads_documents or has_rows(scorer, text))
        rows = _rows(whole, scorer.vocabulary.eos) if is_cut else [whole]
        pieces.append([piece for row in rows for piece in _windows(row, window or len(ids))])
    scores = iter(scorer.likelihoods([piece for own in pieces for piece in own]))
    results = []
    for own, cost in zip(pieces, costs, strict=True):
        parts = list(islice(scores, len(own)))
        is_greedy = not cost and all(part.is_greedy for part in parts)
        results.append(Likelihood(sum(part.log_prob for part in parts) - cost, is_greedy))
    return results


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.flatnonzero(first[:length] != second[:length]).min(initial=length))


def _spelling_cost(ids: np.ndarray) -> float:
    return float(spelling_cost(ids[ids >= UNKNOWN] - UNKNOWN).sum())


def _rows(text: Continuation, eos: int) -> list[Continuation]:
    """Each row, from the `<eos>` before it to its own."""
    bounds = pairwise([*np.flatnonzero(text.ids == eos).tolist(), len(text.ids)])
    return [Continuation(text.ids[first : last + 1], max(1, text.start - first)) for first, last in bounds]


def _windows(text: Continuation, size: int) -> list[Continuation]:
    """Each piece scores up to `size` tokens, and is filled up with what came before them. None is empty."""
    pieces = []
    for first in range(text.start, len(text.ids), size):
        stop = min(first + size, len(text.ids))
        lower = max(0, stop - size - 1)
        pieces.append(Continuation(text.ids[lower:stop], first - lower))
    return pieces
