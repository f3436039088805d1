"""Times learning the word classes of a config's text, then of a random text with many words. Linux only."""

import argparse
import resource
import time

import numpy as np

from benchmarks import config_path
from lmtrain.config.components import HsmOptions
from lmtrain.config.loader import load_config
from lmtrain.stats import Corpus
from lmtrain.stats.trees.build import build_tree
from lmtrain.training.datamodule import TextDataModule


def random_text(words: int, tokens: int) -> np.ndarray:
    """Independent Zipf draws, which repeat fewer bigrams than real text does, and then every word once."""
    weights = 1 / np.arange(1, words + 1)
    drawn = np.random.default_rng(0).choice(words, tokens - words, p=weights / weights.sum())
    return np.concatenate([drawn, np.arange(words)]).astype(np.uint32)


def measure(counts: np.ndarray, tokens: np.ndarray) -> str:
    start = time.perf_counter()
    build_tree(HsmOptions(tree="learned_classes"), Corpus(counts, tokens))
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{len(counts):,} words, {len(tokens):,} tokens: {seconds:.1f} s, process peak {peak / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default=config_path("gcide_hsm"))
    parser.add_argument("--vocab", type=int, default=800_000)
    parser.add_argument("--tokens", type=int, default=30_000_000)
    args = parser.parse_args()
    measure(np.ones(100), random_text(100, 1000))  # loads the kernels
    corpus = TextDataModule(load_config(args.config, [])).corpus
    print(measure(corpus.counts, corpus.text("the benchmark")), flush=True)
    text = random_text(args.vocab, args.tokens)
    print(measure(np.bincount(text).astype(np.float64), text))


if __name__ == "__main__":
    main()
