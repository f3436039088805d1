"""`head.tie` under a tree: a word's embedding is the sum of the rows on its path."""

import copy

import pytest
import torch
from toy import gradients, random_model

from lmtrain.runtime.errors import InputError
from lmtrain.stats.trees.word_rows import fitted_rows, path_sums

TREES = [
    ["head.tree=huffman"],
    ["head.tree=huffman", "head.arity=3"],
    ["head.tree=learned_classes"],
    ["head.tree=learned_binary"],
    ["head.tree=frequency_classes", "head.sparse=false"],
]


def naive_embedding(model, word):
    tree = model.head.tree.layout
    total = 0
    vertex = word
    while (node := tree.parent[vertex]) >= 0:
        rows = model.head.nodes.weight[tree.row_start[node] : tree.row_start[node + 1]]
        total = total + (torch.cat([rows, -rows]) if len(rows) == 1 else rows)[tree.slot[vertex]]
        vertex = model.head.vocab_size + node
    return model.embedding.words.gain * total


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("keys", TREES, ids=" ".join)
def test_embeddings_and_their_gradients_are_those_of_the_paths_sums(keys, fused):
    model = random_model("head.tie=true", f"head.fused={fused}", *keys)
    ids = torch.cat([torch.arange(50), torch.randint(50, (22,))]).view(3, -1)
    weights = torch.randn(*ids.shape, 8)
    found = model.embedding(ids)
    expected = torch.stack([naive_embedding(model, word) for word in ids.flatten().tolist()]).view_as(found)
    torch.testing.assert_close(found, expected)
    both = (gradients((each * weights).sum(), model) for each in (found, expected))
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-5)
    sums = path_sums(model.head.tree, model.head.nodes.weight.detach())
    torch.testing.assert_close(model.embedding.words.gain * sums, expected.flatten(0, 1)[:50])


@pytest.mark.parametrize("input_", ["table", "features"])
def test_the_input_has_no_word_table_and_a_copy_reads_its_own_head(input_):
    untied = random_model(f"input.name={input_}")
    model = random_model(f"input.name={input_}", "head.tie=true")
    assert model.parameter_count() == untied.parameter_count() - 50 * 8 + 8
    before = model.embedding.word_vectors()
    twin = copy.deepcopy(model)
    twin.head.nodes.weight.data *= 2
    torch.testing.assert_close(twin.embedding.word_vectors(), 2 * before)
    torch.testing.assert_close(model.embedding.word_vectors(), before)


def test_rows_fitted_to_a_binary_trees_own_sums_come_close_to_them():
    head = random_model("head.tree=balanced").head
    sums = path_sums(head.tree, head.nodes.weight.detach())
    fitted = path_sums(head.tree, fitted_rows(head.tree, sums, head.word_counts().unigram ** 0))
    assert (fitted - sums).norm() < 0.2 * sums.norm()


def test_an_input_without_a_word_table_is_refused():
    with pytest.raises(InputError, match="AdaptiveInput has no word table"):
        random_model("input.name=adaptive", "head.tie=true")
