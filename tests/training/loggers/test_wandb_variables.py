"""W&B's own variables, read back from the real client's offline runs."""

from pathlib import Path

import pytest
import wandb

from lmtrain import load_config
from lmtrain.training import WandbLogger

VARIABLES = {"PROJECT": "birds", "NAME": "wren", "TAGS": "a,b", "RUN_ID": "given", "RUN_GROUP": "g", "ENTITY": "lab"}


@pytest.fixture
def start(monkeypatch):
    """Starts and ends a run as a new process would, and returns its settings."""

    def started(*keys, **variables):
        for name, value in (VARIABLES | variables).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        wandb.teardown()  # it reads the variables once
        logger = WandbLogger(load_config(None, ["run.dir=run", "wandb.mode=offline", *keys]))
        logger.log_hyperparams()
        settings = wandb.run.settings
        logger.finish()
        return settings

    return started


def labels(settings):
    return settings.project, settings.run_name, settings.run_tags, settings.run_group, settings.entity, settings.run_id


def test_variables_apply_where_no_key_is_set_and_a_resumed_run_keeps_its_id(start):
    Path("scratch").mkdir()
    first = start(DIR="scratch", INIT_TIMEOUT="200")
    assert labels(first) == ("birds", "wren", ("hsm", "lstm", "a", "b"), "g", "lab", "given")
    assert first.init_timeout == 200
    assert list(Path("scratch/wandb").glob("offline-run-*-given"))

    keys = ["wandb.project=fish", "wandb.name=pike", "wandb.tags=[c]", "wandb.group=h", "wandb.entity=team"]
    assert labels(start(*keys, RUN_ID="other")) == ("fish", "pike", ("hsm", "lstm", "c"), "h", "team", "given")


def test_an_id_that_wandb_refuses_does_not_stay_with_the_folder(start):
    with pytest.raises(ValueError, match="W&B did not start"):
        start(RUN_ID="a/b")
    assert start(RUN_ID="good").run_id == "good"
