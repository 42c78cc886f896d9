"""A cheaper way to take the very step that ``torch.optim.Adam`` would take."""

import math
from typing import Any

import numpy as np
import torch as th

# Adam's moments for a weight that gets no gradient fade into denormals, which are slow on many CPUs.
FLUSH_INTERVAL = 128
FLUSH_BELOW = 1e-30


def flush_denormals(optimizer: th.optim.Optimizer) -> None:
    for state in optimizer.state.values():
        for moment in filter(th.is_tensor, state.values()):
            moment.masked_fill_(moment.abs() < FLUSH_BELOW, 0)


def pack(tensors: list[Any]) -> np.ndarray:
    """Move the tensors' values into one block of memory, and return that block."""
    block = th.cat([tensor.data.flatten() for tensor in tensors])
    for tensor, part in zip(tensors, block.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.data = part.view_as(tensor)
    return block.numpy()


def is_plain_adam(optimizer: th.optim.Optimizer) -> bool:
    if type(optimizer) is not th.optim.Adam or len(optimizer.param_groups) > 1:
        return False
    settings = optimizer.param_groups[0]
    return not (settings["weight_decay"] or settings["amsgrad"] or settings["maximize"])


class FlatAdam:
    """Adam on packed ``weights``, in NumPy. The state is the torch optimiser's own, and is saved with it.

    Without momentum, a row of the first weight whose gradient is zero stays put, and its second moment
    is multiplied by beta2. That can be made up when the row is next used, so the cost of ``step_rows``
    does not grow with the number of inputs. The state then also holds each row's last step.
    """

    _row_steps: np.ndarray | None

    def __init__(self, optimizer: th.optim.Optimizer, weights: np.ndarray) -> None:
        self._optimizer, self._weights = optimizer, weights
        self._first = optimizer.param_groups[0]["params"][0]
        self._first_size, self._n_rows = self._first.numel(), len(self._first)
        self._bound_to: Any = None

    @property
    def can_skip_rows(self) -> bool:
        has_rows = self._first.dim() == 3  # a FanOutLinear's weight
        return has_rows and not self._optimizer.param_groups[0]["betas"][0]

    def step(self, gradient: np.ndarray) -> None:
        """One step, given a gradient for all the weights."""
        self._begin()
        if self._row_steps is not None:
            self._rows_of(self._second)[:] *= self._decay(self._row_steps)
            self._row_steps = None
            del self._optimizer.state[self._first]["row_steps"]
        self._step_from(0, gradient)

    def step_rows(self, gradient: np.ndarray, rows: np.ndarray, row_gradients: np.ndarray) -> None:
        """The same, where the first weight's gradient is ``row_gradients`` in ``rows`` and 0 elsewhere."""
        self._begin()
        if self._row_steps is None:
            last = th.full((self._n_rows,), self._count - 1)
            self._optimizer.state[self._first]["row_steps"], self._row_steps = last, last.numpy()
        moments = self._rows_of(self._second)
        second = moments[rows]
        second *= self._decay(self._row_steps[rows]) * self._beta2
        self._rows_of(self._weights)[rows] -= self._move(row_gradients, row_gradients, second)
        moments[rows], self._row_steps[rows] = second, self._count
        self._step_from(self._first_size, gradient)

    def _step_from(self, start: int, gradient: np.ndarray) -> None:
        gradient = first = gradient[start:]
        if self._beta1:
            first = self._first_moment[start:]
            first *= self._beta1
            first += (1 - self._beta1) * gradient
        second = self._second[start:]
        second *= self._beta2
        self._weights[start:] -= self._move(gradient, first, second)

    def _move(self, gradient: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Add the gradient's square to the decayed ``second`` moment, and return what the weights lose."""
        settings, correction = self._optimizer.param_groups[0], math.sqrt(1 - self._beta2**self._count)
        move = gradient * gradient
        move *= 1 - self._beta2
        second += move
        np.sqrt(second, out=move)
        move += settings["eps"] * correction
        np.divide(first, move, out=move)
        move *= float(settings["lr"]) * correction / (1 - self._beta1**self._count)
        return move

    def _decay(self, last_steps: np.ndarray) -> np.ndarray:
        """What the steps that rows have missed would have done to their second moments."""
        return self._beta2 ** (self._count - 1 - last_steps[:, None])

    def _rows_of(self, block: np.ndarray) -> np.ndarray:
        return block[: self._first_size].reshape(self._n_rows, -1)

    def _begin(self) -> None:
        if self._bound_to is not self._optimizer.state:  # loading replaces the state
            self._bind()
        self._beta1, self._beta2 = self._optimizer.param_groups[0]["betas"]
        self._counts += 1
        self._count: float = self._counts.item(0)

    def _bind(self) -> None:
        self._bound_to = states = self._optimizer.state
        parameters = self._optimizer.param_groups[0]["params"]
        for p in parameters:
            states[p] = states[p] or {
                "step": th.zeros(()),
                "exp_avg": th.zeros_like(p),
                "exp_avg_sq": th.zeros_like(p),
            }
        self._counts: np.ndarray = pack([states[p]["step"] for p in parameters])
        self._first_moment = pack([states[p]["exp_avg"] for p in parameters])
        self._second: np.ndarray = pack([states[p]["exp_avg_sq"] for p in parameters])
        last = states[self._first].get("row_steps")
        self._row_steps = None if last is None else last.numpy()
