"""Runs lm-evaluation-harness on a `transformers` model twice: through lmtrain, and through the harness's own adapter.

The tasks are the harness's `blimp` and `wikitext`, with local files in place of the Hub's.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import lm_eval.tasks
import yaml
from lm_eval.models.huggingface import HFLM

from lmtrain.inference.harness import HarnessModel, find_tasks, run_tasks
from lmtrain.runtime.files import read_lines

_TEMPLATES = {"local_blimp": "blimp/_template_yaml", "local_wikitext": "wikitext/wikitext.yaml"}


def first_pairs(path: Path, count: int | None) -> list[dict[str, str]]:
    paradigms = defaultdict(list)
    for pair in map(json.loads, read_lines(path)):
        paradigms[pair["UID"]].append(pair)
    return [pair for pairs in paradigms.values() for pair in pairs[:count]]


def shortest_articles(path: Path, count: int | None) -> list[dict[str, str]]:
    articles = re.split(r"(?m)^(?= = [^=\n]+ = \n \n)", "".join(read_lines(path)))[1:]
    return [{"page": page} for page in sorted(articles, key=len)[:count]]


def write_task(folder: Path, name: str, documents: list[dict[str, str]]) -> None:
    data = folder / f"{name}.jsonl"
    data.write_text("".join(json.dumps(document) + "\n" for document in documents))
    task = {
        "include": str(Path(lm_eval.tasks.__file__).parent / _TEMPLATES[name]),
        "task": name,
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"train": str(data)}, "cache_dir": str(folder / "datasets")},
        "test_split": "train",
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))


def unchanged_run(model: str, folder: Path) -> str:
    """A run that takes one step at a rate of 0."""
    text = folder / "text.txt"
    text.write_text("".join(f"This is line {number}.\n" for number in range(20)))
    keys = ["encoder.name=hf", f"encoder.model={model}", f"data.train={text}", f"data.cache_dir={folder / 'cache'}"]
    keys += ["data.batch_size=1", "data.seq_len=8", "optim.lr=0", "trainer.max_steps=1", "trainer.precision=32-true"]
    keys += ["wandb.mode=disabled", f"run.dir={folder / 'run'}"]
    subprocess.run([sys.executable, "-m", "lmtrain", "fit", *keys], check=True, stdout=sys.stderr)
    return str(folder / "run")


def request_scores(results: dict[str, Any], task: str) -> list[float]:
    """A rolling request gives a number, and any other a number with a flag."""
    responses = (response for sample in results["samples"][task] for [response] in sample["resps"])
    return [response if isinstance(response, float) else response[0] for response in responses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with blimp/pairs.jsonl.gz and wikitext/valid.txt.gz")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--pairs", type=int, help="the first pairs of each paradigm (default: all)")
    parser.add_argument("--articles", type=int, help="the shortest articles (default: all)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_task(folder, "local_blimp", first_pairs(args.data / "blimp/pairs.jsonl.gz", args.pairs))
        write_task(folder, "local_wikitext", shortest_articles(args.data / "wikitext/valid.txt.gz", args.articles))
        tasks = find_tasks(list(_TEMPLATES), name)
        peer = HFLM(args.model, device="cpu", dtype="float32", batch_size=8)
        models = {"lmtrain": HarnessModel(unchanged_run(args.model, folder), "cpu"), "harness": peer}
        results = []
        for side, model in models.items():
            start = time.process_time()
            results.append(run_tasks(model, list(_TEMPLATES), tasks))
            print(f"{side}: {time.process_time() - start:.1f} CPU-seconds")
            for task, metrics in results[-1]["results"].items():
                values = {key.removesuffix(",none"): value for key, value in metrics.items() if key.endswith(",none")}
                print(
                    f"  {task}:",
                    ", ".join(f"{key} {value:.6f}" for key, value in values.items() if "stderr" not in key),
                )
    for task in _TEMPLATES:
        ours, theirs = (request_scores(each, task) for each in results)
        difference, score = max((abs(own - other), other) for own, other in zip(ours, theirs, strict=True))
        print(f"{task}: {len(ours):,} requests differ by at most {difference:.2g} nats, in a score of {score:,.1f}")
    lengths = [len(peer.tok_encode(sample["target"])) for sample in results[0]["samples"]["local_wikitext"]]
    print(f"the articles have {', '.join(map(str, lengths))} tokens, and the window {peer.max_length}")


if __name__ == "__main__":
    main()
