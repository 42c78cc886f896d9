"""An exact fast path for a first layer whose inputs are nearly all zero."""

from typing import NamedTuple

import numpy as np
import torch as th

MAX_NON_ZEROS = 4
MIN_INPUTS = 64


class SparseRows(NamedTuple):
    """Inputs as the places and values of their non-zero entries, both (batch, m), padded with zeros."""

    columns: th.Tensor
    values: th.Tensor

    def affine(self, weight: th.Tensor, bias: th.Tensor) -> th.Tensor:
        """x @ weight + bias, for a weight of shape (inputs, outputs)."""
        outputs = bias
        for m in range(self.columns.shape[1]):
            outputs = th.addcmul(outputs, gather_rows(weight, self.columns[:, m]), self.values[:, m, None])
        return outputs

    def weight_gradient(self, signals: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The rows of x' @ signals that can be non-zero: their distinct indices, and their values."""
        columns = self.columns.flatten()
        parts = (signals.unsqueeze(1) * self.values.unsqueeze(2)).flatten(0, 1)
        listed = columns.tolist()
        if len(set(listed)) == len(listed):
            return columns, parts
        rows, places = (th.from_numpy(a).to(parts.device) for a in np.unique(listed, return_inverse=True))
        return rows, parts.new_zeros(len(rows), parts.shape[1]).index_add_(0, places, parts)


def gather_rows(matrix: th.Tensor, rows: th.Tensor) -> th.Tensor:
    """``matrix[rows]``. ``index_select`` is only fast on memory that lies in order."""
    return matrix.index_select(0, rows) if matrix.is_contiguous() else matrix.T.index_select(1, rows).T
