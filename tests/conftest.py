import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side; those about threads ask for more
os.environ.setdefault("NUMBA_NUM_THREADS", "3")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")

import gc
import json
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from toy import TINY, last_files, toy_text

from lmtrain.cli import main
from lmtrain.runtime.arithmetic import true_float32

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if sys.platform == "linux":
    import fork_server

    subprocess.Popen = fork_server.Popen


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with one at the end."""
    items.sort(
        key=lambda item: item.path.parent.name != "tests" and not {"training", "device"} & {*item.path.parts[-3:]}
    )


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all of torch and Lightning


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LMTRAIN_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()  # or later tests would inherit its settings and its service


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    """Runs a command in this process, and checks its exit status."""

    def run(*args, status=0, as_typed=False):
        capfd.readouterr()
        result = Result(main(list(args) if as_typed else last_files(args)), *capfd.readouterr())
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture
def texts():
    Path("train.txt").write_text(toy_text(400, seed=0))
    Path("valid.txt").write_text(toy_text(40, seed=1))


@pytest.fixture
def fit(cli, texts):
    """`lmtrain fit` of a tiny model on train.txt, into the folder `run`."""
    return lambda *overrides, status=0: cli("fit", *TINY, *overrides, status=status)


@pytest.fixture
def corpora():
    if "LMTRAIN_DATA" not in os.environ:
        pytest.skip("LMTRAIN_DATA is not set")
    return Path(os.environ["LMTRAIN_DATA"])


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    with true_float32():  # cuDNN's default is TF32, which no reference matches
        yield torch.device(request.param)
