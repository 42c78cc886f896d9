"""Play a trained agent greedily on fresh episodes, and print its mean return."""

import argparse
from dataclasses import replace
from pathlib import Path

from gym_hardexplore.checks import check_integer
from sb3_ext.cli.options import add_eval_env_option, parse_pairs
from sb3_ext.cli.printing import print_evaluating, print_values
from sb3_ext.experiments.runs.spec import DEFAULT_EVAL_EPISODES, MAX_EVAL_EPISODES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a run folder")
    parser.add_argument(
        "--episodes", type=int, metavar="N", help="how many (default: as in the run's summary)"
    )
    add_eval_env_option(parser)


def run(args: argparse.Namespace) -> None:
    from sb3_ext.experiments.runs.environments import check_held_out, make_env
    from sb3_ext.experiments.runs.evaluation import evaluate_with_held_out, load_run

    given = parse_pairs("--eval-env-arg", args.eval_env_arg)
    spec, model = load_run(args.folder)
    episodes = (spec.eval_episodes or DEFAULT_EVAL_EPISODES) if args.episodes is None else args.episodes
    check_integer("episodes", episodes, 1, MAX_EVAL_EPISODES)
    spec = replace(spec, eval_episodes=episodes, eval_env_args=given or spec.eval_env_args)
    if given:
        with make_env(spec) as env:
            check_held_out(spec, env)
    result = evaluate_with_held_out(model, spec, on_progress=print_evaluating)
    print(f"{spec.agent} on {spec.env_id}, after {model.num_timesteps:,} steps")
    print_values(result)
