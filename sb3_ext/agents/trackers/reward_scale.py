"""The task's rewards, centred and in units of the largest, so that one setting suits any task."""

import math
from typing import Any

import numpy as np
from torch import nn

# For an ensemble, a unit is at least this many ordinary steps' rewards, since those add up.
ORDINARY_STEPS = 25
# Until it has reached a goal, it is also at least this. Where steps cost, the priors must outweigh that.
HOPED_REWARD, HOPED_REWARD_WITH_COSTS = 1.0, 15.0


def centred(rewards: Any, ended: Any, base: float, gamma: float) -> Any:
    """r - base, where an ending also gives up the ``base`` of every step that would have followed.

    Every policy's value falls by base / (1 - gamma), so the best one is the same. With a base of -1,
    "-1 a step until the goal" becomes one reward at the goal.
    """
    return rewards - base - ended * (base * gamma / (1 - gamma)) if base else rewards


def value_bounds(going: list[float], ending: list[float], gamma: float) -> tuple[float, float]:
    """The least and the most that a state can be worth, given the rewards of steps that go on or end."""
    if gamma == 1:
        return -math.inf, math.inf
    low = min([0, *going]) / (1 - gamma) + min([0, *ending])
    return low, max([0, *going]) / (1 - gamma) + max([0, *ending])


class RewardScale(nn.Module):
    """Follows the rewards seen. A value v of the network means ``unit`` v + ``offset`` in rewards.

    :ivar unit: the largest centred reward's size, which is 0 until there is anything to learn
    """

    def __init__(self) -> None:
        super().__init__()
        self.base = self.unit = self.offset = 0.0
        self.bounds = 0.0, 0.0
        self._gamma = 0.0
        self._extremes: list[list[float]] = [[], []]  # of steps that go on, and of endings

    def start(self, rewards: np.ndarray, centre: bool) -> None:
        """Take in the warm-up's rewards."""
        self.base = np.sort(rewards).item(len(rewards) // 2) if centre else 0.0

    def note(self, reward: float, ended: bool) -> None:
        extremes = self._extremes[ended]
        if not (extremes and extremes[0] <= reward <= extremes[1]):
            extremes[:] = min([reward, *extremes]), max([reward, *extremes])
            self._gamma = math.nan

    def note_all(self, rewards: np.ndarray, ended: np.ndarray) -> None:
        for is_ending in (False, True):
            if len(own := rewards[ended == is_ending]):
                self.note(own.min().item(), is_ending)
                self.note(own.max().item(), is_ending)

    def settle(self, gamma: float) -> float:
        """Take in what was noted. Returns the factor by which values must change to keep their meaning."""
        if gamma == self._gamma:
            return 1.0
        self._gamma, before = gamma, self.unit
        self.base = base = self.base if gamma < 1 else 0.0
        going, ending = ([centred(r, ended, base, gamma) for r in self._extremes[ended]] for ended in (0, 1))
        self.unit = max(map(abs, [self._least_unit(), *going, *ending]))
        self.offset = base and base / (1 - gamma)
        if not self.unit:
            return 1.0
        low, high = value_bounds(going, ending, gamma)
        self.bounds = low / self.unit, high / self.unit
        return before / self.unit if before else 1.0

    def scaled(self, rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
        return (centred(rewards.astype(float), ended, self.base, self._gamma) / self.unit).astype(np.float32)

    def _least_unit(self) -> float:
        return 0.0

    def get_extra_state(self) -> dict[str, Any]:
        return {"base": self.base, "gamma": self._gamma, "extremes": [list(part) for part in self._extremes]}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.base, self._extremes = state["base"], [list(part) for part in state["extremes"]]
        self._gamma = math.nan
        self.settle(state["gamma"])


class PriorScale(RewardScale):
    """The units of an ensemble. They size its priors, so they must also allow for rewards not yet seen."""

    _ordinary = 0.0

    def start(self, rewards: np.ndarray, centre: bool) -> None:
        super().start(rewards, centre)
        self._ordinary = np.median(abs(rewards - self.base)).item()

    def _least_unit(self) -> float:
        going, ending = self._extremes
        hoped = HOPED_REWARD_WITH_COSTS if min([0, *going]) < 0 else HOPED_REWARD
        # An ordinary reward that happens to fall on the last step is no goal.
        has_reached_goal = max([0, *ending]) > max([0, *going])
        return max(ORDINARY_STEPS * self._ordinary, 0 if has_reached_goal else hoped)

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"ordinary": self._ordinary}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._ordinary = state["ordinary"]
        super().set_extra_state(state)
