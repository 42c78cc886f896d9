"""A sweep's results as tidy CSV files and as tables. No run is ever left out."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from sb3_ext.experiments.reports.intervals import estimate
from sb3_ext.experiments.reports.metrics import NOT_APPLICABLE, Metric
from sb3_ext.experiments.runs.arguments import labelled
from sb3_ext.experiments.runs.folder import write_csv

Table = list[list[str]]


@dataclass(frozen=True)
class Result:
    """One run. Each value is a number, or a word that says why there is none."""

    environment: str
    agent: str
    seed: int
    status: str
    values: list[float | str]
    folder: str
    setting: str = ""


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]], figures: int = 7) -> None:
    """Write a CSV file of derived numbers. One that is not finite is an empty cell."""

    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return f"{value:.{figures}g}" if math.isfinite(value) else None
        return _as_text(value) if isinstance(value, str) else value

    write_csv(path, columns, ([cell(value) for value in row] for row in rows))


def write_results(path: Path, metrics: Sequence[Metric], results: Sequence[Result]) -> None:
    """Write one row for each run. Where agents are tuned, the last column is the setting."""
    tuned = any(result.setting for result in results)
    columns = ["environment", "agent", "seed", "status", *map(str, metrics), "folder", *["setting"] * tuned]
    rows = (
        [_as_text(r.environment), _as_text(r.agent), r.seed, r.status, *r.values, r.folder]
        + [_as_text(r.setting)] * tuned
        for r in results
    )
    write_csv(path, columns, rows)


def write_summary(path: Path, metrics: Sequence[Metric], results: Sequence[Result]) -> None:
    """Write one row for each environment, agent and metric."""
    rows = []
    for pair, group in groups(results).items():
        for index, metric in enumerate(metrics):
            values = [result.values[index] for result in group]
            ranked = np.array(metric.ranked(values), float)
            middle, _, above = map(float, estimate(ranked, "se"))
            error = above - middle if np.isfinite(ranked).all() else math.nan
            numbers = [middle, error, *map(float, estimate(ranked, "ci")[1:])]
            rows.append([*pair, str(metric), len(values), int(np.isfinite(ranked).sum()), *numbers])
    columns = ["environment", "agent", "metric", "runs", "runs_with_value"]
    write_table(path, [*columns, "median", "standard_error", "ci_low", "ci_high"], rows)


def summary_table(metrics: Sequence[Metric], results: Sequence[Result]) -> Table:
    """A header, then each agent's medians and ranges in each environment."""
    table = [["Environment", "Agent", "Runs", *map(str, metrics)]]
    for pair, group in groups(results).items():
        finished = sum(result.status == "finished" for result in group)
        runs = str(finished) if finished == len(group) else f"{finished} of {len(group)} finished"
        cells = [summarise(metric, [r.values[i] for r in group]) for i, metric in enumerate(metrics)]
        table.append([*pair, runs, *cells])
    return table


def tuning_table(metrics: Sequence[Metric], trials: Sequence[Result], results: Sequence[Result]) -> Table:
    """The summary of the tuning runs, marking each setting that the reported runs use."""
    header, *rows = summary_table(metrics, trials)
    chosen = groups([result for result in results if result.setting])
    return [[*header, "Chosen"], *([*row, "yes" if (row[0], row[1]) in chosen else ""] for row in rows)]


def seed_table(metrics: Sequence[Metric], results: Sequence[Result]) -> Table:
    """A header, then every run's values in the order of the seeds."""
    table = [["Environment", "Agent", "Seeds", *map(str, metrics)]]
    for pair, group in groups(results).items():
        cells = ["; ".join(show(result.values[i]) for result in group) for i in range(len(metrics))]
        table.append([*pair, "; ".join(str(result.seed) for result in group), *cells])
    return table


def summarise(metric: Metric, values: Sequence[float | str]) -> str:
    """``median (lowest to highest)``, then how many runs have a value if some do not."""
    missing = [value for value in values if isinstance(value, str)]
    if len(missing) == len(values):
        word = NOT_APPLICABLE if NOT_APPLICABLE in missing else " or ".join(dict.fromkeys(missing))
        return word if word == NOT_APPLICABLE or len(values) == 1 else f"{word}, 0 of {len(values)}"
    ranked = sorted(metric.ranked(values))
    word = " or ".join(dict.fromkeys(missing))
    low, middle, high = (word if math.isinf(v) else show(v) for v in (ranked[0], median(ranked), ranked[-1]))
    text = middle if low == high else f"{middle} ({low} to {high})"
    return f"{text}, {len(values) - len(missing)} of {len(values)}" if missing else text


def show(value: float | str) -> str:
    """A number to four significant figures, or in full from 1,000 on."""
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 999.95 else f"{value:.4g}"


def markdown(title: str, summary: Table, notes: Sequence[str], sections: dict[str, Table]) -> str:
    """The summary, and then each table that has rows under its heading, as a page."""
    parts = [
        f"# {_escape(title)}",
        "Median (lowest to highest) over seeds. A run without a value ranks worst, and "
        '"k of n" counts the runs that have one.',
        _markdown_table(summary),
        *map(_escape, notes),
    ]
    for heading, table in sections.items():
        parts += [f"## {heading}", _markdown_table(table)] if table else []
    return "\n\n".join(parts) + "\n"


def groups(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    """The runs by environment and agent, whose label gains its tuned setting."""
    grouped: dict[tuple[str, str], list[Result]] = {}
    agents = {result.agent for result in results}
    for result in results:
        label = labelled(result.agent, result.setting)
        if result.setting and label in agents:  # a point of some grid
            label = labelled(result.agent, f"tuned to {result.setting}")
        grouped.setdefault((result.environment, label), []).append(result)
    return grouped


def _markdown_table(table: Table) -> str:
    header, *rows = ([_escape(cell) for cell in row] for row in table)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _escape(text: str) -> str:
    # An underscore inside a word is already plain text.
    return re.sub(r"[\\|$*`<>\[\]~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _as_text(label: str) -> str:
    """A spreadsheet would take these for formulas."""
    return f"'{label}" if label.lstrip().startswith(("=", "+", "-", "@")) else label
