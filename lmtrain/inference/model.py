"""A trained model in an application: what `lmtrain.load` returns."""

import bisect
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from lmtrain.data.rows import encodable
from lmtrain.data.vocabulary import OUTSIDE
from lmtrain.inference import Memory, Scorer
from lmtrain.inference.histories import Hypothesis, Scored, State, WordScorer, hypotheses_of
from lmtrain.inference.lines import UnknownPolicy, score_lines
from lmtrain.runtime.errors import InputError

if TYPE_CHECKING:
    from lmtrain.inference.rescoring.flashlight import FlashlightLM

Words = Iterable[str] | Iterable[Iterable[str]]  # the same for all of a batch, or some for each


class Prediction(NamedTuple):
    word: str
    log_prob: float


class Model:
    """Every text starts a sentence, and all log-probabilities are exact and natural. Threads can share a model."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._vocabulary, self._words = scorer, scorer.vocabulary, WordScorer(scorer)

    def score(self, sentences: Iterable[str], *, oov: str | None = None, oov_penalty: float = 0.0) -> list[float]:
        """Each sentence's log-probability, with its `<eos>`.

        An unknown word scores as `<unk>` and its spelling, with `oov="unk"` as `<unk>` alone, and with `oov="skip"`
        not at all. It costs `oov_penalty` more. An n-gram model that never saw `<unk>` takes "unk" by default.
        """
        if isinstance(sentences, str):
            raise InputError("score takes a list of sentences: for one, write score([sentence])")
        lines = (("", sentence) for sentence in sentences)
        return [line.log_prob for line in score_lines(self._scorer, lines, self._policy(oov, oov_penalty))]

    def start(self, count: int = 1) -> State:
        """`count` hypotheses at the start of a sentence."""
        if count < 0:
            raise InputError(f"count can't be negative, but is {count}")
        return State(self, [Hypothesis((), self._words.start)] * count)

    def advance(
        self, state: State, words: Iterable[str], *, oov: str | None = None, oov_penalty: float = 0.0
    ) -> tuple[list[float], State]:
        """Gives each hypothesis its word. Returns their log-probabilities, and the state after them."""
        hypotheses, words = hypotheses_of(state, self), _listed(words, "words")
        if len(words) != len(hypotheses):
            raise InputError(f"there are {len(words)} words for {len(hypotheses)} hypotheses")
        log_probs, before, last = self._scored(hypotheses, [[word] for word in words], self._policy(oov, oov_penalty))
        after = (
            Hypothesis((*each.words, word) if word else each.words, history.after(token))
            for each, word, history, token in zip(hypotheses, words, before, last.tolist(), strict=True)
        )
        return log_probs.tolist(), State(self, after)

    def candidates(
        self, state: State, words: Words, *, oov: str | None = None, oov_penalty: float = 0.0
    ) -> list[list[float]]:
        """For each hypothesis, the log-probability of each word. `words` is one list for all, or a list for each."""
        hypotheses = hypotheses_of(state, self)
        lists = _for_each(words, len(hypotheses), "words")
        flat = self._scored(hypotheses, lists, self._policy(oov, oov_penalty)).log_probs.tolist()
        return [flat[first:stop] for first, stop in pairwise(accumulate(map(len, lists), initial=0))]

    def finish(self, state: State) -> list[float]:
        """For each hypothesis, the log-probability that its sentence ends here."""
        return self._words.score_ends([each.history for each in hypotheses_of(state, self)]).tolist()

    def flashlight(self, words: Any, *, oov: str = "unk", oov_penalty: float = 0.0) -> "FlashlightLM":
        """This model as a flashlight-text `LM`. `words` is the decoder's word `Dictionary`, or a list in its order."""
        from lmtrain.inference.rescoring.flashlight import FlashlightLM

        listed = map(words.get_entry, range(words.index_size())) if hasattr(words, "get_entry") else words
        return FlashlightLM(self._words, _listed(listed, "words"), self._policy(oov, oov_penalty))

    @overload
    def predict(  # type: ignore[overload-overlap]
        self, prefix: str = "", k: int = 5, *, starts_with: str = "", exclude: Iterable[str] = ()
    ) -> list[Prediction]: ...

    @overload
    def predict(
        self, prefix: Iterable[str] | State, k: int = 5, *, starts_with: str | Sequence[str] = "", exclude: Words = ()
    ) -> list[list[Prediction]]: ...

    @torch.inference_mode()
    def predict(self, prefix: Any = "", k: int = 5, *, starts_with: Any = "", exclude: Any = ()) -> Any:
        """The `k` likeliest words after `prefix`, best first. A list of prefixes, or a state, gives a list for each.

        `starts_with` is what has been typed of the word, and `exclude` names words to leave out. In a batch each is
        either shared, or given for every prefix. Probabilities stay those of the whole vocabulary.
        """
        if k < 1:
            raise InputError(f"k must be at least 1, not {k}")
        if isinstance(prefix, str):
            return self.predict([prefix], k, starts_with=starts_with, exclude=exclude)[0]
        count = len(prefix := prefix if isinstance(prefix, State) else list(prefix))
        typed = [starts_with] * count if isinstance(starts_with, str) else list(starts_with)
        if len(typed) != count:
            raise InputError(f"starts_with has {len(typed)} entries for {count} prefixes")
        banned = [self._ids_of(words) for words in _for_each(exclude, count, "exclude")]
        if isinstance(prefix, State):
            memories = self._words.memories([each.history for each in hypotheses_of(prefix, self)])
        else:
            memories = self._scorer.read([self._prefix_ids(*each) for each in zip(prefix, typed, strict=True)])
        most = min(k + max(map(len, banned), default=0), len(self._vocabulary))
        free = [memory for memory, start in zip(memories, typed, strict=True) if not start]
        best, found = iter(self._scorer.topk(free, most) if free else ()), []
        for memory, start, left_out in zip(memories, typed, banned, strict=True):
            values, ids = self._best_completions(memory, start, most) if start else next(best)
            kept = [pair for pair in zip(ids.tolist(), values.tolist(), strict=True) if pair[0] not in left_out]
            found.append([Prediction(self._vocabulary.readable(index), value) for index, value in kept[:k]])
        return found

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
        generator = torch.Generator(self._scorer.device)
        generator.manual_seed(generator.seed() if seed is None else seed % 2**64)
        [memory], ids = self._scorer.read([self._prefix_ids(prompt)]), list[int]()
        while len(ids) < max_tokens:
            if (word := self._choose(memory, temperature, top_k, top_p, generator)) == self._vocabulary.eos:
                break
            ids.append(word)
            [memory] = self._scorer.advance([memory], np.array([word]))
        return self._vocabulary.continued(prompt, ids)

    def _policy(self, oov: str | None, penalty: float) -> UnknownPolicy:
        return UnknownPolicy(self._scorer.oov if oov is None else oov, penalty)

    def _scored(self, hypotheses: Sequence[Hypothesis], lists: list[list[str]], policy: UnknownPolicy) -> Scored:
        histories, are_first = [each.history for each in hypotheses], [not each.words for each in hypotheses]
        return self._words.score_words(histories, are_first, lists, policy)

    def _choose(
        self, memory: Memory, temperature: float, top_k: int | None, top_p: float, generator: torch.Generator
    ) -> int:
        if temperature == 1 and top_k is None and top_p == 1:
            return self._scorer.sample(memory, generator)
        if temperature and top_k is None:
            values, ids = self._scorer.distribution(memory).sort(descending=True)
        else:
            [(values, ids)] = self._scorer.topk([memory], min(top_k or 1, len(self._vocabulary)) if temperature else 1)
        if temperature == 0:
            return int(ids)
        probs = ((values - values[0]).double() / temperature).softmax(0)
        nucleus = probs[: int(torch.searchsorted(probs.cumsum(0), top_p)) + 1]
        return int(ids[torch.multinomial(nucleus, 1, generator=generator)])

    def _prefix_ids(self, prefix: str, typed: str = "") -> list[int]:
        if typed and self._vocabulary.tokenizer_json:  # the word's piece holds the space before it
            prefix = prefix.removesuffix(" ")
        eos, unk = self._vocabulary.eos, self._vocabulary.unk or 0
        rows = self._vocabulary.encode(prefix.split("\n"))
        rows = rows if self._scorer.spans_lines else rows[-1:]
        return [unk if index == OUTSIDE else index for row in rows for index in (eos, *row)]

    def _best_completions(self, memory: Memory, typed: str, k: int) -> tuple[Tensor, Tensor]:
        ids = torch.from_numpy(self._spelled(typed, whole=False)).to(self._scorer.device)
        if not len(ids):
            return ids, ids
        values, places = self._scorer.log_probs_of(memory, ids).topk(min(k, len(ids)))
        return values, ids[places]

    def _ids_of(self, words: list[str]) -> set[int]:
        """With subwords, a word names its piece both with and without the space before it."""
        if self._vocabulary.tokenizer_json:
            return {index for word in words for index in self._spelled(word.lstrip(" ▁Ġ"), whole=True).tolist()}
        ids, normalized = self._vocabulary.ids, self._vocabulary.splitting.normalized([*map(encodable, words)])
        return {ids[word] for word in (*words, *normalized) if word in ids}

    def _spelled(self, typed: str, *, whole: bool) -> np.ndarray:
        """The ids that are spelled as `typed`, or that start so."""
        (spellings, ids), [typed] = self._alphabet, self._vocabulary.splitting.normalized([encodable(typed)])
        first = bisect.bisect_left(spellings, typed)
        stop = bisect.bisect_right(spellings, typed, first, key=lambda word: word if whole else word[: len(typed)])
        return ids[first:stop]

    @cached_property
    def _alphabet(self) -> tuple[list[str], np.ndarray]:
        """(spellings in order, their ids). A tokenizer's pieces are spelled without their word-start mark."""
        marks = " ▁Ġ" if self._vocabulary.tokenizer_json else ""
        words = map(self._vocabulary.readable, range(len(self._vocabulary)))
        entries = sorted((word.lstrip(marks), index) for index, word in enumerate(words))
        return [word for word, _ in entries], np.array([index for _, index in entries])


def _listed(words: Iterable[Any], name: str) -> list[Any]:
    if isinstance(words, str):
        raise InputError(f"{name} must be a list: for one word, write [{words!r}]")
    return list(words)


def _for_each(words: Words, count: int, name: str) -> list[list[str]]:
    listed = _listed(words, name)
    if all(isinstance(word, str) for word in listed):
        return [listed] * count
    if len(listed) != count or not all(isinstance(own, Iterable) for own in listed):
        raise InputError(f"{name} must be a list of strings, or one such list for each of the {count} in the batch")
    return [_listed(own, name) for own in listed]
