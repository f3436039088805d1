"""Which models have a form in `transformers`, and how lmtrain's own transformer comes to have one.

Qwen3 has no output biases. A model that could be exported as one therefore trains without them, and keeps what they
start with, the unigram distribution, in its output rows.
"""

from typing import cast

import torch

from lmtrain.config.components import ENCODERS, HEADS, INPUTS
from lmtrain.config.schema import Architecture
from lmtrain.encoders.transformer import OFFSET_CHANNELS, OFFSET_SUM
from lmtrain.heads.base import Head
from lmtrain.heads.softmax import FlatHead

_BIAS = -7.0  # about an average token's log-probability, so that frequent words' rows change least


def export_obstacle(architecture: Architecture) -> str | None:
    """Why `export --format transformers` would refuse the model, or None if it takes it."""
    input_ = architecture.input
    encoder = architecture.encoder
    head = architecture.head
    is_hf = ENCODERS.component(encoder.name).has_transformers_form
    is_own = ENCODERS.declares(encoder.name, "onnx_form") == "transformer"
    obstacles = {}
    if not (is_hf or is_own):
        obstacles[f"encoder.name={encoder.name}"] = "transformer or hf"
    if is_own and not encoder.options.is_qwen3:
        obstacles[f"encoder.design={encoder.options.design}"] = "qwen3"
    if is_own and encoder.options.head_biases:
        obstacles["encoder.head_biases=true"] = "false"
    if not INPUTS.declares(input_.name, "is_plain_table"):
        obstacles[f"input.name={input_.name}"] = "table"
    if not _head_fits(head.name, is_hf):
        fitting = [name for name in HEADS.names() if HEADS.is_built_in(name) and _head_fits(name, is_hf)]
        obstacles[f"head.name={head.name}"] = f"one of {', '.join(fitting)}"
    if architecture.copy_window:
        obstacles[f"head.copy_window={architecture.copy_window}"] = "0"
    if order := getattr(head.options, "maxent_order", 0):
        obstacles[f"head.maxent_order={order}"] = "0"
    if not obstacles:
        return None
    first, fits = next(iter(obstacles.items()))
    others = f". Also in the way: {', '.join(list(obstacles)[1:])}" if len(obstacles) > 1 else ""
    return f"{first} prevents it (it must be {fits}){others}"


def _head_fits(name: str, is_hf: bool) -> bool:
    """An `hf` encoder needs a head that also trains the plain softmax, since it starts from the model's own logits."""
    scores_by_softmax = HEADS.declares(name, "onnx_form") == "softmax"
    return bool(HEADS.declares(name, "is_plain_softmax")) or (scores_by_softmax and not is_hf)


def exports_as_qwen3(architecture: Architecture) -> bool:
    is_own = ENCODERS.declares(architecture.encoder.name, "onnx_form") == "transformer"
    return is_own and export_obstacle(architecture) is None


@torch.no_grad()
def fold_biases(architecture: Architecture, head: Head) -> None:
    """If the model exports as Qwen3, moves its biases into the rows, and freezes them at one value for all words.

    The encoder's offset makes the sum of the first channels about constant, so the logits start about as they were.
    """
    if not exports_as_qwen3(architecture):
        return
    head = cast(FlatHead, head)
    table = head.table
    table.bias.requires_grad_(False)
    if not table.bias.is_meta:
        moved = head.exact_bias() - _BIAS
        table.weight[:, :OFFSET_CHANNELS] += moved[:, None] / OFFSET_SUM
        table.bias.sub_(moved)
