"""Forward and backward passes of an ensemble of (leaky) ReLU networks.

All parameters lie in one vector, in torch's order. A layer's weight is (members, out, in), and its
bias (members, out). The first weight is (in, members * out) if ``by_input``, and otherwise (out, in).
"""

from itertools import pairwise
from typing import Annotated, Any

import numpy as np

from sb3_ext.compiled.jit import Cube, F, IndexTable, Matrix, Vector, part, tuple_of
from sb3_ext.compiled.sparse import Rows, input_product

# The columns of a layout, which has a row for each layer.
N_IN, N_OUT, WEIGHT, BIAS, TAPE = range(5)
LAYER_NORM_EPS = F(1e-5)

Shape = Annotated[Any, tuple_of(IndexTable, bool, bool, float)]
"""(layout, by_input, layer_norm, leak)."""


def layout_of(widths: list[int], n_members: int) -> np.ndarray:
    """Each layer's sizes, and where its weight, its bias and one row's outputs start."""
    rows, start, taped = [], 0, 0
    for n_in, n_out in pairwise(widths):
        rows.append((n_in, n_out, start, start + n_members * n_in * n_out, taped))
        start, taped = start + n_members * (n_in + 1) * n_out, taped + n_out
    return np.array(rows, np.int64)


@part
def _block(vector: Vector, start: int, n_rows: int, n_columns: int) -> Matrix:
    return vector[start : start + n_rows * n_columns].reshape((n_rows, n_columns))


@part
def first_weight(weights: Vector, shape: Shape) -> Matrix:
    n_in, size = shape[0][0, N_IN], shape[0][0, BIAS]
    return _block(weights, 0, n_in, size // n_in) if shape[1] else _block(weights, 0, size // n_in, n_in)


@part
def _normalise(z: Matrix, normalised: Matrix, scales: Vector) -> None:
    """LayerNorm with no affine part, in place. It keeps a copy, and each row's 1 / std."""
    width = z.shape[1]
    for i in range(len(z)):
        mean, variance = F(0), F(0)
        for j in range(width):
            mean += z[i, j]
        mean /= F(width)
        for j in range(width):
            variance += (z[i, j] - mean) * (z[i, j] - mean)
        scales[i] = scale = F(1) / np.sqrt(variance / F(width) + LAYER_NORM_EPS)
        for j in range(width):
            z[i, j] = normalised[i, j] = (z[i, j] - mean) * scale


@part
def _through_normalise(signals: Matrix, normalised: Matrix, scales: Vector) -> None:
    width = signals.shape[1]
    for i in range(len(signals)):
        mean, along = F(0), F(0)
        for j in range(width):
            mean += signals[i, j]
            along += signals[i, j] * normalised[i, j]
        mean, along, scale = mean / F(width), along / F(width), scales[i]
        for j in range(width):
            signals[i, j] = (signals[i, j] - mean - along * normalised[i, j]) * scale


@part
def forward(rows: Rows, weights: Vector, shape: Shape, keep: bool) -> tuple[Cube, Cube]:
    """Q, shaped (batch, members, actions), and the tape that ``backward`` needs, if it is to be kept."""
    layout, by_input, layer_norm, leak = shape
    first = input_product(rows, first_weight(weights, shape), by_input)
    n, depth, n_members = len(first), len(layout), first.shape[1] // layout[0, N_OUT]
    values = np.empty((n, n_members, layout[-1, N_OUT]), F)
    # For each member: the layers' outputs and, with LayerNorm, its outputs and its scales.
    tape = np.empty(
        (n_members if keep else 1, 1 + 2 * layer_norm, n * (layout[-1, TAPE] + values.shape[2])), F
    )
    for member in range(n_members):
        own, z = tape[member * keep], first
        for layer in range(depth):
            n_in, n_out, at = layout[layer, N_IN], layout[layer, N_OUT], n * layout[layer, TAPE]
            below, z = z, _block(own[0], at, n, n_out)
            bias = weights[layout[layer, BIAS] + member * n_out :]
            if layer:
                weight = _block(weights, layout[layer, WEIGHT] + member * n_out * n_in, n_out, n_in)
                np.dot(below, weight.T, z)
                for i in range(n):
                    for j in range(n_out):
                        z[i, j] += bias[j]
            else:
                for i in range(n):
                    piece = first[i, member * n_out :]
                    for j in range(n_out):
                        z[i, j] = piece[j] + bias[j]
            if layer < depth - 1:
                if layer_norm:
                    _normalise(z, _block(own[1], at, n, n_out), own[2, at:])
                flat = own[0, at : at + n * n_out]
                for j in range(len(flat)):
                    flat[j] = flat[j] if flat[j] > 0 else leak * flat[j]
        for i in range(n):
            for j in range(z.shape[1]):
                values[i, member, j] = z[i, j]
    return values, tape


@part
def backward(slopes: Cube, tape: Cube, weights: Vector, gradient: Vector, shape: Shape) -> Matrix:
    """Fill in all of ``gradient`` but the first weight's part, and return that layer's signal.

    ``slopes`` are the loss's derivatives for the first rows of the taped pass: (rows, members, actions).
    """
    (n, n_members, n_actions), (layout, _, _, leak) = slopes.shape, shape
    n_taped, width = tape.shape[2] // (layout[-1, TAPE] + n_actions), layout[0, N_OUT]
    first = np.empty((n, n_members * width), F)
    for member in range(n_members):
        own, signals = tape[member], np.empty((n, n_actions), F)
        for i in range(n):
            for j in range(n_actions):
                signals[i, j] = slopes[i, member, j]
        for layer in range(len(layout) - 1, -1, -1):
            n_in, n_out = layout[layer, N_IN], layout[layer, N_OUT]
            bias = gradient[layout[layer, BIAS] + member * n_out :]
            for i in range(n):
                for j in range(n_out):
                    bias[j] += signals[i, j]
            if layer:
                at, start = n_taped * layout[layer - 1, TAPE], layout[layer, WEIGHT] + member * n_out * n_in
                below = _block(own[0], at, n, n_in)
                np.dot(signals.T, below, _block(gradient, start, n_out, n_in))
                signals = np.dot(signals, _block(weights, start, n_out, n_in))
                for i in range(n):
                    for j in range(n_in):
                        signals[i, j] *= F(1) if below[i, j] > 0 else leak
                if len(own) > 1:
                    _through_normalise(signals, _block(own[1], at, n, n_in), own[2, at:])
        for i in range(n):
            piece = first[i, member * width :]
            for j in range(width):
                piece[j] = signals[i, j]
    return first
