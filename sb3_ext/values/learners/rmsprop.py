"""``torch.optim.RMSprop``'s step, compiled, on the optimiser's own state."""

import numpy as np
import torch as th

from sb3_ext.compiled.steps import rmsprop_settings, rmsprop_step
from sb3_ext.values.learners.adam import packed_state


class PackedRMSprop:
    """RMSprop on packed ``weights``. The state is the torch optimiser's, and is saved with it."""

    def __init__(self, optimizer: th.optim.Optimizer, weights: np.ndarray) -> None:
        self._optimizer, self._weights = optimizer, weights
        self._state: list[np.ndarray] = []

    def step(self, gradient: np.ndarray, touched: np.ndarray, changed: np.ndarray) -> None:
        self._state = self._state or packed_state(self._optimizer, "square_avg")
        counts, squares = self._state
        counts += 1
        rmsprop_step(self._weights, gradient, squares, rmsprop_settings(self._optimizer.param_groups[0]))
        changed |= touched
        touched[:] = False
