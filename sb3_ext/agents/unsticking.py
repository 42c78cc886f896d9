"""The short memory with which ``predict`` leaves a loop that a partial view has led it into."""

from typing import Any

import numpy as np

# Taken off an action's value, in units, for each time that it was lately tried on the same observation.
REPEAT_PENALTY = 0.01
REMEMBERED_STEPS = 256

State = tuple[np.ndarray, ...]


def recent_pairs(state: State | None, episode_start: Any, n_envs: int) -> np.ndarray:
    """Hashes of each env's latest state-action pairs, shaped (n_envs, steps). 0 stands for none."""
    shape = n_envs, REMEMBERED_STEPS
    if state is None:
        return np.zeros(shape, np.int64)
    if len(state) != 1 or np.shape(state[0]) != shape:
        raise ValueError(f"state must be None, or what predict last returned for these {n_envs} envs")
    is_new = np.zeros(n_envs, bool) if episode_start is None else np.asarray(episode_start, bool)
    return np.where(is_new.reshape(-1, 1), 0, state[0])


def pair_hashes(rows: np.ndarray, n_actions: int) -> np.ndarray:
    """For each flattened observation and action, shaped (n_envs, actions)."""
    keys = [hash(row.tobytes()) for row in rows]
    return np.array([[hash((key, action)) for action in range(n_actions)] for key in keys], np.int64)


def without_repeats(values: np.ndarray, pairs: np.ndarray, recent: np.ndarray) -> np.ndarray:
    """Q - penalty N, where N counts each of ``pairs`` among the ``recent`` ones."""
    return values - REPEAT_PENALTY * (pairs[:, :, None] == recent[:, None]).sum(2)


def remembering(recent: np.ndarray, pairs: np.ndarray, actions: np.ndarray) -> State:
    return (np.hstack([recent[:, 1:], np.take_along_axis(pairs, actions[:, None], 1)]),)
