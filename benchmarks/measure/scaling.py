"""Tokens a second of `lmtrain fit` on one thread, on two threads and on two ranks, with plain DDP as the limit.

The entries take turns, and each figure is the median of its rounds. It needs GCIDE and WikiText-2 in $LMTRAIN_DATA.
The layouts with a delay need root, and `--layouts` can leave them out.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import distributed as dist

import lmtrain
from benchmarks.measure.link import ADDRESSES, INTERFACE, DelayedLink
from lmtrain.cli.processes.launch import keep_freed_memory
from lmtrain.config.components import ENCODERS
from lmtrain.config.stored import config_of_run
from lmtrain.storage.metrics import read_rows

_DATA = Path(os.environ.get("LMTRAIN_DATA", "data")).absolute()
_WARM_UP_STEPS = 20
_STEPS_PER_ROW = 5
_DELAY_SECONDS = 1e-3
_NARROW = ["data.batch_size=64", "encoder.dim=256", "encoder.projection=128", "trainer.precision=auto"]
_TRANSFORMER = ["encoder.name=transformer", "encoder.dim=256", "encoder.layers=2", "data.seq_len=128"]

#: For each run: its config, its corpus and its keys.
RUNS = {
    "wt103_hsm": ("wt103_hsm", "gcide", _NARROW),
    "wt103_distributed": ("wt103_distributed", "gcide", [*_NARROW, "head.negatives=1024"]),
    "default": ("text", "wikitext", []),
    "transformer": ("wt103_hsm", "gcide", [*_TRANSFORMER, "data.batch_size=32"]),
}


class Layout(NamedTuple):
    ranks: int = 1
    threads: int = 1  # of each rank
    batches: int = 1  # by what it multiplies the global batch
    is_delayed: bool = False  # whether each rank has a network namespace, 1 ms from the other's


LAYOUTS = {
    "one thread": Layout(),
    "two threads": Layout(threads=2),
    "two ranks": Layout(ranks=2),
    "twice the batch": Layout(ranks=2, batches=2),
    "two ranks, 1 ms": Layout(ranks=2, is_delayed=True),
    "twice the batch, 1 ms": Layout(ranks=2, batches=2, is_delayed=True),
}


def _start(command: list[str], layout: Layout) -> list["subprocess.Popen[bytes]"]:
    env = os.environ | {"OMP_NUM_THREADS": str(layout.threads)}
    options: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    if not layout.is_delayed:
        return [subprocess.Popen([*command, f"trainer.devices={layout.ranks}"], env=env, **options)]
    link = DelayedLink(_DELAY_SECONDS)
    env |= {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": INTERFACE}
    command = [*command, "trainer.devices=1", "trainer.num_nodes=2"]
    return [link.start(node, command, env=env | {"NODE_RANK": str(node)}, **options) for node in range(2)]


def fit_speed(config: str, keys: list[str], layout: Layout, steps: int, folder: Path) -> float:
    """The job is killed once it has been timed, since its last checkpoint would take longer than its steps."""
    keys = [*keys, "trainer.accelerator=cpu", f"run.dir={folder}", "wandb.mode=disabled"]
    keys += [f"trainer.max_steps={10 * (_WARM_UP_STEPS + steps)}", f"trainer.log_every_steps={_STEPS_PER_ROW}"]
    jobs = _start([sys.executable, "-m", "lmtrain", "fit", "--config", config, *keys], layout)
    speeds: list[float] = []
    try:
        while len(speeds) * _STEPS_PER_ROW < steps and all(job.poll() is None for job in jobs):
            time.sleep(0.25)
            rows = (row for row in read_rows(folder) if row["step"] > _WARM_UP_STEPS)
            speeds = [row["train/tokens_per_s"] for row in rows if "train/tokens_per_s" in row]
    finally:
        for job in jobs:
            job.kill()
    errors = b"".join(job.communicate()[1] for job in jobs)
    if len(speeds) * _STEPS_PER_ROW < steps:
        sys.exit(errors.decode())
    return statistics.median(speeds)


def _train_encoder(rank: int, world: int, folder: Path, steps: int) -> None:
    """Forward, backward and fused Adam on random embeddings, under torch's own DDP."""
    torch.set_num_threads(1)
    keep_freed_memory()
    config = config_of_run(folder)
    assert config is not None
    dist.init_process_group("gloo", f"file://{folder}/meeting-{world}", rank=rank, world_size=world)
    encoder = ENCODERS.component(config.encoder.name)(config.encoder_options, config.data.seq_len)
    model = torch.nn.parallel.DistributedDataParallel(encoder) if world > 1 else encoder
    optimizer = torch.optim.Adam(encoder.parameters(), fused=True)
    x = torch.randn(config.data.batch_size // world, config.data.seq_len, encoder.dim, requires_grad=True)
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.ops.mkldnn._is_mkldnn_bf16_supported()):
            hidden, _ = model(x, ())
        hidden.float().square().mean().backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    if rank == 0:
        (folder / "seconds").write_text(str(statistics.median(seconds)))
    dist.destroy_process_group()


def plain_ddp_gain(folder: Path, steps: int) -> float:
    """Of two ranks over one, for the encoder and the global batch of the run in `folder`."""
    seconds = []
    for world in (1, 2):
        torch.multiprocessing.spawn(_train_encoder, (world, folder, steps), world)
        seconds.append(float((folder / "seconds").read_text()))
    return seconds[0] / seconds[1]


def measure(name: str, layouts: list[str], rounds: int, steps: int, more_keys: list[str]) -> str:
    config, corpus, keys = RUNS[name]
    speeds: dict[str, list[float]] = {layout: [] for layout in layouts}
    limits = []
    with tempfile.TemporaryDirectory() as scratch:
        valid = Path(scratch, "valid.txt")
        valid.write_text("only training is timed\n")
        keys = [*keys, f"data.train={_DATA / corpus / 'train.txt.gz'}", f"data.valid={valid}", *more_keys]
        sized = lmtrain.load_config(config, keys)
        for _ in range(rounds):
            for layout in layouts:
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    batch = f"data.batch_size={LAYOUTS[layout].batches * (sized.data.batch_size // 2 * 2)}"
                    speeds[layout].append(fit_speed(config, [*keys, batch], LAYOUTS[layout], steps, Path(folder)))
                    if layout == "two ranks":
                        limits.append(plain_ddp_gain(Path(folder), steps // 2))
    first, *others = map(statistics.median, speeds.values())
    cells = [f"{first:,.0f}", *(f"{speed / first:.2f}×" for speed in others)]
    return " | ".join([name, *cells, f"{statistics.median(limits):.2f}×" if limits else ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", metavar="key=value", help="for every run")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    print(" | ".join(["Run", *args.layouts, "plain DDP, the encoder alone"]))
    for name in args.runs:
        print(measure(name, args.layouts, args.rounds, args.steps, args.keys), flush=True)


if __name__ == "__main__":
    main()
