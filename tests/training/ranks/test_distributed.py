"""With dropout off, a run is the same on any number of ranks."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from on_ranks import on_ranks
from toy import COMMAND, ROOT, TINY, assert_same_run, metrics, newest, run_process, toy_text

from lmtrain.cli import main
from lmtrain.runtime.files import checksum
from lmtrain.storage.checkpoint import checkpoints_in

shares_runs = pytest.mark.xdist_group("ranks")  # so that only one worker makes them

# A larger eps, since Adam turns a gradient that is only rounding error into a full step.
BASE = ["fit", *TINY, "trainer.max_steps=6", "trainer.log_every_steps=1", "optim.eps=1e-4", "optim.clip=0.3"]
SHARDED = ["head.name=distributed_importance", "trainer.shard_embeddings=true"]
CASES = {
    **{name: [f"head.name={name}"] for name in ("hsm", "distributed_importance", "shortlist")},
    **{name: [f"encoder.name={name}"] for name in ("cbow", "gru")},
    "transformer": ["encoder.name=transformer", "encoder.layers=1", "data.seq_len=128"],
    "maxent": ["head.maxent_order=3", "head.maxent_size=2000"],
    "sharded-maxent": [*SHARDED, "head.maxent_order=2", "head.negatives=8", "optim.beta1=0"],
    "sharded": [*SHARDED, "optim.rowwise=true", "trainer.accumulate_grad_batches=2"],
    "sharded-tied": ["head.name=distributed_importance", "head.tie=true"],
    "tied-tree": ["head.tie=true", "input.name=features"],
    "sharded-tied-tree": ["head.tie=true", "input.name=features", "trainer.shard_head=true"],
    "recipe": [
        *("input.name=features", "input.character_order=3", "input.classes=4", "trainer.shard_embeddings=true"),
        *("head.copy_window=12", "optim.name=muon"),
        "optim.muon_lr=0.002",  # Muon magnifies rounding error in a gradient's weakest directions 500 times
    ],
    "ranking-copy": ["head.name=ranking", "trainer.shard_head=true", "head.copy_window=1"],
    "bands": [
        *("input.name=adaptive", "head.name=adaptive", "head.tie=true", "trainer.shard_head=true"),
        *("optim.name=sgd", "optim.momentum=0.9", "data.batch_size=2", "head.copy_window=5"),
    ],
    # With three ranks, one has no rows of the smallest matrices.
    "fsdp": [
        *(*SHARDED, "trainer.shard_encoder=true", "trainer.accumulate_grad_batches=2", "encoder.name=transformer"),
        *("encoder.layers=2", "encoder.dim=4", "encoder.heads=1", "encoder.checkpointing=true", "data.seq_len=128"),
    ],
    "tied": ["head.name=softmax", "head.tie=true"],
    "sentences": [*SHARDED, "data.mode=sentences", "data.batch_size=2"],
    # With three ranks, one has only padding, and the others often miss a cluster.
    "padding": ["head.name=adaptive", "head.cutoffs=[8,30,55]", "data.batch_size=2", "data.seq_len=3"],
    "padding-tree": ["head.tree=learned_classes", "data.batch_size=2", "trainer.shard_embeddings=true"],
}
ON_TWO = ["hsm", "sharded", "recipe", "fsdp"]
NOISY = [*SHARDED, "encoder.dropout=0.3", "encoder.layers=2"]
CLOSE = {"rtol": 1e-3, "atol": 2e-5}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "train.txt").write_text(toy_text(400))
    (folder / "valid.txt").write_text(toy_text(500, seed=1))  # two segments, so one of three ranks gets none

    def job(case, world, *overrides):
        return [*BASE, *CASES.get(case, []), f"run.dir={case}-{world}", *overrides]

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("LMTRAIN_CACHE", "cache")
        assert all(main(job(case, 1)) == 0 for case in CASES)
        assert main(job("sharded", "1-then-3", "trainer.max_steps=3")) == 0
        assert main(job("recipe", "1-then-3", "trainer.max_steps=3")) == 0
        halves = [job("sharded", f"2-then-{world}", "trainer.max_steps=3") for world in (1, 3)]
        halves += [job("fsdp", f"2-then-{world}", "trainer.max_steps=3") for world in (1, 3)]
        halves += [
            job("fsdp", "2-then-ddp", "trainer.max_steps=3"),
            job("fsdp", "2-then-ddp", "trainer.shard_encoder=false"),
        ]
        assert main(job("fsdp", "1-then-3", "trainer.max_steps=3")) == 0
        used = on_ranks(2, [*(job(case, 2) for case in ON_TWO), *halves])
        assert main(job("sharded", "2-then-1")) == main(job("fsdp", "2-then-1")) == 0
    resumed = [
        job("recipe", "1-then-3"),
        job("sharded", "2-then-3"),
        job("sharded", "1-then-3"),
        job("fsdp", "2-then-3"),
        job("fsdp", "1-then-3"),
        job("noisy", "unbroken", *NOISY),
    ]
    resumed += [job("noisy", "resumed", *NOISY, f"trainer.max_steps={steps}") for steps in (3, 6)]
    checks = [
        "rank_checks:sharded_head_matches_the_whole_one",
        "rank_checks:sharded_table_starts_as_its_part_of_the_whole",
    ]
    used |= on_ranks(3, [*checks, *(job(case, 3) for case in CASES), *resumed], folder)
    assert used >= {"allreduce_", "allgather_", "alltoall_base_", "broadcast_"}  # so the watch did see them
    return folder


def assert_same_history(a, b):
    assert_same_run(a, b, **CLOSE)
    assert metrics(a, "tokens") == metrics(b, "tokens")
    assert metrics(a, "train/loss") == pytest.approx(metrics(b, "train/loss"), rel=1e-4)
    assert metrics(a, "val/ppl")[6] == pytest.approx(metrics(b, "val/ppl")[6], rel=1e-4)


@pytest.mark.parametrize(("case", "world"), [*((case, 2) for case in ON_TWO), *((case, 3) for case in CASES)])
@shares_runs
def test_ranks_give_one_process_its_losses_and_weights(runs, case, world):
    assert_same_history(runs / f"{case}-1", runs / f"{case}-{world}")


@pytest.mark.parametrize("worlds", ["2-then-1", "2-then-3", "1-then-3"])
@shares_runs
def test_run_continues_on_another_number_of_ranks(runs, worlds):
    assert_same_history(runs / "sharded-1", runs / f"sharded-{worlds}")


@pytest.mark.parametrize("worlds", ["2-then-1", "2-then-3", "1-then-3", "2-then-ddp"])
@shares_runs
def test_a_sharded_encoder_continues_on_any_number_of_ranks_or_unsharded(runs, worlds):
    assert_same_history(runs / "fsdp-1", runs / f"fsdp-{worlds}")


@shares_runs
def test_a_sharded_encoder_is_saved_in_parts_and_exports_as_any_other(runs, cli, texts):
    saved = newest(runs / "fsdp-3")
    assert saved.moments["encoder.blocks.0.qkv.weight"]["exp_avg"]["world"] == 3
    cli("export", runs / "fsdp-3", "--out", "export")
    assert cli("eval", "export", "--data", runs / "valid.txt", "--json").json["ppl"] == pytest.approx(
        metrics(runs / "fsdp-1", "val/ppl")[6], rel=1e-4
    )
    cli(*BASE, *CASES["fsdp"], f"run.init_from={runs / 'fsdp-3'}", "trainer.max_steps=1")


@shares_runs
def test_copying_and_features_continue_on_another_number_of_ranks(runs):
    assert_same_history(runs / "recipe-1", runs / "recipe-1-then-3")


@shares_runs
def test_resuming_on_three_ranks_is_bit_identical(runs):
    assert_same_run(runs / "noisy-unbroken", runs / "noisy-resumed")


@shares_runs
def test_shards_evaluate_in_one_process_and_are_checked(runs, cli):
    shutil.copytree(runs / "sharded-2-then-3", "run", symlinks=True)
    scores = cli("eval", "run/best.ckpt", "--json").json
    assert scores["tokens"] == len(toy_text(500, seed=1).split()) + 500
    assert scores["ppl"] == pytest.approx(metrics("run", "val/ppl")[6], rel=1e-5)
    Path("run/step-00000006.shards/__1_0.distcp").write_bytes(b"")
    assert newest("run").path.name == "step-00000003.ckpt"


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@shares_runs
def test_shard_index_never_runs_code(runs, cli):
    shutil.copytree(runs / "sharded-2", "run")
    index, path = Path("run/step-00000006.shards/.metadata"), "run/step-00000006.ckpt"
    index.write_bytes(pickle.dumps(Payload()))
    stored = torch.load(path, weights_only=True)
    stored["shards"][".metadata"] = checksum(index)
    torch.save(stored, path)
    assert "mkdir" in cli("eval", "run", status=2).err
    assert not Path("ran").exists()


def test_signal_to_one_rank_stops_all_and_requeues_then_a_full_disk_loses_nothing(texts):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> asked\necho JobState=RUNNING\n')
    Path("scontrol").chmod(0o755)
    env = os.environ | {"SLURM_JOB_ID": "77", "PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    arguments = ["fit", *TINY, *SHARDED, "trainer.devices=2", "trainer.max_steps=9999", "checkpoint.every_steps=5"]
    with subprocess.Popen([*COMMAND, *arguments], env=env, stderr=subprocess.PIPE, text=True) as launcher:
        while launcher.poll() is None and not checkpoints_in(Path("run")):
            time.sleep(0.02)
        second_rank = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()[-1]
        os.kill(int(second_rank), signal.SIGUSR1)
        error = launcher.communicate(timeout=300)[1]
    step = max(checkpoints_in(Path("run")))
    assert launcher.returncode == 128 + signal.SIGUSR1 and f"stopped by SIGUSR1 and saved at step {step}." in error
    assert Path("asked").read_text().splitlines()[1:] == ["requeue 77"]

    # Once the run has started, the second rank's next shard file turns into a device that is always full.
    coming, written = Path(f"run/step-{step + 30:08d}.shards"), Path("run/config.yaml").stat().st_mtime_ns
    arguments += [f"trainer.max_steps={step + 30}", "checkpoint.every_steps=null", "trainer.val_every_steps=9999"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as launcher:
        while launcher.poll() is None and Path("run/config.yaml").stat().st_mtime_ns == written:
            time.sleep(0.002)
        coming.mkdir()
        (coming / "__1_0.distcp").symlink_to("/dev/full")
        error = launcher.communicate(timeout=300)[1]
    assert launcher.returncode == 1 and "No space left" in error and "Traceback" not in error, error
    assert f"last good checkpoint is run/step-{step:08d}.ckpt" in error and newest("run").run.progress.step == step


def test_collectives_are_the_same_in_every_step_and_an_overflow_changes_nothing(texts):
    on_ranks(2, ["rank_checks:every_step_has_the_same_collectives", "rank_checks:overflowing_steps_are_taken_again"])


def test_mistakes_are_reported_once(texts, cli, monkeypatch):
    result = run_process("fit", *TINY, "trainer.devices=2", "data.train=missing.txt")
    assert result.returncode == 2 and result.stderr.count("missing.txt") == 1 and "Traceback" not in result.stderr
    assert "needs srun, torchrun, or" in cli("fit", *TINY, "trainer.num_nodes=2", status=2).err
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert "4 processes were started" in cli("fit", *TINY, status=2).err


@pytest.mark.parametrize(("mode", "tables"), [("streaming", "sharded")])
def test_killed_run_ends_bit_identical(mode, tables):
    command = [
        sys.executable,
        ROOT / "benchmarks/kill_and_resume.py",
        "--kills",
        "2",
        "--mode",
        mode,
        "--tables",
        tables,
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=800)
    assert result.returncode == 0 and "2 kills" in result.stdout, result.stdout + result.stderr
