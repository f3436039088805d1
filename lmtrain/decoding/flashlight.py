"""A loaded model as the language model of flashlight-text's beam search, which torchaudio's `ctc_decoder` uses too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from lmtrain.decoding.histories import History, WordScorer
from lmtrain.errors import require_extra
from lmtrain.scoring.lines import UnknownPolicy

require_extra("flashlight.lib.text.decoder", "flashlight", "the CTC decoder's adapter")

from flashlight.lib.text.decoder import LM, LMState  # noqa: E402

_END = -1


@dataclass(slots=True)
class _Prefix:
    history: History
    is_empty: bool
    following: dict[int, tuple[LMState, float]] = field(default_factory=dict)


class FlashlightLM(LM):
    """Scores are in log10, as flashlight's KenLM gives them, so that a decoder's weights carry over.

    Each prefix's scores are kept until the next utterance starts. Give each decoder an adapter of its own.
    """

    def __init__(self, scorer: WordScorer, words: Sequence[str], policy: UnknownPolicy) -> None:
        LM.__init__(self)
        self._scorer, self._words, self._policy = scorer, words, policy
        self._prefixes: dict[LMState, _Prefix] = {}

    def start(self, start_with_nothing: bool) -> LMState:
        self._prefixes = {(state := LMState()): _Prefix(self._scorer.start, True)}
        return state

    def score(self, state: LMState, word: int) -> tuple[LMState, float]:
        prefix = self._prefixes[state]
        if word not in prefix.following:
            log_prob, history = self._after(prefix, word)
            self._prefixes[child := state.child(word)] = _Prefix(history, False)
            prefix.following[word] = child, log_prob / math.log(10)
        return prefix.following[word]

    def finish(self, state: LMState) -> tuple[LMState, float]:
        return self.score(state, _END)

    def _after(self, prefix: _Prefix, word: int) -> tuple[float, History]:
        if word != _END:
            return self._scorer.score_word(prefix.history, prefix.is_empty, self._words[word], self._policy)
        [log_prob] = self._scorer.score_ends([prefix.history])
        return float(log_prob), prefix.history.after(*self._scorer.end)
