import json

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.evaluation import evaluate_policy

from gym_hardexplore.envs.deep_sea import time_to_learn
from sb3_ext.classic import LSVI, RLSVI
from sb3_ext.classic.experience import LinearExperience, TabularExperience
from sb3_ext.classic.lsvi import least_squares_value_iteration


def one_hot_pairs(observation):
    return np.kron(np.eye(2), observation.ravel())


def learning_time(agent, steps):
    bad = []

    def watch(scope, _):
        if scope["dones"][0]:
            bad.append(scope["infos"][0]["bad_episode"])
        return True

    agent.learn(steps, callback=watch)
    return time_to_learn(bad, stochastic=False)


@pytest.mark.parametrize("seed", [0, 1])
def test_rlsvi_learns_deep_sea_20_and_lsvi_does_not(seed):
    env = gym.make("DeepSea-v0", size=20, mapping_seed=seed)
    agent = RLSVI(env, seed=seed)
    assert learning_time(agent, 20 * 250) < 200
    assert evaluate_policy(agent, agent.get_env(), 1)[0] == pytest.approx(0.99)
    assert learning_time(LSVI(env, seed=seed), 20 * 250) is None


def test_rlsvi_takes_features_as_a_function_or_by_name():
    agent = RLSVI(gym.make("DeepSea-v0", size=6), features=one_hot_pairs, seed=0)
    assert learning_time(agent, 6 * 60) is not None
    assert json.loads(json.dumps(agent.settings()))["features"].endswith(":one_hot_pairs")
    # A (2, 2) observation is itself a feature matrix for two actions.
    named = RLSVI(gym.make("DeepSea-v0", size=2), features="numpy:asarray").learn(4)
    assert named.statistics.gram.shape == (2, 2)


def test_one_hot_features_give_the_tables_values(tmp_path):
    settings = {"epsilon": 1, "noise_variance": 2, "prior_mean": 0.7, "seed": 0}
    table = LSVI("DirichletMDP-v0", **settings).learn(1000)
    LSVI("DirichletMDP-v0", features=one_hot_pairs, **settings).learn(1000).save(tmp_path / "linear")
    linear = LSVI.load(tmp_path / "linear")
    for observation in np.eye(16)[[0, 5, 10, 15]]:
        assert linear.q_values(observation) == pytest.approx(table.q_values(observation), abs=1e-9)


def test_statistics_agree_with_regression_on_the_whole_history():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(5, 2, 3))
    states, actions, following = rng.integers([5, 2, 5], size=(60, 3)).T
    rewards, live = rng.normal(size=60), rng.random(60) < 0.8
    data = LinearExperience(2, 10, lambda s: features[s], np.array(0))
    for state, action, reward, after, goes_on in zip(states, actions, rewards, following, live, strict=True):
        data.add(np.array(state), action, reward, np.array(after) if goes_on else None)
    x, theta = features[states, actions], np.zeros(3)
    for _ in range(4):
        targets = rewards + 0.9 * live * (features[following] @ theta).max(axis=1)
        theta = np.linalg.solve(x.T @ x + 2 * np.eye(3), x.T @ targets + 2 * 0.5)
    assert least_squares_value_iteration(data, data.regression(2, 0.5, 0, rng), 4, 0.9) == pytest.approx(
        theta
    )


@pytest.mark.parametrize("tabular", [True, False])
def test_randomised_values_have_the_posteriors_moments(tabular):
    features = np.eye(2) if tabular else np.array([[1.0, 2.0], [0.0, 1.0]])
    state, rng = np.ones(1), np.random.default_rng(0)
    data = TabularExperience(2, 1) if tabular else LinearExperience(2, 1, lambda _: features, state)
    for reward in (1.0, 2.0, 6.0):
        data.add(state, 0, reward, None)
    v, prior_variance, mean, x = 4.0, 2.0, 1.0, features[[0, 0, 0]]
    covariance = np.linalg.inv(x.T @ x / v + np.eye(2) / prior_variance)
    values = np.zeros(len(data.states))
    draws = np.array(
        [data.regression(v / prior_variance, mean, v**0.5, rng)(values).ravel() for _ in range(5000)]
    )
    assert draws.mean(axis=0) == pytest.approx(
        covariance @ (x.T @ [1, 2, 6] / v + mean / prior_variance), abs=0.06
    )
    assert np.cov(draws.T) == pytest.approx(covariance, abs=0.1)


def test_the_agent_draws_its_prior_with_the_given_moments():
    agent = RLSVI(gym.make("GaussianBandit-v0", arms=200), prior_mean=5, prior_variance=9, seed=0).learn(2)
    untried = np.delete(agent._acting[:, 0], agent.statistics.transitions[0, 1])
    assert (untried.mean(), untried.std()) == pytest.approx((5, 3), abs=0.45)


class Ending(gym.Env):
    """Episodes start in state 0 and in state 1 by turns. State 1 pays 2; state 0 pays 1 and leads there."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(1)

    def __init__(self, timed_out):
        self.timed_out, self.state = timed_out, 1

    def reset(self, *, seed=None, options=None):
        self.state = 1 - self.state
        return self.state, {}

    def step(self, action):
        truncated = self.timed_out and self.state == 0
        return 1, 1.0 + self.state, not truncated, truncated, {}


@pytest.mark.parametrize(("timed_out", "target"), [(True, 2.8), (False, 1.0)])
@pytest.mark.parametrize("features", [None, lambda state: np.eye(2)[None, state]])
def test_a_time_out_is_not_an_ending(timed_out, target, features):
    agent = LSVI(Ending(timed_out), features=features, gamma=0.9, horizon=2).learn(10)
    assert agent.q_values(0) == pytest.approx([target], abs=1e-3)


def test_theory_settings():
    settings = RLSVI("DirichletMDP-v0", **RLSVI.theory_settings(4)).settings()
    assert [settings[name] for name in ("noise_variance", "prior_variance", "prior_mean")] == [48, 16, 4]
    with pytest.raises(ValueError, match="beta"):
        RLSVI.theory_settings(4, beta=2)


@pytest.mark.parametrize("features", [None, lambda x: np.kron(np.eye(2), x)])
def test_states_that_never_repeat_are_refused(features):
    with pytest.raises(ValueError, match="more than max_states=50 distinct"):
        RLSVI("CartPole-v1", features=features, max_states=50).learn(100)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (np.ravel, r"shape \(2, d\)"),
        (lambda x: np.full((2, 1), np.nan), "finite"),
        ("no_such_module:f", "cannot import"),
        (3, "must be a function"),
    ],
)
def test_bad_features_are_named(features, message):
    with pytest.raises(ValueError, match=message):
        RLSVI("DeepSea-v0", features=features).learn(1)
