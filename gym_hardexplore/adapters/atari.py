"""The Arcade Learning Environment, with sticky actions and true scores.

Unlike in the protocol of Machado et al. 2018, episodes start with no-ops, and the action set is minimal.
"""

import inspect
from typing import Any

import ale_py
import cv2  # noqa: F401  AtariPreprocessing needs it, and would not name our extra.
import gymnasium as gym
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

FRAME_SKIP = 4
STACK_SIZE = 4
ARGUMENTS = inspect.getfullargspec(AtariPreprocessing.__init__).args[2:]  # those after self and env

gym.register_envs(ale_py)
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # its banner


def make(env_id: str, frameskip: int = FRAME_SKIP, **kwargs: Any) -> gym.Env:
    """Four grey frames of 84 x 84. The wrapper does the skipping, so that it can pool the last two.

    :param kwargs: those of ``AtariPreprocessing``, such as ``noop_max``, and those of the game
    """
    limit = kwargs.pop("max_episode_steps", None)  # in the agent's steps, not in frames
    own = {name: kwargs.pop(name) for name in ARGUMENTS if name in kwargs}
    own.setdefault("frame_skip", frameskip)
    if isinstance(size := own.get("screen_size"), list):  # TOML and JSON have no tuples
        own["screen_size"] = tuple(size)
    env: gym.Env = AtariPreprocessing(gym.make(env_id, frameskip=1, **kwargs), **own)
    env = FrameStackObservation(env, STACK_SIZE)
    return env if limit is None else gym.wrappers.TimeLimit(env, limit)
