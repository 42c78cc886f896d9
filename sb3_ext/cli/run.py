"""Run an experiment file: agents by seeds, in parallel, ending in a table and a plot."""

import argparse
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gym_hardexplore.checks import check_choice, check_integer
from sb3_ext.cli.options import parse_pairs
from sb3_ext.cli.printing import preset_line, print_report, print_table, progress_bar
from sb3_ext.experiments.runs.agents import agent_preset
from sb3_ext.experiments.runs.arguments import describe, labelled
from sb3_ext.experiments.runs.spec import Budget

if TYPE_CHECKING:
    from sb3_ext.experiments.sweeps.experiment import Experiment
    from sb3_ext.experiments.sweeps.planning import Job
    from sb3_ext.experiments.sweeps.sweep import Backend, Outcome

MAX_JOBS = 1_024
MAX_PRESET_LINES = 10  # with more pairs, those without a preset go unsaid
BACKENDS = ("local", "ray")
_STATES = {
    "finished": "already finished",
    "stored": "from the stored results",
    "unfinished": "to start again (--resume would carry them on)",
    "new": "new",
    "changed": "with changed settings (the earlier runs are kept)",
    "outdated": "whose budget, agent, defaults or own code have changed (the earlier runs are kept)",
    "waiting": "after tuning",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("experiment", metavar="NAME|FILE.toml", help="a name from hardexplore list, or a file")
    add("--jobs", type=int, metavar="N", help="runs at a time (default 1; with Ray, one for each CPU)")
    add("--out", type=Path, metavar="DIR", help="the sweep's folder (default runs/NAME)")
    add("--dry-run", action="store_true", help="check the file and list its runs; write nothing")
    add("--resume", action="store_true", help="carry unfinished runs on, instead of starting them again")
    add("--rerun", action="store_true", help="train finished runs again too; the earlier ones are kept")
    add("--backend", default="local", metavar="|".join(BACKENDS), help="where to train (default local)")
    add("--address", metavar="HOST:PORT", help="the Ray cluster to join (default: start Ray here)")
    add(
        "--add-agent",
        action="append",
        nargs="+",
        default=[],
        metavar=("NAME|MODULE:CLASS", "K=V"),
        help="also run this agent, or this bonus under DQN, with the agent's arguments; may be repeated",
    )
    add("--store", type=Path, metavar="FILE", help="add the finished runs to a file that others can reuse")
    add = parser.add_argument_group("smaller forms").add_argument
    add("--quick", action="store_true", help="try every agent for a moment, in runs/NAME-quick")
    add("--seeds", type=int, metavar="N", help="only the first N seeds")
    add("--steps", type=int, metavar="N", help="end each run after at most N steps")
    add("--episodes", type=int, metavar="N", help="end each run after at most N episodes")
    add("--only", action="append", metavar="LABEL", help="only this agent or environment; may be repeated")
    add("--no-tuning", action="store_true", help="skip tuning, and run each agent with its args")


def run(args: argparse.Namespace) -> int:
    _check_options(args)
    experiment = _load(args)

    from sb3_ext.experiments.reports.report import write_report
    from sb3_ext.experiments.runs.folder import ERROR, locked
    from sb3_ext.experiments.sweeps.planning import Planner
    from sb3_ext.experiments.sweeps.stored import StoredRun, read_stored, store
    from sb3_ext.experiments.sweeps.sweep import run_sweep

    if args.store and (args.store.exists() or not args.store.parent.is_dir()):
        read_stored(args.store)  # so that a wrong path is refused now, and not after training
    out = args.out or Path("runs", experiment.name)
    planner = Planner(experiment, out, args.rerun, args.store)
    jobs = planner.plan().jobs
    _print_plan(jobs, args.resume, args.rerun)
    for reason, count in Counter(planner.unused.values()).items():
        print(f"{count:,} runs in {experiment.stored} {reason}, so they are trained here instead")
    if args.dry_run:
        rows = [
            (
                job.environment,
                labelled(job.agent, job.setting),
                str(job.spec.seed),
                str(job.spec.budget),
                job.state,
            )
            for job in jobs
        ]
        print_table([("Environment", "Agent", "Seed", "Budget", "State"), *rows])
        return 0

    total = sum(job.state not in ("finished", "stored") for job in jobs)
    ended: list[Outcome] = []

    def show(outcome: "Outcome") -> None:
        if outcome.status != "paused":
            ended.append(outcome)
            bar.advance(task)
            print(f"[{len(ended)}/{total}] {outcome.job}: {outcome.error or outcome.status}", flush=True)

    with locked(out):
        with _backend(args, total) as backend, progress_bar() as bar:
            task = bar.add_task("runs", total=total)
            completed = run_sweep(planner, backend, show)
        if args.store:
            runs = (
                StoredRun.of(job.names, job.folder)
                for job in planner.plan(completed).jobs
                if job.state == "finished"
            )
            print(f"{args.store} now holds {store(args.store, runs):,} runs")
        if not completed:
            print(f"Paused. The same command{', without --rerun,' * args.rerun} carries on.")
            if args.backend == "local" and not args.resume:
                print("It starts unfinished runs again, unless you add --resume.")
            return 130
        print_report(write_report(out, remove_stale=True))
    failures = [outcome for outcome in ended if outcome.status == "failed"]
    for outcome in failures:
        print(f"Failed: {outcome.job}; see {outcome.job.folder / ERROR}")
    return 1 if failures else 0


def _check_options(args: argparse.Namespace) -> None:
    if args.jobs is not None:
        check_integer("--jobs", args.jobs, 1, MAX_JOBS)
    if args.seeds is not None:
        check_integer("--seeds", args.seeds, 1)
    if args.rerun and args.resume:
        raise ValueError("give --rerun or --resume, not both")
    if args.quick and (args.seeds, args.steps, args.episodes) != (None, None, None):
        raise ValueError("--quick sets its own seeds and budget; leave out --seeds, --steps and --episodes")
    if args.store and (args.quick or (args.steps, args.episodes) != (None, None)):
        raise ValueError("--store takes only full runs; leave out --quick, --steps and --episodes")
    if check_choice("backend", args.backend, BACKENDS) == "local":
        if args.address is not None:
            raise ValueError("--address names a Ray cluster, so it needs --backend ray")
    elif args.resume:
        raise ValueError("--resume needs --backend local: runs on Ray keep no checkpoints")
    elif not args.dry_run:
        from sb3_ext.experiments.sweeps.ray_backend import check_ray

        check_ray(args.address)


def _load(args: argparse.Namespace) -> "Experiment":
    from sb3_ext.experiments.runs.user_code import search_in
    from sb3_ext.experiments.sweeps import cuts
    from sb3_ext.experiments.sweeps.experiment import experiment_path, load_experiment

    search_in(experiment_path(args.experiment).parent)
    added = [_agent_table(*words) for words in args.add_agent]
    experiment = load_experiment(args.experiment, added)
    if args.only:
        experiment = cuts.only(experiment, args.only, [table["label"] for table in added])
    if args.no_tuning:
        experiment = cuts.without_tuning(experiment)
    if args.seeds is not None:
        experiment = cuts.with_seeds(experiment, args.seeds)
    if (args.steps, args.episodes) != (None, None):
        experiment = cuts.with_limit(experiment, Budget(args.steps, args.episodes))
    return cuts.quick(experiment) if args.quick else experiment


def _agent_table(name: str, *pairs: str) -> dict[str, Any]:
    """``--add-agent`` as an ``[[agents]]`` table. What is not one of a table's own keys is an argument."""
    from sb3_ext.experiments.sweeps.experiment import AGENT_KEYS

    labels = [pair.partition("=")[2] for pair in pairs if pair.startswith("label=")]  # always text
    arguments = parse_pairs("--add-agent", (pair for pair in pairs if not pair.startswith("label=")))
    table = {
        key: arguments.pop(key) for key in AGENT_KEYS if key in arguments and key not in ("name", "args")
    }
    label = labels[-1] if labels else labelled(name, describe(arguments))
    return table | {"name": name, "label": label, "args": arguments}


def _backend(args: argparse.Namespace, runs: int) -> AbstractContextManager["Backend"]:
    if args.backend == "ray" and runs:
        from sb3_ext.experiments.sweeps.ray_backend import ray_backend

        return ray_backend(args.address, args.jobs, lambda line: print(line, flush=True))
    from sb3_ext.experiments.sweeps.local_backend import LocalBackend

    return nullcontext(LocalBackend(min(args.jobs or 1, max(runs, 1)), args.resume))


def _print_plan(jobs: Sequence["Job"], resume: bool, rerun: bool) -> None:
    pairs = dict.fromkeys((job.spec.agent, job.spec.env_id) for job in jobs)
    for agent, env_id in pairs:
        if len(pairs) <= MAX_PRESET_LINES or agent_preset(agent, env_id):
            print(preset_line(agent, env_id))
    counts, states = Counter(job.state for job in jobs), dict(_STATES)
    if resume:
        states["unfinished"] = "to resume"
    if rerun:
        states["outdated"] = "to run again (the earlier runs are kept)"
    parts = [f"{counts[state]:,} {text}" for state, text in states.items() if counts[state]]
    print(f"Runs: {', '.join(parts)}", flush=True)
