"""Play an environment from the keyboard."""

import argparse

from sb3_ext.cli.options import add_env_options, env_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="an environment id, such as RandomMaze-v0")
    parser.add_argument("--seed", type=int, help="fixes the noise, and the mazes that the N key draws")
    add_env_options(parser)


def run(args: argparse.Namespace) -> None:
    from gym_hardexplore.play import play  # here, so that --help does not load pygame

    env_kwargs = env_arguments(args)
    if clash := env_kwargs.keys() & {"seed", "env_id"}:
        raise ValueError(f"{min(clash)} is not an environment argument (see hardexplore play --help)")
    for number, (steps, total) in enumerate(play(args.env, seed=args.seed, **env_kwargs), start=1):
        print(f"episode {number}: return {total:.6g} in {steps:,} steps")
