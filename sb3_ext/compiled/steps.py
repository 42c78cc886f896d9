"""Steps on a network's weights. The rows of inputs that stayed idle cost nothing."""

import math
from typing import Any

import numpy as np

from sb3_ext.compiled.jit import F, Indices, Single, Vector, inlined, kernel, part
from sb3_ext.compiled.mlp import BIAS, N_IN, N_OUT, WEIGHT, Network
from sb3_ext.compiled.structs import Struct

# Smaller moments become zero: they would fade into denormals, which are slow on many CPUs.
FLUSH_BELOW = F(1e-30)
# A row's momentum counts as spent once it has faded to this share.
SPENT = 1e-8


@inlined
def _row(network: Network, vector: Vector, row: int) -> Vector:
    """One input's part of a vector like the weights. The row after the last is all the rest."""
    start = row * network.row_size
    return vector[start : start + network.row_size if row < network.n_rows else len(vector)]


@part
def _squared_length(network: Network) -> float:
    """|gradient|^2."""
    total = F(0)
    for row in range(network.n_rows + 1):
        if row == network.n_rows or network.touched[row]:
            piece = _row(network, network.gradient, row)
            for j in range(len(piece)):
                total += piece[j] * piece[j]
    return float(total)


@part
def _scale_members(network: Network, factors: Vector) -> Vector:
    """Multiply each member's gradient by its factor, and return their squared lengths."""
    layout, n_members, squares = network.layout, len(factors), np.zeros(len(factors), F)
    # Each block holds the members side by side: a row of the first weight, then each later weight and bias.
    for block in range(layout[0, N_IN] + 2 * len(layout) - 1):
        layer, is_bias = divmod(block - layout[0, N_IN] + 1, 2)
        if block < layout[0, N_IN]:
            start, size = block * network.row_size, layout[0, N_OUT]
        elif is_bias:
            start, size = layout[layer, BIAS], layout[layer, N_OUT]
        else:
            start, size = layout[layer, WEIGHT], layout[layer, N_IN] * layout[layer, N_OUT]
        for member in range(n_members if block >= network.n_rows or network.touched[block] else 0):
            piece, total = network.gradient[start + member * size : start + (member + 1) * size], F(0)
            for j in range(size):
                piece[j] *= factors[member]
                total += piece[j] * piece[j]
            squares[member] += total
    return squares


@kernel
def clip(network: Network, max_norm: float) -> None:
    """``autograd.clip_members_``. No member can be over the limit if all of them together are under it."""
    if _squared_length(network) > max_norm**2:
        factors = np.empty(network.row_size // network.layout[0, N_OUT], F)
        factors.fill(1)
        for member, square in enumerate(_scale_members(network, factors)):
            factors[member] = min(max_norm / (square**0.5 + 1e-6), 1)
        _scale_members(network, factors)


class Adam(Struct):
    """Adam's settings and state.

    A row sleeps once it has had no gradient for so long that its momentum is spent. The decay that its second
    moment misses is made up on waking.
    """

    rate: float
    beta1: float
    beta2: float
    eps: float
    counts: Vector  # of steps: the same for each parameter
    first: Vector
    second: Vector
    awake_until: Indices
    row_steps: Vector  # each row's last


@kernel
def coasting(beta1: float) -> int:
    """For how many steps momentum lasts."""
    return math.ceil(math.log(SPENT) / math.log(beta1)) if beta1 else 0


@part
def _adam(network: Network, adam: Adam, row: int, decay: Single, rate: Single, eps: Single) -> None:
    weights, gradient = _row(network, network.weights, row), _row(network, network.gradient, row)
    first, second = _row(network, adam.first, row), _row(network, adam.second, row)
    beta1, share1, share2 = F(adam.beta1), F(1 - adam.beta1), F(1 - adam.beta2)
    for j in range(len(weights)):
        m = beta1 * first[j] + share1 * gradient[j]
        v = decay * second[j] + share2 * gradient[j] * gradient[j]
        weights[j] -= rate * m / (np.sqrt(v) + eps)
        first[j], second[j] = F(0) if abs(m) < FLUSH_BELOW else m, F(0) if v < FLUSH_BELOW else v
        gradient[j] = 0


@kernel
def adam_step(network: Network, adam: Adam) -> None:
    """One step of Adam, which clears the gradient."""
    step = adam.counts[0] + F(1)
    adam.counts.fill(step)
    correction = math.sqrt(1 - adam.beta2**step)
    rate, eps = F(adam.rate * correction / (1 - adam.beta1**step)), F(adam.eps * correction)
    until = int(step) + coasting(adam.beta1)
    for row in range(network.n_rows):
        if network.touched[row]:
            network.touched[row], adam.awake_until[row] = False, until
        if adam.awake_until[row] >= step:
            missed = step - adam.row_steps[row]
            _adam(network, adam, row, F(adam.beta2**missed if missed > 1 else adam.beta2), rate, eps)
            adam.row_steps[row] = step
    _adam(network, adam, network.n_rows, F(adam.beta2), rate, eps)


def rmsprop_settings(group: dict[str, Any]) -> np.ndarray:
    """A torch optimiser's settings, as the kernels take them."""
    return np.array([float(group["lr"]), group["alpha"], 1 - group["alpha"], group["eps"]], F)


@part
def rmsprop(weights: Vector, gradient: Vector, squares: Vector, decay: Single, settings: Vector) -> None:
    """One step of RMSprop, which clears ``gradient``.

    :param settings: the step size, alpha, 1 - alpha and eps
    """
    rate, share, eps = settings[0], settings[2], settings[3]
    for j in range(len(weights)):
        v = decay * squares[j] + share * gradient[j] * gradient[j]
        weights[j] -= rate * gradient[j] / (np.sqrt(v) + eps)
        squares[j], gradient[j] = F(0) if v < FLUSH_BELOW else v, 0


@kernel
def rmsprop_step(weights: Vector, gradient: Vector, squares: Vector, settings: Vector) -> None:
    """``rmsprop`` on every weight."""
    rmsprop(weights, gradient, squares, settings[1], settings)


@kernel
def follow(network: Network, tau: Single) -> None:
    """target += tau (weights - target)."""
    own, other = network.target, network.weights
    for j in range(len(own)):
        own[j] = own[j] + tau * (other[j] - own[j]) if tau < 1 else other[j]
