"""The task's rewards, centred and scaled, outliers aside, so that one setting suits any task."""

import math
from typing import Any, ClassVar

import numpy as np

from sb3_ext.compiled.jit import kernel
from sb3_ext.storage.parts import Saved

# A reward counts towards the unit only up to this many times what is at stake.
MAX_RATIO = 4
# If there is a larger one, far values are held on a logarithmic scale. An ordinary one must never be among
# them, so that starts past what the stakes add up to in this many steps at most, and past this many units.
LONGEST_SUM, LEAST_LINEAR_RANGE = 1000, 5.0
# A unit is at least this many of the best step that goes on, or a network would be slow to reach their sum.
LEAST_STEPS = 4
# An ensemble's unit is at least this many ordinary steps' rewards, since those add up.
ORDINARY_STEPS = 25
# Until it has reached a goal, it is also at least this. Where steps cost, the priors must outweigh that.
HOPED_REWARD, HOPED_REWARD_WITH_COSTS = 1.0, 15.0
# But it hopes for no more than this many of the largest reward seen, in case the task's units are tiny.
MOST_HOPED_STEPS = 150


@kernel
def centred(reward: float, ended: bool, base: float, gamma: float) -> float:
    """r - base, where an ending also gives up the ``base`` of every step that would have followed.

    Every policy's value falls by base / (1 - gamma), so the best one is the same. With a base of -1,
    "-1 a step until the goal" becomes one reward at the goal.
    """
    return reward - base - ended * (base * gamma / (1 - gamma)) if base else reward


def centre_of(rewards: np.ndarray, ended: np.ndarray, gamma: float) -> float:
    """The base at which the warm-up's usual reward, until its episodes ended, is worth nothing.

    Where every step pays the same wage, it is that wage, so that lasting for ever is worth nothing.
    """
    going = np.sort(rewards[~ended])
    if not len(going) or gamma == 1:
        return 0.0
    usual = going.item(len(going) // 2)
    if going[0] == going[-1] > 0:
        return usual
    return usual * ((1 - gamma) / (1 - gamma * (1 - ended.mean().item())))


def value_bounds(going: list[float], ending: list[float], gamma: float) -> tuple[float, float]:
    """The least and the most that a state can be worth, given the rewards of steps that go on or end."""
    if gamma == 1:
        return -math.inf, math.inf
    low = min([0, *going]) / (1 - gamma) + min([0, *ending])
    return low, max([0, *going]) / (1 - gamma) + max([0, *ending])


class RewardScale(Saved):
    """Follows the rewards seen. A value v means ``unit`` v + ``offset`` in rewards.

    :ivar unit: the largest centred reward's size, but for one that would make all others vanish: a
        ruinous loss, or a rare jackpot. It is 0 until there is anything to learn
    :ivar stakes: the size of reward that has proved to be no outlier, and any that is on probation
    :ivar linear_range: as ``targets.expanded`` takes it. An end is finite only if there is such a reward
    """

    SAVED: ClassVar[tuple[str, ...]] = (
        "base",
        "typical",
        "smallest",
        "stakes",
        "least_steps",
        "max_ratio",
        "longest_sum",
        "gamma",
        "extremes",
    )
    # A saved model keeps its own, since its network's outputs mean nothing without them.
    least_steps: float = LEAST_STEPS
    max_ratio: float = MAX_RATIO
    longest_sum: float = LONGEST_SUM

    def __init__(self) -> None:
        self.base = self.unit = self.offset = self.typical = 0.0
        self.stakes = 0.0, 0.0
        self.linear_range, self.smallest = (-math.inf, math.inf), math.inf
        self.bounds = 0.0, 0.0
        self.gamma = 0.0  # that the unit was settled for, or NaN if it is due
        self.extremes: list[list[float]] = [[], []]  # of steps that go on, and of endings

    def start(self, rewards: np.ndarray, ended: np.ndarray, gamma: float, centre: bool) -> None:
        """Take in the warm-up's rewards."""
        self.typical = np.median(abs(rewards[~ended])).item() if not ended.all() else 0.0
        self.base, self.gamma = centre_of(rewards, ended, gamma) if centre else 0.0, math.nan

    def note(self, extremes: list[list[float]], smallest: float, stakes: tuple[float, float]) -> None:
        """Take in the least and the most that steps which go on, and which terminate, have paid."""
        for own, (least, most) in zip(self.extremes, extremes, strict=True):
            if least <= most and not (own and own[0] <= least and most <= own[1]):
                own[:], self.gamma = (min([least, *own]), max([most, *own])), math.nan
        if smallest < self.smallest:
            self.smallest, self.gamma = smallest, math.nan
        if (stakes := (max(stakes[0], self.stakes[0]), stakes[1])) != self.stakes:
            self.stakes, self.gamma = stakes, math.nan

    def note_rewards(self, rewards: np.ndarray, ended: np.ndarray) -> bool:
        """``note`` for some rewards. Returns whether any was of a new size."""
        kinds = rewards[~ended].tolist(), rewards[ended].tolist()
        extremes = [[min(own, default=math.inf), max(own, default=-math.inf)] for own in kinds]
        self.note(extremes, math.inf, (abs(rewards).max(initial=0).item(), self.stakes[1]))
        return math.isnan(self.gamma)

    def settle(self, gamma: float) -> float:
        """Take in what was noted. Returns the factor by which values must change to keep their meaning."""
        if gamma == self.gamma:
            return 1.0
        self.gamma, before = gamma, self.unit
        self.base = base = self.base if gamma < 1 else 0.0
        self.offset = base and base / (1 - gamma)
        ceiling = self.max_ratio * (max(self.stakes) or math.inf)
        rewards = [*self.extremes[0], *self.extremes[1]]
        least, most = min(rewards, default=0.0), max(rewards, default=0.0)
        # A loss that exploring often meets may be one that the best policy never does.
        floor = -self.max_ratio * max(self.smallest, self.typical, min(most, ceiling))
        horizon = min(1 / (1 - gamma) if gamma < 1 else math.inf, self.longest_sum)
        reach = max(horizon / self.max_ratio, LEAST_LINEAR_RANGE)
        # Advantage learning puts an action that misses a jackpot far below zero.
        low = -reach if least < floor or most > ceiling else -math.inf
        self.linear_range = low, reach if most > ceiling else math.inf
        going, ending = ([min(max(reward, floor), ceiling) for reward in own] for own in self.extremes)
        sizes = [abs(reward) for own in self._centred(going, ending) for reward in own]
        self.unit = max([self._least_unit(going, ending), *sizes])
        if not self.unit:
            return 1.0
        low, high = value_bounds(*self._centred(*self.extremes), gamma)
        self.bounds = low / self.unit, high / self.unit
        return before / self.unit if before else 1.0

    def _centred(self, going: list[float], ending: list[float]) -> tuple[list[float], list[float]]:
        base, gamma = self.base, self.gamma
        return [centred(r, False, base, gamma) for r in going], [
            centred(r, True, base, gamma) for r in ending
        ]

    def _least_unit(self, going: list[float], ending: list[float]) -> float:
        best = max([self.base, *going])
        if self.linear_range[1] < math.inf:  # a jackpot does not come step after step
            best = min(best, max(self.stakes))
        return self.least_steps * (best - self.base)

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        super().load_state_dict(state)
        self.gamma = math.nan
        self.settle(state["gamma"])


class PriorScale(RewardScale):
    """The units of an ensemble. They size its priors, so they allow for rewards that it has yet to see."""

    SAVED = (*RewardScale.SAVED, "most_hoped_steps")
    most_hoped_steps: float = MOST_HOPED_STEPS

    def start(self, rewards: np.ndarray, ended: np.ndarray, gamma: float, centre: bool) -> None:
        super().start(rewards, ended, gamma, centre=False)

    def _least_unit(self, going: list[float], ending: list[float]) -> float:
        hoped = HOPED_REWARD_WITH_COSTS if min([0, *going]) < 0 else HOPED_REWARD
        largest = max([0, *map(abs, going)]) or max([0, *map(abs, ending)]) or math.inf
        # An ordinary reward that happens to fall on the last step is no goal.
        has_reached_goal = max([0, *ending]) > max([0, *going])
        hoped = 0 if has_reached_goal else min(hoped, self.most_hoped_steps * largest)
        return max(ORDINARY_STEPS * self.typical, hoped)
