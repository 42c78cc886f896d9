"""Ordinary observations train, and are read rightly."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from gym_hardexplore import make
from sb3_ext import RNDDQN, IntrinsicRewardWrapper, UniqueStateVisitCallback
from sb3_ext.networks.small_cnn import SmallCNN
from sb3_ext.observations.spaces import has_channels_last
from sb3_ext.values.learners import CompiledLearner
from sb3_ext.values.value import no_memory

FAMILIES = ["approx-rnd", "rnd", "count", "bsp", "approx-rnd-action", "dqn"]
TYPES = [np.float16, np.float32, np.float64, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, bool]


def random_array_space(rng):
    shape = tuple(rng.integers(1, 5, rng.integers(1, 4)).tolist())
    dtype = TYPES[rng.integers(len(TYPES))]
    return [
        spaces.Discrete(rng.integers(1, 9)),
        spaces.MultiDiscrete(rng.integers(1, 5, shape[0])),
        spaces.MultiBinary(shape),
        spaces.Box(-np.inf, np.inf, shape, np.float64),
        *[spaces.Box(0, 1 if dtype is bool else 9, shape, dtype)] * 2,
    ][rng.integers(6)]


def random_space(seed):
    rng = np.random.default_rng(seed)
    if seed % 4 == 0:
        return random_array_space(rng)
    names = rng.permutation(["b", "a.c", "Z", "keys"])[: rng.integers(1, 5)].tolist()
    return spaces.Dict([(name, random_array_space(rng)) for name in names])


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("seed", range(30))
def test_a_generated_space_trains_saves_and_loads(seed, is_compiled, small, noise_env, tmp_path):
    layers = {"net_arch": [8], "activation_fn": nn.ReLU if is_compiled else nn.Tanh}
    model = small(FAMILIES[seed % len(FAMILIES)], noise_env(random_space(seed)), policy_kwargs=layers)
    before = model.policy.parameters_to_vector()
    model.learn(20, UniqueStateVisitCallback())
    assert isinstance(model.loop.main.learner, CompiledLearner) == is_compiled
    assert np.isfinite(after := model.policy.parameters_to_vector()).all() and (after != before).any()

    # What the learner reads from the buffer is what the network reads from the environment.
    ids = model.replay_buffer.ring.observations[:6]
    batch = model.loop.experience.reader.of_ids(ids)
    tensors, _ = model.policy.obs_to_tensor(observations := model.replay_buffer.codec.decode(batch.keys))
    learnt = model.loop.main.learner.values(batch, no_memory(len(batch)))[:, 0]
    np.testing.assert_allclose(learnt, model.q_net(tensors, hurried=False).detach(), atol=1e-4)

    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = type(model).load(tmp_path / "model", noise_env(random_space(seed)))
    loaded.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_array_equal(loaded.q_values(observations), model.q_values(observations))
    assert loaded.learn(3, reset_num_timesteps=False).replay_buffer.size() == 23


@pytest.mark.parametrize("bonus", ["rnd", "count"])
@pytest.mark.parametrize("seed", range(8))
def test_a_generated_space_gets_a_bonus_from_the_wrapper(seed, bonus, noise_env):
    env = IntrinsicRewardWrapper(
        make_vec_env(lambda: noise_env(random_space(seed))), bonus, learning_starts=3, centre_bonus=False
    )
    env.reset()
    extras = [env.step(np.zeros(1, int))[3][0]["intrinsic_reward"] for _ in range(9)]
    assert extras[0] == 0 < extras[-1] < np.inf


def test_a_position_and_a_direction(name, small, noise_env):
    space = spaces.Dict(position=spaces.Box(0, 1, (3,)), direction=spaces.Discrete(4))
    assert small(name, noise_env(space)).learn(20)._n_updates == 8


def test_minigrids_own_image_and_direction(small):
    env = gym.wrappers.FilterObservation(make("minigrid:MiniGrid-Empty-5x5-v0"), ["image", "direction"])
    assert small("approx-rnd", env).learn(20)._n_updates == 8


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(5, start=1),
        spaces.MultiDiscrete([3, 3], start=[0, -1]),
        spaces.Box(0, 1, ()),
        spaces.Dict(level=spaces.Discrete(5, start=1)),
        spaces.Dict(inner=spaces.Dict(level=spaces.Discrete(2))),
    ],
)
def test_a_space_that_sb3_cannot_read_is_refused_with_a_remedy_that_works(space, small, noise_env):
    with pytest.raises(ValueError, match=r"^the observation.*FlattenObservation$"):
        small("approx-rnd", noise_env(space))
    assert small("approx-rnd", gym.wrappers.FlattenObservation(noise_env(space))).learn(20)._n_updates == 8


@pytest.mark.parametrize(
    ("shape", "is_last"),
    [
        *((shape, True) for shape in [(10, 10, 16), (10, 10, 4), (7, 7, 20), (4, 4, 16), (21, 16, 3)]),
        *((shape, False) for shape in [(16, 10, 10), (1, 24, 24), (3, 8, 64), (20, 6, 7), (9, 9), (1, 1, 5)]),
    ],
)
def test_the_channels_are_found(shape, is_last):
    assert has_channels_last(spaces.Box(0, 1, shape), "") == is_last


def test_a_doubtful_reading_of_the_channels_is_said():
    with pytest.warns(UserWarning, match="channels last"):
        assert has_channels_last(spaces.Box(0, 1, (6, 7, 20)), "")


PUBLISHED = {"policy": "CnnPolicy", "two_values": False}  # which has an ordinary CNN


def channels_convolved(model):
    modules = [*model.policy.modules(), *model.bonus.modules()]
    return {(cnn.layers[0].in_channels, cnn.channels_last) for cnn in modules if isinstance(cnn, SmallCNN)}


@pytest.mark.parametrize("agent", ["rnd", "approx-rnd"])
def test_a_stack_of_boards_is_convolved_over_the_board(agent, small, noise_env, tmp_path):
    model = small(agent, noise_env(spaces.Box(0, 1, (10, 10, 16), bool)), **PUBLISHED)
    model.save(tmp_path / "model")
    assert channels_convolved(model) == channels_convolved(model.load(tmp_path / "model")) == {(16, True)}


def test_a_cube_asks_unless_it_is_an_adapters(small, noise_env, tmp_path):
    env = noise_env(spaces.Box(0, 1, (10, 10, 10), bool))
    with pytest.raises(ValueError, match="give channels_last"):
        small("rnd", env, policy="CnnPolicy")
    answer = {"features_extractor_kwargs": {"channels_last": True}}
    small("rnd", env, **PUBLISHED, policy_kwargs=answer).save(tmp_path / "model")
    assert channels_convolved(RNDDQN.load(tmp_path / "model", env)) == {(10, True)}
    with pytest.raises(ValueError, match=r"give channels_last.*bonus_kwargs"):
        small("rnd", env, bonus_kwargs={"convolutional": True})
    assert channels_convolved(small("rnd", make("MinAtar/Seaquest-v1"), **PUBLISHED)) == {(10, False)}


def test_a_dictionarys_normalised_image_gets_a_cnn_as_in_stock_dqn(small, noise_env):
    env = noise_env(spaces.Dict(image=spaces.Box(0, 1, (2, 36, 36)), level=spaces.Discrete(2)))
    model = small("approx-rnd", env, two_values=False, policy_kwargs={"normalize_images": False}).learn(14)
    assert channels_convolved(model) == {(2, False)}
