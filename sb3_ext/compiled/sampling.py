"""Drawing runs of steps from a replay buffer's arrays, and merging their repeated observations."""

import numpy as np

from sb3_ext.compiled.jit import Chances, Flags, IndexTable, Indices, kernel


@kernel
def draw_runs(
    chances: Chances,
    favoured: Indices,
    recent_fraction: float,
    recent_steps: int,
    length: int,
    count: int,
    continues: Flags,
    n_envs: int,
    end: int,
    stored: int,
) -> tuple[Indices, Flags]:
    """``count`` flat indices in runs of one env's steps, and whether each is followed by its successor.

    Each run lies at random around one step: a ``favoured`` one, or else a recent one or any. It carries
    on over an episode's end, since stopping there would draw endings less often than other steps.

    :param chances: three uniform numbers for each run
    :param end: the index after the newest of the ``stored`` steps
    """
    size, steps, follows = len(continues), np.empty(count, np.int64), np.empty(count, np.bool_)
    for start in range(0, count, length):
        run, own_length = start // length, min(length, count - start)
        if run < len(favoured):
            age = (end - 1 - favoured[run]) % size
        else:
            span = min(recent_steps, stored) if chances[run, 0] < recent_fraction else stored
            age = int(chances[run, 1] * span)
        # Ages wrap round within what is stored, so that every step is as likely as any other.
        age += int(chances[run, 2] * own_length) * n_envs
        for i in range(start, start + own_length):
            steps[i] = (end - 1 - (age - (i - start) * n_envs) % stored) % size
            follows[i] = i + 1 < start + own_length and continues[steps[i]]
    return steps, follows


@kernel
def merge(hashes: Indices, first: Indices, second: Indices, merging: bool, table: IndexTable) -> int:
    """Count the distinct ``hashes`` at the places ``first`` and then ``second``.

    ``table`` gets three rows: each place's number among them, and each one's place and hash.
    """
    total, count = len(first) + len(second), 0
    numbers = np.full(2 * total + 1, -1, np.int64)
    for i in range(total):
        place = first[i] if i < len(first) else second[i - len(first)]
        slot = hashes[place] % len(numbers)
        while numbers[slot] >= 0 and not (merging and table[2, numbers[slot]] == hashes[place]):
            slot = (slot + 1) % len(numbers)
        if numbers[slot] < 0:
            numbers[slot], table[1, count], table[2, count] = count, place, hashes[place]
            count += 1
        table[0, i] = numbers[slot]
    return count
