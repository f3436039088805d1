"""The options of the built-in inputs. They live apart from the inputs so that they load without torch."""

from dataclasses import dataclass

from lmtrain.config.options import BandOptions, Options, option
from lmtrain.config.registry import Registry
from lmtrain.errors import InputError

_MOST_CLASSES = 4096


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
    ngram_rows: int | None = option(None, "in their table; else one for 8 training tokens", least=1, below=2**32)
    character_order: int = option(0, "add character n-grams of 3 up to this many; 0 for none", least=0, below=10)
    character_rows: int | None = option(None, "in their table; else 2 for each word", least=1, below=2**32)
    classes: int = option(0, "add a row for the word's class, of this many learned ones; 0 for none", least=0)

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
