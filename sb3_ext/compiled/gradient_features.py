"""Approximate RND's errors and update on a ReLU network, without multiplying its features out.

A layer's part of phi(s, a) is the outer product of its input, which ends in a 1, and its signal for a.
``weights`` holds an (in + 1, out) block for each layer, and ``gap`` the same with k numbers in each place.
"""

import numpy as np

from sb3_ext.compiled.dense import add_transposed_times, times, times_transposed
from sb3_ext.compiled.jit import Cube, F, Indices, Matrix, Vector, kernel, part
from sb3_ext.compiled.sparse import Rows, add_outer_products, gram_of, input_product, squared_lengths
from sb3_ext.compiled.structs import Struct

TINY, U = F(1e-20), np.uint64


class Projection(Struct):
    """The frozen network, and the projection predictor on its gradients."""

    weights: Vector
    widths: Indices
    gap: Vector
    unit_length: bool
    ridge: float


@part
def _block(vector: Vector, widths: Indices, layer: int, k: int) -> Matrix:
    start = 0
    for earlier in range(layer):
        start += (widths[earlier] + 1) * widths[earlier + 1] * k
    n_rows, n_columns = widths[layer] + 1, widths[layer + 1] * k
    return vector[start : start + n_rows * n_columns].reshape((n_rows, n_columns))


@part
def _first_product(rows: Rows, block: Matrix) -> Matrix:
    """The sparse inputs, and their 1, times a first block."""
    product, last = input_product(rows, block[:-1], True), len(block) - 1
    for i in range(len(product)):
        for j in range(product.shape[1]):
            product[i, j] += block[last, j]
    return product


@part
def _factors(rows: Rows, weights: Vector, widths: Indices, actions: Indices) -> tuple[list, list]:
    """Each layer's inputs (but the first's) and its signals, shaped (batch * actions, out).

    With ``actions``, there is one for each row; with none, each row has them all.
    """
    first = _first_product(rows, _block(weights, widths, 0, 1))
    n, depth = len(first), len(widths) - 1
    inputs, product = [first], first
    for layer in range(1, depth):
        x = np.empty((n, widths[layer] + 1), F)
        for i in range(n):
            for j in range(widths[layer]):
                x[i, j] = product[i, j] if product[i, j] > 0 else F(0)
            x[i, widths[layer]] = 1
        inputs.append(x)
        if layer < depth - 1:
            product = times(x, _block(weights, widths, layer, 1))
    each = 1 if len(actions) else widths[-1]
    s = np.zeros((n * each, widths[-1]), F)
    for i in range(len(s)):
        s[i, actions[i] if len(actions) else i % each] = 1
    signals = [s for _ in range(depth)]
    for layer in range(depth - 1, 0, -1):
        x, above, weight = inputs[layer], s, _block(weights, widths, layer, 1)[:-1]
        s = np.empty((len(above), len(weight)), F)
        times_transposed(above, weight, s)
        for i in range(len(s)):
            row = i // each
            for j in range(s.shape[1]):
                s[i, j] *= F(1) if x[row, j] > 0 else F(0)
        signals[layer - 1] = s
    return inputs, signals


@part
def _add_errors(signals: Matrix, product: Matrix, errors: Matrix) -> None:
    """Add one layer's part of phi' gap, given its inputs' ``product`` with its block of the gap."""
    n_out, k, each = signals.shape[1], errors.shape[1], len(signals) // len(product)
    for i in range(len(signals)):
        own, terms = signals[i], product[i // each]
        if k == 4:  # the default, whose short inner loop would not vectorise
            a = b = c = d = F(0)
            for j in range(n_out):
                at = U(4) * U(j)
                a, b = a + own[j] * terms[at], b + own[j] * terms[at + U(1)]
                c, d = c + own[j] * terms[at + U(2)], d + own[j] * terms[at + U(3)]
            errors[i, 0], errors[i, 1] = errors[i, 0] + a, errors[i, 1] + b
            errors[i, 2], errors[i, 3] = errors[i, 2] + c, errors[i, 3] + d
            continue
        for j in range(n_out):
            piece = terms[j * k :]
            for e in range(k if own[j] else 0):
                errors[i, e] += own[j] * piece[e]


@part
def _squares(rows: Matrix) -> Vector:
    squares = np.empty(len(rows), F)
    for i in range(len(rows)):
        total = F(0)
        for j in range(rows.shape[1]):
            total += rows[i, j] * rows[i, j]
        squares[i] = total
    return squares


@kernel
def signed_errors(projection: Projection, rows: Rows) -> Cube:
    """phi' gap, shaped (batch, actions, k)."""
    weights, widths, gap = projection.weights, projection.widths, projection.gap
    n, n_actions, k = len(rows[0]), widths[-1], len(gap) // len(weights)
    inputs, signals = _factors(rows, weights, widths, widths[:0])
    errors, squares = np.zeros((n * n_actions, k), F), np.zeros(n * n_actions, F)
    for layer in range(len(signals)):
        x, block = inputs[layer], _block(gap, widths, layer, k)
        _add_errors(signals[layer], times(x, block) if layer else _first_product(rows, block), errors)
        of_inputs = _squares(x) if layer else squared_lengths(rows)
        of_signals, one = _squares(signals[layer]), F(layer == 0)
        for row in range(n):
            for i in range(row * n_actions, (row + 1) * n_actions):
                squares[i] += (of_inputs[row] + one) * of_signals[i]
    if projection.unit_length:
        for i in range(len(errors)):
            factor = F(1) / np.sqrt(squares[i] + TINY)
            for e in range(k):
                errors[i, e] *= factor
    return errors.reshape((n, n_actions, k))


@kernel
def root_mean_squares(errors: Cube) -> Matrix:
    """Over the last axis."""
    n, n_actions, k = errors.shape
    means = _squares(errors.reshape((n * n_actions, k)))
    for i in range(len(means)):
        means[i] = np.sqrt(means[i] / F(k))
    return means.reshape((n, n_actions))


@part
def _solve(matrix: Matrix, right: Matrix) -> Matrix:
    """Gauss-Jordan in place, for a positive definite matrix. numba takes seconds to compile LAPACK's."""
    for pivot in range(len(matrix)):
        for i in range(len(matrix)):
            factor = (matrix[i, pivot] / matrix[pivot, pivot]) * F(i != pivot)
            for j in range(len(matrix)):
                matrix[i, j] -= factor * matrix[pivot, j]
            for j in range(right.shape[1]):
                right[i, j] -= factor * right[pivot, j]
    for i in range(len(matrix)):
        for j in range(right.shape[1]):
            right[i, j] /= matrix[i, i]
    return right


@kernel
def project(projection: Projection, rows: Rows, actions: Indices) -> None:
    """gap -= X' (X X' + ridge I)^-1 X gap, where X holds these pairs' features."""
    weights, widths, gap = projection.weights, projection.widths, projection.gap
    n, k = len(actions), len(gap) // len(weights)
    inputs, signals = _factors(rows, weights, widths, actions)
    errors, gram = np.zeros((n, k), F), np.zeros((n, n), F)
    for layer in range(len(signals)):
        x, s, block = inputs[layer], signals[layer], _block(gap, widths, layer, k)
        _add_errors(s, times(x, block) if layer else _first_product(rows, block), errors)
        of_inputs = np.empty((n, n), F) if layer else gram_of(rows, widths[0])
        of_signals, one = np.empty((n, n), F), F(layer == 0)
        times_transposed(s, s, of_signals)
        if layer:
            times_transposed(x, x, of_inputs)
        for i in range(n):
            for j in range(n):
                gram[i, j] += (of_inputs[i, j] + one) * of_signals[i, j]
    # Scaling each phi to length 1 comes to the same as scaling its ridge by |phi|^2.
    for i in range(n):
        square = gram[i, i] + TINY if projection.unit_length else F(1)
        gram[i, i] += F(projection.ridge) * square
    shares = _solve(gram, errors)
    for layer in range(len(signals)):
        x, s, block = inputs[layer], signals[layer], _block(gap, widths, layer, k)
        outer, last = np.empty((n, block.shape[1]), F), len(block) - 1
        for i in range(n):
            for j in range(s.shape[1]):
                for e in range(k):
                    outer[i, j * k + e] = -s[i, j] * shares[i, e]
            for j in range(0 if layer else block.shape[1]):
                block[last, j] += outer[i, j]
        if layer:
            add_transposed_times(x, outer, block)
        else:
            add_outer_products(rows, outer, block[:last], True, np.empty(last, np.bool_))
