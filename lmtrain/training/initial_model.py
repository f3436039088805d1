"""The model that a run starts from."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace

import torch
from torch import Tensor, nn

from lmtrain.config.schema import COMPONENTS, Architecture, Component, RunConfig
from lmtrain.heads.tree.hsm import stored_tree
from lmtrain.heads.tree.tied import PathSums
from lmtrain.model.exportable import fold_biases
from lmtrain.model.language_model import LanguageModel, build_model
from lmtrain.runtime import ranks
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import portable
from lmtrain.stats.corpus import Corpus, WordCounts
from lmtrain.stats.growth import Growth, SourceComponent, growth_to, prefixed, state_under
from lmtrain.stats.trees.word_rows import fitted_rows, path_sums
from lmtrain.storage.checkpoint import Checkpoint


def new_model(
    architecture: Architecture, run: RunConfig, corpus: Corpus, source: Checkpoint | None = None
) -> LanguageModel:
    """`source` is the model that `run.init_from` names."""
    if source is None:
        return _seeded_model(architecture, run, corpus)
    old = source.vocabulary
    weights = {name: source.tensor(stored) for name, stored in source.weights.items()}
    growth = growth_to(
        corpus, WordCounts(old.training_counts, words=old.words), old.eos if old.unk is None else old.unk
    )
    # If the input and the head come over whole, nothing needs to be learned from the text or read from a file.
    for own_corpus in (replace(corpus, tokens=None, restoring=True), corpus):
        model = _seeded_model(architecture, run, own_corpus)
        carried = _carried_state(model, architecture, source, weights, growth)
        lost = weights.keys() - carried.keys()
        fresh = dict(model.named_parameters()).keys() - carried.keys()
        if not any(name.startswith(("embedding.", "head.")) for name in lost | fresh):
            break
    sharded = model.sharded_names()
    own_rows = ranks.place().owned_rows()
    carried = {name: tensor[own_rows] if name in sharded else tensor for name, tensor in carried.items()}
    model.load_state_dict(model.head.state_dict(prefix="head.") | carried, strict=False)
    fold_biases(architecture, model.head)

    new = sum(word not in old.ids for word in corpus.spellings())
    corpus.report(f"starting from {source.path}, with {len(corpus.counts) - new:,} of its tokens and {new:,} new ones")
    if lost := lost & _learned(weights):
        cause = (
            "" if growth.keeps_ids else " Trees, bands and hashed n-grams need its ids, which the vocab keys change."
        )
        corpus.report(f"warning: this run couldn't carry over its {_listed(lost)}.{cause}")
    if fresh:
        corpus.report(f"these start untrained: {_listed(fresh)}")
    return model


def empty_model(architecture: Architecture, saved: Checkpoint, corpus: Corpus) -> LanguageModel:
    """For a checkpoint to fill. It learns no tree, and reads no file that the config names."""
    return build_model(architecture, replace(corpus, tokens=None, restoring=True), saved.weights)


def compile_for_training(encoder: nn.Module) -> None:
    """Evaluation has many shapes and runs seldom, so compiling it would cost more than it saves."""
    if "forward" not in vars(encoder):
        plain, compiled = encoder.forward, torch.compile(encoder.forward)
        encoder.forward = lambda *args: (compiled if encoder.training else plain)(*args)


def _seeded_model(architecture: Architecture, run: RunConfig, corpus: Corpus) -> LanguageModel:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(run.seed)
        return build_model(architecture, corpus)


def _carried_state(
    model: LanguageModel, ours: Architecture, source: Checkpoint, weights: Mapping[str, Tensor], growth: Growth
) -> dict[str, Tensor]:
    """The input and the head say what they can take. All else is matched by name and shape."""
    theirs = source.config.architecture
    if (width := _width(theirs.encoder)) != model.encoder.dim:
        raise InputError(
            f"run.init_from: {source.path} has a width of {width}, which doesn't fit {model.encoder.dim}, so no weight "
            "could be carried over. Leave out encoder.dim and encoder.projection"
        )

    def earlier(section: str, prefix: str) -> SourceComponent:
        old, new = getattr(theirs, section), getattr(ours, section)
        return SourceComponent(
            COMPONENTS[section].component(old.name), state_under(prefix, weights), _changed(old, new), growth
        )

    own = ("embedding.", "head.") if theirs.encoder.name == ours.encoder.name else ("embedding.", "head.", "encoder.")
    others = {name: tensor for name, tensor in weights.items() if not name.startswith(own)}
    state = SourceComponent(type(model), others, frozenset(), growth).fitting(model)
    their_head = earlier("head", "head")
    state |= prefixed("head", model.head.carried_state(their_head))
    state |= _carried_embeddings(model, earlier("input", "embedding"), their_head, "head.nodes.weight" in state)
    for alias, name in model.aliases().items():  # a tied table starts as the input's
        state.pop(alias, None)
        if name in state and theirs.tie:
            state[alias] = state[name]
    return state


def _carried_embeddings(
    model: LanguageModel, their_input: SourceComponent, their_head: SourceComponent, keeps_tree: bool
) -> dict[str, Tensor]:
    """A tied tree holds the word embeddings in its rows, so they are converted if either model has one."""
    table_name = their_input.kind.word_table_name()
    table = their_input.state.get(table_name)
    gain_name = f"{their_input.kind.word_table or 'words'}.gain"
    state = {}
    if table is None and gain_name in their_input.state:
        gain = state[f"embedding.{gain_name}"] = their_input.state[gain_name]
        table = path_sums(stored_tree(their_head.state), their_head.state["nodes.weight"])
        their_input = replace(their_input, state={**their_input.state, table_name: gain * table})
    state |= prefixed("embedding", model.embedding.carried_state(their_input))
    is_tied_tree = any(isinstance(part, PathSums) for part in model.embedding.modules())
    if is_tied_tree and not keeps_tree and table is not None and (tree := model.head.word_tree()):
        growth = their_input.growth
        state["head.nodes.weight"] = fitted_rows(tree, growth.rows(table), growth.masses)
    return state


def _width(encoder: Component) -> int | None:
    return getattr(encoder.options, "projection", None) or getattr(encoder.options, "dim", None)


def _changed(old: Component, new: Component) -> frozenset[str]:
    """The options that differ. An export keeps only the last name of a path."""
    before, after = asdict(old.options), asdict(new.options)
    return frozenset(key for key in before | after if before.get(key) not in (after.get(key), portable(after.get(key))))


def _learned(weights: Mapping[str, Tensor]) -> set[str]:
    """Without the records of a text, such as counts, which are kept in float64 or as integers."""
    return {name for name, tensor in weights.items() if tensor.dtype == torch.float32}


def _listed(names: Iterable[str]) -> str:
    """By the first two parts of their names."""
    parts = (name.removesuffix(".weight").removesuffix(".bias").split(".")[:2] for name in names)
    return ", ".join(sorted({".".join(part) for part in parts}))
