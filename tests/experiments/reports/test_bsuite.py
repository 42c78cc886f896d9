"""Our scores against bsuite's own logger and analysis."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pandas as pd
import pytest

from gym_hardexplore.envs.deep_sea import is_logged_by_bsuite
from sb3_ext.experiments.reports.bsuite import bsuite_log, bsuite_score, is_official, score_table
from sb3_ext.experiments.reports.metrics import Metric
from sb3_ext.experiments.runs.spec import Stop
from sb3_ext.experiments.sweeps.experiment import load_experiment

pytest.importorskip("bsuite")
pytestmark = pytest.mark.filterwarnings("ignore:::bsuite.experiments.deep_sea.analysis")


@pytest.fixture
def analysed(monkeypatch):
    # bsuite's analysis predates pandas 2.
    monkeypatch.setattr(pd.Series, "append", lambda *both: pd.concat(both), raising=False)
    return lambda name, logs: import_module(f"bsuite.experiments.{name}.analysis").score(logs)


def episodes(**columns):
    frame = pd.DataFrame({"return": 0.0, **columns})
    return frame.assign(episode=frame.index + 1, step=frame.index + 1)


def test_the_same_episodes_are_logged():
    from bsuite.utils.wrappers import _logarithmic_logging

    numbers = range(1, 10_001)
    assert list(filter(is_logged_by_bsuite, numbers)) == list(filter(_logarithmic_logging, numbers))


@pytest.mark.parametrize("name", ["deep_sea", "deep_sea_stochastic"])
def test_deep_seas_scores_are_bsuites(analysed, name):
    rng, scores = np.random.default_rng(0), []
    # A start of 1,000 is learnt in time for size 10, but between two of the episodes that bsuite logs.
    for start, size in [(0, 10), (700, 10), (1000, 10), (1000, 12), (8500, 20), (9500, 50), (11_000, 30)]:
        bad = (np.arange(12_000) < start) | (rng.random(12_000) < 0.02)
        spec = {"env_id": "DeepSea-v0", "env_args": {"size": size, "stochastic": name != "deep_sea"}}
        log = bsuite_log(spec, episodes(bad=bad))
        scores.append(bsuite_score(log))
        assert scores[-1] == analysed(name, log)
    assert scores == [1, 1, 0, 1, name == "deep_sea", 0, 0]


@pytest.mark.parametrize(("mean", "count"), [(-30, 1000), (20, 1000), (400, 1000), (900, 1200), (300, 450)])
def test_the_swing_ups_scores_are_bsuites(analysed, mean, count):
    returns = np.random.default_rng(0).normal(mean, 30, count)
    spec = {"env_id": "CartPoleSwingUp-v0", "env_args": {"height_threshold": 0.2}}
    log = bsuite_log(spec, episodes(**{"return": returns}))
    assert bsuite_score(log) == pytest.approx(analysed("cartpole_swingup", log))


def test_each_experiment_weighs_the_same_however_many_settings_it_has():
    runs = [("deep_sea", "a", 1.0), ("deep_sea", "b", "failed"), ("deep_sea_stochastic", "c", 1.0)]
    header, row = score_table([("x", *run) for run in [*runs, ("cartpole_swingup", "d", 0.3)]])
    assert header[1] == "deep_sea (2 of 21)" and row == ["x", "0.500", "1.000", "0.300", "0.600"]
    assert score_table([("x", *run) for run in runs])[1][-2:] == ["not run", "not run"]


def test_the_shipped_sweep_has_bsuites_settings():
    for name, every in (("deep_sea", 1), ("deep_sea_stochastic", 4), ("cartpole_swingup", 4)):
        sweep = import_module(f"bsuite.experiments.{name}.sweep")
        specs = [
            r.spec for r in load_experiment("bsuite-exploration").runs if r.environment.split()[0] == name
        ]
        for spec, settings in zip(specs, sweep.SETTINGS[::every], strict=True):
            assert is_official(spec.to_dict())
            assert spec.env_args.pop("stochastic", False) == ("stochastic" in name)
            assert spec.env_args.pop("bsuite_ending", False) == ("swingup" in name)
            assert spec.env_args == pytest.approx(settings) and spec.budget.episodes == sweep.NUM_EPISODES


def test_a_stop_that_bsuites_log_would_miss_is_refused():
    spec = load_experiment("bsuite-exploration").runs[0].spec
    with pytest.raises(ValueError, match="only the episodes that bsuite logs"):
        Metric("bsuite_score").check(replace(spec, stop=Stop(learnt=True)), None)


def test_a_sweeps_own_log_gets_the_same_score_from_bsuite(hardexplore, analysed, tmp_path):
    (tmp_path / "b.toml").write_text(
        'format = 1\nseeds = [0]\nbudget.episodes = 70\nstop.learnt = "bsuite"\nmetrics = ["bsuite_score"]\n'
        'environments = [{ id = "DeepSea-v0", grid.size = [4, 16] }]\nagents = [{ name = "rlsvi" }]'
    )
    result = hardexplore("run b.toml --out out")
    assert result.status == 0 and "is not one of bsuite's: 2." in result.out
    logs = pd.read_csv("out/bsuite-logs.csv")
    assert pd.read_csv("out/bsuite.csv").iloc[0, 1] == analysed("deep_sea", logs) == 0.5
    small = logs[logs["size"] == 4]
    assert (small["total_bad_episodes"] / small["episode"] < 0.9).tolist() == [
        *[False] * (len(small) - 1),
        True,
    ]
