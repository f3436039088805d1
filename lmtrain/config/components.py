"""The built-in components' names and options. They live apart from the components so that they load without torch."""

from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

from lmtrain.config.data import ModelVocab, VocabConfig
from lmtrain.config.options import BandOptions, Options, option
from lmtrain.config.registry import Registry
from lmtrain.runtime.errors import InputError

_MOST_CLASSES = 4096

TREES = ("auto", "huffman", "balanced", "random", "frequency_classes", "learned_classes", "learned_binary")
DESIGNS = ("qwen3", "rotary", "sinusoidal")
PROPOSALS = ("unigram", "log_uniform", "uniform")


@dataclass
class InputOptions(Options):
    pass


@dataclass
class TableOptions(InputOptions):
    """One embedding for each word, with row-sparse gradients."""


@dataclass
class AdaptiveInputOptions(BandOptions, InputOptions):
    """Narrower rows for rarer words, projected up. It ties with the adaptive head."""


@dataclass
class FeaturesOptions(InputOptions):
    """The word's row, plus rows for hashed word n-grams, its character n-grams and its class."""

    word_order: int = option(2, "add word n-grams of up to this order; 1 for none", least=1, below=10)
    ngram_rows: int | None = option(
        None, "rows for word n-grams; else one for every 8 training tokens", least=1, below=2**32
    )
    character_order: int = option(0, "add character n-grams of length 3 up to this; 0 for none", least=0, below=10)
    character_rows: int | None = option(None, "rows for character n-grams; else 2 for each word", least=1, below=2**32)
    classes: int = option(0, "learn this many word classes, and add a row for each; 0 for none", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.character_order in (1, 2):
            raise InputError(f"character_order must be 0 or at least 3, not {self.character_order}")
        if not self.classes <= _MOST_CLASSES or self.classes == 1:
            raise InputError(f"classes must be 0 or from 2 to {_MOST_CLASSES}, not {self.classes}")


INPUTS = Registry(
    "input",
    InputOptions,
    {
        "table": (TableOptions, "lmtrain.inputs.table:TableInput"),
        "adaptive": (AdaptiveInputOptions, "lmtrain.inputs.adaptive:AdaptiveInput"),
        "features": (FeaturesOptions, "lmtrain.inputs.features:FeaturesInput"),
    },
)


@dataclass
class AnyEncoderOptions(Options):
    """What an encoder's options say about the rest of the config."""

    #: Whether it sees only `data.seq_len` tokens, and so needs long sequences.
    has_window: ClassVar[bool] = False

    @classmethod
    def base_config(cls, given: dict[str, Any]) -> str | None:
        """A built-in config whose `data`, `head` and `optim` keys become the defaults. `given` is not yet checked."""
        return None

    def vocabulary_keys(self, vocab: VocabConfig) -> VocabConfig:
        """The `vocab` section, unless the encoder brings its own vocabulary."""
        return vocab


@dataclass
class EncoderOptions(AnyEncoderOptions):
    dim: int = option(256, "width of the hidden states", least=1)
    dropout: float = option(0.0, "dropout on the embeddings and after each layer", least=0, below=1)


@dataclass
class WindowedOptions(EncoderOptions):
    """An encoder whose context is data.seq_len."""

    has_window: ClassVar[bool] = True


@dataclass
class CbowOptions(EncoderOptions):
    """The mean of the context words' embeddings."""

    window: int = option(5, "context words (on each side, if two-sided)", least=1)
    two_sided: bool = option(False, "also read the following words: trains word vectors, and gives no perplexity")


@dataclass
class FeedforwardOptions(EncoderOptions):
    """A multi-layer perceptron on the preceding words' embeddings."""

    window: int = option(4, "preceding words", least=1)
    layers: int = option(1, "hidden layers", least=1)


@dataclass
class RecurrentOptions(EncoderOptions):
    """A recurrent network whose state is carried between batches."""

    layers: int = option(1, "recurrent layers", least=1)
    projection: int | None = option(None, "width of the embeddings and of the projected output", least=1)
    skip: bool = option(False, "add the embeddings to the output")
    weight_drop: float = option(0.0, "dropout on the recurrent weights, drawn once a batch", least=0, below=1)
    locked_dropout: bool = option(False, "dropout keeps one mask along each sequence")
    word_dropout: float = option(0.0, "share of word types whose embeddings are zeroed in a batch", least=0, below=1)


@dataclass
class TransformerOptions(WindowedOptions):
    """A causal transformer. Its context is data.seq_len."""

    layers: int = option(4, "transformer blocks", least=1)
    heads: int = option(4, "attention heads", least=1)
    kv_heads: int | None = option(
        None, "heads of keys and values; else half of an even number of heads under qwen3, and otherwise all", least=1
    )
    feedforward: int | None = option(
        None, "width of each block's feed-forward layer; else 3 × dim under qwen3, and otherwise 4 × dim", least=1
    )
    attention_dropout: float = option(0.0, "dropout on the attention weights", least=0, below=1)
    activation_dropout: float = option(0.0, "dropout inside each block's feed-forward layer", least=0, below=1)
    design: str = option(
        "qwen3", "rotary is GPT-2's block with rotary positions, and sinusoidal is Baevski and Auli's", choices=DESIGNS
    )
    head_biases: bool = option(False, "true keeps the head's biases under qwen3, so the model can't be exported as one")
    rotary_base: float = option(10_000.0, "base of the positions' wavelengths; raise it for a long context", above=1)
    stride: int | None = option(None, "tokens by which the window slides in evaluation; else half of it", least=1)
    checkpointing: bool = option(False, "compute each block again in the backward pass, to save memory")

    @property
    def inner_dim(self) -> int:
        return self.feedforward or (3 if self.is_qwen3 else 4) * self.dim

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads

    @property
    def key_heads(self) -> int:
        return self.kv_heads or (self.heads // 2 if self.is_qwen3 and self.heads % 2 == 0 else self.heads)

    @property
    def is_qwen3(self) -> bool:
        return self.design == "qwen3"

    @property
    def is_rotary(self) -> bool:
        return self.design != "sinusoidal"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim % (2 * self.heads):
            raise InputError(f"dim ({self.dim}) must be a multiple of twice the number of heads ({self.heads})")
        if self.heads % self.key_heads:
            raise InputError(f"kv_heads ({self.kv_heads}) must divide the number of heads ({self.heads})")


@dataclass
class HfOptions(AnyEncoderOptions):
    """The body of a `transformers` causal model. Pretrained, it brings its tokenizer, embeddings and output matrix."""

    model: str | None = option(None, "a Hub name or a folder")
    pretrained: bool = option(True, "false takes only the architecture, for any vocabulary")
    context: int | None = option(None, "context length in evaluation; else the model's, up to 2,048", least=2)
    checkpointing: bool = option(False, "compute each layer again in the backward pass, to save memory")
    freeze: int = option(0, "freeze this many of the lowest layers, and the embeddings", least=0)

    @classmethod
    def base_config(cls, given: dict[str, Any]) -> str | None:
        """A pretrained model takes the `finetune` defaults: a lower rate, and a head that keeps its output matrix."""
        return None if str(given.get("pretrained")).lower() in ("false", "no", "n", "off", "0") else "finetune"

    def vocabulary_keys(self, vocab: VocabConfig) -> VocabConfig:
        if not self.pretrained:
            return vocab
        if vocab.file or vocab.learn or vocab.split in ("words", "characters"):
            raise InputError(
                "a pretrained model brings its own tokenizer: leave out vocab.file, vocab.learn and vocab.split, "
                "or set encoder.pretrained=false"
            )
        if not self.model:
            raise InputError("encoder.name=hf needs encoder.model: a Hub name, or a folder")
        return ModelVocab(**asdict(replace(vocab, tokenizer=vocab.tokenizer or self.model)), model=self.model)


ENCODERS = Registry(
    "encoder",
    EncoderOptions,
    {
        "cbow": (CbowOptions, "lmtrain.encoders.fixed_window:Cbow"),
        "feedforward": (FeedforwardOptions, "lmtrain.encoders.fixed_window:Feedforward"),
        "lstm": (RecurrentOptions, "lmtrain.encoders.recurrent:Lstm"),
        "gru": (RecurrentOptions, "lmtrain.encoders.recurrent:Gru"),
        "transformer": (TransformerOptions, "lmtrain.encoders.transformer:Transformer"),
        "hf": (HfOptions, "lmtrain.model.hf.encoder:HfEncoder"),
    },
)


@dataclass
class HeadOptions(Options):
    sparse: bool = option(True, "row-sparse gradients; false gives dense ones, for a stock optimizer")


@dataclass
class MaxentOptions(HeadOptions):
    maxent_order: int = option(0, "add hashed n-gram features of up to this order; 0 for none", least=0, below=10)
    maxent_size: int | None = option(
        None, "weights in the table of hashed n-gram features; else 8 for each training token", least=1, below=2**34
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.maxent_order == 1:
            raise InputError("maxent_order must be 0 or at least 2: the biases are the 1-gram features")


@dataclass
class SoftmaxOptions(MaxentOptions):
    """The full softmax, computed in chunks."""


@dataclass
class HsmOptions(MaxentOptions):
    """Hierarchical softmax over a word tree."""

    tree: str = option(
        "auto",
        f"{', '.join(TREES)}, or a file's path; auto is learned_classes where there is text to learn from, "
        "else huffman",
    )
    arity: int = option(2, "children of a node in huffman, balanced and random trees", least=2)
    tree_width: float = option(1.0, "scales the width of class trees: wider is slower and more accurate", above=0)
    word_vectors: str | None = option(None, "for learned_binary: a word2vec or GloVe text file to cluster")
    fused: bool = option(True, "use compiled kernels where they apply; false runs plain torch")


@dataclass
class SampledOptions(MaxentOptions):
    negatives: int = option(1024, "words drawn for each group", least=1)
    groups: int = option(1, "parts of the batch that each get their own negatives", least=1)
    proposal: str = option("unigram", "the distribution of the negatives", choices=PROPOSALS)
    power: float = option(0.75, "exponent on the counts in the unigram proposal", least=0)
    replacement: bool = option(True, "false draws distinct words, and importance sampling adds the batch's targets")


@dataclass
class ImportanceOptions(SampledOptions):
    """Sampled softmax with the log q correction."""


@dataclass
class DistributedImportanceOptions(SampledOptions):
    """Importance sampling with the table sharded across ranks, and negatives shared by all."""


@dataclass
class NceOptions(SampledOptions):
    """Noise-contrastive estimation, whose scores learn to normalise themselves."""


@dataclass
class NegativeSamplingOptions(SampledOptions):
    """Negative sampling. The proposal is added back to give probabilities."""


@dataclass
class RankingOptions(SampledOptions):
    """A hinge loss on sampled words. Its perplexity is uncalibrated."""

    margin: float = option(1.0, "by how much the target should beat each negative", above=0)


@dataclass
class HybridOptions(HsmOptions, NegativeSamplingOptions):
    """A tree for frequent words, and negative sampling among the rest."""

    frequent: int | None = option(None, "words in the tree; else those that cover 90% of the tokens", least=1)


@dataclass
class AdaptiveOptions(BandOptions, HeadOptions):
    """Adaptive softmax: frequent words, then narrower and narrower clusters of rare ones."""

    dropout: float = option(0.0, "dropout on the head's input, and on each cluster's projection", least=0, below=1)


@dataclass
class ShortlistOptions(HeadOptions):
    """A softmax over frequent words, and an n-gram model for the rest."""

    frequent: int | None = option(None, "words on the list; else those that cover 90%, at most 8192", least=1)
    ngram: str | None = option(None, "an ARPA or .ngram file; else one is estimated from the training text")
    order: int = option(3, "order of the estimated n-gram model", least=1, below=7)
    sample_tokens: int = option(30_000_000, "most tokens from which the n-gram model is estimated", least=1)


HEADS = Registry(
    "head",
    HeadOptions,
    {
        "softmax": (SoftmaxOptions, "lmtrain.heads.softmax:Softmax"),
        "hsm": (HsmOptions, "lmtrain.heads.tree.hsm:HierarchicalSoftmax"),
        "adaptive": (AdaptiveOptions, "lmtrain.heads.adaptive:AdaptiveSoftmax"),
        "hybrid": (HybridOptions, "lmtrain.heads.hybrid:Hybrid"),
        "importance": (ImportanceOptions, "lmtrain.heads.sampled.importance:ImportanceSampling"),
        "distributed_importance": (
            DistributedImportanceOptions,
            "lmtrain.heads.sampled.importance:DistributedImportance",
        ),
        "nce": (NceOptions, "lmtrain.heads.sampled.logistic:Nce"),
        "negative_sampling": (NegativeSamplingOptions, "lmtrain.heads.sampled.logistic:NegativeSampling"),
        "ranking": (RankingOptions, "lmtrain.heads.sampled.ranking:Ranking"),
        "shortlist": (ShortlistOptions, "lmtrain.heads.shortlist:Shortlist"),
    },
)
