"""Train one agent on one environment, or carry on a run."""

import argparse
import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from gym_hardexplore.checks import check_positive
from sb3_ext.cli.diagnosis import closing_lines
from sb3_ext.cli.options import add_env_options, add_eval_env_option, env_arguments, parse_pairs
from sb3_ext.cli.printing import preset_line, print_evaluating, print_values, progress_bar
from sb3_ext.experiments.runs.spec import (
    DEFAULT_CHECKPOINT_SECONDS,
    DEFAULT_CURVE_EPISODES,
    DEFAULT_EVAL_EPISODES,
    DEFAULT_STEPS,
    Budget,
    RunSpec,
    Stop,
    steps_between,
)

if TYPE_CHECKING:
    from sb3_ext.experiments.runs.records import Records
    from sb3_ext.experiments.watch.windows import TrainingWindow

# What a resumed run takes from its folder.
_FIXED = (
    *("agent", "env", "seed", "env_arg", "layout", "agent_arg", "out"),
    *("stop_when_learnt", "stop_at_states", "eval_episodes", "n_envs", "wrapper", "frame_stack"),
    *("eval_every", "curve_episodes", "eval_env_arg"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("agent", nargs="?", metavar="AGENT", help="a name from hardexplore list, or module:Class")
    add("env", nargs="?", metavar="ENV", help="any Gymnasium id")
    add("--steps", type=int, metavar="N", help=f"total steps (default {DEFAULT_STEPS:,}, unless --episodes)")
    add("--episodes", type=int, metavar="N", help="total episodes")
    add("--seed", type=int, metavar="S", help="the run's seed, and the default mapping_seed (default 0)")
    add_env_options(parser)
    add(
        "--wrapper",
        action="append",
        nargs="+",
        default=[],
        metavar=("MODULE:CLASS", "K=V"),
        help="a Gymnasium wrapper and its arguments; may be repeated, innermost first",
    )
    add("--frame-stack", type=int, metavar="N", help="show the agent its last N observations")
    add(
        "--n-envs",
        type=int,
        metavar="N",
        help="parallel environments (default 1, or 8 for ppo and its forms)",
    )
    add(
        "--agent-arg",
        action="append",
        default=[],
        metavar="K=V",
        help="an agent argument, such as learning_rate=1e-3 or bonus_kwargs.k=8; may be repeated",
    )
    add("--out", type=Path, metavar="DIR", help="a new run folder (default runs/AGENT-ENV-seed-S)")
    add("--resume", type=Path, metavar="DIR", help="carry on this run; --steps or --episodes extends it")
    add("--stop-when-learnt", action="store_true", default=None, help="end at DeepSea's time to learn")
    add("--stop-at-states", metavar="N", help="end on seeing this many states: 335, 95%% or all")
    add(
        "--eval-episodes",
        type=int,
        metavar="N",
        help=f"final greedy episodes, or 0 for none (default {DEFAULT_EVAL_EPISODES})",
    )
    add_eval_env_option(parser)
    add("--eval-every", metavar="N", help="also evaluate during training: every 5000 steps, or 10%%")
    add(
        "--curve-episodes",
        type=int,
        metavar="N",
        help=f"episodes of each of those evaluations (default {DEFAULT_CURVE_EPISODES})",
    )
    add(
        "--checkpoint-every",
        type=float,
        default=DEFAULT_CHECKPOINT_SECONDS,
        metavar="SECONDS",
        help="default %(default)g",
    )
    add("--render", action="store_true", help="show the visit heatmap growing, in a window")


def run(args: argparse.Namespace) -> int:
    from sb3_ext.compiled.second_core import second_core
    from sb3_ext.experiments.reports.heatmaps import draw_run
    from sb3_ext.experiments.runs.building import resolve
    from sb3_ext.experiments.runs.folder import DIAGNOSTICS, read_json, slug
    from sb3_ext.experiments.runs.interrupts import pausing_on_signals
    from sb3_ext.experiments.runs.training import Options, train_run

    budget = None if args.steps is None and args.episodes is None else Budget(args.steps, args.episodes)
    seconds = check_positive("--checkpoint-every", args.checkpoint_every)
    if args.resume is not None:
        _check_resume(args)
        spec, folder = None, args.resume
    else:
        spec = resolve(_specification(args, budget))
        folder = args.out or Path("runs", f"{slug(args.agent)}-{slug(spec.env_id)}-seed-{spec.seed}")
        print(preset_line(spec.agent, spec.env_id), flush=True)

    window = _open_window(spec, folder) if args.render else None
    with window or nullcontext(), progress_bar() as bar, pausing_on_signals() as signalled:
        task = bar.add_task("", total=None)

        def show(spec: RunSpec, steps: int, records: "Records") -> None:
            done, unit = (steps, "steps") if spec.budget.steps else (len(records.episodes), "episodes")
            text = f"{unit}, {records.visits.unique_states:,} states"
            if records.episodes:
                text += f", return {records.episodes[-1][2]:.4g}"
            bar.update(
                task, completed=done, total=spec.budget.steps or spec.budget.episodes, description=text
            )
            if window is not None:
                window.update(records.visits.visit_map, steps)

        options = Options(
            seconds,
            should_pause=signalled,
            on_progress=show,
            on_evaluating=print_evaluating,
            on_finished=draw_run,
        )
        with second_core.lent(args.has_spare_core):  # which changes no result
            summary = train_run(folder, spec, options, budget)
    if summary is None:
        print(f"Paused. Carry on with: hardexplore train --resume {shlex.quote(str(folder))}")
        return 130
    print_values(summary)
    print(f"The finished run is in {folder}")
    if (folder / DIAGNOSTICS).exists():
        print("", *closing_lines(read_json(folder / DIAGNOSTICS)), sep="\n")
    return 130 if signalled() else 0


def _open_window(spec: RunSpec | None, folder: Path) -> "TrainingWindow":
    """Opened before training, so that a missing display or geometry leaves no folder behind."""
    from gym_hardexplore.geometry import NO_GEOMETRY
    from gym_hardexplore.rendering import can_draw
    from sb3_ext.experiments.runs.environments import make_env
    from sb3_ext.experiments.runs.folder import read_config
    from sb3_ext.experiments.watch.windows import TrainingWindow

    spec = spec or RunSpec.from_dict(read_config(folder)["run"])
    with make_env(spec) as env:
        if not can_draw(env):
            raise ValueError(f"--render cannot show {spec.env_id}: {NO_GEOMETRY}")
    return TrainingWindow(spec.agent)


def _specification(args: argparse.Namespace, budget: Budget | None) -> RunSpec:
    if args.env is None:
        raise ValueError("train needs AGENT and ENV (see hardexplore list), or --resume DIR")
    budget = budget or Budget(steps=DEFAULT_STEPS)
    return RunSpec(
        agent=args.agent,
        env_id=args.env,
        seed=args.seed or 0,
        env_args=env_arguments(args),
        agent_args=parse_pairs("--agent-arg", args.agent_arg),
        budget=budget,
        stop=Stop(bool(args.stop_when_learnt), args.stop_at_states),
        eval_episodes=DEFAULT_EVAL_EPISODES if args.eval_episodes is None else args.eval_episodes,
        n_envs=args.n_envs,
        wrappers=[{"class": name, "args": parse_pairs("--wrapper", pairs)} for name, *pairs in args.wrapper],
        frame_stack=1 if args.frame_stack is None else args.frame_stack,
        eval_every=steps_between(args.eval_every, budget),
        curve_episodes=DEFAULT_CURVE_EPISODES if args.curve_episodes is None else args.curve_episodes,
        eval_env_args=parse_pairs("--eval-env-arg", args.eval_env_arg),
    )


def _check_resume(args: argparse.Namespace) -> None:
    for name in _FIXED:
        if getattr(args, name) not in (None, []):
            given = name.upper() if name in ("agent", "env") else f"--{name.replace('_', '-')}"
            raise ValueError(f"--resume takes the run's settings from its folder, so leave out {given}")
