"""Building the tree that `head.tree` names."""

import math
from pathlib import Path

import numpy as np

from lmtrain.config.components import TREES, HsmOptions
from lmtrain.runtime.errors import InputError, unknown
from lmtrain.runtime.files import file_identity
from lmtrain.stats.corpus import Corpus
from lmtrain.stats.sequences import Bigrams
from lmtrain.stats.trees import counted
from lmtrain.stats.trees.exchange import Clustering, exchange
from lmtrain.stats.trees.files import read_tree
from lmtrain.stats.trees.tree import Tree
from lmtrain.stats.trees.vectors import bigram_features, bisect, file_features

_FLAT_CLASS_WORDS = 20_000
_MOST_CLASSES = 256  # every token reads all classes, which beyond this costs more than the rest of the step
_LEARNING_VERSION = 5  # in cache keys: raise it when a learner's result changes


def class_shape(words: int, width: float) -> tuple[int, int]:
    """(classes, arity inside a class).

    A batch reaches nearly every class, so flat classes make it touch nearly every row. That is cheap only
    for a small vocabulary. In a large one, a narrow tree inside each class keeps the update sparse.
    """
    classes = min(words, max(2, round(width * min(math.sqrt(words), _MOST_CLASSES))))
    return classes, words if words <= _FLAT_CLASS_WORDS * width**2 else max(2, round(16 * width))


def tree_kind(options: HsmOptions, corpus: Corpus) -> str:
    """`options.tree`, with `auto` decided. Classes have no use for an arity, so setting one asks for Huffman's tree."""
    if options.tree != "auto" or corpus.restoring:
        return str(options.tree)
    return "huffman" if corpus.tokens is None or options.arity != 2 else "learned_classes"


def build_tree(options: HsmOptions, corpus: Corpus) -> Tree:
    kind = tree_kind(options, corpus)
    unigram = corpus.unigram
    words = len(corpus.counts)
    classes, class_arity = class_shape(words, options.tree_width)
    if kind == "balanced" or corpus.restoring:
        return counted.balanced(corpus.by_frequency, options.arity)
    if options.word_vectors and kind != "learned_binary":
        raise InputError(f"word_vectors are for tree=learned_binary, but the tree is {kind}")
    if kind == "huffman":
        return counted.huffman(unigram, options.arity)
    if kind == "random":
        return counted.balanced(np.random.default_rng(corpus.seed).permutation(words), options.arity)
    if kind == "frequency_classes":
        return counted.class_tree(counted.frequency_classes(unigram, classes), unigram, class_arity)
    if kind == "learned_classes":
        return counted.class_tree(learned_classes(corpus, classes), unigram, class_arity)
    if kind == "learned_binary":
        return _learned_binary(options.word_vectors, corpus)
    if not (path := Path(kind).expanduser()).is_file():
        raise InputError(f"there is no file {path}, and {unknown('tree', kind, TREES)}")
    return read_tree(path, corpus, options.arity, class_arity, corpus.report)


def learned_classes(corpus: Corpus, count: int) -> np.ndarray:
    """[V] each word's class."""
    key = _LEARNING_VERSION, corpus.seed, count
    return corpus.cached("learned_classes", key, lambda: _cluster(corpus, count, "learned_classes")[0].classes)


def _cluster(corpus: Corpus, classes: int, purpose: str) -> tuple[Clustering, Bigrams]:
    return exchange(corpus.text(purpose), corpus, classes, corpus.seed, corpus.report)


def _learned_binary(word_vectors: str | None, corpus: Corpus) -> Tree:
    path = Path(word_vectors).expanduser() if word_vectors else None
    if path and not path.is_file():
        raise InputError(f"word_vectors: there is no file {path}")

    def learn() -> np.ndarray:
        if path:
            features = file_features(path, corpus.spellings(), corpus.report)
        else:
            classes = max(2, round(math.sqrt(len(corpus.counts))))
            features = bigram_features(*_cluster(corpus, classes, "learned_binary"))
        corpus.report(f"splitting {len(features):,} tokens into a binary tree")
        return bisect(features, corpus.unigram, corpus.seed).parent

    key = _LEARNING_VERSION, corpus.seed, path and file_identity(path)
    return Tree(corpus.cached("learned_binary", key, learn), len(corpus.counts))
