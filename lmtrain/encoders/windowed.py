"""Encoders that attend over a window, with a key-value cache.

Training sees each sequence alone. Outside training the window slides by its stride, so that every token past the
first window has the rest of a window as its context. Windows fall in the same places however the text is chunked.
"""

from typing import Any

import torch
from torch import Tensor

from lmtrain.config.components import WindowedOptions
from lmtrain.encoders.base import Encoder, State


class Windowed(Encoder):
    """A subclass needs only `encode`, and may add a cache with `encode_after`.

    Its state is the current window's inputs, followed by that cache.
    """

    options_class = WindowedOptions
    window: int

    def __init__(self, options: Any, seq_len: int) -> None:
        super().__init__(options, seq_len)
        self.window = self.window_for(options, seq_len)

    @classmethod
    def window_for(cls, options: Any, seq_len: int) -> int:
        return seq_len

    def forward(self, x: Tensor, state: State, positions: Tensor | None = None) -> tuple[Tensor, State]:
        if self.training:
            return self.encode(x) if positions is None else self.encode_documents(x, positions), ()
        window_inputs = state[0] if state else x[:, :0]
        cache = state[1:]
        outputs = []
        while x.shape[1]:
            if window_inputs.shape[1] == self.window:
                window_inputs = window_inputs[:, self.stride :]
                cache = ()
            room = self.window - window_inputs.shape[1]
            new, x = x[:, :room], x[:, room:]
            window_inputs = torch.cat([window_inputs, new], 1)
            hidden, cache = self.encode_after(new if cache else window_inputs, cache)
            outputs.append(hidden[:, -new.shape[1] :])
        return torch.cat(outputs, 1), (window_inputs, *cache)

    @property
    def stride(self) -> int:  # type: ignore[override]
        return max(1, self.window // 2)

    @property
    def run_up(self) -> int:
        return self.window - self.stride

    def encode(self, x: Tensor) -> Tensor:
        """The hidden states [B, T, dim] of whole sequences, where T is at most the window."""
        raise NotImplementedError

    def encode_documents(self, x: Tensor, positions: Tensor) -> Tensor:
        """`encode` for packed documents, in a subclass that sets `separates_documents`."""
        raise NotImplementedError

    def encode_after(self, x: Tensor, cache: State) -> tuple[Tensor, State]:
        """The hidden states of `x` after the cached positions, and a new cache of both, with the batch first.

        While the cache is empty, `x` is the whole window so far.
        """
        return self.encode(x), ()
