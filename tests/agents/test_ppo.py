"""PPO with a bonus: its rewards by hand, and what is saved."""

from unittest import mock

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


def test_settings_are_those_in_force(tmp_path):
    BonusPPO("MlpPolicy", poles(), "rnd", **SHORT).save(tmp_path / "model")
    model = BonusPPO.load(
        tmp_path / "model", poles(), custom_objects={"gamma": 0.9, "clip_range": 0.3}, n_epochs=2
    )
    assert model.settings().items() >= {"gamma": 0.9, "clip_range": 0.3, "n_epochs": 2}.items()
    changes = {"gamma": 0.5, "gae_lambda": 0.6, "learning_rate": 0.01, "clip_range": 0.4, "ent_coef": 0.1}
    for name, value in changes.items():
        setattr(model, name, value)
    logged = model.learn(1).logger.name_to_value
    assert model.settings().items() >= changes.items()
    assert (model.rollout_buffer.gamma, model.rollout_buffer.gae_lambda) == (0.5, 0.6)
    assert (logged["train/learning_rate"], logged["train/clip_range"]) == (0.01, 0.4)


@pytest.mark.parametrize("given", [{}, {"net_arch": [8], "activation_fn": th.nn.ReLU}])
def test_it_loads_with_the_policy_kwargs_that_built_it(given, tmp_path):
    model = BonusPPO("MlpPolicy", poles(), policy_kwargs=given, **SHORT)
    model.save(tmp_path / "model")
    assert BonusPPO.load(tmp_path / "model", policy_kwargs=given).settings() == model.settings()
    with pytest.raises(ValueError, match="do not equal the stored"):
        BonusPPO.load(tmp_path / "model", policy_kwargs={"net_arch": [9]})


@pytest.mark.parametrize(
    ("shape", "device", "expected"),
    [((4,), "auto", "cpu"), ((4,), "meta", "meta"), ((7, 7, 3), "auto", "meta")],
)
@pytest.mark.filterwarnings("ignore:You are trying to run")
def test_loading_picks_the_device_that_building_does(shape, device, expected, noise_env, tmp_path):
    """The meta device stands in for a GPU."""
    env = noise_env(gym.spaces.Box(0, 255, shape, np.uint8))
    make_agent("ppo", env, device="cpu").save(tmp_path / "model")
    with (
        mock.patch(
            "stable_baselines3.common.base_class.get_device",
            lambda name: th.device("meta" if name == "auto" else name),
        ),
        mock.patch.object(BonusPPO, "set_parameters"),
    ):
        models = make_agent("ppo", env, device=device), BonusPPO.load(tmp_path / "model", device=device)
    assert [(model.device.type, model.policy.device.type) for model in models] == [(expected, expected)] * 2


def test_a_loaded_model_carries_on_with_new_episodes_and_repeatably(tmp_path):
    def first_observations(model):
        return model.learn(1, reset_num_timesteps=False).rollout_buffer.observations[::80].tolist()

    model = BonusPPO("MlpPolicy", poles(), **SHORT)
    before = first_observations(model)
    model.save(tmp_path / "model")
    after, again = (first_observations(BonusPPO.load(tmp_path / "model", poles())) for _ in range(2))
    assert after == again and not any(row in before for row in after)


class Guess(gym.Env):
    """One step, which pays ``prize`` for guessing a hidden number."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(4)

    def __init__(self, prize):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = self.np_random.integers(4)
        return np.zeros(1, "f"), {}

    def step(self, action):
        return np.full(1, action / 4, "f"), self.prize * float(action == self.answer), True, False, {}


def test_one_seed_does_not_tell_the_agent_the_tasks_draws():
    model = BonusPPO("MlpPolicy", Guess(1), normalize=False, **SHORT | {"n_steps": 256}).learn(1)
    assert model.rollout_buffer.rewards.mean() == pytest.approx(0.25, abs=0.1)


@pytest.mark.parametrize(("prize", "are_alike"), [(0, True), (1, False)])
def test_reward_coef_weighs_the_bonus_only_against_the_tasks_rewards(prize, are_alike):
    def rewards(coef):
        env = make_vec_env(lambda: Guess(prize), 4)
        return BonusPPO("MlpPolicy", env, "count", reward_coef=coef, **SHORT).learn(1).rollout_buffer.rewards

    assert np.allclose(rewards(10)[-8:], rewards(1000)[-8:], atol=0.05) == are_alike
