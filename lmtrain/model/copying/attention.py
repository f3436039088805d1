"""The pointer-sentinel mixture (Merity, Xiong, Bradbury and Socher, 2016), and its attention in plain torch.

    p(i) = g · p_head(i) + Σ_{j: x_j = i} a_j
    (a, g) = softmax(q · k_j + b_distance + Σ_{m ≤ match(j)} c_m, sentinel)

j runs over the last W inputs x, and `pointer` makes the query q and their keys k_j. match(j) counts how many of the
words before x_j are also the latest words, and the state gives each length its gain c_m. Narrow keys can't tell rare
words apart, and so would miss most repeated names and phrases.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lmtrain.heads.arguments import IGNORE_INDEX

_OUTSIDE = -1e30  # finite, so that a window without the target still has finite gradients
_BLOCK = 512  # positions that are scored at once, so that memory is linear in the length


class Window(NamedTuple):
    """The inputs of attention for T positions after P earlier ones. Each attends over the last W, itself included."""

    queries: Tensor  # [B, T, K]
    sentinel: Tensor  # [B, T] the logit of not copying
    keys: Tensor  # [B, T, K]
    all_keys: Tensor  # [B, P + T, K] with P < W, and without a gradient
    ids: Tensor  # [B, P + T] the word that each position holds
    by_distance: Tensor  # [W] biases, the farthest first
    by_match: Tensor  # [B, T, M] what a place gains if at least 1, 2, .. M words before it are the latest words
    reach: Tensor | None = None  # [B, T] among packed documents, how many places back each position's own goes

    def last(self) -> "Window":
        """The window of the last position alone."""
        size = len(self.by_distance)
        own = (part[:, -1:] for part in (self.queries, self.sentinel, self.keys))
        held = self.all_keys[:, -size:], self.ids[:, -size:]
        reach = None if self.reach is None else self.reach[:, -1:]
        return Window(*own, *held, self.by_distance, self.by_match[:, -1:], reach)  # type: ignore[call-arg]


def log_attention(window: Window) -> Tensor:
    """[B, T, W + 1] over each position's window, the farthest first, and then its sentinel."""
    places = _places(window)
    steps = window.keys.shape[1]
    keys = torch.cat([window.all_keys[:, :-steps], window.keys], 1)
    past = keys.shape[1] - steps
    bands = []
    for start in range(0, steps, _BLOCK):
        block = slice(start, start + _BLOCK)
        first = max(0, past + start + 1 - len(window.by_distance))
        scores = window.queries[:, block] @ keys[:, first : past + block.stop].mT
        bands.append(scores.gather(2, (places[block] - first).clamp(min=0).expand(len(scores), -1, -1)))
    is_outside = places < (0 if window.reach is None else places[:, -1:] - window.reach[..., None])
    band = _with_match_gains(torch.cat(bands, 1) + window.by_distance, window, is_outside)
    band = band.masked_fill(is_outside, _OUTSIDE)
    return torch.cat([band, window.sentinel[..., None]], 2).log_softmax(2)


def _with_match_gains(band: Tensor, window: Window, is_outside: Tensor) -> Tensor:
    """Adds the gain c_m for each matching length m. A match must lie wholly inside the window."""
    if not window.by_match.shape[2]:
        return band
    held = window_ids(window).masked_fill(is_outside, -1)
    matches = torch.ones_like(band, dtype=torch.bool)
    for length, gain in zip(range(1, band.shape[2]), window.by_match.unbind(2), strict=False):
        matches = matches & F.pad(held[..., :-length] == held[..., -length, None], (length, 0))
        band = band + matches * gain[..., None]
    return band


def window_ids(window: Window) -> Tensor:
    """[B, T, W] the words in each position's window. Places before the text get no attention."""
    size = len(window.by_distance)
    return F.pad(window.ids, (size - 1, 0)).unfold(1, size, 1)[:, -window.keys.shape[1] :]


def mixed(attention: Tensor, holds_word: Tensor, from_head: Tensor) -> Tensor:
    """A token's log-probability under the mixture. `holds_word` marks where the window has that token."""
    parts = attention[..., :-1].masked_fill(~holds_word, _OUTSIDE), (attention[..., -1] + from_head)[..., None]
    return torch.cat(parts, -1).logsumexp(-1)


def reference_loss(window: Window, target: Tensor, from_head: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the summed loss, and [B, T] the head's share of each target's probability."""
    attention = log_attention(window)
    counted = target != IGNORE_INDEX
    log_prob = mixed(attention, window_ids(window) == target[..., None], from_head)
    return -(log_prob * counted).sum(), (attention[..., -1] + from_head - log_prob).detach().exp() * counted


def _places(window: Window) -> Tensor:
    """[T, W] the indices of each position's window among the P + T keys. Negative ones come before the text."""
    _, length = window.ids.shape
    steps = window.keys.shape[1]
    device = window.keys.device
    last = torch.arange(length - steps, length, device=device)
    return last[:, None] + torch.arange(1 - len(window.by_distance), 1, device=device)
