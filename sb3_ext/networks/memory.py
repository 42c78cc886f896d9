"""What a network is told about its episode so far. Nothing in it is trained, so a step stays cheap."""

import math

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

# A longer observation is summed up by this many random projections, whose root mean square is ``GAIN``.
MAX_SUMMARY = 32
# A flag counts for this much, so that the memory is not lost beside a scaled observation.
GAIN = 2.0
MAX_ACTIONS = 64
# As many of the last steps are kept whole as fit in this many numbers, up to a limit.
LAG_NUMBERS, MAX_LAGS = 36, 8
DECAYS = (0.8, 0.97)


class MemoryLayout(nn.Module):
    """A step is summed up by its observation's ``summaries`` and its action. The memory holds, in order:

    - how often each action has been tried in the present state, as n / (1 + n);
    - the last ``n_lags`` steps;
    - a fading sum of all steps for each of ``DECAYS`` (after Eberhard et al. 2025);
    - the first step.
    """

    projection: th.Tensor

    def __init__(self, space: spaces.Space, n_outputs: int) -> None:
        super().__init__()
        n_inputs = spaces.flatdim(space)
        drawn = GAIN * th.randn(n_inputs, MAX_SUMMARY) / math.sqrt(n_inputs)
        self.register_buffer("projection", th.eye(n_inputs) if n_inputs <= MAX_SUMMARY else drawn)
        self.n_actions = min(n_outputs, MAX_ACTIONS)
        width = self.projection.shape[1] + self.n_actions
        self.n_lags = min(LAG_NUMBERS // width, MAX_LAGS)
        self.size = self.n_actions + (self.n_lags + len(DECAYS) + 1) * width

    def summaries(self, scaled: np.ndarray) -> np.ndarray:
        """Of flattened, scaled inputs."""
        return scaled @ self.projection.numpy(force=True)
