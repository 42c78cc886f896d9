"""What several commands print."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column, Table

from sb3_ext.experiments.runs.agents import agent_preset
from sb3_ext.experiments.runs.arguments import describe

if TYPE_CHECKING:
    from sb3_ext.experiments.reports.report import Report


def print_table(table: Sequence[Sequence[str]]) -> None:
    """Print a header and rows. Cells are plain text, and are wrapped only for a terminal."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000
    columns = (Column(name, overflow="fold") for name in table[0])
    drawn = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in table[1:]:
        drawn.add_row(*row)
    console.print(drawn)


def print_values(values: dict[str, Any]) -> None:
    """Print a summary, one entry on each line."""
    for name, value in values.items():
        if name != "format":
            text = f"{value:,}" if type(value) in (int, float) else value
            print(f"{name:<22}{'never' if value is None else text}")


def print_report(report: "Report") -> None:
    """Print a sweep's tables and say where its files are."""
    from sb3_ext.experiments.reports.report import EACH_SEED, IMPROVEMENT, NORMALISATION

    sections = dict(report.sections)
    tables = {
        "Tuning: median (lowest to highest) over the tuning seeds": sections.pop("Tuning", None),
        f"{report.title}: median (lowest to highest) over seeds": report.table,
    }
    print()
    for heading, table in (tables | sections).items():
        if table and heading not in (EACH_SEED, IMPROVEMENT, NORMALISATION):
            print(f"{heading}\n")
            print_table(table)
            print()
    for note in report.notes:
        print(note)
    for path in report.paths:
        print(f"Wrote {path}")


def print_evaluating(done: int, episodes: int) -> None:
    """Say how far an evaluation has come."""
    print(f"Evaluating: {done:,} of {episodes:,} episodes", file=sys.stderr, flush=True)


def preset_line(agent: str, env_id: str) -> str:
    """Say which preset applies."""
    return f"Preset for {agent} on {env_id}: {describe(agent_preset(agent, env_id)) or 'none'}"


def progress_bar() -> Progress:
    """A bar on standard error, drawn only in a terminal."""
    console = Console(stderr=True)
    console.quiet = not console.is_terminal  # or an older rich would end a disabled bar with a blank line
    return Progress(
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        disable=not console.is_terminal,
        redirect_stdout=Console().is_terminal,
        refresh_per_second=2,
        transient=True,
    )
