import pytest
import torch

from lmtrain.encoders.dropout import dropout


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_masks_are_independent_scaled_and_repeated_in_the_gradient(p):
    x = torch.ones(400, 500, requires_grad=True)
    first = dropout(x, p, True)
    second = dropout(x, p, True)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert (first == 0).float().mean().item() == pytest.approx(p, abs=0.004)
    for other in (second, first.roll(1, 0), first.roll(1, 1)):
        assert ((first == 0) & (other == 0)).float().mean().item() == pytest.approx(p * p, abs=0.004)
    grad = torch.randn(500, 400).T
    first.backward(grad)
    torch.testing.assert_close(x.grad, first.detach() * grad)


def test_mask_follows_the_seed_and_not_the_threads():
    x = torch.ones(1001)
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        torch.manual_seed(5)
        results.append(dropout(x, 0.5, True))
    assert torch.equal(*results)
    assert dropout(x, 0.5, False) is x


def test_bf16_has_the_mask_of_float32():
    x = torch.randn(50, 40).bfloat16()
    results = []
    for each in (x, x.float()):
        torch.manual_seed(5)
        results.append(dropout(each, 0.25, True))
    assert torch.equal(results[0], results[1].bfloat16())


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_graph_draws_a_new_mask_for_each_call_and_repeats_it_in_the_gradient(backend):
    compiled = torch.compile(lambda x: (dropout(x, 0.5, True), dropout(x, 0.5, True)), backend=backend, fullgraph=True)
    x = torch.ones(400, 500, requires_grad=True)
    torch.manual_seed(5)
    first, second = compiled(x)
    for other in (second, *compiled(x)):
        assert ((first == 0) & (other == 0)).float().mean().item() == pytest.approx(0.25, abs=0.004)
    (first + 2 * second).sum().backward()
    assert torch.equal(x.grad, first + 2 * second)
    torch.manual_seed(5)
    assert torch.equal(compiled(x)[0], first)
