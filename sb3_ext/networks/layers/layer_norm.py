"""LayerNorm with no affine part: y = (x - mean) / sqrt(variance + eps), over each row.

Its twin also does the work of any rectifier that follows it, which saves a matrix and a pass each way.
"""

import numpy as np
from torch import nn

from sb3_ext.compiled.jit import F, Indices, Matrix, in_place, part
from sb3_ext.compiled.lanes import LANES, load, load_or, store, sum_of, where_positive, zeros
from sb3_ext.compiled.scratch import empty_matrix
from sb3_ext.compiled.structs import Struct
from sb3_ext.networks.layers.relu import Rectifier
from sb3_ext.networks.layers.twin import Site, Twin


class Normaliser(Struct):
    eps: float
    leak: float = 1.0


# Of each row: its mean and scale, and the means of dy and of dy (x - mean).
MEAN, SCALE, SLOPE, ALONG = range(4)


@in_place
def _measure(layer: Normaliser, x: Matrix, moments: Matrix) -> None:
    """Each row's mean, and 1 / sqrt(variance + eps). No row waits for a root, so several overlap."""
    means, scales, share = moments[MEAN], moments[SCALE], F(1 / x.shape[1])
    for i in range(len(x)):
        sums, squares, first = zeros(), zeros(), x[i, 0]
        for j in range(0, x.shape[1], LANES):
            offsets = load_or(x, (i, j), first) - first  # for precision, if the mean is large
            sums, squares = sums + offsets, squares + offsets * offsets
        shift = sum_of(sums) * share
        means[i], scales[i] = first + shift, sum_of(squares) * share - shift * shift
    for i in range(len(x)):
        scales[i] = F(1) / np.sqrt(scales[i] + F(layer.eps))


@part
def forward(layer: Normaliser, ids: Indices, x: Matrix) -> Matrix:
    y, moments, leak = empty_matrix(*x.shape), empty_matrix(2, len(x)), F(layer.leak)
    _measure(layer, x, moments)
    for i in range(len(x)):
        mean, scale = moments[MEAN, i], moments[SCALE, i]
        for j in range(0, x.shape[1], LANES):
            z = (load(x, (i, j)) - mean) * scale
            store(y, (i, j), where_positive(z, z, z * leak))
    return y


@part
def backward(layer: Normaliser, ids: Indices, x: Matrix, y: Matrix, dy: Matrix) -> Matrix:
    moments, share, leak = empty_matrix(4, len(x)), F(1 / x.shape[1]), F(layer.leak)
    _measure(layer, x, moments)
    for i in range(len(x)):
        sums, products, mean = zeros(), zeros(), moments[MEAN, i]
        for j in range(0, x.shape[1], LANES):
            slopes, offsets = load(dy, (i, j)), load(x, (i, j)) - mean
            slopes = where_positive(offsets, slopes, slopes * leak)
            store(dy, (i, j), slopes)
            sums, products = sums + slopes, products + slopes * offsets
        moments[SLOPE, i], moments[ALONG, i] = sum_of(sums) * share, sum_of(products) * share
    for i in range(len(x)):
        mean, scale, slope = moments[MEAN, i], moments[SCALE, i], moments[SLOPE, i]
        along = moments[ALONG, i] * scale * scale
        for j in range(0, x.shape[1], LANES):
            store(dy, (i, j), (load(dy, (i, j)) - slope - (load(x, (i, j)) - mean) * along) * scale)
    return dy


def twin(layer: nn.LayerNorm, site: Site) -> Twin | None:
    if layer.elementwise_affine or layer.normalized_shape != (site.width,):
        return None
    struct = Normaliser(eps=layer.eps)

    def absorbs(following: Twin) -> bool:
        if not (isinstance(following.struct, Rectifier) and struct.leak == 1):
            return False
        struct.leak = following.struct.leak
        return True

    return Twin(struct, forward, backward, absorbs=absorbs)
