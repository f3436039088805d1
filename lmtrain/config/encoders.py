"""The options of the built-in encoders. They live apart from the encoders so that they load without torch."""

from dataclasses import dataclass

from lmtrain.config.options import Options, option
from lmtrain.config.registry import Registry
from lmtrain.errors import InputError


@dataclass
class EncoderOptions(Options):
    dim: int = option(256, "width", least=1)
    dropout: float = option(0.0, "on the embeddings and after each layer", least=0, below=1)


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
    word_dropout: float = option(0.0, "share of the vocabulary whose embeddings a batch loses", least=0, below=1)


@dataclass
class TransformerOptions(EncoderOptions):
    """A causal transformer with rotary positions. Its context is data.seq_len."""

    layers: int = option(4, "blocks", least=1)
    heads: int = option(4, "attention heads", least=1)
    feedforward: int | None = option(None, "width inside each block's perceptron; else 4 × dim", least=1)
    attention_dropout: float = option(0.0, "on the attention weights", least=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim % (2 * self.heads):
            raise InputError(f"dim ({self.dim}) must be a multiple of twice the number of heads ({self.heads})")


@dataclass
class HfOptions(Options):
    """The body of a `transformers` causal model. Pretrained, it brings its tokenizer, embeddings and output matrix."""

    model: str | None = option(None, "a Hub name or a folder")
    pretrained: bool = option(True, "false takes only the architecture, for any vocabulary")
    context: int | None = option(None, "window outside training; else the model's, up to 2,048", least=2)
    checkpointing: bool = option(False, "compute each layer again in the backward pass, to save memory")
    freeze: int = option(0, "how many of the lowest layers stay as they are, with the embeddings", least=0)
    distil_tokens: int = option(100_000, "tokens on which a new head learns from the pretrained one", least=1)


ENCODERS = Registry(
    "encoder",
    EncoderOptions,
    {
        "cbow": (CbowOptions, "lmtrain.encoders.cbow:Cbow"),
        "feedforward": (FeedforwardOptions, "lmtrain.encoders.feedforward:Feedforward"),
        "lstm": (RecurrentOptions, "lmtrain.encoders.recurrent:Lstm"),
        "gru": (RecurrentOptions, "lmtrain.encoders.recurrent:Gru"),
        "transformer": (TransformerOptions, "lmtrain.encoders.transformer:Transformer"),
        "hf": (HfOptions, "lmtrain.encoders.hf.body:HfEncoder"),
    },
)
