"""What a compiled network reads of each observation: sparse rows, worked out once and then looked up."""

from collections.abc import Hashable
from typing import Any, Protocol
from weakref import WeakSet, WeakValueDictionary

import numpy as np
import torch as th
from torch import nn

from sb3_ext.compiled.table import Normalisation, RowTable, add_rows, count_missing, missing_places
from sb3_ext.observations.inputs import Inputs, flatten_inputs
from sb3_ext.observations.scaling import DictScaler, FlatScaler, InputScaler, TileScaler


class Observations(Protocol):
    """What is needed of an ``ObservationBatch``."""

    @property
    def ids(self) -> np.ndarray: ...

    @property
    def arrays(self) -> Any: ...

    @property
    def rows(self) -> np.ndarray: ...

    @property
    def raw_rows(self) -> np.ndarray: ...

    @property
    def inputs(self) -> Inputs: ...

    def subset(self, rows: Any) -> "Observations": ...


def contents(*modules: nn.Module) -> Hashable:
    """Equal for modules of the same kinds that hold the same numbers."""
    tensors = (tensor for module in modules for tensor in module.state_dict().values())
    return hash((*map(type, modules), *(tensor.numpy().tobytes() for tensor in tensors)))


class Tables:
    """The tables in use. Networks that read the same rows share one, and a copy starts with none."""

    def __init__(self) -> None:
        self._tables: WeakValueDictionary[Hashable, RowTable] = WeakValueDictionary()
        self._may_be_raw: WeakSet[RowTable] = WeakSet()
        self._normalisation: Normalisation | None = None
        self._are_all_raw = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Tables, ()

    def __getitem__(self, identity: Hashable) -> RowTable:
        if (table := self._tables.get(identity)) is None:
            table = self._tables[identity] = RowTable()
            self._are_all_raw = False
        return table

    def allow_raw(self, table: RowTable) -> None:
        """Its rows are only the observations' entries, centred and scaled."""
        if table not in self._may_be_raw:
            self._may_be_raw.add(table)
            self._apply(table)

    def follow(self, normalisation: Normalisation | None) -> None:
        """The same observations now give other rows: by this ``normalisation``, if kernels can apply it."""
        is_same, self._normalisation = normalisation is self._normalisation, normalisation
        if is_same and self._are_all_raw:
            return
        for table in self._tables.values():
            if not (is_same and table.is_raw):
                self._apply(table)
        self._are_all_raw = all(table.is_raw for table in self._tables.values())

    def _apply(self, table: RowTable) -> None:
        table.clear()
        table.is_raw = self._normalisation is not None and table in self._may_be_raw
        if self._normalisation is not None:
            table.normalisation = self._normalisation


class RowSource:
    """Keeps a table of rows. A subclass says what an observation's row is.

    :param identity: equal for two that give the same rows
    :param width: how many entries a row can have
    """

    def __init__(self, tables: Tables, identity: Hashable, width: int) -> None:
        self.table, self.width = tables[identity], width

    def load(self, batch: Observations) -> None:
        """See that the table holds these observations' rows."""
        table, ids = self.table, batch.ids
        if n_missing := count_missing(table, ids):
            has_started_afresh = table.make_room(n_missing, len(ids), self.width)
            is_whole = has_started_afresh or n_missing == len(ids)
            self.add(batch if is_whole else batch.subset(missing_places(table, ids)))

    def add(self, batch: Observations) -> None:
        raise NotImplementedError


class FeatureRows(RowSource):
    """``extractor(scaler(inputs))``, or ``flatten_inputs`` for None. Neither may change while it is used."""

    def __init__(self, tables: Tables, scaler: nn.Module, extractor: nn.Module | None, width: int) -> None:
        super().__init__(tables, contents(scaler, *[extractor] if extractor is not None else []), width)
        self._scaler, self._extractor = scaler, flatten_inputs if extractor is None else extractor
        self._only_scales = extractor is None and type(scaler) in (
            InputScaler,
            TileScaler,
            DictScaler,
            nn.Identity,
        )
        self._flat = FlatScaler(scaler if self._only_scales else nn.Identity(), width)
        self.table.centre, self.table.scale = self._flat.centre, self._flat.scale
        if self._only_scales and not self._flat.has_tiles:
            tables.allow_raw(self.table)

    def add(self, batch: Observations) -> None:
        if self.table.is_raw:
            dense = batch.raw_rows
        else:
            dense = self._flat.differences(batch.rows) if self._only_scales else self._features(batch.inputs)
        add_rows(self.table, batch.ids, dense)

    @th.no_grad()
    def _features(self, inputs: Inputs) -> np.ndarray:
        return self._extractor(self._scaler(inputs)).contiguous().numpy()
