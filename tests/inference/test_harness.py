"""`lmtrain eval --tasks` on tasks in local files. A `transformers` model gets the harness's own results."""

import json
import math
import sys
from importlib.metadata import entry_points
from pathlib import Path

import datasets
import lm_eval.evaluator
import pytest
import transformers
import yaml
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from tiny_hf import ARGS, save_tiny
from toy import toy_text

import lmtrain
from lmtrain.inference.harness import HarnessModel

DOCUMENTS = [
    {"question": "a0 b0", "choices": ["c0", "e0"], "answer": "c0", "text": "a0 b0 c0\nd0 e0\n"},
    {"question": "c1 d0", "choices": ["e0", "a0"], "answer": "e0", "text": "B0 unheard"},
    {"question": "e0 f0", "choices": ["d0", "a0"], "answer": "a0", "text": "f0 a0"},
]


def write_task(name, output_type, metric, **keys):
    Path("tasks").mkdir(exist_ok=True)
    Path("documents.jsonl").write_text("".join(json.dumps(each) + "\n" for each in DOCUMENTS))
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "documents.jsonl"}}}
    task |= {"test_split": "test", "output_type": output_type, "metric_list": [{"metric": metric}]}
    Path(f"tasks/{name}.yaml").write_text(yaml.safe_dump(task | {"doc_to_text": "question"} | keys))


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


@pytest.fixture
def tasks(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(lm_eval.evaluator, "add_env_info", lambda results: None)  # it takes seconds to list packages
    write_task("choose", "multiple_choice", "acc", doc_to_choice="choices", doc_to_target=0)
    write_task("roll", "loglikelihood_rolling", "bits_per_byte", doc_to_text="", doc_to_target="text")
    until = {"until": ["\n"], "max_gen_toks": 1}
    write_task("write", "generate_until", "exact_match", doc_to_target=" {{answer}}", generation_kwargs=until)


def test_the_command_runs_each_kind_of_task(fit, cli, tasks):
    fit("trainer.max_steps=60", "vocab.lowercase=true", "head.copy_window=5")
    cli("ngram", "--config", "run/config.yaml", "--order", 2, "--out", "model.arpa")
    for mixed, model in [
        ([], lmtrain.load("run")),
        (["--ngram", "model.arpa", "--weights", "1,1"], lmtrain.load("run", "model.arpa", [1, 1])),
    ]:
        command = ["eval", "run", *mixed, "--include-path", "tasks", "--tasks"]
        results = cli(*command, "choose,roll,write", "--json").json["results"]
        assert results["choose"]["acc,none"] == pytest.approx(2 / 3)
        texts = [each["text"] for each in DOCUMENTS]
        bits = -sum(each.log_prob for each in model.loglikelihood([""] * 3, texts)) / math.log(2) + 8  # for the B
        assert results["roll"]["bits_per_byte,none"] == pytest.approx(bits / len("".join(texts)))
        right = [model.predict(each["question"], k=1)[0].word == each["answer"] for each in DOCUMENTS]
        assert results["write"]["exact_match,none"] == pytest.approx(sum(right) / 3) and any(right)
    table = cli(*command, "choose", "--limit", 2, "--num-fewshot", 1).out
    assert table.split() == ["task", "metric", "shots", "value", "stderr", "choose", "acc", "1", "1.0000", "0.0000"]


def test_mistakes_are_named(cli, texts, tasks, monkeypatch):
    cli("ngram", "train.txt", "--order", 2, "--out", "model.arpa")
    write_task("unsafe", "generate_until", "exact_match", doc_to_target="answer", unsafe_code=True)
    write_task("gone", "loglikelihood", "acc", dataset_kwargs={"data_files": "gone.jsonl"})
    for arguments, message in [
        (["--tasks", "chose", "--include-path", "tasks"], "Did you mean 'choose'"),
        (["--tasks", "unsafe", "--include-path", "tasks"], "would run the code"),
        (["--tasks", "gone", "--include-path", "tasks"], "gone.jsonl"),
        (["--tasks", "choose", "--include-path", "nowhere"], "no folder at nowhere"),
        (["--tasks", "choose", "--context", 0], "--context does not apply"),
        (["--limit", 1], "--limit needs --tasks"),
    ]:
        assert message in cli("eval", "model.arpa", *arguments, status=2).err
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "pip install 'lmtrain[harness]'" in cli("eval", "model.arpa", "--tasks", "choose", status=2).err


def test_a_transformers_model_gets_the_results_of_the_harness(cli, texts):
    original = save_tiny(own_start=True)
    cli("fit", *ARGS, "optim.lr=0", "trainer.max_steps=1")
    [entry] = entry_points(group="lm_eval.models", name="lmtrain")
    ours = entry.load().create_from_arg_string("pretrained=run", {"batch_size": 1, "device": "cpu"})
    assert isinstance(ours, HarnessModel)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained("tiny")
    theirs = HFLM(original, tokenizer=tokenizer)
    long = toy_text(14, seed=2)
    assert len(tokenizer(long).input_ids) > 2 * theirs.max_length

    prompts = requests(
        *((prompt, {"until": until, "max_gen_toks": 6}) for prompt, until in [("a0\nb0", []), ("c0", [])])
    )
    expected = theirs.generate_until(prompts)
    assert ours.generate_until(prompts) == [text.replace("\ufffd", "") for text in expected]

    pairs = requests(("a0 b0", " c0"), ("a0 ", "b0"), ("a0\n", "b0\n\nc0"), ("", " a0 é"), (long.strip(), " a0 b0"))
    assert ours.loglikelihood(pairs) == [
        (pytest.approx(each, abs=1e-4), best) for each, best in theirs.loglikelihood(pairs)
    ]

    # With the tokenizer's own start token, the harness would read two and score the second.
    plain = HFLM(original, tokenizer=tokenizer, add_bos_token=False)
    documents = requests((long,), ("a0 b0\n",))
    assert ours.loglikelihood_rolling(documents) == pytest.approx(plain.loglikelihood_rolling(documents), abs=1e-3)
