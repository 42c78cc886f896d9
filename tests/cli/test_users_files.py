"""The program deletes and overwrites only what it wrote."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec

from gym_hardexplore.envs.chain import RandomisedChain
from sb3_ext.experiments.reports import heatmaps
from sb3_ext.experiments.reports.ledger import LEDGER

TRAIN = "train dqn RandomisedChain-v0 --steps 20 --eval-episodes 0 --out r"
SWEEP = """format = 1
seeds = [0]
budget.steps = 5
eval_episodes = 0
metrics = ["unique_states"]
environments = [{id = "RandomisedChain-v0", label = "a"}, {id = "DeepSea-v0", label = "a!"}]
agents = [{name = "dqn"}]
"""


@pytest.fixture(autouse=True)
def no_run_pictures(monkeypatch):
    monkeypatch.setattr(heatmaps, "plot_run", lambda *_: None)
    monkeypatch.setattr(heatmaps, "plot_visits", lambda *_: None)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_copies_of_a_checkpoint_are_neither_deleted_nor_resumed(hardexplore):
    hardexplore(TRAIN)
    names, before = (
        ["checkpoint-best", "checkpoint-2026", "checkpoint-5", "checkpoint-020"],
        contents("r/checkpoint-20"),
    )
    for name in names:
        shutil.copytree("r/checkpoint-20", f"r/{name}")
    for steps in (40, 60):
        assert hardexplore(f"train --resume r --steps {steps}").status == 0
    assert {path.name for path in Path("r").glob("checkpoint-*")} == {*names, "checkpoint-60"}
    assert all(contents(f"r/{name}") == before for name in names)
    assert json.loads(Path("r/summary.json").read_text())["resumes"] == 2


def test_a_note_inside_a_checkpoint_outlives_it(hardexplore):
    hardexplore(TRAIN)
    Path("r/checkpoint-20/note.txt").write_text("mine")
    assert hardexplore("train --resume r --steps 40").status == 0
    assert contents("r/checkpoint-20") == {"note.txt": b"mine"}


@pytest.mark.parametrize("text", ['{"lr": 1}', '{"format": 1, "run": 3}', "not json"])
def test_a_users_config_is_named_as_the_cause(hardexplore, text):
    Path("r").mkdir()
    Path("r/config.json").write_text(text)
    assert "config.json is not that of a run" in hardexplore(TRAIN).err
    assert hardexplore("train --resume r").status == 2
    assert contents("r") == {"config.json": text.encode()}


def test_an_environment_that_logs_is_built_once_without_an_evaluation(hardexplore, monkeypatch):
    built = []
    spec = EnvSpec("Logging-v0", lambda: built.append(1) or RandomisedChain())
    monkeypatch.setitem(gym.registry, spec.id, spec)
    line = TRAIN.replace("RandomisedChain-v0", spec.id)
    assert "greedy" not in hardexplore(line).out and len(built) == 1
    assert "already holds a run" in hardexplore(line).err and len(built) == 1
    assert "greedy_episodes 20" in " ".join(hardexplore("eval r").out.split())


@pytest.fixture
def sweep(hardexplore):
    Path("s.toml").write_text(SWEEP)
    assert hardexplore("run s.toml --out s").status == 0
    return lambda more="": hardexplore(f"run s.toml --out s {more}")


def test_a_restarted_run_keeps_a_users_files(sweep):
    folder = next(Path("s/runs").glob("*/*/*"))
    (folder / "summary.json").unlink()
    (folder / "notes.txt").write_text("mine")
    assert sweep().status == 0 and (folder / "summary.json").exists()
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_report_removes_its_own_stale_files_and_no_others(sweep):
    assert len(list(Path("s").glob("visits-*"))) == 2
    mine = ["return.csv", "scaling.png", "tuning.csv", "visits-mine.png", "results.md"]
    for name in mine:
        Path("s", name).write_text("mine")
    assert "results-yours-1.md" in sweep("--only a").err
    left = contents("s")
    assert {name for name in left if left[name] == b"mine"} == {*mine[:-1], "results-yours-1.md"}
    assert {name for name in left if name.startswith("visits-")} == {"visits-a.png", "visits-mine.png"}


def test_a_sweep_without_a_ledger_loses_no_file(sweep):
    Path("s", LEDGER).unlink()
    before = contents("s")
    assert "results-yours-1.csv" in sweep("--only a").err
    del before["sweep.json"]
    assert set(before.values()) <= set(contents("s").values())
