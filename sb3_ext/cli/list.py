"""List the environments, agents and shipped experiments."""

import argparse

from gym_hardexplore import ENVIRONMENTS
from sb3_ext.cli.printing import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command takes no arguments."""


def run(args: argparse.Namespace) -> None:
    from sb3_ext.agents.registry import AGENTS
    from sb3_ext.experiments.sweeps.experiment import load_experiment, shipped_experiments

    sections = {
        "Environment": {env_id: description for env_id, (_, description) in ENVIRONMENTS.items()},
        "Agent": {name: agent.description for name, agent in AGENTS.items()},
        "Experiment": {name: load_experiment(name).title for name in shipped_experiments()},
    }
    for heading, descriptions in sections.items():
        print_table([(heading, "Description"), *descriptions.items()])
        print()
