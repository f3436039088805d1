"""A trained model in an application: what `lmtrain.load` returns."""

import bisect
import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmtrain.data.rows import encodable
from lmtrain.data.vocabulary import OUTSIDE
from lmtrain.encoders.base import State
from lmtrain.errors import InputError
from lmtrain.scoring.lines import UnknownPolicy, score_lines
from lmtrain.scoring.scorers import Network


class Prediction(NamedTuple):
    word: str
    log_prob: float


class _Position(NamedTuple):
    """Where a text has got to."""

    hidden: Tensor
    context: Tensor
    state: State


class Model:
    """Every text starts a sentence, and all log-probabilities are exact and natural."""

    def __init__(self, network: Network) -> None:
        network.require_causal()
        self._network, self._vocabulary, self._head = network, network.vocabulary, network.model.output
        self._device = network.model.device

    def score(self, sentences: Iterable[str], *, oov: str = "unk", oov_penalty: float = 0.0) -> list[float]:
        """Each sentence's log-probability, with its `<eos>`.

        An unknown word scores as `<unk>`, or with `oov="skip"` not at all. Either way it costs `oov_penalty` more.
        """
        if isinstance(sentences, str):
            raise InputError("score takes a list of sentences: for one, write score([sentence])")
        lines = (("", sentence) for sentence in sentences)
        return [line.log_prob for line in score_lines(self._network, lines, UnknownPolicy(oov, oov_penalty))]

    @torch.inference_mode()
    def predict(self, prefix: str = "", k: int = 5, *, starts_with: str = "") -> list[Prediction]:
        """The `k` likeliest words after `prefix`, best first. `starts_with` is what has been typed of the word."""
        if k < 1:
            raise InputError(f"k must be at least 1, not {k}")
        if starts_with and self._vocabulary.tokenizer_json:  # the word's piece holds the space before it
            prefix = prefix.removesuffix(" ")
        hidden, context, _ = self._start(prefix)
        if not starts_with:
            values, ids = self._head.topk(hidden, min(k, len(self._vocabulary)), context=context)
        elif len(candidates := self._completions(starts_with)):
            values, places = self._head.compute_log_probs_of(hidden, candidates, context).topk(min(k, len(candidates)))
            ids = candidates[places]
        else:
            return []
        return list(map(Prediction, map(self._vocabulary.readable, ids.tolist()), values.tolist()))

    @torch.inference_mode()
    def generate(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 100,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> str:
        """The prompt and its continuation, up to the next `<eos>`. A temperature of 0 takes the likeliest word."""
        if not (0 <= temperature < math.inf and 0 < top_p <= 1 and max_tokens >= 0 and (top_k is None or top_k > 0)):
            raise InputError(
                "temperature and max_tokens can't be negative, top_p must be in (0, 1] and top_k above 0: got "
                f"temperature={temperature}, max_tokens={max_tokens}, top_p={top_p}, top_k={top_k}"
            )
        generator = torch.Generator(self._device)
        generator.manual_seed(generator.seed() if seed is None else seed % 2**64)
        position, ids = self._start(prompt), list[int]()
        while len(ids) < max_tokens:
            if (word := self._choose(position, temperature, top_k, top_p, generator)) == self._vocabulary.eos:
                break
            ids.append(word)
            position = self._advance([word], position.context, position.state)
        return self._vocabulary.continued(prompt, ids)

    def _choose(
        self, position: _Position, temperature: float, top_k: int | None, top_p: float, generator: torch.Generator
    ) -> int:
        hidden, context, _ = position
        if temperature == 1 and top_k is None and top_p == 1:
            return int(self._head.sample(hidden, context=context, generator=generator))
        if temperature == 0:
            return int(self._head.topk(hidden, 1, context=context)[1])
        if top_k is None:
            values, ids = self._head.log_probs(hidden, context=context).sort(descending=True)
        else:
            values, ids = self._head.topk(hidden, min(top_k, len(self._vocabulary)), context=context)
        probs = ((values - values[0]).double() / temperature).softmax(0)
        nucleus = probs[: int(torch.searchsorted(probs.cumsum(0), top_p)) + 1]
        return int(ids[torch.multinomial(nucleus, 1, generator=generator)])

    def _start(self, prefix: str) -> _Position:
        eos, unk = self._vocabulary.eos, self._vocabulary.unk or 0
        rows = self._vocabulary.encode(prefix.split("\n"))
        if self._network.checkpoint.config.data.mode == "sentences":
            rows = rows[-1:]
        ids = [unk if index == OUTSIDE else index for row in rows for index in (eos, *row)]
        return self._advance(ids, torch.full((max(1, self._head.context_size),), eos, device=self._device), ())

    def _advance(self, ids: list[int], context: Tensor, state: State) -> _Position:
        inputs = torch.tensor(ids, device=self._device)
        hidden, state = self._network.model.for_output(inputs[None], state)
        return _Position(hidden[0, -1], torch.cat([context, inputs])[-len(context) :], state)

    def _completions(self, typed: str) -> Tensor:
        (spellings, ids), [typed] = self._alphabet, self._vocabulary.splitting.normalized([encodable(typed)])
        first = bisect.bisect_left(spellings, typed)
        stop = bisect.bisect_right(spellings, typed, first, key=lambda word: word[: len(typed)])
        return torch.from_numpy(ids[first:stop]).to(self._device)

    @cached_property
    def _alphabet(self) -> tuple[list[str], np.ndarray]:
        """(spellings in order, their ids). A tokenizer's pieces are spelled without their word-start mark."""
        marks = " ▁Ġ" if self._vocabulary.tokenizer_json else ""
        words = map(self._vocabulary.readable, range(len(self._vocabulary)))
        entries = sorted((word.lstrip(marks), index) for index, word in enumerate(words))
        return [word for word, _ in entries], np.array([index for _, index in entries])
