"""Choose the best setting of an agent's tuned arguments."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, median

from sb3_ext.experiments.reports.metrics import NOT_APPLICABLE, Metric, Score

# One run's value of each metric: a number, or a word that says why there is none.
Values = Sequence[float | str]
# The runs of each setting in one environment.
Trials = Mapping[str, Sequence[Values]]


def best_setting(metrics: Sequence[Metric], trials: Trials) -> str:
    """The setting with the best median over its runs. A run without a value ranks worst.

    Ties go to the later metrics' medians, then to the fewest runs without a value, the fewest that failed,
    the means of the values, and the setting listed first.
    """
    return min(trials, key=lambda setting: _costs(metrics, trials[setting]))


def best_shared_setting(
    metrics: Sequence[Metric], trials: Mapping[str, Trials], scores: Mapping[str, Score]
) -> str:
    """The one setting for all environments: by its mean score if they have scores, and then by its mean rank.

    A score is of the first metric, which must be in the units of each environment's own.
    """
    shortfalls: dict[str, list[float]] = defaultdict(list)
    ranks: dict[str, float] = defaultdict(float)
    for task, own in trials.items():
        costs = {setting: _costs(metrics, runs) for setting, runs in own.items()}
        for setting, cost in costs.items():
            ranks[setting] += sum((other < cost) + (other == cost) / 2 for other in costs.values())
        if scores:
            settings = [setting for setting, runs in own.items() for _ in runs]
            found = scores[task].of([values[0] for runs in own.values() for values in runs], task)
            for setting, score in zip(settings, found, strict=True):
                shortfalls[setting].append(1 - score)
    return min(ranks, key=lambda setting: (fmean(shortfalls[setting] or [0]), ranks[setting]))


def check_units(metric: Metric, scores: Mapping[str, Score]) -> None:
    """Refuse to normalise ``metric`` by the ends of a score that measures something else."""
    for task, score in scores.items():
        if metric != score.metric and {metric.name, score.metric.name} != {"greedy_return", "greedy_area"}:
            raise ValueError(
                f"shared tuning compares scores, but {task} is scored by {score.metric}, not {metric}"
            )


def _costs(metrics: Sequence[Metric], runs: Sequence[Values]) -> list[float]:
    columns = []
    for metric, values in zip(metrics, zip(*runs, strict=True), strict=True):
        if NOT_APPLICABLE in values:
            raise ValueError(f"cannot tune by {metric}, which this environment does not report")
        columns.append([value if metric.worst > 0 else -value for value in metric.ranked(values)])
    solved = [list(filter(math.isfinite, column)) for column in columns]
    return [
        *map(median, columns),
        *(len(column) - len(values) for column, values in zip(columns, solved, strict=True)),
        sum("failed" in values for values in runs),
        *(fmean(values or [0]) for values in solved),
    ]
