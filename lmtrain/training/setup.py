"""The model that a run starts from."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import cast

import torch
from torch import nn

from lmtrain.config.schema import Architecture, Component, RunConfig
from lmtrain.inputs.features import FeaturesInput
from lmtrain.model import LanguageModel
from lmtrain.model.building import build_model
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError
from lmtrain.sparse.table import Table
from lmtrain.stats.corpus import Corpus
from lmtrain.storage.checkpoint import Checkpoint

_WORD_ROWS = {"table": "embedding.weight", "features": "embedding.words.weight"}


def new_model(
    architecture: Architecture, run: RunConfig, corpus: Corpus, source: Checkpoint | None = None
) -> LanguageModel:
    """`source` is the model that `run.init_from` names."""
    if source and architecture.encoder.name == "hf":
        raise InputError(
            "run.init_from is not for encoder.name=hf: export that run with --format transformers, "
            "and give the folder as encoder.model"
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(run.seed)
        model = build_model(architecture, corpus)
    if source:
        _copy_encoder(source, model, architecture, corpus.spellings())
    return model


def empty_model(architecture: Architecture, saved: Checkpoint, corpus: Corpus) -> LanguageModel:
    """For a checkpoint to fill. It learns no tree, and reads no file that the config names."""
    return build_model(architecture, replace(corpus, tokens=None, restoring=True), saved.weights)


def compile_for_training(encoder: nn.Module) -> None:
    """Evaluation has many shapes and runs seldom, so compiling it would cost more than it saves."""
    if "forward" not in vars(encoder):
        plain, compiled = encoder.forward, torch.compile(encoder.forward)
        encoder.forward = lambda *args: (compiled if encoder.training else plain)(*args)


def _copy_encoder(source: Checkpoint, model: LanguageModel, architecture: Architecture, words: Sequence[str]) -> None:
    """Embeddings are matched by spelling, so the vocabulary may differ."""
    input_ = model.embedding
    if not (architecture.input.name in _WORD_ROWS and source.config.input.name in _WORD_ROWS):
        raise InputError("run.init_from copies rows of embeddings, so both runs need input.name=table or features")
    table = input_.words if isinstance(input_, FeaturesInput) else cast(Table, input_)
    saved = {key.removeprefix("encoder."): value for key, value in source.weights.items() if key.startswith("encoder.")}
    embeddings, own = source.tensor(source.weights[_WORD_ROWS[source.config.input.name]]), model.encoder.state_dict()
    same_shapes = {key: value.shape for key, value in saved.items()} == {key: value.shape for key, value in own.items()}
    if (
        source.config.encoder.name != architecture.encoder.name
        or not same_shapes
        or embeddings.shape[1] != model.encoder.dim
    ):
        theirs, ours = source.config.architecture.encoder, architecture.encoder
        raise InputError(
            f"run.init_from: the encoder of {source.path} is {_shown(theirs)}, which doesn't fit {_shown(ours)}"
        )
    model.encoder.load_state_dict(saved)
    has_same_features = isinstance(input_, FeaturesInput) and source.config.architecture.input == architecture.input
    if has_same_features and list(words) == source.vocabulary.words:
        _copy_features(source, model)
    rows = torch.tensor([source.vocabulary.ids.get(word, -1) for word in words])
    own_rows = rows[table.place.owned_rows()]
    table.weight.data[own_rows >= 0] = embeddings[own_rows[own_rows >= 0]]
    say(f"the encoder and {int((rows >= 0).sum()):,} of {len(words):,} embeddings start from {source.path}")


def _copy_features(source: Checkpoint, model: LanguageModel) -> None:
    """Rows are found by hashes of ids, so they mean the same only under the same vocabulary and table size."""
    sharded = model.sharded_names()
    for name, tensor in model.embedding.state_dict(prefix="embedding.").items():
        if (saved := source.tensor(source.weights[name], sharded=name in sharded)).shape == tensor.shape:
            tensor.copy_(saved)


def _shown(encoder: Component) -> str:
    return f"{encoder.name} with {asdict(encoder.options)}"
