"""Held-out sentences read aloud by a Piper voice, and what two recognisers make of them."""

import re
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import soundfile
import torch

from lmtrain.runtime.files import read_lines

ACOUSTIC = "facebook/wav2vec2-base-960h"
RATE = 16_000
_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_SPEAKABLE = re.compile(r"[a-z]+( [a-z]+){5,17}")


def speakable(path: Path, words: Collection[str], count: int) -> list[str]:
    """Evenly spaced lines of 6 to 18 plain words that the lexicon has."""
    lines = dict.fromkeys(line.strip() for line in read_lines(path))
    kept = [line for line in lines if _SPEAKABLE.fullmatch(line) and all(word in words for word in line.split())]
    return kept[:: max(1, len(kept) // count)][:count]


def synthesise(sentences: Sequence[str], piper: str, folder: Path) -> list[np.ndarray]:
    from huggingface_hub import hf_hub_download

    if len(list(folder.glob("*.wav"))) != len(sentences):
        voice, _ = (hf_hub_download(_VOICE[0], _VOICE[1] + suffix) for suffix in ("", ".json"))
        text = "".join(f"{sentence}.\n" for sentence in sentences)
        subprocess.run([piper, "-m", voice, "-d", folder], input=text, text=True, check=True, capture_output=True)
    return [_resampled(*soundfile.read(path)) for path in sorted(folder.glob("*.wav"), key=lambda path: int(path.stem))]


def _resampled(samples: np.ndarray, rate: int) -> np.ndarray:
    size = len(samples) * RATE // rate
    return np.fft.irfft(np.fft.rfft(samples), size) * size / len(samples)


def with_noise(audio: Sequence[np.ndarray], decibels: float) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [each + random.normal(0, each.std() * 10 ** (-decibels / 20), len(each)) for each in audio]


@torch.inference_mode()
def emissions(audio: Sequence[np.ndarray]) -> list[np.ndarray]:
    from transformers import AutoModelForCTC

    model = AutoModelForCTC.from_pretrained(ACOUSTIC)
    inputs = (torch.from_numpy((each - each.mean()) / each.std()).float()[None] for each in audio)
    return [model(each).logits[0].log_softmax(1).contiguous().numpy() for each in inputs]


def write_lattices(audio: Sequence[np.ndarray], arpa: Path, paths: Sequence[Path]) -> None:
    from pocketsphinx import Decoder

    decoder = Decoder(lm=str(arpa), loglevel="FATAL")
    for samples, path in zip(audio, paths, strict=True):
        if not path.exists():
            decoder.start_utt()
            decoder.process_raw((samples.clip(-1, 1) * 32767).astype("<i2").tobytes(), full_utt=True)
            decoder.end_utt()
            decoder.get_lattice().write_htk(str(path))
