"""Play a trained agent greedily on fresh episodes, and print its mean return."""

import argparse
from pathlib import Path

from sb3_ext.cli.printing import print_evaluating, print_values
from sb3_ext.experiments.runs.spec import DEFAULT_EVAL_EPISODES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a run folder")
    parser.add_argument(
        "--episodes", type=int, metavar="N", help="how many (default: as in the run's summary)"
    )


def run(args: argparse.Namespace) -> None:
    from sb3_ext.experiments.runs.evaluation import evaluate, load_run

    spec, model = load_run(args.folder)
    episodes = (spec.eval_episodes or DEFAULT_EVAL_EPISODES) if args.episodes is None else args.episodes
    result = evaluate(model, spec, episodes, on_progress=print_evaluating)
    print(f"{spec.agent} on {spec.env_id}, after {model.num_timesteps:,} steps")
    print_values(result)
