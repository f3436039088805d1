"""The `Config`, and its sections other than `data`, `vocab` and the components' options. `lmtrain list` prints them."""

import re
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lmtrain.config.components import ENCODERS, HEADS, INPUTS
from lmtrain.config.data import SPLITS, DataConfig, VocabConfig, require_local
from lmtrain.config.options import Options, option
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import matching_files

#: Values by section and name, as in a config file.
Layer = dict[str, dict[str, Any]]

PROFILERS = ("simple", "advanced", "pytorch")
_DURATION = re.compile(r"(\d{1,6}:){0,3}\d{1,9}(\.\d+)?")
COMPONENTS = {"input": INPUTS, "encoder": ENCODERS, "head": HEADS}
#: Keys of the `head` section that suit any head, and so are kept when `head.name` changes.
COPYING_KEYS = ("copy_window", "copy_matches", "copy_keys")
#: These heads tie with the same inputs, so `head.tie` is kept when one of them replaces another.
TYING_HEADS = ("hsm", "softmax", "importance", "distributed_importance", "nce", "negative_sampling", "ranking")
OPTIMIZERS = ("adam", "muon", "sgd")
DECAYS = ("none", "linear", "cosine", "inverse_sqrt")
PRECISIONS = ("auto", "32", "32-true", "bf16", "bf16-mixed", "16", "16-mixed")

_FREE_IN_TRAINER = (
    *("accelerator", "devices", "num_nodes", "shard_embeddings", "shard_head", "shard_encoder", "compile"),
    *("max_steps", "max_epochs", "max_tokens", "max_time", "patience", "val_every_steps", "log_every_steps"),
    *("microbatch_size", "callbacks", "loggers", "profiler"),
)
#: Keys with these prefixes don't change what is learned, and may change when a run resumes.
KEYS_FREE_ON_RESUME = (
    *("run.dir", "run.built_in", "data.cache_dir", "data.max_seen", "encoder.checkpointing", "checkpoint.", "wandb."),
    *(f"trainer.{key}" for key in _FREE_IN_TRAINER),
)
#: These may change when a run resumes, if the steps that it has taken keep their rates.
SCHEDULE_KEYS = (
    *(f"optim.{key}" for key in ("warmup_steps", "decay", "decay_steps", "hold", "floor", "cooldown")),
    "trainer.max_tokens",
)
#: These say where the text and the vocabulary are. Files may move, so on resuming their content is compared instead.
LOCATION_KEYS = (
    *("data.dataset", "data.name", "data.revision", "vocab.file", "vocab.tokenizer"),
    *(f"data.{split}" for split in SPLITS),
)


@dataclass
class RunConfig(Options):
    dir: str = option("runs/default", "the run folder; without this key, runs/ and the config's name")
    seed: int = option(0, "seeds the weights, the tree, the batch order, dropout and sampling", least=0, below=2**32)
    recipe: str = option(
        "plain", "auto, the default without --config, fits unset keys to the text's size", choices=("plain", "auto")
    )
    init_from: str | None = option(None, "a run, checkpoint or export whose model and vocabulary to start from")
    built_in: str | None = option(None, "the built-in config that the run began with, which `--config` records")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_local("dir", self.dir)
        require_local("init_from", self.init_from)


@dataclass
class OptimConfig(Options):
    name: str = option("adam", "muon is Muon on the encoder's matrices, and Adam on the rest", choices=OPTIMIZERS)
    lr: float = option(3e-3, "peak learning rate; 0 also freezes the tables that have their own rates", least=0)
    embedding_lr_scale: float = option(1.0, "multiplies the rate of the input's table, even if it is tied", least=0)
    head_lr_scale: float = option(1.0, "multiplies the rate of the head's own rows and biases, as in any tree", least=0)
    beta1: float = option(0.9, "decay of Adam's first moment", least=0, below=1)
    beta2: float = option(0.999, "decay of Adam's second moment", least=0, below=1)
    eps: float = option(1e-8, "Adam's epsilon", above=0)
    weight_decay: float = option(0.0, "decoupled, on matrices; a row decays in the steps that touch it", least=0)
    clip: float | None = option(1.0, "largest norm of the whole gradient; null or 0 for no limit", least=0)
    rowwise: bool = option(False, "one second moment for each row of a table, not for each weight")
    maxent_lr: float = option(0.07, "peak rate of max-ent features", least=0)
    maxent_decay: float = option(0.0, "decoupled weight decay of max-ent features, when a step touches them", least=0)
    ngram_lr: float = option(0.005, "peak rate of the rows of hashed n-grams in input.name=features", least=0)
    muon_lr: float = option(0.02, "peak rate of the encoder's matrices under Muon", least=0)
    momentum: float = option(0.0, "Nesterov momentum, for sgd", least=0, below=1)
    warmup_steps: int = option(0, "steps of linear warm-up", least=0)
    decay: str = option("none", "how the rate falls", choices=DECAYS)
    decay_steps: int | None = option(None, "step at which the decay ends; else by the trainer's limits", least=1)
    hold: float = option(0.0, "share of the steps after warm-up that stay at the peak rate", least=0, below=1)
    floor: float = option(0.0, "the final rate, as a share of the peak rate", least=0, below=1)
    cooldown: list[int] = option([], "[FIRST,LAST]: after step FIRST the rate falls linearly, and the run ends at LAST")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cooldown and not (len(self.cooldown) == 2 and 0 <= self.cooldown[0] < self.cooldown[1]):
            raise InputError(f"cooldown must be a step and a later one, as in [1000,1200], not {self.cooldown}")
        if self.momentum and self.name != "sgd":
            raise InputError(f"momentum is for optim.name=sgd, not {self.name}: Adam's is optim.beta1")
        if self.decay == "inverse_sqrt" and not self.warmup_steps:
            raise InputError("decay=inverse_sqrt needs optim.warmup_steps, which sets how fast the rate falls")


def _class_and_arguments(entry: Any, key: str) -> dict[str, Any]:
    """Checks the entry's form. Only `lmtrain fit` imports the class."""
    given: dict[str, Any] = {"init_args": None} | (entry if isinstance(entry, dict) else {"class_path": entry})
    path = given.get("class_path")
    arguments = given["init_args"] or {}
    if not (len(given) == 2 and isinstance(path, str) and isinstance(arguments, dict)):
        raise InputError(f"{key}: expected a class path, or {{class_path: ..., init_args: {{...}}}}, not {entry}")
    return {"class_path": path, "init_args": arguments}


@dataclass
class TrainerConfig(Options):
    max_steps: int | None = option(None, "stop after this many optimizer steps; null or -1 for no limit", least=-1)
    max_epochs: int | None = option(None, "stop after this many epochs; with no other limit, one epoch", least=-1)
    max_tokens: int | None = option(None, "stop after this many tokens, where the decay also ends", least=-1)
    accumulate_grad_batches: int = option(1, "batches in an optimizer step", least=1)
    microbatch_size: int | None = option(None, "the most sequences that a rank computes at once", least=1)
    accelerator: str = option("auto", "auto takes a CUDA GPU if there is one", choices=("auto", "cpu", "gpu", "cuda"))
    devices: int = option(1, "processes on each node, one for each GPU", least=1)
    num_nodes: int = option(1, "machines", least=1)
    precision: str = option("32-true", "as in Lightning; auto is bf16 where that is faster", choices=PRECISIONS)
    compile: bool = option(False, "compile the encoder, and on one GPU replay the whole step from a CUDA graph")
    shard_embeddings: bool | None = option(None, "shard the embeddings over the ranks; else if that is faster")
    shard_head: bool | None = option(None, "the same for the head's rows or tree nodes")
    shard_encoder: bool = option(False, "spread a transformer's weights and optimizer state over the ranks, by FSDP2")
    val_every_steps: int | None = option(None, "steps between validations; else after each epoch", least=1)
    log_every_steps: int = option(50, "steps between rows of training metrics", least=1)
    patience: int | None = option(None, "stop after this many validations in a row that are not the best", least=1)
    max_time: str | None = option(
        None, "time limit over all restarts, which also ends the decay: seconds, or [[DD:]HH:]MM:SS"
    )
    profiler: str | None = option(None, "a Lightning profiler, which reports into the run folder", choices=PROFILERS)
    callbacks: list[Any] = option([], "more Lightning callbacks: class paths, or {class_path: ..., init_args: {...}}")
    loggers: list[Any] = option([], "more Lightning loggers, given in the same way")

    def __post_init__(self) -> None:
        super().__post_init__()
        for limit in ("max_steps", "max_epochs", "max_tokens"):
            if getattr(self, limit) == 0:
                raise InputError(f"{limit} must be at least 1, or null for no limit")
            if getattr(self, limit) == -1:
                setattr(self, limit, None)
        if self.max_time is not None and not (_DURATION.fullmatch(self.max_time) and self.max_seconds):
            raise InputError(f"max_time must be seconds or [[DD:]HH:]MM:SS, and above zero, not '{self.max_time}'")
        for key in ("callbacks", "loggers"):
            setattr(self, key, [_class_and_arguments(entry, key) for entry in getattr(self, key)])

    @property
    def max_seconds(self) -> float | None:
        parts = reversed(self.max_time.split(":")) if self.max_time else ()
        return sum(float(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False)) or None

    @property
    def world(self) -> int:
        return self.devices * self.num_nodes


@dataclass
class CheckpointConfig(Options):
    every_steps: int | None = option(None, "save after this many steps", least=1)
    every_minutes: float | None = option(15.0, "also save after this many minutes", above=0)
    keep: int = option(2, "how many of the latest checkpoints stay, beside the best", least=1)
    background: bool = option(True, "write while training goes on, from a copy of the state in the host's memory")


@dataclass
class WandbConfig(Options):
    mode: str = option(
        "auto", "auto is online with a key, else offline", choices=("auto", "online", "offline", "disabled")
    )
    project: str = option("lmtrain", "W&B project")
    entity: str | None = option(None, "W&B team or user")
    name: str | None = option(None, "the run's name; else its folder's")
    group: str | None = option(None, "groups runs in W&B")
    tags: list[str] = option([], "W&B tags, beside the head's and the encoder's names")
    artifact: bool = option(False, "at the end, export the best checkpoint and log it as a model artifact")


@dataclass
class InputChoice(Options):
    name: str = option("table", "the input; changing it drops the old one's options")


@dataclass
class EncoderChoice(Options):
    name: str = option("lstm", "the encoder; changing it drops the old one's options")


@dataclass
class HeadChoice(Options):
    name: str = option("hsm", "the head; changing it drops the old one's options")
    tie: bool = option(False, "let the input and the head share their rows")
    copy_window: int = option(0, "how many earlier tokens can be copied; 0 for none", least=0, below=8193)
    copy_matches: int = option(0, "favour copying what followed the last 1 to N tokens before", least=0, below=9)
    copy_keys: str = option("cache", "how copying makes its keys; states are half as wide", choices=("cache", "states"))


class Component(NamedTuple):
    name: str
    options: Any


class Architecture(NamedTuple):
    """The part of a config that building a model needs."""

    input: Component
    encoder: Component
    head: Component
    tie: bool
    seq_len: int
    shard_embeddings: bool
    shard_head: bool
    copy_window: int = 0
    copy_matches: int = 0
    copy_keys: str = "cache"


@dataclass
class Config:
    run: RunConfig
    data: DataConfig
    vocab: VocabConfig
    input: InputChoice
    encoder: EncoderChoice
    head: HeadChoice
    optim: OptimConfig
    trainer: TrainerConfig
    checkpoint: CheckpointConfig
    wandb: WandbConfig
    # The chosen components' own keys. In files they sit beside `name`.
    input_options: Any
    encoder_options: Any
    head_options: Any
    #: Keys that the user didn't set. When a run resumes, they take its stored values.
    left_out: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.data.weights and len(self.data.weights) != len(self.data.train):
            counts = f"{len(self.data.train)}, but has {len(self.data.weights)}"
            raise InputError(f"data.weights needs a number for each entry of data.train, which is {counts}")
        if self.trainer.shard_encoder and self.optim.name == "muon":
            raise InputError("Muon needs whole matrices, which trainer.shard_encoder splits: set optim.name=adam")

    @property
    def architecture(self) -> Architecture:
        return Architecture(
            Component(self.input.name, self.input_options),
            Component(self.encoder.name, self.encoder_options),
            Component(self.head.name, self.head_options),
            self.head.tie,
            self.data.seq_len,
            bool(self.trainer.shard_embeddings),
            bool(self.trainer.shard_head),
            self.head.copy_window,
            self.head.copy_matches,
            self.head.copy_keys,
        )

    @property
    def is_sized_by_recipe(self) -> bool:
        has_width = hasattr(self.encoder_options, "dim")  # a `transformers` model has its own sizes
        return self.run.recipe == "auto" and has_width and bool(self.data.train or self.data.dataset)

    @property
    def vocabulary_keys(self) -> VocabConfig:
        return self.encoder_options.vocabulary_keys(self.vocab)

    def input_files(self) -> list[Path]:
        """The files and folders that the keys name, among them those of any component."""
        named = [self.data.dataset, self.vocab.file, self.vocab.tokenizer]
        for section in COMPONENTS:
            named += [value for value in vars(getattr(self, f"{section}_options")).values() if isinstance(value, str)]
        return self.text_files() + [Path(name) for name in named if name]

    def text_files(self) -> list[Path]:
        return [path for split in SPLITS for pattern in getattr(self.data, split) for path in matching_files(pattern)]

    def to_dict(self) -> Layer:
        plain = {section: asdict(getattr(self, section)) for section in SECTIONS}
        for section in COMPONENTS:
            plain[section] |= asdict(getattr(self, f"{section}_options"))
        return plain

    def flat(self) -> dict[str, Any]:
        return flatten(self.to_dict())


SECTIONS: dict[str, Any] = {spec.name: spec.type for spec in fields(Config) if is_dataclass(spec.type)}


def flatten(layer: Layer) -> dict[str, Any]:
    return {f"{section}.{key}": value for section, keys in layer.items() for key, value in keys.items()}


def option_names(section: str, component: str) -> set[str]:
    return {spec.name for spec in fields(COMPONENTS[section].options_class(component))}
