"""Measure the speed of the environments and agents beside other libraries'."""

import argparse
from collections.abc import Iterable
from fnmatch import fnmatchcase
from importlib import import_module
from typing import TYPE_CHECKING

from gym_hardexplore.checks import check_choice, check_number, check_positive
from sb3_ext.cli.printing import print_table, progress_bar

if TYPE_CHECKING:
    from sb3_ext.experiments.speed.timing import Comparison

GROUPS = ("envs", "agents", "ensemble", "models", "cores")
MAX_SECONDS = 3_600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"{', '.join(GROUPS)} (default: all)")
    parser.add_argument(
        "--seconds", type=float, default=4.0, metavar="S", help="time for each side of a row (default 4)"
    )
    parser.add_argument(
        "--only", nargs="+", action="extend", metavar="ROW", help="time only these rows; * matches anything"
    )


def run(args: argparse.Namespace) -> None:
    def is_chosen(name: str) -> bool:
        return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in args.only or ["*"])

    groups = list(dict.fromkeys(check_choice("group", group, GROUPS) for group in args.groups or GROUPS))
    seconds = check_number("--seconds", check_positive("--seconds", args.seconds), 0, MAX_SECONDS)
    rows = []
    with progress_bar() as bar:
        task = bar.add_task("", total=len(groups))
        for group in groups:
            bar.update(task, description=f"timing {group}")
            rows += import_module(f"sb3_ext.experiments.speed.bench_{group}").measure(seconds, is_chosen)
            bar.advance(task)
    if not rows:
        raise ValueError(
            "--only matches no row: give a whole name, as in 'dqn, chain', or a pattern, as in '*chain'"
        )
    print_comparisons(rows, seconds)


def print_comparisons(rows: Iterable["Comparison"], seconds: float) -> None:
    """Print each rate, the peer's and their ratio."""
    print_table([("Task", "Per second", "Ours", "Peer's", "Ratio", "Peer"), *map(_cells, rows)])
    print(f"\n{seconds:g} s for each side of a row: processor time on one thread, unless it says otherwise.")


def _cells(row: "Comparison") -> tuple[str, ...]:
    if row.skipped:
        return row.task, row.unit, "", "", "", f"{row.peer}: {row.skipped}"
    rates = (f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}" for rate in (row.rate, row.peer_rate))
    return row.task, row.unit, *rates, f"{row.ratio:.2f}x", row.peer
