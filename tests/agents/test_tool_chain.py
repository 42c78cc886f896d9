"""Every deep agent with Stable-Baselines3's own tools, and on every kind of observation."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

IMAGE = spaces.Box(0, 255, (3, 10, 10), np.uint8)
SPACES = {
    "box": spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
    "discrete": spaces.Discrete(70),
    "multi-discrete": spaces.MultiDiscrete([3, 4]),
    "multi-binary": spaces.MultiBinary(5),
    "small image": spaces.Box(0, 255, (7, 7, 3), np.uint8),
    "large image": spaces.Box(0, 255, (40, 40, 1), np.uint8),
    "flat dict": spaces.Dict(b=spaces.Discrete(3), a=spaces.Box(-1, 1, (2,))),
    "dict with image": spaces.Dict(image=IMAGE, flags=spaces.MultiBinary(2), level=spaces.Discrete(4)),
}
FAMILIES = ["approx-rnd", "approx-rnd-action", "rnd", "count", "bsp"]


def carts(count=1):
    return make_vec_env("CartPole-v1", count, env_kwargs={"max_episode_steps": 6})


def paying_by_turns(env):
    rewards = itertools.cycle([0.0, 0.0, 1.0])
    return gym.wrappers.TransformReward(env, lambda _: next(rewards))


def assert_trains_and_reloads(model, folder):
    before = model.policy.parameters_to_vector()
    model.learn(20).save(folder / "model")
    assert np.isfinite(after := model.policy.parameters_to_vector()).all()
    assert (after != before).any()
    observations = model.get_env().reset()
    loaded = type(model).load(folder / "model", model.get_env(), device="cpu")
    np.testing.assert_allclose(loaded.q_values(observations), model.q_values(observations), atol=1e-4)
    assert loaded.learn(15)._n_updates > model._n_updates


def test_callbacks_normalising_tensorboard_and_progress_bar(name, small, tmp_path):
    model = small(name, VecNormalize(carts(2)), tensorboard_log=str(tmp_path / "log"))
    evaluation = EvalCallback(
        VecNormalize(carts(), training=False), eval_freq=10, n_eval_episodes=1, best_model_save_path=tmp_path
    )
    checkpoints = CheckpointCallback(20, tmp_path, save_replay_buffer=True, save_vecnormalize=True)
    model.learn(60, callback=[evaluation, checkpoints], progress_bar=True)
    assert evaluation.last_mean_reward == 6
    assert type(model).load(tmp_path / "best_model").num_timesteps == 20

    env = VecNormalize.load(tmp_path / "rl_model_vecnormalize_40_steps.pkl", carts(2))
    loaded = type(model).load(tmp_path / "rl_model_40_steps", env, tensorboard_log=None)
    loaded.load_replay_buffer(tmp_path / "rl_model_replay_buffer_40_steps.pkl")
    assert loaded.learn(10, reset_num_timesteps=False).replay_buffer.size() == 24
    assert evaluate_policy(loaded, env, 2) == (6, 0)

    tags = EventAccumulator(str(next((tmp_path / "log").iterdir()))).Reload().Tags()["scalars"]
    assert {"train/loss", "rollout/ep_rew_mean", "eval/mean_reward"} <= set(tags)
    assert any(tag.startswith("exploration/") for tag in tags) == (name != "dqn")


@pytest.fixture(scope="module")
def processes():
    env = make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv)
    yield env
    env.close()


def test_subprocesses_set_env_and_loading_with_more_envs(name, small, processes, tmp_path):
    model = small(name, processes).learn(20)
    model.set_env(carts(2))
    assert model.learn(20, reset_num_timesteps=False).replay_buffer.size() == 20
    assert not model.replay_buffer.ring.continues[18:20].any()
    model.save(tmp_path / "model")
    assert type(model).load(tmp_path / "model", carts(3)).learn(30).replay_buffer.size() == 10


def test_parameters_move_between_models_as_copies(name, small, learned_state, assert_same):
    source, copy = small(name).learn(45), small(name, seed=1)
    state = learned_state(source)
    copy.set_parameters(source.get_parameters())
    assert_same(learned_state(copy), state)
    copy.learn(45)
    assert_same(learned_state(source), state)
    th.testing.assert_close(copy.q_net.scaler.state_dict(), source.q_net.scaler.state_dict())


def test_frame_stacks(name, small, tmp_path):
    env = VecFrameStack(
        make_vec_env("RandomMaze-v0", wrapper_class=paying_by_turns), 2, channels_order="first"
    )
    assert_trains_and_reloads(small(name, env, policy="CnnPolicy"), tmp_path)


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("agent", FAMILIES)
def test_observation_spaces(agent, space, small, noise_env, tmp_path):
    assert_trains_and_reloads(small(agent, noise_env(SPACES[space])), tmp_path)


class Unusual(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 6)
        nn = th.nn
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.1), nn.LayerNorm(6))

    def forward(self, observations):
        return self.layers(observations)


@pytest.mark.parametrize("agent", FAMILIES)
def test_a_users_extractor(agent, small, tmp_path):
    settings = {"features_extractor_class": Unusual, "optimizer_class": th.optim.RMSprop}
    assert_trains_and_reloads(small(agent, carts(), policy_kwargs=settings), tmp_path)


def test_the_small_cnn_takes_sb3s_features_dim(small, tmp_path):
    settings = {"features_extractor_kwargs": {"features_dim": 5}}
    model = small("approx-rnd", gym.make("RandomMaze-v0"), policy="CnnPolicy", policy_kwargs=settings)
    assert model.q_net.q_net[0].in_features == 5
    assert_trains_and_reloads(model, tmp_path)


@pytest.mark.parametrize("settings", [{"train_freq": (1, "episode"), "gradient_steps": -1}, {"tau": 0.1}])
def test_other_schedules(settings, small, tmp_path):
    model = small("approx-rnd", carts(), learning_rate=lambda left: 1e-3 * left + 1e-4, **settings)
    assert_trains_and_reloads(model, tmp_path)


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    ("env", "policy"),
    [("DeepSea-v0", "MlpPolicy"), ("CartPole-v1", "MlpPolicy"), ("RandomMaze-v0", "CnnPolicy")],
)
def test_cuda_trains_and_loads_on_the_cpu(name, env, policy, small, tmp_path, monkeypatch):
    monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)
    model = small(name, gym.make(env), policy=policy, device="cuda")
    assert all(parameter.is_cuda for parameter in model.policy.parameters())
    assert_trains_and_reloads(model, tmp_path)
