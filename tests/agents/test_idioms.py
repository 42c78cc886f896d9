"""What users do with stock DQN. Each idiom runs on stock DQN too, which shows that it is one."""

import copy
import io
import itertools
import pickle
import warnings

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_ext import ApproxRNDDQN

SMALL = {"learning_starts": 12, "batch_size": 8, "buffer_size": 500, "train_freq": 1, "seed": 0}


@pytest.fixture(params=["stock", "approx-rnd", "approx-rnd-action", "rnd", "bsp"])
def build(request, small):
    def build(env=None, policy="MlpPolicy", **settings):
        rewards = itertools.cycle([0.0, 0.0, 1.0])  # a wage alone would leave nothing to learn at first
        env = env or gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: next(rewards))
        settings["policy_kwargs"] = {"net_arch": [8, 8]} | settings.get("policy_kwargs", {})
        if request.param == "stock":
            return DQN(policy, env, device="cpu", **SMALL | settings)
        return small(request.param, env, policy=policy, **settings)

    build.is_stock = request.param == "stock"
    return build


def weights(model):
    return th.cat([p.detach().flatten() for p in model.q_net.q_net.parameters()])


def test_a_frozen_layer_does_not_move(build):
    model = build(gym.make("RandomisedChain-v0", length=300)).learn(15)
    model.replay_buffer.rewards[:4] = 1
    layer = model.q_net.q_net[0].requires_grad_(False)
    first, everything = layer.weight.clone(), weights(model)
    model.learn(60)
    assert th.equal(layer.weight, first) and not th.equal(weights(model), everything)


@pytest.mark.parametrize(
    ("name", "value"),
    [("gamma", 0.1), ("batch_size", 3), ("max_grad_norm", 1e-9), ("lr_schedule", lambda _: 0.1)],
)
def test_an_attribute_set_later_is_as_good_as_the_argument(build, name, value):
    plain = weights(build().learn(45))
    given = weights(build(**{name.replace("lr_schedule", "learning_rate"): value}).learn(45))
    model = build()
    setattr(model, name, value)
    th.testing.assert_close(weights(model.learn(45)), given)
    assert not th.equal(given, plain)


class FirstEpsilon(BaseCallback):
    def _on_step(self):
        self.epsilon = self.model.exploration_rate
        return self.n_calls < 2


def epsilon_on_going_on(model):
    model.learn(100, callback := FirstEpsilon())
    return callback.epsilon


def test_epsilon_can_be_raised_on_loading(build, tmp_path):
    model = build().learn(30)
    model.save(tmp_path / "model")
    changes = {"exploration_initial_eps": 0.5, "exploration_fraction": 0.9}
    loaded = type(model).load(tmp_path / "model", gym.make("CartPole-v1"), custom_objects=changes)
    assert epsilon_on_going_on(loaded) == pytest.approx(0.5, abs=0.01)
    assert loaded.learn(100).exploration_rate == loaded.exploration_final_eps


def test_epsilon_can_be_given_a_new_schedule(build):
    model = build().learn(30)
    model.exploration_schedule = LinearSchedule(0.7, 0.1, 1.0)
    assert epsilon_on_going_on(model) == pytest.approx(0.7, abs=0.01)


def test_a_new_optimiser_is_the_one_that_steps(build):
    model = build().learn(40)
    model.policy.optimizer = th.optim.SGD(model.policy.parameters(), momentum=0.5)
    before = weights(model)
    assert not th.equal(weights(model.learn(30)), before) and model.policy.optimizer.state


@pytest.mark.parametrize("place", ["layer", "parameter", "optimiser"])
def test_a_hook_is_called_in_each_update(build, place):
    model, calls = build().learn(40), []
    layer = model.q_net.q_net[-1]
    register = {
        "layer": layer.register_full_backward_hook,
        "parameter": layer.weight.register_hook,
        "optimiser": model.policy.optimizer.register_step_post_hook,
    }[place]
    handle, before = register(lambda *_: calls.append(1)), model._n_updates
    model.learn(30, reset_num_timesteps=False)
    assert len(calls) >= model._n_updates - before == 30 and layer.weight.grad is not None
    handle.remove()
    assert th.isfinite(weights(model.learn(20))).all()


def test_a_replaced_layer_is_used(build):
    class Dead(nn.Module):
        def forward(self, inputs):
            return inputs * 0

    model = build()
    model.q_net.q_net[-2] = Dead()
    before = model.q_net.q_net[0].weight.clone(), model.q_net.q_net[-1].bias.clone()
    model.learn(45)
    assert th.equal(model.q_net.q_net[0].weight, before[0])
    assert not th.equal(model.q_net.q_net[-1].bias, before[1])


@pytest.mark.parametrize("owner", ["model", "policy", "buffer"])
def test_an_overridden_method_is_called_or_there_is_a_warning(build, owner):
    model, calls = build(exploration_final_eps=0.0, exploration_fraction=0.01), []
    part, name = {
        "model": (model, "predict"),
        "policy": (model.policy, "_predict"),
        "buffer": (model.replay_buffer, "sample"),
    }[owner]
    original = getattr(type(part), name)

    def own(*args, **kwargs):
        calls.append(1)
        return original(*args, **kwargs)

    part.__class__ = type("Own", (type(part),), {name: own})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(20)
    assert bool(calls) != any(f"{name}()" in str(warning.message) for warning in caught)


def test_one_step_can_be_added_without_a_batch_axis(build):
    buffer = build().replay_buffer
    buffer.add(np.arange(4.0), np.ones(4), np.array(1), 0.5, False, [{}])
    assert buffer.observations[0].tolist() == [[0, 1, 2, 3]] and buffer.size() == 1
    assert buffer.sample(1).rewards.item() == 0.5
    with pytest.raises(ValueError):
        buffer.add(np.arange(5.0), np.ones(4), np.array(1), 0.5, False, [{}])
    assert buffer.size() == 1


def test_a_write_to_the_observations_is_kept_or_refused(build):
    buffer = build().learn(5).replay_buffer
    try:
        buffer.observations[0] = 7
    except ValueError:
        assert not build.is_stock
    else:
        assert (buffer.observations[0] == 7).all()


def test_rewards_rewritten_in_the_buffer_are_learnt(build):
    model = build(gym.make("RandomisedChain-v0", length=300), learning_rate=0.02).learn(15)
    model.replay_buffer.rewards[:] = 0
    model.replay_buffer.rewards[model.replay_buffer.actions[..., 0] == 1] = 5
    model.learn(1, reset_num_timesteps=False).train(100, 8)
    values = model.q_net(th.as_tensor(model.replay_buffer.observations[:15, 0].copy())).mean(0)
    assert values[1] > values[0]


def through_torch(thing):
    th.save(thing, file := io.BytesIO())
    return th.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("kind", ["relu", "tanh", "cnn"])
def test_every_way_of_copying(build, kind, noise_env):
    env = noise_env(gym.spaces.Box(0, 255, (1, 36, 36), np.uint8)) if kind == "cnn" else None
    activation = {"activation_fn": nn.Tanh} if kind == "tanh" else {}
    model = build(env, "CnnPolicy" if env else "MlpPolicy", policy_kwargs=activation).learn(16 if env else 60)
    before = weights(model)
    twins = copy.deepcopy(model), cloudpickle.loads(cloudpickle.dumps(model))
    for twin in twins:
        assert th.equal(weights(twin), before)
        assert not th.equal(weights(twin.learn(2, reset_num_timesteps=False)), before)
    for way in (copy.copy, copy.deepcopy, through_torch, lambda thing: pickle.loads(pickle.dumps(thing))):
        assert th.equal(weights(way(model.policy)), before)
    assert th.equal(weights(model), before)


def test_numpy_scalars_are_fine_in_every_argument(name, small, tmp_path):
    def as_numpy(value):
        if isinstance(value, dict | list):
            is_dict = isinstance(value, dict)
            return (
                {key: as_numpy(item) for key, item in value.items()} if is_dict else [*map(as_numpy, value)]
            )
        return np.array(value)[()] if isinstance(value, int | float) else value

    settings = small(name).settings()
    for key in ("policy", "replay_buffer_class", "policy_kwargs"):
        del settings[key]
    settings["policy_kwargs"] = {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-6}}
    model = small(name, gym.make("CartPole-v1"), **as_numpy(settings)).learn(np.int64(50))
    model.save(tmp_path / "model")
    assert type(model).load(tmp_path / "model").settings() == model.settings()


@pytest.mark.parametrize("through", ["dictionary", "file"])
def test_set_parameters_keeps_the_optimisms_scale(small, tmp_path, through):
    def build():
        env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 7 * reward)
        return small("approx-rnd", env, two_values=False)

    source, heir = build().learn(20), build()
    source.save(tmp_path / "model")
    heir.set_parameters(source.get_parameters() if through == "dictionary" else tmp_path / "model")
    assert heir.optimism.scale == source.optimism.scale == 7


def test_a_stock_buffer_put_in_later_is_refused(small):
    model = small("dqn")
    with pytest.raises(ValueError, match="must be a TransitionBuffer"):
        model.replay_buffer = DQN("MlpPolicy", model.get_env(), buffer_size=10).replay_buffer


def test_a_cnn_ensemble_can_be_exported(small):
    model = small("bsp", gym.make("RandomMaze-v0"), policy="CnnPolicy")
    images = th.rand(2, 1, 24, 24)
    th.testing.assert_close(th.export.export(model.q_net, (images,)).module()(images), model.q_net(images))


def test_normalising_images_with_their_channels_last_names_the_remedy():
    env = make_vec_env(lambda: gym.wrappers.ReshapeObservation(maze(), (24, 24, 1)))
    with pytest.raises(ValueError, match="VecTransposeImage inside VecNormalize"):
        ApproxRNDDQN("CnnPolicy", VecNormalize(env, norm_obs=False), buffer_size=10).learn(1)


def maze():
    return gym.make("RandomMaze-v0", obs_dtype="uint8")
