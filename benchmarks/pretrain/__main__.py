"""Races lmtrain's transformers against nanochat's, in bits per byte for CPU-seconds of training on one thread.

    python -m benchmarks.pretrain path/to/nanochat data/text8/train.txt.gz

text8's own validation and test texts have `<unk>` for rare words, so the end of its training text is held out instead.
"""

import argparse
import gzip
import json
import time
from pathlib import Path

import torch

from benchmarks.pretrain import peer
from benchmarks.pretrain.clock import StepClock
from lmtrain import load_config
from lmtrain.cli.processes.launch import keep_freed_memory
from lmtrain.config.request import read_request
from lmtrain.data.cache.prepared import encode_text, prepare
from lmtrain.inference.ensemble import Ensemble
from lmtrain.training.fit import fit

ENTRIES = ("nanochat", "exportable", "copying")
_HELD_OUT_LINES = 170  # of 1,000 words, as many as text8's own splits have


def write_splits(source: Path, folder: Path) -> list[str]:
    """Returns the keys that name them."""
    lines = gzip.decompress(source.read_bytes()).splitlines(keepends=True)
    held = _HELD_OUT_LINES
    splits = {"train": lines[: -2 * held], "valid": lines[-2 * held : -held], "test": lines[-held:]}
    for name, part in splits.items():
        (folder / f"{name}.txt").write_bytes(b"".join(part))
    return [f"data.{name}={folder / name}.txt" for name in splits]


def run_peer(checkout: Path, keys: list[str], settings: peer.Settings, clock: StepClock) -> tuple[float, float]:
    """The bits per byte of the validation and the test text."""
    config = load_config(None, [*keys, "run.recipe=plain", "vocab.learn=bpe", f"vocab.max_size={settings.pieces}"])
    data = prepare(config.data, config.vocab)
    model = peer.new_model(checkout, settings)
    peer.train(model, data.train, settings, clock)
    test = encode_text(data.source(config.data, "test"), data.vocabulary, "continuous")
    return peer.bits_per_byte(model, data.valid), peer.bits_per_byte(model, test)


def run_lmtrain(name: str, keys: list[str], clock: StepClock) -> tuple[float, float]:
    """The bits per byte of the validation and the test text."""
    saves_once = ["checkpoint.every_minutes=null", "checkpoint.background=false"]
    config = str(Path(__file__).with_name(f"{name}.yaml"))
    outcome = fit(read_request(config, [*keys, *saves_once, "wandb.mode=disabled"]), [clock])
    model = Ensemble([str(outcome.folder)], [], {})
    model.set_weights(None, None, by_row=False)
    test = model.evaluate(model.text(None, "test"), 32, False, False)
    assert test.bits_per_byte is not None
    return clock.curve[-1][1], test.bits_per_byte


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("nanochat", type=Path, help="a checkout of github.com/karpathy/nanochat, at commit 92d63d4")
    parser.add_argument("text", type=Path, help="text8's train.txt.gz")
    parser.add_argument("--entries", nargs="+", choices=(*ENTRIES, "many_pieces"), default=ENTRIES)
    parser.add_argument("--keys", nargs="+", default=[], metavar="KEY=VALUE", help="for lmtrain's entries")
    parser.add_argument("--peer", type=json.loads, default={}, metavar="JSON", help="changes to peer.Settings")
    parser.add_argument("--folder", type=Path, default=Path("runs/pretrain"), help="a new one, for the texts and runs")
    args = parser.parse_args()
    if "nanochat" in args.entries and not (args.nanochat / "nanochat/gpt.py").is_file():
        parser.error(f"{args.nanochat} has no nanochat/gpt.py")
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    if args.folder.exists():
        parser.error(f"{args.folder} exists, and a run that resumes can't be timed: name another --folder")
    args.folder.mkdir(parents=True)
    keys = [*write_splits(args.text, args.folder), "trainer.accelerator=cpu"]
    torch.set_num_threads(1)
    keep_freed_memory()
    print("| Entry | Validation | Test | Training | First step | Preparing and scoring |\n|---|---|---|---|---|---|")
    for name in args.entries:
        own = [*keys, f"run.dir={args.folder / name}", f"data.cache_dir={args.folder / f'{name}-cache'}"]
        clock = StepClock()
        start = time.process_time()
        if name == "nanochat":
            valid, test = run_peer(args.nanochat, own, peer.Settings(**args.peer), clock)
        else:
            valid, test = run_lmtrain(name, [*own, *args.keys], clock)
        rest = time.process_time() - start - sum(clock.steps)
        seconds = f"{clock.seconds:.0f} | {clock.steps[0]:.0f} | {rest:.0f}"
        print(f"| {name} | {valid:.3f} | {test:.3f} | {seconds} |", flush=True)


if __name__ == "__main__":
    main()
