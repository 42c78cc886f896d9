import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as sb3_check_env

from gym_hardexplore.envs.dirichlet_mdp import DirichletMDP
from sb3_ext.classic import policy_value, value_iteration


def test_both_checkers_pass_without_a_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gym.make("DirichletMDP-v0").unwrapped)
        sb3_check_env(gym.make("DirichletMDP-v0").unwrapped)


@pytest.mark.parametrize("concentration", [3, 9])
def test_the_prior_has_the_stated_concentration(concentration):
    # Half of the outcomes pay, so a mean reward is Beta(beta / 2, beta / 2).
    rewards = DirichletMDP(actions=50, horizon=50, concentration=concentration).model().rewards
    assert rewards.mean() == pytest.approx(0.5, abs=0.01)
    assert rewards.var() == pytest.approx(1 / (4 * (concentration + 1)), rel=0.04)


def test_steps_follow_the_model():
    env = DirichletMDP(states=3, horizon=2, mapping_seed=1)
    env.reset(seed=0)
    model, outcomes = env.model(), []
    for _ in range(4000):
        env.reset()
        observation, reward, terminated, _, info = env.step(1)
        assert not terminated and np.array_equal(observation, env.observation_of(info["state_id"]))
        outcomes.append((info["state_id"], reward))
    states, rewards = np.array(outcomes).T
    assert model.next_states[0, 1].tolist() == [3, 4, 5]
    assert [np.mean(states == s) for s in (3, 4, 5)] == pytest.approx(model.probabilities[0, 1], abs=0.025)
    assert set(rewards) == {0, 1} and rewards.mean() == pytest.approx(model.rewards[0, 1], abs=0.025)
    observation, _, terminated, truncated, info = env.step(0)
    assert (terminated, truncated, info["state_id"], observation.any()) == (True, False, -1, False)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


def test_step_regrets_add_up_to_the_policys_regret():
    env, total = DirichletMDP(mapping_seed=2), 0.0
    env.reset(seed=0)
    for _ in range(2000):
        env.reset()
        total += sum(env.step(0)[4]["regret"] for _ in range(4))
    assert value_iteration(env.model()).optimal_return == pytest.approx(env.optimal_return)
    regret = env.optimal_return - policy_value(env.model(), np.tile([1.0, 0.0], (16, 1)))
    assert total / 2000 == pytest.approx(regret, rel=0.05)


def test_only_the_mapping_seed_changes_the_instance():
    env = DirichletMDP(mapping_seed=3)
    env.reset(seed=9)
    assert np.array_equal(env.model().rewards, DirichletMDP(mapping_seed=3).model().rewards)
    assert not np.array_equal(env.model().rewards, DirichletMDP(mapping_seed=4).model().rewards)


def test_text_and_frame_show_a_row_for_each_period():
    env = DirichletMDP(states=3, horizon=2, render_mode="ansi")
    env.reset()
    assert env.render() == "A..\n..."
    env.render_mode = "rgb_array"
    frame = env.render()
    assert frame.shape == (64, 96, 3) and frame[16, 16].tolist() != frame[16, 48].tolist()


@pytest.mark.parametrize(
    "arguments", [{"states": 0}, {"states": 10**4}, {"concentration": 0}, {"horizon": 1.5}]
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        DirichletMDP(**arguments)
