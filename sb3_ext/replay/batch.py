"""What a learner is given for one update: the transitions, and how their targets are built."""

import numpy as np

from sb3_ext.compiled.jit import F, Flags, FlagTable, IndexTable, Indices, Matrix, Vector, kernel
from sb3_ext.compiled.structs import Struct


class Batch(Struct):
    """n transitions, in arrays that each update fills again. An action is one output of each head."""

    indices: Indices  # (n,): their places in replay
    follows: Flags  # (n,): whether the next entry is this transition's successor
    lucky: Flags  # (n,): whether it was drawn for how well it turned out
    ids: Indices  # the observations, of which there are ``n_ids``. The first ``n_acted`` were acted on
    memory: Matrix  # a row for each of those. It has no columns unless the network has a memory
    n_ids: int
    n_acted: int
    rows: Indices  # (n,): the place of s among ``ids``
    next_rows: Indices  # (n,): that of s'
    heads: Indices  # where each head's outputs start, and where the last one's end
    actions: IndexTable  # (n, heads)
    positions: Matrix  # (n, heads): along those that are fine
    rewards: Matrix  # (n, members)
    ended: Flags  # (n,): whether it terminated
    discounts: Vector  # (n,): 0 after a termination
    earns: Flags  # (n,): whether a bonus counts
    optimism: Matrix  # (n, outputs): added to Q(s', .) inside the max
    costs: Vector  # (n,): the share of a positive hurried target that is taken off
    masks: Matrix  # (n, members): 1 where a member learns from the transition
    legal: FlagTable  # (n, outputs): in s
    next_legal: FlagTable  # (n, outputs): in s'
    merges: bool = True  # whether equal observations share a row
    is_bootstrapped: bool = True  # whether the ring's masks and noise are for its members

    def __init__(self, n: int, n_members: int, heads: np.ndarray, memory_size: int = 0) -> None:
        super().__init__(heads=heads, ids=np.zeros(2 * n, np.int64), follows=np.zeros(n, bool))
        self.earns, self.ended, self.lucky = np.ones(n, bool), np.zeros(n, bool), np.zeros(n, bool)
        self.indices, self.rows, self.next_rows = np.zeros((3, n), np.int64)
        self.memory = np.zeros((2 * n, memory_size), F)
        self.actions = np.zeros((n, len(heads) - 1), np.int64)
        self.positions = np.zeros(self.actions.shape, F)
        self.rewards, self.masks = np.ones((2, n, n_members), F)
        self.discounts, self.costs = np.zeros((2, n), F)
        self.optimism = np.zeros((n, heads[-1]), F)
        self.legal, self.next_legal = np.ones((2, n, heads[-1]), bool)


class Backup(Struct):
    """How targets are built from a ``Batch``. ``values/targets.py`` has the formulas."""

    double_q: bool = False
    advantage_coef: float = 0.0
    huber: bool = False
    unbiased: bool = False  # along a sequence, ``unbiased_targets``, or else the optimistic backup
    trace: float = 0.0
    cut_trace: float = 0.0
    hurried: int = -1  # the member, if any, that bears the batch's ``costs`` and imitates
    imitation: float = 0.0
    low: float = -np.inf  # V(s') is clipped to these
    high: float = np.inf
    linear_low: float = -np.inf  # see ``expanded``
    linear_high: float = np.inf


@kernel
def merge_rows(batch: Batch) -> None:
    """Given the ids of s and s' in ``rows`` and ``next_rows``, put each one's place among ``ids`` there.

    One pass of a network then serves an observation however often it occurs.
    """
    ids, size, count = batch.ids, 64, 0
    while size < 8 * len(batch.rows):
        size *= 2
    places = np.zeros(size, np.int32)  # counted from 1
    for side in range(2):
        rows, batch.n_acted = batch.next_rows if side else batch.rows, count
        for i, own in enumerate(rows):
            slot = own >> 1 & size - 1  # hindsight's are all odd
            while places[slot] and not (batch.merges and ids[places[slot] - 1] == own):
                slot = slot + 1 & size - 1
            if not places[slot]:
                places[slot], ids[count] = count + 1, own
                count += 1
            rows[i] = places[slot] - 1
    batch.n_ids = count
