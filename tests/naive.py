"""Each head's maths, a token and a decision at a time, for float64 heads."""

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from lmtrain.stats.ngram.lookups import text_log_probs


def features(head, context, units):
    """[N, units] from the hash, in Python's integers. Saved tables depend on it, so it must never change."""
    if getattr(head, "maxent", None) is None:
        return 0

    def signed(number):
        return (number + 2**63) % 2**64 - 2**63

    flat, multipliers = head.maxent.weight.flatten(), [pow(6364136223846793005, k, 2**63) for k in range(1, 10)]
    rows = []
    for history in context.tolist():
        hashed, total = 0, 0
        for k in range(head.options.maxent_order - 1):
            hashed = signed(hashed + (history[-1 - k] + 1) * multipliers[k])
            base = (signed((hashed ^ (hashed >> 31)) * multipliers[8]) >> 16) % (len(flat) - units + 1)
            total = total + flat[base : base + units]
        rows.append(total)
    return torch.stack(rows)


def shortlist_log_probs(head, hidden, context):
    """The n-gram is asked for every word, by scoring a text that ends in it."""
    listed, trie, order = len(head.listed.bias), head._ngram.trie, np.argsort(ranks(head))
    texts = [[*history, word] for history in context.tolist() for word in order[listed:]]
    rare = torch.tensor([text_log_probs(trie, np.array(text, np.uint32), 0)[-1] for text in texts]).to(hidden)
    gate = hidden @ head.gate.weight.T + head.gate.bias
    frequent = (hidden @ head.listed.weight.T + head.listed.bias).log_softmax(1) + logsigmoid(-gate)
    return torch.cat([frequent, rare.view(len(hidden), -1).log_softmax(1) + logsigmoid(gate)], 1)[:, ranks(head)]


def tree_log_probs(head, hidden, context):
    words, parent = head.vocab_size, head.parent.tolist()
    logits, row = hidden @ head.nodes.weight.T + head.nodes.bias + features(head, context, len(head.nodes.bias)), 0
    reach = {words: hidden.new_zeros(len(hidden))}
    for node in range(len(parent) - words):
        children = [vertex for vertex, above in enumerate(parent) if above == node]
        if len(children) == 2:
            decisions, row = [logsigmoid(logits[:, row]), logsigmoid(-logits[:, row])], row + 1
        else:
            decisions, row = logits[:, row : row + len(children)].log_softmax(1).T, row + len(children)
        reach |= {child: reach[words + node] + decision for child, decision in zip(children, decisions, strict=True)}
    return torch.stack([reach[word] for word in range(words)], 1)


def scores(head, hidden, context):
    return hidden @ head.table.weight.T + head.table.bias + features(head, context, len(head.table.bias))


def ranks(head):
    order = sorted(range(head.vocab_size), key=lambda word: -head.counts[word])
    return [order.index(word) for word in range(head.vocab_size)]


def adaptive_log_probs(head, hidden, context):
    top = (hidden @ head.top.weight.T + head.top.bias).log_softmax(1)
    frequent = top.shape[1] - len(head.tails)
    parts = [
        top[:, [frequent + i]] + scores(t, hidden @ t.projection, None).log_softmax(1) for i, t in enumerate(head.tails)
    ]
    return torch.cat([top[:, :frequent], *parts], 1)[:, ranks(head)]


def log_probs(name, head, hidden, context):
    if name == "hsm":
        return tree_log_probs(head, hidden, context)
    if name == "shortlist":
        return shortlist_log_probs(head, hidden, context)
    if name == "adaptive":
        return adaptive_log_probs(head, hidden, context)
    if name == "hybrid":
        leaves, rare = (
            tree_log_probs(head.frequent, hidden, context),
            log_probs("negative_sampling", head.rare, hidden, context),
        )
        return torch.cat([leaves[:, :-1], leaves[:, -1:] + rare], 1)[:, ranks(head)]
    if name == "negative_sampling":
        return (scores(head, hidden, context) + head.proposal.probs.log()).log_softmax(1)
    if hasattr(head, "table"):
        return scores(head, hidden, context).log_softmax(1)
    return head.log_probs(hidden, context=context)  # a head from outside: its own float64 distribution is the reference


def sampled_loss(name, k, a, target, negatives, q, target_q):
    """For one token with scores `a` [V]."""
    misses = negatives != target
    if name.endswith("importance"):
        return -torch.cat([a[[target]], (a[negatives] - (k * q).log())[misses]]).log_softmax(0)[0]
    if name == "nce":
        return -logsigmoid(a[target] - (k * target_q).log()) - logsigmoid((k * q).log() - a[negatives]).sum()
    if name == "negative_sampling":
        return -logsigmoid(a[target]) - logsigmoid(-a[negatives]).sum()
    assert name == "ranking"
    return (1 - a[target] + a[negatives])[misses].clamp(min=0).sum()


def losses(name, head, hidden, target, context, drawn):
    """[N] training losses. `drawn` is what the head's proposal returned, if it has one."""
    if name == "hybrid":
        rank, leaf = torch.tensor(ranks(head)).to(target)[target], head.frequent.vocab_size - 1
        loss, rare = (
            losses("hsm", head.frequent, hidden, rank.clamp(max=leaf), context, None),
            torch.nonzero(rank >= leaf)[:, 0],
        )
        if not len(rare):
            return loss
        return loss.index_add(
            0, rare, losses("negative_sampling", head.rare, hidden[rare], rank[rare] - leaf, context[rare], drawn)
        )
    if drawn is None:
        return -log_probs(name, head, hidden, context).gather(1, target[:, None])[:, 0]
    negatives, q, target_q = drawn
    k, size, a = head.options.negatives, target_q.shape[1], scores(head, hidden, context)
    return torch.stack(
        [
            sampled_loss(name, k, a[i], int(target[i]), negatives[i // size], q[i // size], target_q.flatten()[i])
            for i in range(len(target))
        ]
    )
