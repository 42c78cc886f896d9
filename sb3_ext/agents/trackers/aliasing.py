"""Finding the loops that only an agent with a partial view would walk. It is read from the buffer, not saved.

In a fully observed task the Q-values themselves keep a greedy policy out of loops that do not pay, so nothing
is marked down and the best policy stays the best. Where different states look alike, no Q-values are right
for all of them, and a greedy policy that comes back to an observation circles for ever.
"""

from dataclasses import dataclass, field

import numpy as np

from sb3_ext.buffers import TransitionBuffer

# Tables of state-action pairs start afresh at this size.
MAX_PAIRS = 100_000
# Chance counts as rare while this share of the pairs repeated in an episode had the same outcome.
PREDICTABLE_SHARE = 0.7
# Chance alone makes the two counts of ``is_aliased`` equal. It takes this much more to rule chance out.
EVIDENCE_RATIO, LEAST_EVIDENCE = 2, 20


@dataclass
class Trail:
    """One episode so far. Observations, pairs and outcomes are hashes, so that no image is kept alive."""

    last_paid: int = -1  # the number of the last step that paid or terminated
    outcomes: dict[int, int] = field(default_factory=dict)  # each pair's latest
    earlier: dict[int, int] = field(default_factory=dict)  # each pair's first, in an earlier episode
    stayed: set[int] = field(default_factory=set)  # the pairs that have left the observation as it was


class FutileLoops:
    """Marks the steps at both ends of each loop in which nothing paid.

    :ivar opens: for each transition, whether its episode came back to the observation that it left
    :ivar closes: for each, whether it was the step that came back
    :ivar n_repeats: how often an episode has tried a pair again
    """

    def __init__(self, buffer: TransitionBuffer) -> None:
        self.buffer = buffer
        self.opens, self.closes = np.zeros((2, buffer.keys.size), bool)
        self.n_repeats = self._n_alike = self._like_this_episode = self._like_the_earlier = 0
        self._pairs = np.zeros(buffer.keys.size, np.int64)
        self._first_outcomes: dict[int, int] = {}
        self._worth_retrying: set[int] = set()

    @property
    def is_aliased(self) -> bool:
        """Whether outcomes depend on something that lasts for an episode and that observations do not show.

        Take a pair's outcome x in an earlier episode, and its first two, y and z, in this one. If the
        observation is the whole state, x and z are drawn alike, so y = z != x is as likely as y = x != z.
        """
        return self._like_this_episode > EVIDENCE_RATIO * self._like_the_earlier + LEAST_EVIDENCE

    @property
    def are_to_blame(self) -> bool:
        """Whether it is the partial view that brings the agent back, and not chance."""
        return self.is_aliased and self._n_alike >= PREDICTABLE_SHARE * self.n_repeats

    def costs(self, indices: np.ndarray, opening: float, closing: float) -> np.ndarray | None:
        """The share of its value that each of these transitions loses, if any does."""
        if not self.are_to_blame:
            return None
        opens, closes = self.opens.take(indices), self.closes.take(indices)
        return np.maximum(opens * np.float32(opening), closes * np.float32(closing))

    def add(self, trail: Trail, number: int, left_at: int, base: float) -> None:
        """Take in the buffer's transition of this number.

        :param left_at: the number of the episode's last step from the observation that this one reached
        :param base: a reward up to this does not count as paying
        """
        buffer, size = self.buffer, len(self._pairs)
        index = number % size
        reward, terminated = (
            buffer.rewards.item(index),
            buffer.dones.item(index) > buffer.timeouts.item(index),
        )
        self._pairs[index] = pair = hash((buffer.plain_hashes.item(index), buffer.actions.item(index)))
        self._compare(trail, pair, hash((buffer.hashes.item(index + size), reward, terminated)))
        if terminated or reward > base:
            trail.last_paid = number
        if left_at == number and trail.last_paid < number:
            trail.stayed.add(pair)
        elif pair in trail.stayed:
            self._excuse(pair)
        self.opens[index] = self.closes[index] = False
        if left_at > max(number - size, trail.last_paid):
            self.closes[index] = pair not in self._worth_retrying
            self.opens[left_at % size] = self._pairs.item(left_at % size) not in self._worth_retrying

    def _compare(self, trail: Trail, pair: int, outcome: int) -> None:
        if pair in trail.outcomes:
            before = trail.outcomes[pair]
            self.n_repeats += 1
            self._n_alike += before == outcome
            if (earlier := trail.earlier.pop(pair, None)) is not None:
                self._like_this_episode += before == outcome != earlier
                self._like_the_earlier += before == earlier != outcome
        else:
            if pair in self._first_outcomes:
                trail.earlier[pair] = self._first_outcomes[pair]
            elif len(self._first_outcomes) >= MAX_PAIRS:
                self._first_outcomes.clear()
            self._first_outcomes[pair] = outcome
        trail.outcomes[pair] = outcome

    def _excuse(self, pair: int) -> None:
        """It did nothing at first and then worked, so trying it again is no waste."""
        if pair not in self._worth_retrying:
            if len(self._worth_retrying) >= MAX_PAIRS:
                self._worth_retrying.clear()
            self._worth_retrying.add(pair)
            is_its = self._pairs == pair
            self.opens[is_its] = self.closes[is_its] = False
