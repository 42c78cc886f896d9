"""What a network is told about its episode so far. Nothing in it is trained, so a step stays cheap."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

# A longer observation is summed up by this many random projections, and by which of its channels show.
MAX_WHOLE, N_PROJECTED, MAX_CHANNELS = 32, 16, 32
MAX_ACTIONS = 64
# As many of the last steps are kept as fit in this many numbers, within these limits.
LAG_NUMBERS, LEAST_LAGS, MOST_LAGS = 48, 1, 8
DECAYS = (0.8, 0.97)


class MemoryLayout(nn.Module):
    """A step is summed up by its observation's ``summaries`` and its action. The memory holds, in order:

    - how often each action has been tried in the present state, as n / (1 + n);
    - the last ``n_lags`` steps;
    - a fading sum of all steps for each of ``DECAYS`` (after Eberhard et al. 2025);
    - the first step;
    - for how long each channel of an image has been known to show.
    """

    projection: th.Tensor

    def __init__(self, space: Any, n_outputs: int) -> None:
        super().__init__()
        n_inputs, shape = spaces.flatdim(space), space.shape or ()
        is_whole = n_inputs <= MAX_WHOLE
        drawn = th.randn(n_inputs, N_PROJECTED) / math.sqrt(n_inputs)
        self.register_buffer("projection", th.eye(n_inputs) if is_whole else drawn)
        # The odd axis of a square image, and else the first.
        self._shape, self._channel_axis = shape, 2 if shape[:1] == shape[1:2] != shape[2:] else 0
        has_channels = len(shape) == 3 and not is_whole and shape[self._channel_axis] <= MAX_CHANNELS
        self.n_channels = shape[self._channel_axis] if has_channels else 0
        self.n_actions = min(n_outputs, MAX_ACTIONS)
        width = self.n_channels + self.projection.shape[1] + self.n_actions
        self.n_lags = min(max(LAG_NUMBERS // width, LEAST_LAGS), MOST_LAGS)
        self.size = self.n_actions + (self.n_lags + len(DECAYS) + 1) * width + self.n_channels

    def summaries(self, scaled: np.ndarray) -> np.ndarray:
        """Of flattened, scaled inputs: whether each channel shows, and then the projections."""
        projected = scaled @ self.projection.numpy(force=True)
        if not self.n_channels:
            return projected
        planes = tuple(axis + 1 for axis in range(3) if axis != self._channel_axis)
        return np.hstack([(scaled.reshape(-1, *self._shape) > 0).any(planes), projected])
