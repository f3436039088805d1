"""The options of the built-in heads. They live apart from the heads so that they load without torch."""

from dataclasses import dataclass

from lmtrain.config.options import BandOptions, Options, option
from lmtrain.config.registry import Registry
from lmtrain.errors import InputError

TREES = ("huffman", "balanced", "random", "frequency_classes", "learned_classes", "learned_binary")
UNIGRAM_PROPOSALS = ("unigram", "log_uniform", "uniform")


@dataclass
class HeadOptions(Options):
    sparse: bool = option(True, "row-sparse gradients; false gives dense ones, for a stock optimizer")


@dataclass
class MaxentOptions(HeadOptions):
    maxent_order: int = option(0, "add hashed n-gram features of up to this order; 0 for none", least=0, below=10)
    maxent_size: int | None = option(
        None, "weights in their table; else 8 for each training token", least=1, below=2**34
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

    tree: str = option("huffman", f"{', '.join(TREES)}, or a file's path")
    arity: int = option(2, "children of a node in huffman, balanced and random trees", least=2)
    tree_width: float = option(1.0, "scales the width of class trees: wider is slower and more accurate", above=0)
    word_vectors: str | None = option(None, "for learned_binary: a word2vec or GloVe text file to cluster")
    fused: bool = option(True, "use compiled kernels where they apply; false runs plain torch")


@dataclass
class SampledOptions(MaxentOptions):
    negatives: int = option(1024, "words drawn for each group", least=1)
    groups: int = option(1, "parts of the batch that each get their own negatives", least=1)
    proposal: str = option("unigram", "what negatives are drawn from", choices=(*UNIGRAM_PROPOSALS, "bigram"))
    power: float = option(0.75, "exponent on the counts in the unigram proposal", least=0)
    replacement: bool = option(True, "false draws distinct words, and importance sampling adds the batch's targets")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.proposal == "bigram" and not self.replacement:
            raise InputError("replacement=false needs one distribution for all tokens, so not proposal=bigram")


@dataclass
class ImportanceOptions(SampledOptions):
    """Sampled softmax with the log q correction."""


@dataclass
class DistributedImportanceOptions(SampledOptions):
    """Importance sampling with the table sharded across ranks, and negatives shared by all."""

    proposal: str = option("unigram", "what negatives are drawn from", choices=UNIGRAM_PROPOSALS)


@dataclass
class NceOptions(SampledOptions):
    """Noise-contrastive estimation, whose scores learn to normalise themselves."""


@dataclass
class NegativeSamplingOptions(SampledOptions):
    """Negative sampling. The proposal is added back to give probabilities."""

    proposal: str = option("unigram", "what negatives are drawn from", choices=UNIGRAM_PROPOSALS)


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


@dataclass
class ShortlistOptions(HeadOptions):
    """A softmax over frequent words, and an n-gram model for the rest."""

    frequent: int | None = option(None, "words on the list; else those that cover 90%, at most 8192", least=1)
    ngram: str | None = option(None, "an ARPA or .ngram file; else one is estimated from the training text")
    order: int = option(3, "of the estimated n-gram model", least=1, below=7)
    sample_tokens: int = option(30_000_000, "of a longer text, the n-gram sees this many, to bound memory", least=1)


HEADS = Registry(
    "head",
    HeadOptions,
    {
        "softmax": (SoftmaxOptions, "lmtrain.heads.softmax:Softmax"),
        "hsm": (HsmOptions, "lmtrain.heads.hsm:HierarchicalSoftmax"),
        "adaptive": (AdaptiveOptions, "lmtrain.heads.adaptive:AdaptiveSoftmax"),
        "hybrid": (HybridOptions, "lmtrain.heads.hybrid:Hybrid"),
        "importance": (ImportanceOptions, "lmtrain.heads.importance:ImportanceSampling"),
        "distributed_importance": (
            DistributedImportanceOptions,
            "lmtrain.heads.distributed_importance:DistributedImportance",
        ),
        "nce": (NceOptions, "lmtrain.heads.nce:Nce"),
        "negative_sampling": (NegativeSamplingOptions, "lmtrain.heads.negative_sampling:NegativeSampling"),
        "ranking": (RankingOptions, "lmtrain.heads.ranking:Ranking"),
        "shortlist": (ShortlistOptions, "lmtrain.heads.shortlist:Shortlist"),
    },
)
