"""Train, compare and play hard-exploration agents and environments."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import gymnasium as gym
from rich.text import Text

from gym_hardexplore.checks import check_choice
from sb3_ext.experiments.runs.interrupts import interrupting_on_sigterm

# Each is a module here, with add_arguments(parser) and run(args). They import torch only inside run.
COMMANDS = ("list", "play", "train", "eval", "watch", "run", "plot", "bench")
_WITHOUT_TORCH = ("list", "play", "plot")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label that the terminal cannot show must not end a sweep.
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # its banner, here and in workers
    try:
        with interrupting_on_sigterm(), warnings.catch_warnings():
            # Not list(): once imported, the command of that name hides the builtin here.
            args = _parse([*(sys.argv[1:] if argv is None else argv)])
            warnings.showwarning = _show_warning
            if args.command not in _WITHOUT_TORCH:
                torch = import_module("torch")
                args.has_spare_core = torch.get_num_threads() > 1
                torch.set_num_threads(1)  # on which small networks are fastest
            return import_module(f"{__name__}.{args.command}").run(args) or 0
    except (ValueError, OSError, MemoryError, gym.error.Error) as error:
        print("hardexplore: error:", *(str(error) or type(error).__name__).split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("hardexplore: interrupted", file=sys.stderr)
        return 130


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="hardexplore", description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    named = argv and not argv[0].startswith("-")
    for name in [check_choice("command", argv[0], COMMANDS)] if named else COMMANDS:
        module = import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        # An abbreviation that works today would break when a similar flag is added.
        module.add_arguments(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser.parse_args(argv or ["--help"])


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    # Gymnasium colours its warnings even when they go to a file.
    print(f"hardexplore: warning: {Text.from_ansi(str(message)).plain}", file=sys.stderr)
