"""The default recipe, which sizes itself to the text and the device. It fills in only keys that nothing else sets.

It is a small LSTM with hashed n-gram features, copying and learned word classes. Each size is read off the table below,
between whose rows it is interpolated on logarithmic scales.
"""

import math
from dataclasses import fields
from typing import NamedTuple

from lmtrain.config.schema import COMPONENTS, COPYING_KEYS, TYING_HEADS, Config, Layer


class TextSize(NamedTuple):
    """Measured on the prepared training text."""

    tokens: int  # in an epoch
    bytes: int  # of those tokens
    vocabulary: int
    is_whole: bool = True  # False if these are only of a stream's beginning


class Hardware(NamedTuple):
    is_gpu: bool
    memory: int  # bytes for one rank


class _Sizes(NamedTuple):
    dim: float
    batch_size: float
    seq_len: float
    passes: float
    keep_probability: float  # 1 − dropout
    maxent_order: float
    maxent_lr: float
    maxent_size: float
    ngram_lr: float
    classes: float
    copy_window: float
    copy_matches: float


_BY_BYTES = {
    1e3: _Sizes(32, 1, 16, 12, 0.8, 7, 0.018, 2e5, 5e-4, 64, 1024, 8),
    1e4: _Sizes(64, 8, 32, 10, 0.8, 7, 0.018, 1e6, 5e-4, 64, 1024, 8),
    2e5: _Sizes(96, 24, 32, 6, 0.8, 5, 0.024, 3.5e6, 1e-3, 64, 768, 5),
    5e6: _Sizes(160, 64, 32, 3.7, 0.89, 5, 0.024, 1.8e7, 1e-3, 128, 2048, 5),
    7e7: _Sizes(256, 128, 32, 1, 1, 3, 0.025, 5.5e7, 3e-3, 128, 2048, 3),
    1e9: _Sizes(384, 128, 32, 1, 1, 3, 0.025, 2.7e8, 3e-3, 128, 2048, 3),
}
_WINDOW_STEP = 256
_LEAST_BF16_WIDTH = 128  # below this, a CPU gains too little from bf16
_MOST_BYTES_PER_TOKEN = 6  # as in prose. Long ids and padding give a model no more to learn
_TOKENS_PER_NGRAM_ROW = 64
_FEWEST_TIED_WORDS = 16_000  # with fewer, each word is seen often enough to learn two rows
_MOST_BYTES_FOR_ONE_CHECKPOINT = 1e8  # such a run takes minutes, so a spare checkpoint isn't worth its room
_FEWEST_NGRAM_ROWS = 1000
_MOST_NGRAM_WEIGHTS = 1 << 28
_MOST_WORDS = 500_000
_BYTES_PER_SECOND = 400_000  # of text that a small model trains on, on two cores
_WORD_KEYS = {"file", "tokenizer", "split", "min_count", "max_size"}  # these choose the tokens, or ask for words

_BYTES_PER_WEIGHT = 12  # with its gradient and its share of the optimizer's state
_WORD_TABLES_SHARE = 0.25  # of the device's memory
_HASHED_TABLE_SHARE = 0.125  # for each of the two

_FULL_RATE_TOKENS = 500_000  # adapting to a shorter text lowers the rates, by the square root
_REPLAY_SCALE = 0.5  # lowers the rate of a run that adapts with data.weights, so that it forgets less


def choices_before_reading(given: Layer) -> Layer:
    """The recipe's choices that don't depend on the text, and that are needed to read it."""
    vocab = given.get("vocab", {})
    tokens = {"split": "auto", "normalize": "nfc", "max_size": None if vocab.get("learn") else _MOST_WORDS}
    return {"input": {"name": "features"}, "vocab": {} if vocab.keys() & _WORD_KEYS else tokens}


def recipe_for(config: Config, given: Layer, text: TextSize, hardware: Hardware) -> Layer:
    """The recipe's values for this text and device. `config` is the `given` keys on top of the plain defaults."""
    trainer = config.trainer
    has_window = config.encoder_options.has_window
    sizes = _sizes(config, text, hardware)

    def chosen(section: str, key: str, default: int) -> int:
        return config.to_dict()[section][key] if key in given.get(section, {}) else default

    dim = chosen("encoder", "dim", _width(config, sizes, text, hardware))
    seq_len = chosen("data", "seq_len", round(sizes.seq_len) * (4 if has_window else 1))
    step_tokens = min(sizes.batch_size * sizes.seq_len, text.tokens)
    batch_size = chosen("data", "batch_size", max(1, round(step_tokens / seq_len)))
    tokens_per_step = batch_size * seq_len * trainer.accumulate_grad_batches
    max_steps = trainer.max_tokens / tokens_per_step if trainer.max_tokens else trainer.max_steps
    epochs = trainer.max_epochs or (None if max_steps else round(sizes.passes))
    steps = epochs * text.tokens / tokens_per_step if epochs and text.is_whole else max_steps or math.inf

    most_hashed = _HASHED_TABLE_SHARE * hardware.memory / _BYTES_PER_WEIGHT
    # Tying pays where many words are rare and the text is read several times. An earlier model keeps its own design.
    suits_tying = text.vocabulary >= _FEWEST_TIED_WORDS and round(sizes.passes) > 1 and not config.run.init_from
    ngram_rows = min(text.tokens / _TOKENS_PER_NGRAM_ROW, min(_MOST_NGRAM_WEIGHTS, most_hashed) / dim)
    is_two_sided = getattr(config.encoder_options, "two_sided", False)  # copying would show it its target
    adapting_scale = min(1, math.sqrt(text.tokens / _FULL_RATE_TOKENS)) if config.run.init_from else 1
    rate = min(0.012, 0.1 / math.sqrt(dim)) / (3 if has_window else 1)
    replay_scale = _REPLAY_SCALE if config.run.init_from and config.data.weights else 1
    recipe: Layer = {
        "data": {"batch_size": batch_size, "seq_len": seq_len},
        "input": {"ngram_rows": max(round(ngram_rows), _FEWEST_NGRAM_ROWS), "classes": round(sizes.classes)},
        "encoder": {"dim": dim, "dropout": round(1 - sizes.keep_probability, 2), "skip": True},
        "head": {
            "tree": "learned_classes",
            "maxent_order": round(sizes.maxent_order),
            "maxent_size": round(_rounded(min(sizes.maxent_size, most_hashed))),
            "replacement": False,
            "copy_window": 0 if is_two_sided else _WINDOW_STEP * round(sizes.copy_window / _WINDOW_STEP),
            "copy_matches": round(sizes.copy_matches),
        },
        "optim": {
            "lr": _rounded(rate * adapting_scale) * replay_scale,
            "embedding_lr_scale": 0.6,
            "ngram_lr": _rounded(sizes.ngram_lr * adapting_scale),
            "maxent_lr": _rounded(sizes.maxent_lr * adapting_scale),
            "beta1": 0.9 if has_window else 0.0,
            "beta2": 0.99,
            "rowwise": True,
            "weight_decay": 0.05,
            "clip": 0.5,
            "warmup_steps": round(min(steps, 5000) / 50),
            "decay": "none" if config.data.streaming and not max_steps else "linear",
            "hold": 0.3,
        },
        "trainer": {
            "max_epochs": epochs,
            "precision": "auto" if hardware.is_gpu or dim >= _LEAST_BF16_WIDTH else "32-true",
        },
    }
    if text.is_whole and text.bytes <= _MOST_BYTES_FOR_ONE_CHECKPOINT:
        recipe["checkpoint"] = {"keep": 1}
    if suits_tying:  # a class's row is then part of each embedding, and a skip would favour repeating the word
        recipe["input"]["classes"] = 0
        recipe["encoder"]["skip"] = False
        recipe["head"]["tie"] = config.head.name in TYING_HEADS and config.input.name in ("table", "features")
        recipe["optim"] |= {"head_lr_scale": 2.0, "embedding_lr_scale": 2.0}  # whichever owns the tied rows
    for section in COMPONENTS:
        known = {spec.name for spec in fields(getattr(config, f"{section}_options"))} | {"tie", *COPYING_KEYS}
        recipe[section] = {key: value for key, value in recipe[section].items() if key in known}
    if "tree" not in recipe["head"]:  # a head that scores many words for a token would spend most of its time on these
        recipe["head"] = {key: value for key, value in recipe["head"].items() if not key.startswith("maxent")}
    return recipe


def _sizes(config: Config, text: TextSize, hardware: Hardware) -> _Sizes:
    size = min(text.bytes, _MOST_BYTES_PER_TOKEN * text.tokens)
    sizes = _interpolated_sizes(size)
    if not text.is_whole:
        sizes = sizes._replace(passes=1, keep_probability=1)
    if hardware.is_gpu:
        scale = 2 if size > 10**6 else 1
        return sizes._replace(dim=scale * sizes.dim, batch_size=scale * sizes.batch_size)
    # A time limit shrinks the model to what can be trained by then. Dropout still follows the whole text's size.
    affordable = _interpolated_sizes(min(size, _BYTES_PER_SECOND * (config.trainer.max_seconds or math.inf)))
    costly = "dim", "batch_size", "seq_len", "copy_window"
    return sizes._replace(**{name: getattr(affordable, name) for name in costly})


def _width(config: Config, sizes: _Sizes, text: TextSize, hardware: Hardware) -> int:
    """The recipe's width, reduced until the input's and the head's tables fit in their share of the memory."""
    unit = math.lcm(16, 2 * getattr(config.encoder_options, "heads", 1))
    fitting = _WORD_TABLES_SHARE * hardware.memory / (2 * text.vocabulary * _BYTES_PER_WEIGHT)
    return unit * max(1, min(round(sizes.dim / unit), int(fitting / unit)))


def _interpolated_sizes(size: float) -> _Sizes:
    size = min(max(size, min(_BY_BYTES)), max(_BY_BYTES))
    below = max(each for each in _BY_BYTES if each <= size)
    above = min(each for each in _BY_BYTES if each >= size)
    share = math.log(size / below) / math.log(above / below) if above > below else 0.0
    return _Sizes(*(low * (high / low) ** share for low, high in zip(_BY_BYTES[below], _BY_BYTES[above], strict=True)))


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
