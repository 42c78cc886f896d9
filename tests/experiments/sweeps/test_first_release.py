"""A finished sweep of the first release, without its pictures. Never remake it."""

import shutil
from pathlib import Path

from sb3_ext import BootstrappedDQN

FIXTURES = Path(__file__).parents[2] / "fixtures"


def test_it_opens_and_only_a_changed_default_trains_again(hardexplore):
    shutil.copytree(FIXTURES / "sweep", "out")
    table = Path("out/results.csv").read_text()
    assert hardexplore("plot out").status == 0 and Path("out/results.csv").read_text() == table
    assert [hardexplore(f"eval {run}").status for run in Path("out").glob("runs/*/*/*")] == [0] * 3

    text = (FIXTURES / "sweep.toml").read_text()
    Path("same.toml").write_text(text)
    assert "Runs: 1 already finished, 2 whose" in hardexplore("run same.toml --out out --dry-run").out


def test_a_new_revision_of_a_learner_outdates_its_finished_runs(hardexplore, monkeypatch):
    shutil.copy(FIXTURES / "sweep.toml", "sweep.toml")
    assert hardexplore("run sweep.toml --out out").status == 0
    assert "Runs: 3 already finished\n" in hardexplore("run sweep.toml --out out --dry-run").out
    monkeypatch.setattr(BootstrappedDQN, "REVISION", BootstrappedDQN.REVISION + 1)
    assert "Runs: 2 already finished, 1 whose" in hardexplore("run sweep.toml --out out --dry-run").out
