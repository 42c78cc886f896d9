"""Run an experiment file: agents by seeds, in parallel, ending in a table and a plot."""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gym_hardexplore.checks import check_integer
from sb3_ext.cli.printing import preset_line, print_report, print_table, progress_bar

if TYPE_CHECKING:
    from sb3_ext.experiments.planning import Job
    from sb3_ext.experiments.sweep import Outcome

MAX_JOBS = 1_024
_STATES = {
    "finished": "already finished",
    "unfinished": "to resume",
    "new": "new",
    "changed": "with changed settings (the earlier runs are kept)",
    "outdated": "whose agent's defaults have changed (the earlier runs are kept)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "experiment", metavar="NAME|FILE.toml", help="a name from hardexplore list, or a file"
    )
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="runs at a time (default 1)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the sweep's folder (default runs/NAME)")
    parser.add_argument(
        "--dry-run", action="store_true", help="check the file and list its runs; write nothing"
    )


def run(args: argparse.Namespace) -> int:
    from sb3_ext.experiments.experiment import load_experiment
    from sb3_ext.experiments.folder import ERROR, locked
    from sb3_ext.experiments.planning import plan
    from sb3_ext.experiments.report import write_report
    from sb3_ext.experiments.sweep import run_sweep

    workers = check_integer("--jobs", args.jobs, 1, MAX_JOBS)
    experiment = load_experiment(args.experiment)
    out = args.out or Path("runs", experiment.name)
    jobs = plan(experiment, out)
    _print_plan(jobs)
    if args.dry_run:
        rows = [
            (job.environment, job.agent, str(job.spec.seed), str(job.spec.budget), job.state) for job in jobs
        ]
        print_table([("Environment", "Agent", "Seed", "Budget", "State"), *rows])
        return 0

    total = sum(job.state != "finished" for job in jobs)
    ended: list[Outcome] = []

    def show(outcome: "Outcome") -> None:
        if outcome.status != "paused":
            ended.append(outcome)
            bar.advance(task)
            print(f"[{len(ended)}/{total}] {outcome.job}: {outcome.error or outcome.status}", flush=True)

    with locked(out):
        with progress_bar() as bar:
            task = bar.add_task("runs", total=total)
            completed = run_sweep(experiment, jobs, out, min(workers, max(total, 1)), show)
        if not completed:
            print("Paused. The same command carries on.")
            return 130
        print_report(write_report(out))
    failures = [outcome for outcome in ended if outcome.status == "failed"]
    for outcome in failures:
        print(f"Failed: {outcome.job}; see {outcome.job.folder / ERROR}")
    return 1 if failures else 0


def _print_plan(jobs: Sequence["Job"]) -> None:
    for agent, env_id in dict.fromkeys((job.spec.agent, job.spec.env_id) for job in jobs):
        print(preset_line(agent, env_id))
    counts = Counter(job.state for job in jobs)
    parts = [f"{counts[state]:,} {text}" for state, text in _STATES.items() if counts[state]]
    print(f"Runs: {', '.join(parts)}", flush=True)
