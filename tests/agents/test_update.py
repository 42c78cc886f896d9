"""The update against stock DQN's, and each fast path against the plain computation."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ext import BonusDQN
from sb3_ext.agents.fast_learner import FastLearner
from sb3_ext.agents.learner import Learner
from sb3_ext.agents.sparse import SparseRows
from sb3_ext.bonuses import pair_table


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("activation", [th.nn.ReLU, th.nn.LeakyReLU, th.nn.Tanh])
@pytest.mark.parametrize("max_grad_norm", [10.0, 0.01])
def test_a_bonus_free_update_is_stock_dqns(n_steps, activation, max_grad_norm):
    shared = {"learning_rate": 1e-2, "gamma": 0.9, "max_grad_norm": max_grad_norm, "n_steps": n_steps}
    shared |= {"policy_kwargs": {"activation_fn": activation}, "learning_starts": 999, "device": "cpu"}
    plain = {"double_q": False, "advantage_coef": 0.0, "input_scale": None, "loss": "huber"}
    ours = BonusDQN("MlpPolicy", "CartPole-v1", seed=0, **shared, **plain).learn(100)
    stock = DQN("MlpPolicy", "CartPole-v1", buffer_size=100, **shared)
    stock.set_logger(Logger(None, []))
    with th.no_grad():
        for parameter in ours.q_net_target.parameters():
            parameter.mul_(1.5)  # so that using the wrong network shows
    stock.policy.load_state_dict(ours.policy.state_dict())
    before = ours.policy.parameters_to_vector()

    for seed in range(5):
        ours.replay_buffer.rng = np.random.default_rng(seed)
        batch = ours.replay_buffer.sample(32)
        stock.replay_buffer.sample = lambda *_, batch=batch, **__: batch
        ours.replay_buffer.rng = np.random.default_rng(seed)
        ours.train(1, 32)
        stock.train(1, 32)
        losses = (model.logger.name_to_value["train/loss"] for model in (ours, stock))
        assert next(losses) == pytest.approx(next(losses), rel=1e-4)
    after = ours.policy.parameters_to_vector()
    assert np.abs(after - before).max() > 0.03
    np.testing.assert_allclose(after, stock.policy.parameters_to_vector(), atol=2e-4)


def make_plain(model):
    """Autograd on every row of the batch, dense inputs, fresh priors and the optimiser's own step."""
    model.learner = learner = Learner(model.policy)
    learner.can_merge_rows = learner.prefers_one_pass = False
    return model


def is_sparse(model):
    return isinstance(model.learner._activations[0], SparseRows)


def sea():
    return gym.make("DeepSea-v0", size=9)


def normalised_sea():
    return VecNormalize(DummyVecEnv([sea]))


def assert_learn_alike(fast, plain, steps):
    for model in (fast, plain):
        model.learn(steps, reset_num_timesteps=False)
    vectors = [model.policy.parameters_to_vector() for model in (fast, plain)]
    np.testing.assert_allclose(*vectors, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "make_env", "settings", "sparse"),
    [
        ("bsp", sea, {}, True),
        ("bsp", sea, {"max_grad_norm": 0.01, "mask_prob": 0.5}, True),
        ("bsp", sea, {"tau": 0.3, "double_q": True, "advantage_coef": 0.5, "n_steps": 2}, True),
        ("bsp", sea, {"policy_kwargs": {"optimizer_kwargs": {"betas": (0.9, 0.999), "eps": 1e-5}}}, True),
        ("bsp", sea, {"n_members": 1}, True),
        ("bsp", normalised_sea, {}, False),
        ("bsp", lambda: gym.make("CartPoleSwingUp-v0"), {}, False),
        ("bsr", sea, {"prior_l2": 0.1}, True),
        ("ensemble-rlsvi", sea, {}, True),
        ("dqn", sea, {}, True),
        ("count", lambda: gym.make("RandomMaze-v0"), {}, True),
        ("count", lambda: gym.make("RandomisedChain-v0"), {"max_grad_norm": 0.01}, False),
    ],
)
def test_fast_paths_take_the_plain_steps(small, name, make_env, settings, sparse):
    # A larger eps keeps Adam from blowing rounding errors up into whole steps.
    settings = {"policy_kwargs": {"optimizer_kwargs": {"betas": (0.0, 0.99), "eps": 1e-5}}} | settings
    settings |= {"exploration_final_eps": 1.0, "learning_starts": 90}
    fast, plain = (small(name, make_env(), **settings) for _ in range(2))
    before = fast.policy.parameters_to_vector()
    assert_learn_alike(fast, make_plain(plain), 150)
    assert isinstance(fast.learner, FastLearner)
    assert is_sparse(fast) == sparse
    assert np.abs(fast.policy.parameters_to_vector() - before).max() > 0.005


class Thickening(gym.ObservationWrapper):
    """Sparse observations that turn dense after 60 steps."""

    calls = 0

    def observation(self, observation):
        self.calls += 1
        return observation + np.float32(0.1 * (self.calls > 60))


def test_sparse_inputs_may_turn_dense(small):
    settings = {"policy_kwargs": {"optimizer_kwargs": {"betas": (0.0, 0.9), "eps": 1e-5}}}
    fast, plain = (small("bsp", Thickening(sea()), exploration_final_eps=1.0, **settings) for _ in range(2))
    assert_learn_alike(fast, make_plain(plain), 40)
    assert is_sparse(fast)
    assert_learn_alike(fast, plain, 40)
    assert not is_sparse(fast)


def test_cached_priors_follow_new_parameters_and_a_loaded_buffer(small, tmp_path):
    model, other = small("bsp", sea()).learn(40), small("bsp", sea(), seed=1).learn(40)

    def cached_and_fresh():
        batch = model._recent_observations()
        cached = model.learner.values(model.learner.prepare(batch))
        return th.tensor(cached), model.q_net.member_values(batch.inputs)

    old, _ = cached_and_fresh()
    other.save_replay_buffer(tmp_path / "buffer")
    model.set_parameters(other.get_parameters())
    cached, fresh = cached_and_fresh()
    assert not th.allclose(cached, old, atol=0.1)
    th.testing.assert_close(cached, fresh)
    model.load_replay_buffer(tmp_path / "buffer")
    th.testing.assert_close(*cached_and_fresh())


@pytest.mark.parametrize("env", ["RandomisedChain-v0", "FrozenLake-v1", "CartPole-v1"])
@pytest.mark.parametrize("max_pairs", [4096, 12])
def test_the_bonuss_fast_paths_change_no_run(small, env, max_pairs, monkeypatch):
    monkeypatch.setattr(pair_table, "MAX_PAIRS", max_pairs)
    models = [small("approx-rnd", env, bonus_kwargs={"cache": cache}).learn(60) for cache in (True, False)]
    assert models[0].bonus._mlp is not None
    assert (models[0].bonus._table is None) == (max_pairs == 12)
    np.testing.assert_array_equal(*(model.replay_buffer.actions for model in models))
    states = models[0].replay_buffer.observations[:, 0].squeeze()
    np.testing.assert_allclose(*(model.bonus_values(states) for model in models), atol=1e-4)
