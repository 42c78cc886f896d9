"""Matrix products: in tiles, or by BLAS if they are large."""

import numpy as np

from sb3_ext.compiled.jit import F, Indices, Matrix, Vector, in_place, part
from sb3_ext.compiled.lanes import LANES, load, store, sum_of, zeros
from sb3_ext.compiled.scratch import empty_matrix, zero_matrix
from sb3_ext.compiled.tiles import IS_WIDE, tiled_product, transpose

FEW_ROWS = 2
# For a few rows, a matrix this large takes longer to fetch than to multiply, so it is read once, in order.
MIN_STREAMED = 2**15
# For more rows, one this large is copied a piece at a time to where the tiles can reach it quickly.
MIN_PACKED, PACKED_ROWS = 2**17, 64
# BLAS is quicker once a matrix has outgrown the processor's caches, or sooner if the tiles are narrow.
MAX_TILED = 2**21 if IS_WIDE else 2**16


@in_place
def add_to(total: Matrix, term: Matrix) -> None:
    for i in range(len(total)):
        for j in range(0, total.shape[1], LANES):
            store(total, (i, j), load(total, (i, j)) + load(term, (i, j)))


@in_place
def add_row(total: Matrix, row: Vector) -> None:
    """Add ``row`` to each of ``total``'s."""
    if len(row) < LANES:  # one row's lanes would overlap the next one's, and stall it
        for j in range(len(row)):
            term = row[j]
            for i in range(len(total)):
                total[i, j] += term
        return
    for i in range(len(total)):
        for j in range(0, total.shape[1], LANES):
            store(total, (i, j), load(total, (i, j)) + load(row, j))


@in_place
def add_column_sums(rows: Matrix, total: Vector) -> None:
    for j in range(0, len(total), LANES):
        sums = load(total, j)
        for i in range(len(rows)):
            sums += load(rows, (i, j))
        store(total, j, sums)


@in_place
def copy_columns(source: Matrix, start: int, target: Matrix, place: int, width: int) -> None:
    """target[:, place : place + width] = source[:, start : start + width], for the rows of ``target``."""
    for i in range(len(target)):
        piece = target[i, place:][:width]
        for j in range(0, width, LANES):
            store(piece, j, load(source, (i, start + j)))


@part
def transposed(matrix: Matrix) -> Matrix:
    turned = empty_matrix(matrix.shape[1], len(matrix))
    transpose(matrix, turned)
    return turned


@part
def _live_columns(matrix: Matrix) -> Indices:
    """Those that are not all zero. After a ReLU, about half may be."""
    sizes = np.zeros(matrix.shape[1], F)
    for i in range(len(matrix)):
        for j in range(len(sizes)):
            sizes[j] += abs(matrix[i, j])
    live, count = np.empty(len(sizes), np.int64), 0
    for j in range(len(sizes)):
        live[count] = j
        count += sizes[j] != 0
    return live[:count]


@in_place
def _add_few_rows(left: Matrix, right: Matrix, live: Indices, product: Matrix) -> None:
    """product += left right, over the ``live`` rows of ``right``, of which four are fetched at once."""
    last = len(live) - 1
    for start in range(0, len(live), 4):
        a, b = live[start], live[min(start + 1, last)]
        c, d = live[min(start + 2, last)], live[min(start + 3, last)]
        for i in range(len(left)):  # a row that is repeated to make up the four counts once
            p, q, r, s = left[i, a], left[i, b] * F(b > a), left[i, c] * F(c > b), left[i, d] * F(d > c)
            for j in range(0, right.shape[1], LANES):
                sums = load(product, (i, j)) + load(right, (a, j)) * p + load(right, (b, j)) * q
                store(product, (i, j), sums + load(right, (c, j)) * r + load(right, (d, j)) * s)


@part
def _streamed_product(left: Matrix, right: Matrix) -> Matrix:
    """left right, without fetching the rows of ``right`` that only zeros would multiply."""
    product, live = zero_matrix(len(left), right.shape[1]), _live_columns(left)
    if len(left) <= FEW_ROWS:
        _add_few_rows(left, right, live, product)
        return product
    for start in range(0, len(live), PACKED_ROWS):
        chosen = live[start : start + PACKED_ROWS]
        factors, terms = empty_matrix(len(left), len(chosen)), empty_matrix(len(chosen), right.shape[1])
        for place, inner in enumerate(chosen):
            for i in range(len(left)):
                factors[i, place] = left[i, inner]
            for j in range(0, right.shape[1], LANES):
                store(terms, (place, j), load(right, (inner, j)))
        tiled_product(factors, terms, product, False, True)
    return product


@in_place
def _add_streamed(left: Matrix, right: Matrix, total: Matrix) -> None:
    """total += left' right, without fetching the rows that gain nothing."""
    for row in range(len(total)):
        for i in range(len(left)):
            factor = left[i, row]
            for j in range(0, total.shape[1] if factor != 0 else 0, LANES):
                store(total, (row, j), load(total, (row, j)) + load(right, (i, j)) * factor)


@part
def times(left: Matrix, right: Matrix) -> Matrix:
    """left right."""
    if len(left) > FEW_ROWS and right.size > MAX_TILED:
        return np.dot(left, right)
    if right.size >= (MIN_PACKED if len(left) > FEW_ROWS else MIN_STREAMED):
        return _streamed_product(left, right)
    product = empty_matrix(len(left), right.shape[1])
    tiled_product(left, right, product, False, False)
    return product


@in_place
def _dot_products(left: Matrix, right: Matrix, product: Matrix) -> None:
    for i in range(len(left)):
        for j in range(len(right)):
            sums = zeros()
            for inner in range(0, left.shape[1], LANES):
                sums += load(left, (i, inner)) * load(right, (j, inner))
            product[i, j] = sum_of(sums)


@part
def times_transposed(left: Matrix, right: Matrix, product: Matrix) -> None:
    """product = left right'."""
    if len(left) <= 2 * FEW_ROWS:
        _dot_products(left, right, product)
    elif right.size > MAX_TILED:
        np.dot(left, right.T, product)
    elif 2 * (left.size + product.size) < right.size:  # there is less to transpose this way round
        transpose(times(right, transposed(left)), product)
    else:
        tiled_product(left, transposed(right), product, False, False)


@part
def add_transposed_times(left: Matrix, right: Matrix, total: Matrix) -> None:
    """total += left' right."""
    if len(left) <= FEW_ROWS and total.size >= MIN_STREAMED:
        _add_streamed(left, right, total)
    elif total.size > MAX_TILED:
        add_to(total, np.dot(left.T, right))
    else:
        tiled_product(left, right, total, True, True)
