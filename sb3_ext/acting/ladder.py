"""How the steps are shared among the betas, from the one that explores to the one that exploits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_ext.acting.actor import Actor
from sb3_ext.acting.detours import Detours
from sb3_ext.parts import Part, Record
from sb3_ext.replay.experience import Experience

# New pairs a step that each beta is credited with, and that the last is. With no finds, these decide.
LEAST_YIELD = 0.001
LEAST_EXPLOITING_YIELD = 0.005
# Finds are forgotten over this share of the steps so far.
MEMORY = 0.2
# At this shortfall, exploiting gets all of the share that it can claim.
FULL_SHORTFALL = 0.1
N_RETURNS = 10
# As a share of a new pair.
FORCED_TRY_WORTH = 0.01
# While seldom-tried actions are retried, Q_novel is far larger. Exploiting heeds only this share of it.
SHARE_OF_RETRIES = 0.1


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


class Ladder(Part):
    """Gives each episode the beta that is furthest behind its share of the steps.

    :ivar rungs: each env's place among the betas
    :ivar returns: those of the latest exploiting episodes
    """

    def __init__(self, experience: Experience, actor: Actor, detours: Detours) -> None:
        self.experience, self.config, self.actor, self.detours = experience, experience.config, actor, detours
        self.rungs = np.zeros(len(actor.betas), np.int64)
        self._restart()

    def _restart(self) -> None:
        n_rungs = len(self.config.betas)
        self.rungs[:] = 0
        self.returns: list[float] = []
        self.steps = np.zeros(n_rungs)
        self.lately = np.zeros((2, n_rungs))  # new pairs, and steps
        self.ahead = np.zeros(n_rungs)  # steps beyond each one's share

    def tune(self) -> None:
        betas = self.config.betas
        if len(betas) != len(self.steps):
            self._restart()
        for env, rung in enumerate(self.rungs.tolist()):
            is_shielded = self.detours.forced_tries and 0 < rung == len(betas) - 1
            self.actor.betas[env] = betas[rung] * (SHARE_OF_RETRIES if is_shielded else 1.0)
            self.actor.exploits[env] = rung == len(betas) - 1
            self.actor.explores[env], self.actor.surveys[env] = rung < len(betas) - 1, rung == len(betas) - 2

    def end_episodes(self, envs: np.ndarray) -> None:
        """Exploiting claims steps while it falls short of the best episode."""
        episodes, detours = self.experience.episodes, self.detours
        for env in envs.tolist():
            rung, length = self.rungs[env], detours.n_steps.item(env)
            self.steps[rung] += length
            self.lately *= math.exp(-length / (MEMORY * self.steps.sum()))
            self.lately[:, rung] += detours.n_finds[env] + FORCED_TRY_WORTH * detours.n_forced[env], length
            if rung == len(self.steps) - 1 and episodes.is_done[env]:
                self.returns = [*self.returns, episodes.returns.item(env)][-N_RETURNS:]
            behind = shortfall(self.returns, episodes.best_return, episodes.worst_return)
            found, taken = self.lately + 1e-3  # one that has not been tried counts as finding all that it can
            self.ahead -= length * shares(
                found / taken, self.config.exploit_share * min(behind / FULL_SHORTFALL, 1)
            )
            self.ahead[rung] += length

    def begin_episodes(self, envs: np.ndarray) -> None:
        for env in envs.tolist():
            # The other envs' episodes are not counted until they end, so each stands for one like the last.
            others = np.bincount(self.rungs, minlength=len(self.steps))
            others[self.rungs[env]] -= 1
            self.rungs[env] = (self.ahead + others * max(self.detours.n_steps[env], 1)).argmin()
        self.tune()

    def log(self, record: Record) -> None:
        for beta, taken in zip(self.config.betas, self.steps.tolist(), strict=True):
            record(f"exploration/share_beta_{beta:g}", taken / max(self.steps.sum().item(), 1))
        if self.returns:
            record("rollout/exploit_rew_mean", sum(self.returns) / len(self.returns))

    def state_dict(self) -> dict[str, Any]:
        return {
            name: np.array(getattr(self, name)).tolist() for name in ("returns", "steps", "lately", "ahead")
        }

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        if len(state["steps"]) == len(self.steps):  # other betas start afresh
            self.returns = list(state["returns"])
            self.steps, self.lately, self.ahead = (
                np.array(state[name]) for name in ("steps", "lately", "ahead")
            )
