"""``torch.optim.RMSprop``'s step, compiled, on the optimiser's own state."""

from typing import Any

import numpy as np
import torch as th

from sb3_ext.compiled.mlp import Network
from sb3_ext.compiled.steps import rmsprop_settings, rmsprop_step
from sb3_ext.values.learners.adam import packed_state


class PackedRMSprop:
    """RMSprop on a ``Network``. The state is the torch optimiser's, and is saved with it."""

    def __init__(self, optimizer: th.optim.Optimizer, parameters: list[Any], network: Network) -> None:
        self._optimizer, self._parameters, self._network = optimizer, parameters, network
        self._state: list[np.ndarray] = []

    def step(self) -> None:
        self._state = self._state or packed_state(self._optimizer, self._parameters, "square_avg")
        (counts, squares), network = self._state, self._network
        counts += 1
        rmsprop_step(
            network.weights, network.gradient, squares, rmsprop_settings(self._optimizer.param_groups[0])
        )
        network.touched[:] = False
