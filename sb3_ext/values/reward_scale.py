"""The task's rewards, centred and in units of the largest, so that one setting suits any task."""

import math
from typing import Any, ClassVar

import numpy as np

from sb3_ext.compiled.jit import kernel
from sb3_ext.parts import Saved

# A loss counts towards the unit only up to this many times the rewards that are at stake.
MAX_LOSS_RATIO = 10
# If there is a larger one, values below this many units are held on a logarithmic scale.
LINEAR_RANGE = 5.0
# A unit is at least this many of the best step that goes on, or a network would be slow to reach their sum.
LEAST_STEPS = 4
# While an ensemble searches, a unit is at least this many ordinary steps' rewards, since those add up.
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

    :ivar unit: the largest centred reward's size, but for a loss that would make all others vanish. It is 0
        until there is anything to learn
    :ivar linear_range: as ``targets.expanded`` takes it. It is finite only if there is such a loss
    """

    SAVED: ClassVar[tuple[str, ...]] = ("base", "typical", "smallest", "least_steps", "gamma", "extremes")
    least_steps: float = LEAST_STEPS

    def __init__(self) -> None:
        self.base = self.unit = self.offset = self.typical = 0.0
        self.linear_range = self.smallest = math.inf
        self.bounds = 0.0, 0.0
        self.gamma = 0.0  # that the unit was settled for, or NaN if it is due
        self.extremes: list[list[float]] = [[], []]  # of steps that go on, and of endings

    @property
    def pays_on_the_way(self) -> bool:
        """Whether a step that did not end its episode has paid more than the base, so that a loop might."""
        return any(reward > self.base for reward in self.extremes[0])

    def start(self, rewards: np.ndarray, ended: np.ndarray, gamma: float, centre: bool) -> None:
        """Take in the warm-up's rewards."""
        self.typical = np.median(abs(rewards[~ended])).item() if not ended.all() else 0.0
        self.base, self.gamma = centre_of(rewards, ended, gamma) if centre else 0.0, math.nan

    def note(self, extremes: list[list[float]], smallest: float) -> None:
        """Take in the least and the most that steps which go on, and which terminate, have paid."""
        for own, (least, most) in zip(self.extremes, extremes, strict=True):
            if least <= most and not (own and own[0] <= least and most <= own[1]):
                own[:], self.gamma = (min([least, *own]), max([most, *own])), math.nan
        if smallest < self.smallest:
            self.smallest, self.gamma = smallest, math.nan

    def note_rewards(self, rewards: np.ndarray, ended: np.ndarray) -> bool:
        """``note`` for some rewards. Returns whether any was of a new size."""
        kinds = rewards[~ended].tolist(), rewards[ended].tolist()
        self.note([[min(own, default=math.inf), max(own, default=-math.inf)] for own in kinds], math.inf)
        return math.isnan(self.gamma)

    def settle(self, gamma: float) -> float:
        """Take in what was noted. Returns the factor by which values must change to keep their meaning."""
        if gamma == self.gamma:
            return 1.0
        self.gamma, before = gamma, self.unit
        self.base = base = self.base if gamma < 1 else 0.0
        self.offset = base and base / (1 - gamma)
        seen = [(reward, ended) for ended in (False, True) for reward in self.extremes[ended]]
        floor = -MAX_LOSS_RATIO * max([self.smallest, self.typical, *(reward for reward, _ in seen)])
        self.linear_range = LINEAR_RANGE if any(reward < floor for reward, _ in seen) else math.inf
        sizes = [abs(centred(max(reward, floor), ended, base, gamma)) for reward, ended in seen]
        self.unit = max([self._least_unit(), *sizes])
        if not self.unit:
            return 1.0
        self.bounds = self.bounds_given(self.extremes)
        return before / self.unit if before else 1.0

    def bounds_given(self, extremes: list[list[float]]) -> tuple[float, float]:
        """``value_bounds`` in units, for rewards of steps that go on and of those that terminate."""
        going, ending = (
            [centred(r, ended, self.base, self.gamma) for r in extremes[ended]] for ended in (False, True)
        )
        low, high = value_bounds(going, ending, self.gamma)
        return low / self.unit, high / self.unit

    def _least_unit(self) -> float:
        return self.least_steps * (max([self.base, *self.extremes[0]]) - self.base)

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        super().load_state_dict(state)
        self.gamma = math.nan
        self.settle(state["gamma"])


class PriorScale(RewardScale):
    """The units of an ensemble. They size its priors, so while it searches they allow for unseen rewards.

    Rewards are centred only after the search, since where steps cost, a value of zero is itself hopeful.
    """

    SAVED = (*RewardScale.SAVED, "most_hoped_steps", "is_searching")
    most_hoped_steps: float = MOST_HOPED_STEPS
    is_searching = True

    def start(self, rewards: np.ndarray, ended: np.ndarray, gamma: float, centre: bool) -> None:
        super().start(rewards, ended, gamma, centre=False)

    def end_search(self, rewards: np.ndarray, ended: np.ndarray, gamma: float, centre: bool) -> None:
        """From now on the unit suits the rewards that were found, and the centre these latest ones."""
        self.is_searching, self.gamma = False, math.nan
        self.base = centre_of(rewards, ended, gamma) if centre else 0.0

    def _least_unit(self) -> float:
        if not self.is_searching:
            return max(self.smallest, super()._least_unit())
        going, ending = self.extremes
        hoped = HOPED_REWARD_WITH_COSTS if min([0, *going]) < 0 else HOPED_REWARD
        largest = max([0, *map(abs, going)]) or max([0, *map(abs, ending)]) or math.inf
        # An ordinary reward that happens to fall on the last step is no goal.
        has_reached_goal = max([0, *ending]) > max([0, *going])
        hoped = 0 if has_reached_goal else min(hoped, self.most_hoped_steps * largest)
        return max(ORDINARY_STEPS * self.typical, hoped)
