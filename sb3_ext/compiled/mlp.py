"""Forward and backward passes of an ensemble of (leaky) ReLU networks.

All parameters lie in one vector, in torch's order. A layer's weight is (members, out, in), and its
bias (members, out). The first weight is (in, members * out) if ``by_input``, and otherwise (out, in).
"""

from itertools import pairwise

import numpy as np

from sb3_ext.compiled.dense import add_to, add_transposed_times, times, times_transposed
from sb3_ext.compiled.jit import Cube, F, Flags, IndexTable, Indices, Matrix, Single, Vector, part
from sb3_ext.compiled.sparse import Rows, input_product
from sb3_ext.compiled.structs import Struct

# The columns of a layout, which has a row for each layer.
N_IN, N_OUT, WEIGHT, BIAS, TAPE = range(5)
LAYER_NORM_EPS = F(1e-5)


class Network(Struct):
    """A Q-network's shape, and views of its parameters. A copy that it lacks is empty."""

    layout: IndexTable
    by_input: bool
    layer_norm: bool
    leak: float
    weights: Vector
    target: Vector
    smoothed: Vector
    n_estimates: int  # one for each member, or a plain and a hurried one that share the last layer
    prior: Vector
    prior_scale: float
    prior_ids: Indices  # the observations whose prior values are remembered, each in the slot of its id
    prior_values: Cube
    gradient: Vector  # zero between updates
    n_rows: int  # the weights begin with this many rows, one for each input, that a step may skip
    row_size: int
    memory_size: int  # the last inputs, which are dense
    touched: Flags  # the inputs that have a gradient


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
def first_weights(network: Network, weights: Vector) -> tuple[Matrix, Matrix]:
    """The first layer's weight for the features, and for any memory."""
    n_in, width = network.layout[0, N_IN] - network.memory_size, network.row_size
    of_features = _block(weights, 0, n_in, width) if network.by_input else _block(weights, 0, width, n_in)
    return of_features, _block(weights, n_in * width, network.memory_size, width)


@part
def _activate(z: Matrix, bias: Vector, leak: Single, kept: Matrix, scales: Vector) -> None:
    """Add the bias, apply LayerNorm if there are ``scales`` to keep, and then the activation, in place.

    LayerNorm has no affine part. ``kept`` gets its outputs, and ``scales`` each row's 1 / std.
    """
    n, width = z.shape
    means, share = np.zeros(n, F), F(1 / width)
    # No row waits for a sum within one loop, so the processor works on several at once.
    for i in range(n):
        total, squares, first = F(0), F(0), z[i, 0] + bias[0]
        for j in range(width if len(scales) else 0):
            offset = z[i, j] + bias[j] - first  # which keeps the variance precise when the mean is large
            total, squares = total + offset, squares + offset * offset
        if len(scales):
            means[i], scales[i] = first + total * share, (squares - total * total * share) * share
    for i in range(len(scales)):
        scales[i] = F(1) / np.sqrt(scales[i] + LAYER_NORM_EPS)
    for i in range(n):
        mean, scale = means[i], scales[i] if len(scales) else F(1)
        for j in range(width):
            own = (z[i, j] + bias[j] - mean) * scale
            z[i, j] = own if own > 0 else leak * own
            kept[i, j] = own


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
def forward(network: Network, weights: Vector, rows: Rows, memory: Matrix, keep: bool) -> tuple[Cube, Cube]:
    """Q, shaped (batch, members, actions), and the tape that ``backward`` needs, if it is to be kept."""
    layout, layer_norm, leak = network.layout, network.layer_norm, F(network.leak)
    of_features, of_memory = first_weights(network, weights)
    first = input_product(rows, of_features, network.by_input)
    if network.memory_size:
        add_to(first, times(memory[: len(first)], of_memory))
    n, depth, n_members = len(first), len(layout), first.shape[1] // layout[0, N_OUT]
    values = np.empty((n, n_members, layout[-1, N_OUT]), F)
    # For each member: the layers' outputs, and LayerNorm's outputs and scales.
    tape = np.empty((n_members if keep else 1, 3, n * (layout[-1, TAPE] + values.shape[2])), F)
    for member in range(n_members):
        own, z = tape[member * keep], first
        for layer in range(depth):
            n_in, n_out, at = layout[layer, N_IN], layout[layer, N_OUT], n * layout[layer, TAPE]
            below, z = z, _block(own[0], at, n, n_out)
            bias = weights[layout[layer, BIAS] + member * n_out :]
            if layer:
                weight = _block(weights, layout[layer, WEIGHT] + member * n_out * n_in, n_out, n_in)
                times_transposed(below, weight, z)
            else:
                for i in range(n):
                    piece = first[i, member * n_out :]
                    for j in range(n_out):
                        z[i, j] = piece[j]
            if layer < depth - 1:
                scales = own[-1, at : at + n * layer_norm]
                _activate(z, bias, leak, _block(own[1], at, n, n_out), scales)
            else:
                for j in range(n_out):
                    for i in range(n):
                        values[i, member, j] = z[i, j] + bias[j]
    return values, tape


@part
def backward(network: Network, slopes: Cube, tape: Cube) -> Matrix:
    """Fill in all of the gradient but the first weight's part, and return that layer's signal.

    ``slopes`` are the loss's derivatives for the first rows of the taped pass: (rows, members, actions).
    """
    layout, weights, gradient, leak = network.layout, network.weights, network.gradient, F(network.leak)
    n, n_members, n_actions = slopes.shape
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
                add_transposed_times(signals, below, _block(gradient, start, n_out, n_in))
                signals = times(signals, _block(weights, start, n_out, n_in))
                flat, outputs = signals.reshape(signals.size), below.reshape(below.size)
                for j in range(len(flat)):
                    flat[j] *= F(1) if outputs[j] > 0 else leak
                if network.layer_norm:
                    _through_normalise(signals, _block(own[1], at, n, n_in), own[2, at:])
        for i in range(n):
            piece = first[i, member * width :]
            for j in range(width):
                piece[j] = signals[i, j]
    return first
