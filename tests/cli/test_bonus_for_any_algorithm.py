"""SAC with a bonus, and a bonus as an agent's name, from an experiment file."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.save_util import load_from_pkl

from sb3_ext import IntrinsicRewardWrapper

FILE = """
format = 1
seeds = [0]
budget.steps = 272
eval_episodes = 1
environments = [{ id = "Pendulum-v1", args.max_episode_steps = 8 }]

[[agents]]
"""
SAC = """
name = "stable_baselines3:SAC"
args = { bonus = "count", reward_coef = 100, centre_bonus = false, learning_starts = 270, batch_size = 4 }
"""
TRAIN = "train stable_baselines3:SAC Pendulum-v1 --env-arg max_episode_steps=8 --eval-episodes 1 --out r"


def counted(folder):
    wrapper = IntrinsicRewardWrapper.load(folder / "bonus.zip", make_vec_env("Pendulum-v1"))
    return wrapper.bonus.get_extra_state()["counts"].sum()


def test_sac_with_a_bonus_runs_from_a_file_and_reports_the_tasks_own_returns(hardexplore):
    Path("s.toml").write_text(FILE + SAC)
    assert hardexplore("run s.toml --out out").status == 0
    folder = Path("out", pd.read_csv("out/results.csv")["folder"][0])
    assert counted(folder) == 272
    assert (pd.read_csv(folder / "episodes.csv")["return"] < 0).all()
    assert pd.read_csv(folder / "progress.csv")["exploration/intrinsic_reward"].max() > 0
    settings = json.loads((folder / "config.json").read_text())["settings"]
    assert settings["intrinsic_reward_wrapper"]["bonus_kwargs"]["power"] == 0.5
    assert "greedy_return -" in " ".join(hardexplore(f"eval {folder}").out.split())
    assert "1 already finished" in hardexplore("run s.toml --out out --dry-run").out


@pytest.mark.parametrize("n_envs", [1, 2])
def test_a_resumed_run_keeps_its_bonus(hardexplore, n_envs):
    arguments = "bonus=count reward_coef=100 centre_bonus=false learning_starts=999 buffer_size=400"
    options = " ".join(f"--agent-arg {pair}" for pair in arguments.split())
    assert hardexplore(f"{TRAIN} {options} --n-envs {n_envs} --steps 264").status == 0
    assert hardexplore("train --resume r --steps 280").status == 0
    assert counted(Path("r")) == 280
    buffer = load_from_pkl("r/checkpoint-280/buffer.pkl")
    assert buffer.pos * n_envs > 270
    assert np.flatnonzero(buffer.rewards > 80).tolist() == list(range(256, buffer.pos * n_envs))


@pytest.mark.parametrize(
    ("argument", "message"), [("reward_coef=1", "need a bonus"), ("bonus=rdn", "did you mean 'rnd'")]
)
def test_a_mistake_is_named(hardexplore, argument, message):
    assert message in hardexplore(f"{TRAIN} --agent-arg {argument}").err and not Path("r").exists()


def test_a_bonus_as_an_agents_name_runs_under_dqn(hardexplore):
    Path("s.toml").write_text(FILE + 'name = "sb3_ext:E3B"\nargs.reward_coef = 0.5')
    assert hardexplore("run s.toml --out out --quick").status == 0
    agent, folder = pd.read_csv("out/results.csv").loc[0, ["agent", "folder"]]
    run = json.loads(Path("out", folder, "config.json").read_text())["run"]
    assert (agent, run["agent"]) == ("sb3_ext:E3B", "dqn")
    assert run["agent_args"].items() >= {"bonus": "sb3_ext:E3B", "reward_coef": 0.5}.items()
    Path("s.toml").write_text(FILE + 'name = "sb3_ext:E3B"\nargs.ridge = 0.5')
    assert "write bonus_kwargs.ridge" in hardexplore("run s.toml --dry-run").err
    assert hardexplore("train sb3_ext:E3B DeepSea-v0 --steps 9 --eval-episodes 0").status == 0
