"""Writes train.txt and valid.txt: made-up words in random order, with Zipf counts. Only their shapes are real."""

import argparse
import string
from pathlib import Path

import numpy as np

MARKERS = 2  # <eos> and <unk>
LINE_WORDS = 100
VALID_SHARE = 0.01


def spellings(count: int, random: np.random.Generator) -> np.ndarray:
    """Distinct words of 4 to 10 letters."""
    words: dict[str, None] = {}
    while len(words) < count:
        letters = random.choice(list(string.ascii_lowercase), (count, 10)).tolist()
        lengths = random.integers(4, 11, count)
        words |= dict.fromkeys("".join(row[:length]) for row, length in zip(letters, lengths, strict=True))
    return np.array(list(words)[:count], dtype=object)


def write(path: Path, words: np.ndarray) -> None:
    with path.open("x") as file:
        for start in range(0, len(words), LINE_WORDS):
            print(" ".join(words[start : start + LINE_WORDS]), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", type=int, help="the size of the vocabulary, with <eos> and <unk>")
    parser.add_argument("tokens", type=int, help="roughly, in train.txt")
    args = parser.parse_args()
    random = np.random.default_rng(0)
    words = spellings(args.words - MARKERS, random)
    shares = 1 / np.arange(1, len(words) + 1)
    shares /= shares.sum()
    counts = np.maximum(2, np.rint(shares * args.tokens)).astype(int)  # twice, so that no word is dropped as rare
    write(args.folder / "train.txt", random.permutation(words.repeat(counts)))
    write(args.folder / "valid.txt", random.choice(words, int(VALID_SHARE * args.tokens), p=shares))


if __name__ == "__main__":
    main()
