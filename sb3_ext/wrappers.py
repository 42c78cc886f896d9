"""Exploration bonuses for any Stable-Baselines3 algorithm, as an addition to the reward."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.save_util import load_from_zip_file, save_to_zip_file
from stable_baselines3.common.utils import check_for_correct_spaces, get_device
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
    is_vecenv_wrapped,
)
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from gym_hardexplore.checks import (
    check_arguments,
    check_choice,
    check_flag,
    check_integer,
    check_number,
    check_positive,
    without_numpy,
)
from sb3_ext.bonuses.base import Bonus, checked_values, default_arguments
from sb3_ext.bonuses.count import CountBonus
from sb3_ext.bonuses.rnd import RND
from sb3_ext.images import has_channels_last
from sb3_ext.last_observations import keep_last_observations
from sb3_ext.observations import ObservationBatch, ObservationCodec, check_observation_space

FORMAT_VERSION = 1
BONUSES: dict[str, type[Bonus]] = {"rnd": RND, "count": CountBonus}


class _Step(NamedTuple):
    """One transition from each parallel env."""

    observations: ObservationBatch
    actions: np.ndarray
    next_observations: ObservationBatch


class IntrinsicRewardWrapper(VecEnvWrapper):
    """Turns each reward r into r + coef min(b(s'), max_bonus), then trains the bonus b on the transition.

    At an episode's end s' is its true last observation. Logged returns stay extrinsic, and each ``info``
    gains ``extrinsic_reward`` and ``intrinsic_reward``, the two parts of the sum.

    :param venv: put ``VecNormalize``, if you use it, outside this wrapper
    :param bonus: ``"rnd"``, ``"count"`` or a ``Bonus`` subclass. One that is not ``state_only`` gives b(s, a)
    :param coef: weight of the bonus
    :param bonus_kwargs: passed to the bonus
    :param training: if false, the bonus neither learns nor is added. It can be set at any time
    :param learning_starts: transitions from which the bonus takes its scale; they earn no bonus
    :param max_bonus: a cap, since RND's error on a very new state has no bound
    :param device: of the bonus
    """

    def __init__(
        self,
        venv: VecEnv,
        bonus: str | type[Bonus] = "rnd",
        coef: float = 0.1,
        bonus_kwargs: dict[str, Any] | None = None,
        training: bool = True,
        learning_starts: int = 256,
        max_bonus: float = 10.0,
        device: th.device | str = "cpu",
    ) -> None:
        _check_venv(venv)
        super().__init__(venv)
        keep_last_observations(venv)
        # Without a monitor beneath the bonus, evaluate_policy would sum the rewards that include it. It
        # stays out of the chain of wrappers, which EvalCallback needs to be alike in both environments.
        monitored = is_vecenv_wrapped(venv, VecMonitor) or venv.env_is_wrapped(Monitor)[0]
        self._monitored = venv if monitored else VecMonitor(venv)
        self.coef = check_number("coef", coef, 0)
        self.training = check_flag("training", training)
        self.learning_starts = check_integer("learning_starts", learning_starts, 0)
        self.max_bonus = check_positive("max_bonus", max_bonus)
        self.device = get_device(device)
        self.bonus_type = bonus
        self.bonus_kwargs = _bonus_arguments(
            bonus, without_numpy(dict(bonus_kwargs or {})), self.observation_space
        )
        self.bonus = self._make_bonus()
        self.warmed_up = False
        self._warm_up: list[_Step] = []
        self._codec = ObservationCodec(self.observation_space)
        self._keys: list[bytes] = []

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Seed the environments and, if it has yet to learn, draw the bonus's weights again."""
        # An algorithm is built after its env, so this is the first that the wrapper hears of its seed.
        if seed is not None and not self.warmed_up:
            with th.random.fork_rng(devices=[]):
                th.default_generator.manual_seed(int(seed))
                self.bonus = self._make_bonus()
        return self.venv.seed(seed)

    def reset(self) -> VecEnvObs:
        observations = self._monitored.reset()
        self._keys = self._codec.encode(observations)
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        if not self._keys:
            raise RuntimeError("call reset() on the IntrinsicRewardWrapper before step()")
        self._actions = np.array(actions, self.action_space.dtype)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self._monitored.step_wait()
        before, self._keys = self._keys, self._codec.encode(observations)
        intrinsic = np.zeros(self.num_envs, np.float32)
        if self.training:
            after = [
                self._last_key(info) if done else key
                for key, done, info in zip(self._keys, dones, infos, strict=True)
            ]
            intrinsic += self.coef * self._score_and_learn(
                _Step(self._batch(before), self._actions, self._batch(after))
            )
        for info, reward, extra in zip(infos, rewards.tolist(), intrinsic.tolist(), strict=True):
            info.update(extrinsic_reward=reward, intrinsic_reward=extra)
        return observations, rewards + intrinsic, dones, infos

    def env_is_wrapped(self, wrapper_class: Any, indices: VecEnvIndices = None) -> list[bool]:
        """``Monitor`` counts as there, since an episode's last ``info`` always holds its return."""
        return [
            found or wrapper_class is Monitor for found in self.venv.env_is_wrapped(wrapper_class, indices)
        ]

    def bonus_values(self, observations: VecEnvObs) -> np.ndarray:
        """b for a batch of observations, before ``coef`` and the cap: (batch, 1), or (batch, actions)."""
        return checked_values(self.bonus, self._batch(self._codec.encode(observations)), self.action_space)

    def save(self, save_path: str | Path | io.BufferedIOBase) -> None:
        """Write the settings and all that the bonus has learnt to a zip file."""
        settings = {
            name: getattr(self, name) for name in ("coef", "training", "learning_starts", "max_bonus")
        }
        data = {
            "family": "IntrinsicRewardWrapper",
            "format_version": FORMAT_VERSION,
            "settings": settings | {"bonus": self.bonus_type, "bonus_kwargs": self.bonus_kwargs},
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "warmed_up": self.warmed_up,
        }
        save_to_zip_file(save_path, data, params={"bonus": self.bonus.state_dict()})

    @classmethod
    def load(cls, load_path: str | Path | io.BufferedIOBase, venv: VecEnv, **overrides: Any) -> Self:
        """Wrap ``venv``, which may have any number of envs, with a saved bonus.

        :param overrides: constructor arguments that replace the saved ones, such as ``training=False``
        """
        _check_venv(venv)
        data, params, _ = load_from_zip_file(load_path, device="cpu")
        if not data or data.get("family") != "IntrinsicRewardWrapper":
            raise ValueError(f"{load_path} is damaged, cut short, or not a saved IntrinsicRewardWrapper")
        if data["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"{load_path} has format {data['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade gym-hardexplore"
            )
        check_for_correct_spaces(venv, data["observation_space"], data["action_space"])
        settings = data["settings"]
        if settings["bonus"] == "rnd":
            settings["bonus_kwargs"].setdefault("channels_last", None)  # as its layers were built
        wrapper = cls(venv, **settings | overrides)
        state: Any = params["bonus"]
        wrapper.bonus.load_state_dict(state)
        wrapper.warmed_up = data["warmed_up"]
        return wrapper

    def _score_and_learn(self, step: _Step) -> np.ndarray:
        """Each transition's bonus, taken before the bonus learns from it."""
        if not self.warmed_up:
            if len(self._warm_up) * self.num_envs < self.learning_starts:
                self._warm_up.append(step)
                return np.zeros(self.num_envs)
            self._end_warm_up(step)
        if self.bonus.state_only:
            values = checked_values(self.bonus, step.next_observations, self.action_space)[:, 0]
        else:
            values = checked_values(self.bonus, step.observations, self.action_space)
            values = values[np.arange(self.num_envs), step.actions]
        self.bonus.learn(*step)
        return np.minimum(values, self.max_bonus)

    def _end_warm_up(self, latest: _Step) -> None:
        keys = [key for step in (*self._warm_up, latest) for key in step.observations.keys]
        self.bonus.start(self._batch(keys).inputs)
        for step in self._warm_up:
            self.bonus.learn(*step)
        self._warm_up, self.warmed_up = [], True

    def _make_bonus(self) -> Bonus:
        kind: Any = BONUSES[self.bonus_type] if isinstance(self.bonus_type, str) else self.bonus_type
        discrete = isinstance(self.action_space, spaces.Discrete) and self.action_space.start == 0
        problem = f"a bonus that is not state_only needs Discrete actions from 0, got {self.action_space}"
        if not (discrete or self.bonus_kwargs.get("state_only", True)):
            raise ValueError(problem)
        bonus = kind(self.observation_space, self.action_space, **self.bonus_kwargs)
        if not (discrete or bonus.state_only):
            raise ValueError(problem)
        return bonus.to(self.device)

    def _batch(self, keys: list[bytes]) -> ObservationBatch:
        return ObservationBatch(keys, self._codec, self.device)

    def _last_key(self, info: dict[str, Any]) -> bytes:
        """A VecEnv resets at once, so the observation that it returns is the next episode's first."""
        last = info.get("terminal_observation")
        if last is None:
            raise ValueError('an episode ended, but the VecEnv gave no info["terminal_observation"]')
        batch = {name: [part] for name, part in last.items()} if isinstance(last, dict) else [last]
        return self._codec.encode(batch)[0]


def _check_venv(venv: Any) -> None:
    if not isinstance(venv, VecEnv):
        raise ValueError(
            f"IntrinsicRewardWrapper needs a Stable-Baselines3 VecEnv, got {type(venv).__name__}; "
            "make one with stable_baselines3.common.env_util.make_vec_env"
        )
    if is_vecenv_wrapped(venv, VecNormalize):
        raise ValueError(
            "put VecNormalize outside IntrinsicRewardWrapper: beneath it, states would never repeat, "
            "and a replay buffer would store rewards without the bonus"
        )
    check_observation_space(venv.observation_space)


def _bonus_arguments(bonus: Any, given: dict[str, Any], space: spaces.Space) -> dict[str, Any]:
    """A named bonus's arguments in full."""
    if isinstance(bonus, type) and issubclass(bonus, Bonus):
        return given
    if not isinstance(bonus, str):
        raise ValueError(f"bonus must be a name, or a subclass (not an instance) of Bonus, got {bonus!r}")
    if bonus == "approx_rnd":
        raise ValueError('"approx_rnd" needs a Q-network; use ApproxRNDDQN, or bonus="rnd" here')
    kind = BONUSES[check_choice("bonus", bonus, BONUSES)]
    check_arguments("bonus_kwargs", given, kind)
    suited = {"convolutional": is_image_space(space)} if kind is RND else {"state_only": True}
    arguments = default_arguments(kind) | suited | given
    if arguments.get("convolutional") and "channels_last" not in given:
        arguments["channels_last"] = has_channels_last(space, "bonus_kwargs")
    return arguments
