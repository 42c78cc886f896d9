"""ReLU, plain or leaky."""

from torch import nn

from sb3_ext.compiled.jit import F, Indices, Matrix, part
from sb3_ext.compiled.scratch import empty_matrix
from sb3_ext.compiled.structs import Struct
from sb3_ext.networks.layers.twin import Site, Twin


class LeakyReLU(nn.LeakyReLU):
    """Steep enough below zero that an input which has switched off every unit still learns quickly."""

    def __init__(self) -> None:
        super().__init__(0.2)


class Rectifier(Struct):
    leak: float


@part
def forward(layer: Rectifier, ids: Indices, x: Matrix) -> Matrix:
    y, leak = empty_matrix(*x.shape), F(layer.leak)
    inputs, outputs = x.ravel(), y.ravel()
    for j in range(len(inputs)):
        outputs[j] = inputs[j] if inputs[j] > 0 else leak * inputs[j]
    return y


@part
def backward(layer: Rectifier, ids: Indices, x: Matrix, y: Matrix, dy: Matrix) -> Matrix:
    inputs, slopes, leak = x.ravel(), dy.ravel(), F(layer.leak)
    for j in range(len(slopes)):
        slopes[j] *= F(1) if inputs[j] > 0 else leak
    return dy


def twin(layer: nn.ReLU | nn.LeakyReLU, site: Site) -> Twin:
    return Twin(Rectifier(leak=getattr(layer, "negative_slope", 0.0)), forward, backward)
