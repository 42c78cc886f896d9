"""Matrix products: in tiles, or by BLAS if they are large."""

import numpy as np

from sb3_ext.compiled.jit import F, Indices, Matrix, U, Vector, in_place, part
from sb3_ext.compiled.lanes import LANES, load, store, sum_of, zeros
from sb3_ext.compiled.scratch import empty_matrix, rewind_scratch, scratch_mark
from sb3_ext.compiled.tiles import tiled_product, transpose

FEW_ROWS, FEW_COLUMNS = 2, 8
# For a few rows, a matrix this large takes longer to fetch than to multiply, so it is read once, in order.
MIN_STREAMED = 2**15
# For more rows, one this large is copied a piece at a time to where the tiles can reach it quickly.
MIN_PACKED, PACKED_ROWS = 2**17, 64
# BLAS is quicker once a matrix has outgrown the processor's caches.
MAX_TILED = 2**21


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
    if width <= FEW_COLUMNS:  # without AVX-512, storing only some of the lanes is slow
        for j in range(width):
            for i in range(len(target)):
                target[i, place + j] = source[i, start + j]
        return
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
def _streamed_product(left: Matrix, right: Matrix, product: Matrix) -> None:
    """product = left right, without fetching the rows of ``right`` that only zeros would multiply."""
    live, mark = _live_columns(left), scratch_mark()
    product.fill(0)
    if len(left) <= FEW_ROWS:
        _add_few_rows(left, right, live, product)
        return
    for start in range(0, len(live), PACKED_ROWS):
        chosen = live[start : start + PACKED_ROWS]
        factors, terms = empty_matrix(len(left), len(chosen)), empty_matrix(len(chosen), right.shape[1])
        for place, inner in enumerate(chosen):
            for i in range(len(left)):
                factors[i, place] = left[i, inner]
            for j in range(0, right.shape[1], LANES):
                store(terms, (place, j), load(right, (inner, j)))
        tiled_product(factors, terms, product, False, True)
        rewind_scratch(mark)


@in_place
def _add_streamed(left: Matrix, right: Matrix, total: Matrix) -> None:
    """total += left' right, without fetching the rows that gain nothing."""
    for row in range(len(total)):
        for i in range(len(left)):
            factor = left[i, row]
            for j in range(0, total.shape[1] if factor != 0 else 0, LANES):
                store(total, (row, j), load(total, (row, j)) + load(right, (i, j)) * factor)


@part
def multiply(left: Matrix, right: Matrix, product: Matrix) -> None:
    """product = left right."""
    if len(left) > FEW_ROWS and right.size > MAX_TILED:
        np.dot(left, right, product)
    elif right.size >= (MIN_PACKED if len(left) > FEW_ROWS else MIN_STREAMED):
        _streamed_product(left, right, product)
    else:
        tiled_product(left, right, product, False, False)


@part
def times(left: Matrix, right: Matrix) -> Matrix:
    """left right."""
    product = empty_matrix(len(left), right.shape[1])
    multiply(left, right, product)
    return product


@in_place
def _dot_products(many: Matrix, few: Matrix, product: Vector, by_many: int, by_few: int) -> None:
    """Each pair of rows' goes to the sum of their numbers times those strides. Four run side by side."""
    last = len(many) - 1
    for p in range(0, len(many), 4):
        q, r, s = min(p + 1, last), min(p + 2, last), min(p + 3, last)
        for i in range(len(few)):
            a = b = c = d = zeros()
            for j in range(0, few.shape[1], LANES):
                own = load(few, (i, j))
                a, b = a + load(many, (p, j)) * own, b + load(many, (q, j)) * own
                c, d = c + load(many, (r, j)) * own, d + load(many, (s, j)) * own
            product[U(p * by_many + i * by_few)], product[U(q * by_many + i * by_few)] = sum_of(a), sum_of(b)
            product[U(r * by_many + i * by_few)], product[U(s * by_many + i * by_few)] = sum_of(c), sum_of(d)


@part
def times_transposed(left: Matrix, right: Matrix, product: Matrix) -> None:
    """product = left right'."""
    mark = scratch_mark()
    if len(right) <= min(FEW_COLUMNS, len(left)):
        _dot_products(left, right, product.ravel(), len(right), 1)
    elif len(left) <= FEW_COLUMNS:
        _dot_products(right, left, product.ravel(), 1, len(right))
    elif right.size > MAX_TILED:
        np.dot(left, right.T, product)
    elif 2 * (left.size + product.size) < right.size:  # there is less to transpose this way round
        transpose(times(right, transposed(left)), product)
    else:
        tiled_product(left, transposed(right), product, False, False)
    rewind_scratch(mark)


@part
def add_transposed_times(left: Matrix, right: Matrix, total: Matrix) -> None:
    """total += left' right."""
    if len(left) <= FEW_ROWS and total.size >= MIN_STREAMED:
        _add_streamed(left, right, total)
    elif total.size > MAX_TILED:
        add_to(total, np.dot(left.T, right))
    else:
        tiled_product(left, right, total, True, True)
