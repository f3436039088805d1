"""Reading a model's own start token where a row begins.

In lmtrain's texts one `<eos>` ends a row, and is the input from which the next row is predicted. A model such as Llama
learned to predict a text from another token, so as an input `<eos>` stands for that one. As a target it stays itself.
"""

from typing import NamedTuple

from torch import Tensor


class RowStart(NamedTuple):
    eos: int
    bos: int

    def inputs(self, ids: Tensor) -> Tensor:
        return ids.masked_fill(ids == self.eos, self.bos)
