"""The projection predictor's errors and update, compiled, for a frozen network that ends in a ReLU MLP."""

from typing import Any, cast

import numpy as np
from torch import nn

from sb3_ext.bonuses.approx.gradients import GradientFeatures
from sb3_ext.compiled import gradient_features
from sb3_ext.compiled.table import RowTable
from sb3_ext.networks.tensors import CPU


class Shortcut:
    """Stands for ``GradientFeatures`` and ``ProjectionPredictor``. Its methods take an ``ObservationBatch``.

    :param is_allowed: whether the bonus's settings are those that it computes
    """

    def __init__(
        self, features: GradientFeatures, predictor: Any, unit_length: bool, ridge: float, is_allowed: bool
    ) -> None:
        self._features, self._predictor, self._unit_length, self._ridge = (
            features,
            predictor,
            unit_length,
            ridge,
        )
        self._linears = _head_of(features) if is_allowed else []
        self.forget()

    def forget(self) -> None:
        """The network has changed."""
        self._network: Any = None
        self._gap_view: Any = None, None, 0

    def takes(self, batch: Any) -> bool:
        return bool(self._linears) and batch.device == CPU and hasattr(batch, "sparse")

    def errors(self, batch: Any) -> np.ndarray:
        """phi' gap, shaped (batch, actions, k)."""
        return gradient_features.signed_errors(*self._arguments(batch))

    def values(self, batch: Any) -> np.ndarray:
        """Their root mean squares, shaped (batch, actions)."""
        return gradient_features.root_mean_squares(self.errors(batch))

    def project(self, batch: Any, actions: np.ndarray) -> None:
        """``ProjectionPredictor.update``, in place."""
        arguments: Any = *self._arguments(batch), np.ascontiguousarray(actions, np.int64), self._ridge
        gradient_features.project(*arguments)

    def _arguments(self, batch: Any) -> tuple[Any, ...]:
        if self._network is None:
            linears, (scaler, extractor, *_) = self._linears, cast(nn.Sequential, self._features.network)
            blocks = [np.vstack([layer.weight.numpy().T, layer.bias.numpy()]).ravel() for layer in linears]
            widths = np.array([linears[0].in_features, *(layer.out_features for layer in linears)], np.int64)
            self._network = np.concatenate(blocks), widths
            self._table = RowTable(scaler, extractor, linears[0].in_features)
        # Making a view takes as long as using it, so it is kept until the gap moves.
        gap, view, address = self._gap_view
        if gap is None or gap.data_ptr() != address:
            gap = self._predictor.gap
            self._gap_view = gap, view, address = gap, gap.numpy().reshape(-1), gap.data_ptr()
        return self._table(batch), view, *self._network, self._unit_length


def _head_of(features: GradientFeatures) -> list[Any]:
    """Its ReLU MLP, if that is all there is to train, and is of torch's own layers with biases."""
    is_usual = all(type(layer) is nn.Linear and layer.bias is not None for layer in features.mlp)
    return features.mlp if is_usual else []
