import io

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from gym_hardexplore.envs.chain import RandomisedChain
from gym_hardexplore.envs.phase_grid import PhaseGrid
from gym_hardexplore.rendering import Overlay, draw, style
from gym_hardexplore.rendering.overlay import COLOURS
from sb3_ext import UniqueStateVisitCallback


def walk(env, steps, visits=None, **kwargs):
    visits = visits or UniqueStateVisitCallback()
    model = DQN("MlpPolicy", env, learning_starts=10**6, train_freq=1, buffer_size=10, seed=0, **kwargs)
    model.learn(steps, callback=visits)
    model.env.close()
    return visits


def colours_on(frame, env, cell, n_cells):
    """The commonest colour of the pixels that the environment's picture gives to one cell."""
    lit = [
        draw(env, Overlay(np.arange(n_cells) == at, "", limits=(0, 1)), agent=False) for at in (cell, n_cells)
    ]
    colours, counts = np.unique(frame[(lit[0] != lit[1]).any(axis=2)], axis=0, return_counts=True)
    return tuple(colours[counts.argmax()])


@pytest.mark.parametrize(
    ("env_id", "arguments"),
    [
        ("RandomisedChain-v0", {"length": 30}),
        ("RandomMaze-v0", {"layout_seed": 3, "cells": 4}),
        ("DeepSea-v0", {"size": 12}),
        ("CartPoleSwingUp-v0", {"height_threshold": 0.9}),
    ],
)
def test_the_busiest_cell_is_brightest_and_an_unseen_one_is_blank(env_id, arguments):
    env = gym.make(env_id, **arguments)
    visits = walk(env, 60, UniqueStateVisitCallback(key=lambda observation: 0))
    counts, n_cells, frame = visits.visit_map.visits, visits.visit_map.n_cells, visits.heatmap()
    assert sum(counts.values()) >= 61
    assert colours_on(frame, env, max(counts, key=counts.get), n_cells) == tuple(COLOURS[-1])
    assert n_cells - 2 not in counts
    assert colours_on(frame, env, n_cells - 2, n_cells) == style.FLOOR
    assert visits.heatmap((300, 200)).shape == (200, 300, 3)


def test_wrappers_do_not_move_the_swing_ups_visits():
    def cells(wrap):
        return walk(wrap(DummyVecEnv([lambda: gym.make("CartPoleSwingUp-v0")])), 200).visit_map.visits

    plain = cells(lambda env: env)
    row, column = divmod(next(iter(plain)), PhaseGrid.columns)
    assert row == PhaseGrid.rows // 2 and column in (0, PhaseGrid.columns - 1)  # hanging, at rest
    assert len(plain) > 3
    assert cells(VecNormalize) == cells(lambda env: VecFrameStack(env, 2)) == plain


def test_a_subclass_that_cannot_be_pickled_is_drawn_from_other_processes():
    class Local(RandomisedChain):
        pass

    visits = walk(SubprocVecEnv([lambda: Local(12, mapping_seed=1), lambda: Local(12)], "fork"), 20)
    assert visits.visit_map.visits == visits.counts
    busiest = max(visits.counts, key=visits.counts.get)
    assert colours_on(visits.heatmap(), RandomisedChain(12), busiest, 12) == tuple(COLOURS[-1])


def test_each_reason_for_having_no_heatmap_is_given():
    with pytest.raises(ValueError, match="nothing has been counted"):
        UniqueStateVisitCallback().heatmap()
    with pytest.raises(ValueError, match="only the chain, maze"):
        walk("FrozenLake-v1", 2).heatmap()
    mazes = DummyVecEnv([lambda seed=seed: gym.make("RandomMaze-v0", layout_seed=seed) for seed in (1, 2)])
    with pytest.raises(ValueError, match="differ in shape"):
        walk(mazes, 2).heatmap()
    for env_id, cause in (("FrozenLake-v1", "only the chain, maze"), ("DeepSea-v0", "tensorboard_log")):
        with pytest.raises(ValueError, match=cause):
            walk(env_id, 2, UniqueStateVisitCallback(heatmap_every=1))


def test_tensorboard_gets_heatmaps_on_schedule_and_at_the_end(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    visits = walk("DeepSea-v0", 25, UniqueStateVisitCallback(heatmap_every=10), tensorboard_log=str(tmp_path))
    images = events.EventAccumulator(str(tmp_path / "DQN_1")).Reload().Images("exploration/heatmap")
    assert [image.step for image in images] == [10, 20, 25]
    np.testing.assert_array_equal(Image.open(io.BytesIO(images[-1].encoded_image_string)), visits.heatmap())
