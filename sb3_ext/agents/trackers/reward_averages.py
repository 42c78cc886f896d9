"""The mean reward of each transition that is stored more than once. It is read from the buffer, not saved."""

import math
from dataclasses import dataclass

import numpy as np

from sb3_ext.buffers import TransitionBuffer
from sb3_ext.memory import check_memory

# What a transition takes if it never repeats.
BYTES_EACH = 260


@dataclass(slots=True)
class _Repeats:
    """The stored transitions with one observation, action and outcome."""

    key: int
    first: float  # the sums are of differences from this reward, so that equal rewards stay exact
    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    draws: np.ndarray | None = None  # a standard normal for each member, once two rewards have differed

    def change(self, reward: float, by: int) -> None:
        self.count += by
        self.total += by * (reward - self.first)
        self.squares += by * (reward - self.first) ** 2

    @property
    def mean(self) -> float:
        return self.first + self.total / self.count

    @property
    def standard_error(self) -> float:
        spread = max(self.squares - self.total**2 / self.count, 0)
        return math.sqrt(spread / max(self.count - 1, 1) / self.count)


class RewardAverages:
    """Where one transition has paid different rewards, each member gets its own sample of their mean.

    :ivar so_far: for each stored transition, the mean as it was when that one was added
    """

    def __init__(self, buffer: TransitionBuffer) -> None:
        size = buffer.keys.size
        check_memory(f"averaging {size:,} rewards", size * BYTES_EACH, "lower buffer_size")
        self.buffer = buffer
        self.so_far = np.zeros_like(buffer.rewards)
        self._added = np.zeros_like(buffer.rewards)
        self._of_index = np.full(size, None)
        self._by_key: dict[int, _Repeats] = {}
        self._has_noise = False

    def add(self, index: int) -> None:
        """Take in the buffer's transition there, in place of the one that it overwrote."""
        buffer = self.buffer
        if (old := self._of_index[index]) is not None:
            old.change(self._added.item(index), -1)
            if not old.count:
                del self._by_key[old.key]
        # With their noise, since what looks like noise may decide the reward.
        here, after = buffer.hashes.item(index), buffer.hashes.item(index + buffer.keys.size)
        ended = buffer.dones.item(index) > buffer.timeouts.item(index)
        key, reward = hash((here, buffer.actions.item(index), after, ended)), buffer.rewards.item(index)
        self._of_index[index] = repeats = self._by_key.setdefault(key, _Repeats(key, reward))
        repeats.change(reward, 1)
        if reward != repeats.first and repeats.draws is None:
            repeats.draws, self._has_noise = buffer.rng.standard_normal(buffer.n_members), True
        self._added.put(index, reward)
        self.so_far.put(index, repeats.mean)

    def is_outdated(self) -> bool:
        """Whether a user has rewritten rewards since they were added. It must have had them all."""
        stored = slice(self.buffer.size())
        return not np.array_equal(self._added[stored], self.buffer.rewards[stored])

    def member_rewards(self, indices: np.ndarray) -> np.ndarray:
        """The buffer's ``member_rewards``, with each noisy reward replaced by the members' samples."""
        rewards = self.buffer.member_rewards(indices)
        if not self._has_noise:
            return rewards
        shifts = np.zeros((len(indices), self.buffer.n_members))
        for row, repeats in enumerate(self._of_index[indices].tolist()):
            if repeats.draws is not None:
                own = self._added.item(indices[row])
                shifts[row] = repeats.mean - own + repeats.standard_error * repeats.draws
        return rewards + shifts
