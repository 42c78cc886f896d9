"""A grid over the swing-up's continuous states, for heatmaps."""

import math
from typing import Any

import numpy as np

from gym_hardexplore.checks import check_integer


class PhaseGrid:
    """Numbers the cells of an (angle, angular velocity) grid, as a finite environment numbers its states.

    Ids run in reading order. Columns go from -180 to 180 degrees, with upright in the middle; rows go
    from ``max_speed`` down to its negative, and the outer two also hold all faster states.
    """

    rows = 25
    columns = 45
    max_speed = 12.5  # rad/s; a pole that falls from upright passes the bottom at about 8
    n_states = rows * columns
    unit, caveat = "cells", ", cart at rest"  # for captions

    def __init__(self, env: Any) -> None:
        self._env = env

    @classmethod
    def locate(cls, theta: float, theta_dot: float) -> tuple[float, float]:
        """The (row, column) of a state as fractions, where the first cell spans 0 to 1."""
        down = min(max(0.5 - theta_dot / (2 * cls.max_speed), 0.0), 1.0)
        return down * cls.rows, (theta / math.tau + 0.5) % 1.0 * cls.columns

    @classmethod
    def cell_at(cls, theta: float, theta_dot: float) -> int:
        """The id of the cell that holds a state."""
        row, column = cls.locate(theta, theta_dot)
        return min(int(row), cls.rows - 1) * cls.columns + min(int(column), cls.columns - 1)

    def state_of(self, observation: np.ndarray) -> int:
        """The id of the cell that holds an observation."""
        return self.cell_at(math.atan2(observation[2], observation[3]), float(observation[4]))

    def observation_of(self, state_id: int) -> np.ndarray:
        """The observation at a cell's centre, with the cart at rest in the middle at time 0."""
        row, column = divmod(check_integer("state_id", state_id, 0, self.n_states - 1), self.columns)
        theta = ((column + 0.5) / self.columns - 0.5) * math.tau
        theta_dot = (1 - 2 * (row + 0.5) / self.rows) * self.max_speed
        return self._env.observation_at(0.0, 0.0, theta, theta_dot)
