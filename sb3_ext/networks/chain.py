"""Running a network's twins forwards and backwards, whatever its layers are."""

from collections.abc import Sequence
from typing import Annotated

import numba
import numpy as np

from sb3_ext.compiled.calls import address_of, borrowed, call, caster
from sb3_ext.compiled.dense import add_to, copy_columns
from sb3_ext.compiled.jit import Cube, F, IndexCube, IndexTable, Indices, Matrix, inlined, part
from sb3_ext.compiled.scratch import empty_matrix, rewind_scratch, scratch_mark, zero_matrix
from sb3_ext.compiled.structs import Struct
from sb3_ext.compiled.table import RowTable, count_missing
from sb3_ext.networks.heads.dimensions import Head
from sb3_ext.networks.layers.twin import Twin
from sb3_ext.observations.rows import Observations

Tape = Annotated[list[np.ndarray], numba.types.List(numba.float32[:, ::1])]
"""The input of a run of layers, and then each one's output."""

FORWARD, BACKWARD, STRUCT = range(3)
_table_at = caster(RowTable)


class Chain(Struct):
    """A trunk, and then a branch for each estimate of Q. It holds addresses, so it cannot be copied.

    :param splits: whether each branch takes its own share of the trunk's columns, as members do, or all
    """

    trunk: IndexTable  # a row of addresses for each layer
    branches: IndexCube
    splits: bool
    tables: Indices  # the addresses of those that its layers read
    core: int = -1  # the place in the trunk of the layer that reads the memory, if there is one
    has_head: bool
    head: Head

    def __init__(self, trunk: list[Twin], branches: list[list[Twin]], splits: bool) -> None:
        addresses = np.stack(list(map(_addresses, branches)))
        super().__init__(trunk=_addresses(trunk), branches=addresses, splits=splits)
        self.twins = [*trunk, *(twin for branch in branches for twin in branch)]
        self.sources = list(dict.fromkeys(twin.source for twin in self.twins if twin.source))
        self.tables = np.array([source.table.address for source in self.sources], np.int64)

    def load(self, batch: Observations) -> None:
        """Get ready for a pass over these observations' ids."""
        for source in self.sources:
            source.load(batch)


def _addresses(twins: Sequence[Twin]) -> np.ndarray:
    for twin in twins:
        if twin.inner:
            twin.struct.layers = _addresses(twin.inner)  # type: ignore[attr-defined]
    rows = [(address_of(twin.forward), address_of(twin.backward), twin.struct.address) for twin in twins]
    return np.array(rows, np.int64).reshape(-1, 3)


@part
def is_loaded(chain: Chain, ids: Indices) -> bool:
    """Whether a pass can do without ``load``. Asking here costs far less than asking from Python."""
    n_missing = 0
    for address in chain.tables:
        n_missing += count_missing(_table_at(address), ids)
    return n_missing == 0


@part
def run(layers: IndexTable, ids: Indices, tape: Tape) -> None:
    """Carry on from the tape's last entry."""
    for layer in layers:
        tape.append(call(layer[FORWARD], layer[STRUCT], (borrowed(ids), borrowed(tape[-1]))))


@inlined
def step_back(layer: Indices, ids: Indices, x: Matrix, y: Matrix, dy: Matrix) -> Matrix:
    """One layer's ``backward``, for as many of the first rows as dy has."""
    arguments = borrowed(ids)[: len(dy)], borrowed(x)[: len(dy)], borrowed(y)[: len(dy)], dy
    return call(layer[BACKWARD], layer[STRUCT], arguments)


@part
def run_back(layers: IndexTable, ids: Indices, tape: Tape, start: int, dy: Matrix) -> Matrix:
    for i in range(len(layers) - 1, -1, -1):
        dy = step_back(layers[i], ids, tape[start + i], tape[start + i + 1], dy)
    return dy


@part
def forward(chain: Chain, ids: Indices, memory: Matrix, keeps_tape: bool) -> tuple[Cube, Tape]:
    """Q, shaped (batch, estimates, outputs), and the tape of the trunk and then of any branch that is kept.

    The tape is of scratch matrices.
    """
    n, n_branches = len(ids), len(chain.branches)
    tape = [memory[:n] if chain.core >= 0 else empty_matrix(n, 0)]
    run(chain.trunk, ids, tape)
    shared, values, mark = tape[-1], tape[-1], scratch_mark()
    for k in range(n_branches):
        tape.append(empty_matrix(n, shared.shape[1] // n_branches) if chain.splits else shared)
        if chain.splits:
            copy_columns(shared, k * tape[-1].shape[1], tape[-1], 0, tape[-1].shape[1])
        run(chain.branches[k], ids, tape)
        n_outputs = tape[-1].shape[1]
        if k == 0:
            values = np.empty((n, n_branches * n_outputs), F)
        copy_columns(tape[-1], 0, values, k * n_outputs, n_outputs)
        while not keeps_tape and len(tape) > len(chain.trunk) + 1:  # so that memory in the cache is reused
            tape.pop()
            rewind_scratch(mark)
    return values.reshape((n, n_branches, values.shape[1] // n_branches)), tape


@part
def estimates(chain: Chain, ids: Indices, memory: Matrix) -> Cube:
    """``forward``'s Q alone."""
    mark = scratch_mark()
    values = forward(chain, ids, memory, False)[0]
    rewind_scratch(mark)
    return values


@part
def backward(chain: Chain, ids: Indices, tape: Tape, slopes: Cube) -> None:
    """Add to the gradients, given the loss's slopes by the first rows of ``forward``'s Q."""
    (n, n_branches, n_outputs), n_shared = slopes.shape, len(chain.trunk)
    shared, flat = zero_matrix(n, tape[n_shared].shape[1]), slopes.reshape((n, n_branches * n_outputs))
    mark = scratch_mark()
    for k in range(n_branches):
        dy = empty_matrix(n, n_outputs)
        copy_columns(flat, k * n_outputs, dy, 0, n_outputs)
        dx = run_back(chain.branches[k], ids, tape, n_shared + 1 + k * (chain.branches.shape[1] + 1), dy)
        if n_branches == 1:
            shared = dx
            break
        if chain.splits:
            copy_columns(dx, 0, shared, k * dx.shape[1], dx.shape[1])
        else:
            add_to(shared, dx)
        rewind_scratch(mark)
    run_back(chain.trunk, ids, tape, 0, shared)
