"""`Scorer`, the interface that networks, n-gram models and mixtures share.

A scorer takes a whole text at once, or goes one token at a time. For the latter it returns *memories*: a memory is the
model's state after one history. It is never changed, so threads and hypotheses can share it.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from lmtrain.data.cache.token_files import Text
from lmtrain.data.seen.share import Seen
from lmtrain.data.vocabulary.vocabulary import Vocabulary
from lmtrain.runtime.errors import InputError

if TYPE_CHECKING:  # an n-gram model scores text without torch
    import torch
    from torch import Tensor

Memory = Any


class Continuation(NamedTuple):
    ids: np.ndarray  # with its context. They open with <eos>, unless they are a window for a network
    start: int  # the first place that is scored, from 1 to the last


class Likelihood(NamedTuple):
    log_prob: float
    is_greedy: bool  # whether each token was the likeliest


class Scorer(Protocol):
    vocabulary: Vocabulary
    device: "torch.device | str" = "cpu"
    spans_lines: bool = False  # whether it was trained to read on from one line into the next
    reads_documents: bool = False  # whether a row may hold line breaks, and nothing before an <eos> is context
    oov: str = "spell"  # how unknown words are scored unless the user says

    def log_probs(self, text: Text, *, by_row: bool) -> np.ndarray:
        """[N] the log-probabilities of a text in `vocabulary`. With `by_row`, no row sees the rows before it."""

    def seen(self, text: Text) -> Seen | None:
        """How much of the text it was trained on, if it can tell."""

    def read(self, rows: Sequence[Sequence[int]]) -> list[Memory]:
        """The memory after each row of ids, which starts with `<eos>`."""

    def advance(self, memories: Sequence[Memory], ids: np.ndarray) -> list[Memory]:
        """The memories after one more id for each."""

    def next_log_probs(self, memories: Sequence[Memory], owner: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """[M] the log-probability of `ids[m]` after `memories[owner[m]]`. `owner` is sorted."""

    # The rest has correct defaults.

    def keeps_newlines(self) -> bool:
        """Whether it reads a line break as a token of its own, and not as `<eos>`."""
        return False

    def likelihoods(self, continuations: Sequence[Continuation]) -> list[Likelihood]:
        if not continuations:
            return []
        rows = [np.roll(each.ids, -1) for each in continuations]  # a text has <eos> after each row
        ends = np.cumsum([len(row) for row in rows])
        log_probs = self.log_probs(Text(np.concatenate(rows).astype(np.uint32), ends, self.vocabulary.eos), by_row=True)
        return [
            Likelihood(float(own[each.start - 1 : -1].sum()), _is_greedy(self, each))
            for each, own in zip(continuations, np.split(log_probs, ends[:-1]), strict=True)
        ]

    def distribution(self, memory: Memory) -> "Tensor":
        import torch

        words = len(self.vocabulary)
        return torch.from_numpy(self.next_log_probs([memory], np.zeros(words, np.int64), np.arange(words)))

    def log_probs_of(self, memory: Memory, ids: "Tensor") -> "Tensor":
        return self.distribution(memory)[ids]

    def topk(self, memories: Sequence[Memory], k: int) -> "Iterable[tuple[Tensor, Tensor]]":
        return (self.distribution(memory).topk(k) for memory in memories)

    def sample(self, memory: Memory, generator: "torch.Generator") -> int:
        return int(self.distribution(memory).exp().multinomial(1, generator=generator))

    def sample_tempered(self, memory: Memory, temperature: float, top_p: float, generator: "torch.Generator") -> int:
        from lmtrain.inference.sampling import draw

        return draw(self.distribution(memory), temperature, top_p, generator)

    def require_causal(self) -> None:
        """Refuses a model that gives a text no probability."""
        return

    def use_raw_scores(self) -> None:
        """Makes `log_probs` return unnormalised scores from now on."""
        raise InputError("--unnormalised is for one nce model alone, and not for an n-gram model or a mixture")


def _is_greedy(scorer: Scorer, continuation: Continuation) -> bool:
    ids, start = continuation
    memories = scorer.read([ids[:start].tolist()])
    for token in ids[start:].tolist():
        [(_, best)] = scorer.topk(memories, 1)
        if int(best) != token:
            return False
        memories = scorer.advance(memories, np.array([token]))
    return True
