import numpy as np
import pytest
import torch
from toy import gradients, random_head, shuffled_counts

from lmtrain.heads import build_head
from lmtrain.heads.sampled.base import Scores
from lmtrain.optim import RowAdam

PROPOSALS = ["unigram", "log_uniform", "uniform"]


@pytest.mark.parametrize("proposal", PROPOSALS)
def test_importance_gradient_approaches_the_full_softmax(proposal):
    hidden = torch.randn(16, 6, requires_grad=True)
    target = torch.randint(50, (16,))
    context = torch.randint(50, (16, 1))
    errors = []
    for negatives in (10, 1000, 100_000):
        head = random_head("importance", proposal=proposal, negatives=negatives)
        exact = torch.cat([g.flatten() for g in gradients(-head.log_prob(hidden, target).mean(), head, hidden)])
        sampled = torch.cat([g.flatten() for g in gradients(head(hidden, target, context=context), head, hidden)])
        errors.append(float((sampled - exact).norm() / exact.norm()))
    assert errors[0] > 3 * errors[1] > 9 * errors[2]
    assert errors[2] < 0.02


@pytest.mark.parametrize("method", ["by_alias", "by_search"])
@pytest.mark.parametrize("proposal", PROPOSALS)
def test_draws_follow_the_probabilities_that_the_proposal_reports(proposal, method):
    head = random_head("nce", proposal=proposal)
    draws = 50_000
    head.proposal.draw = getattr(head.proposal, method)
    every_q = head.proposal.probs.expand(2, 50)
    negatives, q = head.proposal(torch.zeros(2, 1), draws)
    torch.testing.assert_close(every_q.sum(1), torch.ones(2).double())
    torch.testing.assert_close(q, every_q.gather(1, negatives))
    observed = torch.stack([torch.bincount(row, minlength=50) for row in negatives])
    assert ((observed - draws * every_q).abs() < 4.5 * (draws * every_q).sqrt()).all()


def test_unigram_proposals_have_their_textbook_values_in_any_id_order():
    def probs(**options):
        return build_head("nce", 2, [1, 81, 16], **options).proposal.probs.numpy()

    np.testing.assert_allclose(probs(power=0.75), np.array([1, 27, 8]) / 36)
    np.testing.assert_allclose(probs(proposal="log_uniform"), np.log([4 / 3, 2, 3 / 2]) / np.log(4))


@pytest.mark.parametrize(("negative", "cost"), [(0.9, 0.0), (3.1, 1.6)])
def test_ranking_worked_values(negative, cost):
    scores = Scores(torch.tensor([[2.5]]), torch.tensor([[[negative]]]), None, None)
    assert build_head("ranking", 2, [1, 1])._sampled_loss(scores).item() == pytest.approx(cost)


@pytest.mark.parametrize("name", ["importance", "nce", "negative_sampling"])
@pytest.mark.parametrize("sampling", [{"negatives": 32}, {"negatives": 8, "replacement": False, "power": 0.25}])
def test_sampled_training_recovers_the_true_distribution(name, sampling):
    truth = torch.randn(12).softmax(0)
    head = build_head(name, 1, shuffled_counts(12) + 1, groups=16, **sampling)
    optimizer = RowAdam(head.parameters(), lr=0.1)
    hidden = torch.ones(512, 1)
    for step in range(300):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 300)
        optimizer.zero_grad()
        head(hidden, torch.multinomial(truth, 512, True)).backward()
        optimizer.step()
    torch.testing.assert_close(head.log_probs(hidden[0]).exp(), truth, rtol=0.1, atol=0.005)
    if name == "nce":
        assert abs((head.table.weight[:, 0] + head.table.bias).logsumexp(0)) < 0.03


def test_gradient_names_only_targets_and_negatives():
    head = build_head("importance", 4, np.ones(100_000), negatives=20)
    head(torch.randn(10, 4), torch.arange(10)).backward()
    assert 10 < head.table.weight.grad._nnz() <= 30


def test_distinct_negatives_come_as_often_as_the_proposal_says():
    head = build_head("nce", 2, [1, 10_000, 16, 81, 16, 1], negatives=3, replacement=False)
    groups = 20_000
    # The weights are 1, 1000, 8, 27, 8 and 1. Two words are certain, and the others share the third draw.
    expected = torch.tensor([1 / 18, 1, 8 / 18, 1, 8 / 18, 1 / 18]).double()
    torch.testing.assert_close(3 * head.proposal.probs, expected)
    negatives, q = head._draw(torch.zeros(groups, 1).long())
    assert (negatives.diff() > 0).all() and torch.equal(q, head.proposal.probs[negatives])
    torch.testing.assert_close(torch.bincount(negatives.flatten()).double() / groups, expected, atol=0.012, rtol=0)


def test_negatives_with_the_targets_estimate_the_normaliser_without_bias():
    head = random_head("importance", negatives=10, replacement=False)
    values = torch.rand(50).double()
    target = torch.randint(50, (2, 6)).repeat(2000, 1)
    negatives, q = head._draw(target)
    assert (negatives[:, None] == target[..., None]).any(2).all()
    assert (values[negatives] / (10 * q)).sum(1).mean().item() == pytest.approx(values.sum().item(), rel=0.03)


def test_importance_with_every_word_drawn_is_the_full_softmax():
    head = random_head("importance", negatives=60, replacement=False)
    hidden = torch.randn(9, 6)
    target = torch.randint(50, (9,))
    torch.testing.assert_close(head(hidden, target, reduction="none"), -head.log_prob(hidden, target))


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("negatives", [1, 8, 200])
def test_the_softmax_over_distinct_negatives_agrees_with_the_per_token_loss(negatives, sparse):
    head = random_head("importance", negatives=negatives, replacement=False, sparse=sparse)
    hidden = torch.randn(24, 6, requires_grad=True)
    target = torch.randint(50, (24,))
    found = []
    for reduction in ("sum", "none"):
        torch.manual_seed(3)
        loss = head(hidden, target, reduction=reduction).sum()
        found.append([loss, *gradients(loss, head, hidden)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
