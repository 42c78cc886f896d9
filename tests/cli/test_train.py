import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sb3_ext.experiments.runs.evaluation import load_run

STORED_RUN = Path(__file__).parents[1] / "fixtures" / "run"
RESUME = "train --resume run --steps 60"

SHORT = "--steps 60 --eval-episodes 2"


@pytest.mark.drawing
def test_train_eval_plot_and_extend(hardexplore):
    Path("maze.txt").write_text("######\n#S  G#\n######\n")
    assert hardexplore(f"train dqn RandomMaze-v0 --layout maze.txt --seed 4 {SHORT}").status == 0
    Path("maze.txt").unlink()
    folder = Path("runs/dqn-randommaze-v0-seed-4")
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["greedy_success_rate"] == summary["greedy_return"] / 10
    assert f"greedy_return {summary['greedy_return']}" in " ".join(hardexplore(f"eval {folder}").out.split())

    (folder / "coverage.png").unlink()
    assert hardexplore(f"plot {folder}").status == 0
    pixels = np.asarray(Image.open(folder / "coverage.png").convert("RGB"))
    assert (pixels == (0x00, 0x72, 0xB2)).all(axis=2).sum() > 300  # the curve

    assert "already holds a run" in hardexplore("train dqn RandomMaze-v0 --seed 4").err
    assert hardexplore(f"train --resume {folder} --steps 90").status == 0
    assert "after 90 steps" in hardexplore(f"eval {folder} --episodes 1").out


def test_a_format_1_run_folder_opens_whole(hardexplore):
    """Never remake it: it stands for what users have stored."""
    shutil.copytree(STORED_RUN, "run")
    episodes = pd.read_csv("run/episodes.csv")
    assert "-0.0075" in hardexplore("eval run").out
    assert hardexplore("plot run").status == 0
    assert Path("run/visits.png").exists()
    assert hardexplore(RESUME).status == 0
    resumed = pd.read_csv("run/episodes.csv")[: len(episodes)]
    pd.testing.assert_frame_equal(resumed[episodes.columns], episodes, check_exact=True)
    assert resumed["bad"].tolist() == (episodes["return"] < 0.5).tolist()
    assert pickle.loads(Path("run/checkpoint-60/buffer.pkl").read_bytes()).size() == 60


def test_a_format_1_run_without_a_checkpoint_starts_again_with_todays_defaults(hardexplore):
    Path("run").mkdir()
    shutil.copy(STORED_RUN / "config.json", "run")
    assert hardexplore("train --resume run").status == 0
    assert load_run(Path("run"))[1].two_values
    assert '"two_values": true' in Path("run/config.json").read_text()


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize(
    ("name", "command"),
    [
        *((f"checkpoint-40/{name}", RESUME) for name in ("records.pkl", "buffer.pkl", "model.zip")),
        *((name, "plot run") for name in ("episodes.csv", "states.csv", "visits.json", "summary.json")),
        ("model.zip", "eval run"),
    ],
)
def test_a_file_that_is_cut_short_is_named(hardexplore, name, command, share):
    path = shutil.copytree(STORED_RUN, Path("run")) / name
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    result = hardexplore(command)
    assert result.status == 2 and name in result.err
    assert Path("run/summary.json").exists()


@pytest.mark.parametrize("command", ["eval run", RESUME])
def test_a_run_whose_environment_has_changed_says_so(hardexplore, command):
    config = shutil.copytree(STORED_RUN, Path("run")) / "config.json"
    config.write_text(config.read_text().replace('"size": 4', '"size": 5'))
    result = hardexplore(command)
    assert result.status == 2 and "spaces do not match" in result.err


def test_any_gymnasium_id_works(hardexplore):
    result = hardexplore(f"train dqn FrozenLake-v1 --env-arg is_slippery=false --out run {SHORT}")
    assert "Preset for dqn on FrozenLake-v1: none" in result.out
    assert load_run(Path("run"))[0].env_args == {"is_slippery": False}
    assert hardexplore(f"train dqn Blackjack-v1 {SHORT}").status == 0  # its observation is a tuple


def test_coefficients_reach_the_agent(hardexplore):
    values = {"action_coef": 0.25, "bootstrap_coef": 0.5, "reward_coef": 0.125, "learning_rate": 1e-05}
    flags = " ".join(f"--agent-arg {name}={value}" for name, value in values.items())
    hardexplore(f"train approx-rnd DeepSea-v0 {flags} --agent-arg bonus_kwargs.k=8 --out run {SHORT}")
    settings = load_run(Path("run"))[1].settings()
    assert {name: settings[name] for name in values} == values
    assert settings["bonus_kwargs"]["k"] == 8


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("trian", "did you mean 'train'"),
        ("train dqn", "needs AGENT and ENV"),
        ("train rlsvi Pendulum-v1", "iscrete"),
        ("train dqn RandomizedChain-v0", "did you mean 'RandomisedChain-v0'"),
        ("train dqn no_such_module:Env-v0", "no_such_module"),
        ("train aprox-rnd DeepSea-v0", "did you mean 'approx-rnd'"),
        ("train dqn DeepSea-v0 --env-arg sise=5", "did you mean 'size'"),
        ("train dqn DeepSea-v0 --env-arg size=0", "size must be"),
        ("train dqn DeepSea-v0 --agent-arg gama=0.9", "did you mean 'gamma'"),
        ("train dqn DeepSea-v0 --agent-arg learning_rate=fast", "learning"),
        ("train approx-rnd DeepSea-v0 --agent-arg action_coef=-1", "action_coef"),
        ("train dqn DeepSea-v0 --agent-arg device=gpu", "gpu"),
        ("train dqn DeepSea-v0 --steps 0", "steps must be"),
        ("train dqn DeepSea-v0 --steps many", "--steps"),
        ("train dqn DeepSea-v0 --seed -1", "seed must be"),
        ("train dqn RandomMaze-v0 --layout absent.txt", "absent.txt"),
        ("train dqn RandomMaze-v0 --stop-when-learnt", "needs DeepSea"),
        ("train dqn CartPole-v1 --stop-at-states all", "n_states"),
        ("train --resume absent", "absent is not a run folder"),
        ("train --resume absent --seed 0", "leave out --seed"),
        ("eval absent", "absent is not a run folder"),
        ("run dmeo", "did you mean 'demo'"),
        ("run absent.toml", "absent.toml"),
        ("run demo --jobs 0", "--jobs must be"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_nothing(hardexplore, tmp_path, line, cause):
    result = hardexplore(line)
    assert result.status == 2
    assert result.err.count("\n") == 1
    assert cause.lower() in result.err.lower()
    assert not list(tmp_path.iterdir())


def test_a_nan_reward_gives_one_line(hardexplore, faulty_envs):
    result = hardexplore(f"train dqn faulty_envs:NanReward-v0 {SHORT}")
    (error,) = (line for line in result.err.splitlines() if not line.startswith("hardexplore: warning:"))
    assert result.status == 2
    assert "nan" in error.lower()


def test_plotting_an_empty_folder_names_it(hardexplore):
    Path("hollow").mkdir()
    result = hardexplore("plot hollow")
    assert result.status == 2
    assert "hollow holds no run or sweep" in result.err


def test_help_and_list_never_import_torch_or_numba():
    script = """
import contextlib, sys
from sb3_ext.cli import main
for line in (["--help"], ["train", "--help"], ["play", "--help"], ["list"]):
    with contextlib.suppress(SystemExit):
        main(line)
assert not {"torch", "numba"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(word in result.stdout for word in ("bench", "--resume", "DeepSea-v0", "approx-rnd", "demo"))
