import copy

import numpy as np
import pytest
import torch
from toy import gradients, random_head

from lmtrain.heads import build_head
from lmtrain.heads.tree import loss_reference


def logit(p):
    return np.log(p / (1 - p))


@pytest.mark.parametrize("fused", [True, False])
def test_worked_values(fused):
    the, cat, sat, mat = range(4)
    head = build_head("hsm", 1, [0.5, 0.3, 0.15, 0.05], fused=fused)
    assert head.tree.layout.depth[:4].tolist() == [1, 2, 3, 3]
    assert head.tree.rows_per_token(np.array([0.5, 0.3, 0.15, 0.05])) == pytest.approx(1.7)

    def probs(*lefts):
        head.nodes.bias.data = torch.tensor(logit(np.array(lefts)), dtype=torch.float32)
        return head.log_prob(torch.zeros(4, 1), torch.tensor([the, cat, sat, mat])).exp().tolist()

    assert probs(1 - 0.5, 1 - 0.4, 0.75) == pytest.approx([0.5, 0.3, 0.15, 0.05], rel=1e-5)
    assert probs(1 - 0.45, 1 - 0.45, 0.65)[sat] == pytest.approx(0.131625, rel=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_fused_kernel_matches_plain_torch_at_uneven_sizes(seed, monkeypatch):
    monkeypatch.setattr(loss_reference, "_GATHERED_ELEMENTS", 5000)
    random = np.random.default_rng(seed)
    words, dim, tokens = (int(random.integers(low, high)) for low, high in [(2, 3000), (1, 70), (1, 300)])
    tree = ["huffman", "random", "frequency_classes"][seed % 3]
    options = {"tree": tree, "arity": int(random.choice([2, 3, 6, 33])), "tree_width": random.choice([0.2, 1.0])}
    heads = [random_head("hsm", words, dim, seed, fused=fused, **options) for fused in (True, False)]
    hidden = torch.randn(dim, tokens).T.requires_grad_()  # not contiguous
    target = torch.randint(words, (tokens,))
    weights = torch.randn(tokens)
    target[: tokens // 2] = target[0]
    losses = [head(hidden, target, reduction="none") for head in heads]
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)
    found = [gradients(loss @ weights, head, hidden) for loss, head in zip(losses, heads, strict=True)]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("arity", [2, 9])
def test_fused_result_does_not_depend_on_threads(arity):
    head = random_head("hsm", 2000, 24, tree="huffman", arity=arity)  # a wide root goes to BLAS, whose sums may differ
    results = []
    hidden = torch.randn(500, 24, requires_grad=True)
    target = torch.randint(2000, (500,))
    for threads in (1, 3):
        torch.set_num_threads(threads)
        loss = head(hidden, target, reduction="none")
        results.append([loss, *gradients(loss.sum(), head, hidden), *head.topk(hidden, 3)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("fused", [True, False])
def test_gradient_names_each_row_on_the_paths_once(fused):
    head = build_head("hsm", 4, np.ones(1024), tree="balanced", fused=fused)
    head(torch.randn(3, 4), torch.tensor([0, 0, 1023])).backward()
    rows = head.nodes.weight.grad._indices()[0]
    assert len(rows) == 19 and (rows.diff() > 0).all()


@pytest.mark.parametrize("fused", [True, False])
def test_a_chain_a_thousand_deep_is_still_exact(fused):
    counts = 1.9 ** np.arange(1000)
    head = build_head("hsm", 2, counts, fused=fused)
    assert head.tree.layout.depth.max() == 999
    log_prob = head.log_prob(torch.zeros(2), torch.tensor(0))
    assert log_prob.item() == pytest.approx(-np.log(counts.sum()), rel=1e-5)


@pytest.mark.parametrize("fused", [True, False])
def test_search_and_sampling_never_compute_the_whole_distribution(fused):
    head = random_head("hsm", 5000, tree="frequency_classes", tree_width=0.3, fused=fused)
    hidden = torch.randn(300, 6)
    expected = head.log_probs(hidden).topk(10)
    head.compute_log_probs = None
    torch.testing.assert_close(head.topk(hidden, 10)[0], expected.values, rtol=1e-4, atol=1e-4)
    assert head.sample(hidden).max() < 5000


@pytest.mark.parametrize("fused", [True, False])
def test_nan_comes_out_as_nan_and_searches_end(fused):
    head = random_head("hsm", arity=3, fused=fused)
    hidden = torch.full((2, 6), torch.nan)
    assert head(hidden, torch.tensor([1, 2])).isnan()
    assert head.topk(hidden, 3)[0].isnan().all()


def test_scoring_in_inference_mode_does_not_spoil_training():
    head = random_head("hsm", fused=False)
    hidden = torch.randn(4, 6, requires_grad=True)
    target = torch.arange(4)
    with torch.inference_mode():
        expected = head.log_probs(hidden)[range(4), target] + head.log_prob(hidden, target)
    found = head.log_probs(hidden)[range(4), target] + head.log_prob(hidden, target)
    found.sum().backward()
    torch.testing.assert_close(found, expected.clone())


@pytest.mark.parametrize("damage", ["cycle", "range", "rows"])
def test_a_damaged_saved_tree_never_reaches_the_kernel(damage):
    state = copy.deepcopy(random_head("hsm").state_dict())
    if damage == "rows":
        state["nodes.weight"] = state["nodes.weight"][:-1]
    else:
        state["parent"][-1] = 48 if damage == "cycle" else 1000
    with pytest.raises(ValueError, match=r"tree|fit the head"):
        random_head("hsm").load_state_dict(state)


@pytest.mark.parametrize(
    ("has_text", "options", "kind"),
    [(True, {}, "learned_classes"), (False, {}, "huffman"), (True, {"arity": 3}, "huffman")],
)
def test_the_default_tree_is_learned_where_there_is_text(has_text, options, kind):
    tokens = np.random.default_rng(0).integers(40, size=500)
    given = {"tokens": tokens if has_text else None} | options
    head = build_head("hsm", 4, np.bincount(tokens), **given)
    assert head.describe_structure().startswith(f"{kind} tree")
    assert torch.equal(head.parent, build_head("hsm", 4, np.bincount(tokens), tree=kind, **given).parent)
