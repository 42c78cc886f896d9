"""Agents for bandits whose mean reward is linear in each arm's context."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymEnv

from gym_hardexplore.checks import check_number, check_positive
from sb3_ext.classic.base import ClassicAgent
from sb3_ext.classic.regression import RidgeRegression


class ContextualAgent(ClassicAgent):
    """Reads an observation as one context for each arm: a matrix (arms, d), or that matrix flattened."""

    def _check_spaces(self) -> None:
        super()._check_spaces()
        space, arms = self.observation_space, self._n_actions
        shape = space.shape if isinstance(space, spaces.Box) else ()
        if not ((len(shape) == 1 and shape[0] % arms == 0) or (len(shape) == 2 and shape[0] == arms)):
            raise ValueError(
                f"{type(self).__name__} is a bandit agent and needs a context for each of the {arms} arms: "
                f"a Box of shape ({arms}, d) or ({arms} * d,), not a {type(space).__name__} of {space.shape}"
            )
        self._dimension = math.prod(shape) // arms

    def _contexts(self, observation: np.ndarray) -> np.ndarray:
        if not np.isfinite(observation).all():
            raise ValueError("an observation holds NaN or infinity")
        return observation.reshape(self._n_actions, self._dimension).astype(np.float64)


class _LinearAgent(ContextualAgent):
    """Regresses rewards on the contexts of the arms pulled. Ties go to the first arm."""

    statistics: RidgeRegression

    def _exploit(self, observation: np.ndarray) -> int:
        return int(np.argmax(self._contexts(observation) @ self.statistics.theta))

    def _update(
        self, observation: np.ndarray, action: int, reward: float, next_observation: np.ndarray | None
    ) -> None:
        self.statistics.add(self._contexts(observation)[action], reward)


class LinUCB(_LinearAgent):
    """Chen's Algorithm 1: pull argmax of theta.x + 2 sqrt(beta x' (X'X + ridge I)^-1 x).

    :param beta: the squared radius of the confidence ellipsoid. 0 is greedy.
    :param ridge: the regulariser lambda.
    """

    _fixed_settings = ("ridge",)

    def __init__(
        self, env: GymEnv | str | None, *, beta: float = 1.0, ridge: float = 1.0, **kwargs: Any
    ) -> None:
        self.beta = check_number("beta", beta, 0)
        self.ridge = check_positive("ridge", ridge)
        super().__init__(env, **kwargs)

    def _setup_model(self) -> None:
        self.statistics = RidgeRegression(self._dimension, self.ridge)

    def _explore(self, observation: np.ndarray, rng: np.random.Generator) -> int:
        contexts = self._contexts(observation)
        return int(np.argmax(contexts @ self.statistics.theta + self.statistics.width(contexts, self.beta)))


class PreProjection(LinUCB):
    """Chen's Algorithm 2: theta = (X'X + ridge I)^-1 X'(r + b), and pull argmax of theta.x.

    The bonus b is LinUCB's width when the arm was pulled. It only ever reaches arms that were tried,
    which is why this agent can have linear regret (Theorem 4.1.1). The arguments are LinUCB's.
    """

    def _explore(self, observation: np.ndarray, rng: np.random.Generator) -> int:
        return self._exploit(observation)

    def _update(
        self, observation: np.ndarray, action: int, reward: float, next_observation: np.ndarray | None
    ) -> None:
        context = self._contexts(observation)[action]
        self.statistics.add(context, reward + float(self.statistics.width(context, self.beta)))


class LinearThompson(_LinearAgent):
    """Pull argmax of theta.x, for a new theta from the posterior at every step.

    :param noise_variance: the variance v that rewards are believed to have.
    :param prior_variance: lambda, in the prior N(0, lambda I) on theta.
    """

    _fixed_settings = ("noise_variance", "prior_variance")

    def __init__(
        self,
        env: GymEnv | str | None,
        *,
        noise_variance: float = 1.0,
        prior_variance: float = 1.0,
        **kwargs: Any,
    ) -> None:
        self.noise_variance = check_positive("noise_variance", noise_variance)
        self.prior_variance = check_positive("prior_variance", prior_variance)
        super().__init__(env, **kwargs)

    def _setup_model(self) -> None:
        self.statistics = RidgeRegression(self._dimension, self.noise_variance / self.prior_variance)

    def _explore(self, observation: np.ndarray, rng: np.random.Generator) -> int:
        return int(np.argmax(self._contexts(observation) @ self.statistics.sample(self.noise_variance, rng)))
