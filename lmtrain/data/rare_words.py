"""Teaching a model how likely an unknown word is, when its vocabulary holds every word of its training text.

    P(unseen word) ≈ N₁ / N,   where N₁ of the text's N tokens are words that occur once (Good, 1953)

So those words stand in for `<unk>`. Each pass draws a new share of them, and the others train as themselves.
"""

import numpy as np

from lmtrain.data.vocabulary import Vocabulary

_SHARE = 0.75  # N₁ / (N₁ + 2 N₂) in prose, which leaves the words seen once their own Good-Turing estimate
_STEPS = 64  # a share of so many steps is exact in binary, and keeps the sum of the counts


def unknown_share(vocabulary: Vocabulary) -> float:
    """Zero if `<unk>` is common already, or if the vocabulary meets new text with pieces or unseen words."""
    counts, unk, once = vocabulary.counts, vocabulary.unk, len(vocabulary.seen_once())
    if unk is None or vocabulary.tokenizer_json or not once or not np.delete(counts, [unk, vocabulary.eos]).all():
        return 0.0
    return max(0, round(_STEPS * (_SHARE - counts[unk] / once))) / _STEPS


def ids_in_pass(vocabulary: Vocabulary, seed: int, epoch: int) -> np.ndarray | None:
    """[V] the id as which each word trains, or None if that is always its own."""
    if not vocabulary.unknown_share:
        return None
    ids, once = np.arange(len(vocabulary)), vocabulary.seen_once()
    draws = np.random.default_rng([seed, epoch, len(ids)]).random(len(once))
    ids[once[draws < vocabulary.unknown_share]] = vocabulary.unk or 0
    return ids
