"""Distributions of negative words.

With replacement, a draw costs O(1) and never leaves the device. Without, word i is included with probability

    π_i = min(1, c · q_i),   with c such that they sum to K

by systematic sampling (Madow, 1949) on the host, and the proposal is π / K. Frequent words are then always present,
once, and add no variance.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from lmtrain.config.components import SampledOptions
from lmtrain.runtime import jit
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.transfer import upload
from lmtrain.stats.corpus import Corpus, WordCounts, as_array
from lmtrain.stats.sequences import Bigrams

_SUCCESSORS = 16

UNIGRAM_WEIGHTS: dict[str, Callable[[WordCounts, float], np.ndarray]] = {
    "unigram": lambda counts, power: (counts.unigram / counts.unigram.max()) ** power,
    "log_uniform": lambda counts, power: np.log1p(1 / (counts.ranks + 1)),
    "uniform": lambda counts, power: np.ones(len(counts.counts)),
}


@jit.compiled
def _alias_table(probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The alias method (Walker, 1977): keep a uniformly drawn column with probability `keep` or take its alias."""
    keep, alias = probs * len(probs), np.arange(len(probs))
    small, large = list(np.flatnonzero(keep < 1)), list(np.flatnonzero(keep >= 1))
    while small and large:
        short = small.pop()
        alias[short] = large[-1]
        keep[large[-1]] -= 1 - keep[short]
        if keep[large[-1]] < 1:
            small.append(large.pop())
    return keep, alias


def _inclusion_probs(weights: np.ndarray, draws: int) -> np.ndarray:
    if draws >= len(weights):
        return np.ones(len(weights))
    falling = np.sort(weights)[::-1]
    scales = (draws - np.arange(draws)) / np.cumsum(falling[::-1])[::-1][:draws]  # if the words before are certain
    return np.minimum(1, weights * scales[np.argmax(scales * falling[:draws] <= 1)])


def _bigram_rows(bigrams: Bigrams) -> np.ndarray:
    """[2, V, M + 1] each word's M commonest successors and their counts. The last column stands for backing off."""
    words = len(bigrams.start) - 1
    order = np.lexsort((-bigrams.times, bigrams.previous))
    previous, count = bigrams.previous[order], bigrams.times[order]
    successor = np.repeat(np.arange(words), np.diff(bigrams.start))[order]
    place = np.arange(len(order)) - np.searchsorted(previous, previous)
    rows, top = np.zeros((2, words, _SUCCESSORS + 1), np.int32), place < _SUCCESSORS
    rows[:, previous[top], place[top]] = successor[top], count[top]
    # At least a third of the mass backs off, which bounds every importance weight.
    totals = np.bincount(previous, count, words)
    rows[1, :, -1] = 1.5 * totals - rows[1].sum(1) + 1
    return rows


class Proposal(nn.Module):
    """A unigram distribution, and for the bigram proposal a short row of successors for each word.

    A bigram distribution differs for each token, yet negatives are shared. So they come from the mean of the
    group's bigram distributions: pick one of its tokens, then a successor of that token's previous word.
    """

    probs: Tensor
    bigram_rows: Tensor
    keep: Tensor
    alias: Tensor

    def __init__(self, corpus: Corpus, options: SampledOptions) -> None:
        super().__init__()
        is_bigram = options.proposal == "bigram"
        weights = UNIGRAM_WEIGHTS["unigram" if is_bigram else options.proposal](corpus, options.power)
        probs = np.maximum(weights / weights.sum(), 1e-30)
        if not options.replacement:
            probs = _inclusion_probs(probs, options.negatives) / options.negatives
        self.register_buffer("probs", torch.from_numpy(probs))
        rows = np.zeros(0, np.int32)
        if is_bigram and not corpus.restoring:
            rows = corpus.cached("successors", _SUCCESSORS, lambda: _bigram_rows(corpus.bigrams("the bigram proposal")))
        self.register_buffer("bigram_rows", torch.from_numpy(rows))
        self.refresh()

    def refresh(self) -> None:
        self._host_probs = as_array(self.probs)
        self._running = self._host_probs.cumsum()
        for name, table in zip(("keep", "alias"), _alias_table(as_array(self.probs)), strict=True):
            self.register_buffer(name, torch.from_numpy(table).to(self.probs.device), persistent=False)

    def require_fit(self, words: int, is_bigram: bool) -> None:
        """For a loaded state."""
        rows, fits = self.bigram_rows, self.probs.shape == (words,) and bool((self.probs > 0).all())
        if is_bigram:
            fits = fits and rows.dim() == 3 and rows.shape[:2] == (2, words) and rows.numel() > 0
            fits = fits and int(rows.min()) >= 0 and int(rows[0].max()) < words
        if not fits:
            raise InputError(f"the saved proposal doesn't fit the head's {words:,} ids")

    def forward(
        self, target: Tensor, previous: Tensor | None, draws: int, certain: np.ndarray | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For groups of targets [G, n]: (negatives [G, draws], their probabilities, the targets' probabilities).

        With `certain` [G, m], which may be empty, a group's negatives are distinct and include those words.
        """
        if certain is not None:
            negatives, probs = (
                upload(torch.from_numpy(part), target.device) for part in self._distinct(draws, certain)
            )
            return negatives, probs, self.probs[target]
        shape, device = (len(target), draws), target.device
        column = torch.randint(len(self.probs), shape, device=device)
        kept = torch.rand(shape, dtype=torch.float64, device=device) < self.keep[column]
        negatives = torch.where(kept, column, self.alias[column])
        if previous is None:
            return negatives, self.probs[negatives], self.probs[target]

        successors, counts = self.bigram_rows[:, previous]  # each [G, n, M + 1]
        shares = counts.double() / counts.sum(2, keepdim=True)
        group = torch.arange(len(target), device=device)[:, None]
        token = torch.randint(previous.shape[1], shape, device=device)
        uniform = torch.rand(*shape, 1, dtype=torch.float64, device=device)
        choice = (shares[group, token, :-1].cumsum(2) <= uniform).sum(2)
        negatives = torch.where(choice == shares.shape[2] - 1, negatives, successors[group, token, choice])
        ids = torch.cat([negatives, target], 1)
        backed_off = shares[..., -1].mean(1, keepdim=True) * self.probs[ids]
        probs = backed_off + _mean_share(successors[..., :-1], shares[..., :-1], ids)
        return negatives, probs[:, :draws], probs[:, draws:]

    def _distinct(self, draws: int, certain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A group with fewer words is filled with its last one. An infinite probability leaves those no weight."""
        words, starts = len(self._running), torch.rand(len(certain), 1, dtype=torch.float64, device="cpu").numpy()
        points = (starts + np.arange(min(draws, words))) / draws
        drawn = np.searchsorted(self._running, points, side="right").clip(max=words - 1)
        if not certain.size:
            return drawn, self._host_probs[drawn]
        groups = [np.union1d(*parts) for parts in zip(drawn, certain, strict=True)]
        negatives = np.empty((len(groups), max(map(len, groups))), np.int64)
        probs = np.full(negatives.shape, np.inf)
        for ids, own_probs, group, sure in zip(negatives, probs, groups, certain, strict=True):
            ids[: len(group)], ids[len(group) :], own_probs[: len(group)] = group, group[-1], self._host_probs[group]
            own_probs[np.searchsorted(group, sure)] = 1 / draws
        return negatives, probs


def _mean_share(successors: Tensor, shares: Tensor, ids: Tensor) -> Tensor:
    """[G, k] the mean over a group's rows [G, n, M] of each id's share, as a difference of running sums."""
    listed, order = successors.flatten(1).sort(dim=1, stable=True)
    running = nn.functional.pad(shares.flatten(1).gather(1, order).cumsum(1), (1, 0))
    first, stop = (torch.searchsorted(listed, ids.to(listed.dtype), right=right) for right in (False, True))
    return (running.gather(1, stop) - running.gather(1, first)) / successors.shape[1]
