"""Inputs held as their non-zero entries, and their products."""

from typing import Annotated

import numpy as np

from sb3_ext.compiled.dense import add_transposed_times, multiply, times_transposed
from sb3_ext.compiled.jit import (
    Columns,
    F,
    Flags,
    IndexTable,
    Matrix,
    U,
    Vector,
    in_place,
    part,
    tuple_of,
)
from sb3_ext.compiled.lanes import LANES, load, store, zeros
from sb3_ext.compiled.scratch import empty_matrix, rewind_scratch, scratch_mark, zero_matrix
from sb3_ext.compiled.tiles import IS_WIDE

Rows = Annotated[tuple[np.ndarray, np.ndarray, np.ndarray], tuple_of(IndexTable, Columns, Vector)]
"""(bounds, columns, values). Row i has values[a:b] in columns[a:b], where a, b = bounds[i]."""


# An entry costs as much as this many of a dense row's, if the weights that it meets lie side by side.
ENTRY_COST = 4 if IS_WIDE else 2


@part
def sparse_rows(dense: Matrix) -> Rows:
    bounds, count = np.empty((len(dense), 2), np.int64), 0
    columns, values = np.empty(dense.size, np.uint32), np.empty(dense.size, F)
    for i in range(len(dense)):
        bounds[i, 0] = count
        for j in range(dense.shape[1]):
            columns[U(count)], values[U(count)] = j, dense[i, j]
            count += dense[i, j] != 0
        bounds[i, 1] = count
    return bounds, columns[:count], values[:count]


@part
def squared_lengths(rows: Rows) -> Vector:
    """|x|^2 of each row."""
    bounds, _, values = rows
    squares = np.empty(len(bounds), F)
    for i in range(len(bounds)):
        total, own = F(0), values[bounds[i, 0] : bounds[i, 1]]
        for j in range(len(own)):
            total += own[j] * own[j]
        squares[i] = total
    return squares


@part
def gram_of(rows: Rows, n_inputs: int) -> Matrix:
    """x x'."""
    bounds, columns, values = rows
    products, dense = empty_matrix(len(bounds), len(bounds)), np.zeros(n_inputs, F)
    for i in range(len(bounds)):
        for entry in range(bounds[i, 0], bounds[i, 1]):
            dense[columns[entry]] = values[entry]
        for j in range(i + 1):
            total = F(0)
            for entry in range(bounds[j, 0], bounds[j, 1]):
                total += dense[columns[entry]] * values[entry]
            products[i, j] = products[j, i] = total
        for entry in range(bounds[i, 0], bounds[i, 1]):
            dense[columns[entry]] = 0
    return products


@part
def _dense_if_quicker(rows: Rows, n_inputs: int, by_input: bool) -> Matrix:
    """The rows in full if a matrix product would beat a loop over their entries, and otherwise no rows."""
    bounds, columns, values = rows
    count = 0
    for i in range(len(bounds)):
        count += bounds[i, 1] - bounds[i, 0]
    is_quicker = count * (ENTRY_COST if by_input else 32) > len(bounds) * n_inputs
    dense = zero_matrix(len(bounds) * is_quicker, n_inputs)
    for i in range(len(dense)):
        for entry in range(U(bounds[i, 0]), U(bounds[i, 1])):
            dense[i, columns[entry]] += values[entry]  # a landmark's view repeats columns
    return dense


@in_place
def _sum_weights(rows: Rows, weight: Matrix, product: Matrix) -> None:
    """product = x W, for a weight shaped (inputs, outputs). The sums stay in registers."""
    bounds, columns, values = rows
    whole = weight.shape[1] // (4 * LANES) * (4 * LANES)
    for i in range(len(bounds)):
        entries = range(U(bounds[i, 0]), U(bounds[i, 1]))
        for j in range(0, whole, 4 * LANES):
            a = b = c = d = zeros()
            for entry in entries:
                piece, value = weight[columns[entry], j:][: 4 * LANES], values[entry]
                a, b = a + load(piece, 0) * value, b + load(piece, LANES) * value
                c, d = c + load(piece, 2 * LANES) * value, d + load(piece, 3 * LANES) * value
            store(product, (i, j), a)
            store(product, (i, j + LANES), b)
            store(product, (i, j + 2 * LANES), c)
            store(product, (i, j + 3 * LANES), d)
        for j in range(whole, weight.shape[1], LANES):
            a = zeros()
            for entry in entries:
                a += load(weight, (columns[entry], j)) * values[entry]
            store(product, (i, j), a)


@part
def input_product(rows: Rows, weight: Matrix, by_input: bool) -> Matrix:
    """x W, for a weight shaped (inputs, outputs) if ``by_input``, and otherwise (outputs, inputs)."""
    bounds, columns, values = rows
    n_inputs, width = weight.shape if by_input else weight.T.shape
    product, mark = empty_matrix(len(bounds), width), scratch_mark()
    dense = _dense_if_quicker(rows, n_inputs, by_input)
    if len(dense) and by_input:
        multiply(dense, weight, product)
    elif len(dense):
        times_transposed(dense, weight, product)
    elif by_input:
        _sum_weights(rows, weight, product)
    else:
        product.fill(0)
        for i in range(len(bounds)):
            for entry in range(bounds[i, 0], bounds[i, 1]):
                column, value = columns[entry], values[entry]
                for j in range(width):
                    product[i, j] += value * weight[j, column]
    rewind_scratch(mark)
    return product


@part
def add_outer_products(
    rows: Rows,
    signals: Matrix,
    weight: Matrix,
    by_input: bool,
    touched: Flags,
) -> None:
    """W += x' signals, for a weight as in ``input_product``. It flags each input that was not zero."""
    (bounds, columns, values), mark = rows, scratch_mark()
    dense = _dense_if_quicker(rows, len(touched), by_input)
    if len(dense):
        add_transposed_times(dense if by_input else signals, signals if by_input else dense, weight)
    for i in range(len(bounds)):
        for entry in range(U(bounds[i, 0]), U(bounds[i, 1])):
            column, value = columns[entry], values[entry]
            touched[column] = True
            if len(dense):
                continue
            if by_input:
                for j in range(0, signals.shape[1], LANES):
                    store(weight, (column, j), load(weight, (column, j)) + load(signals, (i, j)) * value)
            else:
                for j in range(signals.shape[1]):
                    weight[j, column] += value * signals[i, j]
    rewind_scratch(mark)
