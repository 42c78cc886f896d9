"""Choose the best setting of an agent's tuned arguments."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median

from sb3_ext.experiments.reports.metrics import NOT_APPLICABLE, Metric

# One run's value of each metric: a number, or a word that says why there is none.
Values = Sequence[float | str]


def best_setting(metrics: Sequence[Metric], trials: Mapping[str, Sequence[Values]]) -> str:
    """The setting with the best median over its runs. A run without a value ranks worst.

    Ties go to the later metrics' medians, then to the fewest runs without a value, the fewest that failed,
    the means of the values, and the setting listed first.
    """

    def costs(setting: str) -> list[float]:
        columns = []
        for metric, values in zip(metrics, zip(*trials[setting], strict=True), strict=True):
            if NOT_APPLICABLE in values:
                raise ValueError(f"cannot tune by {metric}, which this environment does not report")
            columns.append([value if metric.worst > 0 else -value for value in metric.ranked(values)])
        solved = [list(filter(math.isfinite, column)) for column in columns]
        return [
            *map(median, columns),
            *(len(column) - len(values) for column, values in zip(columns, solved, strict=True)),
            sum("failed" in values for values in trials[setting]),
            *(fmean(values or [0]) for values in solved),
        ]

    return min(trials, key=costs)
