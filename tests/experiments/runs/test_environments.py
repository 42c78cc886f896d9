import gymnasium as gym
import numpy as np
import pytest

from sb3_ext.experiments.runs.environments import make_env
from sb3_ext.experiments.runs.spec import RunSpec
from sb3_ext.experiments.runs.wrapping import with_listed_actions


def acting_in(space):
    return gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda action: action, space)


@pytest.mark.parametrize("agent", ["stable_baselines3:PPO", "sb3_ext:BonusDQN", "dqn"])
def test_only_stock_dqn_gets_continuous_actions_as_a_list(agent):
    assert make_env(RunSpec("stable_baselines3:DQN", "Pendulum-v1")).action_space == gym.spaces.Discrete(3)
    assert make_env(RunSpec(agent, "Pendulum-v1")).action_space == gym.spaces.Box(-2, 2, (1,))


def test_listed_actions_are_each_dimensions_ends_and_middle():
    env = with_listed_actions(acting_in(gym.spaces.Box(np.float32([-1, 0]), np.float32([1, 4]))))
    listed = [env.action(index).tolist() for index in range(env.action_space.n)]
    assert listed == [[x, y] for x in (-1, 0, 1) for y in (0, 2, 4)]


@pytest.mark.parametrize("space", [gym.spaces.Box(0, np.inf, (1,)), gym.spaces.Box(0, 1, (7,))])
def test_actions_that_cannot_be_listed_are_refused(space):
    with pytest.raises(ValueError, match="a bounded Box of at most 6 dimensions"):
        with_listed_actions(acting_in(space))
