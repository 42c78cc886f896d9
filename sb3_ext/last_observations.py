"""Keeping an episode's last observation from what would overwrite it."""

import copy
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

RAW_TERMINAL = "raw_terminal_observation"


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
    def step_wait(self) -> VecEnvStepReturn:
        envs = self.envs
        self.envs = list(map(_Copying, envs))  # type: ignore[arg-type]
        try:
            return super().step_wait()
        finally:
            self.envs = envs


class _Copying:
    def __init__(self, env: Any) -> None:
        self._step, self.reset = env.step, env.reset

    def step(self, action: Any) -> Any:
        result = observation, _, terminated, truncated, _ = self._step(action)
        return (copy.deepcopy(observation), *result[1:]) if terminated or truncated else result
