"""What a run puts round its environment: the user's wrappers, then a stack of frames."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from gym_hardexplore.checks import check_arguments
from sb3_ext.experiments.runs.user_code import load_class
from sb3_ext.images import has_channels_last


def wrapped(env: gym.Env, name: str, arguments: dict[str, Any]) -> gym.Env:
    """``env`` in the wrapper that ``module:Class`` names."""
    cls = load_class(name, "wrapper")
    if not issubclass(cls, gym.Wrapper):
        raise ValueError(f"wrapper {name!r} must be a subclass of gymnasium.Wrapper")
    try:
        return cls(env, **arguments)
    except (TypeError, AssertionError) as error:
        check_arguments(name, arguments, cls)
        raise ValueError(f"cannot apply the wrapper {name}: {error!r}") from error


def stacked(env: gym.Env, count: int) -> gym.Env:
    """The last ``count`` observations side by side: along an image's channels, or else in one vector."""
    if not isinstance(env.observation_space, spaces.Box):
        env = gym.wrappers.FlattenObservation(env)
    space: Any = env.observation_space
    is_last = has_channels_last(space, "your own wrapper, in place of frame_stack")

    def join(frames: Any) -> np.ndarray:
        # Grey images gain an axis of channels.
        return np.asarray(frames) if len(space.shape) == 2 else np.concatenate(frames, -1 if is_last else 0)

    joined: Any = spaces.Box(join([space.low] * count), join([space.high] * count), dtype=space.dtype.type)
    joined.channels_first = not is_last
    return gym.wrappers.TransformObservation(gym.wrappers.FrameStackObservation(env, count), join, joined)
