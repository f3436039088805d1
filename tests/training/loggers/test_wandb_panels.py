"""What W&B's panels need, and the workspace that holds them, as the real clients send it to a stand-in server."""

import json
from pathlib import Path

import pytest
import wandb
from stand_in_wandb import KEY, StandInWandb
from toy import TINY

from lmtrain import load_config
from lmtrain.config.request import read_request
from lmtrain.inference.evaluation import _BAND_ENDS
from lmtrain.storage.metrics import read_rows
from lmtrain.training.fit import fit
from lmtrain.training.loggers import wandb_logger, wandb_workspace

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic V1 style")  # in wandb-workspaces


@pytest.fixture
def server(monkeypatch):
    stand_in = StandInWandb()
    monkeypatch.delenv("WANDB_MODE")
    folders = {f"WANDB_{name}_DIR": Path(name).resolve() for name in ("CONFIG", "DATA", "CACHE")}
    variables = {"WANDB_BASE_URL": stand_in.url, "WANDB_API_KEY": KEY, "NETRC": Path("netrc").resolve()}
    for name, value in (folders | variables).items():
        monkeypatch.setenv(name, str(value))
    yield stand_in
    wandb.teardown()
    stand_in.close()


def test_sizes_and_samples_arrive_and_a_finished_run_goes_on_without_losing_a_row(server, texts):
    keys = [*TINY, "wandb.mode=online", "head.name=softmax", "head.tie=true", "encoder.layers=1"]
    for steps in (5, 10):
        outcome = fit(read_request(None, [*keys, f"trainer.max_steps={steps}"]))
    rows = read_rows(Path("run"))
    assert server.history() == rows and server.exits == [0, 0]

    words = len(json.loads(Path("run/vocab.json").read_text())["words"])
    assert server.config["size"]["value"] == {
        "parameters": json.loads(Path("run/run.json").read_text())["parameters"],
        "input_parameters": words * 16,
        "encoder_parameters": 4 * 16 * (16 + 16 + 2),
        "head_parameters": words,
        "copying_parameters": 0,
        "vocabulary": words,
        "text_tokens": len(Path("train.txt").read_text().split()) + 400,
        "flops_per_token": rows[-1]["flops"] / rows[-1]["tokens"],
    }
    (run,) = server.runs.values()
    table = json.loads(server.files[json.loads(run["wandb-summary.json"][-1])["samples"]["path"]])
    assert outcome.samples and table == {"columns": ["text"], "data": [[text] for text in outcome.samples]}
    assert server.artifacts[-1].endswith("-samples")


def test_samples_do_not_wait_long_for_a_silent_server(server, monkeypatch, capfd):
    monkeypatch.setattr(wandb_logger, "_SAMPLES_SECONDS", 0.2)
    logger = wandb_logger.WandbLogger(load_config(None, ["run.dir=run", "wandb.mode=online"]))
    logger.log_hyperparams()
    server.answers.clear()
    logger.log_samples(["a b"])
    assert "did not take the samples within" in capfd.readouterr().err
    server.answers.set()
    logger.finish()
    assert server.exits == [0]


def test_workspace_plots_perplexity_against_each_cost_and_by_frequency_over_seeds(server, capsys):
    assert wandb_workspace.main(["birds"]) == 0
    assert capsys.readouterr().out.startswith(f"{server.url}/team/birds?nw=")
    (view,) = server.views
    assert (view["projectName"], view["displayName"]) == ("birds", "Comparing heads")
    spec = json.loads(view["spec"])["section"]
    assert spec["runSets"][0]["grouping"] == [{"section": "run", "name": "group"}]
    sections = spec["panelBankConfig"]["sections"]
    costs, (bars, *bands), (sizes, _) = ([panel["config"] for panel in section["panels"]] for section in sections)
    assert [panel["xAxis"] for panel in costs] == ["tokens", "seconds", "flops"]
    assert all(
        (each["metrics"], each["groupAgg"], each["groupArea"]) == (["val/ppl"], "mean", "stddev") for each in costs
    )
    assert [panel["metrics"] for panel in bands] == [[f"val/ppl_rank_{band}"] for band in _BAND_ENDS.values()]
    assert bars["metrics"] == [f"best/ppl_rank_{band}" for band in _BAND_ENDS.values()]
    assert (sizes["xAxis"], sizes["yAxis"]) == ("config:size.value.parameters", "summary:best/ppl")


def test_workspace_is_refused_in_one_line(server, monkeypatch, capsys):
    for path, message in {"a/b/c": "neither PROJECT nor", "others/birds": "permission denied"}.items():
        assert wandb_workspace.main([path]) == 2 and message in capsys.readouterr().err
    monkeypatch.delenv("WANDB_API_KEY")
    wandb.teardown()
    assert wandb_workspace.main([]) == 2 and "needs a key" in capsys.readouterr().err
    assert not server.views
