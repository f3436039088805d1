"""`lmtrain ngram`: from a text, a config or another n-gram file to an n-gram file."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from lmtrain.config.schema import Config
from lmtrain.console import say
from lmtrain.data.cache import prepare, read_training_text
from lmtrain.data.splitting import Splitting
from lmtrain.ngram.arpa_write import arpa_words
from lmtrain.ngram.files import is_compact, write_ngram
from lmtrain.ngram.kneser_ney import estimate, pruning_thresholds
from lmtrain.ngram.model import NgramModel


def estimate_to_file(config: Config, order: int, prune: Sequence[int], out: Path, *, as_fit: bool) -> NgramModel:
    """`as_fit` takes exactly the text that `fit` trains on, so that text held out for validation stays unseen."""
    pruning_thresholds(order, prune)
    if as_fit:
        prepared = prepare(config.data, config._vocabulary)
        vocabulary, text = prepared.vocabulary, prepared.train
        if not prepared.whole:
            say(f"the config streams its text, so only the first {len(text):,} tokens are used: see data.sample_words")
    else:
        vocabulary, text = read_training_text(config.data, config._vocabulary)
    words = vocabulary.words + ["<unk>"] * (vocabulary.unk is None and "<unk>" not in vocabulary.ids)
    unk = words.index("<unk>") if vocabulary.unk is None else vocabulary.unk
    if not is_compact(out):
        arpa_words(words, vocabulary.eos)
    trie = estimate(text.tokens, len(words), vocabulary.eos, order, prune, say)
    splitting = {} if vocabulary.splitting == Splitting() else asdict(vocabulary.splitting)
    model = NgramModel(trie, words, vocabulary.eos, unk, vocabulary.tokenizer_json, splitting, text.sample.to_text())
    write_ngram(model, out)
    return model
