"""Speed as a ratio to a peer, measured in the same run."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

ROUNDS = 5

Work = Callable[[], int]
"""Does a short piece of work, and returns how many units (steps, frames) it did."""

Choice = Callable[[str], bool]
"""Whether the row of this name is to be timed."""


def everything(name: str) -> bool:
    return True


@dataclass(frozen=True)
class Comparison:
    """Our rate and a peer's, in ``unit`` per second. ``skipped`` says why nothing was measured."""

    task: str
    peer: str
    unit: str
    rate: float = math.nan
    peer_rate: float = math.nan
    skipped: str = ""

    @property
    def ratio(self) -> float:
        return self.rate / self.peer_rate


def compare(
    task: str,
    peer: str,
    unit: str,
    ours: Work,
    theirs: Work,
    seconds: float,
    clock: Callable[[], float] = time.process_time,
) -> Comparison:
    """Run each side for about ``seconds``, which are by default of processor time.

    The sides take turns, so that a change in the machine's load falls on both.
    """
    sides = (ours, theirs)
    units, spent = [0, 0], [0.0, 0.0]
    for work in sides:
        work()  # the first call pays for imports and caches
    for turn in range(1, ROUNDS + 1):
        for side, work in enumerate(sides):
            while spent[side] < seconds * turn / ROUNDS:
                start = clock()
                units[side] += work()
                spent[side] += clock() - start
    return Comparison(task, peer, unit, units[0] / spent[0], units[1] / spent[1])
