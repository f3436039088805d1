"""Measures `score --format annotate` against KenLM's Python module, on one core. Linux only.

Both use the 5-gram of one text, KenLM in its probing form, and annotate documents that are cut from other texts. The
models and the documents are kept in --folder. Making them needs KenLM's `build_binary`.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lmtrain.runtime.files import read_lines

LMTRAIN = [sys.executable, "-m", "lmtrain"]
MARKERS = {"<s>", "</s>", "<eos>"}  # lmtrain drops these at the ends of a line, and KenLM scores them
KENLM_LOOP = """
import json, math, sys
import kenlm

model = kenlm.Model(sys.argv[1])
for line in open(sys.argv[2]):
    row = json.loads(line)
    lines = row["text"].split("\\n")
    row["log_prob"] = sum(map(model.score, lines)) * math.log(10)
    row["tokens"] = len(row["text"].split()) + len(lines)
    row["ppl"] = math.exp(-row["log_prob"] / row["tokens"])
    sys.stdout.write(json.dumps(row) + "\\n")
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def cut_lines(texts: list[Path], chance: random.Random) -> Iterator[str]:
    """Of 5 to 60 words, like the paragraphs of a web page."""
    for line in itertools.chain.from_iterable(map(read_lines, itertools.cycle(texts))):
        words = (word for word in line.split() if word not in MARKERS)
        while part := list(itertools.islice(words, chance.randint(5, 60))):
            yield " ".join(part)


def write_documents(path: Path, texts: list[Path], size: float) -> None:
    chance = random.Random(0)
    lines, written = cut_lines(texts, chance), 0
    with path.open("w") as file:
        while written < size:
            text = "\n".join(itertools.islice(lines, chance.randint(1, 30)))
            written += file.write(json.dumps({"id": written, "url": f"page/{written}", "text": text}) + "\n")


def make_models(train: Path, folder: Path, build_binary: str) -> None:
    ours, arpa = folder / "model.ngram", folder / "model.arpa"
    subprocess.run([*LMTRAIN, "ngram", train, "--out", ours], check=True)
    subprocess.run([*LMTRAIN, "ngram", ours, "--out", arpa], check=True)
    subprocess.run([build_binary, "probing", arpa, folder / "model.bin"], check=True)
    arpa.unlink()


def cost_of(command: list[str | Path], out: Path) -> Cost:
    with out.open("wb") as file:
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=file).pid, 0)
        seconds = time.perf_counter() - start
    if status:
        sys.exit(f"this failed: {command}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def race(label: str, folder: Path, documents: Path, repeats: int) -> None:
    commands: dict[str, list[str | Path]] = {
        "lmtrain": [*LMTRAIN, "score", folder / "model.ngram", documents, "--format", "annotate", "--oov", "unk"],
        "kenlm": [sys.executable, "-c", KENLM_LOOP, folder / "model.bin", documents],
    }
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _, name in itertools.product(range(repeats), commands):
        costs[name].append(cost_of(commands[name], folder / f"{name}.jsonl"))
    for name, each in costs.items():
        seconds, cpu_seconds, megabytes = map(statistics.median, zip(*each, strict=True))
        print(f"{label}, {name}: {seconds:.3f} s, {cpu_seconds:.3f} s of CPU, {megabytes:.0f} MB", flush=True)


def compare_scores(folder: Path) -> None:
    rows = [map(json.loads, read_lines(folder / f"{name}.jsonl")) for name in ("lmtrain", "kenlm")]
    worst, tokens = 0.0, 0
    for ours, theirs in zip(*rows, strict=True):
        if any(ours[key] != theirs[key] for key in ("id", "url", "text", "tokens")):
            sys.exit(f"the rows with id {theirs['id']} differ")
        worst = max(worst, abs(ours["ppl"] / theirs["ppl"] - 1))
        tokens += ours["tokens"]
    print(f"{tokens:,} tokens. The greatest relative difference in a document's perplexity is {worst:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="the models' text")
    parser.add_argument("texts", type=Path, nargs="+", help="of the documents; they repeat if they are too short")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--build-binary", default="build_binary")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if not (args.folder / "model.bin").exists():
        make_models(args.train, args.folder, args.build_binary)
    one, many = args.folder / "one.jsonl", args.folder / "documents.jsonl"
    write_documents(one, args.texts, 1)
    write_documents(many, args.texts, args.megabytes * 1e6)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    race("one document", args.folder, one, 3 * args.repeats)
    race(f"{args.megabytes:g} MB", args.folder, many, args.repeats)
    compare_scores(args.folder)


if __name__ == "__main__":
    main()
