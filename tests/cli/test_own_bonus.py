"""What a researcher needs of a run: parallel envs, wrappers, PPO, and their own changing code."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from sb3_ext import BonusDQN
from sb3_ext.experiments.runs.wrapping import stacked

CHAIN = "RandomisedChain-v0 --env-arg length=5 --eval-episodes 1"
BONUS = """
import torch
from sb3_ext import Bonus
from own_sizes import SIZE

class Flat(Bonus):
    def step_reward(self, steps):
        return SIZE * torch.ones(len(steps.actions))
"""
SWEEP = """
format = 1
seeds = [0]
budget.steps = 28
eval_episodes = 1
n_envs = 2

[[environments]]
id = "RandomisedChain-v0"
args.length = 5
frame_stack = 2
wrappers = [
    "gymnasium.wrappers:FlattenObservation",
    { class = "gymnasium.wrappers:TimeLimit", args.max_episode_steps = 7 },
]

[[agents]]
name = "dqn"
label = "own"
args = { bonus = "own_flat:Flat", learning_starts = 20 }

[[agents]]
name = "ppo"
n_envs = 4
"""


def test_ppo_with_a_bonus_resumes_and_logs_its_intrinsic_reward(hardexplore):
    short = "--agent-arg n_steps=40 --agent-arg n_epochs=1"
    assert hardexplore(f"train ppo-noveld {CHAIN} {short} --steps 320 --out r").status == 0
    assert hardexplore("train --resume r --steps 640").status == 0
    config, log = json.loads(Path("r/config.json").read_text()), pd.read_csv("r/progress.csv")
    assert (config["run"]["n_envs"], config["settings"]["bonus_kwargs"]["alpha"]) == (8, 0.5)
    assert log["time/total_timesteps"].tolist() == [320, 640]
    assert (log["exploration/intrinsic_reward"] > 0).all()
    assert pd.read_csv("r/episodes.csv")["length"].tolist() == [14] * 32
    assert "greedy_return" in hardexplore("eval r").out


def test_wrappers_and_a_stack_are_there_for_training_evaluating_and_watching(hardexplore):
    limit = "--wrapper gymnasium.wrappers:TimeLimit max_episode_steps=3"
    assert hardexplore(f"train e3b {CHAIN} {limit} --frame-stack 3 --n-envs 2 --steps 12 --out r").status == 0
    assert pd.read_csv("r/episodes.csv")[["step", "length"]].values.tolist() == [[6, 3]] * 2 + [[12, 3]] * 2
    assert BonusDQN.load("r/model.zip").observation_space.shape == (15,)
    assert hardexplore("watch r --gif r.gif").status == 0


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--wrapper TimeLimit", 'must be "module:Class"'),
        ("--wrapper gymnasium.wrappers:TimeLimt", "did you mean 'TimeLimit'"),
        ("--wrapper gymnasium.wrappers:TimeLimit max_episode_step=3", "did you mean 'max_episode_steps'"),
        ("--wrapper pathlib:Path", "must be a subclass of gymnasium.Wrapper"),
        ("--n-envs 0", "n_envs must be an integer from 1"),
        ("--frame-stack 0", "frame_stack must be an integer from 1"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(hardexplore, option, message):
    result = hardexplore(f"train dqn {CHAIN} {option} --out r")
    assert result.status == 2 and message in result.err and not Path("r").exists()


@pytest.mark.parametrize(
    ("shape", "expected"), [((3,), (6,)), ((5, 6), (2, 5, 6)), ((1, 8, 8), (2, 8, 8)), ((8, 8, 3), (8, 8, 6))]
)
def test_frames_are_stacked_along_the_channels(shape, expected):
    space = gym.spaces.Box(0, 9, shape, np.uint8)
    env = gym.wrappers.TransformObservation(gym.make("DeepSea-v0"), lambda _: space.sample(), space)
    env = stacked(env, 2)
    assert env.observation_space.shape == expected and env.reset()[0] in env.observation_space


def test_a_sweep_notices_the_users_code_and_can_be_made_to_run_again(hardexplore, monkeypatch):
    def plan(module=None, text=None, options="--dry-run"):
        if module:
            Path(f"{module}.py").write_text(text)
        for name in ("own_flat", "own_sizes"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        result = hardexplore(f"run sweep.toml {options}")
        assert result.status == 0, result
        return next(line for line in result.out.splitlines() if line.startswith("Runs:"))

    Path("sweep.toml").write_text(SWEEP)
    Path("own_flat.py").write_text(BONUS)
    assert plan("own_sizes", "SIZE = 1", "") == "Runs: 2 new"
    assert pd.read_csv(next(Path("runs").rglob("ppo/*/episodes.csv")))["step"].tolist() == [28] * 4
    assert plan("own_flat", BONUS + "# a comment") == "Runs: 2 already finished"
    assert plan("own_sizes", "SIZE = 22", "").startswith("Runs: 1 already finished, 1 whose")
    assert plan(options="--rerun").startswith("Runs: 2 to run again")
    assert plan() == "Runs: 2 already finished"
    assert len(list(Path("runs").rglob("summary.json"))) == 5
