"""A finished sweep of the first release, without its pictures. Never remake it."""

import json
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


def with_the_old_id(path):
    """As it would be had the user written ``hardexplore/DeepSea-v0``, which releases up to 0.2.0 took."""
    text = path.read_text()
    assert '"DeepSea-v0"' in text
    path.write_text(text.replace('"DeepSea-v0"', '"hardexplore/DeepSea-v0"'))


def test_a_run_on_an_old_id_is_evaluated_and_extended(hardexplore):
    shutil.copytree(FIXTURES / "run", "run")
    with_the_old_id(Path("run/config.json"))
    assert " on DeepSea-v0, after 40 steps" in hardexplore("eval run --episodes 1").out
    assert hardexplore("train --resume run --steps 44").status == 0
    assert '"env_id": "DeepSea-v0"' in Path("run/config.json").read_text()


def test_an_experiment_on_an_old_id_keeps_its_label_its_stored_runs_and_its_report(hardexplore):
    Path("old.toml").write_text(
        'format = 1\nseeds = [0]\nbudget.episodes = 2\neval_every = 50\ncurves = ["greedy_return"]\n'
        'environments = [{ id = "DeepSea-v0" }]\nagents = [{ name = "rlsvi" }]\n'
    )
    assert hardexplore("run old.toml --out out --store old.jsonl").status == 0
    for path in [*map(Path, ("old.toml", "old.jsonl", "out/sweep.json")), *Path("out").rglob("config.json")]:
        with_the_old_id(path)

    manifest = json.loads(Path("out/sweep.json").read_text())
    Path("out/sweep.json").write_text(json.dumps(manifest | {"metrics": ["bsuite_score"]}))
    assert "deep_sea (1 of 21)" in hardexplore("plot out").out

    Path("old.toml").write_text('stored = "old.jsonl"\n' + Path("old.toml").read_text())
    plan = hardexplore("run old.toml --out new --dry-run").out
    assert "Runs: 1 from the stored results" in plan and "hardexplore/DeepSea-v0" in plan
