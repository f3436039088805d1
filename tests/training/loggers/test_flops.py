"""`flops` against torch's own counter and against sums done by hand, and the share of a GPU's peak."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from on_ranks import on_ranks
from tiny_hf import at_step_zero, save_tiny
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from toy import ROOT, TINY, metrics

from lmtrain import load_config
from lmtrain.encoders import Encoder, EncoderOptions
from lmtrain.heads import build_head, head_names
from lmtrain.inputs import Input, InputOptions
from lmtrain.model.flops import flops_per_token
from lmtrain.model.language_model import LanguageModel
from lmtrain.stats.corpus import checked_corpus
from lmtrain.storage.metrics import read_rows
from lmtrain.training.callbacks import throughput
from lmtrain.training.callbacks.gpu_peaks import peak_flops

COUNTS = np.array([4, 64, 1, 16, 32, 1, 8, 2])  # of 128, so by rank the shares are 1/2, 1/4 and so on
DIM = 16


def built(*keys, counts=COUNTS):
    config = load_config(None, ["run.recipe=plain", f"encoder.dim={DIM}", "data.seq_len=8", "data.batch_size=1", *keys])
    tokens = np.repeat(np.arange(len(counts)), counts)
    return LanguageModel(config.architecture, checked_corpus(counts, tokens)), config.data


#: The products of the chunked softmax that torch's counter has no formula for. It passes their arguments' shapes.
UNLISTED_PRODUCTS = {
    torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a.numel() * b[1],
    torch.ops.mkldnn._linear_pointwise: lambda inputs, weight, *_, **__: 2 * inputs.numel() * weight[0],
}


def counted_by_torch(model, data):
    """For each token of a training step. On a CPU, the counter sees attention only in its plain form."""
    ids = torch.randint(model.head.vocab_size, (data.batch_size, data.seq_len))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=UNLISTED_PRODUCTS) as counter:
        model.head(model(ids)[0], ids).backward()
    return counter.get_total_flops() / ids.numel()


def test_transformer_with_the_full_softmax_agrees_with_torch_but_for_masked_attention():
    keys = ["encoder.name=transformer", "encoder.layers=2", "encoder.dim=128", "data.seq_len=128", "head.name=softmax"]
    model, data = built(*keys, counts=np.ones(2000, int))
    flops = flops_per_token(model, data)
    counted = counted_by_torch(model, data)
    assert flops == pytest.approx(counted, rel=0.1)
    assert counted - flops == 6 * 2 * 128 * (128 - 1)  # torch also counts the keys and values that the mask hides

    recomputing, _ = built(*keys, "encoder.checkpointing=true", counts=np.ones(2000, int))
    assert flops_per_token(recomputing, data) == flops and counted_by_torch(recomputing, data) > counted


@pytest.mark.parametrize(
    ("keys", "multiply_adds"),
    [
        ("encoder.name=cbow", 0),
        ("encoder.name=cbow head.tie=true", 0),
        ("encoder.name=cbow input.name=features input.word_order=3 input.classes=0", 0),
        ("encoder.name=lstm encoder.layers=2", 2 * 4 * DIM * (DIM + DIM)),
        ("encoder.name=lstm encoder.layers=1 encoder.dim=32 encoder.projection=16", 4 * 32 * (DIM + 32) + 32 * DIM),
        ("encoder.name=gru encoder.layers=1", 3 * DIM * (DIM + DIM)),
        ("encoder.name=feedforward encoder.layers=1 encoder.window=3", 3 * DIM * DIM),
        ("encoder.name=cbow head.copy_window=10 head.copy_matches=2", DIM * (2 * 16 + 1 + 2) + 10 * 16),
        ("encoder.name=cbow head.copy_window=10 head.copy_keys=states", DIM * (3 * 16 + 1) + 10 * 16),
        ("encoder.name=cbow input.name=adaptive input.cutoffs=[2] input.shrink=2", DIM * (3 / 4 * 16 + 1 / 4 * 8)),
    ],
)
def test_inputs_encoders_and_copying_by_hand(keys, multiply_adds):
    assert flops_per_token(*built("head.name=softmax", *keys.split())) == 6 * (multiply_adds + len(COUNTS) * DIM)


SAMPLED = ("importance", "distributed_importance", "nce", "negative_sampling", "ranking")
HEADS = {
    "softmax": ({}, 8 * DIM),
    "hsm": ({}, (1 * 64 + 2 * 32 + 3 * 16 + 4 * 8 + 5 * 4 + 6 * 2 + 7 * 2) / 128 * DIM),  # Huffman's code lengths
    "adaptive": ({"cutoffs": [2], "shrink": 2}, 3 * DIM + 1 / 4 * (DIM * 8 + 6 * 8)),
    "shortlist": ({"frequent": 2}, (1 + 3 / 4 * 2) * DIM),
    "hybrid": ({"frequent": 2, "negatives": 3}, (1.5 + 1 / 4 * (1 + 3)) * DIM),
    **dict.fromkeys(SAMPLED, ({"negatives": 3}, (1 + 3) * DIM)),
}


@pytest.mark.parametrize("name", head_names())
def test_heads_by_hand(name):
    options, multiply_adds = HEADS[name]
    assert build_head(name, DIM, COUNTS, **options).multiply_adds_per_token(64) == pytest.approx(multiply_adds)


@pytest.mark.parametrize(("name", "negatives"), [("importance", 20), ("importance", 900), ("nce", 900)])
def test_distinct_negatives_count_as_many_rows_as_are_drawn(name, negatives):
    counts = 1 / np.arange(1, 501)
    head = build_head(name, DIM, counts, negatives=negatives, replacement=False)
    batches = torch.multinomial(torch.from_numpy(counts), 200 * 64, replacement=True).view(200, 1, 64)
    rows = np.mean([1 + head._draw(target)[0].shape[1] for target in batches])
    assert head.multiply_adds_per_token(64) == pytest.approx(rows * DIM, rel=0.02)


def test_plugins_count_their_matrices_and_attention_but_no_lookups():
    encoder = Encoder(EncoderOptions(dim=DIM), 8)
    encoder.parts = nn.ModuleList([nn.Embedding(8, DIM), nn.Conv1d(DIM, DIM, 3), nn.MultiheadAttention(DIM, 2)])
    assert encoder.multiply_adds_per_token(8) == 3 * DIM * DIM + 4 * DIM * DIM + DIM * 9
    embedding = Input(DIM, checked_corpus(COUNTS), InputOptions())
    embedding.rows = nn.Parameter(torch.zeros(8, 4))
    embedding.widen = nn.Linear(4, DIM)
    assert embedding.multiply_adds_per_token(COUNTS / 128) == 4 * DIM


def test_transformers_model_counts_attention_and_only_the_chosen_experts(texts):
    save_tiny("mixtral", num_experts_per_tok=2)
    attention = 2 * 16 * 16 + 2 * 16 * 8 + 16 * 9  # queries and outputs, keys and values, scores
    experts = 16 * 3 + 2 * 3 * 16 * 24  # the router, and two experts of three matrices
    assert at_step_zero().encoder.multiply_adds_per_token(8) == 2 * (attention + experts)


def test_every_row_has_flops_through_resuming_and_adapting(fit):
    keys = ["head.name=softmax", "encoder.layers=1", "vocab.max_size=40"]
    for steps in (7, 12):
        fit(*keys, f"trainer.max_steps={steps}")
    fit(*keys, "trainer.max_steps=2", "run.init_from=run", "run.dir=adapted")
    for run in ("run", "adapted"):
        rows = read_rows(Path(run))
        assert [row["flops"] for row in rows] == [row["tokens"] * 6 * (8 * 16 + 40) * 16 for row in rows]
    assert metrics("adapted", "flops")[0] == 0 and not metrics("run", "train/mfu")


def test_two_ranks_that_shard_everything_count_as_one_process_does(fit):
    keys = ["input.name=adaptive", "head.name=adaptive", "head.tie=true", "encoder.name=transformer"]
    keys += ["encoder.layers=1", "trainer.max_steps=6"]
    fit(*keys)
    sharded = ["trainer.devices=2", "trainer.shard_head=true", "trainer.shard_encoder=true", "run.dir=sharded"]
    on_ranks(2, [["fit", *TINY, *keys, *sharded]])
    assert metrics("sharded", "flops") == metrics("run", "flops") != {}


def test_run_that_an_earlier_release_began_counts_from_its_first_token(cli):
    shutil.copytree(ROOT / "tests/stored/v1", ".", symlinks=True, dirs_exist_ok=True)
    moved = ["data.train=train.txt", "data.valid=valid.txt", "trainer.devices=1", "trainer.max_steps=12"]
    cli("fit", "--config", "sharded/config.yaml", *moved)
    cli("fit", "--config", "sharded/config.yaml", *moved, "run.dir=unbroken")
    assert metrics("sharded", "flops") == {12: metrics("unbroken", "flops")[12]}


@pytest.mark.parametrize(
    ("name", "precision", "allows_tf32", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16-mixed", True, 989),
        ("NVIDIA H200 NVL", "16-mixed", True, 835),
        ("NVIDIA A100-SXM4-40GB", "32-true", False, 19.5),
        ("NVIDIA A100 80GB PCIe", "32-true", True, 156),
        ("Tesla V100-SXM2-16GB", "32-true", True, 15.7),
        ("Tesla T4", "bf16-mixed", True, None),
        ("NVIDIA H200", "64-true", False, None),
        ("NVIDIA L40S", "bf16-mixed", True, None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16-mixed", True, None),
    ],
)
def test_peak_follows_the_gpu_and_the_precision(name, precision, allows_tf32, teraflops):
    assert peak_flops(name, precision, allows_tf32) == (teraflops and teraflops * 1e12)


def test_share_of_the_peak_is_the_rate_of_flops_over_it(fit, monkeypatch):
    peak_of = throughput._peak_of_all_ranks
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA H200")
    monkeypatch.setattr(throughput, "_peak_of_all_ranks", lambda trainer, _: peak_of(trainer, torch.device("cuda")))
    fit("head.name=softmax", "trainer.max_steps=5", "trainer.precision=32", "trainer.accelerator=cpu")
    rate = metrics("run", "flops")[5] / metrics("run", "seconds")[5]
    assert metrics("run", "train/mfu") == {5: pytest.approx(rate / 67e12)}
