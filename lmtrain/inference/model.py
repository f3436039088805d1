"""A trained model in an application: what `lmtrain.load` returns."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from lmtrain.data.rows import encodable
from lmtrain.data.vocabulary.completion import PieceCompleter, TextRules, WordCompleter, before_word, completer
from lmtrain.data.vocabulary.lexicon import lexicon_of
from lmtrain.data.vocabulary.vocabulary import OOV_ID
from lmtrain.inference.histories import DecodingState, History, Hypothesis, WordScorer, hypotheses_of
from lmtrain.inference.lines import UnknownPolicy, score_lines
from lmtrain.inference.prompting.encoding import prompt_ids
from lmtrain.inference.prompting.likelihood import loglikelihoods
from lmtrain.inference.scorer import Likelihood, Memory, Scorer
from lmtrain.runtime.errors import InputError

if TYPE_CHECKING:  # an n-gram model scores text without torch
    from lmtrain.inference.rescoring.flashlight import FlashlightLM

Words = Iterable[str] | Iterable[Iterable[str]]  # the same for all of a batch, or some for each
Typed = str | Sequence[str] | None

SEED_STEP = 1 << 16  # between the prompts of a batch, so that batches with nearby seeds share no text

_WORD_MARKS = " ▁Ġ"


class Prediction(NamedTuple):
    word: str
    log_prob: float


class Model:
    """Every text starts a sentence, and all log-probabilities are exact and natural. Threads can share a model."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._vocabulary = scorer.vocabulary
        self._words = WordScorer(scorer)

    def score(self, sentences: Iterable[str], *, oov: str | None = None, oov_penalty: float = 0.0) -> list[float]:
        """Each sentence's log-probability, with its `<eos>`.

        An unknown word scores as `<unk>` and its spelling, with `oov="unk"` as `<unk>` alone, and with `oov="skip"`
        not at all. It costs `oov_penalty` more. An n-gram model that never saw `<unk>` takes "unk" by default.
        """
        if isinstance(sentences, str):
            raise InputError("score takes a list of sentences: for one, write score([sentence])")
        return [line.log_prob for line in score_lines(self._scorer, sentences, self._policy(oov, oov_penalty))]

    def loglikelihood(self, contexts: Iterable[str], continuations: Iterable[str]) -> list[Likelihood]:
        """For each continuation, its log-probability without `<eos>`, and whether greedy decoding would give it.

        It follows its context directly, so it must bring its own space. An unknown word pays for its spelling.
        """
        contexts = _texts(contexts, "contexts")
        continuations = _texts(continuations, "continuations")
        if len(contexts) != len(continuations):
            raise InputError(f"there are {len(continuations)} continuations for {len(contexts)} contexts")
        return loglikelihoods(self._scorer, contexts, continuations)

    def start(self, count: int = 1) -> DecodingState:
        """`count` hypotheses at the start of a sentence."""
        if count < 0:
            raise InputError(f"count can't be negative, but is {count}")
        return DecodingState(self, [Hypothesis((), self._words.start)] * count)

    def advance(
        self, state: DecodingState, words: Iterable[str], *, oov: str | None = None, oov_penalty: float = 0.0
    ) -> tuple[list[float], DecodingState]:
        """Gives each hypothesis its word. Returns their log-probabilities, and the state after them."""
        hypotheses = hypotheses_of(state, self)
        words = _listed(words, "words")
        if len(words) != len(hypotheses):
            raise InputError(f"there are {len(words)} words for {len(hypotheses)} hypotheses")
        log_probs, histories = self._words.take_words(
            *_histories_and_starts(hypotheses), words, self._policy(oov, oov_penalty)
        )
        said = [(*each.words, word) if word else each.words for each, word in zip(hypotheses, words, strict=True)]
        return log_probs, DecodingState(self, map(Hypothesis, said, histories))

    def candidates(
        self, state: DecodingState, words: Words, *, oov: str | None = None, oov_penalty: float = 0.0
    ) -> list[list[float]]:
        """For each hypothesis, the log-probability of each word. `words` is one list for all, or a list for each."""
        hypotheses = hypotheses_of(state, self)
        lists = _for_each(words, len(hypotheses), "words")
        return self._words.score_lists(*_histories_and_starts(hypotheses), lists, self._policy(oov, oov_penalty))

    def finish(self, state: DecodingState) -> list[float]:
        """For each hypothesis, the log-probability that its sentence ends here."""
        return self._words.score_ends([each.history for each in hypotheses_of(state, self)]).tolist()

    def flashlight(self, words: Any, *, oov: str = "unk", oov_penalty: float = 0.0) -> "FlashlightLM":
        """This model as a flashlight-text `LM`. `words` is the decoder's word `Dictionary`, or a list in its order."""
        from lmtrain.inference.rescoring.flashlight import FlashlightLM

        listed = map(words.get_entry, range(words.index_size())) if hasattr(words, "get_entry") else words
        return FlashlightLM(self._words, _listed(listed, "words"), self._policy(oov, oov_penalty))

    @overload
    def predict(  # type: ignore[overload-overlap]
        self, prefix: str = "", k: int = 5, *, starts_with: str | None = None, exclude: Iterable[str] = ()
    ) -> list[Prediction]: ...

    @overload
    def predict(
        self, prefix: Iterable[str] | DecodingState, k: int = 5, *, starts_with: Typed = None, exclude: Words = ()
    ) -> list[list[Prediction]]: ...

    def predict(self, prefix: Any = "", k: int = 5, *, starts_with: Any = None, exclude: Any = ()) -> Any:
        """The `k` likeliest tokens after `prefix`, best first. A list of prefixes, or a state, gives a list for each.

        `starts_with` is what has been typed of the next word, if only "". With it the results are whole words under any
        vocabulary. `exclude` names words to leave out. In a batch each is either shared, or given for every prefix.
        Probabilities stay those of the whole vocabulary.
        """
        if k < 1:
            raise InputError(f"k must be at least 1, not {k}")
        if isinstance(prefix, str):
            return self.predict([prefix], k, starts_with=starts_with, exclude=exclude)[0]
        prefix = prefix if isinstance(prefix, DecodingState) else list(prefix)
        count = len(prefix)
        excluded = [self._with_normalised(words) for words in _for_each(exclude, count, "exclude")]
        if starts_with is None:
            return self._best_tokens(self._memories(prefix), k, excluded)
        typed = list(starts_with) if isinstance(starts_with, Iterable) else [starts_with]
        typed = [starts_with] * count if isinstance(starts_with, str) else typed
        if not all(isinstance(start, str) for start in typed):
            raise InputError(f"starts_with must be a string, or one for each prefix, not {starts_with!r}")
        if len(typed) != count:
            raise InputError(f"starts_with has {len(typed)} entries for {count} prefixes")
        if isinstance(prefix, DecodingState):
            are_first = _histories_and_starts(hypotheses_of(prefix, self))[1]
        else:
            places = [*map(before_word, prefix)]
            prefix = [text for text, _ in places]
            are_first = [is_first for _, is_first in places]
        return [
            [*map(Prediction._make, self._completer.complete(memory, encodable(start), k, left_out, is_first))]
            for memory, start, left_out, is_first in zip(
                self._memories(prefix), typed, excluded, are_first, strict=True
            )
        ]

    @overload
    def generate(self, prompt: str = "", **options: Any) -> str: ...

    @overload
    def generate(self, prompt: Iterable[str], **options: Any) -> list[str]: ...

    def generate(  # type: ignore[misc]
        self,
        prompt: str | Iterable[str] = "",
        *,
        max_tokens: int = 100,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        multiline: bool = False,
        stop: str | Iterable[str] = (),
    ) -> str | list[str]:
        """The prompt and its continuation, up to the next `<eos>`. A list of prompts gives a list.

        A temperature of 0 takes the likeliest word. With `multiline`, `<eos>` is a line break and the text goes on. It
        ends before the first of the `stop` strings that it adds.
        """
        from lmtrain.inference.prompting.generation import Decoding, generate

        decoding = Decoding(
            max_tokens, temperature, top_k, top_p, multiline, [stop] if isinstance(stop, str) else [*stop]
        )
        prompts = [prompt] if isinstance(prompt, str) else _texts(prompt, "prompts")
        seeds = [None if seed is None else seed + SEED_STEP * place for place in range(len(prompts))]
        texts = generate(self._scorer, prompts, decoding, seeds)
        return texts[0] if isinstance(prompt, str) else texts

    def _policy(self, oov: str | None, penalty: float) -> UnknownPolicy:
        return UnknownPolicy(self._scorer.oov if oov is None else oov, penalty)

    def _memories(self, prefixes: list[str] | DecodingState) -> list[Memory]:
        if isinstance(prefixes, DecodingState):
            return self._words.memories([each.history for each in hypotheses_of(prefixes, self)])
        return self._scorer.read(prompt_ids(self._scorer, prefixes))

    def _known(self, ids: list[int]) -> list[int]:
        unk = self._vocabulary.unk or 0
        return [unk if index == OOV_ID else index for index in ids]

    def _with_normalised(self, words: list[str]) -> set[str]:
        """The words both as given and as the model normalises them."""
        return {*words, *self._vocabulary.splitting.normalized([*map(encodable, words)])}

    def _best_tokens(self, memories: list[Memory], k: int, excluded: list[set[str]]) -> list[list[Prediction]]:
        banned = [*map(self._ids_of, excluded)]
        found = []
        most = min(k + max(map(len, banned), default=0), len(self._vocabulary))
        for (values, ids), left_out in zip(self._scorer.topk(memories, most), banned, strict=True):
            kept = [pair for pair in zip(ids.tolist(), values.tolist(), strict=True) if pair[0] not in left_out]
            found.append([Prediction(self._vocabulary.readable(index), value) for index, value in kept[:k]])
        return found

    def _ids_of(self, words: set[str]) -> set[int]:
        """With subwords, a word names its piece both with and without the space before it."""
        if self._vocabulary.tokenizer_json:
            return {index for word in words for index in self._pieces.get(word.lstrip(_WORD_MARKS), ())}
        return {self._vocabulary.ids[word] for word in words if word in self._vocabulary.ids}

    @cached_property
    def _pieces(self) -> dict[str, list[int]]:
        pieces = defaultdict(list)
        for index in range(len(self._vocabulary)):
            pieces[self._vocabulary.readable(index).lstrip(_WORD_MARKS)].append(index)
        return pieces

    @cached_property
    def _completer(self) -> WordCompleter | PieceCompleter:
        vocabulary = self._vocabulary
        splitting = self._vocabulary.splitting
        text = TextRules(
            normalize=lambda text: splitting.normalized([text])[0],
            split=splitting.tokens,
            encode=lambda text: self._known(vocabulary.encode([text])[0]),
        )
        return completer(lexicon_of(vocabulary), _Predictor(self._scorer), text)


class _Predictor:
    """Adapts a `Scorer` to the interface that word completion needs."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer

    def after(self, state: Memory, token: int) -> Memory:
        return self._scorer.advance([state], np.array([token]))[0]

    def distribution(self, state: Memory) -> np.ndarray:
        return self._scorer.distribution(state).cpu().numpy()

    def best(self, state: Memory, k: int, among: np.ndarray | None) -> tuple[list[float], list[int]]:
        import torch

        if among is None:
            [(values, ids)] = self._scorer.topk([state], k)
            return values.tolist(), ids.tolist()
        values, places = self._scorer.log_probs_of(state, torch.from_numpy(among).to(self._scorer.device)).topk(k)
        return values.tolist(), among[places.tolist()].tolist()


def _histories_and_starts(hypotheses: Sequence[Hypothesis]) -> tuple[list[History], list[bool]]:
    """Returns the hypotheses' histories, and whether each is still at the start of its sentence."""
    return [each.history for each in hypotheses], [not each.words for each in hypotheses]


def _listed(words: Iterable[Any], name: str) -> list[Any]:
    if isinstance(words, str):
        raise InputError(f"{name} must be a list: for one, write [{words!r}]")
    return list(words)


def _texts(texts: Iterable[str], name: str) -> list[str]:
    listed = _listed(texts, name)
    for text in listed:
        if not isinstance(text, str):
            raise InputError(f"{name} must be strings, but one is {text!r}")
    return listed


def _for_each(words: Words, count: int, name: str) -> list[list[str]]:
    listed = _listed(words, name)
    if all(isinstance(word, str) for word in listed):
        return [listed] * count
    if len(listed) == count and set(map(type, listed)) == {list}:  # the usual batch needs no copy
        return listed
    if len(listed) != count or not all(isinstance(own, Iterable) for own in listed):
        raise InputError(f"{name} must be a list of strings, or one such list for each of the {count} in the batch")
    return [_listed(own, name) for own in listed]
