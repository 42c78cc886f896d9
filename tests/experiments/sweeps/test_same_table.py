"""However and wherever a sweep runs, it gives the same results."""

import contextlib
import ipaddress
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import psutil
import pytest

from sb3_ext.cli import main
from sb3_ext.experiments.reports import heatmaps
from sb3_ext.experiments.sweeps.ray_backend import LOCAL_ENVIRONMENT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
needs_ray = pytest.mark.skipif(find_spec("ray") is None, reason="Ray is not installed")

AGENT = """
import os, sys, time
from pathlib import Path
from stable_baselines3 import DQN

class Mine(DQN):
    def _on_step(self):
        super()._on_step()
        if self.num_timesteps == 100 and self.seed == 2 and os.environ.get("HOLD"):
            open("held", "w").close()
            time.sleep(600)
        if self.num_timesteps == 100 and (folder := os.environ.get("MEET_IN")):
            # Each run waits for the other, so that they cannot share a node.
            Path(folder, sys.modules["ray"].get_runtime_context().get_node_id()).write_text(__file__)
            for _ in range(1200):
                if len(os.listdir(folder)) == 2:
                    break
                time.sleep(0.1)

class Failing(DQN):
    def _on_step(self):
        raise ArithmeticError("on purpose")
"""
SWEEP = """\
format = 1
seeds = [1, 2]
budget.steps = 150
eval_episodes = 1
tuning.seeds = [0]
metrics = ["unique_states", "steps_to_states(4)", "greedy_return"]
environments = [{ id = "RandomisedChain-v0", args.length = 12 }]

[[agents]]
name = "same_table_agent:Mine"
args = { learning_starts = 50, buffer_size = 200 }

[[agents]]
name = "approx-rnd"
seeds = [1]
args.learning_starts = 50
tune.action_coef = [0.1, 1.0]
"""
FAILING = '[[agents]]\nname = "same_table_agent:Failing"\nseeds = [1]\nargs.buffer_size = 200'


def write_sweep(folder, text=SWEEP):
    (folder / "same_table_agent.py").write_text(AGENT)
    (folder / "trial.toml").write_text(text)


def results(out):
    """The tables, and each run's episodes and last loss, which a single changed bit would alter."""
    texts = {name: (out / name).read_text() for name in ("results.csv", "results.md", "tuning.csv")}
    for path in out.rglob("episodes.csv"):
        loss = pd.read_csv(path.with_name("progress.csv"))["train/loss"].iloc[-1]
        texts[path.parent.name] = (path.read_text(), loss)
    return texts


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """One job, in this process."""
    folder = tmp_path_factory.mktemp("undisturbed")
    write_sweep(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heatmaps, "plot_run", lambda *_: None)
        assert main(["run", str(folder / "trial.toml"), "--out", str(folder / "out")]) == 0
    assert len(results(folder / "out")) == 3 + 5
    return results(folder / "out")


@pytest.fixture
def ray_home(monkeypatch):
    """Keep Ray's files and token apart from the user's. Its sockets need a short path."""
    import matplotlib

    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("MPLCONFIGDIR", matplotlib.get_cachedir())
        monkeypatch.setenv("HOME", folder)
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield folder


def outside_contacts(pid):
    """A process's and its children's connections beyond loopback, and the one process that would make any."""
    found = []
    for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            found += [word for word in process.cmdline() if word.endswith("dashboard.py")]
            for connection in process.net_connections():
                address = ipaddress.ip_address(connection.raddr.ip if connection.raddr else "::1")
                found += (
                    [] if (getattr(address, "ipv4_mapped", None) or address).is_loopback else [connection]
                )
    return found


def test_two_jobs_killed_and_restarted(hardexplore, start, undisturbed, monkeypatch):
    write_sweep(Path())
    with monkeypatch.context() as patch:
        patch.setenv("HOLD", "1")
        process = start("run trial.toml --jobs 2")
    while not Path("held").exists():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.05)
    assert "in use by another process" in hardexplore("run trial.toml").err
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()

    again = hardexplore("run trial.toml")

    assert "already finished" in again.out
    assert "to start again" in again.out
    assert results(Path("runs/trial")) == undisturbed


@needs_ray
def test_two_ray_nodes(start, undisturbed, ray_home, tmp_path, monkeypatch):
    # Ray shows the driver's current folder to nodes on the same machine, so the module lies elsewhere.
    own, nodes = tmp_path / "own", tmp_path / "nodes"
    own.mkdir()
    nodes.mkdir()
    write_sweep(own)
    for name, value in {**LOCAL_ENVIRONMENT, "MEET_IN": str(nodes)}.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, str(Path(__file__).with_name("two_nodes.py"))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ray_home, **pipes) as cluster:
        address, authentication = cluster.stdout.readline().split()
        monkeypatch.setenv("RAY_AUTH_MODE", authentication)
        process = start(f"run own/trial.toml --backend ray --address {address}")
        output = process.communicate()[0]
        assert outside_contacts(cluster.pid) == []

    assert process.returncode == 0, output
    assert "Ray: 2 nodes, 2 CPUs" in output
    assert results(tmp_path / "runs/trial") == undisturbed
    # Both nodes trained, each with the copy of the user's module that it was sent.
    assert [path.read_text().startswith(ray_home) for path in nodes.iterdir()] == [True, True]


@needs_ray
def test_a_local_ray_reports_a_failed_run_and_finishes_the_rest(start, undisturbed, ray_home, tmp_path):
    write_sweep(tmp_path, SWEEP + FAILING)
    process = start("run trial.toml --backend ray --jobs 1 --only same_table_agent:Failing --only approx-rnd")
    for line in process.stdout:
        if line.startswith("[1/"):
            assert outside_contacts(process.pid) == []
    assert process.wait() == 1

    out = tmp_path / "runs/trial"
    assert "ArithmeticError: on purpose" in next(out.rglob("error.txt")).read_text()
    _, ours, failed = results(out)["results.csv"].splitlines()
    assert ours == undisturbed["results.csv"].splitlines()[-1]
    assert ",failed," in failed


@needs_ray
def test_a_cluster_that_is_not_there_is_reported_before_anything_is_written(hardexplore):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = hardexplore(f"run demo --backend ray --address 127.0.0.1:{closed.getsockname()[1]}")
    assert "no Ray cluster answers" in result.err
    assert "must be HOST:PORT" in hardexplore("run demo --backend ray --address 127.0.0.1").err
    assert not Path("runs").exists()
