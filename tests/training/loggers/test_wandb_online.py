"""The real W&B client against a stand-in server. Whatever happens to either, the run loses nothing."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import wandb
from lightning.pytorch.callbacks import LambdaCallback
from stand_in_wandb import KEY, StandInWandb
from toy import COMMAND, TINY, assert_same_run, process_tree, run_process, wait_until

from lmtrain.config.request import read_request
from lmtrain.storage.checkpoint import checkpoints_in
from lmtrain.storage.metrics import read_rows
from lmtrain.training.fit import fit as fit_config

SETTINGS = ["wandb.mode=auto", "trainer.max_steps=60", "trainer.val_every_steps=20", "checkpoint.every_steps=10"]
PAUSE = """
import os, time
from lightning.pytorch import Callback
from lmtrain.training.loggers import wandb_logger

wandb_logger._CONNECT_SECONDS, wandb_logger._FINISH_SECONDS = float(os.environ["CONNECT"]), float(os.environ["FINISH"])

class Pause(Callback):
    def on_train_batch_end(self, trainer, *_):
        while os.path.exists(f"pause-{trainer.global_step}"):
            open("paused", "w").close()
            time.sleep(0.01)
"""


@pytest.fixture
def server(texts, monkeypatch):
    stand_in = StandInWandb()
    Path("pause.py").write_text(PAUSE)
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    variables = {"NETRC": Path("netrc").resolve(), "WANDB_CONFIG_DIR": Path("config").resolve(), "PYTHONSAFEPATH": ""}
    variables |= {"WANDB_BASE_URL": stand_in.url, "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": 0.05}
    variables |= {"WANDB_DATA_DIR": Path("staged").resolve(), "WANDB_CACHE_DIR": Path("artifacts").resolve()}
    for name, value in (variables | {"CONNECT": 60, "FINISH": 60}).items():
        monkeypatch.setenv(name, str(value))
    yield stand_in
    stand_in.close()


@contextmanager
def paused_at(step):
    """A run that waits at `step`, and goes on when the block ends."""
    (hold := Path(f"pause-{step}")).touch()
    command = [*COMMAND, "fit", *TINY, *SETTINGS, "trainer.callbacks=pause.Pause"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as job:
        try:
            wait_until(Path("paused").exists, job)
            yield job
            hold.unlink()
            job.error = job.communicate(timeout=200)[1]
            Path("paused").unlink()
        finally:
            job.kill()


def untimed(rows):
    timed = ("seconds", "train/tokens_per_s", "train/wall_tokens_per_s", "train/peak_memory_mb", "time/")
    return [{key: value for key, value in row.items() if not key.startswith(timed)} for row in rows]


def test_server_gets_each_row_once_through_kills_and_its_own_absence(server, fit, monkeypatch):
    refused = run_process("fit", *TINY, "wandb.mode=online", stdin=subprocess.DEVNULL)
    assert refused.returncode == 2 and "needs a key" in refused.stderr
    subprocess.run([sys.executable, "-m", "wandb", "login", "--host", server.url, KEY], check=True)
    assert server.url in Path("config/settings").read_text()

    with paused_at(17) as job:  # the server is ahead of the checkpoint of step 10
        wait_until(lambda: len(server.history()) == 3 and checkpoints_in(Path("run")), job)
        for pid in process_tree(job.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    with paused_at(27) as job:  # as SLURM does it
        assert len(process_tree(job.pid)) > 1
        for pid in process_tree(job.pid):
            with suppress(ProcessLookupError):  # a child may end with its parent
                os.kill(pid, signal.SIGTERM)
    assert job.returncode == 128 + signal.SIGTERM and "saved at step 27" in job.error, job.error
    assert "Traceback" not in job.error, job.error

    with paused_at(33) as job:  # wandb-core dies alone
        os.kill(process_tree(job.pid)[1], signal.SIGKILL)
        Path("pause-45").touch()
        Path("pause-33").rename("pause-0")
        wait_until(lambda: read_rows(Path("run"))[-1]["step"] >= 40, job)
        job.terminate()
        Path("pause-45").rename("pause-33")
    assert "W&B has stopped logging" in job.error and "saved at step" in job.error, job.error
    assert "Traceback" not in job.error, job.error

    monkeypatch.setenv("FINISH", "1")
    with paused_at(50) as job:  # the server stops answering, and the job is pre-empted
        server.answers.clear()
        job.send_signal(signal.SIGUSR1)
    assert job.returncode == 128 + signal.SIGUSR1 and "saved at step 50" in job.error, job.error

    monkeypatch.setenv("CONNECT", "1")
    with paused_at(53) as job:  # it is still away at the restart
        job.send_signal(signal.SIGUSR1)
    assert "so this run logs offline" in job.error and "saved at step 53" in job.error, job.error

    server.answers.set()
    assert run_process("fit", *TINY, *SETTINGS, "trainer.callbacks=[]").returncode == 0
    fit(*SETTINGS, "wandb.mode=disabled", "run.dir=unbroken")
    assert_same_run("run", "unbroken")
    assert list(server.runs) == [Path("run/wandb-id").read_text()] and server.exits[-1] == 0
    assert untimed(server.history()) == untimed(read_rows(Path("unbroken")))


def test_offline_parts_sync_into_one_run_and_a_preempted_part_says_so(server, monkeypatch):
    def interrupt(trainer, *_):
        if number := {7: signal.SIGTERM, 12: signal.SIGINT}.get(trainer.global_step):
            time.sleep(1)  # an offline folder is named by the second
            signal.raise_signal(number)

    monkeypatch.setenv("WANDB_API_KEY", KEY)
    config = read_request(None, [*TINY, "wandb.mode=offline", "trainer.max_steps=20"])
    for _ in range(3):
        fit_config(config, [LambdaCallback(on_train_batch_end=interrupt)])
    wandb.teardown()  # waits until the last part is written
    parts = sorted(Path("run/wandb").glob("offline-run-*"))
    assert len(parts) == 3
    for batch in (parts[:1], parts[1:]):
        subprocess.run([sys.executable, "-m", "wandb", "sync", *batch], check=True, stdin=subprocess.DEVNULL)
    assert server.history() == read_rows(Path("run"))
    assert server.exits == [128 + signal.SIGTERM, 128 + signal.SIGINT, 0]
    assert server.preempted == [Path("run/wandb-id").read_text()]


def test_preempted_sweep_trial_is_handed_back(server, monkeypatch):
    for name, value in {"WANDB_API_KEY": KEY, "WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial"}.items():
        monkeypatch.setenv(name, value)
    interrupt = LambdaCallback(on_train_batch_end=lambda *_: signal.raise_signal(signal.SIGUSR1))
    fit_config(read_request(None, [*TINY, "wandb.mode=online"]), [interrupt])
    wandb.teardown()
    assert (server.preempted, server.exits) == (["trial"], [128 + signal.SIGUSR1])


def test_doctor_asks_the_server_about_the_key(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    result = run_process("doctor")
    assert result.returncode == 0 and "online: the server takes the key" in result.stdout, result.stdout
