"""The columns of replay, in which the newest transitions overwrite the oldest."""

from typing import Any

import numpy as np

from sb3_ext.compiled.hashing import mixed
from sb3_ext.compiled.jit import F, Flags, FlagTable, IndexTable, Indices, Matrix, Vector, inlined, kernel
from sb3_ext.compiled.structs import Struct
from sb3_ext.replay.groups import Groups, drop_oldest, join


class Ring(Struct):
    """Transition number t has the index t % size, and was taken by env t % n_envs.

    An observation is what the networks see, and a state is what counts as the same again: the observation
    without its noise. Both are ids. A column that is not in use has no rows.
    """

    size: int
    n_envs: int
    n_added: int
    observations: Indices
    next_observations: Indices
    states: Indices
    next_states: Indices
    actions: IndexTable  # one output of each head
    positions: Matrix  # along each head, if any is fine
    rewards: Vector
    dones: Vector
    timeouts: Vector
    continues: Flags  # whether this env's next transition is the episode's next step
    legal: FlagTable  # for each output
    next_legal: FlagTable
    masks: FlagTable  # whether each member of an ensemble learns from it
    noise: Matrix  # on each member's reward
    earned: Vector  # its bonus, if that is worked out only once. NaN until it has been
    memories: Matrix  # after the step
    pair_keys: Indices  # a hash of the state and the action
    pairs: Groups

    def __init__(self, size: int, n_envs: int, n_heads: int) -> None:
        super().__init__(size=size, n_envs=n_envs, pairs=Groups(size), continues=np.zeros(size, bool))
        self.observations, self.next_observations, self.pair_keys = np.zeros((3, size), np.int64)
        self.states, self.next_states = self.observations, self.next_observations
        self.actions = np.zeros((size, n_heads), np.int64)
        self.rewards, self.dones, self.timeouts = np.zeros((3, size), F)
        self.legal = self.next_legal = self.masks = np.ones((0, 0), bool)
        self.noise, self.earned = np.zeros((0, 0), F), np.zeros(0, F)
        self.memories = self.positions = np.zeros((0, 0), F)

    @property
    def n_stored(self) -> int:
        return min(self.n_added, self.size)

    @property
    def newest_row(self) -> slice:
        """The indices of each env's last transition."""
        first = (self.n_added - self.n_envs) % self.size
        return slice(first, first + self.n_envs)

    def newest(self, count: int) -> np.ndarray:
        """Indices of the last ``count`` transitions (or all, if fewer), oldest first."""
        return np.arange(self.n_added - min(count, self.n_stored), self.n_added) % self.size

    def terminations(self, indices: Any) -> np.ndarray:
        """``has_terminated``, for many."""
        return self.dones[indices] > self.timeouts[indices]


@inlined
def has_terminated(ring: Ring, index: int) -> bool:
    """Whether this transition really ended its episode, as opposed to timing out."""
    return ring.dones[index] > ring.timeouts[index]


@kernel
def pair_key(state: int, action: Indices) -> int:
    for output in action:
        state = mixed(state, output)
    return state


@kernel
def append(
    ring: Ring,
    observation: int,
    state: int,
    action: Indices,
    reward: float,
    next_observation: int,
    next_state: int,
    done: bool,
    timeout: bool,
) -> None:
    """Store the next env's step."""
    index = ring.n_added % ring.size
    before = (index - ring.n_envs) % ring.size
    if ring.n_added >= ring.size:
        drop_oldest(ring.pairs, ring.pair_keys[index])
    # Comparing observations also catches the silent reset after loading, or after set_env.
    ring.continues[before] = not ring.dones[before] and ring.next_observations[before] == observation
    ring.continues[index] = False
    ring.observations[index], ring.next_observations[index] = observation, next_observation
    ring.states[index], ring.next_states[index] = state, next_state
    ring.rewards[index], ring.dones[index], ring.timeouts[index] = reward, done, timeout
    for head in range(len(action)):
        ring.actions[index, head] = action[head]
    if len(ring.earned):
        ring.earned[index] = 0
    for output in range(ring.legal.shape[1]):
        ring.legal[index, output] = ring.next_legal[index, output] = True
    ring.pair_keys[index] = pair_key(state, action)
    join(ring.pairs, ring.pair_keys[index], index)
    ring.n_added += 1


@kernel
def group_pairs(ring: Ring) -> None:
    """Fill an empty ``pairs`` from the columns."""
    for number in range(max(ring.n_added - ring.size, 0), ring.n_added):
        index = number % ring.size
        ring.pair_keys[index] = pair_key(ring.states[index], ring.actions[index])
        join(ring.pairs, ring.pair_keys[index], index)
