"""What can be learned from a config's text before any training."""

from lmtrain.config.heads import HsmOptions
from lmtrain.config.schema import Config
from lmtrain.corpus import Corpus
from lmtrain.errors import InputError
from lmtrain.training import TextDataModule
from lmtrain.training.setup import new_model
from lmtrain.trees.build import build_tree
from lmtrain.trees.tree import Tree


def fill_cache(config: Config) -> TextDataModule:
    """With the vocabulary, the tokens and whatever the head learns from them."""
    data = TextDataModule(config)
    _ = data.batches_per_epoch  # refuses a text that is shorter than one batch
    new_model(config.architecture, config.run, data.corpus)
    return data


def config_tree(config: Config) -> tuple[Tree, Corpus]:
    if type(config.head_options) is not HsmOptions:
        raise InputError(f"the config's head is {config.head.name}, and only hsm has one tree of all words")
    corpus = TextDataModule(config).corpus
    return build_tree(config.head_options, corpus), corpus
