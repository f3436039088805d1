import numpy as np
import pytest
import torch

from lmtrain.sparse.gradients import row_gradient, stable_order
from lmtrain.sparse.table import Table


@pytest.mark.parametrize("shape", [(9,), (9, 5), (9, 2, 3)])
def test_repeated_rows_are_summed_as_torch_sums_them(shape):
    rows = torch.randint(9, (40,))
    values = torch.randn(40, *shape[1:])
    ours = row_gradient(rows, values, torch.Size(shape))
    assert torch.equal(ours.indices()[0], rows.unique())
    torch.testing.assert_close(ours.to_dense(), torch.zeros(shape).index_add(0, rows, values))


def test_equal_ids_keep_their_order():
    ids = np.random.default_rng(0).integers(2**31 - 9, 2**31, 500, dtype=np.int32)
    assert np.array_equal(stable_order(ids), ids.argsort(kind="stable"))


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("tokens", [0, 30])
def test_weighted_sums_are_those_of_the_rows_looked_up(sparse, tokens):
    table = Table(200, 5, std=1, sparse=sparse)
    ids = torch.randint(200, (tokens, 4), dtype=torch.int32)
    weights = torch.randint(-1, 2, ids.shape, dtype=torch.int8)
    scale = torch.randn(tokens, 5)
    found = table.weighted_sums(ids, weights)
    expected = (table.weight[ids] * weights[..., None]).sum(1)
    ours, theirs = (torch.autograd.grad(each, table.weight, scale)[0] for each in (found, expected))
    torch.testing.assert_close((found, ours.to_dense()), (expected, theirs))
    assert not sparse or ours.indices()[0].tolist() == ids[weights != 0].unique().tolist()
