"""Train an experiment's runs in parallel."""

import itertools
import os
import signal
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from joblib import Parallel, delayed, parallel_config
from joblib.externals.loky.process_executor import TerminatedWorkerError

from sb3_ext.experiments import folder as files
from sb3_ext.experiments.experiment import Experiment
from sb3_ext.experiments.interrupts import pausing_on_signals
from sb3_ext.experiments.planning import Job
from sb3_ext.experiments.report import MANIFEST
from sb3_ext.experiments.training import Options, train_run

# Long enough for the workers of a killed sweep to save and leave.
_LOCK_SECONDS = 120


@dataclass(frozen=True)
class Outcome:
    """How a job ended: ``finished``, ``paused``, or ``failed`` with an error."""

    job: Job
    status: str
    error: str = ""


@dataclass(frozen=True)
class _Driver:
    """What a worker knows of the process that started it."""

    pid: int
    pause_file: Path

    def is_dead(self) -> bool:
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def wants_pause(self) -> bool:
        return self.pause_file.exists() or self.is_dead()


def run_sweep(
    experiment: Experiment,
    jobs: Sequence[Job],
    out: Path,
    workers: int,
    on_outcome: Callable[[Outcome], None],
) -> bool:
    """Train every job that has not finished. The caller holds the lock on ``out``.

    :return: False if Ctrl-C or SIGTERM paused the sweep.
    """
    _write_manifest(experiment, jobs, out)
    # Seed by seed, so that a sweep cut short has compared every agent.
    pending = sorted((job for job in jobs if job.state != "finished"), key=lambda job: job.spec.seed)
    driver = _Driver(os.getpid(), out / f".pause-{os.getpid()}")
    driver.pause_file.unlink(missing_ok=True)
    try:
        with pausing_on_signals(driver.pause_file.touch):
            in_process = (_train(job, driver) for job in pending)
            for outcome in in_process if workers == 1 else _in_workers(pending, driver, workers):
                on_outcome(outcome)
            return not driver.wants_pause()
    finally:
        driver.pause_file.unlink(missing_ok=True)


def _write_manifest(experiment: Experiment, jobs: Sequence[Job], out: Path) -> None:
    runs = [
        {
            "environment": job.environment,
            "agent": job.agent,
            "seed": job.spec.seed,
            "folder": job.folder.relative_to(out).as_posix(),
        }
        for job in jobs
    ]
    metrics = [str(metric) for metric in experiment.metrics]
    files.write_json(
        out / MANIFEST,
        {"title": experiment.title, "metrics": metrics, "curves": experiment.curves, "runs": runs},
    )
    for job in jobs:
        if job.state == "outdated":
            names = (job.folder.with_name(f"{job.folder.name}-old-{n}") for n in itertools.count(1))
            job.folder.rename(next(name for name in names if not name.exists()))


def _in_workers(jobs: Sequence[Job], driver: _Driver, workers: int) -> Iterator[Outcome]:
    """A worker that dies takes the pool with it, so the runs that were under way are retried one by one."""
    pending = {job.folder: job for job in jobs}
    suspects = 0
    while pending and not driver.wants_pause():
        batch = list(pending.values())[: 1 if suspects else None]
        try:
            with parallel_config("loky", inner_max_num_threads=1):
                pool = Parallel(workers, return_as="generator_unordered", batch_size=1)
                for outcome in pool(delayed(_work)(job, driver) for job in batch):
                    del pending[outcome.job.folder]
                    yield outcome
        except TerminatedWorkerError:
            if driver.wants_pause():
                return
            if not suspects:
                suspects = workers
                continue
            yield _failure(pending.pop(batch[0].folder), "its process died, perhaps for lack of memory", "")
        suspects = max(suspects - 1, 0)


def _work(job: Job, driver: _Driver) -> Outcome:
    """Train a job in a worker process."""
    torch.set_num_threads(1)
    # Ctrl-C and a scheduler's SIGTERM reach the whole process group. Between jobs there is nothing to save.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with pausing_on_signals(driver.pause_file.touch):
        outcome = _train(job, driver)
    if driver.is_dead():
        # Its work is saved. Returning would leave the worker waiting for more, with all its memory.
        os._exit(1)
    return outcome


def _train(job: Job, driver: _Driver) -> Outcome:
    if driver.wants_pause():
        return Outcome(job, "paused")
    options = Options(keep_checkpoint=False, lock_seconds=_LOCK_SECONDS, should_pause=driver.wants_pause)
    try:
        (job.folder / files.ERROR).unlink(missing_ok=True)
        summary = train_run(job.folder, None if (job.folder / files.CONFIG).exists() else job.spec, options)
    except Exception as error:
        return _failure(job, f"{type(error).__name__}: {error}", traceback.format_exc())
    return Outcome(job, "paused" if summary is None else "finished")


def _failure(job: Job, error: str, details: str) -> Outcome:
    job.folder.mkdir(parents=True, exist_ok=True)
    (job.folder / files.ERROR).write_text(f"{error}\n\n{details}", encoding="utf-8")
    return Outcome(job, "failed", " ".join(error.split()))
