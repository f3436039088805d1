"""Bits per byte of `lmtrain fit` with no key but the text, beside `xz -9e` and lmtrain's own n-gram models.

Each file is cut into blocks of lines. Of every 20 blocks, one is validation text and one is test text.
"""

import argparse
import json
import lzma
import subprocess
import sys
import time
from pathlib import Path

from lmtrain.runtime.files import read_text

BLOCKS = 200


def write_splits(text: Path, folder: Path) -> list[str]:
    """Returns the keys that name them."""
    lines = read_text(text).splitlines(keepends=True)
    size = -(-len(lines) // BLOCKS)
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "valid", "test"):
        own = (line for at, line in enumerate(lines) if {5: "valid", 15: "test"}.get(at // size % 20, "train") == split)
        (folder / f"{split}.txt").write_text("".join(own), "utf-8")
    return [f"data.{split}={folder / split}.txt" for split in ("train", "valid", "test")]


def xz_bits(text: bytes) -> int:
    return 8 * len(lzma.compress(text, preset=9 | lzma.PRESET_EXTREME))


def lmtrain(*args: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "lmtrain", *map(str, args)], text=True)


def bits_per_byte(model: Path, text: Path) -> float:
    return json.loads(lmtrain("eval", model, "--data", text, "--json"))["bits_per_byte"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default="runs/texts")
    args = parser.parse_args()
    for text in args.texts:
        keys = write_splits(text, folder := args.out / text.stem)
        keys += [f"data.cache_dir={folder / 'cache'}"]
        train, test = ((folder / f"{split}.txt").read_bytes() for split in ("train", "test"))
        start = time.perf_counter()
        lmtrain("fit", *keys, f"run.dir={folder / 'run'}", "wandb.mode=disabled")
        seconds = time.perf_counter() - start
        lmtrain("ngram", *keys, "vocab.split=characters", "--order", 6, "--out", folder / "characters.ngram")
        lmtrain("ngram", "--config", "text", *keys, "--order", 5, "--out", folder / "tokens.ngram")
        models = {"lmtrain": "run", "6-gram of characters": "characters.ngram", "5-gram of tokens": "tokens.ngram"}
        found = {name: bits_per_byte(folder / model, folder / "test.txt") for name, model in models.items()}
        found["xz after the training text"] = (xz_bits(train + test) - xz_bits(train)) / len(test)
        results = ", ".join(f"{name} {bits:.3f}" for name, bits in found.items())
        print(f"{text.name}, {len(train):,} bytes, {seconds:.0f} s: {results}", flush=True)


if __name__ == "__main__":
    main()
