"""The figures of `fit --dry-run` beside those of the run itself, on CPUs. Takes the arguments of `fit`. Linux only."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

# A process's own peak starts at its parent's, so this small one starts the job and reports its largest process.
WATCHER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        own = [f"run.dir={folder}/run", "trainer.accelerator=cpu", "wandb.mode=disabled"]
        fit = [sys.executable, "-m", "lmtrain", "fit", *sys.argv[1:], *own]
        subprocess.run([*fit, "--dry-run"], check=True, stdout=sys.stderr)  # also fills the cache
        plan = json.loads(subprocess.check_output([*fit, "--dry-run", "--json"]))
        peak = 1024 * int(subprocess.check_output([sys.executable, "-c", WATCHER, *fit]))
        newest = max(Path(folder, "run").glob("step-*.ckpt"))
        size = sum(path.stat().st_size for path in (newest, *newest.with_suffix(".shards").glob("*")))
    for name, planned, found in (
        ("memory", plan["bytes_per_rank"], peak),
        ("checkpoint", plan["checkpoint_bytes"], size),
    ):
        print(f"{name}: {planned / 1e6:,.0f} MB planned, {found / 1e6:,.0f} MB measured, {planned / found - 1:+.1%}")


if __name__ == "__main__":
    main()
