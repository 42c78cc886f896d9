"""The projection predictor's errors and update, compiled, for a frozen network that ends in a ReLU MLP."""

from typing import Any, cast

import numpy as np
from torch import nn

from sb3_ext.bonuses.approx.gradients import GradientFeatures
from sb3_ext.compiled.gradient_features import Projection, project, root_mean_squares, signed_errors
from sb3_ext.compiled.table import RowMaker
from sb3_ext.networks.tensors import CPU


class Shortcut:
    """Stands for ``GradientFeatures`` and ``ProjectionPredictor``. Its methods take an ``ObservationBatch``.

    :param is_allowed: whether the bonus's settings are those that it computes
    """

    def __init__(
        self, features: GradientFeatures, predictor: Any, unit_length: bool, ridge: float, is_allowed: bool
    ) -> None:
        self._features, self._predictor = features, predictor
        self._settings = {"unit_length": unit_length, "ridge": ridge}
        self._linears = _head_of(features) if is_allowed else []
        self.forget()

    def forget(self) -> None:
        """The network has changed."""
        self._gap_address = 0

    def takes(self, batch: Any) -> bool:
        return bool(self._linears) and batch.device == CPU

    def errors(self, batch: Any) -> np.ndarray:
        """phi' gap, shaped (batch, actions, k)."""
        return signed_errors(self.projection(), self.rows(batch))

    def values(self, batch: Any) -> np.ndarray:
        """Their root mean squares, shaped (batch, actions)."""
        return root_mean_squares(self.errors(batch))

    def project(self, batch: Any, actions: np.ndarray) -> None:
        """``ProjectionPredictor.update``, in place."""
        project(self.projection(), self.rows(batch), np.ascontiguousarray(actions, np.int64))

    def projection(self) -> Projection:
        """It and ``rows`` are made afresh if the gap has moved, as it has in a copy."""
        gap = self._predictor.gap
        if gap.data_ptr() != self._gap_address:
            linears, (scaler, extractor, *_) = self._linears, cast(nn.Sequential, self._features.network)
            blocks = [np.vstack([layer.weight.numpy().T, layer.bias.numpy()]).ravel() for layer in linears]
            widths = np.array([linears[0].in_features, *(layer.out_features for layer in linears)], np.int64)
            arrays = {"weights": np.concatenate(blocks), "widths": widths, "gap": gap.numpy().reshape(-1)}
            self._projection, self._gap_address = Projection(**arrays, **self._settings), gap.data_ptr()
            self.rows = RowMaker(scaler, extractor, linears[0].in_features)
        return self._projection


def _head_of(features: GradientFeatures) -> list[Any]:
    """Its ReLU MLP, if that is all there is to train, and is of torch's own layers with biases."""
    is_usual = all(type(layer) is nn.Linear and layer.bias is not None for layer in features.mlp)
    return features.mlp if is_usual else []
