import gymnasium as gym
import numpy as np
import pytest
import torch as th

from sb3_ext import make_agent
from sb3_ext.acting.actor import other_terms
from sb3_ext.agents.registry import AGENTS
from sb3_ext.classic.catalogue import CLASSIC_AGENTS

ENSEMBLES = ("bs", "bsr", "bsp", "ensemble-rlsvi")


class Noise(gym.Env):
    """Random observations from any space, in episodes of seven steps."""

    def __init__(self, space):
        self.observation_space, self.action_space = space, gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), float(np.ravel(action)[0] == 1), False, self.steps == 7, {}


@pytest.fixture(params=[name for name in AGENTS if name not in CLASSIC_AGENTS and "ppo" not in name])
def name(request):
    """Each DQN agent's name."""
    return request.param


@pytest.fixture
def noise_env():
    return Noise


@pytest.fixture
def small():
    """Builds a named agent that is quick to train, by default on a chain of 10."""

    def build(name, env=None, **overrides):
        settings = {"seed": 0, "learning_starts": 12, "batch_size": 8, "buffer_size": 500, "device": "cpu"}
        settings |= {"train_freq": 1, "policy_kwargs": {"net_arch": [8, 8]}}
        if name in ENSEMBLES:
            settings["n_members"] = 3
        return make_agent(name, env or gym.make("RandomisedChain-v0", length=10), **settings | overrides)

    return build


@pytest.fixture
def learned_state():
    """Every tensor and number that a model saves as parameters, flattened and copied."""

    def flatten(value, path):
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return {k: v for key, item in items for k, v in flatten(item, f"{path}/{key}").items()}
        return {path: value.detach().cpu().clone() if th.is_tensor(value) else value}

    return lambda model: flatten(model.get_parameters(), "")


@pytest.fixture
def assert_same():
    def check(first, second):
        assert first.keys() == second.keys()
        for key, value in first.items():
            np.testing.assert_array_equal(value, second[key], err_msg=key)

    return check


@pytest.fixture
def scores():
    """What each env's actor would choose by, given these observations."""

    def scores(model, observations):
        model.loop.act(np.asarray(observations), epsilon=0.0)
        actor, envs = model.loop.actor, range(model.n_envs)
        task = actor.task_values[envs, actor.playing.estimates]
        weights = np.where(actor.playing.is_greedy, 1.0, actor.task_weight)[:, None]
        return weights * task + [other_terms(actor, env) for env in envs]

    return scores
