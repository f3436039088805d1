"""Times a trained tree model against a softmax on the same encoder: scoring, `predict`, and `topk`.

The softmax has random weights, since its cost doesn't depend on them. Linux only.
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import lmtrain
from lmtrain.heads import Head, build_head
from lmtrain.inference.model import Model
from lmtrain.inference.network import Network
from lmtrain.inference.prompting.encoding import prompt_ids
from lmtrain.runtime.files import read_lines
from lmtrain.storage.folders import open_model


def median_ms(work: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    times = []
    for item in inputs:
        start = time.perf_counter()
        work(item)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def report(what: str, fast: float, slow: float) -> None:
    print(f"{what}: {fast:,.2f} ms against {slow:,.2f} ms, {slow / fast:.1f} times as fast", flush=True)


def random_softmax(dim: int, counts: np.ndarray) -> Head:
    head = build_head("softmax", dim, counts)
    head.get_parameter("table.weight").data.normal_(std=0.05)
    return head


def resident_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run with an hsm head")
    parser.add_argument("text", type=Path, help="lines to score")
    args = parser.parse_args()
    lines, tree, network = list(read_lines(args.text)), lmtrain.load(args.run), Network(open_model(args.run), "cpu")
    head = network.model.head
    network.model.head = random_softmax(head.dim, network.vocabulary.counts)
    models = tree, Model(network)

    prefixes = [" ".join(line.split()[:5]) for line in lines[:300]]
    report("predict(k=5) after five words", *(median_ms(model.predict, prefixes) for model in models))

    contexts = [block.positions.hidden[row] for block, row in tree._scorer.read(prompt_ids(tree._scorer, prefixes))]
    for hidden in contexts[:50]:
        torch.testing.assert_close(head.topk(hidden, 10)[0], head.log_probs(hidden).topk(10)[0], rtol=1e-4, atol=1e-4)
    by_search = median_ms(lambda hidden: head.topk(hidden, 10), contexts)
    weight, bias = network.model.head.parameters()
    peers = {
        "the tree's log_probs": head.log_probs,
        "a softmax's logits": lambda hidden: torch.nn.functional.linear(hidden, weight, bias),
    }
    for name, scores in peers.items():
        dense = median_ms(lambda hidden: torch.topk(scores(hidden), 10), contexts[:50])  # noqa: B023
        report(f"topk(10), beside torch.topk on {name}", by_search, dense)

    report(f"scoring {len(lines):,} lines", median_ms(tree.score, [lines] * 3), median_ms(models[1].score, [lines]))

    large, hidden, target = random_softmax(512, np.ones(10**6)), torch.randn(2048, 512), torch.randint(10**6, (2048,))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_mb("VmRSS")
    large.log_prob(hidden, target)
    print(f"exact scores of 2,048 tokens under a million rows of 512 add {resident_mb('VmHWM') - before:,.0f} MB")


if __name__ == "__main__":
    main()
