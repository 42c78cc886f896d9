"""PPO with a bonus: its rewards by hand, and what is saved."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import Bonus, BonusPPO, make_agent

SHORT = {"n_steps": 80, "n_epochs": 1, "seed": 0, "device": "cpu"}


class Two(Bonus):
    def step_reward(self, steps):
        return th.full((len(steps.actions),), 2.0)


def poles(count=4):
    return make_vec_env("CartPole-v1", count)


def test_with_nothing_added_it_is_stock_ppo():
    ours = BonusPPO("MlpPolicy", poles(), normalize=False, **SHORT).learn(640)
    fused = {"optimizer_kwargs": {"eps": 1e-5, "fused": True}}
    stock = PPO("MlpPolicy", poles(), learning_rate=2.5e-4, policy_kwargs=fused, **SHORT).learn(640)
    np.testing.assert_array_equal(ours.policy.parameters_to_vector(), stock.policy.parameters_to_vector())


def test_rewards_are_normalised_as_vec_normalize_does():
    ours = BonusPPO("MlpPolicy", poles(), **SHORT).learn(1)
    stock = PPO("MlpPolicy", VecNormalize(poles(), norm_obs=False), **SHORT).learn(1)
    np.testing.assert_allclose(ours.rollout_buffer.rewards, stock.rollout_buffer.rewards, rtol=1e-5)
    seen = ours.rollout_buffer.observations.reshape(-1, 4)
    np.testing.assert_allclose(ours.policy.features_extractor.moments.std, seen.std(0), rtol=1e-4)


@pytest.mark.parametrize(("centre", "reward"), [(False, 1.5), (True, 1)])
def test_the_bonus_is_learnt_from_and_logged_but_is_in_no_return(centre, reward):
    model = BonusPPO(
        "MlpPolicy", poles(), Two, reward_coef=0.25, normalize=False, centre_bonus=centre, **SHORT
    )
    model.learn(640, log_interval=None)
    assert (model.rollout_buffer.rewards == reward).all()
    assert model.logger.name_to_value["exploration/intrinsic_reward"] == pytest.approx(0.5 * 384 / 640)
    assert all(episode["r"] == episode["l"] for episode in model.ep_info_buffer)
    returns, lengths = evaluate_policy(model, model.get_env(), 4, return_episode_rewards=True)
    assert returns == lengths


@pytest.mark.parametrize("bonus", [None, "rnd", "noveld", "e3b", "icm", "count", "approx_rnd"])
def test_everything_learnt_is_saved(bonus, learned_state, assert_same, tmp_path):
    model = BonusPPO("MlpPolicy", poles(), bonus, **SHORT).learn(320)
    model.save(tmp_path / "model")
    loaded = BonusPPO.load(tmp_path / "model", poles(), device="cpu")
    assert_same(learned_state(model), learned_state(loaded))
    assert loaded.settings() == model.settings()
    assert loaded.return_moments.var == model.return_moments.var
    assert loaded.learn(320, reset_num_timesteps=False).num_timesteps == 640


@pytest.mark.parametrize(
    "space",
    [
        gym.spaces.Discrete(5),
        gym.spaces.Box(0, 255, (40, 40, 3), np.uint8),
        gym.spaces.Box(0, 255, (7, 7, 3), np.uint8),
        gym.spaces.Dict(place=gym.spaces.Box(0, 1, (3,)), direction=gym.spaces.Discrete(4)),
    ],
    ids=["discrete", "image", "small image", "dict"],
)
def test_any_ordinary_observation_trains(space, noise_env):
    model = make_agent("ppo-e3b", noise_env(space), **SHORT | {"n_steps": 160, "batch_size": 160}).learn(320)
    assert model.predict(space.sample())[0] in range(3) and model.bonus.reward_moments.count == 320


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="reward_coef was given, but bonus is None"):
        BonusPPO("MlpPolicy", poles(), reward_coef=1)
    with pytest.raises(ValueError, match="leave out VecNormalize"):
        BonusPPO("MlpPolicy", VecNormalize(poles()), "rnd").learn(1)
