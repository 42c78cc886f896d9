import pandas as pd
import pytest

from sb3_ext.experiments.reports import heatmaps
from sb3_ext.experiments.runs import training
from sb3_ext.experiments.runs.spec import Budget
from sb3_ext.experiments.sweeps import cuts
from sb3_ext.experiments.sweeps.experiment import load_experiment

FILE = """\
format = 1
title = "Trial"
seeds = [10, 11, 12]
budget.steps = 1_000
eval_episodes = 1
metrics = ["states_at_step(900)"]
tuning.seeds = [3, 4]

[[environments]]
id = "RandomisedChain-v0"
label = "chain"
grid.length = [11, 20]

[[agents]]
name = "dqn"
args = { exploration_initial_eps = 1.0, exploration_final_eps = 0.0, exploration_fraction = 1.0 }

[[agents]]
name = "approx-rnd"
args.bonus_kwargs.k = 64
quick.bonus_kwargs.k = 2
tune.action_coef = [0.1, 1.0, 10.0]
"""


@pytest.fixture
def full(tmp_path):
    (tmp_path / "trial.toml").write_text(FILE)
    return load_experiment(tmp_path / "trial.toml")


def test_fewer_seeds_are_runs_of_the_full_sweep(full):
    cut = cuts.with_seeds(full, 1)
    assert cut.runs == [run for run in full.runs if run.spec.seed == 10]
    assert cut.trials == [run for run in full.trials if run.spec.seed == 3]
    assert (cut.title, cuts.with_seeds(full, 2).title) == ("Trial (tuned on 1 of its seeds)", "Trial")


def test_only_keeps_all_of_a_kind_that_is_not_named(full):
    cut = cuts.only(full, ["dqn"])
    assert (cut.runs, cut.trials) == ([run for run in full.runs if run.agent == "dqn"], [])
    assert cuts.only(full, ["dqn", "chain (length=20)"]).runs == cut.runs[3:]
    assert cuts.only(full, ["dqn", "chain"]).runs == cut.runs


def test_tuning_runs_may_be_only_the_start_of_the_reported_ones(full, tmp_path):
    (tmp_path / "short.toml").write_text(FILE.replace("tuning.seeds", "tuning.steps = 950\ntuning.seeds"))
    short = load_experiment(tmp_path / "short.toml")
    assert short.runs == full.runs
    for experiment, steps in ((short, 950), (cuts.with_limit(short, Budget(steps=200)), 200)):
        assert {(r.spec.budget.steps, r.spec.full_budget.steps) for r in experiment.trials} == {(steps, 1000)}
    (tmp_path / "short.toml").write_text(FILE.replace("tuning.seeds", "tuning.steps = 0\ntuning.seeds"))
    with pytest.raises(ValueError, match="tuning: steps must be"):
        load_experiment(tmp_path / "short.toml")


def test_a_limit_is_named_in_the_title_and_the_metric_unless_it_cuts_nothing(full):
    cut = cuts.with_limit(full, Budget(steps=200))
    assert {run.spec.budget for run in (*cut.runs, *cut.trials)} == {Budget(steps=200)}
    assert cut.title == "Trial (cut at 200 steps)"
    assert [str(metric) for metric in (*cut.metrics, *cut.tuning_metrics)] == ["states_at_step(200)"] * 2
    assert cuts.with_limit(full, Budget(steps=5_000)) == full


def test_a_shortened_run_keeps_the_full_runs_schedule(full, tmp_path, monkeypatch):
    monkeypatch.setattr(heatmaps, "plot_run", lambda *_: None)
    summary = training.train_run(tmp_path / "run", cuts.with_limit(full, Budget(steps=200)).runs[0].spec)
    assert summary["steps"] == 200
    epsilon = pd.read_csv(tmp_path / "run/progress.csv")["rollout/exploration_rate"].iloc[-1]
    assert epsilon == pytest.approx(0.8, abs=0.01)


def test_the_quick_form_keeps_a_later_point_of_a_grid_that_was_asked_for(tmp_path):
    (tmp_path / "trial.toml").write_text(FILE.replace('"dqn"', '"dqn"\ngrid.gamma = [0.5, 0.9]'))
    cut = cuts.quick(cuts.only(load_experiment(tmp_path / "trial.toml"), ["dqn (gamma=0.9)"]))
    assert [run.spec.agent_args["gamma"] for run in cut.runs] == [0.9]


def test_the_quick_form_still_tunes_and_has_its_own_folder(full):
    cut = cuts.quick(full)
    assert cut.name == "trial-quick"
    assert [run.agent for run in cut.runs] == ["dqn", "approx-rnd"]
    assert [run.setting for run in cut.trials] == ["action_coef=0.1", "action_coef=1.0"]
    assert cut.trials[0].spec.agent_args["bonus_kwargs"] == {"k": 2}
    assert cut.trials[0].spec.seed != cut.runs[1].spec.seed
