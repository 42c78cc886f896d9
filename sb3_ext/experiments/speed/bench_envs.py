"""The environments' speed beside Minigrid's and bsuite's, under random actions."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_ext.experiments.speed.timing import Choice, Comparison, Work, compare, everything

FOUR_ROOMS = "MiniGrid-FourRooms-v0"
TILE_SIZE = 38  # Its 19 tiles then make a frame 722 pixels square, beside our 720.
STEPS = 500
FRAMES = 10


def measure(seconds: float, is_chosen: Choice = everything) -> list[Comparison]:
    """Run each side of each comparison for about ``seconds``. One whose peer is missing is skipped."""

    def maze(render: bool) -> tuple[Work, Work]:
        mode = "rgb_array" if render else None
        theirs = gym.make(f"minigrid:{FOUR_ROOMS}", render_mode=mode, tile_size=TILE_SIZE)
        return _gymnasium_work(gym.make("RandomMaze-v0", render_mode=mode)), _gymnasium_work(theirs)

    def deep_sea() -> tuple[Work, Work]:
        theirs = import_module("bsuite.environments.deep_sea").DeepSea(10, seed=0, mapping_seed=42)
        return _gymnasium_work(gym.make("DeepSea-v0", size=10)), _bsuite_work(theirs)

    def swing_up() -> tuple[Work, Work]:
        theirs = import_module("bsuite.experiments.cartpole_swingup.cartpole_swingup").CartpoleSwingup(seed=0)
        return _gymnasium_work(gym.make("CartPoleSwingUp-v0")), _bsuite_work(theirs)

    contests = [
        ("maze step", FOUR_ROOMS, "steps", "minigrid", lambda: maze(render=False)),
        ("maze render", FOUR_ROOMS, "frames", "minigrid", lambda: maze(render=True)),
        ("DeepSea step", "bsuite", "steps", "bsuite", deep_sea),
        ("swing-up step", "bsuite", "steps", "bsuite", swing_up),
    ]
    comparisons = []
    for task, peer, unit, package, build in contests:
        if not is_chosen(task):
            continue
        if find_spec(package) is None:
            comparisons.append(Comparison(task, peer, unit, skipped=f"needs pip install {package}"))
        else:
            comparisons.append(compare(task, peer, unit, *build(), seconds))
    return comparisons


def _gymnasium_work(env: Any) -> Work:
    """Steps through ``gym.make``'s wrappers. With a render mode, each step is also drawn."""
    render = env.render_mode is not None
    rng = np.random.default_rng(0)
    env.reset(seed=0)

    def work() -> int:
        actions = rng.integers(env.action_space.n, size=FRAMES if render else STEPS).tolist()
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if render:
                env.render()
            if terminated or truncated:
                env.reset()
        return len(actions)

    return work


def _bsuite_work(env: Any) -> Work:
    rng, n_actions = np.random.default_rng(0), env.action_spec().num_values
    env.reset()

    def work() -> int:
        for action in rng.integers(n_actions, size=STEPS).tolist():
            if env.step(action).last():
                env.reset()
        return STEPS

    return work
