"""SB3's habits, for every classic agent."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor

from sb3_ext import classic
from sb3_ext.classic import RLSVI, UCB, GradientUCB, LinUCB, base
from sb3_ext.classic.catalogue import CLASSIC_AGENTS

FIXTURES = Path(__file__).parents[1] / "fixtures" / "classic"

each_agent = pytest.mark.parametrize("name", CLASSIC_AGENTS)


def class_of(name):
    return getattr(classic, CLASSIC_AGENTS[name][0].split(":")[1])


def env_for(name):
    return gym.make("DirichletMDP-v0" if "lsvi" in name else "LinearBandit-v0")


def make(name, env=None, seed=0):
    small = {"k": 4, "buffer_size": 16, "gradient_steps": 1} if name == "gradient-ucb" else {}
    return class_of(name)(env or env_for(name), seed=seed, **small)


def observations_for(agent):
    space = agent.observation_space
    if isinstance(agent, classic.LSVI | RLSVI):
        return np.eye(space.shape[0], dtype=np.float32)
    return np.sin(np.arange(16 * space.shape[0]) ** 2).reshape(16, -1).astype(np.float32)


def tensors(tree):
    if isinstance(tree, dict):
        return [leaf for key in sorted(tree, key=str) for leaf in tensors(tree[key])]
    return [tree] if isinstance(tree, th.Tensor) else []


def same_knowledge(first, second):
    first, second = tensors(first.get_parameters()), tensors(second.get_parameters())
    return len(first) == len(second) and all(map(th.equal, first, second))


@each_agent
def test_a_seed_fixes_the_run_however_it_is_split_or_watched(name):
    whole = make(name).learn(40)
    split = make(name).learn(13)
    split.predict(observations_for(split))
    split.learn(27, EvalCallback(Monitor(env_for(name)), eval_freq=9, verbose=0), reset_num_timesteps=False)
    assert split.num_timesteps == 40 and same_knowledge(whole, split)
    assert not same_knowledge(whole, make(name, seed=1).learn(40))


@each_agent
def test_save_load_and_carry_on(name, tmp_path):
    agent = make(name).learn(42)
    agent.save(tmp_path / "agent")
    alone, loaded = (class_of(name).load(tmp_path / "agent", env) for env in (None, env_for(name)))
    batch = observations_for(agent)
    assert np.array_equal(
        alone.predict(batch, deterministic=True)[0], agent.predict(batch, deterministic=True)[0]
    )
    assert same_knowledge(agent, loaded) and loaded.settings() == agent.settings()
    assert loaded.learn(10, reset_num_timesteps=False).num_timesteps == 52
    assert not same_knowledge(agent, loaded)
    with pytest.raises(ValueError, match="no environment"):
        alone.learn(1)


def test_a_loaded_agent_does_not_replay_its_first_contexts(tmp_path):
    LinUCB("LinearBandit-v0", seed=0).learn(5).save(tmp_path / "agent")
    loaded = LinUCB.load(tmp_path / "agent", gym.make("LinearBandit-v0"))
    assert not np.array_equal(loaded.env.reset(), LinUCB("LinearBandit-v0", seed=0).env.reset())


@each_agent
def test_files_from_format_1_still_open(name):
    expected = json.loads((FIXTURES / "actions.json").read_text())[name]
    agent = class_of(name).load(FIXTURES / f"{name}.zip", env_for(name))
    assert agent.predict(observations_for(agent), deterministic=True)[0].tolist() == expected
    assert agent.learn(8, reset_num_timesteps=False).num_timesteps == 208


def test_load_refuses_what_it_cannot_honour(tmp_path, monkeypatch):
    path = FIXTURES / "linucb.zip"
    assert LinUCB.load(path, beta=5).beta == 5
    make("linucb").save(cut := tmp_path / "cut.zip")
    cut.write_bytes(cut.read_bytes()[:-99])
    for load, message in [
        (lambda: LinUCB.load(cut), "cut short"),
        (lambda: UCB.load(path), "holds LinUCB, not UCB"),
        (lambda: classic.PreProjection.load(path), "holds LinUCB, not PreProjection"),
        (lambda: LinUCB.load(path, ridge=2), "cannot change"),
        (lambda: LinUCB.load(path, betta=2), "did you mean 'beta'"),
        (lambda: LinUCB.load(path, gym.make("GaussianBandit-v0")), "spaces do not match"),
    ]:
        with pytest.raises(ValueError, match=message):
            load()
    with monkeypatch.context() as later:
        later.setattr(base, "FORMAT_VERSION", base.FORMAT_VERSION + 1)
        make("linucb").save(tmp_path / "newer")
    with pytest.raises(ValueError, match="upgrade gym-hardexplore"):
        LinUCB.load(tmp_path / "newer")


@each_agent
def test_settings_rebuild_the_agent(name):
    settings = json.loads(json.dumps(make(name).settings()))
    assert settings and class_of(name)(env_for(name), **settings).settings() == settings


@each_agent
def test_predict_takes_one_observation_or_a_batch(name):
    agent = make(name)
    batch = observations_for(agent)
    for deterministic in (True, False):
        assert agent.predict(batch, deterministic=deterministic)[0].shape == (16,)
        assert agent.action_space.contains(agent.predict(batch[0], deterministic=deterministic)[0])
    with pytest.raises(ValueError, match="shape"):
        agent.predict(np.zeros(3))


class Blind(gym.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {}

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], {}


@each_agent
def test_info_plays_no_part(name):
    assert same_knowledge(make(name).learn(20), make(name, Blind(env_for(name))).learn(20))


@each_agent
def test_nan_rewards_and_continuous_actions_are_refused(name):
    with pytest.raises(ValueError, match="paid nan at step 1"):
        make(name, gym.wrappers.TransformReward(env_for(name), lambda _: np.nan)).learn(5)
    with pytest.raises(ValueError, match="needs discrete actions"):
        make(name, gym.make("Pendulum-v1"))


@each_agent
def test_memory_does_not_grow_with_the_history(name):
    agent = make(name, gym.make("GaussianBandit-v0", arms=2)).learn(20)
    sizes = [tensor.numel() for tensor in tensors(agent.get_parameters())]
    agent.learn(180, reset_num_timesteps=False)
    assert [tensor.numel() for tensor in tensors(agent.get_parameters())] == sizes


class StopAfterEpisode(BaseCallback):
    def __init__(self):
        super().__init__()
        self.events = []

    def _on_rollout_start(self):
        self.events.append("start")

    def _on_step(self):
        self.events.append((self.locals["new_obs"].shape, self.locals["rewards"].shape))
        return not self.locals["dones"][0]

    def _on_rollout_end(self):
        self.events.append("end")


def test_a_stopping_callback_keeps_the_last_transition():
    callback = StopAfterEpisode()
    data = RLSVI("DeepSea-v0", seed=0).learn(100, callback).statistics
    assert callback.events == ["start", *[((1, 10, 10), (1,))] * 10, "end"]
    assert data.counts.sum() == 10 and data.transitions[9, 2] == -1


def test_the_logger_gets_sb3s_keys(tmp_path):
    agent = UCB(gym.make("GaussianBandit-v0", means=[1, 1], noise=0))
    agent.set_logger(configure(str(tmp_path), ["json"]))
    agent.learn(20, log_interval=10).logger.close()
    rows = [json.loads(line) for line in (tmp_path / "progress.json").read_text().splitlines()]
    assert [(row["time/total_timesteps"], row["rollout/ep_rew_mean"]) for row in rows] == [(10, 1), (20, 1)]
    assert rows[-1]["time/episodes"] == 20 and rows[-1]["rollout/ep_len_mean"] == 1


def test_actions_need_not_start_at_zero():
    env = gym.make("GaussianBandit-v0", means=[0, 1], noise=0)
    env = gym.wrappers.TransformAction(env, lambda action: action - 5, gym.spaces.Discrete(2, start=5))
    assert UCB(env).learn(5).predict(np.zeros(4), deterministic=True)[0] == 6


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LinUCB("DeepSea-v0"), "a context for each of the 2 arms"),
        (lambda: LinUCB("LinearBandit-v0", ridge=0), "ridge"),
        (lambda: LinUCB("LinearBandit-v0").predict(np.full(50, np.nan)), "NaN"),
        (lambda: UCB("GaussianBandit-v0", device="cuda"), "CPU only"),
        (lambda: UCB("GaussianBandit-v0").learn(-1), "total_timesteps"),
        (lambda: RLSVI(gym.make("Blackjack-v1")), "FlattenObservation"),
        (lambda: GradientUCB("LinearBandit-v0", net_arch=8), "net_arch"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_the_catalogue_does_not_import_torch():
    code = "import sys, sb3_ext.classic.catalogue; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
