"""A `transformers` model under lmtrain's heads is the model that `transformers` runs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tiny_hf import ARGS, FAMILIES, NO_DROPOUT, ROWS, at_step_zero, log_probs, save_tiny, sentence_log_prob
from toy import assert_same_run, metrics, run_process

import lmtrain
from lmtrain.storage.folders import open_model

pytestmark = pytest.mark.usefixtures("texts")
SENTENCES = ["a0 b1 c0 d2 e0", "Ünseen 字"]


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probs_loss_and_gradients_are_those_of_transformers(family):
    original, ids = save_tiny(family), torch.randint(ROWS, (3, 13))
    expected = original(ids, labels=ids)
    for head in ("importance", "softmax"):
        model = at_step_zero(f"head.name={head}")
        torch.testing.assert_close(log_probs(model, ids), expected.logits.log_softmax(2), rtol=1e-4, atol=1e-5)
    loss = model.head(model(ids[:, :-1])[0], ids[:, 1:])
    torch.testing.assert_close(loss, expected.loss)
    loss.backward()
    expected.loss.backward()
    pairs = [(param, original.base_model.get_parameter(name)) for name, param in model.encoder.body.named_parameters()]
    pairs += [(model.embedding.weight, original.get_input_embeddings().weight)]
    for ours, theirs in [*pairs, (model.head.table.weight, original.lm_head.weight)]:
        torch.testing.assert_close(ours.grad.to_dense(), theirs.grad, rtol=1e-3, atol=1e-5)
    trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
    assert trained == original.num_parameters()


def test_sampling_every_piece_gives_the_capped_softmax():
    original, ids = save_tiny("gemma2"), torch.randint(ROWS, (3, 13))
    model = at_step_zero(f"head.negatives={ROWS}")
    torch.testing.assert_close(model.head(model(ids[:, :-1])[0], ids[:, 1:]), original(ids, labels=ids).loss)


def test_pieces_that_the_text_lacks_are_drawn():
    save_tiny()
    model, ids = at_step_zero("head.negatives=64"), torch.randint(280, 300, (3, 9))
    for _ in range(100):
        model.head(model(ids)[0].detach(), ids).backward()
    assert model.head.table.weight.grad.to_dense()[300:].any(1).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tuned_model_opens_without_its_source_and_exports_to_transformers(cli, family):
    original = save_tiny(family)
    cli("fit", *ARGS, "trainer.max_steps=12", "optim.lr=0.01", "head.negatives=64", "data.mode=sentences")
    shutil.rmtree("tiny")
    cli("export", "run", "--format", "transformers", "--out", "served")
    cli("export", "run", "--out", "own")
    model, served = lmtrain.load("own"), transformers.AutoModelForCausalLM.from_pretrained("served")
    tokenizer = transformers.AutoTokenizer.from_pretrained("served")
    rows = tokenizer(SENTENCES, add_special_tokens=False).input_ids
    assert tokenizer(SENTENCES).input_ids == [[0, *ids] for ids in rows]
    assert model.score(SENTENCES) == pytest.approx([sentence_log_prob(served, ids) for ids in rows], abs=1e-3)
    assert sentence_log_prob(served, rows[0]) > sentence_log_prob(original, rows[0]) + 1
    assert served.num_parameters() == original.num_parameters()
    greedy = served.generate(torch.tensor([[0, *rows[0]]]), max_new_tokens=12, do_sample=False)[0]
    assert model.generate(SENTENCES[0], max_tokens=12, temperature=0) == tokenizer.decode(
        greedy, skip_special_tokens=True
    ).replace("\ufffd", "")
    assert open_model("run").model().encoder.blueprint.caches


def test_the_export_loads_without_lmtrain(cli):
    save_tiny("llama")
    cli("fit", *ARGS, "trainer.max_steps=1")
    cli("export", "run", "--format", "transformers", "--out", "served")
    program = """import sys; sys.modules["lmtrain"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained("served")
print(AutoTokenizer.from_pretrained("served").eos_token, type(model).__name__)"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "<end> LlamaForCausalLM\n"


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_cache_and_the_sliding_window_make_pieces_equal_the_whole(family):
    save_tiny(family)
    model, ids, state, pieces = at_step_zero("encoder.context=12"), torch.randint(ROWS, (2, 40)), (), []
    for piece in ids.split([1, 7, 1, 2, 14, 15], 1):
        hidden, state = model(piece, state)
        pieces.append(hidden)
    torch.testing.assert_close(torch.cat(pieces, 1), model(ids)[0], rtol=1e-4, atol=1e-5)


def test_a_pretrained_model_keeps_its_output_matrix(cli):
    save_tiny("llama")
    error = cli("fit", *ARGS, "head.name=hsm", status=2).err
    assert "head.name must be one of distributed_importance, importance, softmax" in error


@pytest.mark.parametrize("keys", [["head.name=hsm", "head.copy_window=5"], ["head.name=softmax", "vocab.learn=bpe"]])
def test_the_architecture_alone_trains_on_any_vocabulary(cli, keys):
    save_tiny("llama")
    Path("tiny/model.safetensors").unlink()
    cli("fit", *ARGS, "encoder.pretrained=false", "optim.lr=0.02", "trainer.max_steps=60", *keys)
    assert cli("eval", "run", "--json").json["ppl"] == metrics("run", "val/ppl")[60] < 40
    exported = cli("export", "run", "--format", "transformers", "--out", "served", status=2 * ("head.name=hsm" in keys))
    if exported.status:
        assert "head.name=hsm prevents it" in exported.err and "importance, softmax" in exported.err
    else:
        assert json.loads(Path("served/config.json").read_text())["vocab_size"] == len(open_model("run").vocabulary)


@pytest.mark.parametrize(
    "keys",
    [
        ["trainer.accumulate_grad_batches=2", "trainer.precision=bf16", "encoder.checkpointing=true"],
        ["head.name=softmax", "encoder.freeze=1"],
    ],
)
def test_a_run_continues_exactly_without_its_source(cli, keys):
    save_tiny()
    args = "fit", *ARGS, "optim.decay=none", *keys
    cli(*args, "trainer.max_steps=6", "run.dir=whole")
    cli(*args, "trainer.max_steps=3")
    shutil.rmtree("tiny")
    shutil.rmtree("cache")
    cli(*args, "trainer.max_steps=6")
    assert_same_run("run", "whole")


def test_checkpointing_changes_nothing_and_frozen_layers_stay(cli):
    original = save_tiny().transformer
    args = "fit", *ARGS, "trainer.max_steps=3", "encoder.freeze=1", "optim.weight_decay=0.1"
    cli(*args)
    cli(*args, "encoder.checkpointing=true", "run.dir=again")
    assert_same_run("run", "again")
    model = open_model("run").model()
    assert torch.equal(model.embedding.weight, original.wte.weight)
    for name, param in model.encoder.body.named_parameters():
        assert torch.equal(param, original.get_parameter(name)) == name.startswith(("wpe", "h.0")), name


@pytest.mark.parametrize(
    "keys", [["head.name=distributed_importance", "encoder.checkpointing=true", "trainer.shard_encoder=true"]]
)
def test_two_ranks_train_as_one(cli, keys):
    save_tiny(**NO_DROPOUT)
    args = "fit", *ARGS, "trainer.max_steps=4", "optim.eps=1e-4", "optim.lr=0.01", *keys
    cli(*args, "run.dir=one")
    job = run_process(*args, "trainer.devices=2")
    assert job.returncode == 0, job.stderr
    assert_same_run("run", "one", rtol=1e-3, atol=1e-4)
