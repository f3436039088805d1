"""The folder that `lmtrain export --format onnx` writes."""

import json
import re
from collections.abc import Collection
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from lmtrain.config.schema import Architecture
from lmtrain.data.rows import MARKERS
from lmtrain.data.vocabulary.lexicon import lexicon_of
from lmtrain.data.vocabulary.newlines import keeps_newlines
from lmtrain.data.vocabulary.subwords import in_older_format
from lmtrain.data.vocabulary.vocabulary import Vocabulary
from lmtrain.model.language_model import LanguageModel
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import format_header
from lmtrain.storage.checkpoint import Checkpoint
from lmtrain.storage.export import new_folder, tokenizer_json
from lmtrain.storage.onnx.graph import INT, Weights
from lmtrain.storage.onnx.scores import HEAD_FORMS, head_graph, scores_graph, searched_tree
from lmtrain.storage.onnx.step import ENCODER_FORMS, INPUT_FORMS, StepGraph

_VERSION = 2


@torch.no_grad()
def write_onnx(checkpoint: Checkpoint, folder: Path, *, int8: bool = False) -> None:
    vocabulary = checkpoint.vocabulary
    with new_folder(folder) as partial:
        model = checkpoint.model().eval()
        _require_forms(model, checkpoint.config.architecture)
        if not model.is_causal:
            raise InputError(f"{checkpoint.path} reads both sides of a token, so it can't predict one token at a time")
        weights = Weights(partial / "weights.data", int8)
        step = StepGraph(model, weights)
        step.graph.save("step")
        scores_graph(model, vocabulary.eos, step.for_scores, weights).save("scores")
        head_graph(model, vocabulary.eos, step.for_scores, weights).save("head")
        if (tree := searched_tree(model.head)) is not None:
            np.save(partial / "tree.npy", np.stack([tree.parent, tree.layout.slot]))
        state = {
            name: {"dtype": "int64" if kind == INT else "float32", "shape": [0 if n == "time" else n for n in shape]}
            for name, (kind, shape) in step.state.items()
        }
        facts: dict[str, Any] = {
            "words": len(vocabulary),
            "eos": vocabulary.eos,
            "unk": vocabulary.unk,
            "int8": int8,
            "start": state,
        }
        facts["has_tree"] = tree is not None
        facts["text"] = _reading(vocabulary) | {
            "spans_lines": checkpoint.config.data.scoring_mode == "continuous",
            "documents": bool(checkpoint.config.data.documents),
            "keeps_newlines": keeps_newlines(vocabulary, checkpoint.config),
        }
        texts = {
            "model.json": json.dumps(format_header("onnx", _VERSION) | facts, indent=2),
            "tokenizer.json": in_older_format(tokenizer_json(vocabulary)),
            "words.json": json.dumps(lexicon_of(vocabulary)._asdict()),
            "runner.py": _runner_source(),
        }
        for name, text in texts.items():
            (partial / name).write_text(text, encoding="utf-8")


def _require_forms(model: LanguageModel, architecture: Architecture) -> None:
    """A form is never inherited: a subclass may compute something else, and its export would be silently wrong."""
    parts: list[tuple[str, nn.Module, Collection[str]]] = [
        (f"input.name={architecture.input.name}", model.embedding, INPUT_FORMS),
        (f"encoder.name={architecture.encoder.name}", model.encoder, ENCODER_FORMS),
        (f"head.name={architecture.head.name}", model.head, HEAD_FORMS),
    ]
    other_format = "transformers" if model.encoder.has_transformers_form else "lmtrain"
    for choice, component, forms in parts:
        if vars(type(component)).get("onnx_form") not in forms:
            raise InputError(
                f"{choice} has no ONNX form, so export it with --format {other_format}. A plugin that computes "
                f"exactly what one of {', '.join(forms)} does can name that as `onnx_form` in its own class"
            )


def _reading(vocabulary: Vocabulary) -> dict[str, Any]:
    """What the runner needs beside the tokenizer, to read a line as lmtrain does."""
    splitting = vocabulary.splitting
    return {
        "replace": [*MARKERS[splitting.markers], *((pattern, "") for pattern in splitting.end_patterns())],
        "split": "subwords" if vocabulary.tokenizer_json else splitting.split,
        "collapse_spaces": splitting.collapse_spaces,
        "other_names": vocabulary.other_names,
    }


def _runner_source() -> str:
    """runner.py with the source of `completion.py` in place of its import, so that it is one file."""
    runner = files(__package__).joinpath("runner.py").read_text(encoding="utf-8")
    search = files("lmtrain.data.vocabulary").joinpath("completion.py").read_text(encoding="utf-8")
    return re.sub(
        r"^from lmtrain\.data\.vocabulary\.completion import .*\n", lambda _: search, runner, flags=re.MULTILINE
    )
