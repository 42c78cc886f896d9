"""What a ``VecEnv`` hides: an episode's last observation and mask, and the next one's first info."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecNormalize,
    VecTransposeImage,
)
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from gym_hardexplore.arrays import ArrayObservation, array_space, with_words
from sb3_ext.observations.spaces import is_picture, parts_of

_ATOMS = frozenset([bool, int, float, str, type(None)])
RAW_TERMINAL, TERMINAL_MASK = "raw_terminal_observation", "terminal_action_mask"
MASKS_NAME = "action_masks"


def layers_of(venv: Any) -> list[Any]:
    """Its wrappers from the outside in, and then what they wrap."""
    return [venv, *layers_of(venv.venv)] if isinstance(venv, VecEnvWrapper) else [venv]


def has_attr(venv: VecEnv, name: str) -> bool:
    """Whether its envs have this. Other packages' ``VecEnv``s, such as SuperSuit's, may be unable to say."""
    try:
        return venv.has_attr(name)
    except (AttributeError, NotImplementedError):
        return False


class VecArrayObservation(VecEnvWrapper):
    """``ArrayObservation``, for environments that are in a ``VecEnv`` already."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv, array_space(venv.observation_space))

    def reset(self) -> Any:
        return with_words(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = with_words(info["terminal_observation"])
        return with_words(observations), rewards, dones, infos


def readable(env: Any) -> Any:
    """An environment or a ``VecEnv``, wrapped if its observations are not arrays yet."""
    if array_space(env.observation_space) is env.observation_space:
        return env
    return VecArrayObservation(env) if isinstance(env, VecEnv) else ArrayObservation(env)


def transposed_parts(given: Any, venv: Any) -> list[str | None]:
    """The entries whose channels Stable-Baselines3 moved to the front, in making ``venv`` of ``given``."""
    if venv is given or not isinstance(venv, VecTransposeImage):
        return []
    return [name for name, part in parts_of(venv.observation_space).items() if is_picture(part)]


def reset_infos(venv: VecEnv) -> list[dict[str, Any]]:
    """Each env's info from its last reset. Most wrappers leave their own empty, and SuperSuit's fills it."""
    held = (getattr(layer, "reset_infos", ()) for layer in layers_of(venv))
    return next((list(infos) for infos in held if any(infos)), [{}] * venv.num_envs)


def infos_after_resets(venv: VecEnv, dones: Any, infos: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The infos that go with a step's observations. SuperSuit has already merged a reset's into them."""
    if not any(np.asarray(dones).tolist()) or not isinstance(venv.unwrapped, VecEnv):
        return infos
    return [
        first if done else info for done, info, first in zip(dones, infos, reset_infos(venv), strict=True)
    ]


def own_mask(env: gym.Env) -> Any:
    """Its ``action_masks``, whether that is a method or an attribute, or None."""
    mask = env.get_wrapper_attr(MASKS_NAME) if env.has_wrapper_attr(MASKS_NAME) else None
    return mask() if callable(mask) else mask


def keep_last_observations(venv: VecEnv) -> None:
    """``DummyVecEnv`` copies the last observation only after the reset, which may have overwritten it.

    Its class is changed, rather than its environments wrapped, since users reach into ``venv.envs``.
    """
    if type(venv.unwrapped) is DummyVecEnv:
        venv.unwrapped.__class__ = CopyingVecEnv


def keep_raw_last_observations(normaliser: VecNormalize, keep: bool) -> None:
    """Copy each into ``info[RAW_TERMINAL]`` before ``VecNormalize`` rounds and clips it beyond recovery.

    A wrapper would be neater, but ``EvalCallback`` needs the training and evaluation stacks to match.
    """
    venv = normaliser.venv

    def step_wait() -> VecEnvStepReturn:
        result = type(venv).step_wait(venv)
        for info in result[3]:
            if "terminal_observation" in info:
                info[RAW_TERMINAL] = info["terminal_observation"]
        return result

    vars(venv).pop("step_wait", None)
    if keep:
        vars(venv)["step_wait"] = step_wait


def _copied(item: Any) -> Any:
    return item.copy() if type(item) is np.ndarray and not item.dtype.hasobject else copy.deepcopy(item)


class CopyingVecEnv(DummyVecEnv):
    """``DummyVecEnv``'s step, which also keeps a last state's mask, and copies only what can change."""

    def step_wait(self) -> VecEnvStepReturn:
        for index, env in enumerate(self.envs):
            observation, self.buf_rews[index], terminated, truncated, info = env.step(self.actions[index])
            info = {key: item if type(item) in _ATOMS else _copied(item) for key, item in info.items()}
            info["TimeLimit.truncated"] = truncated and not terminated
            self.buf_dones[index], self.buf_infos[index] = terminated or truncated, info
            if info["TimeLimit.truncated"] and (mask := own_mask(env)) is not None:
                info[TERMINAL_MASK] = copy.deepcopy(mask)
            if terminated or truncated:
                info["terminal_observation"] = copy.deepcopy(observation)
                observation, self.reset_infos[index] = env.reset()
            self._save_obs(index, observation)
        observations: Any = {key: part.copy() for key, part in self.buf_obs.items()}
        return (
            observations.get(None, observations),
            self.buf_rews.copy(),
            self.buf_dones.copy(),
            list(self.buf_infos),
        )
