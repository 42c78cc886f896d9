"""``torch.optim.RMSprop``'s step, compiled, on the optimiser's own state."""

from typing import Any

import numpy as np
import torch as th

from sb3_ext.agents.learners.adam import pack, treats_alike
from sb3_ext.compiled.steps import rmsprop_settings, rmsprop_step


def is_plain_rmsprop(optimizer: th.optim.Optimizer, parameters: list[Any]) -> bool:
    """Whether ``optimizer`` is RMSprop with no variation, and has treated all of ``parameters`` alike."""
    if type(optimizer) is not th.optim.RMSprop or not treats_alike(optimizer, parameters):
        return False
    return not any(map(optimizer.param_groups[0].get, ("weight_decay", "momentum", "centered", "maximize")))


class PackedRMSprop:
    """RMSprop on packed ``weights``. The state is the torch optimiser's, and is saved with it."""

    def __init__(self, optimizer: th.optim.Optimizer, weights: np.ndarray) -> None:
        self._optimizer, self._weights = optimizer, weights
        self._state: list[np.ndarray] = []

    def step(self, gradient: np.ndarray, touched: np.ndarray, changed: np.ndarray) -> None:
        states, group = self._optimizer.state, self._optimizer.param_groups[0]
        if not self._state:  # not before, since an optimiser that has no state counts as untrained
            for p in group["params"]:
                states[p] = states[p] or {"step": th.zeros(()), "square_avg": th.zeros_like(p)}
            self._state = [
                pack([states[p][name] for p in group["params"]]) for name in ("step", "square_avg")
            ]
        counts, squares = self._state
        counts += 1
        rmsprop_step(self._weights, gradient, squares, rmsprop_settings(group))
        changed |= touched
        touched[:] = False
