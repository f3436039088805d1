"""flashlight-text's beam search with a lexicon, set up as torchaudio's `ctc_decoder` does it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from flashlight.lib.text import decoder as flashlight
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

BLANK, SPACE = "<pad>", "|"


def kenlm(path: str, words: Sequence[str]) -> Any:
    return KenLM(path, Dictionary(list(words)))


class Search:
    def __init__(self, letters: dict[str, int], words: Sequence[str], language: Any = None, beam: int = 50) -> None:
        self._letters, self._words, self._language, self._beam = letters, words, language or flashlight.ZeroLM(), beam
        self._trie, start = flashlight.Trie(len(letters), letters[SPACE]), self._language.start(False)
        for index, word in enumerate(words):
            self._trie.insert(
                [letters[letter] for letter in word + SPACE], index, self._language.score(start, index)[1]
            )
        self._trie.smear(flashlight.SmearingMode.MAX)

    def transcribe(self, emissions: Sequence[np.ndarray], weight: float, word_score: float) -> list[str]:
        """Each of `emissions` is [frames, letters] in float32."""
        letters, kind = self._letters, flashlight.CriterionType.CTC
        options = flashlight.LexiconDecoderOptions(
            self._beam, len(letters), 25, weight, word_score, -math.inf, 0, False, kind
        )
        decoder = flashlight.LexiconDecoder(
            options, self._trie, self._language, letters[SPACE], letters[BLANK], -1, [], False
        )
        best = (decoder.decode(each.ctypes.data, *each.shape)[0] for each in emissions)
        return [" ".join(self._words[index] for index in each.words if index >= 0) for each in best]
