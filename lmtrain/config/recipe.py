"""The default recipe, which sizes itself to the text and the device. It fills in only keys that nothing else sets.

It is a small LSTM with hashed n-gram features, copying and learned word classes. Each size is read off the table below,
between whose rows it is interpolated on logarithmic scales.
"""

import math
import os
from contextlib import suppress
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from lmtrain.config.data import BUILTIN_DATASET
from lmtrain.config.schema import COMPONENTS, COPYING_KEYS, Config
from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import file_identity, matching_files, open_bytes

Layer = dict[str, dict[str, Any]]

DEFAULT_INPUT = "features"


class _Sizes(NamedTuple):
    dim: float
    batch_size: float
    seq_len: float
    passes: float
    kept: float  # by dropout
    maxent_order: float
    maxent_lr: float
    maxent_size: float
    ngram_lr: float
    classes: float
    copy_window: float
    copy_matches: float


_BY_BYTES = {
    1e3: _Sizes(32, 1, 16, 12, 0.8, 7, 0.03, 2e5, 5e-4, 64, 1024, 8),
    1e4: _Sizes(64, 8, 32, 10, 0.8, 7, 0.03, 1e6, 5e-4, 64, 1024, 8),
    2e5: _Sizes(96, 24, 32, 6, 0.8, 5, 0.04, 4e6, 1e-3, 64, 512, 5),
    5e6: _Sizes(160, 64, 32, 3, 0.92, 5, 0.06, 3e7, 1e-3, 128, 512, 5),
    7e7: _Sizes(256, 128, 32, 1, 1, 3, 0.04, 1e8, 3e-3, 128, 1024, 3),
    1e9: _Sizes(384, 128, 32, 1, 1, 3, 0.04, 2.7e8, 3e-3, 128, 1024, 3),
}
_WINDOW_STEP = 256
_LEAST_BF16_WIDTH = 128  # below this, a CPU gains too little from it
_MOST_COUNTED = 10**8  # bytes. A longer text is taken at its size on disk
_BUILTIN_BYTES, _HUB_BYTES = 10**7, 5 * 10**8  # the size of a Hub dataset isn't known before it is read
_BYTES_PER_TOKEN, _TOKENS_PER_NGRAM_ROW = 5, 16
_FEWEST_NGRAM_ROWS, _MOST_NGRAM_WEIGHTS, _MOST_WORDS = 1000, 1 << 28, 500_000
_BYTES_PER_SECOND = 400_000  # of text that a small model trains on, on two cores
_WORD_KEYS = ("file", "tokenizer", "split", "min_count", "max_size")  # these choose the tokens, or ask for words


def recipe_for(config: Config, given: Layer) -> Layer:
    """`config` has the `given` keys over the plain defaults."""
    trainer, size, on_gpu = config.trainer, text_bytes(config), _has_gpu(config)
    affordable = size if on_gpu else min(size, _BYTES_PER_SECOND * (trainer.max_seconds or math.inf))
    sizes, scale = _interpolated(size, affordable), 2 if on_gpu and size > 10**6 else 1
    has_window = config.encoder_options.has_window
    unit = math.lcm(16, 2 * getattr(config.encoder_options, "heads", 1))
    dim = unit * max(1, round(scale * sizes.dim / unit))
    dim = config.encoder_options.dim if "dim" in given.get("encoder", {}) else dim
    seq_len = round(sizes.seq_len) * (4 if has_window else 1)
    seq_len = config.data.seq_len if "seq_len" in given.get("data", {}) else seq_len
    tokens, step_tokens = size / _BYTES_PER_TOKEN, scale * sizes.batch_size * sizes.seq_len
    steps = trainer.max_steps or tokens * sizes.passes / step_tokens
    ngram_rows = round(min(max(tokens / _TOKENS_PER_NGRAM_ROW, _FEWEST_NGRAM_ROWS), _MOST_NGRAM_WEIGHTS / dim))
    copy_window = _WINDOW_STEP * round(sizes.copy_window / _WINDOW_STEP)
    vocab = {"split": "auto", "normalize": "nfc", "max_size": _MOST_WORDS if size >= _MOST_COUNTED else None}
    recipe: Layer = {
        "data": {"batch_size": max(1, round(step_tokens / seq_len)), "seq_len": seq_len},
        "vocab": {} if given.get("vocab", {}).keys() & _WORD_KEYS else vocab,
        "input": {"ngram_rows": ngram_rows, "classes": round(sizes.classes)},
        "encoder": {"dim": dim, "dropout": round(1 - sizes.kept, 2), "skip": True},
        "head": {
            "tree": "learned_classes",
            "maxent_order": round(sizes.maxent_order),
            "maxent_size": round(_rounded(sizes.maxent_size)),
            "replacement": False,
            # Copying would show a two-sided encoder its target.
            "copy_window": 0 if getattr(config.encoder_options, "two_sided", False) else copy_window,
            "copy_matches": round(sizes.copy_matches),
        },
        "optim": {
            "lr": _rounded(min(0.012, 0.1 / math.sqrt(dim)) / (3 if has_window else 1)),
            "embedding_lr_scale": 0.6,
            "ngram_lr": _rounded(sizes.ngram_lr),
            "maxent_lr": _rounded(sizes.maxent_lr),
            "beta1": 0.9 if has_window else 0.0,
            "beta2": 0.99,
            "rowwise": True,
            "weight_decay": 0.05,
            "clip": 0.5,
            "warmup_steps": round(min(steps, 5000) / 50),
            "decay": "none" if config.data.streaming and not trainer.max_steps else "linear",
            "hold": 0.3,
        },
        "trainer": {
            "max_epochs": None if trainer.max_steps else round(sizes.passes),
            "precision": "auto" if on_gpu or dim >= _LEAST_BF16_WIDTH else "32-true",
        },
    }
    for section in COMPONENTS:
        known = _keys_of(section, getattr(config, section).name) | set(COPYING_KEYS)
        recipe[section] = {key: value for key, value in recipe[section].items() if key in known}
    if "tree" not in recipe["head"]:  # a head that scores many words for a token would spend most of its time on these
        recipe["head"] = {key: value for key, value in recipe["head"].items() if not key.startswith("maxent")}
    return recipe


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _keys_of(section: str, name: str) -> set[str]:
    return {spec.name for spec in fields(COMPONENTS[section].options_class(name))}


def _interpolated(size: float, affordable: float) -> _Sizes:
    """A deadline that cuts the first pass short leaves a small model, but no reason for dropout."""
    by_text, by_time = _row_for(size), _row_for(affordable)
    costly = "dim", "batch_size", "seq_len", "copy_window"
    return by_text._replace(**{name: getattr(by_time, name) for name in costly})


def _row_for(size: float) -> _Sizes:
    size = min(max(size, min(_BY_BYTES)), max(_BY_BYTES))
    below, above = max(each for each in _BY_BYTES if each <= size), min(each for each in _BY_BYTES if each >= size)
    share = math.log(size / below) / math.log(above / below) if above > below else 0.0
    return _Sizes(*(low * (high / low) ** share for low, high in zip(_BY_BYTES[below], _BY_BYTES[above], strict=True)))


def _has_gpu(config: Config) -> bool:
    """A config is made without importing torch."""
    is_there = Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    return is_there if config.trainer.accelerator == "auto" else config.trainer.accelerator != "cpu"


def text_bytes(config: Config) -> int:
    if config.data.dataset:
        return _BUILTIN_BYTES if config.data.dataset == BUILTIN_DATASET else _HUB_BYTES
    paths = (path for pattern in config.data.train for path in matching_files(os.path.expanduser(pattern)))
    return _decompressed_bytes(tuple(dict.fromkeys(map(file_identity, paths))))


@lru_cache(1)
def _decompressed_bytes(files: tuple[tuple[str, int, int, int], ...]) -> int:
    if (stored := sum(size for _, size, *_ in files)) >= _MOST_COUNTED:
        return stored
    total = 0
    for name, *_ in files:
        with suppress(InputError, OSError), open_bytes(Path(name)) as file:  # reading the text reports these
            while total < _MOST_COUNTED and (block := file.read(1 << 20)):
                total += len(block)
    return total
