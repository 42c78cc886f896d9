"""Sparse rows by id, in bounded memory."""

import numpy as np

from sb3_ext.compiled.jit import (
    Columns,
    Doubles,
    F,
    IndexTable,
    Indices,
    Matrix,
    Vector,
    inlined,
    kernel,
    part,
)
from sb3_ext.compiled.second_core import second_core
from sb3_ext.compiled.sparse import Rows
from sb3_ext.compiled.structs import Struct

# A full table starts afresh, and four times as large until it has reached these sizes: 76 MB.
FIRST_SLOTS, MAX_SLOTS = 2**10, 2**19
FIRST_ENTRIES, MAX_ENTRIES = 2**15, 2**23
ID, START, END = range(3)


class Normalisation(Struct):
    """Each entry x becomes clip((x - mean) / sqrt(variance), -limit, limit)."""

    mean: Doubles
    variance: Doubles
    limit: Doubles

    def __init__(self, width: int) -> None:
        super().__init__(mean=np.zeros(width), variance=np.ones(width), limit=np.full(width, np.inf))


class RowTable(Struct):
    """If it ``is_raw`` it holds whole rows as they came, and normalises, centres and scales them as they are
    read. They then outlast a ``normalisation`` that changes on every step.
    """

    is_raw: bool
    normalisation: Normalisation
    centre: Vector
    scale: Vector
    slots: IndexTable
    columns: Columns
    values: Vector
    n_rows: int
    n_entries: int

    def __init__(self) -> None:
        super().__init__()
        self._start(FIRST_SLOTS, FIRST_ENTRIES)

    def make_room(self, n_new: int, n_needed: int, width: int) -> bool:
        """For ``n_new`` more rows. Returns whether it started afresh, with room for ``n_needed``."""
        slots, entries = len(self.slots), len(self.values)
        if 2 * (self.n_rows + n_new) <= slots and self.n_entries + n_new * width <= entries:
            return False
        slots, entries = min(4 * slots, MAX_SLOTS), min(4 * entries, MAX_ENTRIES)
        self._start(max(slots, 2 * n_needed), max(entries, n_needed * width))
        return True

    def clear(self) -> None:
        if self.n_rows:
            second_core.finish()
            self.slots.fill(-1)
            self.n_rows = self.n_entries = 0

    def _start(self, n_slots: int, n_entries: int) -> None:
        second_core.finish()  # which may be reading rows. More can be added meanwhile, but none removed
        self.slots = np.full((n_slots, 3), -1, np.int64)
        self.columns, self.values = np.empty(n_entries, np.uint32), np.empty(n_entries, F)
        self.n_rows = self.n_entries = 0


@inlined
def _slot(table: RowTable, own: int) -> int:
    slots = table.slots
    slot = own % len(slots)
    while slots[slot, ID] != own and slots[slot, START] >= 0:
        slot = slot + 1 if slot + 1 < len(slots) else 0
    return slot


@part
def _normalised(table: RowTable, bounds: IndexTable) -> Rows:
    """It overwrites ``bounds``."""
    given, centre, scale = table.normalisation, table.centre, table.scale
    mean, limit, gains, used = given.mean, given.limit, np.empty(len(centre)), 0
    for j in range(len(gains)):
        gains[j] = 1 / np.sqrt(given.variance[j])
    columns, values = np.empty(len(bounds) * len(gains), np.uint32), np.empty(len(bounds) * len(gains), F)
    for i in range(len(bounds)):
        row, bounds[i, 0] = table.values[bounds[i, 0] : bounds[i, 1]], used
        for j in range(len(row)):
            entry = F(min(max((row[j] - mean[j]) * gains[j], -limit[j]), limit[j]))
            columns[used], values[used] = j, (entry - centre[j]) * scale[j]
            used += entry != centre[j]
        bounds[i, 1] = used
    return bounds, columns, values


@part
def rows_of(table: RowTable, ids: Indices) -> Rows:
    """They must all be there."""
    bounds = np.empty((len(ids), 2), np.int64)
    for i in range(len(ids)):
        slot = _slot(table, ids[i])
        bounds[i, 0], bounds[i, 1] = table.slots[slot, START], table.slots[slot, END]
    return _normalised(table, bounds) if table.is_raw else (bounds, table.columns, table.values)


@kernel
def count_missing(table: RowTable, ids: Indices) -> int:
    count = 0
    for own in ids:
        count += table.slots[_slot(table, own), START] < 0
    return count


@kernel
def missing_places(table: RowTable, ids: Indices) -> Indices:
    places, count = np.empty(len(ids), np.int64), 0
    for i in range(len(ids)):
        places[count] = i
        count += table.slots[_slot(table, ids[i]), START] < 0
    return places[:count]


@inlined
def close_row(table: RowTable, own: int, end: int) -> None:
    """The entries that have been written from ``n_entries`` to ``end`` are this id's row."""
    slot = _slot(table, own)
    table.slots[slot, ID], table.slots[slot, START], table.slots[slot, END] = own, table.n_entries, end
    table.n_entries = end
    table.n_rows += 1


@kernel
def add_rows(table: RowTable, ids: Indices, dense: Matrix) -> None:
    """Store the entries of (dense - centre) scale, or else the raw rows."""
    columns, values, centre, scale = table.columns, table.values, table.centre, table.scale
    for i in range(len(dense)):
        used, row = table.n_entries, dense[i]
        if table.is_raw:
            for j in range(len(row)):
                values[used + j] = row[j]
            close_row(table, ids[i], used + len(row))
            continue
        for start in range(0, len(row), 32):
            piece, usual, n_unusual = row[start : start + 32], centre[start : start + 32], 0
            for j in range(len(piece)):  # which vectorises, and lets a still background be skipped
                n_unusual += piece[j] != usual[j]
            for j in range(len(piece) if n_unusual else 0):
                columns[used], values[used] = start + j, (piece[j] - usual[j]) * scale[start + j]
                used += piece[j] != usual[j]
        close_row(table, ids[i], used)
