"""Bootstrapped ensembles with random priors (Osband et al. 2016, 2018, 2019)."""

from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from torch import nn

from gym_hardexplore.checks import check_integer, check_number, check_positive
from sb3_ext.agents.core import DQNCore
from sb3_ext.agents.policies import MlpPolicy
from sb3_ext.buffers import Windows
from sb3_ext.networks import LeakyReLU
from sb3_ext.observations import ObservationBatch

MAX_MEMBERS = 1000
NET_ARCH = [50, 50]
# Without momentum, Adam can skip the weights of inputs that are zero (see adam_step). With this eps its
# steps shrink as the errors do; the target's max would add any jitter up into false optimism.
ADAM_SETTINGS = {"betas": (0.0, 0.999), "eps": 2e-4}


class BootstrappedDQN(DQNCore):
    """An ensemble Q_k = f_k + prior_scale p_k, whose members take turns to act for an episode.

    It takes ``BaseDQN``'s arguments too; those named below only have other defaults.

    :param n_members: size of the ensemble
    :param prior_scale: weight of each member's frozen random network p_k
    :param prior_l2: each member's loss gains prior_l2 |weights - its initial weights|^2
    :param mask_prob: chance that a member learns from a transition
    :param reward_noise: standard deviation of the noise that each member sees on each reward
    """

    FAMILY = "BootstrappedDQN"

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        n_members: int = 20,
        prior_scale: float = 5.0,
        prior_l2: float = 0.0,
        mask_prob: float = 1.0,
        reward_noise: float = 0.0,
        *,
        learning_rate: float | Schedule = 1e-3,
        batch_size: int = 128,
        gamma: float = 0.99,
        n_steps: int = 1,
        exploration_final_eps: float = 0.0,
        double_q: bool = False,
        advantage_coef: float = 0.0,
        recent_fraction: float = 0.0,
        distinct_fraction: float = 1.0,
        **kwargs: Any,
    ) -> None:
        self.n_members, self.prior_scale, self.prior_l2 = n_members, prior_scale, prior_l2
        self.mask_prob, self.reward_noise = mask_prob, reward_noise
        self.turns_taken = 0
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            batch_size=batch_size,
            gamma=gamma,
            n_steps=n_steps,
            exploration_final_eps=exploration_final_eps,
            double_q=double_q,
            advantage_coef=advantage_coef,
            recent_fraction=recent_fraction,
            distinct_fraction=distinct_fraction,
            **kwargs,
        )

    def member_q_values(self, observation: Any) -> np.ndarray:
        """Every member's Q for one observation or a batch: (..., members, actions)."""
        return self._inspect(self.q_net.member_values, observation)

    def q_spread(self, observation: Any) -> np.ndarray:
        """The standard deviation of Q over the members: (..., actions)."""
        return self.member_q_values(observation).std(axis=-2)

    def dump_logs(self) -> None:
        if self.warmed_up:
            values = self.learner.values(self._recent_observations())
            self.logger.record("exploration/q_spread", values.std(1).mean().item())
        super().dump_logs()

    def _check_settings(self) -> None:
        super()._check_settings()
        check_integer("n_members", self.n_members, 1, MAX_MEMBERS)
        for name in ("prior_scale", "prior_l2", "reward_noise"):
            check_number(name, getattr(self, name), 0)
        check_number("mask_prob", check_positive("mask_prob", self.mask_prob), 0, 1)

    def _policy_defaults(self) -> dict[str, Any]:
        defaults: dict[str, Any] = {"net_arch": list(NET_ARCH), "activation_fn": LeakyReLU}
        if "optimizer_class" not in self.policy_kwargs:
            defaults["optimizer_kwargs"] = dict(ADAM_SETTINGS)
        return defaults

    def _policy_settings(self) -> dict[str, Any]:
        return super()._policy_settings() | {"n_members": self.n_members, "prior_scale": self.prior_scale}

    def _buffer_settings(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("n_members", "mask_prob", "reward_noise")}
        return super()._buffer_settings() | own

    def _setup_model(self) -> None:
        super()._setup_model()
        initial = self.q_net.trained_parameters() if self.prior_l2 else []
        self.initial_weights = nn.ParameterList(p.detach().clone() for p in initial).requires_grad_(False)
        self.active_members = np.arange(self.n_envs) % self.n_members

    def _action_scores(self, observations: ObservationBatch) -> np.ndarray:
        values = self.learner.values(observations)
        return values[np.arange(len(values)), self.active_members]

    def _start_episodes(self, envs: np.ndarray) -> None:
        # Taking turns gives each member the longest time to learn from its last episode before its next.
        self.active_members[envs] = (self.turns_taken + np.arange(len(envs))) % self.n_members
        self.turns_taken += len(envs)

    def _returns(self, windows: Windows) -> np.ndarray:
        returns, noise = super()._returns(windows), self.replay_buffer.noise
        if noise is None:
            return returns
        by_step = noise.reshape(-1, self.n_members)[windows.indices]
        return returns + np.einsum("bnk,bn->bk", by_step, windows.weights)

    def _anchors(self) -> tuple[Any, float]:
        return self.initial_weights, self.prior_l2

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "active_members"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        modules, tensors = super()._get_torch_save_params()
        return [*modules, "initial_weights"], tensors
