import numpy as np
import pytest

from lmtrain.runtime.tiles import matmul, transpose


@pytest.mark.parametrize("sizes", [(1, 1, 1), (8, 3, 16), (7, 0, 15), (9, 40, 17), (50, 5, 70)])
@pytest.mark.parametrize("order", "CF")
def test_matmul_matches_numpy_and_writes_only_its_result(sizes, order):
    (rows, inner, columns), random = sizes, np.random.default_rng(0)
    a = np.asarray(random.standard_normal((rows, inner), np.float32), order=order)
    b = random.standard_normal((inner, columns), np.float32)
    frame = np.full((rows + 2, columns + 2), 7, np.float32)
    matmul(frame[1:-1, 1:-1], a, b)
    np.testing.assert_allclose(frame, np.pad(a @ b, 1, constant_values=7), atol=1e-5)


def test_transpose():
    matrix, out = np.arange(450, dtype=np.float32).reshape(150, 3), np.empty((3, 150), np.float32)
    transpose(out, matrix)
    assert np.array_equal(out, matrix.T)
