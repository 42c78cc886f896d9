"""How the steps are shared among the betas, from the one that explores to the one that exploits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

# New pairs a step that each beta is credited with, and that the last is. With no finds, these decide.
LEAST_YIELD = 0.001
LEAST_EXPLOITING_YIELD = 0.005
# Finds are forgotten over this share of the steps so far.
MEMORY = 0.2
# At this shortfall, exploiting gets all of the share that it can claim.
FULL_SHORTFALL = 0.1
N_RETURNS = 10


def shortfall(returns: Sequence[float], best: float, worst: float) -> float:
    """How far ``returns`` lie below the best episode's, from 0 to 1 at the worst's.

    Their mean counts, or the last if that is better, since the earlier ones may predate what was learnt.
    """
    if not returns or best <= worst:
        return 0.0
    return min(max((best - max(sum(returns) / len(returns), returns[-1])) / (best - worst), 0.0), 1.0)


def shares(yields: np.ndarray, claimed: float) -> np.ndarray:
    """The last beta has ``claimed`` of the steps. All share the rest by how many new pairs a step finds."""
    weights = yields + np.array([*[LEAST_YIELD] * (len(yields) - 1), LEAST_EXPLOITING_YIELD])
    weights *= (1 - claimed) / weights.sum()
    weights[-1] += claimed
    return weights


class Ladder(nn.Module):
    """Gives each episode the beta that is furthest behind its share of the steps.

    :ivar rungs: each env's place among the betas
    :ivar returns: those of the latest exploiting episodes
    """

    def __init__(self, n_rungs: int, n_envs: int) -> None:
        super().__init__()
        self.rungs = np.zeros(n_envs, np.int64)
        self.returns: list[float] = []
        self.steps = np.zeros(n_rungs)
        self._lately = np.zeros((2, n_rungs))  # new pairs, and steps
        self._ahead = np.zeros(n_rungs)  # steps beyond each one's share
        self._running = [[0.0, 0] for _ in range(n_envs)]

    def step(self, env: int, found: float) -> None:
        running = self._running[env]
        running[0] += found
        running[1] += 1

    def finish(self, env: int, total: float | None, best: float, worst: float, most_claimed: float) -> None:
        """End an episode of return ``total``. Exploiting claims steps while it falls short of the best.

        An episode that is only interrupted has no return.
        """
        rung, length = self.rungs[env], self._running[env][1]
        self.steps[rung] += length
        self._lately *= math.exp(-length / (MEMORY * self.steps.sum()))
        self._lately[:, rung] += self._running[env]
        if rung == len(self.steps) - 1 and total is not None:
            self.returns = [*self.returns, total][-N_RETURNS:]
        claimed = most_claimed * min(shortfall(self.returns, best, worst) / FULL_SHORTFALL, 1)
        found, taken = self._lately + 1e-3  # one that has not been tried counts as finding all that it can
        self._ahead -= length * shares(found / taken, claimed)
        self._ahead[rung] += length

    def start(self, env: int) -> None:
        # The other envs' episodes are not counted until they end, so each stands for one like the last.
        others = np.bincount(np.delete(self.rungs, env), minlength=len(self.steps))
        self.rungs[env] = (self._ahead + others * max(self._running[env][1], 1)).argmin()
        self._running[env] = [0.0, 0]

    def get_extra_state(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name).tolist() for name in ("steps", "_lately", "_ahead")}
        return {"returns": list(self.returns), "arrays": arrays}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if len(state["arrays"]["steps"]) == len(self.steps):  # other betas start afresh
            self.returns = list(state["returns"])
            for name, values in state["arrays"].items():
                setattr(self, name, np.array(values))
