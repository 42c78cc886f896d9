"""Steps on a network's weights. The rows of inputs that stayed idle cost nothing."""

import math

import numpy as np
import torch as th
from torch import nn

from sb3_ext.compiled.jit import F, Flags, Indices, Single, Vector, in_place, inlined, kernel, part
from sb3_ext.compiled.lanes import LANES, load, sum_of, zeros
from sb3_ext.compiled.rmsprop import FLUSH_BELOW, rmsprop
from sb3_ext.compiled.structs import Struct

# A row's momentum counts as spent once it has faded to this share.
SPENT = 1e-8


def pack(tensors: list[th.Tensor]) -> np.ndarray:
    """Move the tensors' values into one block of memory, and return that block."""
    block = th.cat([th.empty(0), *(tensor.data.flatten().cpu() for tensor in tensors)])
    for tensor, piece in zip(tensors, block.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.data = piece.view_as(tensor)
    return block.numpy()


class Weights(Struct):
    """A network's parameters in one vector, cut into rows. Each row holds the members side by side.

    A weight with a sparse gradient has a row for each input. Any other parameter is one row.

    :ivar sparse: the first row of each weight of that kind
    :ivar gradients: each parameter's view of ``gradient``
    """

    values: Vector
    target: Vector  # empty if there is none
    gradient: Vector  # zero between updates
    starts: Indices  # of each row, and the last one's end
    is_dense: Flags
    touched: Flags  # the rows that have a gradient
    n_members: int

    def __init__(
        self, network: nn.Module, parameters: list[nn.Parameter], targets: list[nn.Parameter], n_members: int
    ) -> None:
        super().__init__(values=pack([*parameters]), target=pack([*targets]), n_members=n_members)
        self.gradients: dict[th.Tensor, th.Tensor] = {p: th.zeros_like(p) for p in parameters}
        self.gradient = pack(list(self.gradients.values()))
        sparse = {layer.weight for layer in network.modules() if hasattr(layer, "HAS_SPARSE_GRADIENT")}
        counts = [len(p) if p in sparse else 1 for p in parameters]
        sizes = np.repeat([p.numel() // count for p, count in zip(parameters, counts, strict=True)], counts)
        self.starts = np.concatenate([[0], sizes.cumsum()]).astype(np.int64)
        self.is_dense = np.repeat([p not in sparse for p in parameters], counts)
        self.touched = self.is_dense.copy()
        firsts = zip(parameters, np.cumsum([0, *counts]).tolist(), strict=False)
        self.sparse: dict[th.Tensor, int] = {p: first for p, first in firsts if p in sparse}


@inlined
def _row(weights: Weights, vector: Vector, row: int) -> Vector:
    return vector[weights.starts[row] : weights.starts[row + 1]]


@part
def _scale_members(weights: Weights, factors: Vector) -> Vector:
    """Multiply each member's gradient by its factor, and return their squared lengths."""
    squares = np.zeros(len(factors), F)
    for row in range(len(weights.touched)):
        whole = _row(weights, weights.gradient, row)
        size = len(whole) // len(factors)
        for member in range(len(factors) if weights.touched[row] else 0):
            piece, total = whole[member * size : (member + 1) * size], F(0)
            for j in range(size):
                piece[j] *= factors[member]
                total += piece[j] * piece[j]
            squares[member] += total
    return squares


@part
def _squared_length(weights: Weights) -> float:
    """|gradient|^2."""
    total = zeros()
    for row in range(len(weights.touched)):
        if weights.touched[row]:
            piece, squares = _row(weights, weights.gradient, row), zeros()
            for j in range(0, len(piece), LANES):
                slopes = load(piece, j)
                squares += slopes * slopes
            total += squares
    return float(sum_of(total))


@in_place
def pull_back(weights: Weights, anchors: Vector, pull: float) -> None:
    """Add the slope of pull |values - anchors|^2."""
    gradient, values, factor = weights.gradient, weights.values, F(2 * pull)
    for j in range(len(gradient)):
        gradient[j] += factor * (values[j] - anchors[j])
    for row in range(len(weights.touched)):
        weights.touched[row] = True


@part
def clip(weights: Weights, max_norm: float) -> None:
    """``autograd.clip_members_``. No member can be over the limit if all of them together are under it."""
    if _squared_length(weights) > max_norm**2:
        factors = np.empty(weights.n_members, F)
        factors.fill(1)
        for member, square in enumerate(_scale_members(weights, factors)):
            factors[member] = min(max_norm / (square**0.5 + 1e-6), 1)
        _scale_members(weights, factors)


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


@in_place
def _adam(
    weights: Weights, adam: Adam, first_row: int, end_row: int, decay: Single, rate: Single, eps: Single
) -> None:
    start, end = weights.starts[first_row], weights.starts[end_row]
    values, gradient = weights.values[start:end], weights.gradient[start:end]
    first, second = adam.first[start:end], adam.second[start:end]
    beta1, share1, share2 = F(adam.beta1), F(1 - adam.beta1), F(1 - adam.beta2)
    for j in range(len(values)):
        m = beta1 * first[j] + share1 * gradient[j]
        v = decay * second[j] + share2 * gradient[j] * gradient[j]
        values[j] -= rate * m / (np.sqrt(v) + eps)
        first[j], second[j] = F(0) if abs(m) < FLUSH_BELOW else m, F(0) if v < FLUSH_BELOW else v
        gradient[j] = 0


@part
def adam_step(weights: Weights, adam: Adam) -> None:
    """One step of Adam, which clears the gradient."""
    step = adam.counts[0] + F(1)
    adam.counts.fill(step)
    correction = math.sqrt(1 - adam.beta2**step)
    rate, eps = F(adam.rate * correction / (1 - adam.beta1**step)), F(adam.eps * correction)
    until = int(step) + coasting(adam.beta1)
    start, n_rows = 0, len(weights.touched)  # neighbours that were all awake before go in one run
    for row in range(n_rows):
        if weights.touched[row]:
            weights.touched[row], adam.awake_until[row] = weights.is_dense[row], until
        is_awake, missed = adam.awake_until[row] >= step, step - adam.row_steps[row]
        if is_awake:
            adam.row_steps[row] = step
        if not is_awake or missed > 1:
            if start < row:
                _adam(weights, adam, start, row, F(adam.beta2), rate, eps)
            if is_awake:
                _adam(weights, adam, row, row + 1, F(adam.beta2**missed), rate, eps)
            start = row + 1
    _adam(weights, adam, start, n_rows, F(adam.beta2), rate, eps)


@kernel
def rmsprop_step(weights: Weights, squares: Vector, settings: Vector) -> None:
    """``rmsprop`` on every weight."""
    rmsprop(weights.values, weights.gradient, squares, settings[1], settings)
    for row in range(len(weights.touched)):
        weights.touched[row] = weights.is_dense[row]


@kernel
def move_target(weights: Weights, tau: Single) -> None:
    """target += tau (values - target)."""
    own, other = weights.target, weights.values
    for j in range(len(own)):
        own[j] = own[j] + tau * (other[j] - own[j]) if tau < 1 else other[j]
