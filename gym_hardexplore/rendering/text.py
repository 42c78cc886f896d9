"""The finite environments as plain text."""

from typing import Any

import gymnasium as gym
import numpy as np

from gym_hardexplore.rendering.frame import can_draw, view_of


def draw_text(env: gym.Env) -> str:
    """Draw the agent (``@``), its trail (``o``), the goal (``G``), other states (``.``) and walls (``#``)."""
    core: Any = env.unwrapped
    if not (can_draw(core) and (layout := view_of(core).text_layout(core))):
        raise ValueError(f"{type(core).__name__} has no text picture; the chain, maze and DeepSea do")
    grid, rows, columns = layout
    snapshot = core.snapshot()
    trail = [state for state in snapshot.trail if state >= 0]
    marks = np.full(core.n_states, ".")
    for states, character in ((trail, "o"), ([core.goal_id], "G"), (trail[-1:], "@")):
        marks[states] = character
    grid[rows, columns] = marks
    status = f"step {snapshot.steps}/{core.horizon}  return {snapshot.episode_return:.6g}"
    return "\n".join([status, *("".join(row).rstrip() for row in grid)]) + "\n"
