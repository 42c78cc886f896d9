"""Bootstrapped ensembles with random priors (Osband et al. 2016, 2018, 2019)."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from gym_hardexplore.checks import check_flag, check_integer, check_number, check_positive
from sb3_ext.agents.settings import auto, usual_defaults
from sb3_ext.agents.task_value import TaskValueCore
from sb3_ext.agents.trackers.episodes import Episodes
from sb3_ext.agents.validation import check_idle
from sb3_ext.buffers import Windows
from sb3_ext.networks.layers import LeakyReLU
from sb3_ext.observations import ObservationBatch
from sb3_ext.values.reward_scale import PriorScale

MAX_MEMBERS = 1000
NET_ARCH = [32, 32]
# Without momentum, Adam can skip the weights of inputs that are zero (see adam_step). With this eps its
# steps shrink as the errors do; the target's max would add any jitter up into false optimism.
ADAM_SETTINGS = {"betas": (0.0, 0.999), "eps": 5e-4}
# How far V(s') may lie beyond what the rewards seen allow, in units. The priors' optimism lives there.
MARGIN = 3.0
# So few numbers mostly mean a control task, whose steps are so short that one action matters little.
MAX_SHORT_OBSERVATION = 16
SHORT_OBSERVATION_DEFAULTS = {"n_members": 10, "train_freq": 2, "recent_fraction": 0.0}
SHORT_OBSERVATION_ADAM = {"eps": 1e-4}
# One episode in this many makes ``forced_tries``.
SURVEY_INTERVAL = 3

UNBOUNDED_DEFAULTS = {
    "prior_scale": 5.0,
    "batch_size": 128,
    "n_steps": 1,
    "advantage_coef": 0.0,
    "recent_fraction": 0.0,
    "distinct_fraction": 1.0,
    "loop_penalty": 0.0,
    "average_rewards": False,
    "double_q": False,
}


def _is_short(space: spaces.Space) -> bool:
    return spaces.flatdim(space) <= MAX_SHORT_OBSERVATION


@dataclass(eq=False, repr=False)
class BootstrappedDQN(TaskValueCore):
    """An ensemble Q_k = f_k + prior_scale p_k, whose members take turns to act for an episode.

    ``TaskValueCore`` and ``DQNSettings`` describe the other arguments. The defaults differ from the
    published agent's for these reasons:

    - The target's max feeds on its own errors wherever states share features. So there is LayerNorm,
      and V(s') is clipped to within 3 units of what the rewards seen allow.
    - A prior must be as large as the values at stake, so values are in units of the largest reward.
    - Small rewards must not outweigh the hope of an unseen one. So while new state-action pairs still turn
      up, a unit is at least 25 ordinary steps' rewards. Until an ending has paid more than any other step,
      it is also at least 1, or 15 if steps cost, though never over 150 of the largest reward.
    - Other members' failures would wipe out a member's optimism, so a run's trace stops at an action
      that the member would not take.
    - Where a step can be undone, a member would pace on the spot: hence ``loop_penalty`` and advantages.
    - A pair seen once would wait long for each update, so half of the replay is even over distinct pairs.
    - With plain ReLUs some states switch off every unit and keep their error, so ours (32-32) are leaky.
    - Adam has no momentum and a large ``eps``, so that its steps are sparse and shrink with the errors.
    - There is no mask, which in a deterministic task only hides a rare step from some members.

    :param n_members: size of the ensemble
    :param prior_scale: weight of each member's frozen random network p_k, whose outputs are about 0.4 units
    :param prior_l2: each member's loss gains prior_l2 |weights - its initial weights|^2
    :param mask_prob: chance that a member learns from a transition
    :param reward_noise: standard deviation of the noise that each member sees on each reward
    :param bounded: False is the first release's learner, whose values can diverge, with all its defaults
    :param average_rewards: where one transition has paid different rewards, each member learns from their
        mean plus its own multiple of their standard error. Otherwise lucky draws set the unit and the best
        episodes, and drown a distant reward
    :param train_freq: 2 if an observation has at most 16 numbers. There are then 10 members, and
        ``recent_fraction`` is 0
    :param double_q: it applies only once new state-action pairs have stopped turning up
    :param advantage_coef: on longer observations, half of it applies until some episode has repeated a step
    :param loop_cost: it applies only once some episode has done better than another
    """

    FAMILY = "BootstrappedDQN"
    SWITCH = "bounded"

    n_members: int = auto(20)
    prior_scale: float = auto(2.0)
    prior_l2: float = 0.0
    mask_prob: float = 1.0
    reward_noise: float = 0.0
    _: KW_ONLY
    bounded: bool = True
    average_rewards: bool = auto(True)
    learning_rate: float | Schedule = 1e-3
    batch_size: int = auto(64)
    gamma: float = 0.99
    train_freq: Any = auto(1)
    n_steps: int = auto(8)
    target_update_interval: int = auto(8)
    exploration_final_eps: float = 0.0
    double_q: bool = auto(True)
    advantage_coef: float = auto(0.8)
    loss: str = auto("mse")
    recent_fraction: float = auto(0.25)
    distinct_fraction: float = auto(0.5)
    input_scale: float | None = auto(1.0)
    loop_penalty: float = auto(0.4)
    trace: float = auto(0.9)
    cut_trace: float = auto(0.0)

    def __post_init__(self) -> None:
        self.reward_scale: PriorScale
        self.turns_taken = 0
        super().__post_init__()

    def _suited_defaults(self) -> dict[str, Any]:
        if not self.bounded:
            return usual_defaults(TaskValueCore) | UNBOUNDED_DEFAULTS
        is_short = self._is_new and self.env is not None and _is_short(self.env.observation_space)
        return SHORT_OBSERVATION_DEFAULTS if is_short else {}

    def member_q_values(self, observation: Any) -> np.ndarray:
        """Every member's Q for one observation or a batch: (..., members, actions)."""
        return self._as_returns(self._inspect(self.policy.greedy_net.member_values, observation))

    def q_spread(self, observation: Any) -> np.ndarray:
        """The standard deviation of Q over the members: (..., actions)."""
        return self.member_q_values(observation).std(axis=-2)

    def dump_logs(self) -> None:
        if self.warmed_up:
            values = self._as_returns(self.learner.values(self._recent_observations()))
            self.logger.record("exploration/q_spread", values.std(1).mean().item())
        super().dump_logs()

    def _check_settings(self) -> None:
        super()._check_settings()
        check_integer("n_members", self.n_members, 1, MAX_MEMBERS)
        for name in ("prior_scale", "prior_l2", "reward_noise", "loop_penalty"):
            check_number(name, getattr(self, name), 0)
        check_number("mask_prob", check_positive("mask_prob", self.mask_prob), 0, 1)
        self.average_rewards = check_flag("average_rewards", self.average_rewards)
        if not self.bounded:
            check_idle(self, ["average_rewards"], UNBOUNDED_DEFAULTS, "bounded=True")

    def _policy_defaults(self) -> dict[str, Any]:
        layers: dict[str, Any] = {"net_arch": [50, 50]}
        adam = ADAM_SETTINGS | {"eps": 2e-4}
        if self.bounded and self._is_new:  # a file holds its own
            layers = {"net_arch": list(NET_ARCH), "layer_norm": True, "smoothed": True}
            is_short = self.env is not None and _is_short(self.observation_space)
            adam = ADAM_SETTINGS | (SHORT_OBSERVATION_ADAM if is_short else {})
        own = {} if "optimizer_class" in self.policy_kwargs else {"optimizer_kwargs": adam}
        return layers | own | {"activation_fn": LeakyReLU}

    def _policy_settings(self) -> dict[str, Any]:
        return super()._policy_settings() | {"n_members": self.n_members, "prior_scale": self.prior_scale}

    def _buffer_settings(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("n_members", "mask_prob", "reward_noise")}
        return super()._buffer_settings() | own

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.bounded:  # LayerNorm would make f's own start as large as a prior
            self.q_net.scale_output(0.1)
            self.q_net_target.scale_output(0.1)
            self.policy.restart_smoothing()
        initial = self.q_net.trained_parameters() if self.prior_l2 else []
        self.initial_weights = nn.ParameterList(p.detach().clone() for p in initial).requires_grad_(False)
        self._has_short_observations = _is_short(self.observation_space)
        self.active_members = np.arange(self.n_envs) % self.n_members

    def _update(self, batch_size: int) -> float:
        if not self.bounded:
            return super()._update(batch_size)
        scale, buffer = self.reward_scale, self.replay_buffer
        if self.discovery.has_dried_up and scale.is_searching and math.isfinite(scale.smallest):
            latest = buffer.newest(self.recent_steps)
            scale.end_search(
                buffer.rewards.take(latest), buffer.terminations(latest), self.gamma, self.centre_rewards
            )
        self._catch_up()
        return self._update_task(batch_size, self.distinct_fraction)

    def _make_reward_scale(self) -> PriorScale:
        return PriorScale()

    def _make_episodes(self) -> Episodes:
        return Episodes(self.replay_buffer, self.average_rewards)

    def _stored_rewards(self) -> np.ndarray:
        self._catch_up()
        averages = self._episodes.averages
        if bool(averages) != self.average_rewards or (averages and averages.is_outdated()):
            self._episodes = self._make_episodes()
            self._catch_up()
        return self._episodes.rewards

    def _value_bounds(self) -> tuple[float, float]:
        low, high = self.reward_scale.bounds
        return low - MARGIN, max(high, MARGIN)

    def _loop_cost(self) -> float:
        # Nearly every step of a search lies on a loop, so this would keep optimism from travelling far.
        return self.loop_cost if len(self._episodes.best) else 0.0

    def _advantage_coef(self) -> float:
        # Where a step can be undone, actions differ by only 1 - gamma. Elsewhere wide gaps slow a search.
        are_gaps_small = self.discovery.has_repeats or self._has_short_observations
        return self.advantage_coef if are_gaps_small else self.advantage_coef / 2

    def _double_q(self) -> bool:
        # The max's optimism keeps a search going, but afterwards it would prop up loops that pay nothing.
        return self.double_q and not self.reward_scale.is_searching

    def _surveys(self, env: int) -> bool:
        return self.turns_taken % SURVEY_INTERVAL == 0

    def _action_scores(self, observations: ObservationBatch) -> np.ndarray:
        values = self.learner.values(observations)
        return self._without_loops(
            values[np.arange(len(values)), self.active_members], self._plain(observations)
        )

    def _start_episodes(self, envs: np.ndarray) -> None:
        super()._start_episodes(envs)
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
        return [*super()._excluded_save_params(), "active_members", "_has_short_observations"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        modules, tensors = super()._get_torch_save_params()
        return [*modules, "initial_weights"], tensors
