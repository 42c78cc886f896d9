"""Environments with numbered states and a known model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import gymnasium as gym
import numpy as np


@dataclass(frozen=True, eq=False)
class TabularModel:
    """The dynamics of S states and A actions, where an action has at most M outcomes."""

    next_states: np.ndarray  # (S, A, M) integers; -1 means that the episode terminates
    probabilities: np.ndarray  # (S, A, M), summing to 1 over M
    rewards: np.ndarray  # (S, A), expected
    start: np.ndarray  # (S,), the distribution of the first state
    horizon: int

    def backup(self, values: np.ndarray) -> np.ndarray:
        """Q(s, a) = r(s, a) + sum over s' of P(s' | s, a) V(s'): (S,) to (S, A)."""
        values = np.append(values, 0.0)  # the next state -1 is the end of the episode
        return self.rewards + (self.probabilities * values[self.next_states]).sum(axis=2)


class FiniteEnv(gym.Env, ABC):
    """An environment whose states have the ids 0 to ``n_states - 1``, given in ``info["state_id"]``."""

    n_states: int
    horizon: int
    goal_id: int  # where a picture marks the goal, and a shortest path leads
    ends_at_goal = False  # if so, no action is ever taken there

    @abstractmethod
    def observation_of(self, state_id: int) -> np.ndarray:
        """What the agent observes in that state, as a fresh array."""

    @abstractmethod
    def model(self) -> TabularModel:
        """The transition and reward tables."""

    @cached_property
    def optimal_return(self) -> float:
        """The best expected return of an episode, by backward induction unless a subclass assigns it."""
        model = self.model()
        values = np.zeros(self.n_states)
        for _ in range(model.horizon):
            values = model.backup(values).max(axis=1)
        return float(model.start @ values)


def deterministic_model(
    next_states: np.ndarray, rewards: np.ndarray, start: int, horizon: int
) -> TabularModel:
    """The model in which each action has one outcome. Both tables are (S, A)."""
    distribution = np.zeros(len(next_states))
    distribution[start] = 1.0
    return TabularModel(
        next_states[..., None], np.ones((*next_states.shape, 1)), rewards, distribution, horizon
    )
