import json
from pathlib import Path

import pytest
import torch
from toy import newest, random_model, started

import lmtrain
from lmtrain.model.hf.qwen3 import as_qwen3
from lmtrain.model.language_model import LanguageModel
from lmtrain.runtime.errors import InputError
from lmtrain.stats.corpus import checked_corpus

transformers = pytest.importorskip("transformers")

TRANSFORMER = ["encoder.name=transformer", "encoder.layers=2"]
LINES = ["a0 b1 c0 d2", "f0"]


@pytest.mark.parametrize(
    "keys",
    [
        ["head.name=softmax", "head.tie=true", "encoder.kv_heads=1", "encoder.rotary_base=50", "optim.name=muon"],
        ["head.name=distributed_importance", "vocab.learn=bpe", "vocab.max_size=300", "data.seq_len=16"],
        ["head.name=negative_sampling", "head.negatives=8", "encoder.heads=1", "encoder.feedforward=20"],
    ],
)
def test_an_export_is_a_stock_qwen3_with_the_same_scores(fit, cli, keys):
    assert "will export to transformers" in fit(*TRANSFORMER, "trainer.max_steps=30", *keys).err
    cli("export", "run", "--format", "transformers", "--out", "served")
    served = transformers.AutoModelForCausalLM.from_pretrained("served")
    tokenizer = transformers.AutoTokenizer.from_pretrained("served")
    assert type(served) is transformers.Qwen3ForCausalLM
    assert json.loads(Path("served/tokenizer_config.json").read_text())["add_bos_token"]  # llama.cpp reads it
    assert "auto_map" not in json.loads(Path("served/config.json").read_text())
    assert (served.lm_head.weight is served.model.embed_tokens.weight) == ("head.tie=true" in keys)

    for line, score in zip(LINES, lmtrain.load("run").score(LINES), strict=True):
        ids = torch.tensor([[*tokenizer(line).input_ids, served.generation_config.eos_token_id]])
        assert -served(ids, labels=ids).loss.item() * (ids.shape[1] - 1) == pytest.approx(score, abs=1e-4)


@pytest.mark.parametrize(
    "key",
    [
        "encoder.name=lstm",
        "encoder.design=rotary",
        "encoder.head_biases=true",
        "input.name=features",
        "head.name=adaptive",
        "head.copy_window=4",
        "head.maxent_order=2",
    ],
)
def test_the_dry_run_fit_and_export_name_the_key_that_prevents_it(fit, cli, key):
    keys = [*TRANSFORMER, "head.name=softmax", "trainer.max_steps=1", key]
    obstacle = fit(*keys, "--dry-run", "--json").json["export_obstacle"]
    assert obstacle.startswith(key) and "Also" not in obstacle
    assert f"won't export to transformers: {obstacle}" in fit(*keys).err
    assert obstacle in cli("export", "run", "--format", "transformers", "--out", "served", status=2).err
    assert not Path("served").exists()
    assert all(param.requires_grad for param in newest("run").model().parameters())


@pytest.mark.parametrize("head", ["softmax", "nce", "negative_sampling"])
def test_without_biases_a_new_model_still_starts_near_the_unigram_distribution(head):
    counts = 1e6 / torch.arange(1, 2001.0)
    unigram = counts / counts.sum()
    keys = [*TRANSFORMER, "encoder.dim=128", f"head.name={head}"]
    model = LanguageModel(lmtrain.load_config(None, keys).architecture, checked_corpus(counts))
    log_probs = model.head.log_probs(model(torch.randint(2000, (4, 8)))[0])
    assert (unigram * (unigram.log() - log_probs)).sum(-1).mean() < 0.25  # the uniform distribution is 2 nats away


def test_a_new_tied_model_does_not_predict_its_input():
    keys = [*TRANSFORMER, "encoder.dim=128", "head.name=softmax", "head.tie=true"]
    model = LanguageModel(lmtrain.load_config(None, keys).architecture, checked_corpus(torch.ones(2000)))
    ids = torch.randint(2000, (4, 8))
    assert model.head.log_prob(model(ids)[0], ids).exp().mean() < 0.01


def test_biases_that_a_run_starts_from_are_folded_and_trained_ones_are_refused():
    _, source, _ = started([*TRANSFORMER, "head.name=softmax", "head.copy_window=4"], 50)
    model, _, _ = started([*TRANSFORMER, "head.name=importance"], 50, source)
    ids = torch.randint(50, (2, 8))
    torch.testing.assert_close(as_qwen3(model, 0)(ids).logits.log_softmax(2), model.head.log_probs(model(ids)[0]))
    with pytest.raises(InputError, match="biases were trained"):
        as_qwen3(random_model(*TRANSFORMER, "head.name=softmax"), 0)
