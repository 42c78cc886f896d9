"""What the stored episodes say about their steps. It is all read from the ring, so none of it is saved."""

from typing import NamedTuple

import numpy as np

from sb3_ext.compiled.hashing import ABSENT
from sb3_ext.compiled.jit import Doubles, DoubleTable, Flags, Indices, Vector, kernel, part
from sb3_ext.compiled.structs import Struct
from sb3_ext.replay.groups import recent_member
from sb3_ext.replay.ring import Ring, has_terminated

N_BEST, N_ENDINGS = 100, 4096
# The largest stake is in doubt once so many stints have gone by without another like it.
RECORD_STINTS = 30
# A rare jackpot soon comes twice running, and would then flatten all else. So many in a row are no luck.
STAKE_TRIES = 4
# An episode is interrupted after the most of: this many steps, this many times the longest episode that
# has ended, and this share of its env's steps so far. But it never goes on for longer than the last.
LEAST_STINT, STINT_EPISODES, STINT_SHARE, LONGEST_STINT = 200, 2, 0.05, 10_000


class Finished(NamedTuple):
    total: float
    first: int  # the number of its first transition
    length: int


class Episodes(Struct):
    """Follows a ring's episodes.

    One that goes on and on is interrupted now and then. The task carries on, but what is new to the episode
    is judged afresh, and the agent may change how it explores. A stint is the steps between two such breaks.
    """

    ring: Ring
    interrupts: bool
    n_read: int
    longest: int
    # For each transition:
    rewards: Vector  # as it was read
    revisits: Flags  # whether it led to a state that its stint had already seen
    opens_loop: Flags  # whether its stint came back to the state that it left
    # For each env:
    firsts: Indices  # the number of its episode's first transition
    stint_firsts: Indices
    returns: Doubles  # of its present episode, or of the one that it has just ended
    is_done: Flags  # whether its last step ended an episode
    is_interrupted: Flags
    has_breaks: bool  # whether any env's last step did either
    # Of all rewards:
    extremes: DoubleTable  # the least and the most, of steps that go on and of those that terminate
    smallest: float = np.inf  # the least size but 0
    record_stake: float  # see ``_note_stake``
    second_stake: float
    record_stints: int  # for how many more stints the record counts
    has_news: bool = False  # whether any of these has changed since its reader cleared this
    # Of the episodes that have ended:
    best: Indices  # the transitions of the best ones, if they are nearer to the best than to the worst
    endings: Indices  # the numbers of the latest transitions that terminated, in a ring
    n_endings: int

    def __init__(self, ring: Ring, interrupts: bool) -> None:
        super().__init__(ring=ring, interrupts=interrupts)
        self.rewards = np.zeros(ring.size, np.float32)
        self.revisits, self.opens_loop = np.zeros((2, ring.size), bool)
        self.firsts, self.stint_firsts = np.full((2, ring.n_envs), ABSENT, np.int64)
        self.returns = np.zeros(ring.n_envs)
        self.is_done, self.is_interrupted = np.zeros((2, ring.n_envs), bool)
        self.extremes = np.array([[np.inf, -np.inf]] * 2)
        self.n_read = ring.n_added - ring.n_stored
        self.best, self.endings = np.empty(0, np.int64), np.zeros(N_ENDINGS, np.int64)
        self.worst_return = np.inf
        self._top: list[Finished] = []

    @property
    def best_return(self) -> float:
        return self._top[0].total if self._top else -np.inf

    @property
    def stakes(self) -> tuple[float, float]:
        """The stake that two steps have reached, and any larger one that may yet prove to be a goal."""
        return self.second_stake, self.record_stake * (self.record_stints > 0)

    def is_outdated(self) -> bool:
        """Whether a user has rewritten rewards since they were read, or overwritten steps before that."""
        ring, n_unread = self.ring, self.ring.n_added - self.n_read
        differs = self.rewards != ring.rewards
        differs[ring.newest(n_unread)], differs[ring.n_stored :] = False, False
        return n_unread > ring.size or bool(differs.any())

    def catch_up(self) -> None:
        """Read the transitions that have been added since the last call."""
        while read_steps(self):
            self.rank_finished()

    def rank_finished(self) -> None:
        n_envs = self.ring.n_envs
        for env in self.is_done.nonzero()[0].tolist():
            first = self.firsts.item(env)
            self._rank(Finished(self.returns.item(env), first, (self.n_read + env - first) // n_envs))

    def _rank(self, episode: Finished) -> None:
        size, n_envs = self.ring.size, self.ring.n_envs
        self.longest = max(self.longest, episode.length)
        self.worst_return = min(self.worst_return, episode.total)
        stored = [other for other in (episode, *self._top) if other.first >= self.n_read - size]
        self._top = sorted(stored, reverse=True)[:N_BEST]  # the newer wins a tie
        halfway = (self.worst_return + self.best_return) / 2
        good = [e for e in self._top if e.total > halfway]
        if episode in good or len(self.best) != sum(e.length for e in good):
            firsts, lengths = np.array([e[1:] for e in good], np.int64).reshape(-1, 2).T
            starts = firsts - n_envs * (lengths.cumsum() - lengths)
            self.best = (starts.repeat(lengths) + n_envs * np.arange(lengths.sum())) % size


@part
def _find_loops(episodes: Episodes, number: int) -> None:
    """Look back over its stint for the last step that left the state which this one reaches."""
    ring = episodes.ring
    size, n_envs, index = ring.size, ring.n_envs, number % ring.size
    reach = (number - max(episodes.stint_firsts[number % n_envs], ring.n_added - size)) // n_envs
    episodes.revisits[index] = episodes.opens_loop[index] = False
    at, reached = index, ring.next_states[index]
    for _ in range(reach + 1):
        if ring.states[at] == reached:
            episodes.revisits[index] = True
            episodes.opens_loop[at] |= not has_terminated(ring, index)
            return
        at = at - n_envs if at >= n_envs else at - n_envs + size


@part
def _note_reward(episodes: Episodes, index: int, env: int) -> None:
    ring, extremes = episodes.ring, episodes.extremes
    reward, kind = float(ring.rewards[index]), int(has_terminated(ring, index))
    episodes.rewards[index] = reward
    episodes.returns[env] += reward
    if not extremes[kind, 0] <= reward <= extremes[kind, 1] or 0 < abs(reward) < episodes.smallest:
        extremes[kind, 0], extremes[kind, 1] = min(reward, extremes[kind, 0]), max(reward, extremes[kind, 1])
        episodes.smallest = min(abs(reward) if reward else np.inf, episodes.smallest)
        episodes.has_news = True


@part
def _note_stake(episodes: Episodes, index: int) -> None:
    """A step's stake is its reward's size, or the least of its pair's latest tries: luck is no goal."""
    ring, stake = episodes.ring, abs(episodes.ring.rewards[index])
    for back in range(STAKE_TRIES * (stake > episodes.second_stake)):
        stake = min(stake, abs(ring.rewards[recent_member(ring.pairs, ring.pair_keys[index], back)]))
    if stake > episodes.second_stake:
        episodes.second_stake, episodes.has_news = min(stake, episodes.record_stake), True
    if stake > episodes.record_stake:
        episodes.record_stake, episodes.record_stints = stake, RECORD_STINTS


@kernel
def read_steps(episodes: Episodes) -> bool:
    """Read on, a step of every env at a time. It stops and says so when one has ended an episode."""
    ring, has_ended = episodes.ring, False
    while episodes.n_read < ring.n_added and not has_ended:
        episodes.has_breaks = False
        for env in range(ring.n_envs):
            number = episodes.n_read + env
            index = number % ring.size
            if episodes.firsts[env] == ABSENT or not ring.continues[index - ring.n_envs]:
                episodes.firsts[env], episodes.stint_firsts[env], episodes.returns[env] = number, number, 0
            elif episodes.is_interrupted[env]:
                episodes.stint_firsts[env] = number
            _find_loops(episodes, number)
            _note_reward(episodes, index, env)
            _note_stake(episodes, index)
            if has_terminated(ring, index):
                episodes.endings[episodes.n_endings % N_ENDINGS] = number
                episodes.n_endings += 1
            allowed = max(LEAST_STINT, STINT_EPISODES * episodes.longest, STINT_SHARE * number / ring.n_envs)
            is_long = 1 + (number - episodes.stint_firsts[env]) // ring.n_envs >= min(allowed, LONGEST_STINT)
            episodes.is_done[env] = is_done = ring.dones[index] > 0
            episodes.is_interrupted[env] = is_long and not is_done
            episodes.has_breaks |= is_done or (is_long and episodes.interrupts)
            has_ended |= is_done
            if is_done or is_long:
                episodes.record_stints -= 1
        episodes.n_read += ring.n_envs
    return has_ended
