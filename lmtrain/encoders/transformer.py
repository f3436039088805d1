"""A pre-norm causal transformer with rotary positions.

Training sees each sequence alone. Outside training a window of `seq_len` slides by half its length, so that
every token past the first window has at least that half as its context.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmtrain.config.encoders import TransformerOptions
from lmtrain.encoders.base import Encoder, State
from lmtrain.encoders.dropout import dropout


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


class _Block(nn.Module):
    def __init__(self, options: TransformerOptions) -> None:
        super().__init__()
        dim, self.heads, self.p = options.dim, options.heads, options.dropout
        self.attention_norm, self.mlp_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.qkv, self.attention_out = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim, bias=False)
        inner, self.attention_p = options.feedforward or 4 * dim, options.attention_dropout
        self.mlp_in, self.mlp_out = nn.Linear(dim, inner, bias=False), nn.Linear(inner, dim, bias=False)
        for branch_end in (self.attention_out, self.mlp_out):  # so that the branches don't drown the embeddings
            nn.init.normal_(branch_end.weight, std=0.02 / (2 * options.layers) ** 0.5)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each [B, heads, T, dim / heads]
        q, k, p = _rotate(q, cos, sin), _rotate(k, cos, sin), self.attention_p if self.training else 0.0
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)
        x = x + dropout(self.attention_out(attended.transpose(1, 2).flatten(2)), self.p, self.training)
        return x + dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)))), self.p, self.training)


class Transformer(Encoder):
    def __init__(self, options: TransformerOptions, seq_len: int) -> None:
        super().__init__(options, seq_len)
        self.window = seq_len
        self.blocks = nn.ModuleList(_Block(options) for _ in range(options.layers))
        self.norm = nn.LayerNorm(self.dim)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        if self.training:
            return self._encode(x), ()
        # The state is the current window's inputs, so windows fall in the same places however the text is cut.
        done = state[0].shape[1] if state else 0
        pending, stride, outputs = torch.cat([*state, x], 1), max(1, self.window // 2), []
        while True:
            if done < self.window:
                outputs.append(self._encode(pending[:, : self.window])[:, done:])
            if pending.shape[1] <= self.window:
                return torch.cat(outputs, 1), (pending,)
            pending, done = pending[:, stride:], self.window - stride

    def _encode(self, x: Tensor) -> Tensor:
        half = self.dim // self.options.heads // 2
        frequencies = 10_000 ** -(torch.arange(half, device=x.device) / half)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * frequencies  # [T, half]
        cos, sin = angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.norm(x)
