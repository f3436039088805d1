"""Peak memory of a long prompt and of many candidates, each at one size and at ten times that. Linux only.

Each figure is the peak resident size of a new process, so it includes Python, torch and the model.
"""

import argparse
import multiprocessing
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lmtrain

CANDIDATES = 1000


def prompt(run: str, text: str, characters: int) -> None:
    lmtrain.load(run).predict(text[:characters])


def candidates(run: str, text: str, hypotheses: int) -> None:
    model, words = lmtrain.load(run), text.split()
    _, state = model.advance(model.start(hypotheses), words[:hypotheses])
    model.candidates(state, list(dict.fromkeys(words))[:CANDIDATES])


def peak_megabytes(job: Callable[[str, str, int], None], run: str, text: str, size: int) -> float:
    job(run, text, size)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("text", type=Path)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    args = parser.parse_args()
    text = " ".join(args.text.read_text().split())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for job, unit, size in ((prompt, "characters", 20_000), (candidates, "hypotheses", 100)):
            for scale in args.scales:
                peak = pool.submit(peak_megabytes, job, args.run, text, size * scale).result()
                print(f"{job.__name__}, {size * scale:,} {unit}: {peak:,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
