"""A pre-norm causal transformer with rotary positions. Its window is `seq_len`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmtrain.config.components import TransformerOptions
from lmtrain.encoders import State
from lmtrain.encoders.dropout import dropout
from lmtrain.encoders.windowed import Windowed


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

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: State = ()) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and the keys and values with those of `cache` before them."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each [B, heads, T, dim / heads]
        q, k, p = _rotate(q, cos, sin), _rotate(k, cos, sin), self.attention_p if self.training else 0.0
        visible = None
        if cache:
            k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)
            if x.shape[1] > 1:
                visible = x.new_ones(x.shape[1], k.shape[2], dtype=torch.bool).tril(cache[0].shape[2])
        attended = F.scaled_dot_product_attention(q, k, v, visible, dropout_p=p, is_causal=not cache)
        x = x + dropout(self.attention_out(attended.transpose(1, 2).flatten(2)), self.p, self.training)
        return x + dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)))), self.p, self.training), k, v


class Transformer(Windowed):
    onnx_form = "transformer"
    is_capturable = True

    def __init__(self, options: TransformerOptions, seq_len: int) -> None:
        super().__init__(options, seq_len)
        self.window = seq_len
        self.blocks = nn.ModuleList(_Block(options) for _ in range(options.layers))
        self.norm = nn.LayerNorm(self.dim)

    def encode(self, x: Tensor) -> Tensor:
        return self.encode_after(x, ())[0]

    def encode_after(self, x: Tensor, cache: State) -> tuple[Tensor, State]:
        half, done = self.dim // self.options.heads // 2, cache[0].shape[2] if cache else 0
        frequencies = 10_000 ** -(torch.arange(half, device=x.device) / half)
        angles = torch.arange(done, done + x.shape[1], device=x.device)[:, None] * frequencies  # [T, half]
        cos, sin, extended = angles.cos(), angles.sin(), []
        for index, block in enumerate(self.blocks):
            x, *both = block(x, cos, sin, cache[2 * index : 2 * index + 2])
            extended += both
        return self.norm(x), tuple(extended)
