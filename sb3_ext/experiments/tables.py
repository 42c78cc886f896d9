"""A sweep's results as a tidy CSV file and as tables. No run is ever left out."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from sb3_ext.experiments.folder import write_csv
from sb3_ext.experiments.metrics import NOT_APPLICABLE, Metric


@dataclass(frozen=True)
class Result:
    """One run. Each value is a number, or a word that says why there is none."""

    environment: str
    agent: str
    seed: int
    status: str
    values: list[float | str]
    folder: str


def write_results(path: Path, metrics: Sequence[Metric], results: Sequence[Result]) -> None:
    """Write one row for each run."""
    rows = (
        [_as_text(r.environment), _as_text(r.agent), r.seed, r.status, *r.values, r.folder] for r in results
    )
    write_csv(path, ["environment", "agent", "seed", "status", *map(str, metrics), "folder"], rows)


def summary_table(metrics: Sequence[Metric], results: Sequence[Result]) -> list[list[str]]:
    """A header, then each agent's medians and ranges in each environment."""
    table = [["Environment", "Agent", "Runs", *map(str, metrics)]]
    for pair, group in _groups(results).items():
        finished = sum(result.status == "finished" for result in group)
        runs = str(finished) if finished == len(group) else f"{finished} of {len(group)} finished"
        cells = [summarise(metric, [r.values[i] for r in group]) for i, metric in enumerate(metrics)]
        table.append([*pair, runs, *cells])
    return table


def seed_table(metrics: Sequence[Metric], results: Sequence[Result]) -> list[list[str]]:
    """A header, then every run's values in the order of the seeds."""
    table = [["Environment", "Agent", "Seeds", *map(str, metrics)]]
    for pair, group in _groups(results).items():
        cells = ["; ".join(show(result.values[i]) for result in group) for i in range(len(metrics))]
        table.append([*pair, "; ".join(str(result.seed) for result in group), *cells])
    return table


def summarise(metric: Metric, values: Sequence[float | str]) -> str:
    """``median (lowest to highest)``, then how many runs have a value if some do not."""
    missing = [value for value in values if isinstance(value, str)]
    if len(missing) == len(values):
        word = NOT_APPLICABLE if NOT_APPLICABLE in missing else " or ".join(dict.fromkeys(missing))
        return word if word == NOT_APPLICABLE or len(values) == 1 else f"{word}, 0 of {len(values)}"
    ranked = sorted(metric.worst if isinstance(value, str) else value for value in values)
    word = " or ".join(dict.fromkeys(missing))
    low, middle, high = (word if math.isinf(v) else show(v) for v in (ranked[0], median(ranked), ranked[-1]))
    text = middle if low == high else f"{middle} ({low} to {high})"
    return f"{text}, {len(values) - len(missing)} of {len(values)}" if missing else text


def show(value: float | str) -> str:
    """A number to four significant figures, or in full from 1,000 on."""
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 999.95 else f"{value:.4g}"


def markdown(title: str, metrics: Sequence[Metric], results: Sequence[Result]) -> str:
    """Both tables, as a page."""
    parts = [
        f"# {_escape(title)}",
        "Median (lowest to highest) over seeds. A run without a value ranks worst, and "
        '"k of n" counts the runs that have one.',
        _markdown_table(summary_table(metrics, results)),
        "## Each seed",
        _markdown_table(seed_table(metrics, results)),
    ]
    return "\n\n".join(parts) + "\n"


def _groups(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result.environment, result.agent), []).append(result)
    return groups


def _markdown_table(table: list[list[str]]) -> str:
    header, *rows = ([_escape(cell) for cell in row] for row in table)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _escape(text: str) -> str:
    # An underscore inside a word is already plain text.
    return re.sub(r"[\\|$*`<>\[\]~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _as_text(label: str) -> str:
    """A spreadsheet would take these for formulas."""
    return f"'{label}" if label.lstrip().startswith(("=", "+", "-", "@")) else label
