"""Least-squares value iteration, exploring by epsilon-greedy (LSVI) or by randomised values (RLSVI)."""

import copy
import math
import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv

from gym_hardexplore.checks import check_integer, check_number, check_positive
from sb3_ext.classic.base import ClassicAgent
from sb3_ext.classic.experience import Backup, Experience, LinearExperience, TabularExperience

Features = Callable[[np.ndarray], np.ndarray]


def least_squares_value_iteration(data: Experience, fit: Backup, horizon: int, gamma: float) -> np.ndarray:
    """The slides' Algorithm 3: from Q = 0, fit Q to r + gamma max_a' Q(s', a'), ``horizon`` times."""
    theta = fit(np.zeros(len(data.states)))
    for _ in range(horizon - 1):
        theta = fit(gamma * data.state_values(theta))
    return theta


class _LeastSquaresAgent(ClassicAgent):
    """Fits a value function to all its data before each episode, and follows it to the episode's end.

    :param features: maps an observation to an array (actions, d), for Q(s, a) = features(s)[a] . theta;
        or such a function's name, as "module:function". None gives a table.
    :param noise_variance: v, the variance that the regression's targets are believed to have.
    :param prior_variance: lambda, in the prior N(prior_mean, lambda I). The ridge is v / lambda.
    :param prior_mean: the prior mean of every entry of theta.
    :param gamma: the discount.
    :param horizon: the number of backups. None means the length of the longest episode so far.
    :param max_states: the agent stops with an error rather than store more distinct observations.
    """

    epsilon = 0.0
    _randomised = False
    statistics: Experience
    _acting: np.ndarray | None  # the theta that this episode follows
    _estimate: np.ndarray | None  # the theta without noise, fitted on demand

    def __init__(
        self,
        env: GymEnv | str | None,
        *,
        features: Features | str | None = None,
        noise_variance: float = 1e-4,
        prior_variance: float = 1.0,
        prior_mean: float = 0.0,
        gamma: float = 0.99,
        horizon: int | None = None,
        max_states: int = 25_000,
        **kwargs: Any,
    ) -> None:
        self.features = features
        self.noise_variance = check_positive("noise_variance", noise_variance)
        self.prior_variance = check_positive("prior_variance", prior_variance)
        self.prior_mean = check_number("prior_mean", prior_mean)
        self.gamma = check_number("gamma", gamma, 0, 1)
        self.horizon = None if horizon is None else check_integer("horizon", horizon, 1)
        self.max_states = check_integer("max_states", max_states, 1)
        super().__init__(env, **kwargs)

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if callable(self.features):
            named = self.features if hasattr(self.features, "__qualname__") else type(self.features)
            settings["features"] = f"{named.__module__}:{named.__qualname__}"
        return settings

    def q_values(self, observation: np.ndarray) -> np.ndarray:
        """The estimate of Q(s, .) from all data so far, with no noise: one observation to (actions,)."""
        if self._estimate is None:
            self._estimate = self._plan(False, self._predict_rng)
        observation = np.array(observation, self.observation_space.dtype)
        return self.statistics.action_values(self._estimate, observation).copy()

    def action_probabilities(self, observation: np.ndarray) -> np.ndarray:
        """The policy of the latest episode: one observation to (actions,). Ties share their probability."""
        best = self._best_actions(np.array(observation, self.observation_space.dtype))
        probabilities = np.full(self._n_actions, self.epsilon / self._n_actions)
        probabilities[best] += (1 - self.epsilon) / len(best)
        return probabilities

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        super().set_parameters(*args, **kwargs)
        self._acting = self._estimate = None

    def _setup_model(self) -> None:
        if self.features is None:
            self.statistics = TabularExperience(self._n_actions, self.max_states)
        else:
            space = copy.deepcopy(self.observation_space)
            space.seed(0)
            features, example = _resolve(self.features), np.asarray(space.sample())
            self.statistics = LinearExperience(self._n_actions, self.max_states, features, example)
        self._acting = self._estimate = None
        self._episode_steps = 0

    def _check_overrides(self, saved: dict[str, Any]) -> None:
        if (self.features is None) != (saved["features"] is None):
            raise ValueError("load() cannot switch an agent between a table and features")

    def _plan(self, randomised: bool, rng: np.random.Generator) -> np.ndarray:
        data, noise = self.statistics, math.sqrt(self.noise_variance) if randomised else 0.0
        fit = data.regression(self.noise_variance / self.prior_variance, self.prior_mean, noise, rng)
        theta = least_squares_value_iteration(
            data, fit, self.horizon or int(data.longest_episode), self.gamma
        )
        if not np.isfinite(theta).all():
            raise ValueError("value iteration diverged on these features: lower gamma or horizon")
        return theta

    def _start_episode(self) -> None:
        self._acting, self._episode_steps = self._plan(self._randomised, self._rng), 0

    def _best_actions(self, observation: np.ndarray) -> list[int]:
        if self._acting is None:
            self._acting = self._plan(self._randomised, self._predict_rng)
        values = self.statistics.action_values(self._acting, observation).tolist()
        best = max(values)
        return [action for action, value in enumerate(values) if value == best]

    def _explore(self, observation: np.ndarray, rng: np.random.Generator) -> int:
        if self.epsilon and rng.random() < self.epsilon:
            return int(rng.integers(self._n_actions))
        best = self._best_actions(observation)
        return best[0] if len(best) == 1 else best[rng.integers(len(best))]

    def _exploit(self, observation: np.ndarray) -> int:
        return int(self.q_values(observation).argmax())

    def _update(
        self, observation: np.ndarray, action: int, reward: float, next_observation: np.ndarray | None
    ) -> None:
        self.statistics.add(observation, action, reward, next_observation)
        self._estimate = None
        self._episode_steps += 1
        if self._episode_steps > int(self.statistics.longest_episode):
            self.statistics.longest_episode[...] = self._episode_steps


class LSVI(_LeastSquaresAgent):
    """Greedy on the least-squares values, but for a random action with probability ``epsilon``."""

    def __init__(self, env: GymEnv | str | None, *, epsilon: float = 0.1, **kwargs: Any) -> None:
        self.epsilon = check_number("epsilon", epsilon, 0, 1)
        super().__init__(env, **kwargs)


class RLSVI(_LeastSquaresAgent):
    """Greedy on values fitted to rewards plus N(0, v) and a prior sample, both redrawn for each episode."""

    _randomised = True

    @staticmethod
    def theory_settings(horizon: int, beta: float = 3.0) -> dict[str, Any]:
        """The settings of the regret bound: v = 3 H^2, v / lambda = beta >= 3, mean H, no discount."""
        variance = 3.0 * check_integer("horizon", horizon, 1) ** 2
        return {
            "noise_variance": variance,
            "prior_variance": variance / check_number("beta", beta, 3),
            "prior_mean": float(horizon),
            "gamma": 1.0,
            "horizon": horizon,
        }


def _resolve(features: Features | str) -> Features:
    try:
        function = pkgutil.resolve_name(features) if isinstance(features, str) else features
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import features={features!r}: {error}") from None
    if not callable(function):
        raise ValueError(f"features must be a function or its name as 'module:function', got {features!r}")
    return function
