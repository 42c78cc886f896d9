"""Every bonus with every kind of action, under DQN, PPO and the wrapper, and on a device without doubles."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from torch.overrides import TorchFunctionMode

from sb3_ext import E3B, ICM, Bonus, BonusDQN, BonusPPO, IntrinsicRewardWrapper

SPACES = {
    "start": spaces.Discrete(3, start=1),
    "few": spaces.MultiDiscrete([2, 3], start=[1, -1]),
    "many": spaces.MultiDiscrete([9, 8], start=[1, -4]),
    "binary": spaces.MultiBinary(7),
    "box": spaces.Box(-1, 1, (5,), np.float64),
}
each_space = pytest.mark.parametrize("space", SPACES.values(), ids=list(SPACES))
PPO = {"n_steps": 68, "batch_size": 272, "n_epochs": 1, "seed": 0}


class Clock(gym.Env):
    """Shows the time, and pays ten times it, for four steps."""

    observation_space = spaces.Box(0, 4, (1,))

    def __init__(self, space):
        self.action_space, self.sent = space, set()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        assert action in self.action_space
        self.sent.add(np.ravel(action)[0].item())
        self.time += 1
        return np.full(1, self.time, "f"), 10.0 * self.time, self.time == 4, False, {}


def clocks(space, count=4):
    return make_vec_env(lambda: Clock(space), count)


@each_space
@pytest.mark.parametrize("bonus", ["rnd", "approx_rnd", "e3b", "icm", "noveld"])
def test_under_ppo(bonus, space):
    model = BonusPPO("MlpPolicy", clocks(space), bonus, **PPO).learn(272, log_interval=None)
    assert model.logger.name_to_value["exploration/intrinsic_reward"] >= 0 and model.rewarder._mean > 0
    assert all(model.predict(np.zeros(1, "f"))[0] in space for _ in range(20))
    if space is SPACES["start"]:
        assert model.env.get_attr("sent")[0] == {1, 2, 3}


@each_space
@pytest.mark.parametrize("bonus", ["count", "approx_rnd", "e3b", "icm"])
def test_in_the_wrapper(bonus, space, tmp_path):
    env = IntrinsicRewardWrapper(clocks(space), bonus, learning_starts=8, centre_bonus=False)
    buffer = A2C("MlpPolicy", env, n_steps=20, seed=0, device="cpu").learn(80).rollout_buffer
    assert (buffer.rewards[2:4] > [[30], [40]]).all()
    if space is SPACES["start"]:
        assert env.get_attr("sent")[0] == {1, 2, 3}
    env.save(tmp_path / "bonus")
    assert IntrinsicRewardWrapper.load(tmp_path / "bonus", clocks(space)).action_space == env.action_space


@each_space
@pytest.mark.parametrize("bonus", ["e3b", "icm", "noveld"])
def test_under_dqn(bonus, space):
    model = BonusDQN("MlpPolicy", Clock(space), bonus, learning_starts=40, batch_size=8, seed=0).learn(70)
    assert model.bonus.reward_moments.count == 70 and model.bonus.optimiser.state
    assert model.replay_buffer.ring.earned[:70].max() > 0


def test_without_a_list_of_actions_approximate_rnd_is_the_next_states():
    env = IntrinsicRewardWrapper(
        clocks(SPACES["box"], 1), "approx_rnd", 1.0, learning_starts=0, centre_bonus=False
    )
    env.reset()
    env.step(np.zeros((1, 5)))
    before = env.bonus_values(np.full((1, 1), 2, "f")).item()
    assert env.step(np.zeros((1, 5)))[3][0]["intrinsic_reward"] == pytest.approx(before)
    assert env.bonus_values(np.full((1, 1), 2, "f")).item() == pytest.approx(before / 2, rel=1e-3)


def test_each_dimension_is_one_hot_and_has_its_own_cross_entropy():
    bonus = E3B(Clock.observation_space, SPACES["few"], embedding_size=2)
    actions = th.tensor([[1, 1], [2, -1]])
    assert bonus.action_vectors(actions).tolist() == [[1, 0, 0, 0, 1], [0, 1, 1, 0, 0]]
    for parameter in bonus.inverse_model.parameters():
        parameter.data.zero_()
    loss = bonus.loss(th.ones(2, 2), actions, th.ones(2, 2))
    assert loss.item() == pytest.approx((np.log(2) + np.log(3)) / 2)
    binary = ICM(Clock.observation_space, spaces.MultiBinary(2))
    assert binary.action_vectors(th.tensor([[0, 1]])).tolist() == [[1, 0, 0, 1]]


class Listening(Bonus):
    def __init__(self, observation_space, action_space):
        super().__init__(observation_space, action_space)
        self.heard = []

    def step_reward(self, steps):
        self.heard += steps.rewards.tolist()
        return th.ones(len(steps.rewards))


def test_a_bonus_is_given_the_tasks_own_rewards():
    space = spaces.Discrete(2)
    dqn = BonusDQN("MlpPolicy", clocks(space), Listening, learning_starts=16, batch_size=8).learn(272)
    ppo = BonusPPO("MlpPolicy", clocks(space), Listening, **PPO).learn(272)
    wrapper = IntrinsicRewardWrapper(clocks(space), Listening, learning_starts=8)
    A2C("MlpPolicy", wrapper, n_steps=68, device="cpu").learn(272)
    for owner in (dqn, ppo, wrapper):
        assert owner.bonus.heard == np.repeat([10, 20, 30, 40] * 17, 4).tolist()


class NoDoubles(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert getattr(result, "dtype", None) != th.float64, f"{function} made doubles"
        return result


RIDGE = {"predictor": "ridge", "k": None}


@pytest.mark.parametrize(("bonus", "arguments"), [("e3b", {}), ("icm", {}), ("approx_rnd", RIDGE)])
def test_a_device_without_doubles_gives_the_same_bonus(bonus, arguments, monkeypatch):
    def build():
        th.manual_seed(0)
        return IntrinsicRewardWrapper(clocks(SPACES["box"], 1), bonus, 1.0, arguments, learning_starts=0)

    def earned(env):
        env.reset()
        return [env.step(np.zeros((1, 5)))[3][0]["intrinsic_reward"] for _ in range(6)]

    monkeypatch.setattr("sb3_ext.bonuses.driver.OWN_NET_ARCH", (8,))
    expected = earned(build())
    monkeypatch.setattr(th.Tensor, "is_mps", True)
    env = build()
    with NoDoubles():
        assert earned(env) == pytest.approx(expected, abs=1e-4) and any(expected)
