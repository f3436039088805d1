"""Checks lmtrain on a GPU, from a checkout. It installs nothing, downloads nothing, and makes its own text.

Each part runs alone, writes PART.log, and is stopped before it has taken 8 minutes.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PART_SECONDS = 450
PROBE = """
import importlib, sys
for name in "torch lightning numba omegaconf pyarrow pytest rich safetensors tokenizers xopen".split():
    importlib.import_module(name)
print(sys.modules["torch"].cuda.device_count())
"""


class Size(NamedTuple):
    words: int
    text_tokens: int
    dim: int
    batch_tokens: int
    seconds: float  # for timing each head
    steps: int
    overrides: str  # of wt103_hsm


FULL = Size(words=267_735, text_tokens=4_000_000, dim=512, batch_tokens=8192, seconds=1, steps=100, overrides="")
SMALL = Size(
    words=500,
    text_tokens=20_000,
    dim=16,
    batch_tokens=32,
    seconds=0,
    steps=4,
    overrides="encoder.dim=16 encoder.projection=8 head.copy_window=8 data.batch_size=4",
)


class Command(NamedTuple):
    arguments: list[str]  # Python's
    without_triton: bool = False
    saved_as: str | None = None  # the file that takes its standard output


@dataclass
class Plan:
    """The commands of each part. They run in an empty folder."""

    size: Size
    gpus: int

    def parts(self) -> dict[str, Callable[[], list[Command]]]:
        """Measurements come first, since a node's time may run out."""
        parts = self.targets, self.heads, self.train, self.fit, self.kernels, self.tests
        return {part.__name__: part for part in parts}

    def targets(self) -> list[Command]:
        """`doctor` first checks each kernel. Then come the figures that the design aims at."""
        shapes = f"--vocab {self.size.words} --dim {self.size.dim} --tokens {self.size.batch_tokens}"
        heads = f"bench heads {shapes} --seconds {self.size.seconds} --bf16 --heads hsm:tree=learned_classes --json"
        train = f"bench train {self._config()} trainer.compile={self.gpus > 0} --steps {self.size.steps} --json"
        return [
            self._make_text(),
            _lmtrain(f"doctor {self._config()}"),
            _lmtrain(heads)._replace(saved_as="heads.json"),
            _lmtrain(train)._replace(saved_as="train.json"),
            Command([str(ROOT / "scripts/gpu_targets.py"), "heads.json", "train.json"]),
        ]

    def heads(self) -> list[Command]:
        """The full softmaxes run apart, so a failing peer costs no other result."""
        size = self.size
        shapes = f"--vocab {size.words} --dim {size.dim} --tokens {size.batch_tokens} --seconds {size.seconds}"
        bench = f"bench heads {shapes} --bf16"
        trees = "hsm:tree=huffman hsm:tree=learned_classes"
        return [
            _lmtrain(f"{bench} --skip-full --heads {trees} importance nce adaptive"),
            _lmtrain(f"{bench} --heads softmax"),
            *self._without_triton(_lmtrain(f"{bench} --skip-full --heads {trees}")),
        ]

    def train(self) -> list[Command]:
        bench = _lmtrain(f"bench train {self._config()} --steps {self.size.steps}")
        return [self._make_text(), bench, *self._without_triton(bench)]

    def fit(self) -> list[Command]:
        """Trains, resumes and scores. Two GPUs also train over NCCL."""
        steps = self.size.steps
        fit = f"fit {self._config()} optim.decay_steps={2 * steps}"
        commands = [
            self._make_text(),
            _lmtrain(f"doctor {self._config()} trainer.devices={max(1, self.gpus)}"),
            _lmtrain(f"{fit} run.dir=run trainer.max_steps={steps}"),
            _lmtrain(f"{fit} run.dir=run trainer.max_steps={2 * steps}"),
            _lmtrain("eval run"),
        ]
        if self.gpus > 1:
            on_two = f"trainer.devices=2 trainer.max_steps={steps}"
            commands += [
                _lmtrain(f"{fit} {on_two} run.dir=replicated"),
                _lmtrain(f"{fit} {on_two} run.dir=sharded head.name=distributed_importance"),
            ]
        return commands

    def kernels(self) -> list[Command]:
        return [_pytest("runtime", "sparse", "encoders", "inputs")]

    def tests(self) -> list[Command]:
        return [_pytest("heads")]

    def _without_triton(self, command: Command) -> list[Command]:
        return [command._replace(without_triton=True)] if self.gpus else []

    def _make_text(self) -> Command:
        return Command([str(ROOT / "scripts/make_zipf.py"), ".", str(self.size.words), str(self.size.text_tokens)])

    def _config(self) -> str:
        text = "data.train=train.txt data.valid=valid.txt data.cache_dir=cache"
        accelerator = "gpu" if self.gpus else "cpu"
        return f"--config wt103_hsm {text} trainer.accelerator={accelerator} wandb.mode=disabled {self.size.overrides}"


def _lmtrain(arguments: str) -> Command:
    return Command(["-m", "lmtrain", *arguments.split()])


def _pytest(*folders: str) -> Command:
    """Verbose, so that a part that is stopped still shows what passed."""
    paths = [str(ROOT / "tests" / folder) for folder in folders]
    return Command(["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *paths])


def run_part(commands: list[Command], log: Path, env: dict[str, str], seconds: float = PART_SECONDS) -> bool:
    """Whether all commands succeeded in time. One's failure doesn't keep the others from running."""
    deadline = time.monotonic() + seconds
    with (
        tempfile.TemporaryDirectory(prefix="lmtrain-") as folder,
        subprocess.Popen(["tee", log], stdin=subprocess.PIPE, text=True, bufsize=1) as tee,
        ExitStack() as files,
    ):
        passed = True
        for command in commands:
            started = time.monotonic()
            prefix = "LMTRAIN_TRITON=0 " if command.without_triton else ""
            print(f"== {prefix}python {shlex.join(command.arguments)}", file=tee.stdin)
            job = subprocess.Popen(
                [sys.executable, *command.arguments],
                cwd=folder,
                env=env | {"LMTRAIN_TRITON": "0"} if command.without_triton else env,
                stdout=files.enter_context(Path(folder, command.saved_as).open("w")) if command.saved_as else tee.stdin,
                stderr=tee.stdin,
                start_new_session=True,
            )
            try:
                status = job.wait(deadline - started)
            except subprocess.TimeoutExpired:
                print(f"\n== stopped: this part has had its {seconds} s", file=tee.stdin)
                return False
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)  # its ranks too
                job.wait()
            print(f"== status {status} after {time.monotonic() - started:.0f} s\n", file=tee.stdin)
            passed &= status == 0
        return passed


def environment(wheels: list[Path], site: str) -> dict[str, str]:
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    inherited = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), site, *inherited]), "PYTHONUNBUFFERED": "1"}


def main() -> int:
    names = list(Plan(FULL, gpus=0).parts())
    parser = argparse.ArgumentParser("scripts/gpu_check.sh", description=__doc__)
    default = os.environ.get("OUT") or time.strftime("runs/gpu-check-%Y%m%d-%H%M%S")
    parser.add_argument("folder", nargs="?", type=Path, default=default, help="for the logs (default: $OUT, or runs/)")
    parser.add_argument("--part", action="append", choices=names, help="may repeat (default: all, in this order)")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="wheels of packages that the node lacks")
    parser.add_argument("--small", action="store_true", help="toy sizes, which need no GPU")
    args = parser.parse_args()
    wheels = sorted(args.wheels.glob("*.whl")) if args.wheels else []
    if args.wheels and not wheels:
        parser.error(f"there is no wheel in {args.wheels}")
    if args.folder in map(Path, names):
        parser.error(f"{args.folder} is a part: use --part {args.folder}")

    with tempfile.TemporaryDirectory(prefix="lmtrain-") as site:
        env = environment(wheels, site)
        probe = subprocess.run([sys.executable, "-c", PROBE], env=env, capture_output=True, text=True)
        if probe.returncode:
            cause = probe.stderr.strip().rpartition("\n")[2]
            parser.exit(2, f"{cause}. Bring its wheel with --wheels, or name another interpreter in PYTHON\n")
        gpus = int(probe.stdout.split()[-1])
        if not (gpus or args.small):
            parser.exit(2, "torch sees no CUDA GPU. --small tries this script on a CPU\n")
        args.folder.mkdir(parents=True, exist_ok=True)
        parts = Plan(SMALL if args.small else FULL, gpus).parts()
        failed = [name for name in args.part or names if not run_part(parts[name](), args.folder / f"{name}.log", env)]
    print(f"results are in {args.folder}. Failed: {', '.join(failed) or 'none'}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
