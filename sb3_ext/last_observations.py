"""Keeping an episode's last observation from an environment that writes each into the same array."""

import copy
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn


def keep_last_observations(venv: VecEnv) -> None:
    """``DummyVecEnv`` copies the last observation only after the reset, which may have overwritten it.

    Its class is changed, rather than its environments wrapped, since users reach into ``venv.envs``.
    """
    if type(venv.unwrapped) is DummyVecEnv:
        venv.unwrapped.__class__ = CopyingVecEnv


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
