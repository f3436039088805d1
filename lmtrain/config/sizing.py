"""`${by_text_size:a,b,c,d,e}` in a config: the value that suits the amount of training text."""

import bisect
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import omegaconf
from omegaconf import OmegaConf

from lmtrain.runtime.errors import InputError
from lmtrain.runtime.files import file_identity, matching_files, open_bytes

_STEPS = (10**4, 3 * 10**5, 10**7, 10**8)  # bytes at which the next value takes over
_UNKNOWN_BYTES = 10**7  # of a Hub dataset


def register_resolver() -> None:
    is_older = omegaconf.__version__.startswith("2.3.")  # which Hydra requires
    register: Any = OmegaConf.register_new_resolver if is_older else OmegaConf.register_resolver
    register("by_text_size", _by_text_size, replace=True)


def _by_text_size(*values: Any, _root_: Any) -> Any:
    if len(values) != len(_STEPS) + 1:
        raise InputError(f"by_text_size takes {len(_STEPS) + 1} values, not {len(values)}")
    train = _root_.data.train or []
    patterns = [os.path.expanduser(str(each)) for each in ([train] if isinstance(train, str) else train)]
    files = tuple(dict.fromkeys(file_identity(path) for each in patterns for path in matching_files(each)))
    return values[bisect.bisect_right(_STEPS, _text_bytes(files) if files else _UNKNOWN_BYTES)]


@lru_cache(1)
def _text_bytes(files: tuple[tuple[str, int, int, int], ...]) -> int:
    """After decompression, and counted only as far as the last step."""
    if (stored := sum(size for _, size, *_ in files)) >= _STEPS[-1]:
        return stored
    total = 0
    for name, *_ in files:
        with suppress(InputError, OSError), open_bytes(Path(name)) as file:  # reading the text reports these
            while total < _STEPS[-1] and (block := file.read(1 << 20)):
                total += len(block)
    return total
