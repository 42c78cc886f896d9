"""What a network's first linear layer takes for each observation, remembered in bounded memory."""

from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_ext.compiled.jit import Columns, IndexTable, Indices, Matrix, Vector, inlined, kernel
from sb3_ext.compiled.sparse import Rows
from sb3_ext.compiled.structs import Struct
from sb3_ext.networks.scaling import InputScaler

# A full table starts afresh, and four times as large until it has reached these sizes: 76 MB.
FIRST_SLOTS, MAX_SLOTS = 2**10, 2**19
FIRST_ENTRIES, MAX_ENTRIES = 2**15, 2**23
ID, START, END = range(3)
# The values and the bonus share one, until the inputs are scaled afresh.
MAX_TABLES = 3


def as_rows(dense: np.ndarray) -> Rows:
    """For rows that are needed only once."""
    rows, columns = dense.nonzero()
    starts = rows.searchsorted(np.arange(len(dense) + 1))
    return np.column_stack([starts[:-1], starts[1:]]), columns.astype(np.uint32), dense[rows, columns]


class RowMaker:
    """``extractor(scaler(inputs))`` as sparse rows. Neither module may change while it is used.

    :ivar identity: equal for two that give the same rows, which then share a table
    """

    def __init__(self, scaler: nn.Module, extractor: nn.Module, n_inputs: int) -> None:
        self._scaler, self._extractor = scaler, extractor
        self.only_scales = type(extractor) is nn.Flatten and type(scaler) in (InputScaler, nn.Identity)
        self.centre, self.scale = np.zeros(n_inputs, np.float32), np.ones(n_inputs, np.float32)
        if self.only_scales and isinstance(scaler, InputScaler):
            self.centre, self.scale = scaler.centre.numpy().flatten(), scaler.scale.numpy().flatten()
        tensors = [*scaler.state_dict().values(), *extractor.state_dict().values()]
        self.identity = hash((type(extractor), *(tensor.numpy().tobytes() for tensor in tensors)))

    def __call__(self, batch: Any) -> Rows:
        """The rows of an ``ObservationBatch``, which keeps them for the next maker that is like this one."""
        if batch.sparse[0] != self.identity:
            batch.sparse = self.identity, self.table(batch.reader).rows_of(batch, self)
        return batch.sparse[1]

    def table(self, reader: Any) -> "RowTable":
        tables = reader.tables
        if self.identity not in tables:
            if len(tables) >= MAX_TABLES:
                del tables[next(iter(tables))]
            tables[self.identity] = RowTable()
        return tables[self.identity]

    def dense(self, batch: Any) -> np.ndarray:
        """The rows in full, before ``centre`` and ``scale``."""
        if self.only_scales:
            return batch.rows
        with th.no_grad():
            return self._extractor(self._scaler(batch.inputs)).contiguous().numpy()


class RowTable(Struct):
    """The rows of the observations that have been asked for, by their ids."""

    slots: IndexTable
    columns: Columns
    values: Vector
    n_rows: int
    n_entries: int

    def __init__(self) -> None:
        super().__init__()
        self._start(FIRST_SLOTS, FIRST_ENTRIES)

    def rows_of(self, batch: Any, maker: RowMaker) -> Rows:
        ids = batch.ids
        bounds = np.empty((len(ids), 2), np.int64)
        if batch.reader.normaliser is not None:  # whose statistics drift
            self._start(2 * len(ids) + 2, len(ids) * len(maker.centre))
        while n_missing := find_rows(self, ids, bounds):
            missing = batch if n_missing == len(ids) else batch.subset((bounds[:, 0] < 0).nonzero()[0])
            self.add(missing.ids, maker.dense(missing), maker, len(ids))
        return bounds, self.columns, self.values

    def add(self, ids: np.ndarray, dense: np.ndarray, maker: RowMaker, n_needed: int) -> None:
        """If it has to start afresh, it has room for ``n_needed`` rows, these among them."""
        if 2 * (self.n_rows + len(ids)) > len(self.slots) or self.n_entries + dense.size > len(self.values):
            slots, entries = min(4 * len(self.slots), MAX_SLOTS), min(4 * len(self.values), MAX_ENTRIES)
            self._start(max(slots, 2 * n_needed), max(entries, n_needed * dense.shape[1]))
        _add(self, ids, dense, maker.centre, maker.scale)

    def _start(self, n_slots: int, n_entries: int) -> None:
        """In new arrays, since batches may still hold rows of the old ones."""
        self.slots = np.full((n_slots, 3), -1, np.int64)
        self.columns, self.values = np.empty(n_entries, np.uint32), np.empty(n_entries, np.float32)
        self.n_rows = self.n_entries = 0


@inlined
def _slot(table: RowTable, own: int) -> int:
    slots = table.slots
    slot = own % len(slots)
    while slots[slot, ID] != own and slots[slot, START] >= 0:
        slot = (slot + 1) % len(slots)
    return slot


@kernel
def find_rows(table: RowTable, ids: Indices, bounds: IndexTable) -> int:
    """Fill in ``bounds``, with -1 for what is not there, and return how many are not."""
    n_missing = 0
    for i in range(len(ids)):
        slot = _slot(table, ids[i])
        bounds[i, 0], bounds[i, 1] = table.slots[slot, START], table.slots[slot, END]
        n_missing += bounds[i, 0] < 0
    return n_missing


@kernel
def _add(table: RowTable, ids: Indices, dense: Matrix, centre: Vector, scale: Vector) -> None:
    """Store the entries of (dense - centre) scale."""
    columns, values, used = table.columns, table.values, table.n_entries
    for i in range(len(dense)):
        slot = _slot(table, ids[i])
        table.slots[slot, ID], table.slots[slot, START] = ids[i], used
        for column in range(dense.shape[1]):
            columns[used], values[used] = column, (dense[i, column] - centre[column]) * scale[column]
            used += dense[i, column] != centre[column]
        table.slots[slot, END] = used
    table.n_entries = used
    table.n_rows += len(dense)
