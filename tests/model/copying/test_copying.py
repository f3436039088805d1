from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from toy import OWN_ENCODERS, metrics, random_model

import lmtrain
from lmtrain.heads import head_names
from lmtrain.model.copying.attention import Window, log_attention, reference_loss
from lmtrain.model.copying.attention_cpu import fused_loss
from lmtrain.model.copying.pointer import CachePointer
from lmtrain.stats.sequences import document_positions

CLOSE = {"rtol": 1e-3, "atol": 1e-4, "check_dtype": False}


def random_window(steps, past, size, scale=1.0):
    queries, keys = scale * torch.randn(3, steps, 8), torch.randn(3, steps, 8)
    all_keys, ids = torch.cat([torch.randn(3, past, 8), keys], 1), torch.randint(9, (3, past + steps)) ** 2 // 20
    ids[ids == 3] = 4096  # in the kernel's bucket of word 0
    window = Window(queries, torch.randn(3, steps), keys, all_keys, ids, torch.randn(size), torch.randn(3, steps, 3))
    leaves = queries, window.sentinel, keys, window.by_distance, window.by_match
    return window, [part.requires_grad_() for part in leaves]


def read(model, ids, state=()):
    size = model.context_size
    return model.read(ids, torch.nn.functional.pad(ids, (size - 1, 0)).unfold(1, size, 1), state)


def test_worked_value():
    """Equal attention on the sentinel and on the last 3 of the words 7, 7, 2, 7."""
    keys = torch.zeros(1, 4, 4)
    window = Window(keys, torch.zeros(1, 4), keys, keys, torch.tensor([[7, 7, 2, 7]]), torch.zeros(3), keys)
    for loss in (fused_loss, reference_loss):
        total, shares = loss(window, torch.tensor([[2, -100, -100, 7]]), torch.full((1, 4), 0.2).log())
        assert total.item() == pytest.approx(-np.log(0.2 / 2) - np.log(0.2 / 4 + 2 / 4))
        assert shares[0].tolist() == pytest.approx([1, 0, 0, 0.05 / 0.55])


def test_a_place_gains_for_each_word_before_it_that_is_among_the_latest():
    """After 1 2, the 5 follows both words, the 6 follows one, and the 1 before the 4 is outside the window."""
    ids, keys = torch.tensor([[1, 2, 4, 1, 2, 5, 2, 6, 1, 2]]), torch.zeros(1, 10, 4)
    gains = torch.tensor([2.0, 3, 5]).log().expand(1, 10, 3)
    weights = log_attention(Window(keys, torch.zeros(1, 10), keys, keys, ids, torch.zeros(9), gains))[0, -1].exp()
    assert (weights / weights[-1]).tolist() == pytest.approx([1, 2, 1, 1, 6, 1, 2, 1, 1, 1])


def test_a_cache_key_is_its_word_and_the_direction_of_the_query_before_it():
    pointer, (hidden, embedded) = CachePointer(8, 5, 0), torch.randn(2, 1, 4, 8)
    window, _ = pointer(hidden, embedded, torch.zeros(1, 4).long(), ())
    words = 0.06 * pointer.word_keys(embedded / embedded.square().mean(2, keepdim=True).sqrt())
    directions = window.queries / window.queries.norm(dim=2, keepdim=True)
    torch.testing.assert_close(window.keys[:, 0], words[:, 0])
    torch.testing.assert_close(window.keys[:, 1:], words[:, 1:] + 6 * directions[:, :-1])


def test_dropout_of_the_last_state_leaves_the_window_alone():
    model = random_model("head.copy_window=6", "encoder.name=cbow", "encoder.dropout=0.5")
    model.encoder.drop_words = lambda embedded, _: 0 * embedded  # so that only the last dropout could add noise
    model.encoder.register_forward_hook(lambda _, __, result: (result[0] + 1, result[1]))
    ids = torch.randint(12, (2, 9))
    first, second = read(model, ids)[0], read(model, ids)[0]
    assert not torch.equal(first.hidden, second.hidden)
    assert torch.equal(first.attention, second.attention)


@pytest.mark.parametrize(("steps", "past", "size"), [(1, 0, 1), (5, 0, 20), (7, 19, 20), (150, 3, 10), (130, 99, 100)])
@pytest.mark.parametrize(("threads", "has_documents"), [(1, False), (2, False), (2, True)])
def test_kernel_matches_the_reference_in_values_and_gradients(steps, past, size, threads, has_documents):
    torch.set_num_threads(threads)
    (window, leaves), target = random_window(steps, past, size), torch.randint(6, (3, steps))
    if has_documents:
        window = window._replace(reach=document_positions(window.ids, eos=2)[:, past:])
    target[1, steps // 2 :], from_head, found = -100, -10 * torch.rand(3, steps), []
    for loss in (fused_loss, reference_loss):
        total, shares = loss(window, target, from_head)
        found.append([total, shares, *torch.autograd.grad(0.3 * total, leaves, materialize_grads=True)])
    torch.testing.assert_close(*found, **CLOSE)


def test_triton_matches_the_reference_among_short_documents(device):
    pytest.importorskip("triton")
    from lmtrain.model.copying.attention_triton import copy_loss

    window, leaves = random_window(20, 9, 10)
    window = window._replace(reach=document_positions(window.ids, eos=2)[:, 9:])
    window = Window(*(part.to(device) for part in window))
    target = torch.randint(4, (3, 20), device=device)
    from_head = -10 * torch.rand(3, 20, device=device)
    totals = copy_loss(window, target, from_head, from_head), reference_loss(window, target, from_head)[0]
    found = [[total, *torch.autograd.grad(total, leaves, retain_graph=True)] for total in totals]
    torch.testing.assert_close(*found, **CLOSE)


def test_kernel_is_finite_at_extremes_and_shows_a_nan():
    (window, leaves), target = random_window(9, 4, 6, scale=300), torch.randint(12, (3, 9))
    total, _ = fused_loss(window, target, torch.full((3, 9), -2000.0))
    assert all(part.isfinite().all() for part in (total, *torch.autograd.grad(total, leaves)))
    window.all_keys[0, 5, 0] = torch.nan
    assert fused_loss(window, target, torch.zeros(3, 9))[0].isnan()


@pytest.mark.parametrize("name", head_names())
@torch.no_grad()
def test_mixture_is_normalised_and_all_views_of_it_agree(name):
    model, ids = (
        random_model(f"head.name={name}", "head.copy_window=6", "head.copy_matches=2").eval(),
        torch.randint(12, (2, 9)),
    )
    positions, target = read(model, ids)[0].flat(), torch.randint(12, (18,))
    log_probs = positions.log_probs()
    torch.testing.assert_close(log_probs.exp().sum(1), torch.ones(18))
    own = log_probs.gather(1, target[:, None])
    torch.testing.assert_close(positions.log_prob(target), own[:, 0], **CLOSE)
    assert torch.equal(positions.ranks(target), 1 + (log_probs > own).sum(1))
    owner, words = torch.arange(18).repeat_interleave(30), torch.randint(15, (18 * 30,))
    torch.testing.assert_close(positions.pair_log_probs(owner, words), log_probs[owner, words], **CLOSE)
    torch.testing.assert_close(read(model, ids)[0].last().log_probs_of(words), log_probs[8, words], **CLOSE)
    for k in (1, 4, 50):
        values, best = positions.topk(k)
        torch.testing.assert_close(values, log_probs.topk(k).values, **CLOSE)
        torch.testing.assert_close(values, log_probs.gather(1, best), **CLOSE)
    for t in (0, 8):  # a window that reaches before the text, and a full one
        drawn, expected = positions.take(torch.full((10_000,), t)).sample(), 10_000 * log_probs[t].exp()
        assert ((torch.bincount(drawn, minlength=50) - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


@pytest.mark.parametrize("name", ["hsm", "softmax", "adaptive", "shortlist"])
def test_training_an_exact_head_follows_the_gradient_of_the_mixture(name):
    model, ids, found = random_model(f"head.name={name}", "head.copy_window=6"), torch.randint(12, (2, 10)), []
    inputs, target = ids[:, :-1], ids[:, 1:]
    trained, exact = read(model, inputs)[0].loss(target), -read(model, inputs)[0].log_prob(target).sum()
    for loss in (trained, exact):
        gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        found.append([loss, *(gradient.to_dense() for gradient in gradients)])
    torch.testing.assert_close(*found, **CLOSE)


@pytest.mark.parametrize("name", ["importance", "nce", "negative_sampling", "ranking", "hybrid"])
def test_a_sampled_head_estimates_what_it_adds_to_the_mixture(name):
    head = random_model(f"head.name={name}", "head.negatives=50", "head.replacement=false").head
    hidden, target = torch.randn(2, 30, 8), torch.randint(50, (2, 30))
    target[0, :3] = -100
    losses, estimates = head.losses_and_estimates(hidden, target, torch.zeros(2, 30, 1).long())
    torch.testing.assert_close(losses, head(hidden, target, reduction="none"))
    torch.testing.assert_close(estimates, head.log_prob(hidden, target), **CLOSE)  # exact, as every word is drawn


@pytest.mark.parametrize("encoder", OWN_ENCODERS)
def test_state_makes_pieces_equal_the_whole(encoder):
    keys = (
        f"encoder.name={encoder}",
        "head.copy_window=9",
        "head.copy_matches=3",
        "input.name=features",
        "input.word_order=4",
    )
    model, ids, state, pieces = random_model(*keys).eval(), torch.randint(50, (3, 30)), (), []
    for piece in ids.split([1, 1, 7, 2, 14, 5], 1):
        positions, state = read(model, piece, state)
        pieces.append(positions.log_probs())
    torch.testing.assert_close(torch.cat(pieces, 1), read(model, ids)[0].log_probs(), **CLOSE)


def test_blocks_of_positions_give_the_attention_of_the_whole(monkeypatch):
    window, _ = random_window(40, 6, 9)
    whole = log_attention(window)
    monkeypatch.setattr("lmtrain.model.copying.attention._BLOCK", 7)
    torch.testing.assert_close(log_attention(window), whole)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.element_size())
        return result


def test_a_long_prompt_and_many_candidates_take_linear_memory(fit):
    fit("head.copy_window=256", "trainer.max_steps=1")
    model, words = lmtrain.load("run"), [f"{group}{index}" for group in "abcdef" for index in range(5)]
    prompt = " ".join(words * 700)
    with LargestTensor() as largest:
        found = dict(model.predict(prompt, k=62))
    assert largest.elements <= 8192 * 128
    [with_end] = model.score([prompt])
    assert found["a0"] + model.predict(f"{prompt} a0", 1, starts_with="<e")[0][1] - found["<eos>"] == pytest.approx(
        model.score([f"{prompt} a0"])[0] - with_end, abs=1e-3
    )
    with LargestTensor() as largest:
        model.candidates(model.start(50), words * 10)
    assert largest.elements <= 4 * (50 * 300 + 50 * 256)


@pytest.mark.parametrize("head", ["hsm", "nce"])
def test_a_run_learns_to_repeat_words_and_its_export_predicts_them(fit, cli, head):
    for name, lines in (("train", 1500), ("valid", 60)):
        pairs = np.random.default_rng(lines).integers(200, size=(lines, 2))
        Path(f"{name}.txt").write_text("".join(f"a{a} b{b} again a{a} b{b}\n" for a, b in pairs))
    fit(f"head.name={head}", "head.copy_window=5", "data.mode=sentences", "trainer.max_steps=120")
    assert metrics("run", "val/ppl")[120] < 1.4 * 200 ** (2 / 6)  # only the first two words are unknown
    cli("export", "run", "--out", "model")
    model = lmtrain.load("model")
    assert cli("eval", "model", "--data", "valid.txt", "--json").json["ppl"] == metrics("run", "val/ppl")[120]
    words = ["a3", "b141", "again", "a3", "b141", "<eos>"]
    steps = [dict(model.predict(" ".join(words[:index]), k=500))[word] for index, word in enumerate(words)]
    assert sum(steps) == pytest.approx(model.score(["a3 b141 again a3 b141"])[0], abs=1e-4)
    assert model.predict("a3 b141 again a3", k=1, starts_with="b1")[0] == ("b141", pytest.approx(steps[4], abs=1e-5))
    assert model.generate("a3 b141", temperature=0) == "a3 b141 again a3 b141"


def test_another_head_keeps_the_window():
    Path("base.yaml").write_text("head: {name: hsm, tree: balanced, copy_window: 7}")
    assert lmtrain.load_config("base.yaml", ["head.name=nce"]).head.copy_window == 7


@pytest.mark.parametrize("keys", [["input.name=features", "optim.name=muon"], ["input.name=adaptive", "head.name=nce"]])
def test_bf16_trains_about_as_float32_does(fit, keys):
    for precision in ("32", "bf16"):
        shared = "head.copy_window=12", "encoder.skip=true", "trainer.max_steps=20"
        fit(*keys, *shared, f"trainer.precision={precision}", f"run.dir={precision}")
    assert metrics("bf16", "val/ppl") == pytest.approx(metrics("32", "val/ppl"), rel=0.03)
