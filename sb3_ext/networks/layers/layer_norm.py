"""LayerNorm with no affine part: y = (x - mean) / sqrt(variance + eps), over each row."""

import numpy as np
from torch import nn

from sb3_ext.compiled.jit import F, Indices, Matrix, in_place, part
from sb3_ext.compiled.lanes import LANES, load, load_or, store, sum_of, zeros
from sb3_ext.compiled.scratch import empty_matrix
from sb3_ext.compiled.structs import Struct
from sb3_ext.networks.layers.twin import Site, Twin


class Normaliser(Struct):
    eps: float


MEAN, SCALE = range(2)


@in_place
def _measure(layer: Normaliser, x: Matrix, moments: Matrix) -> None:
    """Each row's mean, and 1 / sqrt(variance + eps). No row waits for a root, so several overlap."""
    means, scales, share = moments[MEAN], moments[SCALE], F(1 / x.shape[1])
    for i in range(len(x)):
        sums, squares, first = zeros(), zeros(), x[i, 0]
        for j in range(0, x.shape[1], LANES):
            offsets = (
                load_or(x, (i, j), first) - first
            )  # which keeps the variance precise if the mean is large
            sums, squares = sums + offsets, squares + offsets * offsets
        shift = sum_of(sums) * share
        means[i], scales[i] = first + shift, sum_of(squares) * share - shift * shift
    for i in range(len(x)):
        scales[i] = F(1) / np.sqrt(scales[i] + F(layer.eps))


@part
def forward(layer: Normaliser, ids: Indices, x: Matrix) -> Matrix:
    y, moments = empty_matrix(*x.shape), empty_matrix(2, len(x))
    _measure(layer, x, moments)
    for i in range(len(x)):
        mean, scale = moments[MEAN, i], moments[SCALE, i]
        for j in range(0, x.shape[1], LANES):
            store(y, (i, j), (load(x, (i, j)) - mean) * scale)
    return y


@part
def backward(layer: Normaliser, ids: Indices, x: Matrix, y: Matrix, dy: Matrix) -> Matrix:
    moments, share = empty_matrix(2, len(x)), F(1 / x.shape[1])
    _measure(layer, x, moments)
    for i in range(len(x)):
        sums, products = zeros(), zeros()
        for j in range(0, x.shape[1], LANES):
            slopes = load(dy, (i, j))
            sums, products = sums + slopes, products + slopes * load(y, (i, j))
        mean, along, scale = sum_of(sums) * share, sum_of(products) * share, moments[SCALE, i]
        for j in range(0, x.shape[1], LANES):
            store(dy, (i, j), (load(dy, (i, j)) - mean - load(y, (i, j)) * along) * scale)
    return dy


def twin(layer: nn.LayerNorm, site: Site) -> Twin | None:
    is_plain = not layer.elementwise_affine and layer.normalized_shape == (site.width,)
    return Twin(Normaliser(eps=layer.eps), forward, backward) if is_plain else None
