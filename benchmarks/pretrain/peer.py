"""Trains and scores nanochat's model with its own optimizer and schedules, as its `scripts/base_train.py` does."""

import importlib
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.pretrain.clock import StepClock
from lmtrain.data.cache.token_files import Text
from lmtrain.encoders.transformer import _attend
from lmtrain.runtime.arithmetic import has_fast_bf16

_SCORED_WINDOWS = 16  # at once
_DECAY = (0.35, 1)  # as shares of the run


@dataclass
class Settings:
    pieces: int = 8192
    layers: int = 4
    dim: int = 160
    heads: int = 2
    seq_len: int = 256
    batch_size: int = 16
    seconds: float = 1200  # the schedules follow the clock, so that they end on time on any processor
    matrix_lr: float = 0.01
    embedding_lr: float = 0.3
    unembedding_lr: float = 0.004
    scalar_lr: float = 0.25
    weight_decay: float = 0.2


def new_model(checkout: Path, settings: Settings) -> Any:
    in_bf16 = has_fast_bf16(torch.device("cpu"))  # as under lmtrain's trainer.precision=auto
    os.environ["NANOCHAT_DTYPE"] = "bfloat16" if in_bf16 else "float32"
    sys.path.append(str(checkout))
    gpt = importlib.import_module("nanochat.gpt")
    # On a CPU nanochat falls back on torch's fused attention, which is slow in bf16. It gets lmtrain's choice instead.
    attention: Any = importlib.import_module("nanochat.flash_attention")
    attention._sdpa_attention = lambda q, k, v, *_: _attend(q, k, v, None, 0.0)
    heads = settings.heads
    return gpt.GPT(gpt.GPTConfig(settings.seq_len, settings.pieces, settings.layers, heads, heads, settings.dim, "L"))


def train(model: Any, text: Text, settings: Settings, clock: StepClock) -> None:
    torch.manual_seed(0)
    model.init_weights()
    optimizer = model.setup_optimizer(
        settings.unembedding_lr, settings.embedding_lr, settings.matrix_lr, settings.weight_decay, settings.scalar_lr
    )
    compiled = torch.compile(model, dynamic=False)
    for step, batch in enumerate(_batches(text, settings)):
        progress = clock.seconds / settings.seconds
        if progress >= 1:
            return
        clock.on_train_batch_start()
        compiled(batch[:, :-1].contiguous(), batch[:, 1:].contiguous()).backward()
        rate = min((step + 1) / 40, np.interp(progress, _DECAY, [1, 0.05]))
        momentum = 0.85 + 0.12 * step / 400 if step < 400 else np.interp(progress, _DECAY, [0.97, 0.9])
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * rate
            if group["kind"] == "muon":
                group["momentum"] = momentum
                group["weight_decay"] = settings.weight_decay * (1 + math.cos(math.pi * progress)) / 2
        optimizer.step()
        model.zero_grad()
        clock.on_train_batch_end()


def _batches(text: Text, settings: Settings) -> Iterator[Tensor]:
    """[B, T + 1] ids. Each pass cuts the text at other places, and shuffles the sequences."""
    random = np.random.default_rng(0)
    length = settings.seq_len
    size = settings.batch_size
    while True:
        starts = random.permutation(np.arange(random.integers(length), len(text) - length, length))
        for batch in starts[: len(starts) // size * size].reshape(-1, size, 1):
            yield torch.from_numpy(text.tokens[batch + np.arange(length + 1)].astype(np.int64))


@torch.no_grad()
def bits_per_byte(model: Any, text: Text) -> float:
    """Scores every token once, in a window that slides by half its length, as lmtrain's does."""
    window = model.config.sequence_len
    stride = window // 2
    ids = torch.from_numpy(text.tokens.astype(np.int64))
    padding = (0, -len(ids) % stride)
    inputs = torch.nn.functional.pad(torch.cat([torch.tensor([text.eos]), ids[:-1]]), padding).unfold(0, window, stride)
    targets = torch.nn.functional.pad(ids, padding, value=-1).unfold(0, window, stride).clone()
    targets[1:, :stride] = -1
    assert (targets >= 0).sum() == len(text)
    parts = zip(inputs.split(_SCORED_WINDOWS), targets.split(_SCORED_WINDOWS), strict=True)
    nats = sum(model(part, target.contiguous(), loss_reduction="sum").item() for part, target in parts)
    assert text.spelled is not None
    return nats / math.log(2) / text.spelled.bytes
