"""``torch.optim.RMSprop``'s step, compiled, on the optimiser's own state."""

from typing import Any

import torch as th

from sb3_ext.compiled.rmsprop import rmsprop_settings
from sb3_ext.values.learners.adam import packed_state
from sb3_ext.values.learners.steps import Weights, rmsprop_step


class PackedRMSprop:
    """RMSprop on a network's ``Weights``. The state is the optimiser's, and is saved with it."""

    def __init__(self, optimizer: th.optim.Optimizer, parameters: list[Any], weights: Weights) -> None:
        self._optimizer, self._parameters, self._weights = optimizer, parameters, weights
        has_state = optimizer.state.get(parameters[0])  # see ``PackedAdam``
        self._state = packed_state(optimizer, parameters, "square_avg") if has_state else []

    def step(self) -> None:
        self._state = self._state or packed_state(self._optimizer, self._parameters, "square_avg")
        counts, squares = self._state
        counts += 1
        rmsprop_step(self._weights, squares, rmsprop_settings(self._optimizer.param_groups[0]))
