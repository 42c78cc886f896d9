"""Linear layers, among them those that run every member of an ensemble at once."""

import torch as th
from torch import nn

from sb3_ext.compiled.dense import (
    add_column_sums,
    add_row,
    add_to,
    add_transposed_times,
    times,
    times_transposed,
)
from sb3_ext.compiled.jit import Flags, Indices, Matrix, Vector, part
from sb3_ext.compiled.scratch import empty_matrix
from sb3_ext.compiled.sparse import add_outer_products, input_product
from sb3_ext.compiled.structs import Struct
from sb3_ext.compiled.table import RowTable, rows_of
from sb3_ext.networks.layers.twin import Site, Twin


def _like_linear(shape: tuple[int, ...], fan_in: int) -> nn.Parameter:
    """Drawn as ``nn.Linear`` draws its weights and biases."""
    return nn.Parameter(th.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))


class InputLinear(nn.Module):
    """``nn.Linear`` with its weight shaped (in, out), so that what one input touches lies side by side."""

    HAS_SPARSE_GRADIENT = True  # so the optimiser may skip the rows of idle inputs

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = _like_linear((in_features, out_features), in_features)
        self.bias = _like_linear((out_features,), in_features)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return nn.functional.linear(inputs, self.weight.T, self.bias)


class HurriedLinear(nn.Linear):
    """A second output layer beside the plain one, and whether trials have chosen it."""

    is_chosen: th.Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.register_buffer("is_chosen", th.tensor(False))


class FanOutLinear(nn.Module):
    """A linear layer for each member, on one shared input: (batch, in) to (members, batch, out).

    The weight is (in, members, out), for the reason that ``InputLinear`` gives.
    """

    HAS_SPARSE_GRADIENT = True

    def __init__(self, n_members: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = _like_linear((in_features, n_members, out_features), in_features)
        self.bias = _like_linear((n_members, 1, out_features), in_features)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        outputs = (inputs @ self.weight.flatten(1)).unflatten(1, self.weight.shape[1:])
        return outputs.transpose(0, 1) + self.bias


class StackedLinear(nn.Module):
    """A linear layer for each member: (members, batch, in) to (members, batch, out)."""

    def __init__(self, n_members: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = _like_linear((n_members, out_features, in_features), in_features)
        self.bias = _like_linear((n_members, 1, out_features), in_features)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return th.baddbmm(self.bias, inputs, self.weight.mT)


class Affine(Struct):
    """y = [the observations' rows, x] W + b."""

    weight: Matrix  # (in, out) if ``by_input``, and otherwise (out, in)
    bias: Vector
    weight_gradient: Matrix
    bias_gradient: Vector
    by_input: bool
    is_first: bool
    n_features: int  # how many inputs are in those rows
    table: RowTable
    touched: Flags  # the inputs that have a gradient


@part
def forward(layer: Affine, ids: Indices, x: Matrix) -> Matrix:
    weight, n_features = layer.weight, layer.n_features
    if n_features:
        of_features = weight[:n_features] if layer.by_input else weight
        y = input_product(rows_of(layer.table, ids), of_features, layer.by_input)
        if x.shape[1]:
            add_to(y, times(x, weight[n_features:]))
    elif layer.by_input:
        y = times(x, weight)
    else:
        y = empty_matrix(len(x), len(weight))
        times_transposed(x, weight, y)
    add_row(y, layer.bias)
    return y


@part
def backward(layer: Affine, ids: Indices, x: Matrix, y: Matrix, dy: Matrix) -> Matrix:
    gradient, n_features = layer.weight_gradient, layer.n_features
    if len(gradient):
        add_column_sums(dy, layer.bias_gradient)
        if n_features:
            rows, of_features = (
                rows_of(layer.table, ids),
                gradient[:n_features] if layer.by_input else gradient,
            )
            add_outer_products(rows, dy, of_features, layer.by_input, layer.touched[:n_features])
        if x.shape[1] and layer.by_input:
            add_transposed_times(x, dy, gradient[n_features:])
            layer.touched[n_features:].fill(True)
        elif x.shape[1]:
            add_transposed_times(dy, x, gradient)
    if layer.is_first:
        return x
    if not layer.by_input:
        return times(dy, layer.weight)
    dx = empty_matrix(*x.shape)
    times_transposed(dy, layer.weight[n_features:], dx)
    return dx


def twin(layer: nn.Linear | InputLinear | FanOutLinear | StackedLinear, site: Site) -> Twin | None:
    by_input, n_features = isinstance(layer, InputLinear | FanOutLinear), getattr(site.features, "width", 0)
    n_inputs = layer.weight.shape[0 if by_input else -1]
    fits = n_inputs == n_features + site.width and (by_input or not (n_features and site.width))
    if not fits or layer.bias is None or site.image is not None:
        return None
    struct = Affine(by_input=by_input, is_first=site.is_first, touched=site.flags(layer.weight, n_inputs))
    struct.weight, struct.weight_gradient = site.views(
        layer.weight, *(n_inputs, -1)[:: 1 if by_input else -1]
    )
    struct.bias, struct.bias_gradient = site.views(layer.bias, -1)
    if site.features:
        struct.n_features, struct.table = n_features, site.features.table
    return Twin(struct, forward, backward, {"features": None, "width": len(struct.bias)}, site.features)
