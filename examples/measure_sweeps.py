"""How a sweep's time depends on its jobs and on its number of runs, on the clock and with start-up."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sb3_ext.experiments.sweeps.experiment import load_experiment
from sb3_ext.experiments.sweeps.planning import Planner

FILE = """\
format = 1
seeds = {seeds}
budget.steps = {steps}
environments = [{{ id = "RandomisedChain-v0" }}]
agents = [{{ name = "approx-rnd" }}]
"""


def seconds(*arguments: object) -> float:
    """The whole command's time on the clock, start-up included."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "sb3_ext.cli", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def experiment(folder: Path, runs: int, steps: int) -> Path:
    path = folder / "sweep.toml"
    path.write_text(FILE.format(seeds=list(range(100, 100 + runs)), steps=steps))
    return path


def two_jobs(folder: Path, runs: int, steps: int) -> str:
    file = experiment(folder, runs, steps)
    one, two = (seconds("run", file, "--jobs", jobs, "--out", folder / str(jobs)) for jobs in (1, 2))
    return f"{runs} runs of {steps:,} steps: one job {one:.0f} s, two {two:.0f} s, ratio {one / two:.2f}"


def many_runs(folder: Path, runs: int, steps: int) -> str:
    """One run is trained, and copies of it stand for the others."""
    out, lines = folder / "out", []
    seconds("run", experiment(folder, 1, steps), "--out", out)
    (finished,) = out.glob("runs/*/*/*")
    for count in (runs, 10 * runs):
        file = experiment(folder, count, steps)
        for job in Planner(load_experiment(file), out).plan().runs:
            if job.state != "finished":
                shutil.copytree(finished, job.folder, ignore=shutil.ignore_patterns("*.zip"))
        resume, plot = seconds("run", file, "--out", out), seconds("plot", out)
        lines.append(f"{count:,} runs: resume {resume:.1f} s, plot {plot:.1f} s")
    return "\n".join(lines)


if __name__ == "__main__":
    measures = {"two-jobs": (two_jobs, 8), "many-runs": (many_runs, 100)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--runs", type=int)
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args()
    measure, default_runs = measures[options.measure]
    with tempfile.TemporaryDirectory() as name:
        print(measure(Path(name), options.runs or default_runs, options.steps))
