"""Settings for every test (no screen, no sound and one thread), and fixtures for the command line."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy", MPLBACKEND="Agg", OMP_NUM_THREADS="1")

import pytest
import torch
from matplotlib.figure import Figure

from sb3_ext.cli import main

torch.set_num_threads(1)
# With torch loaded, a full collection takes as long as most tests do.
gc.set_threshold(100_000)
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

FAULTY_ENVS = """
import os
import gymnasium as gym
from gym_hardexplore.envs.chain import RandomisedChain

class NanReward(RandomisedChain):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float("nan"), *rest

class Fatal(RandomisedChain):
    def step(self, action):
        os._exit(1)

gym.register("NanReward-v0", NanReward)
gym.register("Fatal-v0", Fatal)
"""


def pytest_addoption(parser):
    parser.addoption("--all-seeds", action="store_true", help="run tests/answers on all five reporting seeds")


@pytest.fixture
def hardexplore(capsys, tmp_path, monkeypatch):
    """Run a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def hardexplore(line):
        status = main(line.split())
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return hardexplore


@pytest.fixture
def start(tmp_path):
    """Start a command in its own process group, as a terminal would."""
    processes = []

    def start(line):
        # Without -P the current folder would be importable, as it is not for the installed command.
        command = [sys.executable, "-P", "-m", "sb3_ext.cli", *line.split()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def faulty_envs(tmp_path_factory, monkeypatch):
    """Make ``faulty_envs:NanReward-v0`` and ``faulty_envs:Fatal-v0`` importable, in subprocesses too."""
    folder = tmp_path_factory.mktemp("modules")
    (folder / "faulty_envs.py").write_text(FAULTY_ENVS)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder))


@pytest.fixture(autouse=True)
def blank_figures(request, monkeypatch):
    """Rendering a figure takes longer than most sweeps here, so only the tests marked ``drawing`` do it."""
    if not request.node.get_closest_marker("drawing"):
        monkeypatch.setattr(Figure, "savefig", lambda _, path, **options: Path(path).touch())


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """A sweep's test writes hundreds of files, and none has to outlast a power cut."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
