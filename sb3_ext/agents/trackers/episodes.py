"""What the stored episodes say about their steps. It is all read from the buffer, so none of it is saved."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sb3_ext.agents.trackers.loops import MAX_OBSERVATIONS
from sb3_ext.agents.trackers.reward_averages import RewardAverages
from sb3_ext.buffers import TransitionBuffer

N_BEST = 20
# A task counts as predictable while this share of the pairs repeated in an episode had the same outcome.
PREDICTABLE_SHARE = 0.7


class Finished(NamedTuple):
    total: float
    first: int  # how many transitions had been stored before its first
    length: int


@dataclass
class _Running:
    first: int
    total: float = 0.0
    length: int = 0
    # Observations are held as hashes, so that large images are not kept alive.
    last_steps: dict[int, int] = field(default_factory=dict)  # the number of the last step from each
    outcomes: dict[tuple[int, int], int] = field(default_factory=dict)  # where each pair last led


class Episodes:
    """Follows a buffer's episodes.

    :ivar revisits: for each transition, 1 if it led to an observation that its episode had already seen
    :ivar loops: for each, 1 if its episode later came back to the observation that it left
    :ivar best: the transitions of the best episodes, if they are nearer to the best than to the worst
    :ivar returns: each env's return in its present episode, or in the one that it has just ended
    :ivar averages: if it is asked for, returns are sums of these, so that mere luck ranks no episode first
    """

    def __init__(self, buffer: TransitionBuffer, average_rewards: bool = False) -> None:
        self.buffer = buffer
        self.averages = RewardAverages(buffer) if average_rewards else None
        self.revisits = np.zeros(buffer.keys.size, np.float32)
        self.loops = np.zeros(buffer.keys.size, np.float32)
        self.best = np.empty(0, np.int64)
        self.returns = [0.0] * buffer.n_envs
        self.worst_return = np.inf
        self._top: list[Finished] = []
        self._running: dict[int, _Running] = {}
        self._repeats = self._repeats_alike = self._n_noted = 0

    @property
    def best_return(self) -> float:
        return self._top[0].total if self._top else -np.inf

    @property
    def rewards(self) -> np.ndarray:
        """The buffer's, or their averages."""
        return self.averages.so_far if self.averages else self.buffer.rewards

    @property
    def has_repeats(self) -> bool:
        return self._repeats > 0

    @property
    def is_predictable(self) -> bool:
        return self._repeats_alike >= PREDICTABLE_SHARE * self._repeats

    def describes(self, buffer: TransitionBuffer) -> bool:
        return buffer is self.buffer and buffer.n_added >= self._n_noted

    def catch_up(self) -> list[int]:
        """Read the transitions that have been added since the last call, and return their indices."""
        end, size = self.buffer.n_added, len(self.revisits)
        numbers = range(max(self._n_noted, end - size), end)
        self._n_noted = end
        for number in numbers:
            self._note(number, number % size)
        return [number % size for number in numbers]

    def _note(self, number: int, index: int) -> None:
        buffer = self.buffer
        env = index % buffer.n_envs
        if env not in self._running or not buffer.continues.item(index - buffer.n_envs):
            self._running[env] = _Running(number)
        episode = self._running[env]
        size, last_steps, outcomes = len(self.revisits), episode.last_steps, episode.outcomes
        here, after = buffer.plain_hashes.item(index), buffer.plain_hashes.item(index + size)
        pair = here, buffer.actions.item(index)
        if pair in outcomes:
            self._repeats += 1
            self._repeats_alike += outcomes[pair] == after
        outcomes[pair], last_steps[here] = after, number
        self.revisits[index], self.loops[index] = after in last_steps, 0
        if last_steps.get(after, -size) > max(number - size, -1):
            self.loops[last_steps[after] % size] = 1
        tables: tuple[dict, ...] = last_steps, outcomes
        for table in tables:
            if len(table) > MAX_OBSERVATIONS:
                del table[next(iter(table))]
        episode.length += 1
        if self.averages:
            self.averages.add(index)
        self.returns[env] = episode.total = episode.total + self.rewards.item(index)
        if buffer.dones.item(index):
            self._rank(Finished(episode.total, episode.first, episode.length))

    def _rank(self, episode: Finished) -> None:
        size, n_envs = len(self.revisits), self.buffer.n_envs
        self.worst_return = min(self.worst_return, episode.total)
        stored = [other for other in (episode, *self._top) if other.first >= self._n_noted - size]
        self._top = sorted(stored, reverse=True)[:N_BEST]  # the newer wins a tie
        good = [e for e in self._top if 2 * e.total > self.worst_return + self.best_return]
        if episode in good or len(self.best) != sum(e.length for e in good):
            runs = [np.arange(e.first, e.first + e.length * n_envs, n_envs) for e in good]
            self.best = np.concatenate([self.best[:0], *runs]) % size
