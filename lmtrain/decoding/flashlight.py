"""A loaded model as the language model of flashlight-text's beam search, which torchaudio's `ctc_decoder` uses too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lmtrain.decoding.histories import History, Spelling, WordScorer
from lmtrain.errors import require_extra
from lmtrain.scoring.lines import UnknownPolicy

require_extra("flashlight.lib.text.decoder", "flashlight", "the CTC decoder's adapter")

from flashlight.lib.text.decoder import LM, LMState  # noqa: E402

_END = -1
_ONE = np.zeros(1, np.int64)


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
            spelling = self._scorer.end if word == _END else self._scorer.spell(self._words[word], prefix.is_empty)
            prefix.following[word] = self._extend(prefix, spelling, state.child(word))
        return prefix.following[word]

    def finish(self, state: LMState) -> tuple[LMState, float]:
        return self.score(state, _END)

    def _extend(self, prefix: _Prefix, spelling: Spelling, state: LMState) -> tuple[LMState, float]:
        [log_prob], [before], [last] = self._scorer.score([prefix.history], _ONE, [spelling], self._policy)
        self._prefixes[state] = _Prefix(before.after(int(last)), False)
        return state, float(log_prob) / math.log(10)
