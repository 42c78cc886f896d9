"""A finished sweep of the first release, without its pictures. Never remake it."""

import shutil
from pathlib import Path

FIXTURES = Path(__file__).parents[2] / "fixtures"


def test_it_opens_and_only_a_changed_default_trains_again(hardexplore):
    shutil.copytree(FIXTURES / "sweep", "out")
    table = Path("out/results.csv").read_text()
    assert hardexplore("plot out").status == 0 and Path("out/results.csv").read_text() == table
    assert [hardexplore(f"eval {run}").status for run in Path("out").glob("runs/*/*/*")] == [0] * 3

    text = (FIXTURES / "sweep.toml").read_text()
    Path("same.toml").write_text(text)
    assert "Runs: 1 already finished, 2 whose" in hardexplore("run same.toml --out out --dry-run").out
    text = text.replace("20, policy", "20, two_values = false, policy")
    Path("pinned.toml").write_text(text.replace("n_members = 2", "n_members = 2, bounded = false"))
    assert "Runs: 3 already finished\n" in hardexplore("run pinned.toml --out out --dry-run").out
