"""Work is counted in Python calls, which a busy machine does not change."""

import cProfile
import pstats
import shutil
from pathlib import Path

from sb3_ext.experiments.reports import heatmaps, report
from sb3_ext.experiments.sweeps.experiment import load_experiment
from sb3_ext.experiments.sweeps.planning import Planner

FILE = """\
format = 1
seeds = {seeds}
budget.steps = 20
eval_episodes = 1
metrics = ["unique_states", "steps_to_states(all)"]
environments = [{{ id = "RandomisedChain-v0", args.length = 5 }}]
agents = [{{ name = "dqn" }}]
"""


def test_resuming_and_reporting_ten_times_the_runs_is_at_most_ten_times_the_work(hardexplore, monkeypatch):
    monkeypatch.setattr(heatmaps, "plot_run", lambda *_: None)
    monkeypatch.setattr(heatmaps, "plot_visits", lambda *_: None)
    # Drawing is a fixed cost, large enough to hide growth in the rest.
    monkeypatch.setattr(report.Comparison, "figure", lambda *_: None)
    monkeypatch.setattr("sb3_ext.experiments.reports.figures.save_all", lambda *_: [])
    Path("trial.toml").write_text(FILE.format(seeds=[0]))
    assert hardexplore("run trial.toml --out out").status == 0
    (finished,) = Path("out").glob("runs/*/*/*")

    def calls(runs):
        Path("trial.toml").write_text(FILE.format(seeds=list(range(runs))))
        for job in Planner(load_experiment("trial.toml"), Path("out")).plan().runs:
            if job.state != "finished":
                shutil.copytree(finished, job.folder, ignore=shutil.ignore_patterns("*.zip"))
        profile = cProfile.Profile()
        assert (
            f"Runs: {runs:,} already finished\n"
            in profile.runcall(hardexplore, "run trial.toml --out out").out
        )
        return pstats.Stats(profile).total_calls

    calls(2)  # imports
    assert 10 * calls(20) >= calls(200)
