"""What a network's first linear layer takes for each observation, remembered in bounded memory."""

from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_ext.compiled.jit import IndexTable, Indices, Matrix, Vector, kernel, part
from sb3_ext.compiled.sparse import Rows
from sb3_ext.networks.scaling import InputScaler

# A full table starts afresh, and four times as large until it has reached these sizes: 76 MB.
FIRST_SLOTS, MAX_SLOTS = 2**10, 2**19
FIRST_ENTRIES, MAX_ENTRIES = 2**15, 2**23
HASH, START, END = range(3)


class RowTable:
    """``extractor(scaler(inputs))`` as sparse rows. Neither module may change while the table is used.

    :ivar identity: equal for two tables that give the same rows
    """

    def __init__(self, scaler: nn.Module, extractor: nn.Module, n_inputs: int) -> None:
        self._scaler, self._extractor = scaler, extractor
        self._only_scales = type(extractor) is nn.Flatten and type(scaler) in (InputScaler, nn.Identity)
        self._centre, self._scale = np.zeros(n_inputs, np.float32), np.ones(n_inputs, np.float32)
        if self._only_scales and isinstance(scaler, InputScaler):
            self._centre, self._scale = scaler.centre.numpy().flatten(), scaler.scale.numpy().flatten()
        self.identity = (
            hash((self._centre.tobytes(), self._scale.tobytes())) if self._only_scales else object()
        )
        self._count = self._used = 0
        self._start(FIRST_SLOTS, FIRST_ENTRIES)

    def __call__(self, batch: Any) -> Rows:
        """The rows of an ``ObservationBatch``, which keeps them for the next table that is like this one."""
        if batch.sparse[0] != self.identity:
            batch.sparse = self.identity, self._rows_of(batch)
        return batch.sparse[1]

    def _rows_of(self, batch: Any) -> Rows:
        hashes = batch.hashes
        bounds = np.empty((len(hashes), 2), np.int64)
        if not batch.cacheable:
            self._start(2 * len(hashes), len(hashes) * len(self._centre))
        if _find(hashes, self._slots, bounds):
            missing = (bounds[:, 0] < 0).nonzero()[0]
            if not self._has_room(len(missing)):
                slots, entries = min(4 * len(self._slots), MAX_SLOTS), min(4 * len(self._values), MAX_ENTRIES)
                self._start(max(slots, 2 * len(hashes)), max(entries, len(hashes) * len(self._centre)))
                missing = np.arange(len(hashes))
            dense = self._dense(batch if len(missing) == len(hashes) else batch.subset(missing))
            rows = bounds, self._columns, self._values
            self._used = _add(
                dense, self._centre, self._scale, missing, hashes, self._slots, rows, self._used
            )
            self._count += len(missing)
        return bounds, self._columns, self._values

    def _has_room(self, n_rows: int) -> bool:
        has_slots = 2 * (self._count + n_rows) <= len(self._slots)
        return has_slots and self._used + n_rows * len(self._centre) <= len(self._values)

    def _start(self, n_slots: int, n_entries: int) -> None:
        """In new arrays, since batches may still hold rows of the old ones."""
        self._slots = np.full((n_slots, 3), -1, np.int64)  # Python never gives a hash of -1
        self._columns, self._values = np.empty(n_entries, np.uint32), np.empty(n_entries, np.float32)
        self._count = self._used = 0

    def _dense(self, batch: Any) -> np.ndarray:
        if self._only_scales:
            return batch.rows
        with th.no_grad():
            return self._extractor(self._scaler(batch.inputs)).contiguous().numpy()


@part
def _slot(key: int, slots: IndexTable) -> int:
    slot = key % len(slots)
    while slots[slot, HASH] != key and slots[slot, HASH] != -1:
        slot = (slot + 1) % len(slots)
    return slot


@kernel
def _find(hashes: Indices, slots: IndexTable, bounds: IndexTable) -> bool:
    """Fill in ``bounds``, with -1 for what is not there, and say whether anything is not."""
    is_missing = False
    for i in range(len(hashes)):
        slot = _slot(hashes[i], slots)
        bounds[i, 0], bounds[i, 1] = slots[slot, START], slots[slot, END]
        is_missing |= bounds[i, 0] < 0
    return is_missing


@kernel
def _add(
    dense: Matrix,
    centre: Vector,
    scale: Vector,
    places: Indices,
    hashes: Indices,
    slots: IndexTable,
    rows: Rows,
    used: int,
) -> int:
    """Store the entries of (dense - centre) scale as these places of ``rows``. Returns the new ``used``."""
    bounds, columns, values = rows
    for i in range(len(dense)):
        start, place = used, places[i]
        for column in range(dense.shape[1]):
            columns[used], values[used] = column, (dense[i, column] - centre[column]) * scale[column]
            used += dense[i, column] != centre[column]
        slot = _slot(hashes[place], slots)
        slots[slot, HASH], slots[slot, START], slots[slot, END] = hashes[place], start, used
        bounds[place, 0], bounds[place, 1] = start, used
    return used
