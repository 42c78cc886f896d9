import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as sb3_check_env

from gym_hardexplore.envs.bandits import PALETTE, GaussianBandit, LinearBandit, NonlinearBandit

IDS = ["GaussianBandit-v0", "LinearBandit-v0", "NonlinearBandit-v0"]


@pytest.mark.parametrize("env_id", IDS)
def test_both_checkers_pass_without_a_warning(env_id):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gym.make(env_id).unwrapped)
        sb3_check_env(gym.make(env_id).unwrapped)


def test_a_pull_pays_its_mean_and_reports_the_gap():
    env = GaussianBandit(means=[0.5, 2.0, -1.0], noise=0, render_mode="ansi")
    observation, _ = env.reset(seed=0)
    assert np.array_equal(observation.reshape(3, 3), np.eye(3))
    assert env.step(2)[1:] == (-1.0, True, False, {"regret": 3.0})
    assert env.render().splitlines()[1:] == ["arm 1  mean +2.000", "arm 2  mean -1.000  pulled, paid -1.000"]


@pytest.mark.parametrize(
    ("env", "link", "noise"),
    [(LinearBandit(), lambda z: z, 1.0), (NonlinearBandit(), lambda z: np.cos(3 * z), 0.1)],
)
def test_rewards_follow_the_contexts_that_were_shown(env, link, noise):
    env.reset(seed=1)
    residuals = []
    for _ in range(2000):
        contexts = env.reset()[0].reshape(env.arms, env.dimension)
        means = link(contexts @ env.theta)
        _, reward, _, _, info = env.step(1)
        assert abs(info["regret"] - (means.max() - means[1])) < 1e-12
        residuals.append(reward - means[1])
    assert np.linalg.norm([*contexts, env.theta], axis=1) == pytest.approx(1)
    assert np.std(residuals) == pytest.approx(noise, rel=0.05)
    assert abs(np.mean(residuals)) < 0.07 * noise


def test_the_frame_has_a_bar_for_each_arm():
    env = GaussianBandit(means=[1, -1], render_mode="rgb_array")
    env.reset()
    env.step(1)
    # Above the middle, then below it: a plain bar going up, and the pulled one going down.
    assert np.array_equal(env.render()[[30, 100]][:, [16, 48]], PALETTE[[[1, 0], [0, 2]]])


def test_contexts_are_fresh_unless_fixed():
    fresh, fixed = LinearBandit(), LinearBandit(fresh_contexts=False)
    assert not np.array_equal(fresh.reset(seed=0)[0], fresh.reset()[0])
    assert np.array_equal(fixed.reset(seed=0)[0], fixed.reset(seed=1)[0])


def test_the_counterexample_is_the_theorems():
    env = LinearBandit(counterexample=0.25, noise=0)
    assert env.reset()[0].tolist() == [1, 0, 0, 1]
    assert [env.step(arm)[1] for arm in (0, 1)] == [0.25, 0.5]


@pytest.mark.parametrize("bandit", [GaussianBandit, LinearBandit, NonlinearBandit])
def test_only_the_mapping_seed_changes_the_instance(bandit):
    def means(mapping_seed, seed):
        env = bandit(mapping_seed=mapping_seed)
        env.reset(seed=seed)
        return env.mean_rewards(np.eye(env.dimension)).tolist()

    assert means(3, 0) == means(3, 1) != means(4, 0)


def test_equal_seeds_do_not_leak_the_instance():
    env = NonlinearBandit(mapping_seed=5)
    contexts = env.reset(seed=5)[0].reshape(4, 10)
    assert np.abs(contexts @ env.theta).max() < 0.95


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GaussianBandit(arms=1), "arms must be an integer from 2"),
        (lambda: GaussianBandit(means=[1.0]), "means must be a list"),
        (lambda: GaussianBandit(means=[0, np.nan]), "means must be a finite"),
        (lambda: GaussianBandit(arms=3, means=[0, 1]), "give only means"),
        (lambda: LinearBandit(counterexample=0.5), "between 0 and 0.5"),
        (lambda: LinearBandit(counterexample=0.1, arms=5), "counterexample fixes"),
        (lambda: LinearBandit(fresh_contexts="false"), "True or False"),
        (lambda: NonlinearBandit(noise=-1), "noise"),
        (lambda: NonlinearBandit(mapping_seed=-1), "mapping_seed"),
        (lambda: NonlinearBandit(render_mode="human"), "render_mode"),
        (lambda: NonlinearBandit().step(-1), "action must be an integer from 0 to 3"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
