import heapq

import numpy as np
import pytest
import torch
from toy import shuffled_counts, toy_text

from lmtrain.config.components import TREES, HsmOptions
from lmtrain.stats import sequences
from lmtrain.stats.corpus import checked_corpus
from lmtrain.stats.trees import contexts, counted, exchange
from lmtrain.stats.trees.build import build_tree
from lmtrain.stats.trees.tree import Tree
from lmtrain.stats.trees.vectors import bisect


def toy_corpus(seed=0):
    words, tokens = np.unique(toy_text(3000).split(), return_inverse=True)
    return checked_corpus(np.append(np.bincount(tokens), [0, 0]), tokens, [*words, "x0", "x1"], seed)


def subtrees(tree):
    below = [set() for _ in tree.parent]
    for word in range(tree.words):
        vertex = word
        while (vertex := tree.words + tree.parent[vertex]) >= tree.words:
            below[vertex].add(word)
    return below[tree.words :]


def groups(corpus):
    return [{index for index, word in enumerate(corpus.words) if word[0] == letter} for letter in "abcdefx"]


@pytest.mark.parametrize("arity", [2, 3, 16])
@pytest.mark.parametrize("words", [2, 3, 17, 500])
def test_huffman_is_optimal(arity, words):
    weights = np.random.default_rng(words).exponential(size=words) ** 3
    heap, cost = sorted([*weights, *[0] * ((1 - words) % (arity - 1))]), 0
    while len(heap) > 1:
        heapq.heappush(heap, merged := sum(heapq.heappop(heap) for _ in range(arity)))
        cost += merged
    assert counted.huffman(weights, arity).layout.depth[:words] @ weights == pytest.approx(cost)


def test_depths():
    def depths(counts, **options):
        return build_tree(HsmOptions(**options), checked_corpus(counts)).layout.depth[: len(counts)]

    assert set(depths(shuffled_counts(10_000), tree="balanced")) == {13, 14}
    assert depths(shuffled_counts(10_000), tree="random", arity=10).max() == 4
    assert depths([5, *[0] * 4096]).max() == 13  # zero counts make no chain
    assert depths([0] * 8).tolist() == [3] * 8


def test_tree_drops_empty_and_single_child_nodes():
    assert Tree(np.array([4, 1, 1, 3, 0, 3, -1, 0]), 3).parent.tolist() == [0, 1, 1, -1, 0]


def test_expected_rows_match_a_simulation():
    corpus = checked_corpus(shuffled_counts(300))
    tree = build_tree(HsmOptions(tree="frequency_classes", tree_width=0.1), corpus)
    member = np.array([[word in below for word in range(300)] for below in subtrees(tree)])
    batches, widths = np.random.default_rng(0).choice(300, (2000, 20), p=corpus.unigram), np.diff(tree.layout.row_start)
    assert tree.rows_per_token(corpus.unigram) == pytest.approx((widths @ member)[batches].mean(), rel=0.02)
    assert tree.rows_per_batch(corpus.unigram, 20) == pytest.approx(
        (widths @ member[:, batches].any(2)).mean(), rel=0.02
    )


def test_bigram_counts_across_chunks(monkeypatch):
    monkeypatch.setattr(sequences, "_CHUNK_TOKENS", 100)
    corpus, expected = toy_corpus(), np.zeros((62, 62), int)
    np.add.at(expected, (corpus.tokens[1:], corpus.tokens[:-1]), 1)
    start, previous, times = sequences.count_bigrams(corpus.tokens, 62, None)
    assert np.array_equal(times, expected[np.repeat(np.arange(62), np.diff(start)), previous])
    assert len(times) == np.count_nonzero(expected)


def test_neighbour_counts_keep_each_offset_apart():
    tokens = np.random.default_rng(0).integers(9, size=300)
    context_ids = np.minimum(np.arange(10), 5)
    expected = np.zeros((10, 4, 6), int)
    for place, word in enumerate(tokens):
        for side, offset in enumerate((-1, 1, -2, 2)):
            if 0 <= place + offset < len(tokens):
                expected[word, side, context_ids[tokens[place + offset]]] += 1
    start, neighbours, times = contexts.tally(contexts.neighbours(tokens, context_ids), 10)
    found = np.zeros((10, 24), int)
    found[np.repeat(np.arange(10), np.diff(start)), neighbours] = times
    assert np.array_equal(found, expected.reshape(10, 24))


def test_in_a_short_text_the_following_word_tells_classes_apart():
    rng = np.random.default_rng(0)
    words = rng.integers(3, 23, size=2000)  # each follows 0, and its parity decides the next word
    tokens = np.stack([np.zeros_like(words), words, 1 + words % 2], 1).ravel()
    classes = exchange.exchange(tokens, checked_corpus(np.bincount(tokens)), 5, 0, print)[0].classes
    assert not set(classes[3::2]) & set(classes[4::2])


def test_spelling_tells_rare_words_apart_whose_neighbours_are_the_same():
    words = ["the", *(form.format(stem) for form in ("a{}ing", "a{}ous", "A{}ing") for stem in range(20)), ""]
    rare = np.tile(np.arange(1, 61), 3)
    tokens = np.stack([rare * 0, rare * 0, rare, rare * 0], 1).ravel()
    corpus = checked_corpus(np.bincount(tokens, minlength=62), tokens, words)
    classes = exchange.exchange(tokens, corpus, 4, 0, print)[0].classes
    assert [len(set(group)) for group in classes[1:61].reshape(3, 20)] == [1, 1, 1]
    assert len(set(classes)) == 5  # those three, "the", and the word that the text lacks


def test_words_that_the_text_lacks_take_no_context():
    tokens, words = np.arange(400, 420), [chr(0x4E00 + word) for word in range(420)]
    for _, endings in contexts._spellings(tokens, words):
        assert endings.tolist() == list(range(20))


def test_endings_past_the_limit_share_a_context(monkeypatch):
    monkeypatch.setattr(contexts, "_MOST_ENDINGS", 10)
    monkeypatch.setattr(contexts, "_NEIGHBOUR_WORDS", 5)
    tokens = np.arange(500)
    corpus = checked_corpus(np.ones(500), tokens, [chr(0x4E00 + word) for word in tokens])
    assert contexts.count_contexts(tokens, corpus, 4).previous.max() == 4 * 5 + 3 * 10 - 1


@pytest.mark.parametrize("short_text_tokens", [0, 10**6])
def test_exchange_finds_planted_classes_and_sets_unseen_words_apart(monkeypatch, short_text_tokens):
    monkeypatch.setattr(contexts, "_SHORT_TEXT_TOKENS", short_text_tokens)
    corpus = toy_corpus()
    classes = exchange.exchange(corpus.tokens, corpus, 6, 0, print)[0].classes
    assert sorted(map(sorted, groups(corpus))) == sorted(np.flatnonzero(classes == c).tolist() for c in range(7))


def test_exchange_ends_where_no_single_move_raises_the_likelihood(monkeypatch):
    monkeypatch.setattr(exchange, "_CONVERGED_GAIN", 0)
    monkeypatch.setattr(contexts, "_SHORT_TEXT_TOKENS", 0)
    tokens = np.random.default_rng(0).zipf(1.3, 3000) % 80
    classes = exchange.exchange(tokens, checked_corpus(np.bincount(tokens)), 5, 0, print)[0].classes

    def likelihood(classes):
        pairs = torch.from_numpy(
            np.bincount(tokens[:-1] * 5 + classes[tokens[1:]], minlength=400).reshape(80, 5)
        ).double()
        return pairs.xlogy(pairs).sum() - pairs.sum(0).xlogy(pairs.sum(0)).sum()

    moves = (np.where(np.arange(80) == word, c, classes) for word in range(80) for c in range(5))
    assert max(map(likelihood, moves)) <= likelihood(classes) + 1e-5


def test_learned_binary_gives_each_planted_class_a_subtree():
    corpus = toy_corpus()
    found = subtrees(build_tree(HsmOptions(tree="learned_binary"), corpus))
    assert all(group in found for group in groups(corpus))


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_equal_features_give_huffman(value):
    corpus = checked_corpus(shuffled_counts(200))
    tree = bisect(np.full((200, 5), value), corpus.unigram, 0)
    assert np.array_equal(tree.parent, counted.huffman(corpus.unigram).parent)


def test_outlying_features_make_no_chain():
    angles = 0.9 ** np.arange(2000)
    tree = bisect(np.stack([np.cos(angles), 1e30 * np.sin(angles)], 1), np.full(2000, 1 / 2000), 0)
    assert tree.layout.depth.max() < 50 and set(np.diff(tree.layout.child_start)) == {2}


@pytest.mark.parametrize("kind", TREES)
def test_trees_depend_on_the_seed_and_not_on_threads(kind):
    tokens = np.random.default_rng(0).zipf(1.2, 20_000) % 1500

    def parent(seed, threads):
        torch.set_num_threads(threads)
        return build_tree(HsmOptions(tree=kind), checked_corpus(np.bincount(tokens), tokens, seed=seed)).parent.tolist()

    assert parent(0, 1) == parent(0, 3)
    assert (parent(0, 1) != parent(1, 1)) == (kind in ("random", "auto") or kind.startswith("learned"))


def test_wider_trees_read_more_rows_and_large_vocabularies_stay_sparse():
    corpus = checked_corpus(1 / np.arange(1, 100_001))
    trees = [build_tree(HsmOptions(tree="frequency_classes", tree_width=width), corpus) for width in (0.25, 1, 4)]
    rows = [tree.rows_per_token(corpus.unigram) for tree in trees]
    assert rows == sorted(rows)
    assert trees[1].rows_per_batch(corpus.unigram, 2048) < 0.2 * trees[1].rows
