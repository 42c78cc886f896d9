"""The projection predictor's errors and update, compiled, for a frozen network that ends in a ReLU MLP."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ext.bonuses.approx.gradients import GradientFeatures
from sb3_ext.bonuses.approx.predictors import Predictor
from sb3_ext.bonuses.approx.projection import Projection, bonuses, encoding, project, signed_errors
from sb3_ext.compiled.table import add_rows
from sb3_ext.networks.chain import Chain
from sb3_ext.networks.compile import Walk
from sb3_ext.networks.layers.linear import InputLinear
from sb3_ext.networks.layers.twin import Site, Twin
from sb3_ext.observations.inputs import CPU
from sb3_ext.observations.rows import FeatureRows, Observations, Tables

if TYPE_CHECKING:
    from sb3_ext.observations.batches import ObservationBatch, Reader


# A frozen encoder's outputs are remembered if they are this many times fewer than its inputs.
MIN_SHRINKAGE = 8


class EncodedRows(FeatureRows):
    """``FeatureRows``, worked out by the extractor's twins."""

    def __init__(
        self, tables: Tables, scaler: nn.Module, extractor: nn.Module, width: int, twins: list[Twin]
    ) -> None:
        super().__init__(tables, scaler, extractor, width)
        self._chain = Chain(twins, [[]], splits=False)

    def add(self, batch: Observations) -> None:
        self._chain.load(batch)
        outputs = encoding()(self._chain, batch.ids)
        add_rows(self.table, batch.ids, outputs)


class Shortcut:
    """Stands for ``GradientFeatures`` and ``ProjectionPredictor``.

    :param is_allowed: whether the bonus's settings are those that it computes
    """

    def __init__(
        self,
        features: GradientFeatures,
        predictor: Predictor,
        unit_length: bool,
        ridge: float,
        is_allowed: bool,
    ) -> None:
        self._features, self._predictor = features, predictor
        self._settings = {"unit_length": unit_length, "ridge": ridge}
        is_usual = all(type(layer) is nn.Linear and layer.bias is not None for layer in features.mlp)
        self._is_allowed = is_allowed and is_usual and bool(features.mlp)
        self.forget()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}  # it holds addresses

    def forget(self) -> None:
        """The network has changed."""
        self._compiled: tuple[Reader, int, Projection] | None = None

    def takes(self, batch: Any) -> bool:
        return self._is_allowed and batch.device == CPU

    def errors(self, batch: Any) -> np.ndarray:
        """phi' gap, shaped (batch, actions, k)."""
        return signed_errors(self._ready_for(batch), batch.ids)

    def values(self, batch: Any) -> np.ndarray:
        """Their root mean squares, shaped (batch, actions)."""
        return bonuses(self._ready_for(batch), batch.ids)

    def project(self, batch: Any, actions: np.ndarray) -> None:
        """``ProjectionPredictor.update``, in place."""
        project(self._ready_for(batch), batch.ids, np.ascontiguousarray(actions, np.int64))

    def projection(self, reader: "Reader") -> Projection:
        """It is compiled afresh if the gap has moved."""
        address = self._predictor.gap.data_ptr()
        if self._compiled is None or self._compiled[0] is not reader or self._compiled[1] != address:
            self._compiled = reader, address, self._compile(reader)
        return self._compiled[2]

    def _ready_for(self, batch: "ObservationBatch") -> Projection:
        projection = self.projection(batch.reader)
        projection.chain.load(batch)
        return projection

    def _compile(self, reader: "Reader") -> Projection:
        scaler, extractor, first, *rest = cast(Any, self._features.network)
        walk = Walk(Site(reader.tables))
        encoder = self._encoder(walk, reader, scaler, extractor, first.in_features)
        chain = Chain([*encoder, *walk.twins([_by_input(first), *rest])], [[]], splits=False)
        gap, sizes = self._predictor.gap, np.array([layer.weight.shape[::-1] for layer in self._features.mlp])
        blocks = (sizes[:, 0] + 1) * sizes[:, 1] * gap.shape[1]
        linears = np.column_stack([len(encoder) + 2 * np.arange(len(sizes)), sizes, blocks.cumsum() - blocks])
        projection = Projection(chain=chain, linears=linears.astype(np.int64), **self._settings)
        projection.gap, projection.k = gap.numpy().reshape(-1), gap.shape[1]
        projection.last_weight = self._features.mlp[-1].weight.detach().numpy()
        projection.reads_rows, projection.table = not encoder, chain.sources[0].table
        return projection

    @staticmethod
    def _encoder(
        walk: Walk, reader: "Reader", scaler: nn.Module, extractor: nn.Module, width: int
    ) -> list[Twin]:
        """The extractor is frozen too, so if it is costly or lacks twins, it sees each observation once."""
        space, start = reader.codec.space, walk.site
        twins, parts = walk.encode(space, scaler, extractor), (start.tables, scaler, extractor, width)
        if not walk.lacking and spaces.flatdim(space) < MIN_SHRINKAGE * width:
            return twins
        rows = FeatureRows(*parts) if walk.lacking else EncodedRows(*parts, twins)
        walk.site, walk.lacking = replace(start, features=rows), []
        return []


@th.no_grad()
def _by_input(layer: nn.Linear) -> InputLinear:
    """The same layer, laid out for sparse inputs."""
    with th.random.fork_rng(devices=[]):
        copy = InputLinear(layer.in_features, layer.out_features)
    copy.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    return copy
