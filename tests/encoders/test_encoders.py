import pytest
import torch
from toy import OWN_ENCODERS, gradients

from lmtrain.config.components import ENCODERS
from lmtrain.encoders.transformer import _attend, _attend_by_products
from lmtrain.runtime.errors import InputError

VARIANTS = [
    *((name, {}) for name in OWN_ENCODERS),
    ("lstm", {"layers": 2, "projection": 6}),
    ("gru", {"layers": 2, "projection": 6}),
    ("lstm", {"layers": 2, "projection": 6, "skip": True, "weight_drop": 0.3, "locked_dropout": True}),
    ("transformer", {"feedforward": 24, "layers": 1}),
    ("transformer", {"design": "rotary", "kv_heads": 1, "layers": 2}),
    ("cbow", {"window": 1}),
    ("feedforward", {"window": 1, "layers": 2}),
]


def build(name, **options):
    """Layers that start at zero get values, since they would hide all that comes before them."""
    encoder = ENCODERS.component(name)(ENCODERS.options(name, {"dim": 16} | options), 8)
    for param in encoder.parameters():
        if not param.any():
            torch.nn.init.normal_(param, std=0.2)
    return encoder


def inputs_seen(encoder, length, position):
    x = torch.randn(2, length, encoder.dim, requires_grad=True)
    (encoder(x, ())[0][0, position] @ torch.randn(encoder.dim)).backward()
    assert not x.grad[1].any()
    return torch.nonzero(x.grad[0].abs().sum(1))[:, 0].tolist()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_no_encoder_sees_the_future(name, options, training):
    encoder = build(name, dropout=0.1, **options).train(training)
    for position in range(20):
        assert max(inputs_seen(encoder, 20, position)) == position


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_state_makes_pieces_equal_the_whole(name, options):
    encoder = build(name, **options).eval()
    x = torch.randn(3, 30, encoder.dim)
    state = ()
    pieces = []
    for piece in x.split([1, 7, 1, 2, 14, 5], 1):
        hidden, state = encoder(piece, state)
        pieces.append(hidden)
        assert all(len(part) == 3 for part in state)
    torch.testing.assert_close(torch.cat(pieces, 1), encoder(x, ())[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", OWN_ENCODERS)
def test_compiled_encoder_gives_the_same_values_and_gradients(name, device):
    torch.compiler.reset()
    encoder = build(name).to(device)
    x = torch.randn(3, 8, 16, device=device, requires_grad=True)
    # torch leaves its own recurrent layers out of the graph. The others must have no break.
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(encoder, backend=backend, fullgraph=name not in ("lstm", "gru"))
    found = []
    for each in (encoder, compiled):
        _, state = each(x, ())
        hidden, _ = each(x, tuple(part.detach() for part in state))
        found.append([hidden, *gradients(hidden.sin().sum(), encoder, x)])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_transformer_evaluates_with_at_least_half_a_window_of_context():
    encoder = build("transformer").eval()
    assert [len(inputs_seen(encoder, 20, position)) for position in range(17)] == [
        *range(1, 9),
        5,
        6,
        7,
        8,
        5,
        6,
        7,
        8,
        5,
    ]


def test_transformer_tells_word_order():
    encoder = build("transformer", layers=1)
    x = torch.randn(1, 3, 16)
    assert not torch.allclose(encoder(x, ())[0][:, 2], encoder(x[:, [1, 0, 2]], ())[0][:, 2], atol=1e-5)


def test_two_sided_cbow_is_the_mean_of_both_sides_without_the_target():
    encoder = build("cbow", window=2, two_sided=True)
    x = torch.randn(1, 10, 16)
    assert inputs_seen(encoder, 10, 4) == [3, 4, 6, 7]  # input 5 is position 4's target
    torch.testing.assert_close(encoder(x, ())[0][0, 4], x[0, [3, 4, 6, 7]].mean(0))


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_weight_drop_is_the_plain_layer_with_some_recurrent_weights_gone(name):
    encoder = build(name, weight_drop=0.5)
    plain = build(name)
    x = torch.randn(3, 5, 16)
    hidden, _ = encoder(x, ())
    hidden.sin().sum().backward()
    kept = encoder.layers[0].weight_hh_l0.grad != 0
    assert 0.4 < kept.float().mean() < 0.6
    plain.load_state_dict(encoder.state_dict())
    torch.testing.assert_close(encoder.eval()(x, ())[0], plain(x, ())[0])
    plain.layers[0].weight_hh_l0.data *= 2 * kept
    torch.testing.assert_close(hidden, plain(x, ())[0])


def test_locked_dropout_keeps_its_mask_along_a_sequence_and_word_dropout_drops_every_use_of_a_word():
    encoder = build("lstm", dropout=0.5, locked_dropout=True, word_dropout=0.25)
    x = torch.ones(4, 500, 16)
    dropped = encoder.drop(x)
    assert (dropped == dropped[:, :1]).all() and (dropped[0] != dropped[1]).any() and dropped.max() == 2
    scales = encoder.drop_words(x, torch.arange(500).expand(4, -1))
    assert (scales == scales[:1, :, :1]).all() and scales.mean() == pytest.approx(1, abs=0.1)
    assert (scales == 0).float().mean() == pytest.approx(0.25, abs=0.07)
    assert torch.equal(encoder.eval().drop_words(encoder.drop(x), torch.zeros(4, 500).long()), x)


def test_skip_adds_the_embeddings():
    plain = build("gru", projection=6)
    skipping = build("gru", projection=6, skip=True)
    x = torch.randn(2, 3, 6)
    skipping.load_state_dict(plain.state_dict())
    torch.testing.assert_close(skipping(x, ())[0], plain(x, ())[0] + x)


def test_attention_dropout_acts_only_in_training_and_the_feedforward_width_is_as_given():
    encoder = build("transformer", attention_dropout=0.5, feedforward=24)
    x = torch.randn(2, 8, 16)
    assert not torch.equal(encoder(x, ())[0], encoder(x, ())[0])
    assert torch.equal(encoder.eval()(x, ())[0], encoder(x, ())[0])
    assert encoder.blocks[0].mlp_out.weight.shape == (16, 24)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_weight_drop_leaves_the_parameters_where_a_cuda_graph_expects_them(name, monkeypatch):
    @torch.no_grad()
    def flatten_as_cudnn_does(layer):
        flattened.append(layer)
        for weight in layer._flat_weights:
            weight.set_(weight.clone())

    flattened = []
    encoder = build(name, weight_drop=0.5)
    memory = [param.detach() for param in encoder.parameters()]
    monkeypatch.setattr(torch.nn.RNNBase, "flatten_parameters", flatten_as_cudnn_does)
    for is_training in (True, False, True):
        encoder.train(is_training)(torch.randn(3, 5, 16), ())[0].sum().backward()
    assert flattened
    assert [param.data_ptr() for param in encoder.parameters()] == [tensor.data_ptr() for tensor in memory]
    assert all(param.grad.any() for param in encoder.parameters())


@pytest.mark.parametrize(("steps", "is_masked"), [(7, False), (1, False), (3, True)])
@pytest.mark.parametrize("key_heads", [2, 6])
def test_attention_by_products_is_torchs_attention(steps, is_masked, key_heads):
    q = torch.randn(2, 6, steps, 4, requires_grad=True)
    k, v = (torch.randn(2, key_heads, 7, 4, requires_grad=True) for _ in "kv")
    visible = (torch.rand(2, 1, steps, 7) < 0.5).index_fill(3, torch.tensor(0), True) if is_masked else None
    found = []
    for attended in (_attend_by_products(q, k, v, visible), _attend(q, k, v, visible, 0.0)):
        found.append([attended, *torch.autograd.grad(attended.sin().sum(), [q, k, v])])
    torch.testing.assert_close(*found)


def test_query_heads_must_form_whole_groups():
    with pytest.raises(InputError, match=r"kv_heads \(3\) must divide"):
        build("transformer", kv_heads=3)
