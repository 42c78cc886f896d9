"""What a deep agent is made of: its parts, and how they are saved."""

import copy
import io
import math
import pickle
import warnings
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_pkl, load_from_zip_file
from stable_baselines3.common.type_aliases import MaybeCallback
from threadpoolctl import ThreadpoolController

from gym_hardexplore.checks import argument_names, check_number, plain_data
from sb3_ext.agents.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_ext.agents.registry import merged
from sb3_ext.agents.settings import STOCK_POLICIES, DQNSettings
from sb3_ext.agents.validation import check_settings
from sb3_ext.buffers import TransitionBuffer
from sb3_ext.networks.extractors import extractor_defaults
from sb3_ext.networks.input_ranges import InputRanges
from sb3_ext.networks.tensors import CPU
from sb3_ext.observations import ObservationCodec
from sb3_ext.storage.migrations import MODEL_FORMAT, upgrade_parameters, upgrade_policy, upgrade_settings
from sb3_ext.values.learners import Learner, make_learner

DEFAULT_BUFFER_SIZE = 200_000
DEFAULT_IMAGE_BUFFER_BYTES = 2 * 10**9
READING_SETTINGS = ("n_steps", "gamma", "recent_fraction", "recent_steps", "distinct_fraction")


class BaseDQN(DQNSettings):
    """What every deep agent shares. ``DQNSettings`` describes its arguments.

    Settings may be changed, layers frozen and the model copied, as on stock DQN. Beyond that:

    - After a change to epsilon's settings or ``exploration_schedule``, on the model or in ``load``, its
      schedule starts again at the next ``learn``.
    - A new layer, optimiser or hook is used from the next ``learn``, or within 500 updates if a callback
      put it there. Hooks and other kinds of layer switch to autograd, which is slower, and alone leaves a
      ``.grad``. Q_novel has its own ``policy.novelty_optimizer``.
    - Training does not call ``predict``, ``q_net.forward`` or the buffer's ``sample``, so ``learn`` warns
      if they are overridden.
    - The buffer's ``observations`` are a read-only copy, so use ``add``. Its ``rewards`` may be rewritten.
    """

    policy_aliases: ClassVar[dict[str, Any]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    FAMILY: ClassVar[str] = "DQNCore"
    REVISION: ClassVar[int] = 1  # raised when the same settings learn differently, to outdate finished runs
    policy: MlpPolicy
    q_net: Any
    q_net_target: Any
    replay_buffer: TransitionBuffer
    action_space: spaces.Discrete
    input_ranges: InputRanges

    def __post_init__(self) -> None:
        super().__post_init__()
        self.format_version, self.family = MODEL_FORMAT, self.FAMILY
        # Saved, so that a file outlives a change of defaults.
        self.policy_defaults = self._policy_defaults() | self._extractor_defaults()
        self.steps_seen = 0  # unlike num_timesteps, no call to learn() resets it
        self.warmed_up = False
        if self._is_new:
            self._setup_model()

    def learn(
        self,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        steps = math.ceil(check_number("total_timesteps", total_timesteps, 0))
        name = tb_log_name or type(self).__name__
        # The kernels call BLAS, which torch.set_num_threads would not otherwise reach.
        with _blas().limit(limits=th.get_num_threads()):
            super().learn(steps, callback, log_interval, name, reset_num_timesteps, progress_bar)
            self._stop_learning()
        return self

    def settings(self) -> dict[str, Any]:
        """Every constructor argument that shapes learning, resolved, in a form that JSON can hold."""
        skipped = ("env", "device", "verbose", "tensorboard_log", "stats_window_size", "_init_setup_model")
        settings = {name: getattr(self, name) for name in argument_names(type(self)) if name not in skipped}
        frequency: Any = self.train_freq
        settings["policy"] = self.policy_class.__name__
        settings["train_freq"] = [frequency.frequency, frequency.unit.value]
        settings["policy_kwargs"] = {"net_arch": self.policy.net_arch, **self._full_policy_kwargs()}
        return plain_data(settings | self._saved_settings())

    @classmethod
    def load(cls, path: str | Path | io.BufferedIOBase, *args: Any, **kwargs: Any) -> Self:
        try:
            return super().load(path, *args, **kwargs)
        except AssertionError as error:
            # A zip file that lost its end opens as one of the archives inside it.
            if "found in the saved file" not in str(error):
                raise
            raise ValueError(f"{path} holds no model: the zip file is damaged or cut short") from error
        except KeyError as error:
            if error.args != ("policy_class",):
                raise
            raise ValueError(f"{path} holds no deep agent; is it a classic one, or a wrapper?") from error

    def load_replay_buffer(
        self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True
    ) -> None:
        try:
            buffer = load_from_pkl(path, self.verbose)
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from error
        if not isinstance(buffer, TransitionBuffer):
            raise ValueError(f"{path} holds a {type(buffer).__name__}, not a buffer of one of these agents")
        for name in ("observation_space", "action_space", "n_envs", "n_members"):
            if (saved := getattr(buffer, name)) != (own := getattr(self.replay_buffer, name)):
                raise ValueError(f"the saved replay buffer has {name} {saved}, and this model has {own}")
        for name in ("mask_prob", "reward_noise"):
            if (saved := getattr(buffer, name)) != (own := getattr(self.replay_buffer, name)):
                raise ValueError(f"the saved replay buffer was drawn with {name} {saved}, not {own}")
        # How a buffer is read is up to the model that reads it.
        for name in (*READING_SETTINGS, "device", "rng"):
            setattr(buffer, name, getattr(self.replay_buffer, name))
        self.replay_buffer = buffer

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        if isinstance(load_path_or_dict, dict):
            # An optimiser keeps the tensors that it is given, and would go on to change another model's.
            data, parameters = None, copy.deepcopy(load_path_or_dict)
        else:
            data, parameters, _ = load_from_zip_file(load_path_or_dict, device=device)
        upgrade_parameters(
            parameters, {name: new.state_dict() for name, new in self._fresh_trackers().items()}
        )
        upgrade_policy(parameters.get("policy", {}), self.policy)
        self._take_own_parameters(parameters, data)
        super().set_parameters(parameters, exact_match, device)
        # Trained weights need no random warm-up, which would also restart the bonus.
        self.warmed_up = self.warmed_up or bool(self.policy.optimizer.state)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        # The step count keeps a loaded model from repeating the draws of its first steps.
        self._rng = np.random.default_rng(
            [np.random.randint(2**31) if seed is None else seed, self.steps_seen]
        )
        if self.replay_buffer is not None:
            self.replay_buffer.rng = self._rng

    def _setup_model(self) -> None:
        self._check_saved_family()
        upgrade_settings(vars(self))
        if self.buffer_size is None:
            self.buffer_size = _default_buffer_size(self.observation_space)
        if self.gradient_steps is None:
            self.gradient_steps = self.n_envs
        self._check_settings()
        # The user's own dictionaries are what gets saved, and compared on loading.
        given = self.policy_kwargs, self.replay_buffer_kwargs
        self.policy_kwargs = self._policy_settings() | self._full_policy_kwargs()
        self.replay_buffer_kwargs = self._buffer_settings() | self.replay_buffer_kwargs
        # DQN's own set-up would warn that parallel envs outnumber the short target interval.
        device, self.device = self.device, CPU if self._picks_device else self.device
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`n_steps=.*is ignored")  # this buffer was given n_steps
            OffPolicyAlgorithm._setup_model(self)
        self.policy_kwargs, self.replay_buffer_kwargs = given
        if not self.policy.is_plain_mlp:  # what can be compiled is quicker on the CPU than on any GPU
            self.device = self.replay_buffer.device = device
            self.policy.to(device)
        self._create_aliases()
        self.replay_buffer.rng = self._rng
        vars(self).update(self._fresh_trackers())
        self._make_learners()

    def _make_learners(self) -> None:
        """Each update's learner, made afresh if a user has changed a network or an optimiser."""
        policy, present = self.policy, getattr(self, "learner", None)
        self.learner: Learner = make_learner(policy, self.q_net, self.q_net_target, policy.optimizer, present)
        if self.learner is not present:
            policy.restart_smoothing()

    def _extractor_defaults(self) -> dict[str, Any]:
        policy: Any = self.policy_class
        if not self._is_new or self.env is None or not hasattr(policy, "default_extractor"):
            return {}
        space, given = self.observation_space, self.policy_kwargs
        kind = given.get("features_extractor_class", policy.default_extractor(space))
        defaults = extractor_defaults(kind, space, given)
        return {"features_extractor_kwargs": defaults} if defaults else {}

    def _stop_learning(self) -> None:
        """A call to ``learn`` is about to return."""

    def _take_own_parameters(self, parameters: dict[str, Any], data: dict[str, Any] | None) -> None:
        """Remove and apply what ``get_parameters`` adds to SB3's. ``data`` is their file's, if any."""

    def _policy_defaults(self) -> dict[str, Any]:
        """The ``policy_kwargs`` in which an agent differs from SB3, unless the user gives others."""
        return {}

    def _full_policy_kwargs(self) -> dict[str, Any]:
        return merged(self.policy_defaults, self.policy_kwargs)

    def _policy_settings(self) -> dict[str, Any]:
        return {"input_scale": self.input_scale}

    def _buffer_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in READING_SETTINGS}

    def _saved_settings(self) -> dict[str, Any]:
        """Arguments whose attribute holds something other than what was given."""
        return {}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "learner", "_rng", "_picks_device", "_is_new"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        modules, tensors = super()._get_torch_save_params()
        return [*modules, *self._fresh_trackers()], tensors

    def _fresh_trackers(self) -> dict[str, th.nn.Module]:
        """Attributes that follow the steps taken, as they are before the first."""
        return {"input_ranges": InputRanges()}

    def _check_saved_family(self) -> None:
        if self.policy_class in STOCK_POLICIES:
            raise ValueError("this file holds a stock DQN; load it with stable_baselines3.DQN.load")
        if self.family != self.FAMILY:
            raise ValueError(f"this file holds a {self.family}; load it with {self.family}.load")

    def _check_settings(self) -> None:
        ensemble = {"n_members", "prior_scale", "mask_prob", "reward_noise"}
        check_settings(self, {"input_scale", "two_values", "novelty", *ensemble, *self._buffer_settings()})


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _default_buffer_size(space: spaces.Space) -> int:
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    if any(len(part.shape or ()) >= 3 for part in parts):
        return min(DEFAULT_BUFFER_SIZE, DEFAULT_IMAGE_BUFFER_BYTES // ObservationCodec(space).dense_bytes)
    return DEFAULT_BUFFER_SIZE
