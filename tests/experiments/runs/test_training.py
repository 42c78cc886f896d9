import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.experiments.runs import checkpoints, evaluation
from sb3_ext.experiments.runs.folder import locked
from sb3_ext.experiments.runs.spec import Budget, RunSpec, Stop
from sb3_ext.experiments.runs.training import Options, train_run

RANDOM = {"learning_starts": 10**6, "buffer_size": 1000}
CHAIN = RunSpec("dqn", "RandomisedChain-v0", 3, {"length": 6}, RANDOM, Budget(steps=300), eval_episodes=2)


class At(BaseCallback):
    """Stop at a step, or fail there as a killed process would, with no chance to save."""

    def __init__(self, step, crash=False):
        super().__init__()
        self.step, self.crash = step, crash

    def _on_step(self):
        if self.crash and self.num_timesteps == self.step:
            raise RuntimeError("crash")
        return self.num_timesteps != self.step


class Endless(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, False, False, {"regret": 0.5, "is_success": True}


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """Drawing takes longer than these runs do. The command's tests look at the picture."""


def read(folder, name):
    return json.loads((folder / name).read_text()) if name.endswith(".json") else pd.read_csv(folder / name)


def buffer_size(folder):
    spec, model = evaluation.load_run(folder)
    env = gym.make(spec.env_id, **spec.env_args)
    return checkpoints.load_model(checkpoints.latest(folder), type(model), env).replay_buffer.size()


def test_the_folder_records_the_settings_and_agrees_with_itself(tmp_path):
    summary = train_run(tmp_path, CHAIN)
    config, episodes = read(tmp_path, "config.json"), read(tmp_path, "episodes.csv")
    assert summary == read(tmp_path, "summary.json")
    assert config["format"] == 1
    assert config["run"]["env_args"] == {"length": 6, "mapping_seed": 3}
    assert config["settings"]["buffer_size"] == 1000
    assert "gamma" in config["settings"]
    assert config["versions"]["gymnasium"] == gym.__version__
    assert (summary["steps"], summary["episodes"], summary["ended_by"]) == (300, 20, "budget")
    assert list(episodes["step"]) == list(range(15, 301, 15))
    assert summary["first_positive_step"] == episodes["step"][episodes["return"] > 0].min()
    assert summary["unique_states"] == len(read(tmp_path, "states.csv")) == 6
    assert read(tmp_path, "progress.csv").iloc[-1]["exploration/unique_states"] == 6
    assert not {"time_to_learn", "regret", "greedy_success_rate"} & set(summary)


@pytest.mark.parametrize(("steps", "updates"), [(16, 2), (20, 2)])
def test_an_on_policy_agent_learns_from_every_full_rollout(tmp_path, steps, updates):
    spec = RunSpec("stable_baselines3:A2C", "CartPole-v1", 0, {}, {"n_steps": 8}, Budget(steps), Stop(), 1)
    assert train_run(tmp_path, spec)["steps"] == steps
    assert evaluation.load_run(tmp_path)[1]._n_updates == updates


@pytest.mark.parametrize(
    ("env_id", "env_args", "length"),
    [("GaussianBandit-v0", {}, 1), ("DeepSea-v0", {"size": 4, "max_episode_steps": 1000}, 4)],
)
def test_schedules_span_a_budget_in_episodes(tmp_path, env_id, env_args, length):
    annealed = RANDOM | {"exploration_fraction": 1.0, "exploration_final_eps": 0.0}
    train_run(tmp_path, RunSpec("dqn", env_id, 0, env_args, annealed, Budget(episodes=20), eval_episodes=1))
    model = evaluation.load_run(tmp_path)[1]
    assert (model.num_timesteps, model.exploration_rate) == (20 * length, 0)


def test_stock_dqn_takes_its_train_freq_as_a_list(tmp_path):
    arguments = {"train_freq": [4, "step"], "buffer_size": 10}
    train_run(tmp_path, replace(CHAIN, agent="stable_baselines3:DQN", agent_args=arguments, budget=Budget(8)))
    assert evaluation.load_run(tmp_path)[1].train_freq.frequency == 4


def test_a_run_that_saved_nothing_does_not_block_the_next(tmp_path):
    with pytest.raises(RuntimeError, match="crash"):
        train_run(tmp_path, CHAIN, Options(callbacks=[At(5, crash=True)]))
    assert train_run(tmp_path, replace(CHAIN, budget=Budget(7)))["steps"] == 7


def test_someone_elses_config_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"format": 1}')
    with pytest.raises(ValueError, match="another --out"):
        train_run(tmp_path, CHAIN)


def test_a_given_mapping_seed_is_kept(tmp_path):
    train_run(tmp_path, replace(CHAIN, env_args={"length": 6, "mapping_seed": 9}, budget=Budget(steps=1)))
    assert read(tmp_path, "config.json")["run"]["env_args"]["mapping_seed"] == 9


def test_the_seed_reaches_the_env_and_repeats_the_log(tmp_path):
    class FirstObservation(BaseCallback):
        def _on_training_start(self):
            starts.append(tuple(self.model._last_obs[0]))

        def _on_step(self):
            return True

    starts, logs = [], []
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        spec = RunSpec("dqn", "CartPole-v1", seed, {}, {"learning_starts": 150}, Budget(250), eval_episodes=1)
        train_run(tmp_path / name, spec, Options(callbacks=[FirstObservation()]))
        logs.append(read(tmp_path / name, "progress.csv").drop(columns=["time/fps", "time/time_elapsed"]))
    assert starts[0] == starts[1] != starts[2]
    assert logs[0].equals(logs[1])
    assert not logs[0].equals(logs[2])


def test_one_deep_sea_episode_stores_all_ten_transitions_and_is_unsolved(tmp_path):
    summary = train_run(tmp_path, RunSpec("dqn", "DeepSea-v0", agent_args=RANDOM, budget=Budget(episodes=1)))
    assert (summary["steps"], summary["time_to_learn"], buffer_size(tmp_path)) == (10, None, 10)


def test_stopping_when_learnt_ends_at_that_episode(tmp_path):
    spec = RunSpec("dqn", "DeepSea-v0", 0, {"size": 2}, RANDOM, Budget(episodes=500), Stop(learnt=True))
    summary = train_run(tmp_path, spec)
    assert summary["ended_by"] == "learnt"
    assert summary["time_to_learn"] == summary["episodes"] < 500


@pytest.mark.parametrize(("target", "count"), [(4, 4), ("80%", 5), ("all", 6)])
def test_stopping_on_states_ends_at_the_step_of_discovery(tmp_path, target, count):
    summary = train_run(tmp_path, replace(CHAIN, stop=Stop(states=target)))
    assert (summary["ended_by"], summary["unique_states"]) == ("states", count)
    assert summary["steps"] == read(tmp_path, "states.csv")["step"].iloc[-1]


def test_stopping_on_a_return_ends_with_the_first_episode_above_it(tmp_path):
    spec = RunSpec("dqn", "DeepSea-v0", 1, {"size": 4}, RANDOM, Budget(episodes=500), Stop(return_above=0))
    assert train_run(tmp_path, spec)["ended_by"] == "return"
    *earlier, last = read(tmp_path, "episodes.csv")["return"]
    assert max(earlier) == 0 and last == pytest.approx(0.99)


def test_an_endless_env_is_capped_and_its_regret_is_summed(tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Endless-v0", EnvSpec("Endless-v0", Endless))
    monkeypatch.setattr(evaluation, "EPISODE_CAP", 7)
    summary = train_run(tmp_path, RunSpec("dqn", "Endless-v0", 0, {}, RANDOM, Budget(10), eval_episodes=2))
    assert (summary["greedy_return"], summary["greedy_capped"], summary["greedy_success_rate"]) == (7, 2, 1)
    assert (summary["episodes"], summary["regret"]) == (0, 5)
    assert list(read(tmp_path, "regret.csv")["regret"][:3]) == [0.5, 1, 1.5]


def test_a_paused_run_carries_on_with_its_buffer_and_counts(tmp_path):
    assert train_run(tmp_path, CHAIN, Options(callbacks=[At(150)])) is None
    assert not (tmp_path / "summary.json").exists()
    before = {name: (tmp_path / name).read_text() for name in ("episodes.csv", "states.csv")}
    summary = train_run(tmp_path)
    assert (summary["steps"], summary["episodes"], summary["resumes"]) == (300, 20, 1)
    assert buffer_size(tmp_path) == 300
    assert all((tmp_path / name).read_text().startswith(text) for name, text in before.items())
    returns = list(read(tmp_path, "episodes.csv")["return"])
    assert returns[:10] != returns[10:]  # the random actions are not replayed


def test_a_crash_before_any_checkpoint_starts_again_and_gives_the_same_run(tmp_path):
    with pytest.raises(RuntimeError):
        train_run(tmp_path / "a", CHAIN, Options(callbacks=[At(200, crash=True)]))
    train_run(tmp_path / "a")
    train_run(tmp_path / "b", CHAIN)
    assert read(tmp_path / "a", "episodes.csv").equals(read(tmp_path / "b", "episodes.csv"))


def test_a_failure_while_saving_leaves_the_previous_checkpoint_whole(tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("disk full")

    train_run(tmp_path, CHAIN, Options(callbacks=[At(90)]))
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.pickle, "dump", full_disk)
        with pytest.raises(OSError, match="disk full"):
            train_run(tmp_path, options=Options(callbacks=[At(210)]))
    assert [path.name for path in tmp_path.glob("*checkpoint*")] == ["checkpoint-90"]
    assert train_run(tmp_path)["episodes"] == 20


def test_a_finished_run_is_extended_only_by_a_larger_total(tmp_path):
    first = train_run(tmp_path, replace(CHAIN, stop=Stop(states="all")))
    assert train_run(tmp_path) == first
    with pytest.raises(ValueError, match="is a total"):
        train_run(tmp_path, budget=Budget(steps=2))
    assert read(tmp_path, "summary.json") == first
    assert train_run(tmp_path, budget=Budget(steps=450))["steps"] == buffer_size(tmp_path) == 450
    assert read(tmp_path, "config.json")["run"]["budget"]["steps"] == 450


def test_a_run_without_its_buffer_is_not_extended(tmp_path):
    train_run(tmp_path, CHAIN, Options(keep_checkpoint=False))
    with pytest.raises(ValueError, match="kept no checkpoint"):
        train_run(tmp_path, budget=Budget(steps=600))
    assert read(tmp_path, "summary.json")["steps"] == 300


def test_a_classic_agent_resumes_without_a_buffer(tmp_path):
    spec = RunSpec("ucb", "GaussianBandit-v0", budget=Budget(steps=200), eval_episodes=1)
    train_run(tmp_path, spec, Options(callbacks=[At(80)]))
    summary, regret = train_run(tmp_path), read(tmp_path, "regret.csv")
    assert list(regret["step"]) == list(range(1, 201))
    assert summary["regret"] == pytest.approx(regret["regret"].iloc[-1])


def test_nothing_is_overwritten_or_shared(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="is not empty"):
        train_run(tmp_path, CHAIN)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    train_run(tmp_path / "run", CHAIN, Options(callbacks=[At(5)]))
    with pytest.raises(ValueError, match="already holds a run"):
        train_run(tmp_path / "run", CHAIN)
    with locked(tmp_path / "run"), pytest.raises(ValueError, match="in use by another process"):
        train_run(tmp_path / "run")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2}', "format 2"),
        ("{", "damaged"),
        ("[]", "not written by"),
        ('{"format": "1"}', "not written by"),
    ],
)
def test_a_config_that_cannot_be_read_is_refused(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        train_run(tmp_path)
