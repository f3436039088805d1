"""The pointer-sentinel mixture (Merity, Xiong, Bradbury and Socher, 2016).

    p(i) = g · p_head(i) + Σ_{j: x_j = i} a_j,   with (a, g) = softmax(q · k_j + b_distance, sentinel)

j runs over the last W inputs x. The key k_j is made from the states after and before x_j. The first lets a query ask
for a kind of word. The second lets it ask what followed a state like its own, as a neural cache does (Grave, Joulin
and Usunier, 2017).
"""

import torch
from torch import Tensor, nn

from lmtrain.model.copying.window import Window

_NARROWEST_KEY, _WIDEST_KEY = 16, 128  # an eighth of the model's width, between these
SENTINEL = 5.0  # with the starting biases, it leaves copying a fifth of the mass or so
_NEAR = 16  # the starting attention falls as 1 / (_NEAR + distance)


class Pointer(nn.Module):
    #: The state holds the latest keys, their ids, and what the last hidden state adds to the next key.
    state_size = 3

    def __init__(self, dim: int, size: int) -> None:
        super().__init__()
        self.size, self._width = size, min(max(dim // 8, _NARROWEST_KEY), _WIDEST_KEY)
        self.projection = nn.Linear(dim, 3 * self._width + 1)
        self.by_distance = nn.Parameter(-torch.log1p(torch.arange(size).flip(0) / _NEAR))

    def forward(self, hidden: Tensor, ids: Tensor, state: tuple[Tensor, ...]) -> tuple[Window, tuple[Tensor, ...]]:
        """For the states [B, T, dim] that follow `ids` [B, T]."""
        queries, own, following, sentinel = self.projection(hidden).to(self.by_distance.dtype).split(self._width, 2)
        past_keys, past_ids, before = state or (own[:, :0].detach(), ids[:, :0], torch.zeros_like(own[:, :1]))
        keys = own + torch.cat([before, following[:, :-1]], 1)
        all_keys, ids = torch.cat([past_keys, keys.detach()], 1), torch.cat([past_ids, ids], 1)
        window = Window(queries, sentinel[..., 0] + SENTINEL, keys, all_keys, ids, self.by_distance)
        first = max(0, ids.shape[1] - (self.size - 1))
        return window, (all_keys[:, first:], ids[:, first:], following[:, -1:])
