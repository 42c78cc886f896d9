"""Saying why a saved model or buffer cannot be used."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.save_util import load_from_pkl

from sb3_ext.replay.buffer import TransitionBuffer
from sb3_ext.replay.hindsight import GoalBuffer


@contextmanager
def explaining_errors(path: Any) -> Iterator[None]:
    """Around Stable-Baselines3's ``load``."""
    try:
        yield
    except AssertionError as error:
        # A zip file that lost its end opens as one of the archives inside it.
        if "found in the saved file" not in str(error):
            raise
        raise ValueError(f"{path} holds no model: the zip file is damaged or cut short") from error
    except KeyError as error:
        if error.args != ("policy_class",):
            raise
        raise ValueError(f"{path} holds no deep agent; is it a classic one, or a wrapper?") from error


def read_buffer(path: Any, verbose: int, present: TransitionBuffer) -> TransitionBuffer:
    """One to take the place of a model's ``present`` buffer."""
    try:
        buffer = load_from_pkl(path, verbose)
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from error
    if not isinstance(buffer, TransitionBuffer):
        raise ValueError(f"{path} holds a {type(buffer).__name__}, not a buffer of one of these agents")
    is_on_grid = buffer.action_levels and present.action_levels is None and not len(buffer.ring.legal)
    if is_on_grid and buffer.action_space == present.action_space:
        buffer.leave_grid()
    return buffer


def check_buffer(new: Any, present: TransitionBuffer) -> None:
    """Refuse one that cannot take the place of a model's ``present`` buffer."""
    if not isinstance(new, TransitionBuffer):
        raise ValueError(f"replay_buffer must be a TransitionBuffer, got {type(new).__name__}")
    if isinstance(new, GoalBuffer) != isinstance(present, GoalBuffer):
        raise ValueError("only one of that replay buffer and this model was built with HerReplayBuffer")
    of_boxes = ["action_levels"] * isinstance(present.action_space, spaces.Box)
    for name in ("observation_space", "action_space", *of_boxes, "n_envs", "n_members"):
        if (given := getattr(new, name)) != (own := getattr(present, name)):
            raise ValueError(f"that replay buffer has {name} {given}, and this model has {own}")
    for name in ("mask_prob", "reward_noise"):
        if (given := getattr(new, name)) != (own := getattr(present, name)):
            raise ValueError(f"that replay buffer was drawn with {name} {given}, not {own}")
