#!/usr/bin/env python3
"""Builds the GCIDE corpus from the GNU Collaborative International Dictionary of English (GPL).

    apt-get install dict-gcide
    benchmarks/make_gcide.py /usr/share/dictd/gcide.dict.dz data/gcide

A paragraph becomes a line, and words seen once in the training split become <unk>.
"""

import argparse
import gzip
import random
import re
from collections import Counter
from pathlib import Path

MARKUP = re.compile(
    r"\\[^\\]*\\"  # syllabified headword
    r"|\((?=[^()\n]*[\[*\"`?])[^()\n]*\)"  # pronunciation
    r"|\[(?:1913 Webster|PJC|WordNet|Webster 1913|Century Dict)[^\]]*\]"  # source tag
    r"|[{}]"
)
ACCENTED = r"\[[=\-^~.'`\",]?([A-Za-z]{1,2})[=\-^~.'`\",]?\]"
ACCENT = re.compile(rf"{ACCENTED}(?=[a-z])|(?<=[a-z]){ACCENTED}")
TOKEN = re.compile(r"[A-Za-z]+(?:['-][A-Za-z]+)*|\d+|--|[^\sA-Za-z\d]")
PREAMBLE = 20  # paragraphs
BLOCK = 50  # paragraphs that stay together, so neighbouring senses of a word do not leak across splits
HELD_OUT = 60  # blocks in each of the validation and test splits


def read_paragraphs(dictionary: Path) -> list[list[str]]:
    with gzip.open(dictionary, "rt", encoding="latin-1") as file:
        raw = re.split(r"\n\s*\n", file.read())[PREAMBLE:]
    paragraphs = (TOKEN.findall(ACCENT.sub(r"\1\2", MARKUP.sub(" ", paragraph))) for paragraph in raw)
    return [words for words in paragraphs if 2 <= len(words) <= 400 and all(word.isascii() for word in words)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dictionary", type=Path, help="gcide.dict.dz")
    parser.add_argument("out", type=Path, help="folder for train.txt.gz, valid.txt.gz and test.txt.gz")
    args = parser.parse_args()
    try:
        paragraphs = read_paragraphs(args.dictionary)
    except (OSError, EOFError) as error:
        parser.error(f"cannot read {args.dictionary}: {error}")

    blocks = [paragraphs[start : start + BLOCK] for start in range(0, len(paragraphs), BLOCK)]
    random.Random(0).shuffle(blocks)
    splits = {"valid": blocks[:HELD_OUT], "test": blocks[HELD_OUT : 2 * HELD_OUT], "train": blocks[2 * HELD_OUT :]}
    counts = Counter(word for block in splits["train"] for words in block for word in words)
    args.out.mkdir(parents=True, exist_ok=True)
    for name, split in splits.items():
        with gzip.open(args.out / f"{name}.txt.gz", "wt", encoding="utf-8") as file:
            for block in split:
                file.writelines(" ".join(w if counts[w] >= 2 else "<unk>" for w in words) + "\n" for words in block)


if __name__ == "__main__":
    main()
