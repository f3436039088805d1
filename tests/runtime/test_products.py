import numpy as np
import pytest
import torch

from lmtrain.heads import build_head, head_names
from lmtrain.heads.kernels import softmax
from lmtrain.runtime import arithmetic

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

LAYOUTS = {
    "rows": lambda rows, columns: torch.randn(rows, columns),
    "columns": lambda rows, columns: torch.randn(columns, rows).T,
    "strided": lambda rows, columns: torch.randn(rows, columns + 1)[:, 1:],
}


def use_onednn(monkeypatch, wanted):
    monkeypatch.setattr(arithmetic, "_PREFERS_ONEDNN", wanted)
    monkeypatch.setattr(arithmetic, "_LEAST_WORK", 0)


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
@pytest.mark.parametrize("sizes", [(40, 30, 3), (3, 30, 40), (1, 1, 1), (5, 1, 7)])
@pytest.mark.parametrize("biased", [False, True])
def test_product_matches_torch(monkeypatch, left, right, sizes, biased):
    use_onednn(monkeypatch, True)
    torch.manual_seed(0)
    inputs = [LAYOUTS[left](*sizes[:2]), LAYOUTS[right](*sizes[1:]), torch.randn(sizes[2], 2)[:, 0]][: 2 + biased]
    a, b, *bias = (tensor.requires_grad_() for tensor in inputs)
    ours, plain, weights = arithmetic.product(a, b, *bias), sum(bias, a @ b), torch.randn(sizes[::2])
    assert "_Product" in ours.grad_fn.name()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, weights) for result in (ours, plain)))


@pytest.mark.parametrize("name", [name for name in head_names() if name != "shortlist"])
def test_heads_agree_in_both_libraries(monkeypatch, name):
    monkeypatch.setattr(softmax, "CHUNK_ELEMENTS", 1 << 14)  # several chunks

    def results(by_onednn):
        use_onednn(monkeypatch, by_onednn)
        torch.manual_seed(0)
        head = build_head(name, 16, np.arange(1.0, 301), **({"arity": 40} if name == "hsm" else {}))
        for param in head.parameters():
            param.data.normal_(std=0.3)
        hidden, target = torch.randn(600, 16, requires_grad=True), torch.randint(300, (600,))
        loss = head(hidden, target)
        gradients = torch.autograd.grad(loss, [hidden, *head.parameters()])
        return loss, head.log_prob(hidden, target), head.log_probs(hidden), [part.to_dense() for part in gradients]

    torch.testing.assert_close(results(True), results(False))
