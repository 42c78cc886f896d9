"""PPO with a bonus in its reward, as one model that saves, loads and predicts with no wrappers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from gym_hardexplore.checks import argument_defaults, argument_names, check_flag, check_number, plain_data
from sb3_ext.bonuses.base import Bonus
from sb3_ext.bonuses.driver import bonus_options
from sb3_ext.networks.extractors import DictExtractor, SmallImageExtractor, has_large_images
from sb3_ext.networks.scaling import RunningMoments
from sb3_ext.networks.tensors import Inputs, flatten_inputs
from sb3_ext.observations import check_observation_space
from sb3_ext.rewarder import Rewarder
from sb3_ext.storage.migrations import PPO_FORMAT, upgrade_ppo

# RL Baselines3 Zoo's settings for MiniGrid and for Atari, without their schedules. Both have 8 envs.
ROLLOUT_STEPS = 8 * 128
FLAT_DEFAULTS = {"learning_rate": 2.5e-4}
IMAGE_DEFAULTS = FLAT_DEFAULTS | {"n_epochs": 4, "batch_size": 256, "clip_range": 0.1, "ent_coef": 0.01}
ADAM_SETTINGS = {"eps": 1e-5, "fused": True}  # Stable-Baselines3's eps. Fusing saves a quarter of the time
CLIP = 10.0  # of normalised observations and rewards, as in VecNormalize
DEFAULT_REWARD_COEF = 0.01


class NormalisingExtractor(BaseFeaturesExtractor):
    """Flattens observations and standardises each entry. Saved models name this class."""

    def __init__(self, observation_space: spaces.Space) -> None:
        super().__init__(observation_space, spaces.flatdim(observation_space))
        self.moments = RunningMoments([self.features_dim])

    def forward(self, observations: Inputs) -> th.Tensor:
        return ((flatten_inputs(observations) - self.moments.mean) / self.moments.std).clamp(-CLIP, CLIP)


class BonusPPO(PPO):
    """Stable-Baselines3's PPO, which learns from r + reward_coef b. It takes all of PPO's arguments.

    Those left out are RL Baselines3 Zoo's for MiniGrid or, given large images, for Atari. A rollout has
    1,024 steps, however many envs share them. Nothing is added to the bonus.

    :param bonus: a name, as ``BonusDQN`` takes it, a ``Bonus`` subclass, or None for plain PPO
    :param bonus_kwargs: passed to the bonus
    :param reward_coef: its weight. None is 0.01
    :param normalize: do as ``VecNormalize`` does to the rewards and, unless the policy has a CNN or your own
        extractor, to the observations
    :param centre_bonus: take the bonus's recent mean off it. False is as in the papers, where the bonus pays
        for every step, and so for not ending the episode
    """

    REVISION = 1  # raised when the same settings learn differently, to outdate finished runs

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str | None,
        bonus: str | type[Bonus] | None = None,
        bonus_kwargs: dict[str, Any] | None = None,
        reward_coef: float | None = None,
        normalize: bool = True,
        centre_bonus: bool = True,
        **kwargs: Any,
    ) -> None:
        if bonus is None and (bonus_kwargs or reward_coef):
            raise ValueError(
                f"{'bonus_kwargs' if bonus_kwargs else 'reward_coef'} was given, but bonus is None"
            )
        if reward_coef is None:
            reward_coef = 0.0 if bonus is None else DEFAULT_REWARD_COEF
        self.bonus_type, self.bonus_kwargs = bonus, dict(bonus_kwargs or {})
        self.reward_coef = check_number("reward_coef", reward_coef, 0)
        self.normalize = check_flag("normalize", normalize)
        self.centre_bonus = check_flag("centre_bonus", centre_bonus)
        self.family, self.format_version = "BonusPPO", PPO_FORMAT
        self.return_moments = RunningMeanStd(shape=())
        if env is not None and kwargs.get("_init_setup_model", True):
            env = maybe_make_env(env, kwargs.get("verbose", 0))
            kwargs = self._with_defaults(policy, env, kwargs)
        self.given = plain_data({name: value for name, value in kwargs.items() if name != "device"})
        super().__init__(policy, env, **kwargs)  # type: ignore[arg-type]

    def settings(self) -> dict[str, Any]:
        """Every constructor argument that shapes learning, resolved, in a form that JSON can hold."""
        own: dict[str, Any] = {
            "bonus": self.bonus_type,
            "reward_coef": self.reward_coef,
            "normalize": self.normalize,
            "centre_bonus": self.centre_bonus,
        }
        options = {} if self.bonus is None else bonus_options(type(self.bonus))
        own |= {"policy": self.policy_class.__name__, "bonus_kwargs": options | self.bonus_kwargs}
        settings = plain_data(argument_defaults(PPO) | self.given | own)
        skipped = ("env", "device", "verbose", "tensorboard_log", "stats_window_size", "_init_setup_model")
        return {name: settings[name] for name in argument_names(BonusPPO) if name not in skipped}

    def collect_rollouts(self, env: VecEnv, *args: Any, **kwargs: Any) -> bool:
        return super().collect_rollouts(_Reshaped(env, self._rewards), *args, **kwargs)

    def train(self) -> None:
        super().train()
        # Only now, since the update needs the policy that gathered the rollout.
        for extractor in self.policy.modules():
            if isinstance(extractor, NormalisingExtractor):
                observations = obs_as_tensor(self.rollout_buffer.observations, self.device)
                extractor.moments.update(flatten_inputs(preprocess_obs(observations, self.observation_space)))

    def _with_defaults(self, policy: Any, env: Any, given: dict[str, Any]) -> dict[str, Any]:
        space = env.observation_space
        check_observation_space(space)
        defaults: dict[str, Any] = dict(IMAGE_DEFAULTS if has_large_images(space) else FLAT_DEFAULTS)
        defaults["n_steps"] = max(ROLLOUT_STEPS // getattr(env, "num_envs", 1), 1)
        parts = list(space.values()) if isinstance(space, spaces.Dict) else [space]
        is_flat = policy == "MlpPolicy" or (
            policy == "MultiInputPolicy" and not any(map(is_image_space, parts))
        )
        extractor: Any = NormalisingExtractor if is_flat and self.normalize else None
        if policy in ("CnnPolicy", "MultiInputPolicy") and not (is_flat or has_large_images(space)):
            # Stable-Baselines3's own CNN needs large images.
            extractor = DictExtractor if policy == "MultiInputPolicy" else SmallImageExtractor
        own, theirs = dict[str, Any](), given.get("policy_kwargs") or {}
        if extractor is not None:
            own["features_extractor_class"] = extractor
        if "optimizer_class" not in theirs:
            own["optimizer_kwargs"] = dict(ADAM_SETTINGS)
        given = given | {"policy_kwargs": own | theirs}
        return defaults | ({"device": "cpu"} if is_flat else {}) | given

    def _setup_model(self) -> None:
        if self.family != "BonusPPO":
            raise ValueError(f"this file holds a {self.family}; load it with {self.family}.load")
        upgrade_ppo(vars(self))
        super()._setup_model()
        self.rewarder: Any = None
        if self.bonus_type is not None:
            spaces_ = self.observation_space, self.action_space
            self.rewarder = Rewarder(self.bonus_type, self.bonus_kwargs, *spaces_, self.device)
            self.bonus_kwargs = self.rewarder.arguments

    @property
    def bonus(self) -> Bonus | None:
        return self.rewarder and self.rewarder.bonus

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any
    ) -> Any:
        if self._vec_normalize_env is not None and (self.normalize or self.rewarder):
            raise ValueError("BonusPPO normalises by itself, so leave out VecNormalize")
        resets_envs = reset_num_timesteps or self._last_obs is None or not hasattr(self, "_returns")
        setup = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args)
        if resets_envs:
            self._returns = np.zeros(self.n_envs)
            if self.rewarder:
                self.rewarder.reset(self.env, self._last_obs)
        return setup

    def _rewards(self, actions: np.ndarray, step: VecEnvStepReturn) -> np.ndarray:
        """What PPO learns from."""
        observations, rewards, dones, infos = step
        if self.rewarder:
            bonuses = self.rewarder.step(actions, observations, rewards, dones, infos)
            self.logger.record_mean("exploration/intrinsic_reward", self.reward_coef * bonuses.mean().item())
            bonuses = self.rewarder.centred(bonuses) if self.centre_bonus else bonuses
            rewards = rewards + self.reward_coef * bonuses
        if self.normalize:
            self._returns = self._returns * self.gamma + rewards
            self.return_moments.update(self._returns)
            self._returns[dones] = 0
            rewards = (rewards / np.sqrt(self.return_moments.var + 1e-8)).clip(-CLIP, CLIP)
        return rewards.astype(np.float32)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_returns"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        modules, tensors = super()._get_torch_save_params()
        return modules + ["rewarder"] * (self.bonus_type is not None), tensors


class _Reshaped(VecEnvWrapper):
    """Only the rollouts see this, so ``get_env`` and evaluation keep the task's own rewards."""

    def __init__(self, venv: VecEnv, reshape: Callable[[np.ndarray, VecEnvStepReturn], np.ndarray]) -> None:
        super().__init__(venv)
        self._reshape = reshape

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        step = observations, _, dones, infos = self.venv.step_wait()
        return observations, self._reshape(self._actions, step), dones, infos
