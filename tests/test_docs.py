"""What the docs tell people to type is accepted, and their links lead somewhere."""

import importlib.util
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
from toy import ROOT, TINY, newest, run_process, toy_text

from lmtrain.cli.dispatch import parse
from lmtrain.cli.multirun.grid import read_trials
from lmtrain.config.loader import load_config
from lmtrain.config.schema import SECTIONS

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]
PRETRAINING = ROOT / "docs/pretraining.md"  # its commands need the page's own config, and are run


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def examples(*headings):
    """The code under these headings of the Python page."""
    sections = dict(section.split("\n", 1) for section in (ROOT / "docs/python.md").read_text().split("\n## "))
    return "\n".join(block for heading in headings for block in blocks(sections[heading], "python"))


def configs_of(args):
    if getattr(args, "multirun", False):
        return read_trials(args.config, [*args.overrides, "run.dir=runs/not-begun"])
    return load_config(args.config, args.overrides)


def test_the_reference_is_current():
    written = subprocess.check_output([sys.executable, "-X", "utf8", ROOT / "scripts/make_reference.py"])
    assert (ROOT / "docs/reference.md").read_bytes() == written, "run scripts/make_reference.py > docs/reference.md"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*\]\(docs/(\w+\.md)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == [page.name for page in MANUAL]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_keys_exist(page):
    known = set(re.findall(r"^\| `(\w+\.\w+)`", (ROOT / "docs/reference.md").read_text(), re.MULTILINE))
    named = set(re.findall(rf"`((?:{'|'.join(SECTIONS)})\.\w+)[`= ]", page.read_text()))
    files = {"head.onnx", "optim.py", "run.json", "vocab.json"}
    assert named - files <= known


def test_commands_parse_and_their_configs_load(monkeypatch):
    monkeypatch.chdir(ROOT)
    scripts = [block for page in PAGES if page != PRETRAINING for block in blocks(page.read_text(), "sh")]
    lines = "\n".join(scripts).replace("\\\n", "").splitlines()
    commands = [parse(shlex.split(line, comments=True)[1:]) for line in lines if line.startswith("lmtrain ")]
    configs = [configs_of(args) for args in commands if getattr(args, "config", None)]
    assert len(commands) > 25 and len(configs) > 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_scripts_exist(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    for script in re.findall(r"\b(?:scripts|benchmarks|examples|configs|tests|lmtrain)/[\w./]+\w", page.read_text()):
        assert (ROOT / script).exists(), script
    for module in re.findall(r"python -m ((?:lmtrain|benchmarks)[\w.]+)", page.read_text()):
        assert importlib.util.find_spec(module), module


def test_the_page_on_experiments_goes_from_one_command_to_a_table_and_a_figure(texts, cli):
    """Each command runs as it is written, but on a toy text and for a few steps."""
    page = (ROOT / "docs/experiments.md").read_text()
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    commands = [shlex.split(line, comments=True)[1:] for line in lines if re.match("lmtrain (fit|compare) ", line)]
    tiny = [key for key in TINY if not key.startswith(("run.dir", "optim.lr"))]
    tiny += ["data.test=valid.txt", "trainer.max_steps=4", "trainer.val_every_steps=2"]
    grid, *others = commands
    trained = run_process(*grid, *tiny)
    assert trained.returncode == 0, trained.stderr
    assert sum("±" in row for row in trained.stdout.splitlines()) == 4
    assert [Path(folder, "best.ckpt").exists() for folder in re.findall(r"(?m)^runs/\S+$", page)] == [True, True]
    for command in others:
        assert cli(*command, *(tiny if command[0] == "fit" else [])).out
    assert Path("heads.pdf").read_bytes().startswith(b"%PDF")


def test_the_page_on_pretraining_goes_from_parquet_files_to_a_served_model(cli, monkeypatch):
    """Each command runs as it is written, but with a tiny model, a hundredth of the steps, and nothing from the Hub."""
    datasets = pytest.importorskip("datasets")
    evaluator = pytest.importorskip("lm_eval.evaluator")
    from tiny_hf import save_tiny

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("datasets").absolute())
    monkeypatch.setattr(evaluator, "add_env_info", lambda results: None)  # it takes seconds to list packages
    page = PRETRAINING.read_text().replace("4000", "40").replace("4400", "44")
    Path("mine.yaml").write_text(blocks(page, "yaml")[0])
    save_tiny()
    for folder in ("corpus", "tasks"):
        Path(folder).mkdir()
    for part in range(2):
        rows = [toy_text(4, seed=100 * part + row) for row in range(100)]
        pyarrow.parquet.write_table(pyarrow.table({"text": rows}), f"corpus/{part}.parquet")
    Path("questions.jsonl").write_text(json.dumps({"question": "a0", "choices": ["b0", "e0"], "answer": 0}))
    [task] = blocks((ROOT / "docs/evaluation.md").read_text(), "yaml")
    names = re.search(r"--tasks (\S+)", page)[1].split(",")
    for name in names:
        Path(f"tasks/{name}.yaml").write_text(task.replace("my_task", name))
    tiny = ["vocab.tokenizer=tiny", "data.batch_size=16", "data.seq_len=16", "encoder.dim=48", "encoder.layers=1"]
    tiny += ["encoder.heads=4", "head.negatives=16", "optim.warmup_steps=5", f"trainer.max_tokens={16 * 16 * 60}"]

    printed = ""
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *command = shlex.split(line)
        if program == "cp":
            shutil.copytree(*command[1:], symlinks=True)
        elif program == "lmtrain":
            command += tiny if "--config" in command else ["--include-path", "tasks"] if "--tasks" in command else []
            printed += cli(*command).out
    assert all(text in printed for text in [" documents, ", "will export to transformers", "bits per byte", *names])
    assert newest("runs/cooled").run.progress.step == 44
    assert newest("runs/mine").run.progress.tokens >= 16 * 16 * 60
    generated = []
    exec(blocks(page, "python")[0], {"print": generated.extend})
    assert generated[0]["generated_text"].startswith("The first thing")


def test_python_examples_run():
    code = examples("A head in your own model", "Your own components")
    code += "\nprint(build_head('low_rank', 64, counts, rank=2).log_prob(hidden, target).shape)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "torch.Size([8, 20])\n"


def test_lightning_examples_run(texts, cli):
    names = {}
    exec(examples("Your own Trainer"), names)
    validated = names["trainer"].validate(names["module"], datamodule=names["data"])[0]["val/ppl"]
    assert cli("eval", "runs/quickstart", "--json").json["ppl"] == pytest.approx(validated, rel=1e-5)
