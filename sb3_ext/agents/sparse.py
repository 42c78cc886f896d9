"""Exact fast paths for a first layer whose inputs are nearly all zero."""

from typing import Any, NamedTuple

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


class LazyAdam:
    """Steps only the rows of one weight that have a gradient, with the same result as Adam's.

    Without momentum, a row whose gradient is zero stays put, and its second moment is multiplied
    by beta2. That can be made up when the row is next used, so a step's cost does not grow with the
    number of inputs. The state is the optimiser's own, plus the step at which each row was last used.
    """

    def __init__(self, optimizer: th.optim.Optimizer, weight: th.Tensor) -> None:
        self._optimizer, self._weight = optimizer, weight

    @property
    def is_exact(self) -> bool:
        if type(self._optimizer) is not th.optim.Adam or self._weight.dim() != 3:
            return False
        settings = self._optimizer.param_groups[0]
        return not (settings["betas"][0] or any(settings[s] for s in ("weight_decay", "amsgrad", "maximize")))

    def step(self, rows: th.Tensor, gradients: th.Tensor) -> None:
        settings, state = self._optimizer.param_groups[0], self._state()
        beta2 = settings["betas"][1]
        step = state["step"].add_(1).item()
        moments = state["exp_avg_sq"].flatten(1)
        decay = beta2 ** (step - state["row_steps"].index_select(0, rows))
        state["row_steps"].index_fill_(0, rows, step)

        second = moments.index_select(0, rows).mul_(decay.unsqueeze(1))
        second.addcmul_(gradients, gradients, value=1 - beta2).clamp_(min=1e-30)  # never a denormal
        moments.index_copy_(0, rows, second)
        correction = (1 - beta2**step) ** 0.5
        weights = self._weight.data.flatten(1)
        moved = weights.index_select(0, rows)
        moved.addcdiv_(
            gradients, second.sqrt_().add_(settings["eps"] * correction), value=-settings["lr"] * correction
        )
        weights.index_copy_(0, rows, moved)

    def settle(self) -> None:
        """Bring every row up to date, so that the optimiser itself can take the next step."""
        state = self._optimizer.state.get(self._weight, {})
        if "row_steps" in state:
            decay = self._optimizer.param_groups[0]["betas"][1] ** (state["step"] - state.pop("row_steps"))
            state["exp_avg_sq"].mul_(decay.view(-1, 1, 1))

    def _state(self) -> dict[str, Any]:
        state, weight = self._optimizer.state[self._weight], self._weight.data
        if not state:
            state.update(
                step=weight.new_zeros(()), exp_avg=th.zeros_like(weight), exp_avg_sq=th.zeros_like(weight)
            )
        if "row_steps" not in state:
            state["row_steps"] = weight.new_full((len(weight),), float(state["step"]))
        return state
