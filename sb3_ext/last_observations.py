"""Keeping an episode's last observation from what would overwrite it."""

import copy
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

_ATOMS = frozenset([bool, int, float, str, type(None)])
RAW_TERMINAL, TERMINAL_MASK = "raw_terminal_observation", "terminal_action_mask"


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


class CopyingVecEnv(DummyVecEnv):
    """``DummyVecEnv``'s step, which also keeps a last state's mask, and copies only what can change."""

    def step_wait(self) -> VecEnvStepReturn:
        for index, env in enumerate(self.envs):
            observation, self.buf_rews[index], terminated, truncated, info = env.step(self.actions[index])
            info = {key: item if type(item) in _ATOMS else copy.deepcopy(item) for key, item in info.items()}
            info["TimeLimit.truncated"] = truncated and not terminated
            self.buf_dones[index], self.buf_infos[index] = terminated or truncated, info
            if info["TimeLimit.truncated"] and env.has_wrapper_attr("action_masks"):
                info[TERMINAL_MASK] = copy.deepcopy(env.get_wrapper_attr("action_masks")())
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
