"""The projection predictor's errors and update, compiled, for a frozen network that ends in a ReLU MLP."""

from typing import Any, Self

import numpy as np
from torch import nn

from sb3_ext.bonuses.gradients import GradientFeatures
from sb3_ext.compiled import gradient_features
from sb3_ext.compiled.table import RowTable


class FastFeatures:
    """Stands for ``GradientFeatures`` and ``ProjectionPredictor``, on the network as it is now.

    Its methods take the predictor's gap, flattened, and an ``ObservationBatch``.
    """

    def __init__(
        self, scaler: nn.Module, extractor: nn.Module, linears: list[Any], unit_length: bool
    ) -> None:
        blocks = [np.vstack([layer.weight.numpy().T, layer.bias.numpy()]).ravel() for layer in linears]
        widths = np.array([linears[0].in_features, *(layer.out_features for layer in linears)], np.int64)
        self._network = np.concatenate(blocks), widths, unit_length
        self._table = RowTable(scaler, extractor, linears[0].in_features)

    @classmethod
    def of(cls, features: GradientFeatures, unit_length: bool) -> Self | None:
        """None unless the network is a scaler, an extractor with nothing to train, and a ReLU MLP."""
        if type(features.network) is not nn.Sequential or len(features.network) < 3:
            return None
        scaler, extractor, *head = features.network
        linears: list[Any] = head[::2]
        if [type(layer) for layer in head] != [*[nn.Linear, nn.ReLU] * (len(head) // 2), nn.Linear]:
            return None
        size = sum((layer.in_features + 1) * layer.out_features for layer in linears)
        if features.layers != linears or features.size != size or any(x.bias is None for x in linears):
            return None
        return cls(scaler, extractor, linears, unit_length)

    def errors(self, gap: np.ndarray, batch: Any) -> np.ndarray:
        """phi' gap, shaped (batch, actions, k)."""
        return gradient_features.signed_errors(self._table(batch), gap, *self._network)

    def project(self, gap: np.ndarray, batch: Any, actions: np.ndarray, ridge: float) -> None:
        """``ProjectionPredictor.update``, in place."""
        taken = np.ascontiguousarray(actions, np.int64)
        gradient_features.project(self._table(batch), gap, *self._network, taken, ridge)
