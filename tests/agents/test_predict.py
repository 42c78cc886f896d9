"""``predict`` by the compiled twins against the same in torch, whatever a user has done to the model."""

from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env.util import dict_to_obs

from sb3_ext.acting.predicting import Predictor
from sb3_ext.networks.inference import MAX_ROWS, Inference

VECTOR, PICTURE = spaces.Box(-1, 1, (5,)), spaces.Box(0, 255, (3, 9, 9), np.uint8)
MIXED = {"z": spaces.Discrete(4), "a": VECTOR, "m": spaces.MultiDiscrete([2, 3]), "b": spaces.MultiBinary(3)}
CASES = {
    "a vector": ("approx-rnd", VECTOR, {}),
    "a category": ("dqn", spaces.Discrete(9), {}),
    "a dictionary": ("dqn", spaces.Dict(MIXED), {}),
    "a dictionary out of order": ("dqn", spaces.Dict(list(MIXED.items())), {"two_values": False}),
    "a grid": ("dqn", PICTURE, {"policy": "CnnPolicy"}),
    "a CNN": ("dqn", PICTURE, {"policy": "CnnPolicy", "two_values": False}),
    "memory": ("dqn", VECTOR, {"memory": True}),
    "members and priors": ("bsp", VECTOR, {"bounded": False}),
    "members with memory": ("bsp", VECTOR, {"bounded": False, "memory": True}),
}


def samples(space, count):
    rows = [space.sample() for _ in range(count)]
    if not isinstance(space, spaces.Dict):
        return np.array(rows)
    return dict_to_obs(space, {name: np.array([row[name] for row in rows]) for name in space})


@pytest.mark.parametrize("case", CASES)
def test_the_twins_give_torch_s_values_and_carries(small, noise_env, case):
    name, space, settings = CASES[case]
    model = small(name, noise_env(space), learning_rate=0.02, **settings).learn(60)
    network, inference = model.q_net, Inference(model.q_net)
    for count, is_hurried in [(1, False), (7, True), (2, False)]:
        arrays, memory = samples(space, count), np.random.rand(count, network.memory_size).astype("f")
        memory[:, -1:] = 0
        assert inference.takes(arrays, count)
        plain = model._predictor._step_in_torch(network, arrays, memory, is_hurried)
        for own, expected in zip(inference.step(arrays, memory, is_hurried), plain, strict=True):
            assert own is expected or own == pytest.approx(expected, abs=1e-4)


def flipped(layer, inputs, outputs):
    return -outputs


def replace_layer(network):
    network.q_net[3] = th.nn.Linear(8, 8)


def replace_weight(network):
    network.q_net[3].weight = th.nn.Parameter(-network.q_net[3].weight)


def replace_data(network):
    network.q_net[3].weight.data = -network.q_net[3].weight.data


def replace_forward(network):
    network.q_net[2].forward = th.neg


CHANGES = {
    "written": lambda network: network.q_net[3].weight.data.neg_(),
    "new data": replace_data,
    "a new weight": replace_weight,
    "a new layer": replace_layer,
    "a new forward": replace_forward,
    "a hook": lambda network: network.q_net[3].register_forward_hook(flipped),
    "scaled anew": lambda network: network.scaler.scale.data.neg_(),
}


@pytest.fixture
def model(small, noise_env):
    """One whose actions depend on the observation."""
    model = small("dqn", noise_env(VECTOR), trial_share=0.0).learn(30)
    for parameter in model.q_net.parameters():
        parameter.data.normal_()
    return model


@pytest.mark.parametrize("change", CHANGES)
def test_predict_follows_a_change_at_once(model, change):
    observations = samples(VECTOR, 200)
    before = model.predict(observations, deterministic=True)[0]
    CHANGES[change](model.q_net)
    after = model.predict(observations, deterministic=True)[0]
    assert (after != before).any()
    np.testing.assert_array_equal(after, model.q_net(th.from_numpy(observations)).argmax(1))


def test_predict_and_the_learner_follow_a_layer_s_setting(small, noise_env):
    model = (
        small("dqn", noise_env(VECTOR), policy_kwargs={"activation_fn": th.nn.LeakyReLU}).learn(40).learn(20)
    )
    inference, chains = Inference(model.q_net), model.loop.main.learner.chains
    assert inference.is_of(model.q_net)
    for network in (model.q_net, model.q_net_target):
        network.q_net[2].negative_slope = 0.5
    assert not inference.is_of(model.q_net)
    assert model.learn(1).loop.main.learner.chains is not chains


def test_only_a_large_batch_goes_through_torch(model, monkeypatch):
    sizes, plain = [], Predictor._step_in_torch
    monkeypatch.setattr(
        Predictor, "_step_in_torch", lambda *given: sizes.append(len(given[2])) or plain(*given)
    )
    observations = samples(VECTOR, MAX_ROWS + 1)
    observations.flags.writeable = False
    whole = model.predict(observations, deterministic=True)[0]
    assert [model.predict(row, deterministic=True)[0] for row in observations[:50]] == whole[:50].tolist()
    assert model.predict(observations[:9].tolist(), deterministic=True)[0].tolist() == whole[:9].tolist()
    assert sizes == [MAX_ROWS + 1]


@pytest.mark.parametrize("observation", [-1, 16])
def test_a_category_out_of_range_is_refused(small, observation):
    with pytest.raises(RuntimeError, match="Class values"):
        small("dqn", gym.make("FrozenLake-v1")).predict(observation, deterministic=True)


def test_threads_may_predict_at_once(model):
    batches = [samples(VECTOR, 20) for _ in range(4)]

    def repeated(batch):
        return {model.predict(batch, deterministic=True)[0].tobytes() for _ in range(500)}

    expected = [{model.predict(batch, deterministic=True)[0].tobytes()} for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(repeated, batches)) == expected
