"""RL Baselines3 Zoo's own commands, with our agents added: python examples/zoo.py train|enjoy ..."""

import sys

import rl_zoo3
from rl_zoo3.enjoy import enjoy
from rl_zoo3.train import train

from sb3_ext import zoo

if __name__ == "__main__":
    rl_zoo3.ALGOS.update(zoo.ALGOS)
    commands = {"train": train, "enjoy": enjoy}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv.pop(1)]()
