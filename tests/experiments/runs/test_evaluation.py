"""Greedy evaluation during training, and the curves that are read from a run."""

import random
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.callbacks import BaseCallback

from gym_hardexplore.envs.chain import RandomisedChain
from gym_hardexplore.envs.oracle import OracleMDP
from gym_hardexplore.envs.oracle_model import best_memoryless
from sb3_ext.experiments.reports.metrics import Metric, RunData
from sb3_ext.experiments.runs.evaluation import evaluate
from sb3_ext.experiments.runs.spec import Budget, RunSpec, steps_between
from sb3_ext.experiments.runs.training import Options, train_run

CHAIN = RunSpec("dqn", "RandomisedChain-v0", 3, {"length": 6}, budget=Budget(steps=160), eval_episodes=2)
EVALUATED = replace(CHAIN, eval_every=50, curve_episodes=1)


class Careless(RandomisedChain):
    """Draws from every global generator."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + random.random() + np.random.rand() + th.rand(1).item(), *rest


class StopAt(BaseCallback):
    def _on_step(self):
        return self.num_timesteps != 70


@pytest.mark.parametrize(
    ("agent", "arguments"),
    [
        ("approx-rnd", {"learning_starts": 40}),
        ("e3b", {"learning_starts": 40}),
        ("bsp", {"learning_starts": 40}),
        ("ppo-noveld", {"n_steps": 8, "n_epochs": 1}),
        ("rlsvi", {"horizon": 15}),
        ("stable_baselines3:DQN", {"learning_starts": 40, "buffer_size": 200}),
    ],
)
def test_evaluating_never_changes_the_training(agent, arguments, tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Careless-v0", EnvSpec("Careless-v0", Careless))
    for name, spec in (("plain", CHAIN), ("evaluated", EVALUATED)):
        train_run(tmp_path / name, replace(spec, env_id="Careless-v0", agent=agent, agent_args=arguments))
    plain, evaluated = (RunData(tmp_path / name) for name in ("plain", "evaluated"))
    assert plain.episodes.equals(evaluated.episodes) and len(plain.episodes) > 7
    assert plain.progress.filter(like="train/").equals(evaluated.progress.filter(like="train/"))
    assert plain.summary["greedy_return"] == evaluated.summary["greedy_return"]
    assert len(evaluated.evaluations) == 5


def test_a_resumed_run_has_each_point_once_and_ends_with_the_final_evaluation(tmp_path):
    assert train_run(tmp_path, EVALUATED, Options(callbacks=[StopAt()])) is None
    summary = train_run(tmp_path)
    table = pd.read_csv(tmp_path / "evaluations.csv")
    assert table["step"].tolist() == [0, 50, 100, 150, 160]
    assert table.iloc[-1].tolist() == [160, summary["greedy_return"], 2]
    train_run(tmp_path, budget=Budget(steps=200))
    assert pd.read_csv(tmp_path / "evaluations.csv")["step"].tolist() == [0, 50, 100, 150, 200]


class Impatient:
    """Plays a table of actions, but takes the next action on any observation that its state has met."""

    def __init__(self, env, actions, remembers):
        self.action_space, self.actions, self.remembers = env.action_space, actions, remembers

    def predict(self, observation, state, episode_start, deterministic):
        met, look = set() if episode_start[0] else state, observation.argmax()
        return (self.actions[look] + (self.remembers and look in met)) % 3, met | {look}


@pytest.mark.parametrize("kind", ["striped", "aliased"])
def test_where_states_look_alike_optimality_counts_what_predict_carries(kind):
    env, spec = OracleMDP(kind), RunSpec("dqn", "OracleMDP-v0", env_args={"kind": kind})
    best, _ = best_memoryless(env.task)
    plain, impatient = (evaluate(Impatient(env, best, remembers), spec, 1) for remembers in (False, True))
    assert plain["greedy_optimality"] == 1 and impatient["greedy_optimality"] < 0.9


def test_a_model_with_memory_is_scored_by_what_it_does_with_its_past():
    env, spec = OracleMDP("dense"), RunSpec("dqn", "OracleMDP-v0", env_args={"kind": "dense"})
    plain, impatient = (Impatient(env, env.optimal_q_values().argmax(1), each) for each in (False, True))
    plain.memory = impatient.memory = True
    assert evaluate(plain, spec, 1)["greedy_optimality"] == 1
    assert evaluate(impatient, spec, 1)["greedy_optimality"] < 0.9


def test_evaluation_pays_the_final_rewards():
    env, spec = OracleMDP("overtaken"), RunSpec("dqn", "OracleMDP-v0", env_args={"kind": "overtaken"})
    result = evaluate(Impatient(env, env.optimal_q_values().argmax(1), False), spec, 1)
    assert result["greedy_optimality"] == 1
    assert result["greedy_return"] == pytest.approx(env.task.rewards.max(), abs=1e-6)


@pytest.mark.parametrize("n_envs", [1, 2])
def test_a_resumed_oracle_task_carries_on_counting_towards_its_change(tmp_path, n_envs):
    spec = RunSpec("stable_baselines3:DQN", "OracleMDP-v0", budget=Budget(80), eval_episodes=0, n_envs=n_envs)
    options = Options(callbacks=[stop := StopAt()])
    assert train_run(tmp_path, replace(spec, agent_args={"buffer_size": 100}), options) is None
    train_run(tmp_path, options=options)
    assert stop.training_env.get_attr("steps_taken") == [80 // n_envs] * n_envs


def test_the_area_and_the_curves_by_hand(tmp_path):
    run = RunData(tmp_path, {"steps": 30})
    run.config = {"run": {"budget": {"steps": 50}}}
    run.evaluations = pd.DataFrame({"step": [0, 10, 30], "greedy_return": [0.0, 2.0, 6.0]})
    run.progress = pd.DataFrame({"time/total_timesteps": [10, 20, 30], "a/b": [1, None, 3], "c": [4, "x", 6]})
    grid = np.array([5, 20, 40])
    assert Metric("greedy_area").value(run) == pytest.approx((10 + 80 + 120) / 50)
    assert run.curve("greedy_return", "steps", grid).tolist() == [1, 4, 6]
    run.config["run"]["budget"], run.summary["episodes"] = {"steps": None, "episodes": 5}, 3
    assert Metric("greedy_area").value(run) == pytest.approx((10 + 80 + 120) / 50)
    np.testing.assert_array_equal(run.curve("a/b", "steps", grid), [np.nan, 1, 3])
    np.testing.assert_array_equal(run.curve("log:c", "steps", grid), [np.nan, 4, 6])


def test_the_interval_is_steps_or_a_share_of_the_budget():
    assert [steps_between(every, Budget(1001)) for every in ("10%", "5_000", 7, None)] == [101, 5000, 7, None]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--eval-every often", "a number of steps, or a share"),
        ("--eval-every 0", "eval_every must be"),
        ("--eval-every 10% --episodes 5", "needs a budget in steps"),
        ("--eval-every 10 --eval-episodes 0", "needs eval_episodes"),
        ("--curve-episodes 2", "needs eval_every"),
    ],
)
def test_a_mistake_is_named(hardexplore, flags, message):
    assert message in hardexplore(f"train dqn RandomisedChain-v0 {flags}").err
