"""The Arcade Learning Environment, with sticky actions and true scores.

Unlike in the protocol of Machado et al. 2018, episodes start with no-ops, and the action set is minimal.
There are no no-ops with ``continuous=True`` or ``obs_type="ram"``, or where a game has no such action.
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

    With ``obs_type="ram"`` an observation is the console's 128 bytes, as they are.

    :param kwargs: those of ``AtariPreprocessing``, such as ``noop_max``, and those of the game
    """
    limit = kwargs.pop("max_episode_steps", None)  # in the agent's steps, not in frames
    own = {name: kwargs.pop(name) for name in ARGUMENTS if name in kwargs}
    frameskip = own.pop("frame_skip", frameskip)
    if kwargs.get("obs_type") == "ram":
        if own:
            raise ValueError(
                f"{min(own)} belongs to the screen's preprocessing, which obs_type='ram' has not"
            )
        env = gym.make(env_id, frameskip=frameskip, **kwargs)
    else:
        env = _screens(gym.make(env_id, frameskip=1, **kwargs), frame_skip=frameskip, **own)
    return env if limit is None else gym.wrappers.TimeLimit(env, limit)


def _screens(env: gym.Env, **own: Any) -> gym.Env:
    game: Any = env.unwrapped
    # The wrapper waits by sending action 0.
    is_discrete = isinstance(env.action_space, gym.spaces.Discrete)
    if not (is_discrete and game.get_action_meanings()[0] == "NOOP") and own.setdefault("noop_max", 0):
        cause = (
            "in a game with no NOOP, unless full_action_space=True" if is_discrete else "with continuous=True"
        )
        raise ValueError(f"noop_max must be 0 {cause}")
    if len(game.observation_space.shape) == 2 and not own.get("grayscale_obs", True):
        raise ValueError("grayscale_obs=False needs obs_type='rgb'")
    if isinstance(size := own.get("screen_size"), list):  # TOML and JSON have no tuples
        own["screen_size"] = tuple(size)
    return FrameStackObservation(AtariPreprocessing(env, **own), STACK_SIZE)
