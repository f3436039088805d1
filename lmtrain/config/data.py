"""The keys that say where the text is, and how it becomes tokens and batches."""

import math
import re
from dataclasses import dataclass

from lmtrain.config.options import Options, option
from lmtrain.runtime.errors import InputError

BUILTIN_DATASET = "builtin:python-stdlib"
SPLITS = ("train", "valid", "test")
FORMATS = ("text", "jsonl", "csv", "tsv", "parquet")

_LEAST_PIECES = 257  # the bytes, and <eos>


def typed(text: str) -> str:
    """Decodes a command-line argument as UTF-8, which Python leaves undecoded in an ASCII locale."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def require_local(key: str, path: str | None) -> None:
    """Refuses a URL, which would otherwise be taken for a relative path."""
    if path and re.match(r"[a-z][\w+.-]+(://|::)", path, re.IGNORECASE):
        raise InputError(f"{key}: {path} is an address, but lmtrain needs a local path. Mount or copy it first")


@dataclass
class DataConfig(Options):
    dataset: str | None = option(None, "a Hub dataset, a folder laid out as one, or builtin:python-stdlib")
    name: str | None = option(None, "the Hub dataset's config")
    revision: str | None = option(None, "the Hub dataset's branch, tag or commit")
    column: str = option("text", "the column of text or token ids in a Hub dataset, JSONL, CSV, TSV or parquet")
    train: list[str] = option([], "local files or globs; setting it replaces the config's source and splits")
    weights: list[float] = option([], "the share of each entry of data.train in a batch; else they are one text")
    valid: list[str] = option([], "local files or globs, each with its own metrics; else training's end is held out")
    test: list[str] = option([], "local files or globs, for `eval --split test`")
    max_seen: float = option(0.1, "largest share of the validation or test text that may also be in training", least=0)
    encoding: str = option("utf-8", "the encoding of local text, JSONL, CSV and TSV")
    format: str | None = option(None, "the format of local files; else by suffix or content", choices=FORMATS)
    mode: str = option("continuous", "one running text, or independent rows", choices=("continuous", "sentences"))
    documents: bool | None = option(None, "whether rows are documents, which don't see each other; else by the text")
    batch_size: int = option(64, "sequences in the global batch", least=1)
    seq_len: int = option(32, "tokens in a sequence; in sentences mode, a row may take more", least=1)
    streaming: bool = option(False, "read the source while training, with no token cache")
    sample_words: int = option(20_000_000, "words read to build a stream's vocabulary, or to learn pieces", least=1)
    shuffle_tokens: int = option(1_000_000, "streaming: size of a worker's shuffle buffer", least=1)
    workers: int = option(1, "streaming: threads that read for each rank", least=1)
    cache_dir: str | None = option(None, "token and tree cache; else $LMTRAIN_CACHE, else ~/.cache/lmtrain")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset and self.train:
            raise InputError("dataset and data.train are both set: choose one source")
        if not all(0 < weight < math.inf for weight in self.weights):
            raise InputError(f"weights must be above zero, not {self.weights}: leave out a source that has no share")
        for split in SPLITS:
            for pattern in getattr(self, split):
                require_local(split, pattern)
        require_local("cache_dir", self.cache_dir)
        self.column = typed(self.column)
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise InputError(f"encoding: '{self.encoding}' is not a text encoding") from None

    @property
    def scoring_mode(self) -> str:
        """How evaluation cuts a text. Documents are packed only in training."""
        return "documents" if self.documents else self.mode

    @property
    def shares(self) -> list[float]:
        """The weights as shares of 1. Without weights, the whole text is one entry."""
        return [weight / sum(self.weights) for weight in self.weights] or [1.0]


@dataclass
class VocabConfig(Options):
    min_count: int = option(1, "rarer words become <unk>", least=1)
    max_size: int | None = option(None, "most words or learned pieces, <eos> and <unk> included", least=3)
    file: str | None = option(None, "a fixed vocabulary: a run's vocab.json, or a list of words")
    tokenizer: str | None = option(None, "a `tokenizers` file, folder or Hub name, instead of words")
    eos: str | None = option(None, "the tokenizer's token that ends a row; else the one that its config names")
    learn: str | None = option(None, "learn byte-level pieces: max_size, else 32,000", choices=("bpe", "unigram"))
    split: str = option(
        "whitespace",
        "`words` also splits off punctuation; auto takes words if few are unknown, else BPE or characters",
        choices=("whitespace", "words", "characters", "auto"),
    )
    lowercase: bool = option(False, "lowercase the text")
    normalize: str | None = option(None, "a Unicode normal form for the text", choices=("nfc", "nfkc"))

    def __post_init__(self) -> None:
        if self.normalize:
            self.normalize = self.normalize.lower()
        if self.eos:
            self.eos = typed(self.eos)
        super().__post_init__()
        given = [key for key in ("file", "tokenizer", "learn") if getattr(self, key)]
        if given[1:]:
            raise InputError(f"{given[0]} and vocab.{given[1]} are both set: choose one")
        if (self.tokenizer or self.learn) and self.split in ("words", "characters"):
            raise InputError(f"split doesn't apply with vocab.{given[0]}, whose pieces take the text as it is written")
        if self.eos and not self.tokenizer:
            raise InputError("eos names a token of vocab.tokenizer, which isn't set")
        if self.learn and (self.max_size or _LEAST_PIECES) < _LEAST_PIECES:
            raise InputError(f"max_size must be at least {_LEAST_PIECES} with vocab.learn: every byte is a piece")


@dataclass
class ModelVocab(VocabConfig):
    """A pretrained model's vocabulary, which has an id for every row of its matrices. It is no config section."""

    model: str = ""
