"""Networks, n-gram models and mixtures, one token at a time.

A *memory* is what a model knows of one history. It is never changed, so threads and hypotheses can share it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmtrain.encoders import State
from lmtrain.inference.scorers import Matched, Mixture, Network, Ngram, Renumbered, Scorer
from lmtrain.model import Positions
from lmtrain.runtime.arithmetic import true_float32
from lmtrain.stats.ngram.trie import pair_log_probs

Memory = Any
_READ_TOKENS = 8192  # that the model reads at once, however many and long the prefixes are
_TOPK_ROWS = 256


class Stepper:
    words: int
    device = torch.device("cpu")

    def read(self, rows: Sequence[Sequence[int]]) -> list[Memory]:
        """After each row of ids, which starts with `<eos>`."""
        raise NotImplementedError

    def advance(self, memories: Sequence[Memory], ids: np.ndarray) -> list[Memory]:
        raise NotImplementedError

    def log_probs(self, memories: Sequence[Memory], owner: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """[M] of `ids[m]` after `memories[owner[m]]`. `owner` ascends."""
        raise NotImplementedError

    def distribution(self, memory: Memory) -> Tensor:
        return torch.from_numpy(self.log_probs([memory], np.zeros(self.words, np.int64), np.arange(self.words)))

    def log_probs_of(self, memory: Memory, ids: Tensor) -> Tensor:
        return self.distribution(memory)[ids]

    def topk(self, memories: Sequence[Memory], k: int) -> Iterable[tuple[Tensor, Tensor]]:
        return (self.distribution(memory).topk(k) for memory in memories)

    def sample(self, memory: Memory, generator: torch.Generator) -> int:
        return int(torch.multinomial(self.distribution(memory).exp(), 1, generator=generator))


class _Block(NamedTuple):
    """Histories that took their last step together. A network's memory is a block and a row of it."""

    positions: Positions
    state: State
    shape: Hashable  # blocks of one shape can be joined. It differs while a cache or a window fills


class _NetworkStepper(Stepper):
    def __init__(self, network: Network) -> None:
        network.require_causal()
        self._model, self._eos = network.model, network.vocabulary.eos
        self.words, self.device = len(network.vocabulary), network.model.device

    @torch.inference_mode()
    def read(self, rows: Sequence[Sequence[int]]) -> list[Memory]:
        found: list[Memory] = [None] * len(rows)
        for length, places in _grouped(map(len, rows)).items():
            for first in range(0, len(places), size := max(1, _READ_TOKENS // length)):
                batch = places[first : first + size]
                ids = torch.tensor([rows[place] for place in batch], device=self.device)
                context, state = ids.new_full((len(ids), self._model.context_size), self._eos), State()
                for piece in ids.split(_READ_TOKENS, 1):
                    block = self._step(piece, context, state)
                    context, state = block.positions.context, block.state
                for row, place in enumerate(batch):
                    found[place] = block, row
        return found

    @torch.inference_mode()
    def advance(self, memories: Sequence[Memory], ids: np.ndarray) -> list[Memory]:
        found: list[Memory] = [None] * len(memories)
        for places in _grouped(block.shape for block, _ in memories).values():
            group = [memories[place] for place in places]
            context, *state = self._gather(group, lambda block: (block.positions.context, *block.state))
            block = self._step(self._tensor(ids[places])[:, None], context, tuple(state))
            for row, place in enumerate(places):
                found[place] = block, row
        return found

    @torch.inference_mode()
    @true_float32()
    def log_probs(self, memories: Sequence[Memory], owner: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return self._positions(memories).pair_log_probs(self._tensor(owner), self._tensor(ids)).cpu().numpy()

    @true_float32()
    def distribution(self, memory: Memory) -> Tensor:
        return self._positions([memory]).log_probs()[0]

    @true_float32()
    def log_probs_of(self, memory: Memory, ids: Tensor) -> Tensor:
        return self._positions([memory]).log_probs_of(ids)

    @true_float32()
    def topk(self, memories: Sequence[Memory], k: int) -> Iterable[tuple[Tensor, Tensor]]:
        batches = (memories[first : first + _TOPK_ROWS] for first in range(0, len(memories), _TOPK_ROWS))
        return [best for batch in batches for best in zip(*self._positions(batch).topk(k), strict=True)]

    @true_float32()
    def sample(self, memory: Memory, generator: torch.Generator) -> int:
        return int(self._positions([memory]).sample(generator))

    @true_float32()
    def _step(self, ids: Tensor, before: Tensor, state: State) -> _Block:
        context = torch.cat([before[:, 1:], ids], 1).unfold(1, self._model.context_size, 1)
        positions, state = self._model.read(ids, context, state)
        return _Block(positions.last(), state, tuple(part.shape[1:] for part in state))

    def _positions(self, memories: Sequence[Memory]) -> Positions:
        return memories[0][0].positions.from_parts(self._gather(memories, lambda block: block.positions.parts()))

    def _gather(self, memories: Sequence[Memory], parts: Callable[[_Block], Sequence[Tensor]]) -> Sequence[Tensor]:
        if len(memories) == 1:
            [(block, row)] = memories
            return parts(block) if len(block.positions) == 1 else [part[row : row + 1] for part in parts(block)]
        groups, taken = list(_grouped(id(block) for block, _ in memories).values()), []
        for places in groups:
            block, rows = memories[places[0]][0], [memories[place][1] for place in places]
            if rows == list(range(rows[0], rows[0] + len(rows))):
                taken.append([part[rows[0] : rows[-1] + 1] for part in parts(block)])
            else:
                index = self._tensor(np.array(rows))
                taken.append([part.index_select(0, index) for part in parts(block)])
        if len(groups) == 1:
            return taken[0]
        order = self._tensor(np.argsort(np.concatenate(groups)))
        return [torch.cat(pieces).index_select(0, order) for pieces in zip(*taken, strict=True)]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


class _NgramStepper(Stepper):
    """Its memory is the last ids."""

    def __init__(self, scorer: Ngram | Matched) -> None:
        self._scorer, self.words = scorer, len(scorer.vocabulary)
        self._trie = scorer.model.trie if isinstance(scorer, Ngram) else scorer.matched.trie
        self._start = (scorer.vocabulary.eos,) * max(1, self._trie.order - 1)

    def read(self, rows: Sequence[Sequence[int]]) -> list[Memory]:
        return [(*self._start, *row)[-len(self._start) :] for row in rows]

    def advance(self, memories: Sequence[Memory], ids: np.ndarray) -> list[Memory]:
        return [(*memory[1:], index) for memory, index in zip(memories, ids.tolist(), strict=True)]

    def log_probs(self, memories: Sequence[Memory], owner: np.ndarray, ids: np.ndarray) -> np.ndarray:
        if isinstance(self._scorer, Ngram):
            return pair_log_probs(self._trie, np.array(memories), owner, ids)
        return self._scorer.matched.log_prob(np.array(memories)[owner], ids)


class _MixtureStepper(Stepper):
    def __init__(self, mixture: Mixture) -> None:
        self.words, used = len(mixture.vocabulary), np.flatnonzero(mixture.weights)
        self._log_weights = np.log(mixture.weights[used])[:, None]
        self._members = [  # each with its own id for every word
            (stepper_for(member.network), member.ids.astype(np.int64))
            if isinstance(member := mixture.members[index], Renumbered)
            else (stepper_for(member), np.arange(self.words))
            for index in used
        ]

    def read(self, rows: Sequence[Sequence[int]]) -> list[Memory]:
        each = (member.read([own[list(row)].tolist() for row in rows]) for member, own in self._members)
        return list(zip(*each, strict=True))

    def advance(self, memories: Sequence[Memory], ids: np.ndarray) -> list[Memory]:
        each = (member.advance(held, own[ids]) for (member, own), held in self._with(memories))
        return list(zip(*each, strict=True))

    def log_probs(self, memories: Sequence[Memory], owner: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return self._mixed([member.log_probs(held, owner, own[ids]) for (member, own), held in self._with(memories)])

    def distribution(self, memory: Memory) -> Tensor:
        each = [member.distribution(held).cpu().numpy()[own] for (member, own), [held] in self._with([memory])]
        return torch.from_numpy(self._mixed(each))

    def _with(self, memories: Sequence[Memory]) -> Iterable[tuple[tuple[Stepper, np.ndarray], Sequence[Memory]]]:
        return zip(self._members, zip(*memories, strict=True), strict=True)

    def _mixed(self, log_probs: list[np.ndarray]) -> np.ndarray:
        return np.logaddexp.reduce(self._log_weights + log_probs)


def stepper_for(scorer: Scorer) -> Stepper:
    if isinstance(scorer, Network):
        return _NetworkStepper(scorer)
    if isinstance(scorer, Mixture):
        return _MixtureStepper(scorer)
    assert isinstance(scorer, Ngram | Matched)
    return _NgramStepper(scorer)


def _grouped(keys: Iterable[Any]) -> dict[Any, list[int]]:
    places = defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    return places
