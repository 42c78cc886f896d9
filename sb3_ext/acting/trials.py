"""Playing the candidates as ``predict`` would, to measure what each really earns."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

import numpy as np

from sb3_ext.acting.candidates import CANDIDATES, Candidate, Evidence
from sb3_ext.acting.plans import Exploring, Playing, Progress
from sb3_ext.replay.experience import Experience
from sb3_ext.replay.ring import Ring
from sb3_ext.storage.parts import Part, Record

# The logged return is of at most this many episodes, from this last share of the steps.
N_RETURNS, RECENT_SHARE = 100, 0.2
# A gain that is not yet proven is worth settling soon if it is this share of the range of the returns.
PROMISING = 0.1
# The chosen candidate then plays on to its episode's end in only one round of this many.
WHOLE_INTERVAL = 3
# A trial's horizon doubles each time that it can and still be within this share of the steps, so many times.
HORIZON_SHARE, HORIZON_DOUBLINGS = 0.001, 3


class PlainValue(Protocol):
    @property
    def unit(self) -> float:
        """The size of the task's rewards, or 0 while there has been nothing to learn."""

    @property
    def has_hurried(self) -> bool: ...

    @property
    def outlier_size(self) -> float:
        """The size of the worst loss or of any jackpot."""

    def value_after(self, index: int) -> float:
        """The plain estimate of the return that follows this transition."""


@dataclass
class Trial:
    candidate: Candidate
    ring: Ring
    first: int  # how many transitions the ring had been given when it began
    end: int  # and will have been at its horizon
    is_whole: bool  # whether it is to be one whole episode of the chosen candidate
    is_measured: bool = False


class Trials(Part):
    """Gives ``trial_share`` of the exploiting steps to the candidates, in rounds in which each plays once.

    At first a trial is measured over 1 / (1 - gamma) steps at most, since a candidate may be stuck in a loop.
    A long run can afford longer ones, and needs them where the plain estimate is no guide to the rest.

    :param has_novelty: whether there is a Q_novel
    :ivar played: the step, the candidate's name and the return of the latest episodes that were played whole
    :ivar doubt: how far off a return may be, where varying rewards were extended past a time limit
    :ivar next_cut: the ring's ``n_added`` at which a trial next reaches its horizon
    """

    SAVED = ("waiting", "played", "steps", "ahead", "doubt")

    def __init__(
        self,
        experience: Experience,
        exploring: Exploring,
        progress: Progress,
        value: PlainValue,
        evidence: Evidence,
        has_novelty: bool = False,
    ) -> None:
        self.experience, self.config, self.exploring = experience, experience.config, exploring
        self.progress, self.value, self.evidence, self.has_novelty = progress, value, evidence, has_novelty
        self.playing = Playing(experience.n_envs)
        self.waiting: list[list[float]] = [[] for _ in CANDIDATES]  # returns whose round is not complete
        self.played: list[tuple[int, str, float]] = []
        self.steps, self.ahead = 0, 0.0  # in all, and of trials beyond their share
        self.doubt = 0.0
        self.running: dict[int, Trial] = {}
        self.next_cut = math.inf

    @property
    def candidates(self) -> list[Candidate]:
        has_penalty, has_curious = (
            self.config.repeat_penalty > 0,
            self.has_novelty and self.config.curiosity > 0,
        )
        return [
            c
            for c in CANDIDATES
            if c.is_hurried <= self.value.has_hurried
            and (has_curious if c.is_curious else c.avoids_repeats <= has_penalty)
        ]

    @property
    def rivals(self) -> list[Candidate]:
        """The candidates that get trials. Until something is repeated, avoiding repeats changes nothing.

        The curious one waits for longer trials, since the plain estimate says little of how it would go on.
        """
        ring = self.experience.ring
        has_repeated, is_long = ring.pairs.n < ring.n_stored, self._doublings > 0
        return [c for c in self.candidates if (is_long if c.is_curious else c.avoids_repeats <= has_repeated)]

    @property
    def returns(self) -> list[float]:
        """The recent ones of the policy that ``predict`` would use."""
        since, chosen = (1 - RECENT_SHARE) * self.steps, self.evidence.choice().name
        return [total for step, name, total in self.played if step >= since and name == chosen]

    @property
    def is_urgent(self) -> bool:
        """Whether a candidate seems far better than the chosen one. Any episode may then hold a trial."""
        episodes = self.experience.episodes
        return self.evidence.unproven_gain > PROMISING * (episodes.best_return - episodes.worst_return) > 0

    def begin_episodes(self, envs: np.ndarray) -> None:
        for env in envs.tolist():
            self.running.pop(env, None)  # a reset cut it short
            self._release(env)
            if self.ahead <= 0 and self._share(env):
                self._start(env, min(self.rivals, key=self._n_tried))
        self._find_next_cut()

    def end_episodes(self, envs: np.ndarray) -> None:
        episodes = self.experience.episodes
        for env in envs.tolist():
            length = self.progress.n_steps.item(env)
            self.steps += length
            self.ahead -= length * self._share(env)
            if trial := self.running.get(env):
                self._measure(env, trial)
                if trial.is_whole and episodes.is_done[env]:
                    newest = self.steps, trial.candidate.name, episodes.returns.item(env)
                    self.played = [*self.played, newest][-N_RETURNS:]
                self._release(env)

    def cut(self) -> None:
        """Measure the trials that have reached their horizon. Only the chosen candidate plays on."""
        for env, trial in list(self.running.items()):
            if trial.end <= self.experience.ring.n_added:
                self._measure(env, trial)
                if not trial.is_whole:
                    self._release(env)
        self._find_next_cut()

    def _share(self, env: int) -> float:
        """The trials' share of episodes like this env's."""
        is_open = self.value.unit and (self.exploring.exploits[env] or self.is_urgent)
        return self.config.trial_share if is_open else 0.0

    def _start(self, env: int, candidate: Candidate) -> None:
        playing, ring, evidence = self.playing, self.experience.ring, self.evidence
        is_whole = candidate == evidence.choice() and not self.experience.episodes.is_interrupted[env]
        has_time = not self.is_urgent or evidence.n_rounds % WHOLE_INTERVAL == 0
        end = ring.n_added + min(self._first_horizon * 2**self._doublings * ring.n_envs, ring.size)
        self.running[env] = Trial(candidate, ring, ring.n_added, end, is_whole and has_time)
        playing.is_greedy[env], playing.estimates[env] = True, candidate.is_hurried
        playing.curiosities[env], playing.repeat_penalties[env] = candidate.weights(self.config)

    def _n_tried(self, candidate: Candidate) -> int:
        n_running = sum(t.candidate == candidate and not t.is_measured for t in self.running.values())
        return len(self.waiting[CANDIDATES.index(candidate)]) + n_running

    @property
    def _first_horizon(self) -> int:
        gamma = self.config.gamma
        return round(1 / (1 - gamma)) if gamma < 1 else self.experience.ring.size

    @property
    def _doublings(self) -> int:
        room = int(HORIZON_SHARE * self.steps / self._first_horizon)
        return min((room // 2).bit_length(), HORIZON_DOUBLINGS)

    def _find_next_cut(self) -> None:
        ends = (trial.end for trial in self.running.values() if not trial.is_measured)
        self.next_cut = min(ends, default=math.inf)

    def _release(self, env: int) -> None:
        """Let this env act as training does."""
        if self.running.pop(env, None):
            self.ahead += self.progress.n_steps.item(env)
        self.playing.is_greedy[env], self.playing.curiosities[env] = False, 0.0
        self.playing.estimates[env] = self.value.has_hurried and self.evidence.favours_hurried

    def _measure(self, env: int, trial: Trial) -> None:
        ring, was_measured, trial.is_measured = self.experience.ring, trial.is_measured, True
        if was_measured or ring is not trial.ring:
            return
        indices = np.arange(trial.first + env, ring.n_added, ring.n_envs) % ring.size
        if not ring.continues[indices[:-1]].all():  # a user has added steps meanwhile
            return
        total = self._discounted_return(indices)
        self.waiting[CANDIDATES.index(trial.candidate)].append(total)
        if all(self.waiting[CANDIDATES.index(candidate)] for candidate in self.rivals):
            returns = [own.pop(0) if own else None for own in self.waiting]
            outlier_size, self.doubt = max(self.value.outlier_size, self.doubt), 0.0
            self.evidence.add_round(returns, self.steps + 1, self.value.unit, outlier_size)

    def _discounted_return(self, indices: np.ndarray) -> float:
        """That of these steps, and an estimate of any rest."""
        ring, gamma = self.experience.ring, self.config.gamma
        rewards, last = ring.rewards[indices], indices.item(-1)
        if ring.terminations(last):
            rest = 0.0
        elif ring.dones[last] and gamma < 1:
            # A time limit is no part of a task's value, so the candidate is taken to go on as it was.
            rests = rewards[len(rewards) // 2 :] / (1 - gamma)
            rest, self.doubt = (
                rests.mean().item(),
                max(self.doubt, gamma ** len(rewards) * rests.std().item()),
            )
        else:
            rest = self.value.value_after(last)
        return (rewards @ gamma ** np.arange(len(rewards))).item() + gamma ** len(rewards) * rest

    def log(self, record: Record) -> None:
        if returns := self.returns:
            record("rollout/greedy_rew_mean", fmean(returns))
