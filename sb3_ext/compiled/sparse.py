"""Inputs held as their non-zero entries, and their products."""

from typing import Annotated

import numpy as np

from sb3_ext.compiled.dense import FEW_ROWS, add_transposed_times, times
from sb3_ext.compiled.jit import Columns, F, Flags, IndexTable, Matrix, Vector, part, tuple_of

Rows = Annotated[tuple[np.ndarray, np.ndarray, np.ndarray], tuple_of(IndexTable, Columns, Vector)]
"""(bounds, columns, values). Row i has values[a:b] in columns[a:b], where a, b = bounds[i]."""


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
    products, dense = np.empty((len(bounds), len(bounds)), F), np.zeros(n_inputs, F)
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
    is_quicker = (
        count * (4 if by_input else 32) > len(bounds) * n_inputs and len(bounds) > FEW_ROWS * by_input
    )
    dense = np.zeros((len(bounds) * is_quicker, n_inputs), F)
    for i in range(len(dense)):
        for entry in range(bounds[i, 0], bounds[i, 1]):
            dense[i, columns[entry]] = values[entry]
    return dense


@part
def input_product(rows: Rows, weight: Matrix, by_input: bool) -> Matrix:
    """x W, for a weight shaped (inputs, outputs) if ``by_input``, and otherwise (outputs, inputs)."""
    bounds, columns, values = rows
    n_inputs, width = weight.shape if by_input else weight.T.shape
    dense = _dense_if_quicker(rows, n_inputs, by_input)
    if len(dense):
        return times(dense, weight) if by_input else np.dot(dense, weight.T)
    product = np.zeros((len(bounds), width), F)
    for i in range(len(bounds)):
        start, end = bounds[i, 0], bounds[i, 1]
        # Four entries at a time save three quarters of the stores.
        while by_input and start + 4 <= end:
            a, b, c, d = columns[start], columns[start + 1], columns[start + 2], columns[start + 3]
            p, q, r, s = values[start], values[start + 1], values[start + 2], values[start + 3]
            for j in range(width):
                product[i, j] += p * weight[a, j] + q * weight[b, j] + r * weight[c, j] + s * weight[d, j]
            start += 4
        for entry in range(start, end):
            column, value = columns[entry], values[entry]
            for j in range(width):
                product[i, j] += value * (weight[column, j] if by_input else weight[j, column])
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
    bounds, columns, values = rows
    dense = _dense_if_quicker(rows, len(touched), by_input)
    if len(dense):
        add_transposed_times(dense if by_input else signals, signals if by_input else dense, weight)
    for i in range(len(bounds)):
        for entry in range(bounds[i, 0], bounds[i, 1]):
            column, value = columns[entry], values[entry]
            touched[column] = True
            if len(dense):
                continue
            if by_input:
                for j in range(signals.shape[1]):
                    weight[column, j] += value * signals[i, j]
            else:
                for j in range(signals.shape[1]):
                    weight[j, column] += value * signals[i, j]
