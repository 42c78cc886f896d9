"""IntrinsicRewardWrapper: its rewards by hand, and its place among Stable-Baselines3's tools."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C, PPO, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_ext import Bonus, IntrinsicRewardWrapper
from sb3_ext.storage import migrations

ROOT = Path(__file__).parents[1]
IMAGE = spaces.Box(0, 255, (9, 9, 3), np.uint8)


class Clock(gym.Env):
    """Shows 0, 1, 2 and then 3, when time is up. Every step pays 1."""

    observation_space = spaces.Box(0, 3, (1,), np.float32)

    def __init__(self, action_space=None):
        self.action_space = action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), 1.0, False, self.time == 3, {}

    def observe(self):
        return np.array([self.time], np.float32)


class RandomClock(Clock):
    def __init__(self, space):
        super().__init__()
        self.observation_space = space

    def observe(self):
        return self.observation_space.sample()


class Reading(Bonus):
    """The clock's own reading."""

    state_only = True

    def __init__(self, observation_space, action_space):
        super().__init__(observation_space, action_space)
        self.seen = []

    def forward(self, observations):
        return observations

    def update(self, observations, actions, next_observations):
        self.seen += list(zip(observations[:, 0].tolist(), next_observations[:, 0].tolist(), strict=True))


def clocks(count=1, **kwargs):
    return DummyVecEnv([lambda: Clock(**kwargs)] * count)


def wrap(bonus, venv=None, **kwargs):
    plain = {"coef": 1.0, "learning_starts": 0, "centre_bonus": False}
    return IntrinsicRewardWrapper(venv or clocks(), bonus, **plain | kwargs)


def rewards(env, actions):
    """The first env's rewards, from a reset."""
    env.reset()
    return [env.step(np.full(env.num_envs, action))[1][0] for action in actions]


def test_an_episodes_last_bonus_is_that_of_its_true_last_observation():
    env = wrap(Reading, coef=0.5)
    assert rewards(env, [0] * 4) == [1.5, 2, 2.5, 1.5]
    assert env.bonus.seen == [(0, 1), (1, 2), (2, 3), (0, 1)]


def test_by_default_the_bonus_loses_its_recent_mean():
    env = IntrinsicRewardWrapper(clocks(), Reading, coef=1.0, learning_starts=0)
    assert rewards(env, [0] * 4) == pytest.approx([1, 1 + 2 - 1.5, 1 + 3 - 2, 1 + 1 - 1.75])


def test_the_cap_comes_before_the_coefficient_and_info_holds_both_parts():
    env = wrap(Reading, coef=0.5, max_bonus=2)
    assert rewards(env, [0, 0]) == [1.5, 2]
    _, (reward,), _, (info,) = env.step(np.array([0]))
    assert (reward, info["extrinsic_reward"], info["intrinsic_reward"], info["episode"]["r"]) == (2, 1, 1, 3)


def test_parallel_envs_share_one_count_which_is_read_before_it_grows():
    assert rewards(wrap("count", clocks(3)), [0] * 6) == [2, 2, 2, 1.5, 1.5, 1.5]


def test_a_bonus_on_pairs_is_that_of_the_action_taken():
    env = wrap("count", bonus_kwargs={"state_only": False, "power": 1})
    assert rewards(env, [0, 1, 0, 1, 1, 1]) == [2, 2, 2, 2, 1.5, 2]


def test_the_warm_up_earns_nothing_and_is_still_learnt():
    env = wrap("count", learning_starts=3, bonus_kwargs={"power": 1})
    assert rewards(env, [0] * 6) == [1, 1, 1, 1.5, 1.5, 1.5]


def test_a_frozen_wrapper_adds_and_learns_nothing_until_it_thaws():
    env = wrap(Reading, training=False)
    assert rewards(env, [0, 0]) == [1, 1] and env.bonus.seen == []
    env.training = True
    assert env.step(np.array([0]))[1] == 4 and env.bonus.seen == [(2, 3)]


def test_rnd_fades_on_what_it_has_seen():
    env = wrap("rnd", clocks(8), learning_starts=24, bonus_kwargs={"update_every": 8, "learning_rate": 0.003})
    env.seed(0)
    extra = np.array(rewards(env, [0] * 90)) - 1
    assert extra[-3:].sum() < 0.1 * extra[3:6].sum()


@pytest.mark.parametrize("bonus", ["rnd", "count"])
@pytest.mark.parametrize(
    ("algorithm", "actions", "settings"),
    [
        (PPO, spaces.MultiDiscrete([2, 2]), {"n_steps": 12, "batch_size": 24, "n_epochs": 1}),
        (A2C, spaces.Discrete(2), {"n_steps": 12}),
        (SAC, spaces.Box(-1, 1, (2,)), {"learning_starts": 20, "batch_size": 4, "buffer_size": 24}),
    ],
    ids=["PPO", "A2C", "SAC"],
)
def test_algorithms_learn_from_the_bonus_and_log_without_it(algorithm, actions, settings, bonus):
    env = wrap(bonus, clocks(2, action_space=actions), learning_starts=6)
    model = algorithm("MlpPolicy", env, policy_kwargs={"net_arch": [4]}, seed=0, device="cpu", **settings)
    model.learn(24)
    stored = (model.replay_buffer if algorithm is SAC else model.rollout_buffer).rewards
    assert (stored[:2] == 1).all() and (stored[3:5] > 1).all()
    assert [episode["r"] for episode in model.ep_info_buffer] == [3] * 8
    assert evaluate_policy(model, env, 2) == (3, 0)


def test_the_algorithms_seed_reaches_the_env_and_the_bonus():
    def run(seed):
        env = wrap("rnd", make_vec_env("CartPole-v1"), learning_starts=4)
        buffer = A2C("MlpPolicy", env, n_steps=12, seed=seed, device="cpu").learn(12).rollout_buffer
        return np.column_stack([buffer.observations, buffer.rewards])

    first = run(1)
    assert np.array_equal(run(1), first) and (run(2)[0, :4] != first[0, :4]).all()


def test_between_a_frame_stack_and_vec_normalize_with_an_eval_callback():
    def stack(training):
        env = wrap("count", VecFrameStack(make_vec_env(Clock), 2), training=training)
        return VecNormalize(env, training=training)

    env, evaluation = stack(True), EvalCallback(stack(False), eval_freq=9, n_eval_episodes=1, verbose=0)
    A2C("MlpPolicy", env, n_steps=9, device="cpu").learn(9, evaluation)
    assert evaluation.last_mean_reward == 3
    assert env.bonus_values(np.array([[2, 3], [0, 0]])).tolist() == [[0.5], [1]]


@pytest.mark.parametrize("bonus", ["rnd", "count"])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(5),
        spaces.MultiDiscrete([3, 4]),
        spaces.MultiBinary(3),
        IMAGE,
        spaces.Dict(image=IMAGE, level=spaces.Discrete(4)),
    ],
    ids=lambda space: type(space).__name__,
)
def test_observation_spaces(bonus, space):
    env = wrap(bonus, DummyVecEnv([lambda: RandomClock(space)] * 2), learning_starts=40)
    assert all(1 < reward <= 11 for reward in rewards(env, [0] * 24)[20:])


@pytest.mark.parametrize("bonus", ["rnd", "count"])
def test_a_loaded_wrapper_carries_on_exactly_whatever_its_seed(bonus, tmp_path):
    env = wrap(bonus, coef=0.3, learning_starts=3, max_bonus=50)
    rewards(env, [0] * 42)
    env.save(tmp_path / "bonus")
    loaded = IntrinsicRewardWrapper.load(tmp_path / "bonus", clocks())
    loaded.seed(5)
    assert rewards(loaded, [0] * 60) == rewards(env, [0] * 60)
    frozen = IntrinsicRewardWrapper.load(tmp_path / "bonus.zip", clocks(3), training=False)
    assert rewards(frozen, [0] * 3) == [1, 1, 1]


def test_a_file_of_format_1_still_opens():
    """It holds three episodes of the clock, with coef 0.5."""
    env = IntrinsicRewardWrapper.load(ROOT / "tests" / "fixtures" / "wrapper-count.zip", clocks())
    assert rewards(env, [0] * 3) == [1.25] * 3


def test_an_rnd_file_of_format_1_still_opens():
    env = IntrinsicRewardWrapper.load(ROOT / "tests" / "fixtures" / "wrapper-rnd.zip", clocks())
    assert rewards(env, [0] * 3) == pytest.approx([2.221, 3.0402, 4.4337], rel=1e-3)


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("bonus", ["rnd", "count"])
def test_a_bonus_learns_on_cuda_and_loads_on_the_cpu(bonus, tmp_path):
    env = wrap(bonus, device="cuda")
    rewards(env, [0] * 66)
    env.save(tmp_path / "bonus")
    loaded = IntrinsicRewardWrapper.load(tmp_path / "bonus", clocks(), device="cpu")
    assert rewards(loaded, [0] * 3) == pytest.approx(rewards(env, [0] * 3), rel=1e-3)


def test_files_that_cannot_be_used_say_why(tmp_path, monkeypatch):
    path = tmp_path / "bonus.zip"
    wrap("rnd").save(path)
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        IntrinsicRewardWrapper.load(path, make_vec_env("CartPole-v1"))
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"has format 2.*upgrade"):
        patch.setattr(migrations, "WRAPPER_FORMAT", 0)
        IntrinsicRewardWrapper.load(path, clocks())
    whole = path.read_bytes()
    for length in (0, len(whole) // 2, len(whole) - 30):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"bonus\.zip.*(cut short|wasn't a zip)"):
            IntrinsicRewardWrapper.load(path, clocks())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bonus": "cuont"}, "did you mean 'count'"),
        ({"bonus": "approx_rnd", "bonus_kwargs": {"features": "live"}}, "no Q-network"),
        ({"bonus": Bonus()}, "not an instance"),
        ({"bonus_kwargs": {"embeding_size": 3}}, "did you mean 'embedding_size'"),
        ({"coef": -1}, "coef must be"),
        ({"max_bonus": 0}, "max_bonus must be"),
        ({"training": "false"}, "training must be"),
        ({"learning_starts": 1.5}, "learning_starts must be"),
        ({"venv": Clock()}, "make_vec_env"),
        ({"venv": VecNormalize(clocks())}, "put VecNormalize outside"),
        (
            {
                "venv": clocks(action_space=spaces.Box(-1, 1)),
                "bonus": "count",
                "bonus_kwargs": {"state_only": False},
            },
            "needs Discrete actions",
        ),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        IntrinsicRewardWrapper(**{"venv": clocks()} | arguments)


@pytest.mark.parametrize(
    ("values", "message"), [(th.ones(1), r"must return shape \(1, 1\)"), (th.full((1, 1), th.nan), "NaN")]
)
def test_a_faulty_bonus_is_named(values, message):
    faulty = type("Faulty", (Reading,), {"forward": lambda self, observations: values})
    with pytest.raises(ValueError, match=f"Faulty.*{message}"):
        rewards(wrap(faulty), [0])


def test_a_step_before_any_reset_asks_for_one():
    with pytest.raises(RuntimeError, match="call reset"):
        wrap("count").step(np.array([0]))


def test_evaluating_beside_a_training_env_that_has_no_monitor():
    bare = DummyVecEnv([lambda: gym.make("CartPole-v1", max_episode_steps=5)])
    monitored = make_vec_env("CartPole-v1", env_kwargs={"max_episode_steps": 5})
    env, other = (VecNormalize(IntrinsicRewardWrapper(each, learning_starts=0)) for each in (bare, monitored))
    evaluation = EvalCallback(other, eval_freq=10, n_eval_episodes=1, verbose=0)
    model = A2C("MlpPolicy", env, seed=0).learn(10, evaluation)
    assert evaluation.last_mean_reward == evaluate_policy(model, env, 1)[0] == 5
