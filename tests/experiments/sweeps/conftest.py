"""Sweeps of a user's own environment and agent, whose results are known."""

import sys
from pathlib import Path

import gymnasium as gym
import pandas as pd
import pytest

from sb3_ext.experiments.reports import heatmaps
from sb3_ext.experiments.runs import user_code

MODULE = '''
import gymnasium as gym
import numpy as np
from stable_baselines3 import DQN

class Paying(gym.Env):
    """Pays the action, or most for the best one, in episodes of size^2 steps."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(10)

    def __init__(self, size=1, best=None):
        self.best = best
        self.horizon = size**2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        reward = action if self.best is None else 9 - abs(action - self.best)
        return np.zeros(1, np.float32), float(reward), self.steps == self.horizon, False, {}

class Constant(DQN):
    """Plays its action, but the opposite from seed 100 on, so that tuning on those seeds would show."""

    def __init__(self, policy, env, action=0, memory=False, seed=None):
        super().__init__(policy, env, buffer_size=10, seed=seed)
        self.action = action

    def predict(self, *args, **kwargs):
        if self.action == 9:
            raise ArithmeticError("on purpose")
        return np.array([self.action if self.seed < 100 else 9 - self.action]), None

gym.register("Paying-v0", Paying)
'''


@pytest.fixture
def run(hardexplore, monkeypatch):
    monkeypatch.setattr(heatmaps, "plot_run", lambda *_: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(user_code, "_folders", [])
    Path("own").mkdir()
    Path("own/known.py").write_text(MODULE)

    def run(text, flags=""):
        Path("own/trial.toml").write_text(text)
        return hardexplore(f"run own/trial.toml --out out {flags}")

    yield run
    sys.modules.pop("known", None)
    gym.registry.pop("Paying-v0", None)


@pytest.fixture
def rows():
    return lambda name, *columns: pd.read_csv(Path("out", name))[list(columns)].to_numpy().tolist()
