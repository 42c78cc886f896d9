"""The finite environments as plain text."""

import gymnasium as gym
import numpy as np

from gym_hardexplore.envs.chain import RandomisedChain
from gym_hardexplore.envs.deep_sea import DeepSea
from gym_hardexplore.envs.maze import RandomMaze

CHAIN_COLUMNS = 50


def draw_text(env: gym.Env) -> str:
    """Draw the agent (``@``), its trail (``o``), the goal (``G``), other states (``.``) and walls (``#``)."""
    core = env.unwrapped
    if isinstance(core, RandomMaze):
        grid, goal = np.where(core.walls, "#", " "), core.goal_id
        rows, columns = np.transpose(core.positions)
    elif isinstance(core, DeepSea):
        grid, goal = np.full((core.size, core.size), " "), core.n_states - 1
        rows, columns = np.tril_indices(core.size)
    elif isinstance(core, RandomisedChain):
        rows, columns = np.divmod(np.arange(core.length), CHAIN_COLUMNS)
        grid, goal = np.full((rows[-1] + 1, CHAIN_COLUMNS), " "), core.length - 1
    else:
        raise ValueError(f"{type(core).__name__} has no text picture; the chain, maze and DeepSea do")
    snapshot = core.snapshot()
    trail = [state for state in snapshot.trail if state >= 0]
    marks = np.full(core.n_states, ".")
    for states, character in ((trail, "o"), ([goal], "G"), (trail[-1:], "@")):
        marks[states] = character
    grid[rows, columns] = marks
    status = f"step {snapshot.steps}/{core.horizon}  return {snapshot.episode_return:.6g}"
    return "\n".join([status, *("".join(row).rstrip() for row in grid)]) + "\n"
