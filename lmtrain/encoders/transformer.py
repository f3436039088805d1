"""A pre-norm causal transformer (Vaswani et al., 2017), whose window is `seq_len`.

    x ← x + W_o attention(W_qkv norm(x)),   and then   x ← x + W_out f(W_in norm(x))

The `qwen3` design (Yang et al., 2025) has RMSNorm, also on each head's queries and keys, f(a, b) = silu(a) · b, and
rotary position embeddings (Su et al., 2021). The `rotary` design has those positions, LayerNorm and GELU. The
`sinusoidal` design is the decoder of Baevski and Auli (2019): it adds sinusoids to √d times the embeddings, has ReLU
and biases, and ends without a norm. In each, a group of query heads may share one head of keys and values.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lmtrain.config.components import TransformerOptions
from lmtrain.encoders.base import State, attention_multiply_adds
from lmtrain.encoders.dropout import dropout
from lmtrain.encoders.windowed import Windowed
from lmtrain.runtime.errors import InputError

FIRST_SINUSOID = 2  # the position of a window's first token, as in fairseq
_MOST_STORED_KEYS = 512  # beyond this, an attention matrix saves little time and takes much memory
RMS_EPSILON = 1e-6
EMBEDDING_SCALE = 8  # brings new embeddings near unit size, so that the blocks' first updates don't drown them
_OFFSET = 2.5  # added to one channel and taken from the next, which gives a network without biases two constants
OFFSET_CHANNELS = 2
OFFSET_SUM = 6.0  # about what those channels add up to in a new model's output, where the second's gain is -1


def _norm(options: TransformerOptions) -> nn.RMSNorm | nn.LayerNorm:
    return nn.RMSNorm(options.dim, RMS_EPSILON) if options.is_qwen3 else nn.LayerNorm(options.dim)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, dropout_p: float) -> Tensor:
    """Without the mask `visible`, several queries are a whole causal sequence, and a single one sees every key."""
    group = q.shape[1] // k.shape[1]
    if group > 1 and q.is_cuda and (visible is not None or q.dtype == torch.float32):
        # CUDA's kernel for these cases takes no groups, and its fallback would store the whole attention matrix.
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    if q.is_cpu and q.dtype == torch.bfloat16 and 1 < k.shape[2] <= _MOST_STORED_KEYS and not dropout_p:
        return _attend_by_products(q, k, v, visible)
    is_causal = visible is None and q.shape[2] > 1
    return F.scaled_dot_product_attention(q, k, v, visible, dropout_p, is_causal, enable_gqa=k.shape[1] < q.shape[1])


def _attend_by_products(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
    """Stores the attention matrix. In bf16 on a CPU, this is several times faster than torch's fused kernel."""
    batch, heads, steps, width = q.shape
    _, key_heads, keys, _ = k.shape
    if visible is None:
        visible = q.new_ones(steps, keys, dtype=torch.bool).tril(keys - steps)
    grouped = (q * width**-0.5).reshape(batch, key_heads, -1, width)  # a group's queries are the rows of one product
    scores = (grouped @ k.mT).view(batch, heads, steps, keys) + q.new_zeros(()).where(visible, -torch.inf)
    return (scores.softmax(3).view(batch, key_heads, -1, keys) @ v).view(q.shape)


class FusedLinear(nn.Linear):
    """Several projections in one matrix, with `parts` rows each. Muon should orthogonalise each of them alone."""

    def __init__(self, dim: int, parts: list[int], bias: bool) -> None:
        super().__init__(dim, sum(parts), bias)
        self.parts = parts


class _Block(nn.Module):
    def __init__(self, options: TransformerOptions) -> None:
        super().__init__()
        self.options = options
        dim = options.dim
        key_dim = options.key_heads * options.head_dim
        inner = options.inner_dim
        has_biases = not options.is_rotary
        self.attention_norm = _norm(options)
        self.mlp_norm = _norm(options)
        self.qkv = FusedLinear(dim, [dim, key_dim, key_dim], has_biases)
        self.attention_out = nn.Linear(dim, dim, has_biases)
        self.mlp_in = FusedLinear(dim, [inner, inner] if options.is_qwen3 else [inner], has_biases)
        self.mlp_out = nn.Linear(inner, dim, has_biases)
        if options.is_qwen3:
            self.query_norm = nn.RMSNorm(options.head_dim, RMS_EPSILON)
            self.key_norm = nn.RMSNorm(options.head_dim, RMS_EPSILON)
            for branch_start in (self.qkv, self.mlp_in):
                nn.init.normal_(branch_start.weight, std=dim**-0.5)
            for branch_end in (self.attention_out, self.mlp_out):
                nn.init.zeros_(branch_end.weight)
        elif options.is_rotary:
            for branch_end in (self.attention_out, self.mlp_out):  # so that the branches don't drown the embeddings
                nn.init.normal_(branch_end.weight, std=0.02 / (2 * options.layers) ** 0.5)
        else:
            nn.init.xavier_uniform_(self.qkv.weight)
            nn.init.xavier_uniform_(self.attention_out.weight)
            nn.init.zeros_(self.attention_out.bias)

    def forward(self, x: Tensor, rotation: State, visible: Tensor | None, cache: State) -> tuple[Tensor, ...]:
        """Returns (output,) in training, and otherwise (output, keys, values), the last two appended to `cache`."""
        if self.options.checkpointing and self.training:
            return (checkpoint(lambda x: self._forward(x, rotation, visible, cache)[0], x, use_reentrant=False),)
        output, keys, values = self._forward(x, rotation, visible, cache)
        return (output,) if self.training else (output, keys, values)

    def _forward(
        self, x: Tensor, rotation: State, visible: Tensor | None, cache: State
    ) -> tuple[Tensor, Tensor, Tensor]:
        options = self.options
        training = self.training
        q, k, v = self._heads(self.qkv(self.attention_norm(x)), rotation)
        if cache:
            k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)
        attended = _attend(q, k, v, visible, options.attention_dropout if training else 0.0)
        x = x + dropout(self.attention_out(attended.transpose(1, 2).flatten(2)), options.dropout, training)
        inner = dropout(self._activation(self.mlp_in(self.mlp_norm(x))), options.activation_dropout, training)
        return x + dropout(self.mlp_out(inner), options.dropout, training), k, v

    def _heads(self, qkv: Tensor, rotation: State) -> State:
        """The queries [B, heads, T, head_dim], and the keys and values [B, key_heads, T, head_dim]."""
        options = self.options
        q, k, v = (part.unflatten(2, (-1, options.head_dim)).transpose(1, 2) for part in qkv.split(self.qkv.parts, 2))
        if options.is_qwen3:
            exact = self.query_norm.weight.dtype
            q, k = self.query_norm(q.to(exact)), self.key_norm(k.to(exact))
        if rotation:
            q, k = _rotate(q, *rotation), _rotate(k, *rotation)
        return q.to(v.dtype), k.to(v.dtype), v

    def _activation(self, inner: Tensor) -> Tensor:
        if self.options.is_qwen3:
            gate, value = inner.chunk(2, -1)
            return F.silu(gate) * value
        return F.gelu(inner) if self.options.is_rotary else F.relu(inner)


class Transformer(Windowed):
    onnx_form = "transformer"

    def __init__(self, options: TransformerOptions, seq_len: int) -> None:
        super().__init__(options, seq_len)
        if (options.stride or 1) > seq_len:
            raise InputError(f"encoder.stride={options.stride} is longer than the window, data.seq_len={seq_len}")
        self.window = seq_len
        self.is_capturable = not options.checkpointing
        self.separates_documents = type(self) is Transformer  # `encode_documents` would skip a subclass's own code
        self.blocks = nn.ModuleList(_Block(options) for _ in range(options.layers))
        self.norm = _norm(options) if options.is_rotary else nn.Identity()
        if isinstance(self.norm, nn.RMSNorm):
            # New blocks pass the embedding through. With gains of one sign, a tied head would predict the input word.
            nn.init.constant_(self.norm.weight[1::2], -1)

    @property
    def stride(self) -> int:  # type: ignore[override]
        return self.options.stride or super().stride

    def floats_per_token(self, seq_len: int, on_gpu: bool) -> int:
        """A CPU stores the whole attention matrix under attention dropout, and a short one in bf16."""
        options = self.options
        block = 16 * self.dim + 4 * options.inner_dim if options.is_qwen3 else 12 * self.dim + 2 * options.inner_dim
        if options.activation_dropout:
            block += options.inner_dim
        if options.attention_dropout and not on_gpu:
            block += 3 * options.heads * seq_len
        elif seq_len <= _MOST_STORED_KEYS and not on_gpu:
            block += options.heads * seq_len // 2
        return options.layers * (self.dim if options.checkpointing else block) + block

    def multiply_adds_per_token(self, seq_len: int) -> float:
        return super().multiply_adds_per_token(seq_len) + len(self.blocks) * attention_multiply_adds(self.dim, seq_len)

    def blocks_to_shard(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def drop(self, x: Tensor) -> Tensor:
        return super().drop(x) if self.options.is_rotary else x  # sinusoidal: after the positions are added

    def frequencies(self, device: torch.device) -> Tensor:
        base = self.options.rotary_base
        if self.options.is_rotary:
            half = self.options.head_dim // 2
            return base ** -(torch.arange(half, device=device) / half)
        return base ** -(torch.arange(self.dim // 2, device=device) / max(1, self.dim // 2 - 1))

    def scaled_and_offset(self, embeddings: Tensor) -> Tensor:
        """The first block's input under `qwen3`. An export stores it as the embeddings."""
        axes = torch.eye(OFFSET_CHANNELS, self.dim, dtype=embeddings.dtype, device=embeddings.device)
        return torch.add(_OFFSET * (axes[0] - axes[1]), embeddings, alpha=EMBEDDING_SCALE)

    def encode(self, x: Tensor) -> Tensor:
        return self.encode_after(x, ())[0]

    def encode_documents(self, x: Tensor, positions: Tensor) -> Tensor:
        places = torch.arange(x.shape[1], device=x.device)
        distances = places[:, None] - places
        visible = (distances >= 0) & (distances <= positions[:, None, :, None])  # [B, 1, T, T]
        # Rotary attention depends only on distances, so its positions needn't restart.
        return self._encode(x, places if self.options.is_rotary else positions, visible, ())[0]

    def encode_after(self, x: Tensor, cache: State) -> tuple[Tensor, State]:
        steps = x.shape[1]
        cached = cache[0].shape[2] if cache else 0
        visible = x.new_ones(steps, cached + steps, dtype=torch.bool).tril(cached) if cached and steps > 1 else None
        return self._encode(x, torch.arange(cached, cached + steps, device=x.device), visible, cache)

    def _encode(self, x: Tensor, positions: Tensor, visible: Tensor | None, cache: State) -> tuple[Tensor, State]:
        x = x.to(torch.promote_types(x.dtype, torch.float32))  # 16 bits would lose the later blocks' small additions
        positions = positions if self.options.is_rotary else positions + FIRST_SINUSOID
        angles = positions[..., None] * self.frequencies(x.device)
        rotation: State = (angles.cos(), angles.sin())
        if self.options.is_qwen3:
            x = self.scaled_and_offset(x)
        elif not self.options.is_rotary:
            x = super().drop(x * self.dim**0.5 + torch.cat(rotation[::-1], -1))
            rotation = ()
        new_cache = []
        for index, block in enumerate(self.blocks):
            x, *keys_and_values = block(x, rotation, visible, cache[2 * index : 2 * index + 2])
            new_cache += keys_and_values
        return self.norm(x), tuple(new_cache)
