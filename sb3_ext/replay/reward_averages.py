"""The mean reward of each transition that is stored more than once."""

import math

import numpy as np

from sb3_ext.compiled.hashing import ABSENT, HashMap, find, mixed, normal_of, put, remove
from sb3_ext.compiled.jit import DoubleTable, Indices, Vector, inlined, part
from sb3_ext.compiled.structs import Struct
from sb3_ext.replay.aliasing import outcome_key
from sb3_ext.replay.ring import Ring

# The sums are of differences from the first reward, so that equal rewards stay exact.
FIRST, COUNT, TOTAL, SQUARES = range(4)


class RewardAverages(Struct):
    """Sums over the stored transitions that have one observation, action and outcome."""

    keys: Indices  # each transition's
    sums: DoubleTable  # they are up to date in the row of the newest such transition
    newest: HashMap  # by key
    has_noise: bool  # whether any such rewards have differed
    salt: int  # for the members' draws

    def __init__(self, size: int, salt: int) -> None:
        super().__init__(
            keys=np.zeros(size, np.int64), sums=np.zeros((size, 4)), newest=HashMap(size), salt=salt
        )

    def extremes(self, ring: Ring) -> list[list[float]]:
        """The least and the most mean reward, of steps that go on and of those that terminate, if any."""
        rows = self.newest.values[self.newest.keys != 0]
        means = self.sums[rows, FIRST] + self.sums[rows, TOTAL] / self.sums[rows, COUNT]
        kinds = means[~ring.terminations(rows)], means[ring.terminations(rows)]
        return [[own.min().item(), own.max().item()] if len(own) else [] for own in kinds]


@inlined
def _change(averages: RewardAverages, row: int, reward: float, by: int) -> None:
    sums, difference = averages.sums, reward - averages.sums[row, FIRST]
    sums[row, COUNT] += by
    sums[row, TOTAL] += by * difference
    sums[row, SQUARES] += by * difference**2


@part
def average_in(averages: RewardAverages, ring: Ring, index: int, overwritten: float) -> float:
    """Take in a transition, in place of one that paid ``overwritten``. Returns the mean of its like."""
    sums, reward = averages.sums, float(ring.rewards[index])
    if averages.keys[index]:
        row = find(averages.newest, averages.keys[index])
        _change(averages, row, overwritten, -1)
        if row == index:
            remove(averages.newest, averages.keys[index])
    key = averages.keys[index] = mixed(
        mixed(ring.pair_keys[index], ring.observations[index]), outcome_key(ring, index)
    )
    row = find(averages.newest, key)
    for column in range(sums.shape[1]):
        sums[index, column] = sums[row, column] if row != ABSENT else reward * (column == FIRST)
    put(averages.newest, key, index)
    _change(averages, index, reward, 1)
    averages.has_noise |= reward != sums[index, FIRST]
    return sums[index, FIRST] + sums[index, TOTAL] / sums[index, COUNT]


@part
def sample_means(averages: RewardAverages, index: int, rewards: Vector) -> None:
    """Give each member the mean reward of such transitions, plus its own multiple of the standard error."""
    key = averages.keys[index]
    row, sums = find(averages.newest, key), averages.sums
    first, count, total, squares = sums[row, FIRST], sums[row, COUNT], sums[row, TOTAL], sums[row, SQUARES]
    error = math.sqrt(max(squares - total**2 / count, 0) / max(count - 1, 1) / count)
    for member in range(len(rewards)):
        rewards[member] = first + total / count + error * normal_of(mixed(key, averages.salt + member))
