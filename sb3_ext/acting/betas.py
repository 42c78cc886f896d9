"""How the steps are shared among the betas, from the one that explores to the one that exploits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_ext.acting.discovery import Discovery
from sb3_ext.acting.plans import Exploring, Progress
from sb3_ext.replay.experience import Experience
from sb3_ext.storage.parts import Part, Record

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
SUMS = "steps", "lately", "paid", "ahead"


def shortfall(returns: Sequence[float], best: float, worst: float) -> float:
    """How far ``returns`` lie below the best episode's, from 0 to 1 at the worst's.

    Their mean counts, or the last if that is better, since the earlier ones may predate what was learnt.
    """
    if not returns or best <= worst:
        return 0.0
    return min(max((best - max(sum(returns) / len(returns), returns[-1])) / (best - worst), 0.0), 1.0)


def payoff(n_better: float, n_episodes: float, wanted: float) -> float:
    """From 0 to 1, given how many of the exploiting episodes beat the worst one, and the share that should.

    They are credited with one more that does, so that it takes failure after failure to lower this.
    """
    share = (n_better + 1) / (n_episodes + 1)
    return share / max(share, wanted)


def shares(yields: np.ndarray, claimed: float) -> np.ndarray:
    """The last beta has ``claimed`` of the steps. All share the rest by how many new pairs a step finds."""
    weights = yields + np.array([*[LEAST_YIELD] * (len(yields) - 1), LEAST_EXPLOITING_YIELD])
    weights *= (1 - claimed) / weights.sum()
    weights[-1] += claimed
    return weights


class BetaScheduler(Part):
    """Gives each episode the beta that is furthest behind its share of the steps.

    :ivar places: each env's place among the betas
    :ivar returns: those of the latest exploiting episodes
    """

    def __init__(self, experience: Experience, progress: Progress, discovery: Discovery) -> None:
        self.experience, self.config = experience, experience.config
        self.progress, self.discovery = progress, discovery
        self.exploring, self.places = Exploring(experience.n_envs), np.zeros(experience.n_envs, np.int64)
        self._restart()

    def _restart(self) -> None:
        n_betas = len(self.config.betas)
        self.places[:] = 0
        self.returns: list[float] = []
        self.steps = np.zeros(n_betas)
        self.lately = np.zeros((2, n_betas))  # new pairs, and steps
        self.paid = np.zeros(2)  # ``payoff``'s counts
        self.ahead = np.zeros(n_betas)  # steps beyond each one's share

    def tune(self) -> None:
        if len(self.config.betas) != len(self.steps):
            self._restart()
        for env, place in enumerate(self.places.tolist()):
            self._assign(env, place)

    def _assign(self, env: int, place: int) -> None:
        exploring, betas, last = self.exploring, self.config.betas, len(self.config.betas) - 1
        is_shielded = self.discovery.forced_tries and 0 < place == last
        self.places[env], exploring.betas[env] = (
            place,
            betas[place] * (SHARE_OF_RETRIES if is_shielded else 1.0),
        )
        exploring.exploits[env], exploring.explores[env] = place == last, place < last
        exploring.surveys[env] = place == last - 1

    def end_episodes(self, envs: np.ndarray) -> None:
        """Exploiting claims steps while it falls short of the best episode, as long as it earns something."""
        episodes, progress = self.experience.episodes, self.progress
        for env in envs.tolist():
            place, length = self.places[env], progress.n_steps.item(env)
            self.steps[place] += length
            kept = math.exp(-length / (MEMORY * self.steps.sum()))
            self.lately *= kept
            self.paid *= kept
            self.lately[:, place] += progress.n_finds[env] + FORCED_TRY_WORTH * progress.n_forced[env], length
            best, worst = episodes.best_return, episodes.worst_return
            if place == len(self.steps) - 1 and episodes.is_done[env]:
                self.returns = [*self.returns, episodes.returns.item(env)][-N_RETURNS:]
                if best > worst:
                    self.paid += self.returns[-1] > worst, 1
            claim = min(shortfall(self.returns, best, worst) / FULL_SHORTFALL, 1)
            claim *= payoff(self.paid.item(0), self.paid.item(1), self.config.exploit_payoff)
            found, taken = self.lately + 1e-3  # one that has not been tried counts as finding all that it can
            self.ahead -= length * shares(found / taken, self.config.exploit_share * claim)
            self.ahead[place] += length

    def begin_episodes(self, envs: np.ndarray) -> None:
        for env in envs.tolist():
            # The other envs' episodes are not counted until they end, so each stands for one like the last.
            others = np.bincount(self.places, minlength=len(self.steps))
            others[self.places[env]] -= 1
            self._assign(env, (self.ahead + others * max(self.progress.n_steps[env], 1)).argmin().item())

    def log(self, record: Record) -> None:
        for beta, taken in zip(self.config.betas, self.steps.tolist(), strict=True):
            record(f"exploration/share_beta_{beta:g}", taken / max(self.steps.sum().item(), 1))
        if self.returns:
            record("rollout/exploit_rew_mean", sum(self.returns) / len(self.returns))

    def state_dict(self) -> dict[str, Any]:
        return {name: np.array(getattr(self, name)).tolist() for name in ("returns", *SUMS)}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        if len(state["steps"]) == len(self.steps):  # other betas start afresh
            self.returns = list(state["returns"])
            self.steps, self.lately, self.paid, self.ahead = (np.array(state[name]) for name in SUMS)
