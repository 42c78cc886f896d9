"""What the stored episodes say about their steps. It is all read from the buffer, so none of it is saved."""

import bisect
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sb3_ext.agents.trackers.aliasing import FutileLoops, Trail
from sb3_ext.agents.trackers.loops import MAX_OBSERVATIONS
from sb3_ext.agents.trackers.reward_averages import RewardAverages
from sb3_ext.buffers import TransitionBuffer

N_BEST = 20
# ``trust`` halves with each of this many good episodes, of which the best so many are remembered.
TRUST_HALF_LIFE, N_RETURNS = 10, 200
# An episode is interrupted after the most of: this many steps, this many times the longest episode that
# has ended, and this share of its env's steps so far.
LEAST_STINT, STINT_EPISODES, STINT_SHARE = 200, 2, 0.05


class Finished(NamedTuple):
    total: float
    first: int  # how many transitions had been stored before its first
    length: int


@dataclass
class _Stint:
    """An episode's steps since it began or was last interrupted."""

    length: int = 0
    last_steps: dict[int, int] = field(default_factory=dict)  # by hash: the number of the last step from each
    trail: Trail = field(default_factory=Trail)


@dataclass
class _Running:
    first: int
    total: float = 0.0
    length: int = 0
    stint: _Stint = field(default_factory=_Stint)


class Episodes:
    """Follows a buffer's episodes.

    One that goes on and on is interrupted now and then. The task carries on, but what is new to the episode
    is judged afresh, and the agent may change how it explores.

    :ivar revisits: for each transition, 1 if it led to an observation that its episode had already seen
    :ivar best: the transitions of the best episodes, if they are nearer to the best than to the worst
    :ivar trust: from 1 down to 0, as such good episodes become common and no longer need extra replay
    :ivar returns: each env's return in its present episode, or in the one that it has just ended
    :ivar interrupted: whether each env's last step was followed by an interruption
    :ivar averages: if it is asked for, returns are sums of these, so that mere luck ranks no episode first
    """

    def __init__(self, buffer: TransitionBuffer, average_rewards: bool = False) -> None:
        self.buffer = buffer
        self.averages = RewardAverages(buffer) if average_rewards else None
        self.loops = FutileLoops(buffer)
        self.revisits = np.zeros(buffer.keys.size, np.float32)
        self.best = np.empty(0, np.int64)
        self.trust = 1.0
        self.returns = [0.0] * buffer.n_envs
        self.interrupted = np.zeros(buffer.n_envs, bool)
        self.worst_return = np.inf
        self._top: list[Finished] = []
        self._top_returns: list[float] = []
        self._running: dict[int, _Running] = {}
        self._longest = self._n_noted = 0

    @property
    def best_return(self) -> float:
        return self._top[0].total if self._top else -np.inf

    @property
    def rewards(self) -> np.ndarray:
        """The buffer's, or their averages."""
        return self.averages.so_far if self.averages else self.buffer.rewards

    def describes(self, buffer: TransitionBuffer) -> bool:
        return buffer is self.buffer and buffer.n_added >= self._n_noted

    def catch_up(self, base: float = 0.0) -> list[int]:
        """Read the transitions that have been added since the last call, and return their indices.

        :param base: the rewards' centre
        """
        end, size = self.buffer.n_added, len(self.revisits)
        numbers = range(max(self._n_noted, end - size), end)
        self._n_noted = end
        for number in numbers:
            self._note(number, number % size, base)
        return [number % size for number in numbers]

    def draw_best(self, count: int) -> list[int]:
        """Up to ``count`` transitions with the observations and actions of the best episodes.

        Each is any one of its pair's, so that outcomes stay in proportion however lucky those episodes were.
        A pair that was tried only once may have been mere luck, so it is kept with a chance of ``trust``.
        """
        if not len(self.best):
            return []
        buffer, drawn = self.buffer, []
        for place, chance in buffer.rng.random((count, 2)).tolist():
            index = self.best.item(int(place * len(self.best)))
            if chance < self.trust or not buffer.is_only_one(index):
                drawn.append(buffer.draw_alike(index))
        return drawn

    def _note(self, number: int, index: int, base: float) -> None:
        buffer = self.buffer
        env = index % buffer.n_envs
        if env not in self._running or not buffer.continues.item(index - buffer.n_envs):
            self._running[env] = _Running(number)
        episode = self._running[env]
        stint = episode.stint
        stint.last_steps[buffer.plain_hashes.item(index)] = number
        left_at = stint.last_steps.get(buffer.plain_hashes.item(index + len(self.revisits)), -1)
        self.revisits[index] = left_at >= 0
        self.loops.add(stint.trail, number, left_at, base)
        episode.length += 1
        stint.length += 1
        if self.averages:
            self.averages.add(index)
        self.returns[env] = episode.total = episode.total + self.rewards.item(index)
        is_done = buffer.dones.item(index) > 0
        self.interrupted[env] = is_interrupted = not is_done and stint.length >= self._longest_stint(number)
        if is_done:
            self._longest = max(self._longest, episode.length)
            self._rank(Finished(episode.total, episode.first, episode.length))
        elif is_interrupted:
            episode.stint = _Stint()

    def _longest_stint(self, number: int) -> float:
        wanted = max(LEAST_STINT, STINT_EPISODES * self._longest, STINT_SHARE * number / self.buffer.n_envs)
        return min(wanted, MAX_OBSERVATIONS)

    def _rank(self, episode: Finished) -> None:
        size, n_envs = len(self.revisits), self.buffer.n_envs
        self.worst_return = min(self.worst_return, episode.total)
        stored = [other for other in (episode, *self._top) if other.first >= self._n_noted - size]
        self._top = sorted(stored, reverse=True)[:N_BEST]  # the newer wins a tie
        halfway = (self.worst_return + self.best_return) / 2
        good = [e for e in self._top if e.total > halfway]
        if episode in good or len(self.best) != sum(e.length for e in good):
            runs = [np.arange(e.first, e.first + e.length * n_envs, n_envs) for e in good]
            self.best = np.concatenate([self.best[:0], *runs]) % size
        bisect.insort(self._top_returns, episode.total)
        del self._top_returns[:-N_RETURNS]
        n_good = len(self._top_returns) - bisect.bisect(self._top_returns, halfway)
        self.trust = 0.5 ** (n_good / TRUST_HALF_LIFE)
