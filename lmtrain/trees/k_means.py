"""Word classes from a model's states, by k-means (Lloyd, 1982). It lowers

    Σ_i p_i · |x_i - the centroid of i's class|²,   where x_i is the whitened mean state before word i

If the states before a class were Gaussian with one shared covariance, this would be the exchange objective with the
state in place of the previous word.
"""

import numpy as np
import torch

_ITERATIONS = 25
_BLOCK_WORDS = 1 << 14
_RIDGE = 0.1  # of the mean variance, so that whitening doesn't blow up directions that hold only noise


def state_classes(features: np.ndarray, unigram: np.ndarray, count: int, *, whiten: bool = True) -> np.ndarray:
    """[V]. Words whose features are all zero go in one more class."""
    seen = np.flatnonzero(features.any(1))
    seen, classes = seen[np.argsort(-unigram[seen], kind="stable")], np.full(len(features), count)
    if not len(seen):
        return classes
    weights = torch.from_numpy(unigram[seen] / unigram[seen].sum()).float()[:, None]
    points = torch.from_numpy(features[seen]).float()
    points = _whitened(points, weights) if whiten else points
    centroids = points[:count].clone()  # the commonest words start apart
    for _ in range(_ITERATIONS):
        offsets = centroids.square().sum(1) / -2
        nearest = torch.cat(
            [torch.addmm(offsets, block, centroids.T).argmax(1) for block in points.split(_BLOCK_WORDS)]
        )
        mass = weights.new_zeros(len(centroids), 1).index_add_(0, nearest, weights)
        sums = torch.zeros_like(centroids).index_add_(0, nearest, weights * points)
        centroids = torch.where(mass > 0, sums / mass, centroids)
    classes[seen] = nearest.numpy()
    return classes


def _whitened(points: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    points = points - (weights * points).sum(0)
    variances, axes = torch.linalg.eigh(((weights * points).T @ points).double())
    points = points @ (axes / (variances + _RIDGE * variances.mean() + 1e-20).sqrt()).float()
    return torch.nn.functional.normalize(points)  # or rare words, whose means are noisy, would lie far from all
