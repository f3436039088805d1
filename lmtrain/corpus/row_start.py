"""Reading a model's own start token where a row begins.

In lmtrain's texts one `<eos>` ends a row, and is the input from which the next row is predicted. A model such as Llama
learned to predict a text from another token, so as an input `<eos>` stands for that one. As a target it stays itself.
"""

from typing import NamedTuple

from torch import Tensor


class RowStart(NamedTuple):
    eos: int
    bos: int
    at_every_eos: bool  # if not, only a sequence's first is a start. A chat has others, which end its turns

    def inputs(self, ids: Tensor, is_beginning: bool = True) -> Tensor:
        starts = ids == self.eos
        if not self.at_every_eos:
            starts[:, int(is_beginning) :] = False
        return ids.masked_fill(starts, self.bos)
