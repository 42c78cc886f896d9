"""Matrix products. BLAS first copies both matrices, which takes longer than a thin product itself."""

import numpy as np

from sb3_ext.compiled.jit import F, Matrix, part

THIN = 8


@part
def times(left: Matrix, right: Matrix) -> Matrix:
    """left right."""
    if min(left.shape) > THIN:
        return np.dot(left, right)
    product = np.zeros((len(left), right.shape[1]), F)
    for i in range(len(left)):
        for inner in range(len(right)):
            factor = left[i, inner]
            if factor != 0:
                for j in range(right.shape[1]):
                    product[i, j] += factor * right[inner, j]
    return product


@part
def times_transposed(left: Matrix, right: Matrix, product: Matrix) -> None:
    """product = left right'."""
    if min(len(left), len(right)) > THIN // 2:
        np.dot(left, right.T, product)
        return
    for i in range(len(left)):
        for j in range(len(right)):
            total = F(0)
            for inner in range(left.shape[1]):
                total += left[i, inner] * right[j, inner]
            product[i, j] = total


@part
def add_transposed_times(left: Matrix, right: Matrix, total: Matrix) -> None:
    """total += left' right."""
    if min(left.shape) > THIN:
        product, flat = np.dot(left.T, right).reshape(total.size), total.reshape(total.size)
        for j in range(len(flat)):
            flat[j] += product[j]
        return
    for inner in range(len(left)):
        for i in range(len(total)):
            factor = left[inner, i]
            if factor != 0:
                for j in range(right.shape[1]):
                    total[i, j] += factor * right[inner, j]
