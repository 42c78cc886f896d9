"""Evaluation on held-out levels, in train, eval and experiment files."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.envs.registration import EnvSpec

from sb3_ext.experiments.reports import heatmaps
from sb3_ext.experiments.reports.metrics import Metric, with_held_out

TRAIN = "train stable_baselines3:DQN Level-v0 --steps 4 --agent-arg buffer_size=9 --out run"
FILE = """\
format = 1
seeds = [5, 6]
budget.steps = 4
eval_episodes = 1
metrics = ["steps"]
agents = [{ name = "stable_baselines3:DQN", args.buffer_size = 9 }]
environments = [
    { id = "Level-v0", label = "plain" },
    { id = "Level-v0", label = "split", args = { pay = 3, extra = 10 }, eval_args.pay = 2 },
]
"""


class Level(gym.Env):
    """One step, which pays what its arguments say."""

    def __init__(self, pay=1, extra=0, width=1, n_actions=2, mapping_seed=0):
        self.observation_space, self.action_space = (
            gym.spaces.Box(0, 1, (width,)),
            gym.spaces.Discrete(n_actions),
        )
        self.pay, self.extra = pay, extra

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reward = float(self.pay) + self.extra
        return np.zeros(self.observation_space.shape, np.float32), {}

    def step(self, action):
        return self.reset()[0], self.reward, True, False, {"is_success": self.pay > 2}


@pytest.fixture(autouse=True)
def level(monkeypatch):
    monkeypatch.setitem(gym.registry, "Level-v0", EnvSpec("Level-v0", Level))
    monkeypatch.setattr(heatmaps, "plot_run", lambda *_: None)


@pytest.fixture
def sweep(hardexplore):
    def sweep(text, flags=""):
        Path("levels.toml").write_text(text)
        return hardexplore(f"run levels.toml --out out {flags}")

    return sweep


def returns(result):
    return [float(line.split()[1]) for line in result.out.splitlines() if "_return " in line]


def test_train_and_eval_give_both_scores(hardexplore):
    trained = hardexplore(f"{TRAIN} --env-arg pay=3 --env-arg extra=10 --eval-env-arg pay=2")
    summary = json.loads(Path("run/summary.json").read_text())
    assert returns(trained) == [summary["greedy_return"], summary["held_out_return"]] == [13, 12]
    assert (summary["greedy_success_rate"], summary["held_out_success_rate"]) == (1, 0)
    assert summary["held_out_args"] == "pay=2"
    assert returns(hardexplore("eval run")) == [13, 12]
    assert returns(hardexplore("eval run --eval-env-arg extra=20")) == [13, 23]
    assert returns(hardexplore("train --resume run --steps 8")) == [13, 12]
    assert "leave out --eval-env-arg" in hardexplore("train --resume run --eval-env-arg pay=1").err


def test_a_run_without_held_out_levels_can_be_evaluated_on_some(hardexplore):
    assert "held_out" not in hardexplore(f"{TRAIN} --eval-episodes 0").out
    assert "eval_env_args" not in Path("run/config.json").read_text()
    assert returns(hardexplore("eval run --eval-env-arg pay=4")) == [1, 4]
    assert "observation_space is Box" in hardexplore("eval run --eval-env-arg width=2").err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("pya=2", "evaluation arguments (pya=2): unknown Level-v0 argument 'pya'"),
        ("pay=much", "evaluation arguments (pay=much): could not convert"),
        ("width=2", "the observation_space is Box(0.0, 1.0, (2,)"),
        ("n_actions=3", "the action_space is Discrete(3), but the agent's is Discrete(2)"),
        ("mapping_seed=0", "nothing is held out"),
        ("pay", "--eval-env-arg takes NAME=VALUE"),
        ("pay=2 --eval-episodes 0", "needs eval_episodes"),
    ],
)
def test_a_mistake_is_named_before_training(hardexplore, flags, message):
    result = hardexplore(f"{TRAIN} --eval-env-arg {flags}")
    assert result.status == 2 and message in result.err and not Path("run").exists()


def test_a_sweep_shows_both_scores_and_stores_them(sweep):
    assert "The held-out levels of split have pay=2." in sweep(FILE, "--seeds 1 --store runs.jsonl").out
    table = pd.read_csv("out/results.csv", keep_default_na=False)
    assert table[["greedy_return", "held_out_return"]].to_numpy().tolist() == [[1, "n/a"], [13, "12.0"]]
    assert "| 4 | 13 | 12 |" in Path("out/results.md").read_text()
    assert '"held_out_return": 12.0' in Path("runs.jsonl").read_text()


def test_the_quick_form_does_not_train_on_the_held_out_level(sweep):
    text = FILE.replace("eval_args.pay = 2", "eval_args.mapping_seed = 0")
    assert sweep(text, "--only split --quick --dry-run").status == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("eval_args.pay = 2", "eval_args = 2", "eval_args must be a table"),
        ("eval_args.pay", "eval_args.width", "on split: with the evaluation arguments (width=2)"),
        ("eval_args.pay = 2", "eval_args.mapping_seed = 6", "nothing is held out"),
        (
            "seeds",
            "score = { metric = 'held_out_return', high = 1 }\nseeds",
            "on plain: held_out_return needs",
        ),
    ],
)
def test_a_mistake_in_a_file_is_named_before_training(sweep, old, new, message):
    assert message in sweep(FILE.replace(old, new)).err and not Path("out").exists()


def test_a_held_out_column_needs_held_out_levels(sweep):
    text = FILE.replace(", eval_args.pay = 2", "").replace('"steps"', '"held_out_return"')
    assert "held_out_return needs an environment with eval_args" in sweep(text).err


def test_each_held_out_column_follows_its_twin():
    columns = with_held_out([Metric("held_out_success_rate"), Metric("steps")])
    expected = "greedy_success_rate held_out_success_rate steps greedy_return held_out_return"
    assert [*map(str, columns)] == expected.split()
