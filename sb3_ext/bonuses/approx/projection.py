"""Approximate RND's errors and update on a chain of twins, without multiplying its features out.

A linear layer's part of phi(s, a) is the outer product of its input, which ends in a 1, and its signal for a.
``gap`` holds an (in + 1, out * k) block for each of those layers. The last layer's signal is 1 at a and
0 elsewhere, so only a's columns are touched there, and the cost is in proportion to the number of actions.
"""

import numpy as np

from sb3_ext.compiled.dense import (
    add_column_sums,
    add_row,
    add_transposed_times,
    copy_columns,
    times,
    times_transposed,
)
from sb3_ext.compiled.jit import (
    Cube,
    F,
    IndexTable,
    Indices,
    Matrix,
    U,
    Vector,
    deferred,
    in_place,
    kernel,
    part,
)
from sb3_ext.compiled.lanes import LANES, lane, load, permutation, store, sum_of, zeros
from sb3_ext.compiled.scratch import clear_scratch, empty_matrix, rewind_scratch, scratch_mark, zero_matrix
from sb3_ext.compiled.sparse import add_outer_products, gram_of, input_product, squared_lengths
from sb3_ext.compiled.structs import Struct
from sb3_ext.compiled.table import RowTable, rows_of
from sb3_ext.networks.chain import Chain, Tape, run, step_back

TINY = F(1e-20)
# Projecting pairs together takes time with the cube of their number.
MAX_PAIRS = 32
# The columns of ``linears``.
PLACE, N_IN, N_OUT, START = range(4)
# With k = 4, which is the default, these put each of four signals beside its terms, and add the terms up.
_FIRST, _SECOND, _THIRD, _FOURTH = (permutation([at + j // 4 for j in range(LANES)]) for at in (0, 4, 8, 12))
_BY_EIGHT, _BY_FOUR = (permutation([(j + shift) % LANES for j in range(LANES)]) for shift in (8, 4))


class Projection(Struct):
    """The frozen network, and the projection predictor on the gradients of its linear layers."""

    chain: Chain
    linears: IndexTable  # each one's place in the chain's trunk, its sizes, and where its block starts
    reads_rows: bool  # whether the first takes the observations' rows, and not an encoder's output
    table: RowTable
    last_weight: Matrix  # (actions, inputs)
    gap: Vector
    k: int
    unit_length: bool
    ridge: float


@part
def _block(projection: Projection, layer: int) -> Matrix:
    own = projection.linears[layer]
    n_rows, n_columns = own[N_IN] + 1, own[N_OUT] * projection.k
    return projection.gap[own[START] : own[START] + n_rows * n_columns].reshape((n_rows, n_columns))


@part
def _tape(chain: Chain, ids: Indices) -> Tape:
    """It clears the scratch matrices."""
    clear_scratch()
    tape = [empty_matrix(len(ids), 0)]
    run(chain.trunk, ids, tape)
    return tape


@deferred
def encoding(chain: Chain, ids: Indices) -> Matrix:
    """What a chain's trunk makes of these observations."""
    return _tape(chain, ids)[-1].copy()


@part
def _signals(projection: Projection, ids: Indices, tape: Tape, actions: Indices) -> Tape:
    """For each linear layer but the last, the slopes of each row's action by that layer's outputs."""
    trunk, places, weight = projection.chain.trunk, projection.linears[:, PLACE], projection.last_weight
    dy = empty_matrix(len(actions), weight.shape[1] * (len(places) > 1))
    for i in range(len(actions)):
        for j in range(0, dy.shape[1], LANES):
            store(dy, (i, j), load(weight, (actions[i], j)))
    signals, layer = [dy for _ in places[1:]], len(places) - 1
    for place in range(places[-1] - 1, places[0], -1):
        dy = step_back(trunk[place], ids, tape[place], tape[place + 1], dy)
        if place - 1 == places[layer - 1]:
            layer -= 1
            signals[layer] = dy
    return signals


@part
def _product(projection: Projection, ids: Indices, tape: Tape, layer: int, block: Matrix) -> Matrix:
    """A layer's inputs, and their 1, times its block."""
    if projection.reads_rows and not layer:
        product = input_product(rows_of(projection.table, ids), block[:-1], True)
    else:
        product = times(tape[projection.linears[layer, PLACE]], block[:-1])
    add_row(product, block[-1])
    return product


@in_place
def _add_errors(signals: Matrix, product: Matrix, errors: Matrix) -> None:
    """Add one layer's part of phi' gap, given its ``_product``."""
    n_out, k, each = signals.shape[1], errors.shape[1], len(signals) // len(product)
    for i in range(len(signals)):
        own, terms = signals[i], product[i // each]
        if k == 4:
            a = b = zeros()
            for j in range(0, n_out, LANES):
                four, at = load(own, j), 4 * j
                a += load(terms, at) * _FIRST(four) + load(terms, at + LANES) * _SECOND(four)
                b += load(terms, at + 2 * LANES) * _THIRD(four) + load(terms, at + 3 * LANES) * _FOURTH(four)
            a += b
            a += _BY_EIGHT(a)
            a += _BY_FOUR(a)
            errors[i, 0], errors[i, 1] = errors[i, 0] + lane(a, 0), errors[i, 1] + lane(a, 1)
            errors[i, 2], errors[i, 3] = errors[i, 2] + lane(a, 2), errors[i, 3] + lane(a, 3)
            continue
        for j in range(n_out):
            piece = terms[j * k :]
            for e in range(k if own[j] else 0):
                errors[i, e] += own[j] * piece[e]


@part
def _squares(rows: Matrix) -> Vector:
    squares = np.empty(len(rows), F)
    for i in range(len(rows)):
        sums = zeros()
        for j in range(0, rows.shape[1], LANES):
            piece = load(rows, (i, j))
            sums += piece * piece
        squares[i] = sum_of(sums)
    return squares


@part
def _repeated(rows: Matrix, count: int) -> Matrix:
    copies = empty_matrix(len(rows) * count, rows.shape[1])
    for i in range(len(rows)):
        for copy in range(i * count, (i + 1) * count):
            for j in range(0, rows.shape[1], LANES):
                store(copies, (copy, j), load(rows, (i, j)))
    return copies


@kernel
def signed_errors(projection: Projection, ids: Indices) -> Cube:
    """phi' gap, shaped (batch, actions, k). One pass back serves all actions, with a row for each."""
    tape, linears, n_actions = _tape(projection.chain, ids), projection.linears, projection.linears[-1, N_OUT]
    each_id, actions = np.empty(len(ids) * n_actions, np.int64), np.empty(len(ids) * n_actions, np.int64)
    for i in range(len(actions)):
        each_id[i], actions[i] = ids[i // n_actions], i % n_actions
    first, last, k = linears[0, PLACE], linears[-1, PLACE], projection.k
    each_tape = [_repeated(x, n_actions * (first < place <= last)) for place, x in enumerate(tape)]
    signals, squares = _signals(projection, each_id, each_tape, actions), np.zeros(len(actions), F)
    errors = _product(projection, ids, tape, len(signals), _block(projection, len(signals))).reshape((-1, k))
    for layer in range(len(linears)):
        of_inputs, of_signals = _squares(tape[linears[layer, PLACE]]), np.ones_like(squares)
        if projection.reads_rows and not layer:
            of_inputs = squared_lengths(rows_of(projection.table, ids))
        if layer < len(signals):
            mark, block = scratch_mark(), _block(projection, layer)
            _add_errors(signals[layer], _product(projection, ids, tape, layer, block), errors)
            rewind_scratch(mark)
            of_signals = _squares(signals[layer])
        for row, action in np.ndindex(len(ids), n_actions):
            squares[row * n_actions + action] += (of_inputs[row] + 1) * of_signals[row * n_actions + action]
    for i in range(len(errors) if projection.unit_length else 0):
        factor = F(1) / np.sqrt(squares[i] + TINY)
        for e in range(projection.k):
            errors[i, e] *= factor
    return errors.copy().reshape((len(ids), n_actions, projection.k))


@kernel
def bonuses(projection: Projection, ids: Indices) -> Matrix:
    """The root mean squares of those errors, shaped (batch, actions)."""
    errors = signed_errors(projection, ids)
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


@part
def _narrowed(whole: Matrix, actions: Indices, k: int) -> tuple[Matrix, Matrix]:
    """The last block's columns for these actions, and the signals for that narrower block."""
    block, signals = empty_matrix(len(whole), len(actions) * k), zero_matrix(len(actions), len(actions))
    for i in range(len(actions)):
        place = len(actions) - 1
        while actions[place] != actions[i]:  # an action's last place stands for it
            place -= 1
        signals[i, place] = 1
        copy_columns(whole, actions[i] * k, block, i * k, k)
    return block, signals


@part
def _project(projection: Projection, ids: Indices, actions: Indices) -> None:
    """gap -= X' (X X' + ridge I)^-1 X gap, where X holds these pairs' features."""
    tape, n, k, linears = _tape(projection.chain, ids), len(ids), projection.k, projection.linears
    signals = _signals(projection, ids, tape, actions)
    blocks = [_block(projection, i) for i in range(len(linears))]
    whole = blocks[-1]
    blocks[-1], of_last = _narrowed(whole, actions, k)
    signals.append(of_last)
    errors, gram = zero_matrix(n, k), zero_matrix(n, n)
    for layer, s in enumerate(signals):
        _add_errors(s, _product(projection, ids, tape, layer, blocks[layer]), errors)
        x, of_inputs, of_signals = tape[linears[layer, PLACE]], empty_matrix(n, n), empty_matrix(n, n)
        times_transposed(s, s, of_signals)
        if projection.reads_rows and not layer:
            of_inputs = gram_of(rows_of(projection.table, ids), linears[0, N_IN])
        else:
            times_transposed(x, x, of_inputs)
        for i, j in np.ndindex(n, n):
            gram[i, j] += (of_inputs[i, j] + 1) * of_signals[i, j]
    # Scaling each phi to length 1 comes to the same as scaling its ridge by |phi|^2.
    for i in range(n):
        square = gram[i, i] + TINY if projection.unit_length else F(1)
        gram[i, i] += F(projection.ridge) * square
    shares = _solve(gram, errors)
    for layer, s in enumerate(signals):
        block = blocks[layer]
        outer = empty_matrix(n, block.shape[1])
        for i, e in np.ndindex(n, k):
            share = -shares[i, e]
            for j in range(s.shape[1]):
                outer[U(i), U(j * k + e)] = s[U(i), j] * share
        add_column_sums(outer, block[-1])
        if projection.reads_rows and not layer:
            unused = np.empty(len(block) - 1, np.bool_)
            add_outer_products(rows_of(projection.table, ids), outer, block[:-1], True, unused)
        else:
            add_transposed_times(tape[linears[layer, PLACE]], outer, block[:-1])
    for i in range(n):
        copy_columns(blocks[-1], i * k, whole, actions[i] * k, k)


@kernel
def project(projection: Projection, ids: Indices, actions: Indices) -> None:
    """Learn from these pairs, ``MAX_PAIRS`` at a time."""
    for start in range(0, len(ids), MAX_PAIRS):
        _project(projection, ids[start : start + MAX_PAIRS], actions[start : start + MAX_PAIRS])
