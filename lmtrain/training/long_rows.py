"""How much of a row trains as one sequence in `sentences` mode. It never depends on the number of ranks."""

import numpy as np

from lmtrain.config.data import DataConfig
from lmtrain.config.encoders import HfOptions
from lmtrain.config.schema import Component
from lmtrain.data.token_files import Text
from lmtrain.encoders import ENCODERS

_MOST_UNWINDOWED = 4096  # one rank holds the whole row, however many share the batch
_COUNTED_ROWS = 1 << 20


def longest_row(data: DataConfig, encoder: Component) -> int:
    """In tokens, with the row's end."""
    context = ENCODERS.component(encoder.name).window_for(encoder.options, data.seq_len) or _MOST_UNWINDOWED
    return max(data.seq_len, min(context, data.batch_size * data.seq_len))


def note_on_cut_rows(text: Text, longest: int, data: DataConfig, encoder: Component) -> str | None:
    cut, most = 0, 0
    for first in range(0, len(text.row_ends), _COUNTED_ROWS):
        lengths = np.diff(
            text.row_ends[first : first + _COUNTED_ROWS], prepend=text.row_ends[first - 1] if first else 0
        )
        cut += int((lengths > longest).sum())
        most = max(most, int(lengths.max()))
    if not cut:
        return None
    rows = f"the first {len(text.row_ends):,}" if data.streaming else f"{len(text.row_ends):,}"
    key = "data.seq_len"
    if isinstance(encoder.options, HfOptions) and longest < data.batch_size * data.seq_len:
        key = "encoder.context, up to the model's positions,"
    return (
        f"warning: {cut:,} of {rows} training rows have more than {longest:,} tokens, and train in pieces that each "
        f"start afresh. The longest has {most:,}. Raise {key} in a new run to keep more of them whole"
    )
