"""An exact fast path for a first layer whose inputs are nearly all zero."""

from typing import NamedTuple

import numpy as np

from sb3_ext.observations import merge_duplicates

MAX_NON_ZEROS = 4
MIN_INPUTS = 64


class SparseRows(NamedTuple):
    """Inputs as the places and values of their non-zero entries, both (batch, m), padded with zeros."""

    columns: np.ndarray
    values: np.ndarray

    def __matmul__(self, weight: np.ndarray) -> np.ndarray:
        """x @ weight, for a weight of shape (inputs, outputs)."""
        parts = weight[self.columns.T]
        parts *= self.values.T[:, :, None]
        return parts[0] if len(parts) == 1 else parts.sum(0)

    def weight_gradient(self, signals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows of x' @ signals that can be non-zero: their distinct indices, and their values."""
        rows, places = merge_duplicates(self.columns.ravel().tolist())
        if self.columns.shape == (len(rows), 1):
            return self.columns[:, 0], signals * self.values
        used = np.zeros((len(signals), len(rows)), np.float32)
        used[np.arange(len(used))[:, None], places.reshape(self.columns.shape)] = self.values
        return np.array(rows), used.T @ signals
