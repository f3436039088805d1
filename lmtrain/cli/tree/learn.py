"""`lmtrain tree build`: the tree that a config describes, or one that clusters words by a model's hidden states."""

import numpy as np
import torch

from lmtrain.config.components import HEADS
from lmtrain.config.schema import Config
from lmtrain.data.cache.token_files import Text
from lmtrain.inference.ensemble import split_text
from lmtrain.inference.evaluator import read_positions
from lmtrain.inference.network import Network
from lmtrain.model.language_model import LanguageModel
from lmtrain.runtime.console import progress, say
from lmtrain.runtime.errors import InputError
from lmtrain.stats.corpus import Corpus, WordCounts
from lmtrain.stats.trees.build import class_shape
from lmtrain.stats.trees.counted import class_tree
from lmtrain.stats.trees.tree import Tree
from lmtrain.stats.trees.vectors import bisect, state_classes
from lmtrain.storage.checkpoint import Checkpoint


def mean_hidden_states(model: LanguageModel, text: Text, mode: str, most_tokens: int) -> np.ndarray:
    """[V, dim] the mean hidden state before each word, and zeros for words that don't come up."""
    sums = torch.zeros(model.head.vocab_size, model.head.dim, device=model.device)
    done = 0
    counts = sums.new_zeros(len(sums), dtype=torch.int64)
    with progress("reading hidden states", min(len(text), most_tokens)) as update:
        for positions, target, _ in read_positions(model, text, mode):
            sums.index_add_(0, target, positions.hidden)
            counts += torch.bincount(target, minlength=len(counts))
            done += len(target)
            update(done, f"{done:,} tokens")
            if done >= most_tokens:
                break
    return (sums / counts.clamp(min=1)[:, None]).cpu().numpy()


def relearn_tree(checkpoint: Checkpoint, most_tokens: int, width: float | None = None) -> tuple[Tree, WordCounts]:
    """A binary tree, or with a `width` a class tree of the shape that `head.tree_width` would give."""
    config = checkpoint.config
    vocabulary = checkpoint.vocabulary
    features = mean_hidden_states(
        Network(checkpoint).model, split_text(checkpoint, "train"), config.data.scoring_mode, most_tokens
    )
    counts = WordCounts(vocabulary.training_counts, words=vocabulary.words)
    if unseen := int((~features.any(1)).sum()):
        say(f"{unseen:,} of {len(features):,} vocabulary entries did not occur, and share one subtree")
    if width is None:
        return bisect(features, counts.unigram, config.run.seed), counts
    count, arity = class_shape(len(features), width)
    return class_tree(state_classes(features, counts.unigram, count), counts.unigram, arity), counts


def config_tree(config: Config) -> tuple[Tree, Corpus]:
    from lmtrain.training import TextDataModule  # Lightning takes seconds to import

    corpus = TextDataModule(config).corpus
    head = HEADS.component(config.head.name)(1, corpus, config.head_options)  # the tree doesn't depend on the width
    tree = head.word_tree()
    if tree is None:
        raise InputError(f"the config's head is {config.head.name}, and only hsm has one tree of all words")
    return tree, corpus
