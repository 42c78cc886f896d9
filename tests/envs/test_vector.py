"""gym.make_vec on the whole registry, across the ends of episodes."""

import gymnasium as gym
import numpy as np
import pytest

from gym_hardexplore import ENVIRONMENTS


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("env_id", ENVIRONMENTS)
def test_a_worker_follows_a_single_environment_through_its_resets(env_id, mode):
    envs, single = gym.make_vec(env_id, 2, vectorization_mode=mode), gym.make(env_id)
    assert np.array_equal(envs.reset(seed=4)[0][1], single.reset(seed=5)[0])
    ended = False
    for action in [1, 0, 1, 1, 0] * 5:
        step = envs.step(np.array([0, action]))
        expected = (single.reset()[0], 0, False, False) if ended else single.step(action)[:4]
        np.testing.assert_equal([part[1] for part in step[:4]], list(expected))
        ended = expected[2] or expected[3]
    envs.close()
