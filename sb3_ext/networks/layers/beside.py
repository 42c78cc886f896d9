"""Layers that read the observations, while the memory goes past them. It has no torch module of its own."""

from collections.abc import Sequence

from sb3_ext.compiled.dense import copy_columns
from sb3_ext.compiled.jit import IndexTable, Indices, Matrix, part
from sb3_ext.compiled.scratch import empty_matrix
from sb3_ext.compiled.structs import Struct
from sb3_ext.networks.chain import Tape, run, run_back
from sb3_ext.networks.layers.twin import Twin


class Beside(Struct):
    layers: IndexTable


@part
def _inner_tape(beside: Beside, ids: Indices) -> Tape:
    tape = [empty_matrix(len(ids), 0)]
    run(beside.layers, ids, tape)
    return tape


@part
def forward(beside: Beside, ids: Indices, x: Matrix) -> Matrix:
    """Their outputs, and then x."""
    own = _inner_tape(beside, ids)[-1]
    y = empty_matrix(len(x), own.shape[1] + x.shape[1])
    copy_columns(own, 0, y, 0, own.shape[1])
    copy_columns(x, 0, y, own.shape[1], x.shape[1])
    return y


@part
def backward(beside: Beside, ids: Indices, x: Matrix, y: Matrix, dy: Matrix) -> Matrix:
    tape = _inner_tape(beside, ids)
    slopes = empty_matrix(*tape[-1].shape)
    copy_columns(dy, 0, slopes, 0, slopes.shape[1])
    run_back(beside.layers, ids, tape, 0, slopes)
    return x  # nothing needs the memory's slopes


def twin(inner: Sequence[Twin]) -> Twin:
    return Twin(Beside(), forward, backward, source=inner[0].source, inner=inner)
