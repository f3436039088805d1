"""A document's scores are those of the document alone, whatever is packed before it."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Trainer
from tiny_hf import ARGS, FAMILIES, ROWS, at_step_zero, save_tiny
from toy import TINY, assert_same_run, gradients, last_files, metrics, newest, toy_text

import lmtrain
from lmtrain.data.batches import Batch
from lmtrain.inference import evaluator
from lmtrain.training import LanguageModelModule, TextDataModule

pytestmark = pytest.mark.usefixtures("texts")
TRANSFORMER = ["encoder.name=transformer", "encoder.layers=2"]
EVERYTHING = [
    *("input.name=features", "input.word_order=3", "head.maxent_order=4", "head.maxent_size=999"),
    *("head.tree=huffman", "head.copy_window=7", "head.copy_matches=2"),
]
JSONL = ["data.train=train.jsonl", "data.valid=valid.jsonl"]


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))


def documents(count, seed):
    return [toy_text(2, seed + index).strip() for index in range(count)]


@pytest.fixture
def valid():
    write_rows("train.jsonl", documents(150, seed=100))
    write_rows("valid.jsonl", documents(6, seed=0))
    return documents(6, seed=0)


def module_of(*keys):
    config = lmtrain.load_config(None, last_files([*TINY, *keys]))
    return LanguageModelModule(config, TextDataModule(config))


def each_alone(batch, eos):
    """The documents of each sequence. The first is a part of one, with what the loader saw before it."""
    for inputs, targets, context in zip(*batch, strict=True):
        starts = (inputs[1:] == eos).nonzero()[:, 0] + 1
        for ids, own, before in zip(*(part.tensor_split(starts) for part in (inputs, targets, context)), strict=True):
            size = before.shape[1]
            padded = torch.cat([ids.new_full((size - 1,), eos), ids]).unfold(0, size, 1)
            yield Batch(ids[None], own[None], (padded if ids[0] == eos else before)[None])


@pytest.mark.parametrize(
    ("keys", "path"),
    [
        *((EVERYTHING, path) for path in ("reference", "compiled", "triton")),
        (["head.name=softmax", "encoder.design=sinusoidal"], "reference"),
        (["head.name=softmax", "encoder.design=rotary", "encoder.checkpointing=true"], "reference"),
    ],
)
def test_packed_documents_train_as_they_would_alone(keys, path, monkeypatch):
    module = module_of(*TRANSFORMER, *keys, "data.documents=true", "data.seq_len=24", "data.batch_size=2")
    model = module.model
    for param in model.parameters():
        param.data += 0.3 * torch.randn(param.shape)
    module.data.trainer = trainer = Trainer(logger=False, accelerator="cpu")
    trainer.strategy.connect(module)
    batch = next(iter(module.data.train_dataloader())).batch
    alone = list(each_alone(batch, module.data.prepared.vocabulary.eos))
    assert len(alone) > 5

    model.eval()
    expected = sum(-model.read(each.inputs, each.context)[0].log_prob(each.targets).sum() for each in alone)
    expected = [expected, *gradients(expected, model)]
    positions, _ = model.train().read(batch.inputs, batch.context)
    if path == "triton":
        pytest.importorskip("triton")
        monkeypatch.setenv("LMTRAIN_TRITON", "1")
    loss = -positions.log_prob(batch.targets).sum() if path == "reference" else positions.loss(batch.targets)
    torch.testing.assert_close([loss, *gradients(loss, model)], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_transformers_model_reads_packed_documents_as_it_reads_each_alone(family):
    original = save_tiny(family, own_start=True)
    model = at_step_zero("head.name=softmax", "data.documents=true", "data.seq_len=32")
    model.training = model.encoder.training = True  # but without the body's dropout
    start = model.encoder.blueprint.start
    rows = [torch.randint(1, ROWS, (length,)) for length in (3, 0, 9, 7)]
    packed = torch.cat([torch.cat([torch.tensor([start.eos]), row]) for row in rows])[None]
    alone = [original(torch.cat([torch.tensor([start.bos]), row])[None]).logits for row in rows]
    found = model.head.log_probs(model(packed)[0], context=packed[..., None])
    torch.testing.assert_close(found, torch.cat(alone, 1).log_softmax(2), rtol=1e-4, atol=1e-4)


def test_fit_warns_of_a_transformers_model_that_cannot_keep_them_apart(cli):
    save_tiny("mamba2")
    assert "attends across documents" in cli("fit", *ARGS, "data.documents=true", "trainer.max_steps=1").err


@pytest.mark.parametrize("encoder", [TRANSFORMER, ["encoder.name=lstm"]])
def test_every_way_of_scoring_reads_each_document_whole_and_alone(fit, cli, valid, encoder):
    assert " in 150 documents" in fit(*JSONL, *encoder, *EVERYTHING, "trainer.max_steps=20").err
    model = lmtrain.load("run")
    alone = model.score(valid)
    tokens = sum(len(text.split()) + 1 for text in valid)
    perplexity = pytest.approx(torch.tensor(-sum(alone) / tokens).exp().item(), rel=1e-4)
    assert metrics("run", "val/ppl")[20] == perplexity
    assert cli("eval", "run", "--json").json["ppl"] == perplexity
    assert [*map(float, cli("score", "run", "valid.jsonl").out.split())] == pytest.approx(alone, abs=1e-3)

    before = f"{valid[0]} <eos> "
    state = model.start()
    for word in before.split():
        _, state = model.advance(state, [word])
    expected = model.predict("", k=3)
    assert model.predict(before, k=3) == expected
    assert model.predict(state, k=3) == [expected]
    assert model.predict("a0\nb0", k=3) == model.predict("a0 b0", k=3) != model.predict("b0", k=3)
    after, first = model.loglikelihood([before, ""], [valid[1]] * 2)
    assert after[0] == pytest.approx(first[0], abs=1e-4)

    pytest.importorskip("onnxruntime")
    cli("export", "run", "--format", "onnx", "--out", "onnx")
    runner = runpy.run_path("onnx/runner.py")["Runner"]("onnx")
    for prompt in (before, valid[1]):
        assert dict(runner.predict(prompt, 3)) == pytest.approx(dict(model.predict(prompt, k=3)), abs=1e-4)


def test_long_documents_are_evaluated_in_segments_with_the_same_result(fit, cli, valid, monkeypatch):
    fit(*JSONL, *TRANSFORMER, "head.name=softmax", "trainer.max_steps=20")
    monkeypatch.setattr(evaluator, "SEGMENT", 4)
    assert cli("eval", "run", "--json").json["ppl"] == pytest.approx(metrics("run", "val/ppl")[20], rel=1e-5)


LINES = toy_text(900).splitlines()
PARAGRAPHS = [" ".join(LINES[first : first + 30]) for first in range(0, 900, 30)]


@pytest.mark.parametrize(
    ("rows", "keys", "expected"),
    [
        (PARAGRAPHS, [], True),
        (PARAGRAPHS, ["data.streaming=true"], True),
        (PARAGRAPHS, ["data.documents=false"], False),
        (PARAGRAPHS, ["data.train=paragraphs.txt"], False),
        (PARAGRAPHS, ["data.mode=sentences"], False),
        ([row for each in PARAGRAPHS for row in ("", f" {each} \n")], [], False),  # as in WikiText
        ([f"{each} <eos> a0" for each in PARAGRAPHS], [], False),
        (LINES, [], False),
        (LINES, ["data.documents=true"], True),
    ],
)
def test_the_text_decides_whether_rows_are_documents(rows, keys, expected):
    write_rows("train.jsonl", rows)
    Path("paragraphs.txt").write_text("\n".join(rows))
    assert module_of("data.train=train.jsonl", "head.name=softmax", *keys).run.config.data.documents is expected


def test_short_rows_are_documents_to_a_pretrained_model():
    save_tiny()
    write_rows("train.jsonl", LINES)
    for file, expected in [("train.jsonl", True), ("train.txt", False)]:
        config = lmtrain.load_config(None, last_files([*ARGS, f"data.train={file}"]))
        assert TextDataModule(config).documents is expected


def test_a_run_keeps_its_decision_and_resumes_exactly(fit, valid):
    keys = [*JSONL, *TRANSFORMER, *EVERYTHING]
    fit(*keys, "trainer.max_steps=6", "run.dir=whole")
    fit(*keys, "trainer.max_steps=3")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["documents"] is True
    assert "data.documents: True -> False" in fit(*keys, "data.documents=false", status=2).err
    fit(*keys, "trainer.max_steps=6")
    assert_same_run("run", "whole")

    fit(*keys, "trainer.max_steps=3", "data.documents=false", "run.dir=running")
    fit(*keys, "trainer.max_steps=6", "run.dir=running")
    assert newest("running").config.data.documents is False
