"""How many keystrokes a keyboard's suggestions save on held-out text, for an ONNX export and for other models.

lmtrain export runs/mine --format onnx --out mine-onnx
lmtrain ngram --config runs/mine/config.yaml --order 5 --out mine.ngram
python examples/keyboard.py test.txt mine-onnx mine.ngram

Each line is a message. The typist sees suggestions before every key, and takes a right one with one tap. A tap that
finishes a word also adds the space after it.
"""

import argparse
import runpy
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def open_model(path: Path) -> Any:
    if (path / "runner.py").exists():  # as on a device: this runs the export's own runner, and needs no torch
        return runpy.run_path(str(path / "runner.py"))["Runner"](path)
    import lmtrain

    return lmtrain.load(path)


def keystrokes(model: Any, context: str, word: str, suggestions: int) -> int:
    """For a word with its punctuation, and the space after it."""
    typed, keys = "", 0
    while typed != word:
        offered = model.predict(context, suggestions, starts_with=typed, exclude=["<unk>", "<eos>"])
        right = [each for each, _ in offered if word.startswith(each) and not word[len(each) :][:1].isalnum()]
        if word in right:
            return keys + 1
        typed = max([word[: len(typed) + 1], *right], key=len)
        keys += 1
    return keys + 1


def messages(path: Path, most_words: int) -> Iterator[list[str]]:
    for line in path.read_text(encoding="utf-8-sig").splitlines():
        if words := line.split()[:most_words]:
            yield words
            most_words -= len(words)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("text", type=Path, help="a text that the models weren't trained on")
parser.add_argument("models", type=Path, nargs="+", help="ONNX exports, run folders or n-gram files")
parser.add_argument("--suggestions", type=int, default=3)
parser.add_argument("--words", type=int, default=2000, help="how much of the text to type")
args = parser.parse_args()

# A corpus's <unk> stands for a word that is lost, so it can't be typed.
to_type = [
    (" ".join(words[:place]), word)
    for words in messages(args.text, args.words)
    for place, word in enumerate(words)
    if word != "<unk>"
]
if not to_type:
    parser.error(f"{args.text} has no words to type")
unaided = sum(len(word) + 1 for _, word in to_type)
print(f"{len(to_type):,} words take {unaided:,} keystrokes without suggestions")
for path in args.models:
    model, start = open_model(path), time.perf_counter()
    keys = sum(keystrokes(model, context, word, args.suggestions) for context, word in to_type)
    milliseconds = 1000 * (time.perf_counter() - start) / keys
    print(f"{path}: {keys:,} keystrokes, {1 - keys / unaided:.1%} saved, {milliseconds:.1f} ms a keystroke")
