"""Checks of the devices, their collectives and the kernels."""

import copy
import importlib.util
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from lmtrain.config.loader import load_config
from lmtrain.config.schema import TrainerConfig
from lmtrain.encoders.base import State
from lmtrain.heads.base import Head
from lmtrain.heads.registry import build_head
from lmtrain.model.language_model import LanguageModel
from lmtrain.optim import RowAdam
from lmtrain.runtime import jit, ranks
from lmtrain.runtime.arithmetic import autocast, has_fast_bf16
from lmtrain.runtime.errors import InputError
from lmtrain.stats.corpus import checked_corpus

ADVICE = "If this is a Triton kernel, set LMTRAIN_TRITON=0. Otherwise try another node, driver or build of torch"

_WORDS = 300
_DIM = 24
_TOKENS = 20
_TOLERANCE = 1e-3
_TOLERANCE_OF_16_BITS = 0.05
_HEADS: dict[str, tuple[str, dict[str, Any]]] = {
    "binary tree": ("hsm", {"tree": "huffman"}),
    "class tree": ("hsm", {"tree": "frequency_classes", "maxent_order": 3}),
    "softmax": ("softmax", {}),
}
_MODEL = [
    "encoder.name=cbow",
    f"encoder.dim={_DIM}",
    "input.name=features",
    "input.ngram_rows=99",
    "head.copy_window=20",
]
_MODELS = {
    "step with a tree": [*_MODEL, "head.arity=16"],
    "step with sampling": [*_MODEL, "head.name=importance", "head.negatives=40"],
}


def check_device(options: TrainerConfig, device: torch.device) -> str:
    needs_compiler = options.compile or (device.type == "cuda" and os.environ.get("LMTRAIN_TRITON") != "0")
    if needs_compiler and (missing := jit.missing_build_tool()):
        raise InputError(f"Triton and torch.compile need {missing}")
    if options.precision.startswith("bf16") and not has_fast_bf16(device):
        return f"{_described(options, device)}. It has no bf16 instructions, so trainer.precision=auto is faster"
    return _described(options, device)


def _described(options: TrainerConfig, device: torch.device) -> str:
    if device.type == "cpu":
        return f"a CPU with {torch.get_num_threads()} thread(s) for each rank, torch {torch.__version__}"
    free, total = (round(size / 2**30) for size in torch.cuda.mem_get_info(device))
    unused = torch.cuda.device_count() - options.devices
    spare = f". {unused} GPU(s) would be idle: raise trainer.devices" if unused else ""
    return f"{torch.cuda.get_device_name(device)} with {free} of {total} GiB free, torch {torch.__version__}{spare}"


def check_collectives(device: torch.device) -> str:
    """Runs each collective that training uses, on values whose results are known."""
    rank, world = ranks.place()
    if world == 1:
        return "one process needs none"
    everyone = torch.arange(world, device=device)
    own = torch.tensor([rank], device=device)
    total = own.clone()
    first = own + 1
    dist.all_reduce(total)
    dist.broadcast(first, 0)
    results = {
        "all_reduce": total.item() == everyone.sum().item(),
        "broadcast": first.item() == 1,
        "all_gather": torch.equal(ranks.all_gather(own)[:, 0], everyone),
        "all_to_all": torch.equal(ranks.all_to_all(own * world + everyone), everyone * world + rank),
    }
    if wrong := [name for name, is_right in results.items() if not is_right]:
        raise RuntimeError(f"{', '.join(wrong)} gave wrong values")
    return f"{', '.join(results)} between {world} ranks over {dist.get_backend()}"


def checks(device: torch.device) -> Iterator[tuple[str, Callable[[], str]]]:
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton")
    has_triton = is_interpreted or jit.runs_triton(torch.empty(0, device=device))
    for label, (name, options) in _HEADS.items():
        yield label, partial(_compare, name, options, device, "0")
        if has_triton and name == "hsm":
            yield f"{label}, Triton", partial(_compare, name, options, device, "1")
    if has_triton:
        low = torch.float16 if is_interpreted else torch.bfloat16  # the interpreter has no bf16 products
        yield "class tree, 16 bits", partial(_compare, *_HEADS["class tree"], device, "1", low)
        for label, keys in _MODELS.items():
            yield f"{label}, Triton", partial(_compare_models, keys, device)


def _compare(
    name: str, options: dict[str, Any], device: torch.device, triton: str, low: torch.dtype | None = None
) -> str:
    """Compares one step of a head on the device with the same step in float64 on the CPU.

    The inputs are exact in bf16, so autocast to `low` rounds only the gradients.
    """
    torch.manual_seed(0)
    head = build_head(name, _DIM, 1000 / torch.arange(1, _WORDS + 1), **options)
    for param in head.parameters():
        param.data = (param.data + torch.randn_like(param) / 2).bfloat16().float()
    hidden = torch.randn(_TOKENS, _DIM).bfloat16().float()
    batch = hidden, torch.randint(_WORDS, (_TOKENS,)), torch.randint(_WORDS, (_TOKENS, 2))
    expected = _step(copy.deepcopy(head).double(), *batch, low=None)
    with patch.dict(os.environ, LMTRAIN_TRITON=triton):
        found = _step(head.to(device), *(part.to(device) for part in batch), low=low)
    tolerance = _TOLERANCE_OF_16_BITS if low else _TOLERANCE
    for part, value in found.items():
        error = float((value.cpu() - expected[part]).abs().max())
        if not error < tolerance:
            raise RuntimeError(f"the {part} is off by {error:.2g}")
    return "the loss, its gradient and an update match the reference"


def _step(head: Head, hidden: Tensor, target: Tensor, context: Tensor, *, low: torch.dtype | None) -> dict[str, Tensor]:
    hidden = hidden.clone().requires_grad_()
    with autocast(hidden.device, low):
        loss = head(hidden, target, context=context, reduction="sum")
    loss.backward()
    RowAdam(head.parameters(), lr=0.1, eps=0.1, max_grad_norm=10).step()
    updated = torch.cat([param.detach().flatten() for param in head.parameters()])
    assert hidden.grad is not None
    return {"loss": loss.detach(), "gradient": hidden.grad, "update": updated}


def _compare_models(keys: list[str], device: torch.device) -> str:
    """Compares two training steps with and without Triton, through hashing, the head, copying and the optimizer."""
    torch.manual_seed(0)
    model = LanguageModel(load_config(None, keys).architecture, checked_corpus(1000 / np.arange(1, 41))).to(device)
    texts = torch.randint(9, (2, 2, 2, _TOKENS // 2), device=device)
    weights = []
    for triton in ("0", "1"):
        trained = copy.deepcopy(model)
        state = State()
        torch.manual_seed(0)
        with patch.dict(os.environ, LMTRAIN_TRITON=triton):
            optimizer = RowAdam(trained.parameters(), lr=0.1, eps=0.1, max_grad_norm=10, persistent_gradients=True)
            for inputs, targets in texts:
                optimizer.zero_grad()
                positions, state = trained.read(inputs, inputs[..., None], state)
                positions.loss(targets).backward()
                optimizer.step()
        weights.append(torch.cat([param.detach().flatten() for param in trained.parameters()]))
    error = float((weights[0] - weights[1]).abs().max())
    if not error < _TOLERANCE:
        raise RuntimeError(f"the weights are off by {error:.2g}")
    return "two updates of a whole model match the reference"
