"""The queries and keys of copying. The key of the input x_j is the sum of two parts.

    cache:    k_j = α U x_j / rms(x_j) + β q_{j-1} / |q_{j-1}|,   where q_j = Q h_j
    states:   k_j = U h_j + V h_{j-1}

The first part lets a query ask for a kind of word. The second lets it ask what followed a state like its own, as a
neural cache does (Grave, Joulin and Usunier, 2017). Keys from earlier batches get no gradient, so V learns only from
the nearest few. A cache's keys reuse Q, which learns from the whole window.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmtrain.model.copying.attention import Window
from lmtrain.runtime.arithmetic import autocast
from lmtrain.stats.sequences import document_positions

SENTINEL = 5.0  # with the starting biases, it leaves copying a fifth of the mass or so
WORD_GAIN = 0.06  # α. It is small so that U, which also learns from the nearest keys alone, moves slowly
CACHE_GAIN = 6.0  # β
EPSILON = 1e-8
_NARROWEST_KEY, _WIDEST_KEY = 16, 128
_MATCH_GAIN = 1.5  # at the start, for each matching word
_NEAR = 16  # the starting attention falls as 1 / (_NEAR + distance)


class Projections(NamedTuple):
    queries: Tensor  # [B, T, K]
    own: Tensor  # [B, T, K] what a position adds to its own key
    following: Tensor  # [B, T, K] what it adds to the next key
    sentinel: Tensor  # [B, T, 1]
    by_match: Tensor  # [B, T, M]


class Pointer(nn.Module):
    """Makes each position's `Window`. A subclass says how the keys are made."""

    #: The state holds the latest keys, their ids, and what the last hidden state adds to the next key.
    state_size = 3
    narrowing: int  # the model's width over the keys'
    vectors: int  # of the keys' width, that are projected from a state
    reads_dropout: bool  # whether it gets the states after their dropout, whose noise then stays in the window's keys

    def __init__(self, dim: int, size: int, matches: int) -> None:
        super().__init__()
        self.size = size
        self.matches = matches
        self.width = min(max(dim // self.narrowing, _NARROWEST_KEY), _WIDEST_KEY)
        self.parts = [*[self.width] * self.vectors, 1, matches]
        self.projection = nn.Linear(dim, sum(self.parts))
        nn.init.constant_(self.projection.bias[sum(self.parts) - matches :], _MATCH_GAIN)
        self.by_distance = nn.Parameter(-torch.log1p(torch.arange(size).flip(0) / _NEAR))

    def forward(
        self, hidden: Tensor, embedded: Tensor, ids: Tensor, state: tuple[Tensor, ...], document_end: int | None = None
    ) -> tuple[Window, tuple[Tensor, ...]]:
        """For the states [B, T, dim] that follow `ids` [B, T]. Nothing is copied from before a `document_end`."""
        queries, own, following, sentinel, by_match = self._project(hidden, embedded)
        past_keys, past_ids, before = state or (own[:, :0].detach(), ids[:, :0], torch.zeros_like(own[:, :1]))
        before = torch.cat([before, following[:, :-1]], 1)
        ids = torch.cat([past_ids, ids], 1)
        reach = None
        if document_end is not None:
            own_places = slice(past_ids.shape[1], None)
            reach = document_positions(ids, document_end)[:, own_places]
            before = before.masked_fill(ids[:, own_places, None] == document_end, 0)
        keys = own + before
        all_keys = torch.cat([past_keys, keys.detach()], 1)
        window = Window(queries, sentinel.squeeze(2) + SENTINEL, keys, all_keys, ids, self.by_distance, by_match, reach)
        first = max(0, ids.shape[1] - (self.size - 1))
        return window, (all_keys[:, first:], ids[:, first:], following[:, -1:])

    def _project(self, hidden: Tensor, embedded: Tensor) -> Projections:
        raise NotImplementedError


class CachePointer(Pointer):
    narrowing = 4
    vectors = 1
    reads_dropout = False

    def __init__(self, dim: int, size: int, matches: int) -> None:
        super().__init__(dim, size, matches)
        self.word_keys = nn.Linear(dim, self.width, bias=False)

    def _project(self, hidden: Tensor, embedded: Tensor) -> Projections:
        queries, sentinel, by_match = _linear(self.projection, hidden).split(self.parts, 2)
        words = F.rms_norm(embedded.to(queries.dtype), embedded.shape[2:], eps=EPSILON)
        own = WORD_GAIN * _linear(self.word_keys, words)
        following = CACHE_GAIN * self.width**-0.5 * F.rms_norm(queries, (self.width,), eps=EPSILON)
        return Projections(queries, own, following, sentinel, by_match)


class StatePointer(Pointer):
    narrowing = 8
    vectors = 3
    reads_dropout = True

    def _project(self, hidden: Tensor, embedded: Tensor) -> Projections:
        return Projections(*_linear(self.projection, hidden).split(self.parts, 2))


POINTERS = {"cache": CachePointer, "states": StatePointer}


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """The result has the weights' type."""
    dtype = layer.weight.dtype
    if x.is_cpu:
        return layer(x).to(dtype)
    with autocast(x.device, None):  # on a GPU, autocast's copies would take longer than this small product
        return layer(x.to(dtype))
