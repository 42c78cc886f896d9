"""The sgd predictor's errors and step for one layer, on only those features that are not zero.

The layer's part of phi is the outer product of its inputs and signals. Its part of the gap is (in, out, k).
"""

import numpy as np

from sb3_ext.compiled.dense import copy_columns
from sb3_ext.compiled.jit import Cube, F, Matrix, Single, Vector, inlined, kernel, part
from sb3_ext.compiled.lanes import LANES, load, store
from sb3_ext.compiled.rmsprop import rmsprop
from sb3_ext.compiled.scratch import clear_scratch, empty_matrix, rewind_scratch, scratch_mark
from sb3_ext.compiled.sparse import input_product, sparse_rows

# For this many rows, it pays to fetch each output's part of the gap only once.
MANY_ROWS = 5


@inlined
def _is_used(signals: Cube, row: int, output: int) -> bool:
    """Whether it has a signal for any action."""
    is_used = False
    for action in range(signals.shape[1]):
        is_used |= signals[row, action, output] != 0
    return is_used


@inlined
def _add_scaled(terms: Vector, factor: Single, total: Vector) -> None:
    for e in range(0, len(total), LANES):
        store(total, e, load(total, e) + load(terms, e) * factor)


@part
def _add_by_output(inputs: Matrix, signals: Cube, gap: Cube, errors: Cube) -> None:
    """Each output's part of the gap is multiplied by only the rows that have a signal there."""
    clear_scratch()
    (n, n_actions, n_out), (n_in, _, k) = signals.shape, gap.shape
    (bounds, columns, values), flat = sparse_rows(inputs), gap.reshape((n_in, n_out * k))
    own, mark = empty_matrix(n_in, k), scratch_mark()
    rows, chosen = np.empty(n, np.int64), np.empty_like(bounds)
    for j in range(n_out):
        count = 0
        for row in range(n):
            rows[count], chosen[count, 0], chosen[count, 1] = row, bounds[row, 0], bounds[row, 1]
            count += _is_used(signals, row, j)
        copy_columns(flat, j * k, own[: n_in * (count > 0)], 0, k)
        products = input_product((chosen[:count], columns, values), own, True)
        for place, action in np.ndindex(count, n_actions):
            _add_scaled(products[place], signals[rows[place], action, j], errors[rows[place], action])
        rewind_scratch(mark)


@kernel
def add_errors(inputs: Matrix, signals: Cube, gap: Cube, errors: Cube) -> None:
    """``errors``, shaped (batch, actions, k), gains phi' gap."""
    (n, n_actions, n_out), (n_in, _, k) = signals.shape, gap.shape
    if n >= MANY_ROWS:
        _add_by_output(inputs, signals, gap, errors)
        return
    places = np.empty(n_out, np.int64)
    for row in range(n):
        count = 0
        for j in range(n_out):
            places[count] = j
            count += _is_used(signals, row, j)
        product = np.zeros((count, k), F)
        for i in range(n_in):
            for j in range(count if inputs[row, i] != 0 else 0):
                _add_scaled(gap[i, places[j]], inputs[row, i], product[j])
        for action, j in np.ndindex(n_actions, count):
            _add_scaled(product[j], signals[row, action, places[j]], errors[row, action])


@kernel
def step(
    inputs: Matrix,
    signals: Matrix,
    slopes: Matrix,
    gap: Cube,
    squares: Cube,
    last_steps: Matrix,
    count: int,
    settings: Vector,
) -> None:
    """RMSprop's step number ``count``, on the gradient phi' slopes.

    A feature's ``squares`` decay only when it is next used, by the steps since its entry in ``last_steps``.

    :param settings: as ``rmsprop``'s
    """
    gradient, rows = np.zeros(gap.shape[2], F), np.empty(len(inputs), np.int64)
    for i in range(len(gap)):
        n_rows = 0
        for row in range(len(inputs)):
            rows[n_rows] = row
            n_rows += inputs[row, i] != 0
        for j in range(gap.shape[1] if n_rows else 0):
            is_used = False
            for place in range(n_rows):
                row = rows[place]
                if signals[row, j] != 0:
                    is_used, feature = True, inputs[row, i] * signals[row, j]
                    for e in range(len(gradient)):
                        gradient[e] += feature * slopes[row, e]
            if is_used:
                decay, last_steps[i, j] = settings[1] ** (F(count) - last_steps[i, j]), count
                rmsprop(gap[i, j], gradient, squares[i, j], decay, settings)
