"""A trained network as a `Scorer`."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmtrain.data.cache.token_files import Text
from lmtrain.data.seen.share import Seen, seen_by
from lmtrain.data.vocabulary.newlines import keeps_newlines
from lmtrain.encoders.base import State
from lmtrain.inference.evaluator import BATCH_SIZE, Segments, read_positions, score_continuations
from lmtrain.inference.scorer import Continuation, Likelihood, Memory, Scorer
from lmtrain.model.language_model import LanguageModel
from lmtrain.model.positions import Positions
from lmtrain.runtime.arithmetic import true_float32_if_needed
from lmtrain.runtime.errors import InputError
from lmtrain.stats.corpus import as_array
from lmtrain.storage.checkpoint import Checkpoint

_READ_TOKENS = 8192  # the most tokens that the model reads at once, however many and long the prefixes are
_TOPK_ROWS = 256


class _Block(NamedTuple):
    """Histories that took their last step together. A network's memory is a block and a row of it."""

    positions: Positions
    state: State
    shape: Hashable  # blocks of one shape can be joined. It differs while a cache or a window fills


class Network(Scorer):
    def __init__(
        self, checkpoint: Checkpoint, device: str | torch.device | None = None, model: LanguageModel | None = None
    ) -> None:
        """`model` is the checkpoint's, if it is already built."""
        model = checkpoint.model() if model is None else model
        self.checkpoint = checkpoint
        self.vocabulary = checkpoint.vocabulary
        self.model = model.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()
        self.device = self.model.device
        self.spans_lines = checkpoint.config.data.scoring_mode == "continuous"
        self.reads_documents = bool(checkpoint.config.data.documents)
        self.batch_size = BATCH_SIZE
        self.segments = Segments.of(self.model)
        self._is_raw = False
        self._keeps_newlines: bool | None = None

    def keeps_newlines(self) -> bool:
        if self._keeps_newlines is None:  # finding out reads the whole vocabulary
            self._keeps_newlines = keeps_newlines(self.vocabulary, self.checkpoint.config)
        return self._keeps_newlines

    def require_causal(self) -> None:
        if not self.model.is_causal:
            raise InputError(f"{self.checkpoint.path} reads both sides of a token, so it gives a text no probability")

    @torch.inference_mode()
    def use_raw_scores(self) -> None:
        positions = self._positions(self.read([[self.vocabulary.eos]]))
        if positions.raw_scores(self._tensor(np.zeros(1, np.int64))) is None:
            name = self.checkpoint.config.head.name
            raise InputError(f"only an nce head or its like is trained to normalise itself, and this head is {name}")
        self._is_raw = True

    def seen(self, text: Text) -> Seen | None:
        return seen_by(self.checkpoint.run.learned, text.excerpt)

    @torch.no_grad()
    @true_float32_if_needed()
    def log_probs(self, text: Text, *, by_row: bool) -> np.ndarray:
        self.require_causal()
        out = np.empty(len(text))
        mode = "sentences" if by_row and self.spans_lines else self.checkpoint.config.data.scoring_mode
        segments = Segments(0, len(text)) if by_row else self.segments
        for positions, target, places in read_positions(self.model, text, mode, self.batch_size, segments):
            out[places] = as_array(positions.raw_scores(target) if self._is_raw else positions.log_prob(target))
        return out

    def likelihoods(self, continuations: Sequence[Continuation]) -> list[Likelihood]:
        if not continuations:
            return []
        return score_continuations(self.model, continuations, self.vocabulary.eos, self.batch_size)

    @torch.inference_mode()
    def read(self, rows: Sequence[Sequence[int]]) -> list[Memory]:
        if self.reads_documents:
            rows = [row[np.flatnonzero(np.equal(row, self.vocabulary.eos)).max(initial=0) :] for row in rows]
        found: list[Memory] = [None] * len(rows)
        for length, places in _grouped([*map(len, rows)]).items():
            size = max(1, _READ_TOKENS // length)
            for first in range(0, len(places), size):
                batch = places[first : first + size]
                ids = torch.tensor([rows[place] for place in batch], device=self.device)
                context = ids.new_full((len(ids), self.model.context_size), self.vocabulary.eos)
                state = State()
                for piece in ids.split(_READ_TOKENS, 1):
                    block = self._step(piece, context, state)
                    context = block.positions.context
                    state = block.state
                for row, place in enumerate(batch):
                    found[place] = block, row
        return found

    @torch.inference_mode()
    def advance(self, memories: Sequence[Memory], ids: np.ndarray) -> list[Memory]:
        found: list[Memory] = [None] * len(memories)
        for places in _grouped([block.shape for block, _ in memories]).values():
            group = [memories[place] for place in places]
            context, *state = self._gather(group, lambda block: (block.positions.context, *block.state))
            block = self._step(self._tensor(ids[places])[:, None], context, tuple(state))
            for row, place in enumerate(places):
                found[place] = block, row
        if self.reads_documents and (ended := (ids == self.vocabulary.eos)).any():
            [start] = self.read([[self.vocabulary.eos]])
            return [start if has_ended else memory for memory, has_ended in zip(found, ended, strict=True)]
        return found

    @torch.inference_mode()
    @true_float32_if_needed()
    def next_log_probs(self, memories: Sequence[Memory], owner: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return self._positions(memories).pair_log_probs(self._tensor(owner), self._tensor(ids)).cpu().numpy()

    @torch.inference_mode()
    @true_float32_if_needed()
    def distribution(self, memory: Memory) -> Tensor:
        return self._positions([memory]).log_probs()[0]

    @torch.inference_mode()
    @true_float32_if_needed()
    def log_probs_of(self, memory: Memory, ids: Tensor) -> Tensor:
        return self._positions([memory]).log_probs_of(ids)

    @torch.inference_mode()
    @true_float32_if_needed()
    def topk(self, memories: Sequence[Memory], k: int) -> Iterable[tuple[Tensor, Tensor]]:
        batches = (memories[first : first + _TOPK_ROWS] for first in range(0, len(memories), _TOPK_ROWS))
        return [best for batch in batches for best in zip(*self._positions(batch).topk(k), strict=True)]

    @torch.inference_mode()
    @true_float32_if_needed()
    def sample(self, memory: Memory, generator: torch.Generator) -> int:
        return int(self._positions([memory]).sample(generator))

    @torch.inference_mode()
    def sample_tempered(self, memory: Memory, temperature: float, top_p: float, generator: torch.Generator) -> int:
        word = self._positions([memory]).draw_by_search(temperature, top_p, generator)
        return super().sample_tempered(memory, temperature, top_p, generator) if word is None else word

    @true_float32_if_needed()
    def _step(self, ids: Tensor, before: Tensor, state: State) -> _Block:
        context = torch.cat([before[:, 1:], ids], 1).unfold(1, self.model.context_size, 1)
        positions, state = self.model.read(ids, context, state)
        return _Block(positions.last(), state, tuple(part.shape[1:] for part in state))

    def _positions(self, memories: Sequence[Memory]) -> Positions:
        return memories[0][0].positions.from_parts(self._gather(memories, lambda block: block.positions.parts()))

    def _gather(self, memories: Sequence[Memory], parts: Callable[[_Block], Sequence[Tensor]]) -> Sequence[Tensor]:
        """Batches the `parts` of memories that may lie in different blocks, in the order of the memories."""
        if len(memories) == 1:
            [(block, row)] = memories
            return parts(block) if len(block.positions) == 1 else [part[row : row + 1] for part in parts(block)]
        groups = list(_grouped([id(block) for block, _ in memories]).values())
        taken = []
        for places in groups:
            block = memories[places[0]][0]
            rows = [memories[place][1] for place in places]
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


def _grouped(keys: list[Any]) -> dict[Any, list[int]]:
    if keys and keys.count(keys[0]) == len(keys):
        return {keys[0]: list(range(len(keys)))}
    places = defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    return places
