"""Finding the loops that only an agent with a partial view would walk.

In a fully observed task the Q-values themselves keep a greedy policy out of loops that do not pay, so nothing
is marked down and the best policy stays the best. Where different states look alike, no Q-values are right
for all of them, and a greedy policy that comes back to an observation circles for ever.
"""

import numpy as np

from sb3_ext.compiled.hashing import ABSENT, HashMap, find, mixed, put
from sb3_ext.compiled.jit import Flags, Indices, inlined, part
from sb3_ext.compiled.structs import Struct
from sb3_ext.replay.ring import Ring, has_terminated

# Tables of state-action pairs start afresh at this size.
MAX_PAIRS = 100_000
# Chance counts as rare while this share of the pairs repeated in an episode had the same outcome.
PREDICTABLE_SHARE = 0.7
# Chance alone makes the two counts of ``is_aliased`` equal. It takes this much more to rule chance out.
EVIDENCE_RATIO, LEAST_EVIDENCE = 2, 20


class FutileLoops(Struct):
    """Marks the steps at both ends of each loop in which nothing paid."""

    # For each transition:
    opens: Flags  # whether its episode came back to the state that it left
    closes: Flags  # whether it was the step that came back
    has_stayed: Flags  # whether its pair has left the state as it was, in its episode so far
    earlier: Indices  # if it is its episode's first try of a pair: the first outcome in an earlier episode
    first_outcomes: HashMap  # by pair
    worth_retrying: HashMap  # the pairs that have done nothing at first, and then worked
    n_repeats: int  # how often an episode has tried a pair again
    n_alike: int  # how often the outcome was then the same
    like_this_episode: int
    like_the_earlier: int

    def __init__(self, size: int) -> None:
        super().__init__(first_outcomes=HashMap(MAX_PAIRS), worth_retrying=HashMap(MAX_PAIRS))
        self.opens, self.closes, self.has_stayed = np.zeros((3, size), bool)
        self.earlier = np.zeros(size, np.int64)

    @property
    def is_aliased(self) -> bool:
        """Whether outcomes depend on something that lasts for an episode and that observations do not show.

        Take a pair's outcome x in an earlier episode, and its first two, y and z, in this one. If the
        observation is the whole state, x and z are drawn alike, so y = z != x is as likely as y = x != z.
        """
        return self.like_this_episode > EVIDENCE_RATIO * self.like_the_earlier + LEAST_EVIDENCE

    @property
    def are_to_blame(self) -> bool:
        """Whether it is the partial view that brings the agent back, and not chance."""
        return self.is_aliased and self.n_alike >= PREDICTABLE_SHARE * self.n_repeats


@inlined
def outcome_key(ring: Ring, index: int) -> int:
    """A hash of where a transition led, with any noise, since what looks like noise may decide the reward."""
    return mixed(ring.next_observations[index], int(has_terminated(ring, index)))


@inlined
def _outcome(ring: Ring, index: int) -> int:
    """The same with its reward, in 32 bits."""
    reward = np.float32(ring.rewards[index]).view(np.int32)
    return mixed(outcome_key(ring, index), np.int64(reward)) & 0xFFFFFFFF  # type: ignore[arg-type]


@part
def compare_outcomes(loops: FutileLoops, ring: Ring, index: int, last_try: int) -> None:
    """Count the evidence for ``is_aliased``. ``last_try`` is the episode's last step with the same pair."""
    pair, outcome = ring.pair_keys[index], _outcome(ring, index)
    loops.earlier[index] = find(loops.first_outcomes, pair) if last_try == ABSENT else ABSENT
    if last_try == ABSENT:
        put(loops.first_outcomes, pair, outcome)
        return
    before, earlier = _outcome(ring, last_try), loops.earlier[last_try]
    loops.n_repeats += 1
    loops.n_alike += before == outcome
    if earlier != ABSENT:
        loops.like_this_episode += before == outcome != earlier
        loops.like_the_earlier += before == earlier != outcome


@part
def mark_loop(loops: FutileLoops, ring: Ring, index: int, last_try: int, opening: int) -> None:
    """``opening`` is the step that began an unpaid loop which this one closes, if there is one."""
    had_stayed = last_try != ABSENT and loops.has_stayed[last_try]
    loops.has_stayed[index] = had_stayed or opening == index
    if had_stayed and opening != index:
        put(loops.worth_retrying, ring.pair_keys[index], 1)
    loops.opens[index], loops.closes[index] = False, opening != ABSENT
    if opening != ABSENT:
        loops.opens[opening] = True


@inlined
def loop_share(loops: FutileLoops, ring: Ring, index: int, opening: float, closing: float) -> float:
    """The share of its value that this transition loses, given the costs of opening and closing a loop."""
    share = max(opening * loops.opens[index], closing * loops.closes[index])
    return share if share and find(loops.worth_retrying, ring.pair_keys[index]) == ABSENT else 0.0
