"""Ranking metrics. With one right answer at rank r (Järvelin and Kekäläinen, 2002):

    recall@k = [r ≤ k],   NDCG@k = [r ≤ k] / log2(1 + r),   reciprocal rank = 1 / r

`top*` and `mrr` treat `<eos>` as a word. In the others it is neither a target nor a competitor, and a target outside
the vocabulary is a miss.
"""

import numpy as np

from lmtrain.data.token_files import Text
from lmtrain.errors import InputError

_TOP_K, _ITEM_K = (1, 5, 10), (1, 5, 10, 20)


def ranking_metrics(
    text: Text, positions: np.ndarray, ranks: np.ndarray, is_behind_end: np.ndarray
) -> dict[str, np.ndarray]:
    """Each metric's value for every token that counts in it."""
    among_items = np.where(text.is_unknown(positions), np.inf, np.maximum(ranks - is_behind_end, 1))
    items = among_items[text.tokens[positions] != text.eos]
    return (
        {f"top{k}": ranks <= k for k in _TOP_K}
        | {"mrr": 1 / ranks, "mrr_without_eos": 1 / items}
        | {f"recall_at_{k}": items <= k for k in _ITEM_K}
        | {f"ndcg_at_{k}": (items <= k) / np.log2(1 + items) for k in _ITEM_K[1:]}
    )


def last_items(text: Text) -> np.ndarray:
    """The position of each row's last token before its `<eos>`."""
    ends = np.asarray(text.row_ends, np.int64)
    if not len(positions := ends[np.diff(ends, prepend=0) > 1] - 2):
        raise InputError("every row is empty, so there is no last item to score")
    return positions
