"""The update against stock DQN's, and each fast path against the plain computation."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ext import BonusDQN
from sb3_ext.agents import bonus_dqn
from sb3_ext.bonuses.approx.fast_features import EncodedRows
from sb3_ext.bonuses.driver import BonusDriver
from sb3_ext.compiled import table
from sb3_ext.networks.extractors import SmallImageExtractor, StridedExtractor
from sb3_ext.replay.batch import Backup
from sb3_ext.values.learners import CompiledLearner, Learner
from sb3_ext.values.optimism import Optimism
from sb3_ext.values.projected import ProjectedOptimism
from sb3_ext.values.value import no_memory


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("activation", [th.nn.ReLU, th.nn.LeakyReLU, th.nn.GELU, th.nn.Tanh])
@pytest.mark.parametrize("max_grad_norm", [10.0, 0.01])
def test_a_bonus_free_update_is_stock_dqns(n_steps, activation, max_grad_norm):
    shared = {"learning_rate": 1e-2, "gamma": 0.9, "max_grad_norm": max_grad_norm, "n_steps": n_steps}
    shared |= {"policy_kwargs": {"activation_fn": activation}, "learning_starts": 999, "device": "cpu"}
    plain = {
        "two_values": False,
        "double_q": False,
        "advantage_coef": 0.0,
        "input_scale": None,
        "loss": "huber",
    }
    ours = BonusDQN("MlpPolicy", "CartPole-v1", seed=0, **shared, **plain).learn(100)
    stock = DQN("MlpPolicy", "CartPole-v1", buffer_size=200, **shared)
    stock.set_logger(Logger(None, []))
    stored = ours.replay_buffer
    columns = stored.observations, stored.next_observations, stored.actions, stored.rewards, stored.dones
    for step in zip(*columns, strict=False):
        stock.replay_buffer.add(*step, [{}])
    with th.no_grad():
        for parameter in ours.q_net_target.parameters():
            parameter.mul_(1.5)  # so that using the wrong network shows
    stock.policy.load_state_dict(ours.policy.state_dict())
    before = ours.policy.parameters_to_vector()

    for _ in range(5):
        ours.train(1, 32)
        batch = stock.replay_buffer._get_samples(ours.loop.main.batch.indices)
        stock.replay_buffer.sample = lambda *_, batch=batch, **__: batch
        stock.train(1, 32)
        losses = (model.logger.name_to_value["train/loss"] for model in (ours, stock))
        assert next(losses) == pytest.approx(next(losses), rel=1e-4)
    after = ours.policy.parameters_to_vector()
    assert np.abs(after - before).max() > 0.03
    np.testing.assert_allclose(after, stock.policy.parameters_to_vector(), atol=2e-4)


def do_nothing(*_):
    pass


def make_plain(model):
    """Autograd on every row of the batch, dense inputs and the optimiser's own step."""
    for value in model.loop.values:
        value.networks().online.q_net[0].register_forward_hook(do_nothing)  # which no kernel could call
    model.loop.refresh()
    for value in model.loop.values:
        assert type(value.learner) is Learner
        value.learner.can_merge_rows = False
    return model


def sea():
    return gym.make("DeepSea-v0", size=9)


def normalised_sea():
    return VecNormalize(DummyVecEnv([sea]))


def assert_learn_alike(fast, plain, steps):
    for model in (fast, plain):
        model.learn(steps, reset_num_timesteps=False)
    vectors = [model.policy.parameters_to_vector() for model in (fast, plain)]
    np.testing.assert_allclose(*vectors, atol=2e-4)


def rmsprop(**settings):
    return {"optimizer_class": th.optim.RMSprop, "optimizer_kwargs": {"eps": 1e-3, **settings}}


def chain():
    return gym.make("RandomisedChain-v0", length=6)


def ruinous():
    """It has a loss so large that values go beyond the linear range."""
    return gym.wrappers.TransformReward(
        gym.make("OracleMDP-v0", kind="traps"), lambda r: 1e4 * r if r < 0 else 0.01
    )


def lakes():
    return make_vec_env("FrozenLake-v1", 3, env_kwargs={"is_slippery": False, "reward_schedule": (1, -1, 0)})


MOMENTUM = {"optimizer_kwargs": {"betas": (0.5, 0.999), "eps": 1e-4}}
ONE = {"two_values": False}


@pytest.mark.parametrize(
    ("name", "make_env", "settings"),
    [
        ("bsp", sea, {}),
        ("bsp", sea, {"max_grad_norm": 0.01, "mask_prob": 0.5}),
        ("bsp", sea, {"tau": 0.3, "double_q": True, "advantage_coef": 0.5, "n_steps": 2}),
        ("bsp", sea, {"policy_kwargs": MOMENTUM}),
        ("bsp", sea, {"policy_kwargs": MOMENTUM | {"layer_norm": True, "net_arch": [5, 9, 7]}}),
        ("bsp", sea, {"policy_kwargs": MOMENTUM | {"net_arch": []}}),
        ("bsp", sea, {"policy_kwargs": rmsprop(alpha=0.9)}),
        ("approx-rnd", chain, {"policy_kwargs": rmsprop(), "two_values": False}),
        ("dqn", sea, {"policy_kwargs": rmsprop(momentum=0.5)}),
        ("bsp", sea, {"policy_kwargs": {"optimizer_class": th.optim.SGD}, "learning_rate": 0.01}),
        ("bsp", sea, {"n_members": 1}),
        ("count", sea, {"policy_kwargs": MOMENTUM | {"activation_fn": th.nn.GELU}}),
        ("bsp", sea, {"memory": True}),
        ("count", lakes, {"memory": True, "policy_kwargs": MOMENTUM | {"net_arch": [32, 16]}}),
        ("dqn", sea, ONE | {"memory": True, "n_steps": 3}),
        ("bsp", normalised_sea, {}),
        ("bsp", lambda: gym.make("CartPoleSwingUp-v0"), {"seed": 1}),
        ("bsr", sea, {"prior_l2": 0.1}),
        ("ensemble-rlsvi", sea, {}),
        ("dqn", sea, ONE),
        ("dqn", ruinous, {"learning_rate": 0.01}),
        ("count", lambda: gym.make("RandomMaze-v0"), ONE),
        ("count", lambda: gym.make("RandomisedChain-v0"), ONE | {"max_grad_norm": 0.01}),
        ("dqn", chain, {"double_q": True}),
        ("count", chain, {"policy_kwargs": MOMENTUM, "batch_size": 21}),
        ("count", sea, {"policy_kwargs": MOMENTUM, "max_grad_norm": 0.01, "loss": "mse"}),
        ("approx-rnd", lakes, {"advantage_coef": 0.0, "n_steps": 3}),
        ("rnd", lambda: gym.make("CartPole-v1"), {"carry_on": False}),
    ],
)
def test_the_compiled_learner_takes_the_plain_steps(small, name, make_env, settings):
    # A larger eps keeps Adam from blowing rounding errors up into whole steps.
    settings = {"policy_kwargs": {"optimizer_kwargs": {"betas": (0.0, 0.99), "eps": 1e-4}}} | settings
    settings |= {"exploration_final_eps": 1.0, "learning_starts": 90}
    fast, plain = (small(name, make_env(), **settings) for _ in range(2))
    before = [value.learner.parameters[0].detach().clone() for value in fast.loop.values]
    for model in (fast, plain) if fast.loop.trials else ():
        model.trial_share = 0  # a trial is greedy, so rounding could give the two different steps
    assert_learn_alike(fast, make_plain(plain), 150)
    for learner, first in zip((value.learner for value in fast.loop.values), before, strict=True):
        assert isinstance(learner, CompiledLearner)
        assert (learner.parameters[0] - first).abs().max() > 0.0005
    losses = [
        [model.logger.name_to_value[f"train/{key}"] for key in ("loss", "novelty_loss", "ensemble_loss")]
        for model in (fast, plain)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.01, abs=1e-7)


@pytest.mark.parametrize("double_q", [False, True])
@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("actions", [gym.spaces.Discrete(3), gym.spaces.MultiDiscrete([9, 2, 5])])
def test_the_compiled_loss_is_the_plain_one_with_every_term_at_once(
    small, noise_env, double_q, unbiased, actions
):
    env, rng = noise_env(gym.spaces.Discrete(20)), np.random.default_rng(0)
    env.action_space = actions
    model = small("bsp", env, policy_kwargs=MOMENTUM, batch_size=32).learn(60)
    batch, plain = model.loop.explorer.batch, make_plain(copy.deepcopy(model))
    batch.rewards[:], batch.costs[:] = rng.normal(size=(32, 3)), rng.random(32) / 2
    batch.masks[:], batch.optimism[:] = rng.random((32, 3)) < 0.8, rng.random(batch.optimism.shape)
    for legal in (batch.legal, batch.next_legal):
        legal[:] = rng.random(legal.shape) < 0.6
        legal[:, batch.heads[:-1]] = True
    backup = Backup(double_q=double_q, unbiased=unbiased, advantage_coef=0.5, trace=0.8, cut_trace=0.3)
    backup.hurried, backup.imitation, backup.low, backup.high = 1, 0.4, -1.0, 0.5
    backup.linear_low, backup.linear_high = -0.1, 0.2
    losses = [each.loop.explorer.learner.update(batch, backup, 10.0) for each in (model, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    np.testing.assert_allclose(*(each.policy.parameters_to_vector() for each in (model, plain)), atol=1e-5)


@pytest.mark.parametrize("name", ["approx-rnd", "bsp"])
def test_a_frozen_layer_stays_put_and_can_be_thawed(small, name):
    settings = {"policy_kwargs": MOMENTUM, "exploration_final_eps": 1.0}
    fast, plain = small(name, sea(), **settings), make_plain(small(name, sea(), **settings))
    assert_learn_alike(fast, plain, 60)
    for is_trained in (False, True):
        before = fast.q_net.q_net[0].weight.detach().clone()
        for model in (fast, plain):
            model.q_net.q_net[0].requires_grad_(is_trained)
        assert_learn_alike(fast, plain, 15)
        assert th.equal(fast.q_net.q_net[0].weight, before) != is_trained


@pytest.mark.parametrize("name", ["approx-rnd", "bsp"])
def test_a_deep_copy_learns_as_its_original_does(small, name):
    model = small(name, sea()).learn(40)
    twin = copy.deepcopy(model)
    for each in (model, twin):
        each.set_random_seed(1)
    assert_learn_alike(model, twin, 30)
    state = np.eye(9, dtype="f")[None]
    before = twin.q_values(state)
    model.learn(30)
    np.testing.assert_array_equal(twin.q_values(state), before)


def test_compiled_rmsprop_leaves_torchs_state_and_carries_on_from_it(small):
    settings = {"policy_kwargs": rmsprop(), "exploration_final_eps": 1.0}
    fast, plain = small("bsp", sea(), **settings), make_plain(small("bsp", sea(), **settings))
    fast.policy.optimizer.step = None  # torch's is never called
    for _ in range(2):
        assert_learn_alike(fast, plain, 40)
        saved = plain.policy.optimizer.state_dict()
        th.testing.assert_close(
            fast.policy.optimizer.state_dict()["state"], saved["state"], atol=1e-6, rtol=0.01
        )
        fast.policy.optimizer.load_state_dict(copy.deepcopy(saved))


def test_a_table_that_keeps_filling_up_changes_no_run(small, monkeypatch):
    roomy = small("approx-rnd", gym.make("CartPole-v1")).learn(120)
    for name in ("FIRST_SLOTS", "MAX_SLOTS", "FIRST_ENTRIES", "MAX_ENTRIES"):
        monkeypatch.setattr(table, name, 48)
    cramped = small("approx-rnd", gym.make("CartPole-v1")).learn(120)
    sources = [source for value in cramped.loop.values for source in value.learner.chains.online.sources]
    assert sources and all(len(source.table.slots) < 100 for source in sources)
    np.testing.assert_array_equal(*(model.policy.parameters_to_vector() for model in (roomy, cramped)))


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
    assert_learn_alike(fast, plain, 40)


def test_the_kernels_follow_new_parameters_and_a_loaded_buffer(small, tmp_path):
    model, other = small("bsp", sea()).learn(40), small("bsp", sea(), seed=1).learn(40)

    def cached_and_fresh():
        model.train(0)
        batch = model.loop.experience.recent_observations()
        cached = model.loop.explorer.learner.values(batch, no_memory(len(batch)))
        return th.tensor(cached), model.policy.ensemble_net.member_values(batch.inputs)

    old, _ = cached_and_fresh()
    other.save_replay_buffer(tmp_path / "buffer")
    model.set_parameters(other.get_parameters())
    cached, fresh = cached_and_fresh()
    assert not th.allclose(cached, old, atol=0.1)
    th.testing.assert_close(cached, fresh)
    model.load_replay_buffer(tmp_path / "buffer")
    th.testing.assert_close(*cached_and_fresh())


@pytest.mark.parametrize("env", ["RandomisedChain-v0", "FrozenLake-v1", "CartPole-v1"])
@pytest.mark.parametrize("two_values", [True, False])
def test_the_compiled_bonus_changes_no_run(small, env, two_values):
    models = [
        small("approx-rnd", env, two_values=two_values, bonus_kwargs={"cache": cache}).learn(60)
        for cache in (True, False)
    ]
    assert [model.bonus.shortcut.takes(model.loop.experience.recent_observations()) for model in models] == [
        True,
        False,
    ]
    np.testing.assert_array_equal(*(model.replay_buffer.actions for model in models))
    states = models[0].replay_buffer.observations[:, 0].squeeze()
    np.testing.assert_allclose(*(model.bonus_values(states) for model in models), atol=1e-4)


@pytest.mark.parametrize(
    ("make_env", "settings"),
    [
        (lakes, {"memory": True}),
        (lakes, ONE),
        (lambda: gym.make("Acrobot-v1", max_episode_steps=30), {}),
        (lambda: gym.make("RandomMaze-v0", noise=0.02), {}),
        (lambda: gym.make("Pendulum-v1", max_episode_steps=30), {"thompson": True}),
        (normalised_sea, {}),
    ],
)
def test_the_projected_optimism_is_the_plain_one_to_the_bit(
    small, learned_state, assert_same, monkeypatch, make_env, settings
):
    calls, step = [], BonusDriver.step
    monkeypatch.setattr(BonusDriver, "step", lambda *arguments: calls.append(1) or step(*arguments))

    def run(kind):
        calls.clear()
        monkeypatch.setattr(bonus_dqn, "ProjectedOptimism", kind)
        model = small("approx-rnd", make_env(), learning_starts=60, max_grad_norm=0.1, **settings).learn(240)
        assert type(model.loop.bonus) is kind
        return learned_state(model), model.replay_buffer.actions.tolist(), len(calls)

    fast, plain = run(ProjectedOptimism), run(Optimism)
    assert_same(fast[0], plain[0])
    assert fast[1] == plain[1]
    assert fast[2] < plain[2] or make_env is normalised_sea  # whose rows are new at every step


def pictures(side, dtype=np.uint8):
    return gym.spaces.Box(0, 255 if dtype == np.uint8 else 1, side, dtype)


SMALL = {"features_extractor_class": SmallImageExtractor}
CNNS = {
    "small": (pictures((6, 7, 2), np.float32), SMALL),
    "small, of bytes": (pictures((3, 8, 6)), SMALL | {"features_extractor_kwargs": {"features_dim": 9}}),
    "small, without channels": (pictures((5, 6), np.float32), SMALL),
    "strided": (pictures((2, 40, 36)), {"features_extractor_class": StridedExtractor}),
    "nature": (
        pictures((1, 36, 44)),
        {"features_extractor_class": NatureCNN, "features_extractor_kwargs": {"features_dim": 12}},
    ),
}


@pytest.mark.parametrize("cnn", CNNS)
@pytest.mark.parametrize(("name", "settings"), [("count", {}), ("dqn", ONE | {"double_q": True})])
def test_each_shipped_cnn_learns_alike_compiled_and_by_autograd(small, noise_env, cnn, name, settings):
    space, extractor = CNNS[cnn]
    policy_kwargs = extractor | {"net_arch": [8], "optimizer_kwargs": {"betas": (0.0, 0.99), "eps": 1e-3}}
    settings = settings | {
        "policy": "CnnPolicy",
        "policy_kwargs": policy_kwargs,
        "exploration_final_eps": 1.0,
    }
    fast, plain = (small(name, noise_env(space), **settings) for _ in range(2))
    for model in (fast, plain) if fast.loop.trials else ():
        model.trial_share = 0
    before = fast.loop.main.learner.parameters[0].detach().clone()
    assert_learn_alike(fast, make_plain(plain), 30)
    assert all(type(value.learner) is CompiledLearner for value in fast.loop.values)
    moved, other = (model.loop.main.learner.parameters[0] - before for model in (fast, plain))
    assert (moved - other).norm() < 0.02 * moved.norm()  # the first filters, which learn slowly


@pytest.mark.parametrize("cnn", CNNS)
def test_the_compiled_bonus_behind_a_cnn_is_the_plain_one(small, noise_env, cnn):
    space, extractor = CNNS[cnn]
    settings = {"policy": "CnnPolicy", "policy_kwargs": extractor | {"net_arch": [8]}}
    fast, plain = (
        small("approx-rnd", noise_env(space), bonus_kwargs={"cache": cache}, **settings).learn(30)
        for cache in (True, False)
    )
    projection = fast.bonus.shortcut.projection(fast.loop.experience.reader)
    assert not projection.reads_rows or type(projection.chain.sources[0]) is EncodedRows  # not by torch
    np.testing.assert_array_equal(fast.replay_buffer.actions, plain.replay_buffer.actions)
    compiled = fast.bonus.shortcut.values(fast.loop.experience.recent_states())
    expected = plain.bonus(plain.loop.experience.recent_states().inputs)
    assert expected.std() > 0.001
    np.testing.assert_allclose(compiled, expected, atol=1e-4)
