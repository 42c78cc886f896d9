"""MinAtar (Young and Tian 2019): the stock games, seeded, with their channels first."""

from typing import Any

import gymnasium as gym
import numpy as np
from minatar.gym import register_envs

PIXELS_PER_CELL = 32

if "MinAtar/Breakout-v1" not in gym.registry:
    register_envs()


def make(env_id: str, **kwargs: Any) -> gym.Env:
    # Gymnasium's checker would only warn of what the wrapper mends.
    return Board(gym.make(env_id, **{"disable_env_checker": True} | kwargs))


class Board(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """The board as zeros and ones, shaped (channels, 10, 10), and as a picture large enough to watch."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        rows, columns, channels = env.observation_space.shape or ()
        self.observation_space = gym.spaces.Box(0, 1, (channels, rows, columns), np.uint8)
        vars(self.observation_space)["channels_first"] = True  # Seaquest's three axes are equally long
        self.metadata = env.metadata | {"render_fps": 15}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        if seed is not None:
            task: Any = self.unwrapped
            gym.Env.reset(task, seed=seed)
            task.game.last_action = 0  # A sticky action would otherwise carry over from the last episode.
        return super().reset(seed=seed, options=options)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation.transpose(2, 0, 1).view(np.uint8)

    def render(self) -> Any:
        picture: Any = self.env.render()
        if self.render_mode != "rgb_array":
            return picture
        return (255 * picture).astype(np.uint8).repeat(PIXELS_PER_CELL, 0).repeat(PIXELS_PER_CELL, 1)
