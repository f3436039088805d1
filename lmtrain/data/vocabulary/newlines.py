"""Whether a model reads a line break as a token of its own, or as the `<eos>` that ends a row."""

from lmtrain.config.schema import Config
from lmtrain.data.vocabulary.lexicon import lexicon_of
from lmtrain.data.vocabulary.vocabulary import Vocabulary


def keeps_newlines(vocabulary: Vocabulary, config: Config) -> bool:
    """A byte-level vocabulary always has such a token, but a model that was trained on lines has never seen it."""
    if config.data.documents:  # <eos> would cut off all that came before. Between words, a line break is a space
        return True
    spellings = lexicon_of(vocabulary).spellings or []
    newlines = [index for index, text in enumerate(spellings) if "\n" in text and index != vocabulary.eos]
    if getattr(config.encoder_options, "pretrained", False):
        return bool(newlines)
    return bool(vocabulary.counts[newlines].any())
