"""A kernel is compiled once, says so, and works where its own folder cannot be written to."""

import os
import subprocess
import sys

import pytest

SOURCE = """
import sys
import numpy as np
from sb3_ext.compiled.jit import Vector, kernel, part

@part
def twice(value: float) -> float:
    return 2 * value

@kernel
def first_doubled(values: Vector) -> float:
    return twice(values[0])

print(first_doubled(np.float32([21])))
for function in (twice, first_doubled):
    if function.stats.cache_misses:
        print("compiled ", file=sys.stderr)
"""


@pytest.fixture
def start(tmp_path):
    """Starts a program beside which no cache can be made, since a file is in the way."""
    (tmp_path / "program.py").write_text(SOURCE)
    (tmp_path / "__pycache__").touch()

    def run(home):
        environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
        environment |= {"HOME": str(home), "XDG_CACHE_HOME": str(home)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, tmp_path / "program.py"], env=environment, **pipes)

    return run


@pytest.mark.skipif(sys.platform == "win32", reason="its cache folder is not set by these variables")
def test_processes_that_start_together_leave_a_cache_in_the_users_folder(start, tmp_path):
    outputs = [process.communicate() for process in [start(tmp_path / "home") for _ in range(3)]]
    assert [printed for printed, _ in outputs] == ["42.0\n"] * 3
    assert any(said.startswith("Compiling the learner") for _, said in outputs)
    assert sum(said.count("compiled ") for _, said in outputs) == 2  # or their code could differ
    assert start(tmp_path / "home").communicate() == ("42.0\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="its cache folder is not set by these variables")
def test_a_damaged_file_in_the_cache_is_compiled_again(start, tmp_path):
    start(tmp_path / "home").communicate()
    for pattern in ("*.nbc", "*.nbi"):
        files = list((tmp_path / "home").rglob(pattern))
        for file, share in zip(files, (0, 0.5), strict=True):
            file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
        assert files and start(tmp_path / "home").communicate()[0] == "42.0\n"


def test_without_the_compiler_one_line_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    command = [sys.executable, "-m", "sb3_ext.cli", "train", "dqn", "CartPole-v1", "--out", tmp_path / "run"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 2 and run.stderr.count("\n") == 1
    assert run.stderr.endswith("unset NUMBA_DISABLE_JIT\n")


RUN = """
import sb3_ext
for name in ("approx-rnd", "bsp"):
    print(sb3_ext.make_agent(name, "CartPole-v1", seed=0).learn(500).policy.parameters_to_vector().tobytes())
"""


def test_a_seed_gives_the_same_run_in_the_process_that_compiles_and_in_one_that_loads(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "1"}
    first, second = (
        subprocess.run([sys.executable, "-c", RUN], env=environment, capture_output=True, check=True)
        for _ in range(2)
    )
    assert b"Compiling the learner" in first.stderr and b"Compiling" not in second.stderr
    assert first.stdout == second.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="its cache folder is not set by these variables")
def test_with_nowhere_to_cache_it_runs_and_names_the_remedy(start, tmp_path):
    printed, said = start(tmp_path / "__pycache__").communicate()
    assert printed == "42.0\n" and "NUMBA_CACHE_DIR" in said
