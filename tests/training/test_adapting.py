"""`run.init_from`: all that a model knew comes over, also to a vocabulary that has grown."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from toy import assert_same_run, metrics, started, toy_text

from lmtrain.config.components import HEADS
from lmtrain.storage.folders import open_model

RICH = ["input.name=features", "input.character_order=3", "input.classes=4", "head.copy_window=6"]
TREE = [*RICH, "head.tree=learned_classes", "head.maxent_order=3"]
CASES = {
    **{name: [f"head.name={name}"] for name in HEADS.names()},
    "classes": TREE,
    "binary-maxent": ["head.tree=huffman", "head.maxent_order=2"],
    "tied-classes": [*TREE, "head.tie=true"],
    "tied-binary": ["head.tree=huffman", "head.tie=true"],
    "tied-maxent": [*RICH, "head.name=importance", "head.tie=true", "head.maxent_order=3"],
    "hybrid-maxent": ["head.name=hybrid", "head.maxent_order=2"],
    "bands": ["input.name=adaptive", "head.name=adaptive", "head.tie=true"],
}
OLD = 50
ADAPT = ["fit", "run.init_from=run", "run.dir=next", "wandb.mode=disabled"]


def positions(model, words=OLD):
    ids = torch.randint(words, (2, 12), generator=torch.Generator().manual_seed(0))
    context = torch.nn.functional.pad(ids, (model.context_size - 1, 0)).unfold(1, model.context_size, 1)
    return model.read(ids, context)[0].flat()


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_every_model_comes_over_exactly_and_grows_twice_at_little_cost(case):
    model, source, _ = started(CASES[case], OLD)
    before = positions(model).log_probs()
    same, _, said = started(CASES[case], OLD, source, seed=1)
    torch.testing.assert_close(positions(same).log_probs(), before)
    assert "couldn't" not in said and "untrained" not in said

    for words in (OLD + 7, OLD + 30):
        grown, source, _ = started(CASES[case], words, source, seed=words)
        after = positions(grown).log_probs()
        torch.testing.assert_close(after.logsumexp(1), torch.zeros(len(after)), atol=1e-5, rtol=0)
        torch.testing.assert_close(positions(source.model().eval()).log_probs(), after)
        if case != "shortlist":  # whose n-gram model is made anew
            assert (before.exp() * (before - after[:, :OLD])).sum(1).mean() < 0.02


@torch.no_grad()
def test_all_kernels_agree_on_a_grown_tree_with_features():
    _, source, _ = started(TREE, OLD)
    grown, _, _ = started(TREE, OLD + 21, source, seed=1)
    head, hidden, context = grown.head, torch.randn(OLD + 21, 8), torch.randint(OLD, (OLD + 21, 2))
    whole, ids = head.log_probs(hidden, context=context), torch.arange(OLD + 21)
    for head.options.fused in (True, False):
        torch.testing.assert_close(head.log_prob(hidden, ids, context=context), whole.diag())
        torch.testing.assert_close(head.topk(hidden, 9, context=context)[0], whole.topk(9)[0])
        pairs = head.compute_pair_log_probs(hidden, ids.repeat_interleave(len(ids)), ids.repeat(len(ids)), context)
        torch.testing.assert_close(pairs, whole.flatten())


def test_an_overridden_part_starts_afresh_and_is_named():
    _, source, _ = started(TREE, OLD)
    model, _, said = started([*TREE, "head.tree=huffman", "encoder.layers=2"], OLD + 3, source)
    assert "couldn't carry over its head.maxent, head.nodes." in said
    assert "untrained: encoder.layers, head.maxent, head.nodes" in said
    for name in ("encoder.layers.0.weight_hh_l0", "embedding.ngrams.weight"):
        assert torch.equal(model.get_parameter(name), source.weights[name])


@pytest.mark.parametrize("keys", [["head.name=importance"], [*RICH[:3], "head.name=softmax"], ["head.tree=huffman"]])
def test_a_tied_trees_embeddings_come_over_to_a_model_with_a_word_table(keys):
    model, source, _ = started([*(key for key in keys if key.startswith("input")), "head.tie=true"], OLD)
    untied, _, said = started(keys, OLD, source, seed=1)
    torch.testing.assert_close(untied.embedding.word_vectors(), model.embedding.word_vectors())
    assert "embedding" not in said


@pytest.mark.parametrize("keys", [["head.tie=true", "head.tree=huffman"], ["head.name=softmax"]])
def test_a_new_tied_tree_starts_with_the_earlier_embeddings(keys):
    model, source, _ = started(keys, OLD)
    tied, _, _ = started(["head.tie=true", "head.tree=balanced", "head.arity=8"], OLD, source, seed=1)
    torch.testing.assert_close(tied.embedding.word_vectors(), model.embedding.word_vectors())


@pytest.mark.parametrize("tree", ["huffman", "learned_classes"])
@torch.no_grad()
def test_a_softmax_that_continues_a_tree_agrees_with_it_to_first_order(tree):
    model, source, _ = started([f"head.tree={tree}"], OLD)
    model.head.nodes.bias.copy_(torch.from_numpy(model.head.tree.unigram_biases(model.head.word_counts().unigram)))
    flat, _, _ = started(["head.name=importance"], OLD, source, seed=1)
    hidden = 0.01 * torch.randn(5, 8)
    moved = (model.head.log_probs(hidden) - model.head.log_probs(0 * hidden)).abs().max()
    assert (flat.head.log_probs(hidden) - model.head.log_probs(hidden)).abs().max() < 0.02 * moved


def with_new_words(text):
    """Two of each group's words get another spelling."""
    for group in "abcdef":
        text = text.replace(f"{group}1", f"{group}x").replace(f"{group}2", f"{group}y")
    return text


def test_a_run_adapts_with_no_other_key_and_resumes_without_its_source(fit, cli):
    fit(*TREE, "vocab.min_count=12", "trainer.max_steps=40")
    source = open_model("run")
    cli(*ADAPT, "data.train=train.txt", "data.valid=valid.txt", "optim.lr=0", "trainer.max_steps=2", "run.dir=frozen")
    assert metrics("frozen", "val/ppl")[2] == pytest.approx(metrics("run", "val/ppl")[40], rel=1e-6)

    cli("export", "run", "--out", "export")
    Path("new.txt").write_text(with_new_words(toy_text(300, seed=2)))
    adapt = [*ADAPT, "run.init_from=export", "data.train=new.txt", "optim.decay_steps=8", "optim.warmup_steps=0"]
    cli(*adapt, "trainer.max_steps=8", "run.dir=unbroken")
    cli(*adapt, "trainer.max_steps=3")
    shutil.rmtree("export")
    cli(*adapt, "trainer.max_steps=8")
    assert_same_run("next", "unbroken")

    adapted, old = open_model("next"), len(source.vocabulary)
    words, tree = adapted.vocabulary.words, adapted.model().head.word_tree()
    assert words[:old] == source.vocabulary.words
    leaves = [words[index] for index in np.argsort(tree.layout.leaf_rank)]
    for word in (group + letter for group in "abcdef" for letter in "xy"):
        assert leaves[leaves.index(word) - 1][0] == word[0]


def test_each_validation_set_is_reported_and_guarded_apart(fit, cli):
    Path("other.txt").write_text(with_new_words(toy_text(30, seed=3)))
    fit("data.valid=[valid.txt,other.txt]", "trainer.max_steps=3", "data.mode=sentences")
    for name in ("valid", "other"):
        alone = cli("eval", "run", "--data", f"{name}.txt", "--json").json
        for key in ("ppl", "bits_per_byte", "oov"):
            assert metrics("run", f"val/{name}/{key}")[3] == pytest.approx(alone[key])
    Path("seen.txt").write_text("".join(Path("train.txt").read_text().splitlines(True)[:20]))
    assert "'seen' is also in" in fit("data.valid=[valid.txt,seen.txt]", "run.dir=leaky", status=2).err
    error = cli(*ADAPT, "data.train=other.txt", "data.valid=[valid.txt,seen.txt]", status=2).err
    assert "'seen' is also in what run.init_from=run was trained on" in error
