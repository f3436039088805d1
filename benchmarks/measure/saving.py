"""How long a checkpoint holds training, in a real `fit` with a million words.

The clock is outside the run: it notes when each step's row reaches metrics.jsonl. The hold is the length of the step
that saves, less an ordinary step. The cost also counts what the following steps lose to the writing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SETTINGS = (
    "data.train=train.txt data.valid=valid.txt data.cache_dir=cache encoder.dim=128 head.name=hsm checkpoint.keep=1 "
    "trainer.precision=32 trainer.log_every_steps=1 trainer.val_every_steps=1000000 wandb.mode=disabled"
)


def write_texts(words: int) -> None:
    """Every word once, among as many Zipf draws."""
    chance = np.random.default_rng(0)
    ids = chance.permutation(np.concatenate([np.arange(words), (words ** chance.random(words)).astype(int) - 1]))
    lines = [" ".join(f"w{index}" for index in ids[start : start + 20]) for start in range(0, len(ids), 20)]
    Path("train.txt").write_text("\n".join(lines))
    Path("valid.txt").write_text("\n".join(lines[:20]))


def step_seconds(keys: list[str], run: Path, environment: dict[str, str]) -> np.ndarray:
    """Entry k is the time from step k to step k + 1."""
    command, log = [sys.executable, "-m", "lmtrain", "fit", *keys, f"run.dir={run}"], run / "metrics.jsonl"
    arrivals: dict[int, float] = {}
    read = 0
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            if log.exists() and log.stat().st_size > read:
                with log.open("rb") as file:
                    file.seek(read)
                    if (line := file.readline()).endswith(b"\n"):
                        arrivals.setdefault(json.loads(line)["step"], time.perf_counter())
                        read += len(line)
                        continue
            time.sleep(0.005)
    if job.returncode:
        sys.exit(job.returncode)
    return np.diff([arrivals[1], *(arrivals[step] for step in sorted(arrivals))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--words", type=int, default=1_000_000)
    parser.add_argument("--saves", type=int, default=4)
    parser.add_argument("--every", type=int, default=400, help="steps between saves: enough for a write to finish")
    parser.add_argument("--beside", type=Path, help="a checkout of another version, to measure too")
    args = parser.parse_args()
    variants: dict[str, tuple[list[str], dict[str, str]]] = {
        "in the background": ([], {}),
        "at once": (["checkpoint.background=false"], {}),
    }
    if args.beside:
        variants[str(args.beside)] = [], {"PYTHONPATH": str(args.beside.resolve())}
    keys = [*SETTINGS.split(), f"checkpoint.every_steps={args.every}"]
    keys.append(f"trainer.max_steps={(args.saves + 1) * args.every}")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_texts(args.words)
        for name, (own_keys, environment) in variants.items():
            with tempfile.TemporaryDirectory(dir=scratch) as run:
                periods = step_seconds(keys + own_keys, Path(run), os.environ | environment).reshape(-1, args.every)
                size = max(path.stat().st_size for path in Path(run).rglob("*.ckpt"))
            ordinary = periods[:, -args.every // 4 :].mean()
            holds = ", ".join(f"{seconds - ordinary:.2f}" for seconds in periods[1:, 0])
            cost = periods[1:].sum(1).mean() - args.every * ordinary
            print(f"{name}: {size / 1e9:.2f} GB; holds of {holds} s; a save costs {cost:.2f} s in all", flush=True)


if __name__ == "__main__":
    main()
