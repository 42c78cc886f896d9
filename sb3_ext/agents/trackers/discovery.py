"""What an agent has found out about its task, such as whether new state-action pairs still turn up."""

from typing import Any

import numpy as np
from torch import nn

from sb3_ext.agents.trackers.aliasing import FutileLoops

FIRST_CHECK = 200
# Finds have dried up if the last half of the steps added no more than this share to them.
LEAST_GROWTH = 0.01
FLAGS = ("has_dried_up", "has_repeats", "has_partial_view")


def least_tried(tries: np.ndarray, coef: float) -> int | None:
    """The action tried least in a state, if fewer than coef sqrt(N) of the state's N visits have tried it.

    Every action is then tried without end, in a share of the steps that falls to zero. One unlucky outcome
    cannot rule it out. This is the forced exploration of Garivier and Kaufmann (2016).
    """
    return int(tries.argmin()) if tries.min() < coef * tries.sum() ** 0.5 else None


class Discovery(nn.Module):
    """Counts finds, and compares the count each time that the steps have doubled.

    :ivar has_repeats: whether some episode has tried a pair twice
    :ivar has_partial_view: whether a partial view has been found to lead the agent into loops
    """

    def __init__(self) -> None:
        super().__init__()
        self.counts = {"steps": 0, "finds": 0, "next_check": FIRST_CHECK, "finds_at_check": 0}
        self.has_dried_up = self.has_repeats = self.has_partial_view = False

    def note(self, steps: int, finds: int, loops: FutileLoops) -> None:
        # A module's attributes are slow to set.
        if loops.n_repeats and not self.has_repeats:
            self.has_repeats = True
        if not self.has_partial_view and loops.are_to_blame:
            self.has_partial_view = True
        counts = self.counts
        counts["steps"] += steps
        counts["finds"] += finds
        if counts["steps"] >= counts["next_check"]:
            self.has_dried_up = counts["finds"] <= (1 + LEAST_GROWTH) * counts["finds_at_check"]
            counts.update(next_check=2 * counts["steps"], finds_at_check=counts["finds"])

    def get_extra_state(self) -> dict[str, Any]:
        return {"counts": dict(self.counts), **{name: getattr(self, name) for name in FLAGS}}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.counts = dict(state["counts"])
        for name in FLAGS:
            setattr(self, name, state[name])
