"""The task's rewards, centred and in units of the largest, so that one setting suits any task."""

import math
from typing import Any

import numpy as np
from torch import nn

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


def centred(rewards: Any, ended: Any, base: float, gamma: float) -> Any:
    """r - base, where an ending also gives up the ``base`` of every step that would have followed.

    Every policy's value falls by base / (1 - gamma), so the best one is the same. With a base of -1,
    "-1 a step until the goal" becomes one reward at the goal.
    """
    return rewards - base - ended * (base * gamma / (1 - gamma)) if base else rewards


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


class RewardScale(nn.Module):
    """Follows the rewards seen. A value v means ``unit`` v + ``offset`` in rewards.

    :ivar unit: the largest centred reward's size, but for a loss that would make all others vanish. It is 0
        until there is anything to learn
    :ivar linear_range: as ``targets.expanded`` takes it. It is finite only if there is such a loss
    """

    SAVED: tuple[str, ...] = ("base", "typical", "smallest", "least_steps")
    least_steps: float = LEAST_STEPS

    def __init__(self) -> None:
        super().__init__()
        self.base = self.unit = self.offset = self.typical = 0.0
        self.linear_range = self.smallest = math.inf
        self.bounds = 0.0, 0.0
        self._gamma = 0.0
        self._extremes: list[list[float]] = [[], []]  # of steps that go on, and of endings

    @property
    def pays_on_the_way(self) -> bool:
        """Whether a step that did not end its episode has paid more than the base, so that a loop might."""
        return any(reward > self.base for reward in self._extremes[0])

    def start(self, rewards: np.ndarray, ended: np.ndarray, gamma: float, centre: bool) -> None:
        """Take in the warm-up's rewards."""
        self.typical = np.median(abs(rewards[~ended])).item() if not ended.all() else 0.0
        self.base = centre_of(rewards, ended, gamma) if centre else 0.0

    def note(self, reward: float, ended: bool) -> None:
        extremes = self._extremes[ended]
        if not (extremes and extremes[0] <= reward <= extremes[1]):
            extremes[:] = min([reward, *extremes]), max([reward, *extremes])
            self._gamma = math.nan
        if 0 < abs(reward) < self.smallest:
            self.smallest, self._gamma = abs(reward), math.nan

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
        self.offset = base and base / (1 - gamma)
        seen = [(reward, ended) for ended in (0, 1) for reward in self._extremes[ended]]
        floor = -MAX_LOSS_RATIO * max([self.smallest, self.typical, *(reward for reward, _ in seen)])
        self.linear_range = LINEAR_RANGE if any(reward < floor for reward, _ in seen) else math.inf
        sizes = [abs(centred(max(reward, floor), ended, base, gamma)) for reward, ended in seen]
        self.unit = max([self._least_unit(), *sizes])
        if not self.unit:
            return 1.0
        going, ending = ([centred(r, ended, base, gamma) for r in self._extremes[ended]] for ended in (0, 1))
        low, high = value_bounds(going, ending, gamma)
        self.bounds = low / self.unit, high / self.unit
        return before / self.unit if before else 1.0

    def scaled(self, rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
        return (centred(rewards.astype(float), ended, self.base, self._gamma) / self.unit).astype(np.float32)

    def _least_unit(self) -> float:
        return self.least_steps * (max([self.base, *self._extremes[0]]) - self.base)

    def get_extra_state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self.SAVED}
        return state | {"gamma": self._gamma, "extremes": [list(part) for part in self._extremes]}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        for name in self.SAVED:
            setattr(self, name, state[name])
        self._extremes, self._gamma = [list(part) for part in state["extremes"]], math.nan
        self.settle(state["gamma"])


class PriorScale(RewardScale):
    """The units of an ensemble. They size its priors, so while it searches they allow for unseen rewards.

    Rewards are centred only after the search, since where steps cost, a value of zero is itself hopeful.
    """

    SAVED = (*RewardScale.SAVED, "ordinary", "most_hoped_steps", "is_searching")
    ordinary = 0.0
    most_hoped_steps: float = MOST_HOPED_STEPS
    is_searching = True

    def start(self, rewards: np.ndarray, ended: np.ndarray, gamma: float, centre: bool) -> None:
        super().start(rewards, ended, gamma, centre=False)
        self.ordinary = self.typical

    def end_search(self, rewards: np.ndarray, ended: np.ndarray, gamma: float, centre: bool) -> None:
        """From now on the unit suits the rewards that were found, and the centre these latest ones."""
        self.is_searching, self._gamma = False, math.nan
        self.base = centre_of(rewards, ended, gamma) if centre else 0.0

    def _least_unit(self) -> float:
        if not self.is_searching:
            return max(self.smallest, super()._least_unit())
        going, ending = self._extremes
        hoped = HOPED_REWARD_WITH_COSTS if min([0, *going]) < 0 else HOPED_REWARD
        largest = max([0, *map(abs, going)]) or max([0, *map(abs, ending)]) or math.inf
        # An ordinary reward that happens to fall on the last step is no goal.
        has_reached_goal = max([0, *ending]) > max([0, *going])
        hoped = 0 if has_reached_goal else min(hoped, self.most_hoped_steps * largest)
        return max(ORDINARY_STEPS * self.ordinary, hoped)
