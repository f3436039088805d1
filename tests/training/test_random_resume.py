"""Seeded random runs are stopped, resumed on the same or another number of ranks, and compared with unbroken ones."""

import os
import random
from dataclasses import fields
from typing import NamedTuple

import pytest
from on_ranks import on_ranks
from toy import TINY, assert_same_run, metrics, toy_text

from lmtrain.cli import main
from lmtrain.config.components import HEADS
from lmtrain.heads import head_names
from lmtrain.heads.softmax import FlatHead
from lmtrain.storage.checkpoint import checkpoints_in

pytestmark = pytest.mark.xdist_group("random-resume")

# A larger eps, since Adam turns a gradient that is only rounding error into a full step.
BASE = ["fit", *TINY, "optim.eps=1e-4", "optim.clip=0.3", "trainer.log_every_steps=1"]
WORLDS = [(2, 2), (2, 2), (3, 3), (1, 1), (1, 2), (1, 3), (2, 1), (2, 3), (3, 1)]  # ranks start once, fewest first


class Case(NamedTuple):
    name: str
    settings: list[str]
    stop: int
    worlds: tuple[int, int]
    placements: tuple[list[str], list[str]]  # before and after the stop

    @property
    def is_exact(self):
        return self.worlds[0] == self.worlds[1] and self.placements[0] == self.placements[1]

    def job(self, part):
        placement = self.placements[part == "resumed"]
        folder = f"{self.name}-unbroken" if part == "unbroken" else self.name
        limit = f"trainer.max_steps={self.stop if part == 'stopped' else 'null'}"
        return [*BASE, *self.settings, *placement, "trainer.max_epochs=1", limit, f"run.dir={folder}"]


def random_case(seed):
    """Each head comes in turn, and is sharded in its first case."""
    draw, head = random.Random(seed), head_names()[seed % len(head_names())]
    options, settings = {field.name for field in fields(HEADS.options(head, {}))}, [f"head.name={head}"]
    is_first = seed < len(head_names())

    def maybe(*choices, chance=0.5):
        settings.extend([draw.choice(choices)] * (draw.random() < chance))

    def placement():
        shards_head, shards_input = is_first or draw.random() < 0.5, draw.random() < 0.5
        return [f"trainer.shard_head={shards_head}", f"trainer.shard_embeddings={shards_input}"]

    worlds, before = draw.choice([pair for pair in WORLDS if pair[0] > 1 or not is_first]), placement()
    maybe("head.tie=true", chance=0.5 * (head == "hsm" or issubclass(HEADS.component(head), FlatHead)))
    maybe("head.maxent_order=2", "head.maxent_order=3", chance=0.5 * ("maxent_order" in options))
    maybe("head.tree=learned_classes", "head.tree=learned_binary", "head.arity=3", chance=0.7 * ("tree" in options))
    maybe("head.negatives=8", chance="negatives" in options)
    maybe("head.cutoffs=[8,30,58]", chance="cutoffs" in options)
    maybe("head.sparse=false", chance=0.2)
    maybe("data.streaming=true", chance=0.3)
    maybe("trainer.accumulate_grad_batches=2", "trainer.accumulate_grad_batches=3")
    maybe("optim.rowwise=true", "optim.beta1=0")
    case = Case(f"{seed}-{head}", settings, draw.randint(1, 2), worlds, (before, draw.choice([before, placement()])))
    maybe("encoder.dropout=0.3", chance=case.is_exact)
    return case


SHARDED_MAXENT = ["head.name=distributed_importance", "head.maxent_order=2", "head.negatives=8"]
CASES = [
    *map(random_case, range(int(os.environ.get("LMTRAIN_RESUME_CASES", 10)))),
    Case("sharded-maxent", SHARDED_MAXENT, 2, (2, 2), ([], [])),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    (folder / "train.txt").write_text(toy_text(40))
    (folder / "valid.txt").write_text(toy_text(10, seed=1))

    def jobs(world):
        unbroken = [case.job("unbroken") for case in CASES if (case.worlds[0] if case.is_exact else 1) == world]
        return [*unbroken, *(case.job("stopped") for case in CASES if case.worlds[0] == world)]

    def resumed(world):
        return [case.job("resumed") for case in CASES if case.worlds[1] == world]

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("LMTRAIN_CACHE", "cache")
        assert all(main(job) == 0 for job in jobs(1))
        for world in (2, 3):
            on_ranks(world, [*jobs(world), *resumed(world)])
        assert all(main(job) == 0 for job in resumed(1))
    return folder


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_resumed_run_ends_as_the_unbroken_one(runs, case):
    resumed, unbroken = runs / case.name, runs / f"{case.name}-unbroken"
    assert case.stop in metrics(resumed, "val/ppl") and max(checkpoints_in(resumed)) > case.stop
    assert max(metrics(resumed, "tokens").values()) == max(metrics(unbroken, "tokens").values())
    if case.is_exact:
        assert_same_run(resumed, unbroken)
    elif "data.streaming=true" not in case.settings:  # a stream's batches depend on the number of ranks
        assert_same_run(resumed, unbroken, rtol=1e-3, atol=2e-5)
        (*_, found), (*_, expected) = (metrics(run, "val/ppl").values() for run in (resumed, unbroken))
        assert found == pytest.approx(expected, rel=1e-4)
