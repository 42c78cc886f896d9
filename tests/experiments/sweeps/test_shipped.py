from pathlib import Path

import pandas as pd
import pytest

from sb3_ext.experiments.reports import heatmaps
from sb3_ext.experiments.sweeps.experiment import load_experiment, shipped_experiments

DRAWN = ("bandits", "bsuite-exploration", "deep-sea")  # between them, each kind of axis
TRAINED = [name for name in shipped_experiments() if name != "unseen"]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.drawing] * (n in DRAWN)) for n in TRAINED]
)
def test_the_quick_form_trains_every_agent_and_draws_every_figure(hardexplore, monkeypatch, name):
    # Each run's own pictures would take most of the time.
    monkeypatch.setattr(heatmaps, "plot_run", lambda *_: None)
    monkeypatch.setattr(heatmaps, "plot_visits", lambda *_: None)

    result = hardexplore(f"run {name} --quick")

    assert result.status == 0, result
    experiment, out = load_experiment(name), Path("runs", f"{name}-quick")
    results = pd.read_csv(out / "results.csv")
    assert set(results["status"]) == {"finished"}
    assert len(set(results["agent"])) == len({run.agent for run in experiment.runs if run.point == 0})
    assert "quick form, not a result" in (out / "results.md").read_text(encoding="utf-8")
    assert (out / "tuning.csv").exists() == bool(experiment.trials)
    figures = {*experiment.curves, *["scaling"] * bool(experiment.scaling)}
    figures |= {"scores", "profiles", "improvement"} if experiment.scores else set()
    assert {path.stem for path in out.glob("*.svg")} == figures
