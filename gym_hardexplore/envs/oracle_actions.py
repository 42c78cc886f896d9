"""Generators of small tasks whose best actions lie at random places among very many."""

from dataclasses import replace

import numpy as np

from gym_hardexplore.envs.oracle_model import END, Task

N_STAGES = 3
# For one, two and three dimensions. The tables that score a policy have a column for each combination.
N_LEVELS = 401, 81, 31
N_DIALS, N_VALUES = 4, 3


def _stages(rewards: np.ndarray) -> Task:
    """Each state leads to the next, whatever is done, and the last one ends the episode."""
    onwards = np.append(np.arange(1, N_STAGES), END)[:, None, None].repeat(rewards.shape[1], axis=1)
    return Task(onwards, np.ones(onwards.shape), rewards[..., None])


def aimed(rng: np.random.Generator) -> Task:
    """Continuous actions in one to three dimensions. Each state has a peak of reward, aslant to the axes."""
    n_dimensions = rng.integers(len(N_LEVELS)) + 1
    sizes = (N_LEVELS[n_dimensions - 1],) * n_dimensions
    places = np.indices(sizes).reshape(n_dimensions, -1).T / (sizes[0] - 1)
    misses = places - rng.uniform(0.05, 0.95, (N_STAGES, 1, n_dimensions))
    squares = (misses**2).mean(2) + misses.mean(2) ** 2
    return replace(_stages(np.exp(-squares / 0.2**2)), dials=sizes, is_continuous=True)


def agreeing(rng: np.random.Generator) -> Task:
    """Four dials. Each pays a little at one value, but one combination of other values pays most."""
    sizes = (N_VALUES,) * N_DIALS
    settings = np.indices(sizes).reshape(N_DIALS, -1).T
    lures = rng.integers(N_VALUES, size=(N_STAGES, 1, N_DIALS))
    best = (lures + rng.integers(1, N_VALUES, size=lures.shape)) % N_VALUES
    rewards = np.where((settings == best).all(2), 1, 0.6 * (settings == lures).mean(2))
    return replace(_stages(rewards), dials=sizes)
