"""The model that a run starts from."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import cast

import torch
from torch import Tensor, nn

from lmtrain.config.components import ENCODERS, INPUTS
from lmtrain.config.schema import Architecture, Component, RunConfig
from lmtrain.model import LanguageModel, build_model
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError
from lmtrain.sparse import Table
from lmtrain.stats import Corpus
from lmtrain.storage.checkpoint import Checkpoint


def new_model(
    architecture: Architecture, run: RunConfig, corpus: Corpus, source: Checkpoint | None = None
) -> LanguageModel:
    """`source` is the model that `run.init_from` names."""
    if source and ENCODERS.component(architecture.encoder.name).has_transformers_form:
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
    theirs = source.config.architecture
    names = [INPUTS.component(each.input.name).word_table for each in (theirs, architecture)]
    if None in names:
        raise InputError("run.init_from copies rows of embeddings, so both runs need input.name=table or features")
    embeddings = source.tensor(source.weights[".".join(filter(None, ["embedding", names[0], "weight"]))])
    stored = ((key, value) for key, value in source.weights.items() if key.startswith("encoder."))
    saved = {key.removeprefix("encoder."): source.tensor(value) for key, value in stored}
    fits = _shapes(saved) == _shapes(model.encoder.state_dict()) and embeddings.shape[1] == model.encoder.dim
    if theirs.encoder.name != architecture.encoder.name or not fits:
        raise InputError(
            f"run.init_from: the encoder of {source.path} is {_shown(theirs.encoder)}, "
            f"which doesn't fit {_shown(architecture.encoder)}"
        )
    model.encoder.load_state_dict(saved)
    if theirs.input == architecture.input and list(words) == source.vocabulary.words:
        _copy_features(source, model)
    table = cast(Table, model.embedding.get_submodule(names[1]))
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


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


def _shown(encoder: Component) -> str:
    return f"{encoder.name} with {asdict(encoder.options)}"
