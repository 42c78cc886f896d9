import gymnasium as gym
import numpy as np
import pytest

from gym_hardexplore.envs.chain import RandomisedChain


@pytest.mark.parametrize(("length", "horizon"), [(2, 11), (20, 29), (100, 109), (10_000, 10_009)])
@pytest.mark.parametrize("move", [0, 1])
def test_walking_one_way_until_the_time_is_up(length, horizon, move):
    env = RandomisedChain(length)
    env.reset()
    steps = [env.step(env.action_for(move))[1:4] for _ in range(horizon)]
    assert sum(step[0] for step in steps) == pytest.approx(11 if move else 0.001 * (horizon - 1))
    assert sum(step[0] for step in steps) <= env.optimal_return
    assert [step[1:] for step in steps] == [(False, False)] * (horizon - 1) + [(False, True)]


def test_the_observation_is_a_thermometer_and_the_plain_order_is_left_right():
    env = gym.make("RandomisedChain-v0", length=4, randomise_actions=False)
    observation, info = env.reset()
    assert observation.tolist() == [1, 1, 0, 0] and observation.dtype == np.float32
    assert info == {"state_id": 1}
    assert env.step(1)[0].tolist() == [1, 1, 1, 0]
    assert [env.step(0)[0].sum() for _ in range(3)] == [2, 1, 1]


def test_the_default_action_map_never_changes():
    env = RandomisedChain()
    right = env.model().next_states[:12, :, 0].argmax(axis=1)
    assert right.tolist() == [1, 1, 1, 1, 0, 1, 0, 1, 1, 0, 1, 1]
