"""Real processes: signals, kills and workers."""

import json
import os
import signal
import time
from pathlib import Path

import pandas as pd
import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

SWEEP = """\
format = 1
seeds = [0, 1]
eval_episodes = 1
metrics = ["steps", "unique_states", "steps_to_states(4)", "greedy_return"]
budget.steps = {steps}
agents = [{{ name = "dqn", args.learning_starts = 100 }}]

[[environments]]
id = "RandomisedChain-v0"
args.length = 10
"""


def wait_for(process, pattern, count=1):
    while len(list(Path().glob(pattern))) < count:
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.02)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_train_resumes_after_a_signal(hardexplore, start, number):
    process = start(
        "train dqn RandomisedChain-v0 --env-arg length=10 --steps 100000000 --eval-episodes 1 "
        "--agent-arg buffer_size=1000 --checkpoint-every 0.2 --out run"
    )
    wait_for(process, "run/states.csv")
    assert "in use by another process" in hardexplore("train --resume run").err
    process.send_signal(number)
    output = process.communicate()[0]
    if number != signal.SIGKILL:
        assert process.returncode == 130
        assert output.endswith("hardexplore train --resume run\n")
    steps = max(int(path.name.split("-")[1]) for path in Path("run").glob("checkpoint-*")) + 200

    assert hardexplore(f"train --resume run --steps {steps}").status == 0

    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["steps"], summary["resumes"]) == (steps, 1)
    logged = pd.read_csv("run/progress.csv")["time/total_timesteps"]
    assert logged.iloc[-1] == steps
    assert (logged.diff()[1:] > 0).all()
    assert pd.read_csv("run/episodes.csv")["step"].diff().min() == 19


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda n: n.name)
def test_workers_save_and_leave_when_a_sweep_is_interrupted_or_killed(hardexplore, start, number):
    Path("trial.toml").write_text(SWEEP.format(steps=10**8))
    process = start("run trial.toml --jobs 2")
    wait_for(process, "runs/trial/runs/*/*/*/config.json", 2)
    if number == signal.SIGINT:
        os.killpg(process.pid, number)
    else:
        process.kill()
    # The workers share the pipe, so this returns only once they have gone too.
    output = process.communicate()[0]
    if number == signal.SIGINT:
        assert process.returncode == 130
        assert "The same command carries on." in output
    assert len(list(Path("runs").rglob("checkpoint-*"))) == 2
    assert "2 to resume" in hardexplore("run trial.toml --resume --dry-run").out


def test_two_jobs_give_one_jobs_results_though_a_worker_dies(hardexplore, start, faulty_envs):
    sweep = SWEEP.format(steps=200).replace("[0, 1]", "[1]")
    Path("one.toml").write_text(sweep)
    Path("two.toml").write_text(sweep + '[[environments]]\nid = "faulty_envs:Fatal-v0"')
    process = start("run two.toml --jobs 2")
    assert hardexplore("run one.toml").status == 0
    assert "its process died" in process.communicate()[0]
    assert process.returncode == 1
    one, two = (Path("runs", name, "results.csv").read_text().splitlines() for name in ("one", "two"))
    assert two[:2] == one
    assert "failed" in two[2]
