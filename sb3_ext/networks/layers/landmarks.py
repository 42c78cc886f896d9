"""A convolution that is taken only at a grid's rare things, and sees the whole grid from each."""

import numpy as np
import torch as th
from torch import nn

from sb3_ext.compiled.dense import copy_columns
from sb3_ext.compiled.jit import Columns, F, Flags, Indices, Matrix, Vector, part
from sb3_ext.compiled.scratch import empty_matrix, zero_matrix
from sb3_ext.compiled.sparse import Rows, add_outer_products, input_product
from sb3_ext.compiled.structs import Struct
from sb3_ext.compiled.table import RowTable, rows_of
from sb3_ext.networks.layers.twin import Site, Twin
from sb3_ext.observations.cells import COLUMN, KIND, PLACE, ROW, CellRows, Cells, landmarks

# Adam moves all weights alike, so this sets how fast they learn beside the flat inputs' own.
GAIN = 12.0
# The weights start within this. A landmark's own cell has so many times more, so a filter favours some kinds.
FIRST_WEIGHTS, FIRST_LIKING = 0.047, 7


class LandmarkConvolution(nn.Module):
    """y = GAIN max(0, the most that any landmark's z is), for each filter. At a landmark,

        z = the sum over cells and kinds of amount W[kind, offset] + W[its row] + W[its column]
            + the sum over the kinds that it holds, and over the context, of amount context W[entry, kind]

    An offset is clipped to ``radius``, so a far thing's direction is still seen. A filter that comes to like
    the player's cell gives a view that is centred on the player. The context, such as a mission, can make a
    filter like one thing more than the rest.

    :param entries: which of an observation's flattened inputs are this grid's, in its shape
    :param context: which of them are the context
    """

    HAS_SPARSE_GRADIENT = True
    context: th.Tensor

    def __init__(
        self, cells: Cells, entries: th.Tensor, context: th.Tensor, filters: int, radius: int
    ) -> None:
        super().__init__()
        self.cells, self.entries, self.radius = cells, entries, radius
        self.register_buffer("context", context, persistent=False)
        self.n_offsets = (2 * radius + 1) ** 2
        views = th.empty(cells.n_kinds, self.n_offsets, filters).uniform_(-FIRST_WEIGHTS, FIRST_WEIGHTS)
        views[:, self.n_offsets // 2] *= FIRST_LIKING
        rest = th.zeros(cells.height + cells.width + len(context) * cells.n_kinds, filters)
        self.weight = nn.Parameter(th.cat([views.flatten(0, 1), rest]))

    def forward(self, grid: th.Tensor, features: th.Tensor) -> th.Tensor:
        """:param features: the observation's inputs, scaled and flattened"""
        cells, radius, amounts = self.cells, self.radius, self.cells(grid)
        marks, is_rare = landmarks(amounts)
        everywhere = th.arange(amounts.shape[1], device=grid.device)
        down = (everywhere // cells.width - marks[..., None] // cells.width).clamp(-radius, radius)
        across = (everywhere % cells.width - marks[..., None] % cells.width).clamp(-radius, radius)
        offsets = (down + radius) * (2 * radius + 1) + across + radius
        seen = amounts.mT[:, None].expand(-1, marks.shape[1], -1, -1)
        views = seen.new_zeros(*seen.shape[:3], self.n_offsets)
        views = views.scatter_add(3, offsets[:, :, None].expand_as(seen), seen)
        rows = nn.functional.one_hot(marks // cells.width, cells.height)
        columns = nn.functional.one_hot(marks % cells.width, cells.width)
        held = amounts.gather(1, marks[..., None].expand(-1, -1, cells.n_kinds))
        pairs = features[:, None, self.context, None] * held[:, :, None]
        z = th.cat([views.flatten(2), rows, columns, pairs.flatten(2)], dim=2) @ self.weight
        return GAIN * (z * is_rare[..., None]).max(1).values.relu()


class Landmarks(Struct):
    weight: Matrix
    gradient: Matrix
    touched: Flags
    radius: int
    n_kinds: int
    height: int
    cells: RowTable
    features: RowTable
    context: Indices  # each feature's first row of the weight, or -1. It is empty if there is no context
    n_context: int


@part
def _count_landmarks(layer: Landmarks, columns: Columns) -> int:
    count = 0
    while count < len(columns) and columns[count] & KIND == layer.n_kinds:
        count += 1
    return count


@part
def _view(
    layer: Landmarks, mark: int, columns: Columns, values: Vector, places: Columns, amounts: Vector
) -> int:
    """Write the grid as it is seen from a landmark, and where that is. Returns how many entries that took."""
    radius, side, n = np.int32(layer.radius), np.int32(2 * layer.radius + 1), len(columns)
    row, column = np.int32(mark >> ROW), np.int32(mark >> COLUMN & PLACE)
    for j in range(n):
        down = min(max(np.int32((columns[j] >> ROW) - row), -radius), radius)
        across = min(max(np.int32((columns[j] >> COLUMN & PLACE) - column), -radius), radius)
        places[j], amounts[j] = (
            ((columns[j] & KIND) * side + down + radius) * side + across + radius,
            values[j],
        )
    places[n], amounts[n] = layer.n_kinds * side * side + row, 1
    places[n + 1], amounts[n + 1] = layer.n_kinds * side * side + layer.height + column, 1
    return n + 2


@part
def _context(layer: Landmarks, ids: Indices) -> Rows:
    """Each observation's context, whose columns are the weight's rows for its first kind."""
    if not len(layer.context):
        return np.zeros((len(ids), 2), np.int64), np.empty(0, np.uint32), np.empty(0, F)
    (bounds, columns, values), used = rows_of(layer.features, ids), 0
    places, amounts = np.empty(len(ids) * layer.n_context, np.uint32), np.empty(len(ids) * layer.n_context, F)
    for i in range(len(ids)):
        start, bounds[i, 0] = bounds[i, 0], used
        for entry in range(start, bounds[i, 1]):
            if layer.context[columns[entry]] >= 0:
                places[used], amounts[used] = layer.context[columns[entry]], values[entry]
                used += 1
        bounds[i, 1] = used
    return bounds, places, amounts


@part
def _patches(layer: Landmarks, ids: Indices) -> tuple[Rows, Indices]:
    """What each landmark multiplies the weight by, and where each observation's landmarks start."""
    (bounds, columns, values), (spans, pairs, told) = rows_of(layer.cells, ids), _context(layer, ids)
    starts, most, used = np.zeros(len(ids) + 1, np.int64), 0, 0
    for i in range(len(ids)):
        n_marks = _count_landmarks(layer, columns[bounds[i, 0] : bounds[i, 1]])
        starts[i + 1] = starts[i] + n_marks
        most += (n_marks + spans[i, 1] - spans[i, 0]) * (bounds[i, 1] - bounds[i, 0] + 2)
    patches, places, amounts = (
        np.empty((starts[-1], 2), np.int64),
        np.empty(most, np.uint32),
        np.empty(most, F),
    )
    for i in range(len(ids)):
        first = bounds[i, 0] + starts[i + 1] - starts[i]
        own, given = columns[first : bounds[i, 1]], values[first : bounds[i, 1]]
        for patch in range(starts[i], starts[i + 1]):
            mark, patches[patch, 0] = int(columns[bounds[i, 0] + patch - starts[i]]), used
            used += _view(layer, mark, own, given, places[used:], amounts[used:])
            for j in range(len(own) * (spans[i, 1] > spans[i, 0])):
                for entry in range(spans[i, 0], spans[i, 1] if own[j] >> COLUMN == mark >> COLUMN else 0):
                    places[used], amounts[used] = pairs[entry] + (own[j] & KIND), told[entry] * given[j]
                    used += 1
            patches[patch, 1] = used
    return (patches, places, amounts), starts


@part
def _pool(z: Matrix, strongest: Vector) -> None:
    """Raise each filter's output to its strongest response among these landmarks."""
    for mark in range(len(z)):
        for j in range(len(strongest)):
            strongest[j] = strongest[j] if strongest[j] > F(GAIN) * z[mark, j] else F(GAIN) * z[mark, j]


@part
def forward(layer: Landmarks, ids: Indices, x: Matrix) -> Matrix:
    """This layer's outputs, and then x."""
    patches, starts = _patches(layer, ids)
    z, y = (
        input_product(patches, layer.weight, True),
        zero_matrix(len(x), x.shape[1] + layer.weight.shape[1]),
    )
    copy_columns(x, 0, y, z.shape[1], x.shape[1])
    for i in range(len(ids)):
        _pool(z[starts[i] : starts[i + 1]], y[i, : z.shape[1]])
    return y


@part
def backward(layer: Landmarks, ids: Indices, x: Matrix, y: Matrix, dy: Matrix) -> Matrix:
    patches, starts = _patches(layer, ids)
    z = input_product(patches, layer.weight, True)
    outputs = zero_matrix(len(ids), z.shape[1])  # y came from a larger batch, which may round differently
    for i in range(len(ids)):
        own, slopes = outputs[i], dy[i, : z.shape[1]]
        _pool(z[starts[i] : starts[i + 1]], own)
        for mark in range(starts[i], starts[i + 1]):
            for j in range(len(own)):  # z becomes its slope, which goes to the first landmark that won
                has_won = (F(GAIN) * z[mark, j] == own[j]) & (own[j] > 0)
                z[mark, j], slopes[j] = (
                    F(GAIN) * slopes[j] if has_won else F(0),
                    F(0) if has_won else slopes[j],
                )
    add_outer_products(patches, z, layer.gradient, True, layer.touched)
    dx = empty_matrix(*x.shape)
    copy_columns(dy, z.shape[1], dx, 0, x.shape[1])
    return dx


def twin(layer: LandmarkConvolution, site: Site) -> Twin | None:
    if site.features is None:
        return None
    cells, source = layer.cells, CellRows(site.tables, layer.cells, layer.entries)
    struct = Landmarks(radius=layer.radius, n_kinds=cells.n_kinds, height=cells.height)
    struct.weight, struct.gradient = site.views(layer.weight, *layer.weight.shape)
    struct.touched, struct.cells = site.flags(layer.weight, len(layer.weight)), source.table
    struct.features, struct.n_context = site.features.table, len(layer.context)
    struct.context = np.full(site.features.width * bool(struct.n_context), -1, np.int64)
    struct.context[layer.context.numpy()] = (
        len(layer.weight) + np.arange(-struct.n_context, 0) * cells.n_kinds
    )
    return Twin(struct, forward, backward, {"width": site.width + layer.weight.shape[1]}, source)
