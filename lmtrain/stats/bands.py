"""Bands of words by frequency, with narrower rows for rarer words. The adaptive input and head share them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import nn

from lmtrain.stats import WordCounts

_NARROWEST = 8
_CANDIDATES = 200


class BandWeights(NamedTuple):
    """What an adaptive input offers for tying."""

    rows: list[nn.Parameter]  # of each band. The first has a spare row for each later band
    projections: list[nn.Parameter]  # [dim, width] of each later band


def cheapest_cutoffs(probs: np.ndarray) -> list[int]:
    """The cutoffs with the fewest expected logits a token, for probabilities in falling order."""
    words = len(probs)
    tails = min(max(1, round(math.log10(words)) - 2), 4)
    points = np.unique(np.geomspace(1, words, _CANDIDATES).round().astype(int))
    mass = np.cumsum(probs)[points - 1]
    # A cluster from one point to a later one costs its size, as often as a token falls in it.
    cluster_cost = np.where(points[:, None] < points, (mass - mass[:, None]) * (points - points[:, None]), np.inf)
    cost, starts = points.astype(float), []
    for _ in range(tails):
        starts.append((cost[:, None] + cluster_cost).argmin(0))
        cost = (cost[:, None] + cluster_cost).min(0)
    cutoffs, end = [], len(points) - 1
    for start in reversed(starts):
        end = start[end]
        cutoffs.append(int(points[end]))
    return cutoffs[::-1]


def band_cutoffs(counts: WordCounts, given: Sequence[int]) -> list[int]:
    probs = counts.unigram[counts.by_frequency]
    return [cutoff for cutoff in given or cheapest_cutoffs(probs) if cutoff < len(probs)]


def band_width(dim: int, shrink: float, band: int) -> int:
    return max(min(dim, _NARROWEST), int(dim / shrink**band))
