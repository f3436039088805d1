"""Bits per byte of `--config text` on Debian's fortunes, beside `xz -9e` on the same test text.

Needs the packages fortunes and fortunes-zh, and for BPE a version of `tokenizers` with trainers.
Of every 40 distinct fortunes, one is validation text and one is test text. Colour codes are taken out.
"""

import argparse
import json
import lzma
import re
import subprocess
import sys
from pathlib import Path

CHINESE = ("chinese", "song100", "tang300")
VOCABULARIES = {
    "words": ["vocab.split=words", "vocab.min_count=2"],
    "characters": ["vocab.split=characters"],
    "bpe": ["vocab.learn=bpe", "vocab.max_size=8000"],
}


def write_splits(fortunes: Path, language: str, folder: Path) -> None:
    files = [path for path in sorted(fortunes.glob("*.u8")) if (path.stem in CHINESE) == (language == "chinese")]
    text = re.sub(r"\x1b\[[\d;]*m", "", "%\n".join(path.read_text("utf-8") for path in files))
    entries = [entry for entry in dict.fromkeys(re.split(r"(?m)^%\n", text)) if entry.strip()]
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "valid", "test"):
        own = (
            entry for index, entry in enumerate(entries) if {0: "valid", 20: "test"}.get(index % 40, "train") == split
        )
        (folder / f"{split}.txt").write_text("\n".join(own), "utf-8")


def xz_bits(text: bytes) -> int:
    return 8 * len(lzma.compress(text, preset=9 | lzma.PRESET_EXTREME))


def lmtrain(*args: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "lmtrain", *map(str, args)], text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("language", choices=("english", "chinese"))
    parser.add_argument("--vocabularies", nargs="*", choices=VOCABULARIES, default=list(VOCABULARIES))
    parser.add_argument("--fortunes", type=Path, default="/usr/share/games/fortunes")
    parser.add_argument("--out", type=Path, default="runs/fortunes")
    parser.add_argument("--set", nargs="*", default=[], metavar="key=value", help="overrides of the config")
    args = parser.parse_args()
    write_splits(args.fortunes, args.language, folder := args.out / args.language)
    train, test = ((folder / f"{split}.txt").read_bytes() for split in ("train", "test"))
    print(f"{len(train):,} bytes of training text, and {len(test):,} of test text")
    alone, primed = xz_bits(test) / len(test), (xz_bits(train + test) - xz_bits(train)) / len(test)
    print(f"xz -9e: {alone:.3f} bits per byte, or {primed:.3f} after the training text", flush=True)
    for name in args.vocabularies:
        keys = [f"data.{split}={folder / split}.txt" for split in ("train", "valid", "test")] + args.set
        lmtrain(
            "fit", "--config", "text", *keys, *VOCABULARIES[name], f"run.dir={folder / name}", "wandb.mode=disabled"
        )
        result = json.loads(lmtrain("eval", folder / name, "--split", "test", "--json"))
        unknown = result["oov"] / result["tokens"]
        print(f"{name}: {result['bits_per_byte']:.3f} bits per byte, {unknown:.2%} of tokens unknown", flush=True)


if __name__ == "__main__":
    main()
