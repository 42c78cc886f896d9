"""The matrix products against NumPy's, on shapes that take each of their paths."""

import numpy as np
import pytest

from sb3_ext.compiled.dense import add_transposed_times, times, times_transposed
from sb3_ext.compiled.jit import Matrix, kernel


@kernel
def products(left: Matrix, right: Matrix, turned: Matrix, second: Matrix, third: Matrix) -> Matrix:
    times_transposed(left, turned, second)
    add_transposed_times(left, second, third)
    return times(left, right)


@pytest.mark.parametrize("n_rows", [1, 2, 3, 5, 9, 18])
@pytest.mark.parametrize(
    ("n_inner", "n_columns"),
    [(1, 1), (3, 16), (7, 5), (33, 48), (20, 17), (300, 128), (130, 117), (800, 700)],
)
def test_each_product(n_rows, n_inner, n_columns):
    rng = np.random.default_rng(0)
    left, right, start = (
        rng.normal(size=shape).astype("f") for shape in [(n_rows, n_inner), *[(n_inner, n_columns)] * 2]
    )
    second, third = np.full((n_rows, n_columns), np.nan, "f"), start.copy()
    first = products(left, right, right.T.copy(), second, third)
    np.testing.assert_allclose([first, second], [left @ right] * 2, atol=3e-4)
    np.testing.assert_allclose(third, start + left.T @ second, atol=1e-2)
