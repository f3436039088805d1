"""The real `datasets` client against a stand-in Hub. It reads its endpoint on import, hence the processes."""

import os
import socket

from stand_in_hub import serve, wikitext_files
from toy import ROOT, assert_same_run, metrics, run_process, toy_text

CONFIG = ["--config", ROOT / "configs/wt103_hsm.yaml"]
SMALL = ["data.batch_size=4", "data.seq_len=8", "encoder.dim=16", "encoder.projection=8", "wandb.mode=disabled"]
SPLITS = {"train": toy_text(500), "validation": "\n = Title = \n\n" + toy_text(30, 1), "test": "a0 b0\n\nc0 nowhere\n"}


def hub_at(endpoint):
    return {"env": os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": "hf", "HF_HUB_OFFLINE": "0"}}


def test_wikitext_config_trains_and_then_resumes_without_the_hub(cli):
    with serve("Salesforce/wikitext", wikitext_files("wikitext-103-v1", SPLITS)) as endpoint:
        first = run_process("fit", *CONFIG, *SMALL, "trainer.max_steps=3", **hub_at(endpoint))
        assert first.returncode == 0, first.stderr
        assert f"{len(SPLITS['train'].split()) + 500:,} training tokens" in first.stderr
        assert f"on {len(SPLITS['validation'].split()) + 33} tokens (3 unknown;" in first.stdout
        test = run_process("eval", "runs/wt103_hsm", "--split", "test", "--json", **hub_at(endpoint))
        assert test.stdout.startswith('{"tokens": 7, "oov": 1,'), test.stderr
    second = run_process("fit", *CONFIG, *SMALL, "trainer.max_steps=5", **hub_at(endpoint))
    assert list(metrics("runs/wt103_hsm", "val/ppl")) == [3, 5], second.stderr


def test_wrong_column_lists_the_real_ones_and_a_lone_train_split_is_enough():
    with serve("Salesforce/wikitext", wikitext_files("wikitext-103-v1", {"train": SPLITS["train"]})) as endpoint:
        wrong = run_process("prepare", *CONFIG, *SMALL, "data.column=body", **hub_at(endpoint))
        right = run_process("prepare", *CONFIG, *SMALL, **hub_at(endpoint))
    assert wrong.returncode == 2 and "'body'. Choose from: text" in wrong.stderr and "Traceback" not in wrong.stderr
    assert right.returncode == 0 and "held out" in right.stdout


def test_unreachable_hub_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = run_process("fit", *CONFIG, **hub_at(endpoint))
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert f"cannot read Salesforce/wikitext from the Hub at {endpoint}" in result.stderr
    assert not os.path.exists("runs")


def test_streamed_run_resumes_exactly_in_mid_shard_after_the_dataset_has_changed_and_the_hub_has_failed():
    streamed = ["fit", *CONFIG, *SMALL, "data.streaming=true", "data.shuffle_tokens=100"]
    first, later = (wikitext_files("wikitext-103-v1", SPLITS | {"train": toy_text(500, seed)}) for seed in (0, 9))
    outage = [True]

    def fails(path):
        return "/api/datasets/" in path and bool(outage) and outage.pop()

    for steps, folder, commits in [(90, "unbroken", [first]), (30, "run", [first]), (90, "run", [first, later])]:
        with serve("Salesforce/wikitext", *commits, fails=fails) as endpoint:
            result = run_process(*streamed, f"trainer.max_steps={steps}", f"run.dir={folder}", **hub_at(endpoint))
        assert result.returncode == 0, result.stderr
        assert ("Trying again" in result.stderr) == (folder == "unbroken")
    assert_same_run("run", "unbroken")
