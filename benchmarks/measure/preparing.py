"""Times `prepare`, and a prepared job's first step, beside another release's time to its first step. Linux only.

FOLDER holds train.txt and valid.txt, as from scripts/make_zipf.py. Memory leaves out mapped files, which the kernel
can drop at any time.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LEAVING = """
import os
from lightning.pytorch import Callback

class BeforeStep(Callback):
    def on_train_batch_start(self, *_):
        os._exit(0)

class AfterStep(Callback):
    def on_train_batch_end(self, *_):
        os._exit(0)
"""


def measure(label: str, arguments: list[str], paths: list[str]) -> float:
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-P", "-m", "lmtrain", *arguments], env=env) as job:
        while job.poll() is None:
            sizes = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text())
            peak = max([peak, *(1024 * int(size) for size in sizes)])
            time.sleep(0.05)
    if job.returncode:
        sys.exit(f"{label} failed")
    seconds = time.perf_counter() - start
    print(f"{label}: {seconds:.1f} s, {peak / 1e6:,.0f} MB", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--release", help="a checkout of the release to compare with")
    parser.add_argument("--config", default="wt103_hsm")
    parser.add_argument("--prepare-only", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        Path(scratch, "leaving.py").write_text(LEAVING)

        def keys(name: str) -> list[str]:
            texts = [f"data.{split}={args.folder / split}.txt" for split in ("train", "valid")]
            own = [f"data.cache_dir={scratch}/{name}", f"run.dir={scratch}/{name}-run", "wandb.mode=disabled"]
            return ["--config", args.config, *texts, *own]

        ours = measure("prepare", ["prepare", *keys("ours")], [])
        if not args.prepare_only:
            after = ["fit", *keys("ours"), "trainer.callbacks=leaving.AfterStep"]
            measure("a prepared fit, to the end of its first step", after, [scratch])
        if args.release:
            before = ["fit", *keys("theirs"), "trainer.callbacks=leaving.BeforeStep"]
            theirs = measure("the release, to the start of its first step", before, [args.release, scratch])
            print(f"prepare takes {ours / theirs:.0%} of that")


if __name__ == "__main__":
    main()
