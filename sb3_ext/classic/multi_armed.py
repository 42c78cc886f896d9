"""UCB and Thompson sampling for independent arms. Both ignore the observation."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv

from gym_hardexplore.checks import check_number
from sb3_ext.classic.base import ClassicAgent, Statistics


def confidence_width(pulls: np.ndarray, beta: float) -> np.ndarray:
    """sqrt(beta ln t / n_a), where n_a > 0 counts arm a's pulls and t is the coming round. (arms,)."""
    return np.sqrt(beta * math.log(pulls.sum() + 1) / pulls)


class ArmStatistics(Statistics):
    """Each arm's number of pulls and empirical mean, both of shape (arms,)."""

    def __init__(self, arms: int) -> None:
        self.pulls = np.zeros(arms, np.int64)
        self.means = np.zeros(arms)

    def add(self, arm: int, reward: float) -> None:
        self.pulls[arm] += 1
        self.means[arm] += (reward - self.means[arm]) / self.pulls[arm]


class _MultiArmedAgent(ClassicAgent):
    """Pulls each arm once, and from then on the arm with the best score."""

    @abstractmethod
    def _scores(self, rng: np.random.Generator) -> np.ndarray: ...

    def _setup_model(self) -> None:
        self.statistics = ArmStatistics(self._n_actions)

    def _explore(self, observation: np.ndarray, rng: np.random.Generator) -> int:
        pulls = self.statistics.pulls
        return int(self._scores(rng).argmax() if pulls.all() else pulls.argmin())

    def _exploit(self, observation: np.ndarray) -> int:
        return int(np.where(self.statistics.pulls > 0, self.statistics.means, -np.inf).argmax())

    def _update(
        self, observation: np.ndarray, action: int, reward: float, next_observation: np.ndarray | None
    ) -> None:
        self.statistics.add(action, reward)


class UCB(_MultiArmedAgent):
    """Pull argmax of mean_a + sqrt(beta ln t / n_a).

    :param beta: 2 suits rewards of unit variance; scale it with the variance. 0 is greedy.
    """

    def __init__(self, env: GymEnv | str | None, *, beta: float = 2.0, **kwargs: Any) -> None:
        self.beta = check_number("beta", beta, 0)
        super().__init__(env, **kwargs)

    def _scores(self, rng: np.random.Generator) -> np.ndarray:
        return self.statistics.means + confidence_width(self.statistics.pulls, self.beta)


class Thompson(_MultiArmedAgent):
    """Pull argmax of a sample from N(mean_a, beta ln t / n_a).

    :param beta: 3 is the slides' value; scale it with the rewards' variance. 0 is greedy.
    """

    def __init__(self, env: GymEnv | str | None, *, beta: float = 3.0, **kwargs: Any) -> None:
        self.beta = check_number("beta", beta, 0)
        super().__init__(env, **kwargs)

    def _scores(self, rng: np.random.Generator) -> np.ndarray:
        width = confidence_width(self.statistics.pulls, self.beta)
        return self.statistics.means + width * rng.standard_normal(self._n_actions)
