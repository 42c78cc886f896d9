"""Take an experiment through tuning and then its reported runs, on any backend."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from sb3_ext.experiments.runs import folder as files
from sb3_ext.experiments.runs.interrupts import pausing_on_signals
from sb3_ext.experiments.sweeps.experiment import Experiment
from sb3_ext.experiments.sweeps.planning import Job, Plan, Planner

# Long enough for the workers of a killed sweep to save and leave.
LOCK_SECONDS = 120


@dataclass(frozen=True)
class Outcome:
    """How a job ended: ``finished``, ``paused``, or ``failed`` with an error."""

    job: Job
    status: str
    error: str = ""


@dataclass(frozen=True)
class Driver:
    """The process that runs the sweep, as a worker on the same machine sees it."""

    pid: int
    pause_file: Path

    def is_dead(self) -> bool:
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def wants_pause(self) -> bool:
        return self.pause_file.exists() or self.is_dead()


Backend = Callable[[Sequence[Job], Driver], Iterator[Outcome]]
"""Trains jobs into their folders, and stops early if the driver wants a pause."""


def run_sweep(planner: Planner, backend: Backend, on_outcome: Callable[[Outcome], None]) -> bool:
    """Train every job that has not finished. The caller holds the lock on the sweep's folder.

    :return: False if Ctrl-C or SIGTERM paused the sweep.
    """
    driver = Driver(os.getpid(), planner.out / f".pause-{os.getpid()}")
    driver.pause_file.unlink(missing_ok=True)
    tried: set[Path] = set()
    try:
        with pausing_on_signals(driver.pause_file.touch):
            for tuning_is_over in (False, True):
                # Planned afresh: another sweep may have worked here before the lock was taken.
                plan = planner.plan(tuning_is_over)
                _write_manifest(planner.experiment, plan, planner.out)
                pending = [job for job in _in_order(plan) if job.folder not in tried]
                tried.update(job.folder for job in pending)
                _set_aside(pending)
                _unpack(planner, plan)
                planner.unwanted -= tried
                for outcome in backend(pending, driver) if pending else ():
                    on_outcome(outcome)
                if driver.wants_pause():
                    return False
                if all(job.state != "waiting" for job in plan.runs):
                    break
            return True
    finally:
        driver.pause_file.unlink(missing_ok=True)


def failure(job: Job, error: str, details: str = "") -> Outcome:
    """Record in a job's folder why it failed."""
    job.folder.mkdir(parents=True, exist_ok=True)
    with files.replacing(job.folder / files.ERROR) as partial:
        partial.write_text(f"{error}\n\n{details}", encoding="utf-8")
    return Outcome(job, "failed", " ".join(error.split()))


def _in_order(plan: Plan) -> list[Job]:
    """Tuning first, then seed by seed, so that a sweep cut short has compared every agent."""
    jobs = [job for part in (plan.trials, plan.runs) for job in sorted(part, key=lambda job: job.spec.seed)]
    return [job for job in jobs if job.state not in ("finished", "stored", "waiting")]


def _set_aside(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.state in ("outdated", "stored") and job.folder.exists():
            names = (job.folder.with_name(f"{job.folder.name}-old-{n}") for n in itertools.count(1))
            job.folder.rename(next(name for name in names if not name.exists()))


def _unpack(planner: Planner, plan: Plan) -> None:
    if source := planner.experiment.stored:
        jobs = [job for job in plan.jobs if job.state == "stored"]
        _set_aside(jobs)
        for job in jobs:
            planner.stored[job.names].unpack(job.folder, source)


def _write_manifest(experiment: Experiment, plan: Plan, out: Path) -> None:
    def entry(job: Job) -> dict[str, Any]:
        folder = "" if job.state == "waiting" else job.folder.relative_to(out).as_posix()
        names = {"environment": job.environment, "agent": job.agent, "seed": job.spec.seed, "folder": folder}
        return names | ({"setting": job.setting} if job.setting else {})

    tasks = {job.environment for job in plan.runs}
    manifest = {
        "title": experiment.title,
        "metrics": [str(metric) for metric in experiment.metrics],
        "curves": experiment.curves,
        "band": experiment.band,
        "scaling": experiment.scaling and experiment.scaling.to_dict(),
        "tuning_metrics": [str(metric) for metric in experiment.tuning_metrics],
        "env_args": {job.environment: job.spec.env_args for job in plan.runs},
        "env_ids": {job.environment: job.spec.env_id for job in plan.runs},
        "scores": {task: score.to_dict() for task, score in experiment.scores.items() if task in tasks},
        "figures": vars(experiment.look),
        "trials": [entry(job) for job in plan.trials],
        "runs": [entry(job) for job in plan.runs],
    }
    files.write_json(out / files.MANIFEST, manifest)
