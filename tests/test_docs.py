"""What the docs tell people to type is accepted, and their links lead somewhere."""

import importlib.util
import re
import shlex
import subprocess
import sys

import pytest
from toy import ROOT

import lmtrain
from lmtrain.cli import parse
from lmtrain.config.loader import load_config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_commands_parse_and_their_configs_load(monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    commands = [parse(shlex.split(line, comments=True)[1:]) for line in lines if line.startswith("lmtrain ")]
    configs = [load_config(args.config, args.overrides) for args in commands if getattr(args, "config", None)]
    assert len(commands) > 25 and len(configs) > 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_scripts_exist(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    for script in re.findall(r"\bscripts/[\w.]+\w", page.read_text()):
        assert (ROOT / script).exists(), script
    for module in re.findall(r"python -m (lmtrain[\w.]+)", page.read_text()):
        assert importlib.util.find_spec(module), module


def test_python_examples_run():
    code = "\n".join(blocks(ROOT / "docs/python.md", "python"))
    code += "\nprint(build_head('low_rank', 64, counts, rank=2).log_prob(hidden, target).shape)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "torch.Size([8, 20])\n"


def test_lightning_examples_run(texts, capsys):
    exec("\n".join(blocks(ROOT / "docs/lightning.md", "python")), {})
    assert 1 < float(capsys.readouterr().out.split()[-1]) < 62 and lmtrain.load("runs/quickstart").score(["a0"])[0] < 0
