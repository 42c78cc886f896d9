"""Which inputs a bonus should heed most: those that an action changes by themselves.

In a view that moves with the agent, a step changes most cells, and a new layout is new in all of them. Taking
a key changes two. If those two count for more, a familiar thing is familiar in any room, and an action that
has not been tried on it is new in any room.
"""

from collections.abc import Iterable

import numpy as np

# A cell is taken to have changed this many more times under each action, as it does under all of them.
PRIOR_CHANGES = 2
# A cell is in focus from this ``aloneness``, and then counts so many times as much as the others.
LEAST_ALONENESS, WEIGHT = 4, 30


def focus_weights(aloneness: np.ndarray) -> np.ndarray:
    """Their root mean square is 1."""
    weights = np.where(aloneness >= LEAST_ALONENESS, WEIGHT, 1)
    return weights / np.sqrt(np.mean(weights**2))


def aloneness_of(changes: Iterable[tuple[np.ndarray, float]]) -> np.ndarray:
    """For each cell, how many times more nearly alone it changes than the usual cell does.

    That goes by the mean of 1 / (the cells that changed) over the steps that changed it, under the
    action for which that is greatest. What changes whatever is done, such as a clock, gains nothing by it.

    :param changes: for each action, the cells that each of a sample of its steps changed, as flags shaped
        (steps, cells), and the share of its steps that change anything. The sample is of those
    """
    rows = [
        (flags.T @ (1 / flags.sum(1).clip(1)), flags.sum(0), flags.sum(0) * share / max(len(flags), 1))
        for flags, share in changes
    ]
    credits, counts, chances = np.array(rows).swapaxes(0, 1)
    if not counts.any():
        return np.ones(counts.shape[1])
    overall = credits.sum(0) / counts.sum(0).clip(1)
    aloneness = ((credits + PRIOR_CHANGES * overall) / (counts + PRIOR_CHANGES)).max(0)
    return aloneness * (1 - chances.min(0)) / np.median(aloneness[counts.any(0)])
