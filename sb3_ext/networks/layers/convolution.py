"""A convolution, which is a linear layer on each patch of an image."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_ext.compiled.calls import borrowed
from sb3_ext.compiled.dense import add_column_sums, add_row, add_to, add_transposed_times, times, transposed
from sb3_ext.compiled.jit import (
    Columns,
    Cube,
    F,
    IndexCube,
    IndexTable,
    Indices,
    Matrix,
    U,
    Vector,
    in_place,
    inlined,
    part,
)
from sb3_ext.compiled.lanes import LANES, differ, load, store, zeros
from sb3_ext.compiled.sparse import Rows
from sb3_ext.compiled.structs import Struct
from sb3_ext.compiled.table import RowTable, rows_of
from sb3_ext.compiled.tiles import add_gathered_product, transpose
from sb3_ext.networks.layers.twin import Image, Site, Twin

# Dense images are taken about so many numbers at a time, which the processor's cache can hold.
CHUNK_NUMBERS = 2**16
# An entry of a sparse image costs about as much as this many of a dense one.
SPARSE_COST = 4
# The usual pixel is looked for among about so many.
N_VOTERS = 32
PATCH, PLACE = range(2)


class Window(NamedTuple):
    """Each is a pair, as in ``nn.Conv2d``."""

    size: tuple[int, int]
    dilation: tuple[int, int]
    padding: tuple[int, int]
    stride: tuple[int, int]


class Convolution(Struct):
    """A tap is one pixel of a filter. x and y have their channels last.

    A still background leaves most pixels alike, in this layer's input and in the next one's. So images are
    taken as a usual pixel and their sparse differences from it, unless too many differ.
    """

    weight: Cube  # (outputs, channels, taps), as torch has it
    bias: Vector
    weight_gradient: Cube
    bias_gradient: Vector
    is_first: bool
    reads_rows: bool  # the observations', in place of x
    table: RowTable
    pixels: IndexTable  # (patches, taps): the pixel that each tap meets, or -1 in the padding
    # For sparse images:
    overlaps: IndexCube  # (columns, overlaps, 2): each patch that a column lies in, or -1, and where in it
    # For dense ones, which are laid out with their padding:
    padded_size: int
    padded_places: Columns  # of each column
    corners: Indices  # of each patch of a chunk of images
    offsets: Indices  # from a corner, for each channel and tap


@part
def _filters(layer: Convolution) -> Matrix:
    """The weight as (channels * taps, outputs)."""
    n_outputs, n_channels, n_taps = layer.weight.shape
    return transposed(layer.weight.reshape((n_outputs, n_channels * n_taps)))


# Sparse images


@inlined
def _differ(pixels: Matrix, i: int, other: int) -> bool:
    is_other = False
    for j in range(0, pixels.shape[1], LANES):
        is_other |= differ(load(pixels, (i, j)), load(pixels, (other, j)))
    return is_other


@in_place
def _usual_pixel(pixels: Matrix) -> int:
    """One of those that are in the majority, if any are, by Boyer and Moore's vote."""
    usual, lead = 0, 0
    for i in range(0, len(pixels), len(pixels) // N_VOTERS | 1):
        usual = usual if lead else i
        lead += -1 if _differ(pixels, i, usual) else 1
    return usual


@part
def _sparse_images(layer: Convolution, ids: Indices, x: Matrix) -> tuple[Rows, Matrix, bool]:
    """The differences from the usual pixel, that pixel, and whether they are few enough to use."""
    n_channels, n_columns = layer.weight.shape[1], len(layer.overlaps)
    limit, count = len(ids) * n_columns // SPARSE_COST, 0
    if layer.reads_rows:
        rows = rows_of(layer.table, ids)
        for i in range(len(ids)):
            count += rows[0][i, 1] - rows[0][i, 0]
        return rows, np.zeros((1, n_channels), F), count <= limit
    pixels, n_pixels = borrowed(x).reshape((x.size // n_channels, n_channels)), n_columns // n_channels
    usual, bounds = _usual_pixel(pixels[:n_pixels]), np.empty((len(ids), 2), np.int64)
    columns, values = np.empty(limit + n_columns, np.uint32), np.empty(limit + n_columns, F)
    for i in range(len(ids)):
        bounds[i, 0] = count
        for pixel in range(n_pixels):
            for channel in range(n_channels if _differ(pixels, i * n_pixels + pixel, usual) else 0):
                value = pixels[U(i * n_pixels + pixel), channel] - pixels[U(usual), channel]
                columns[U(count)], values[U(count)] = pixel * n_channels + channel, value
                count += value != 0
        bounds[i, 1] = count
        if count > min(limit, (i + 2) * n_columns // SPARSE_COST):  # the rest are likely to be no better
            return (bounds, columns, values), pixels[:0], False
    return (bounds, columns, values), pixels[usual : usual + 1], len(ids) > 0


@in_place
def _add_sparse_product(layer: Convolution, rows: Rows, filters: Matrix, outputs: Matrix) -> None:
    """outputs += patches filters. A run of entries in the same patch is summed in registers."""
    (bounds, columns, values), overlaps = rows, layer.overlaps
    for i, overlap in np.ndindex(len(bounds), overlaps.shape[1]):
        for j in range(0, filters.shape[1], 2 * LANES):
            entry, end, k = U(bounds[i, 0]), U(bounds[i, 1]), j + LANES
            while entry < end:
                patch, first, second = overlaps[columns[entry], overlap, PATCH], zeros(), zeros()
                while entry < end and overlaps[columns[entry], overlap, PATCH] == patch:
                    place, value = overlaps[columns[entry], overlap, PLACE], values[entry]
                    first += load(filters, (place, j)) * value
                    second += load(filters, (place, k)) * value
                    entry += U(1)
                if patch >= 0:
                    row = i * len(layer.pixels) + patch
                    store(outputs, (row, j), load(outputs, (row, j)) + first)
                    store(outputs, (row, k), load(outputs, (row, k)) + second)


@in_place
def _add_sparse_gradient(layer: Convolution, rows: Rows, slopes: Matrix, gradient: Matrix) -> None:
    """gradient += patches' slopes."""
    (bounds, columns, values), overlaps = rows, layer.overlaps
    for i, overlap in np.ndindex(len(bounds), overlaps.shape[1]):
        for entry in range(U(bounds[i, 0]), U(bounds[i, 1])):
            patch, place = overlaps[columns[entry], overlap, PATCH], overlaps[columns[entry], overlap, PLACE]
            row, value = i * len(layer.pixels) + patch, values[entry]
            for j in range(0, slopes.shape[1] if patch >= 0 else 0, LANES):
                store(gradient, (place, j), load(gradient, (place, j)) + load(slopes, (row, j)) * value)


@part
def _taps_inside(layer: Convolution) -> Matrix:
    """(patches, taps): 1 where a tap meets the image, and 0 in the padding."""
    inside = np.empty(layer.pixels.shape, F)
    for patch, tap in np.ndindex(inside.shape):
        inside[patch, tap] = layer.pixels[patch, tap] >= 0
    return inside


@part
def _background(layer: Convolution, usual: Matrix, filters: Matrix) -> Matrix:
    """(patches, outputs): the product for an image of usual pixels."""
    n_outputs, n_channels, n_taps = layer.weight.shape
    by_tap = times(usual, filters.reshape((n_channels, n_taps * n_outputs)))
    return times(_taps_inside(layer), by_tap.reshape((n_taps, n_outputs)))


@part
def _add_background_gradient(layer: Convolution, usual: Matrix, slopes: Matrix, gradient: Matrix) -> None:
    """The reverse, given the slopes by that product."""
    by_tap = times(transposed(_taps_inside(layer)), slopes)
    by_channel = gradient.reshape((usual.shape[1], by_tap.size))
    add_transposed_times(usual, by_tap.reshape((1, by_tap.size)), by_channel)


# Dense images


@part
def _padded(layer: Convolution, rows: Rows, x: Matrix, start: int, end: int) -> Matrix:
    """These of the images, in full."""
    (bounds, columns, values), places, n_channels = rows, layer.padded_places, layer.weight.shape[1]
    if not layer.reads_rows and layer.padded_size == x.shape[1]:
        return x[start:end]
    images = np.zeros((end - start, layer.padded_size), F)
    for i in range(end - start):
        if layer.reads_rows:
            for entry in range(U(bounds[start + i, 0]), U(bounds[start + i, 1])):
                images[i, places[columns[entry]]] = values[entry]
        else:
            _copy_pixels(x[start + i], images[i], places, n_channels)
    return images


@in_place
def _copy_pixels(image: Vector, padded: Vector, places: Columns, n_channels: int) -> None:
    for column in range(0, len(image), n_channels):
        pixel = padded[places[column] :][:n_channels]
        for j in range(0, n_channels, LANES):
            store(pixel, j, load(image, column + j))


@in_place
def _add_to_pixels(layer: Convolution, patches: Cube, dx: Cube) -> None:
    """Add the slopes by patches, (images, patches * taps, channels), to those by their pixels."""
    pixels = layer.pixels
    for i in range(len(dx)):
        for patch, tap in np.ndindex(pixels.shape):
            pixel, place = pixels[patch, tap], patch * pixels.shape[1] + tap
            for j in range(0, dx.shape[2] if pixel >= 0 else 0, LANES):
                store(dx, (i, pixel, j), load(dx, (i, pixel, j)) + load(patches, (i, place, j)))


@part
def _input_slopes(layer: Convolution, x: Matrix, slopes: Matrix) -> Matrix:
    (n_outputs, n_channels, n_taps), n_patches = layer.weight.shape, len(layer.pixels)
    by_tap, size = np.empty((n_outputs, n_taps, n_channels), F), len(layer.corners) // n_patches
    for output in range(n_outputs):  # so that a pixel's channels lie side by side
        transpose(layer.weight[output], by_tap[output])
    turned = by_tap.reshape((n_outputs, n_taps * n_channels))
    dx = np.zeros((len(x), x.shape[1] // n_channels, n_channels), F)
    for start in range(0, len(x), size):
        patches = times(slopes[start * n_patches : (start + size) * n_patches], turned)
        own = dx[start : start + size]
        _add_to_pixels(layer, patches.reshape((len(own), layer.pixels.size, n_channels)), own)
    return dx.reshape(x.shape)


@part
def forward(layer: Convolution, ids: Indices, x: Matrix) -> Matrix:
    filters, (rows, usual, is_sparse) = _filters(layer), _sparse_images(layer, ids, x)
    n_patches, n_outputs = len(layer.pixels), len(layer.bias)
    is_blank = layer.reads_rows or not is_sparse
    blank = np.zeros((n_patches, n_outputs), F) if is_blank else _background(layer, usual, filters)
    add_row(blank, layer.bias)
    y, flat = np.empty((len(ids), blank.size), F), blank.ravel()
    for i in range(len(y)):
        for j in range(0, len(flat), LANES):
            store(y, (i, j), load(flat, j))
    outputs, size = y.reshape((len(y) * n_patches, n_outputs)), len(layer.corners) // n_patches
    if is_sparse:
        _add_sparse_product(layer, rows, filters, outputs)
    for start in range(0, 0 if is_sparse else len(y), size):
        images = _padded(layer, rows, x, start, min(start + size, len(y)))
        own = outputs[start * n_patches : (start + size) * n_patches]
        add_gathered_product(images, layer.corners, layer.offsets, filters, own)
    return y


@part
def _add_gradients(layer: Convolution, ids: Indices, x: Matrix, dy: Matrix) -> None:
    (n_outputs, n_channels, n_taps), n_patches = layer.weight.shape, len(layer.pixels)
    (rows, usual, is_sparse), size = _sparse_images(layer, ids, x), len(layer.corners) // n_patches
    gradient, by_patch = np.zeros((n_taps * n_channels, n_outputs), F), np.zeros((n_patches, n_outputs), F)
    totals, slopes = by_patch.reshape((1, dy.shape[1])), dy.reshape((len(dy) * n_patches, n_outputs))
    for i in range(len(dy)):
        add_to(totals, dy[i : i + 1])
    add_column_sums(by_patch, layer.bias_gradient)
    if is_sparse:
        _add_sparse_gradient(layer, rows, slopes, gradient)
        if not layer.reads_rows:
            _add_background_gradient(layer, usual, by_patch, gradient)
    for start in range(0, 0 if is_sparse else len(dy), size):
        images = _padded(layer, rows, x, start, min(start + size, len(dy)))
        own = slopes[start * n_patches : (start + size) * n_patches]
        add_gathered_product(images, layer.offsets, layer.corners, own, gradient)
    add_to(layer.weight_gradient.reshape((n_outputs, len(gradient))), transposed(gradient))


@part
def backward(layer: Convolution, ids: Indices, x: Matrix, y: Matrix, dy: Matrix) -> Matrix:
    if len(layer.weight_gradient):
        _add_gradients(layer, ids, x, dy)
    if layer.is_first:
        return x
    return _input_slopes(layer, x, dy.reshape((len(dy) * len(layer.pixels), len(layer.bias))))


def twin(layer: Any, site: Site) -> Twin | None:
    is_plain = layer.groups == 1 and layer.padding_mode == "zeros" and layer.bias is not None
    if not is_plain or isinstance(layer.padding, str) or site.image is None:
        return None
    window = Window(layer.kernel_size, layer.dilation, layer.padding, layer.stride)
    struct = Convolution(is_first=site.is_first, **_geometry(window, site.image, site.has_channels_last))
    struct.weight, struct.weight_gradient = site.views(layer.weight, *layer.weight.shape[:2], -1)
    struct.bias, struct.bias_gradient = site.views(layer.bias, -1)
    if site.features:
        struct.reads_rows, struct.table = True, site.features.table
    with th.no_grad():  # not by calling it, which would run its hooks
        image = Image(*layer.forward(th.zeros(1, *site.image)).shape[1:])
    changes = {"image": image, "has_channels_last": True, "features": None, "width": int(np.prod(image))}
    return Twin(struct, forward, backward, changes, site.features)


@lru_cache(16)
def _geometry(window: Window, image: Image, has_channels_last: bool) -> dict[str, Any]:
    """A ``Convolution``'s tables. An agent's networks share them, so they stay in the processor's cache."""
    numbers = np.arange(image.height * image.width).reshape(image[1:])
    padded = np.pad(numbers, [(side, side) for side in window.padding], constant_values=-1)
    places = th.arange(padded.size, dtype=th.float64).view(1, 1, *padded.shape)
    met = nn.functional.unfold(places, window.size, window.dilation, 0, window.stride)[0].T.long().numpy()
    pixels, channels = np.ascontiguousarray(padded.ravel()[met]), np.arange(image.channels)
    padded_size = padded.size * image.channels
    starts = padded_size * np.arange(max(CHUNK_NUMBERS // (met.size * image.channels), 1))
    by_pixel = {
        "overlaps": _overlaps(pixels, image),
        "padded_places": (np.flatnonzero(padded >= 0)[:, None] * image.channels + channels).astype(np.uint32),
    }
    return {
        "pixels": pixels,
        "padded_size": padded_size,
        "corners": (starts[:, None] + met[:, 0] * image.channels).ravel(),
        "offsets": (met[0] * image.channels + channels[:, None]).ravel(),
        **{name: _by_column(table, has_channels_last) for name, table in by_pixel.items()},
    }


def _by_column(table: np.ndarray, has_channels_last: bool) -> np.ndarray:
    """A table whose first axes are the pixel and the channel, in the order of an image's columns."""
    return (table if has_channels_last else table.swapaxes(0, 1)).reshape(-1, *table.shape[2:]).copy()


def _overlaps(pixels: np.ndarray, image: Image) -> np.ndarray:
    """Shaped (pixels, channels, overlaps, 2)."""
    patches, taps = (pixels >= 0).nonzero()
    order = pixels[patches, taps].argsort(kind="stable")
    patches, taps = patches[order], taps[order]
    met = pixels[patches, taps]
    ranks = np.arange(len(met)) - met.searchsorted(met)
    table = np.zeros((image.height * image.width, image.channels, ranks.max() + 1, 2), np.int64)
    table[..., PATCH] = -1
    table[met, :, ranks, PATCH] = patches[:, None]
    table[met, :, ranks, PLACE] = taps[:, None] + pixels.shape[1] * np.arange(image.channels)
    return table
