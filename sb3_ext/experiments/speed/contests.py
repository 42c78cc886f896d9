"""The agents, tasks and settings on which training is timed."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from gym_hardexplore import make

EVERY_STEP = {"batch_size": 64, "train_freq": 1}
FLAT = EVERY_STEP | {"policy": "MlpPolicy"}
CHAIN, CAR, DOOR_KEY = "RandomisedChain-v0", "MountainCar-v0", "MiniGrid-DoorKey-8x8-v0"


class Contest(NamedTuple):
    """:param env: an id, or a class"""

    agent: str
    env: str | Callable[..., gym.Env]
    place: str
    settings: dict[str, Any] = FLAT
    env_args: Mapping[str, Any] = {}
    n_envs: int = 1
    is_normalised: bool = False

    @property
    def name(self) -> str:
        return f"{self.agent}, {self.place}"

    def make_env(self) -> gym.Env:
        env = make(self.env, **self.env_args) if isinstance(self.env, str) else self.env(**self.env_args)
        if self.env_args.get("obs_type") != "pixels":
            return env
        # The buffers, which are seeded by hand, hold a picture with its channels first.
        space = gym.spaces.Box(0, 255, np.roll(env.observation_space.shape or (), 1).tolist(), np.uint8)
        return gym.wrappers.TransformObservation(env, lambda picture: np.moveaxis(picture, 2, 0), space)

    def make_envs(self) -> VecEnv:
        envs = make_vec_env(self.make_env, self.n_envs)
        return VecNormalize(envs) if self.is_normalised else envs


def _default(env: Any, place: str, *arguments: Any, **others: Any) -> Contest:
    return Contest("approx-rnd", env, place, *arguments, **others)


_HINDSIGHT = EVERY_STEP | {"replay_buffer_class": HerReplayBuffer}
_OTHER_AGENTS = (
    *("dqn", "count", "rnd", "noveld", "e3b", "icm"),
    *("approx-rnd-action", "approx-rnd-reward", "approx-rnd-thompson"),
)
CONTESTS = (
    _default(CHAIN, "chain"),
    _default("RandomMaze-v0", "maze"),
    _default(DOOR_KEY, "DoorKey"),
    _default(CAR, "MountainCar"),
    _default("MountainCarContinuous-v0", "MountainCarContinuous", FLAT | {"gradient_steps": 1}),
    _default(BitFlippingEnv, "hindsight on 15 bits", _HINDSIGHT, {"n_bits": 15}),
    _default("Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3", "masks on Taxi"),
    _default(CAR, "VecNormalize on MountainCar", is_normalised=True),
    _default(CAR, "4 envs of MountainCar", n_envs=4),
    _default(CAR, "16 envs of MountainCar", n_envs=16),
    _default(CAR, "memory on MountainCar", FLAT | {"memory": True}),
    _default(DOOR_KEY, "memory on DoorKey", FLAT | {"memory": True}),
    _default("Acrobot-v1", "256-256 on Acrobot", FLAT | {"policy_kwargs": {"net_arch": [256, 256]}}),
    _default("MinAtar/Breakout-v1", "MinAtar"),
    _default("MinAtar/Breakout-v1", "MinAtar with a CNN", EVERY_STEP),
    _default("KeyDoor-v0", "40 x 40 picture", EVERY_STEP, {"size": 10, "obs_type": "pixels"}),
    _default("ALE/MontezumaRevenge-v5", "Atari", {"batch_size": 32, "train_freq": 4}),
    *(Contest(agent, CHAIN, "chain") for agent in _OTHER_AGENTS),
    *(Contest(agent, "DeepSea-v0", "DeepSea 30", env_args={"size": 30}) for agent in ("bsp", "bs", "bsr")),
    Contest("ensemble-rlsvi", "DeepSea-v0", "DeepSea 30", env_args={"size": 30}),
    Contest("bsp", "MiniGrid-DoorKey-6x6-v0", "DoorKey 6x6"),
)


def named(*names: str) -> list[Contest]:
    by_name = {contest.name: contest for contest in CONTESTS}
    return [by_name[name] for name in names]
