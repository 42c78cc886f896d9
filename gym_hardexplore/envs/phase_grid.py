"""A grid over the swing-up's continuous states, for heatmaps."""

import math

import numpy as np

from gym_hardexplore.checks import check_integer
from gym_hardexplore.envs.swing_up import CartPoleSwingUp


class PhaseGrid:
    """Numbers the cells of an (angle, angular velocity) grid, as a finite environment numbers its states.

    Ids run in reading order. Columns go from -180 to 180 degrees, with upright in the middle; rows go
    from ``max_speed`` down to its negative, and the outer two also hold all faster states.
    """

    rows = 25
    columns = 45
    max_speed = 12.5  # rad/s; a pole that falls from upright passes the bottom at about 8
    n_states = rows * columns

    def __init__(self, env: CartPoleSwingUp) -> None:
        self._env = env

    @classmethod
    def locate(cls, theta: float, theta_dot: float) -> tuple[float, float]:
        """The (row, column) of a state as fractions, where the first cell spans 0 to 1."""
        down = min(max(0.5 - theta_dot / (2 * cls.max_speed), 0.0), 1.0)
        return down * cls.rows, (theta / math.tau + 0.5) % 1.0 * cls.columns

    def state_of(self, observation: np.ndarray) -> int:
        """The id of the cell that holds an observation."""
        row, column = self.locate(math.atan2(observation[2], observation[3]), float(observation[4]))
        return min(int(row), self.rows - 1) * self.columns + min(int(column), self.columns - 1)

    def observation_of(self, state_id: int) -> np.ndarray:
        """The observation at a cell's centre, with the cart at rest in the middle at time 0."""
        row, column = divmod(check_integer("state_id", state_id, 0, self.n_states - 1), self.columns)
        theta = ((column + 0.5) / self.columns - 0.5) * math.tau
        theta_dot = (1 - 2 * (row + 0.5) / self.rows) * self.max_speed
        return self._env.observation_at(0.0, 0.0, theta, theta_dot)
