import json
import signal
from pathlib import Path

import pandas as pd
import pytest

from gym_hardexplore.envs.chain import RandomisedChain
from sb3_ext.experiments.reports import heatmaps
from sb3_ext.experiments.runs.folder import locked

FILE = """\
format = 1
seeds = [0]
budget.steps = 60
eval_episodes = 1
metrics = ["unique_states", "steps_to_states(all)", "greedy_return"]

[[environments]]
id = "RandomisedChain-v0"
args.length = 70

[[agents]]
name = "dqn"
label = "[b]../=$|"
"""


@pytest.fixture
def run(hardexplore, monkeypatch):
    monkeypatch.setattr(heatmaps, "plot_run", lambda *_: None)

    def run(text, flags=""):
        Path("trial.toml").write_text(text)
        return hardexplore(f"run trial.toml {flags}")

    return run


def summaries():
    return {path: path.stat().st_mtime_ns for path in Path("runs/trial").rglob("summary.json")}


def test_only_what_is_new_or_changed_is_trained(run, hardexplore):
    result = run(FILE)
    assert result.status == 0
    assert "[b]../=$|" in result.out.split("Environment")[1]
    assert "unsolved" in result.out
    first = summaries()
    assert not list(Path("runs").rglob("checkpoint*"))

    wider = FILE.replace("[0]", "[0, 1]") + '[[agents]]\nname = "dqn"\nseeds = [5]'
    assert "1 already finished, 2 new" in run(wider).out
    assert first.items() < summaries().items()

    assert "1 with changed settings" in run(FILE + "args.gamma = 0.5").out
    assert first.items() < summaries().items()
    results = Path("runs/trial/results.csv")
    (folder,) = pd.read_csv(results)["folder"]
    assert json.loads(Path("runs/trial", folder, "config.json").read_text())["settings"]["gamma"] == 0.5

    before = results.read_text()
    results.unlink()
    assert "unique_states.png" in hardexplore("plot runs/trial").out
    assert results.read_text() == before


@pytest.mark.parametrize(
    ("flags", "plan", "resumes"), [("", "1 to start again", 0), ("--resume", "1 to resume", 1)]
)
def test_an_interrupted_sweep_finishes_its_run_and_starts_the_rest(run, monkeypatch, flags, plan, resumes):
    step = RandomisedChain.step

    def step_and_interrupt(env, action):
        monkeypatch.setattr(RandomisedChain, "step", step)
        signal.raise_signal(signal.SIGINT)
        return step(env, action)

    monkeypatch.setattr(RandomisedChain, "step", step_and_interrupt)
    two_seeds = FILE.replace("[0]", "[0, 1]").replace('"greedy_return"', '"steps"')
    assert run(two_seeds).status == 130
    again = run(two_seeds, flags).out
    assert plan in again
    assert ("Runs that were resumed" in again) == bool(resumes)
    assert [json.loads(path.read_text())["resumes"] for path in sorted(summaries())] == [resumes, 0]
    assert list(pd.read_csv("runs/trial/results.csv")["steps"]) == [60, 60]


def test_a_changed_default_is_noticed_and_the_old_run_kept(run):
    run(FILE)
    (path,) = Path("runs").rglob("config.json")
    config = json.loads(path.read_text())
    assert "1 already finished" in run(FILE, "--dry-run").out
    path.write_text(json.dumps({**config, "settings": config["settings"] | {"removed_since": 1}}))
    assert "own code have changed" in run(FILE, "--dry-run").out
    path.write_text(json.dumps({**config, "settings": config["settings"] | {"gamma": 0.123}}))
    assert "own code have changed" in run(FILE).out
    assert sorted(path.parent.name[-6:] == "-old-1" for path in summaries()) == [False, True]


def test_a_failed_run_is_reported_and_the_rest_finish(run, faulty_envs):
    result = run(FILE.replace("[[env", '[[environments]]\nid = "faulty_envs:NanReward-v0"\n[[env'))
    assert result.status == 1
    assert "error.txt" in result.out
    assert list(pd.read_csv("runs/trial/results.csv")["status"]) == ["failed", "finished"]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ('[[agents]]\nname = "aprox-rnd"', "did you mean 'approx-rnd'"),
        ('[[agents]]\nname = "approx-rnd"\ngrid.action_coef = [1, -1]', "action_coef=-1"),
        ('[[agents]]\nname = "dqn"\nargs.gama = 0.9', "did you mean 'gamma'"),
        ('[[agents]]\nname = "rnd"\nargs.bonus_kwargs.embeding_size = 4', "did you mean 'embedding_size'"),
        ('[[agents]]\nname = "dqn"\nargs.policy_kwargs.net_arc = [4]', "did you mean 'net_arch'"),
        ('[[agents]]\nname = "dqn"\ntune.gama = [0.9]\n[tuning]\nseeds = [1]', "did you mean 'gamma'"),
        ('[[agents]]\nname = "stable_baselines3:PP0"', "did you mean 'PPO'"),
        ('[[agents]]\nname = "stable_baselines3:PPO"\nargs.n_step = 8', "did you mean 'n_steps'"),
        (
            '[[agents]]\nname = "stable_baselines3:A2C"\nargs.policy_kwargs.net_arc = [4]',
            "did you mean 'net_arch'",
        ),
        ('[[agents]]\nname = "pathlib:Path"', "subclass of a Stable-Baselines3 algorithm"),
        ('[[agents]]\nname = "no_such_module:Mine"', "cannot import the module"),
        ('[[environments]]\nid = "DeepSee-v0"', "did you mean 'DeepSea-v0'"),
        ('[[environments]]\nid = "DeepSea-v0"\nargs.sise = 4', "did you mean 'size'"),
        ('[[environments]]\nid = "CartPole-v1"', "needs an environment with n_states"),
    ],
)
def test_a_mistake_in_the_last_run_stops_the_first(run, extra, cause):
    result = run(FILE + extra)
    assert result.status == 2
    assert cause in result.err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--backend rey", "did you mean 'ray'"),
        ("--only RandomizedChain-v0", "did you mean 'RandomisedChain-v0'"),
        ("--address 127.0.0.1:1", "needs --backend ray"),
        ("--backend ray --resume", "--resume needs --backend local"),
        ("--quick --steps 5", "--quick sets its own"),
        ("--store done.jsonl --steps 1", "only full runs"),
        ("--store done.jsonl --quick", "only full runs"),
        ("--add-agent sb3_ext:RND learning_rate=0.1", "write bonus_kwargs.learning_rate"),
        ("--add-agent sb3_ext:NovelD grid.alpha=[0,1]", "write bonus_kwargs.alpha"),
        ("--seeds 0", "--seeds must be an integer"),
        ("--steps 0", "steps must be an integer"),
        ("--jobs 0", "--jobs must be an integer"),
    ],
)
def test_a_mistaken_option_is_refused(run, flags, cause):
    assert cause in run(FILE, flags).err
    assert not Path("runs").exists()


def test_a_metric_beyond_the_budget_is_refused(run):
    assert run(FILE.replace("greedy_return", "states_at_step(60)"), "--dry-run").status == 0
    assert "beyond the budget" in run(FILE.replace("greedy_return", "states_at_step(61)")).err


def test_a_dry_run_writes_nothing(run):
    assert "60 steps" in run(FILE, "--dry-run").out
    assert not Path("runs").exists()


def test_a_folder_in_other_use_is_left_alone(run):
    assert "something other than a sweep" in run(FILE, "--out .").err
    with locked(Path("runs/trial")):
        assert "in use by another process" in run(FILE).err
    assert not summaries()
