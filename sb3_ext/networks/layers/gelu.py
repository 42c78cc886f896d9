"""GELU (Hendrycks and Gimpel 2016): y = x P(Z < x), for a standard normal Z."""

import math

import numpy as np
from torch import nn

from sb3_ext.compiled.jit import F, Indices, Matrix, part
from sb3_ext.compiled.scratch import empty_matrix
from sb3_ext.compiled.structs import Struct
from sb3_ext.networks.layers.twin import Site, Twin


class Gelu(Struct):
    pass


@part
def forward(layer: Gelu, ids: Indices, x: Matrix) -> Matrix:
    y = empty_matrix(*x.shape)
    for i, j in np.ndindex(x.shape):
        y[i, j] = x[i, j] * math.erfc(-x[i, j] / F(2**0.5)) / 2
    return y


@part
def backward(layer: Gelu, ids: Indices, x: Matrix, y: Matrix, dy: Matrix) -> Matrix:
    for i, j in np.ndindex(x.shape):
        density = math.exp(-(x[i, j] ** 2) / F(2)) / math.sqrt(2 * math.pi)
        dy[i, j] *= math.erfc(-x[i, j] / F(2**0.5)) / 2 + x[i, j] * density
    return dy


def twin(layer: nn.GELU, site: Site) -> Twin | None:
    return Twin(Gelu(), forward, backward) if layer.approximate == "none" else None
