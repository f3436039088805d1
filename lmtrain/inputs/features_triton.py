"""The rows of hashed word n-grams, as one Triton kernel. `history_hashes` is its reference."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 256


@triton.jit
def hash_ngrams(
    text: tl.tensor,
    factors: tl.tensor,
    found: tl.tensor,
    tokens: tl.tensor,
    steps: tl.tensor,
    rows: tl.tensor,
    HISTORY: tl.constexpr,
    LAST_FACTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    latest = text + token + (token // steps + 1) * HISTORY
    total = (tl.load(latest, token < tokens, 0) + 1) * tl.load(factors)
    for back in tl.static_range(1, HISTORY + 1):
        total += (tl.load(latest - back, token < tokens, 0) + 1) * tl.load(factors + back)
        row = (((total ^ (total >> 31)) * tl.load(factors + LAST_FACTOR)) >> 16) % rows
        tl.store(found + (back - 1) * tokens + token, tl.where(row < 0, row + rows, row), token < tokens)


def ngram_rows(text: Tensor, history: int, factors: Tensor, rows: int) -> Tensor:
    """[history, B, T] for the n-grams of 2 or more words that end in each of the last T ids of [B, history + T]."""
    found = text.new_empty(history, len(text), text.shape[1] - history)
    tokens = found.shape[1:].numel()
    with torch.cuda.device_of(text):
        hash_ngrams[(triton.cdiv(tokens, _BLOCK),)](
            *(text.contiguous(), factors, found, tokens, found.shape[2], rows),
            HISTORY=history,
            LAST_FACTOR=len(factors) - 1,
            BLOCK=_BLOCK,
        )
    return found
