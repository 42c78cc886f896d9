"""Train a sweep's jobs on this machine: in this process, or in joblib's workers."""

import os
import signal
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from joblib import Parallel, delayed, parallel_config
from joblib.externals.loky.process_executor import TerminatedWorkerError

from sb3_ext.experiments.reports.heatmaps import draw_run
from sb3_ext.experiments.runs import folder as files
from sb3_ext.experiments.runs.interrupts import pausing_on_signals
from sb3_ext.experiments.runs.training import Options, train_run
from sb3_ext.experiments.sweeps.planning import Job
from sb3_ext.experiments.sweeps.sweep import LOCK_SECONDS, Driver, Outcome, failure


@dataclass(frozen=True)
class LocalBackend:
    """:param resume: Carry unfinished runs on from their checkpoints, and do not start them again."""

    workers: int = 1
    resume: bool = False

    def __call__(self, jobs: Sequence[Job], driver: Driver) -> Iterator[Outcome]:
        if self.workers == 1:
            return (self._train(job, driver) for job in jobs)
        return self._in_workers(jobs, driver)

    def _in_workers(self, jobs: Sequence[Job], driver: Driver) -> Iterator[Outcome]:
        """A worker that dies takes the pool with it, so the runs under way are retried one by one."""
        pending = {job.folder: job for job in jobs}
        workers, suspects = max(min(self.workers, len(jobs)), 2), 0  # joblib gives one job no process
        while pending and not driver.wants_pause():
            batch = list(pending.values())[: 1 if suspects else None]
            try:
                with parallel_config("loky", inner_max_num_threads=1):
                    pool = Parallel(workers, return_as="generator_unordered", batch_size=1)
                    for outcome in pool(delayed(self._work)(job, driver) for job in batch):
                        del pending[outcome.job.folder]
                        yield outcome
            except TerminatedWorkerError:
                if driver.wants_pause():
                    return
                if not suspects:
                    suspects = workers
                    continue
                yield failure(pending.pop(batch[0].folder), "its process died, perhaps for lack of memory")
            suspects = max(suspects - 1, 0)

    def _work(self, job: Job, driver: Driver) -> Outcome:
        """Train a job in a worker process."""
        torch.set_num_threads(1)
        # Ctrl-C and a scheduler's SIGTERM reach the whole process group. Between jobs, nothing needs saving.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        with pausing_on_signals(driver.pause_file.touch):
            outcome = self._train(job, driver)
        if driver.is_dead():
            # Its work is saved. Returning would leave the worker waiting for more, with all its memory.
            os._exit(1)
        return outcome

    def _train(self, job: Job, driver: Driver) -> Outcome:
        if driver.wants_pause():
            return Outcome(job, "paused")
        options = Options(
            keep_checkpoint=False,
            restart=True,
            lock_seconds=LOCK_SECONDS,
            should_pause=driver.wants_pause,
            on_finished=draw_run,
        )
        try:
            (job.folder / files.ERROR).unlink(missing_ok=True)
            carry_on = self.resume and (job.folder / files.CONFIG).exists()
            summary = train_run(job.folder, None if carry_on else job.spec, options)
        except Exception as error:
            return failure(job, f"{type(error).__name__}: {error}", traceback.format_exc())
        return Outcome(job, "paused" if summary is None else "finished")
