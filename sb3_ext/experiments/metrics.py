"""Numbers and curves read from a finished run's folder."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gym_hardexplore.checks import check_choice, check_number, check_positive
from sb3_ext.experiments import folder as files
from sb3_ext.experiments.arguments import flatten
from sb3_ext.experiments.spec import states_needed

# Whether more is better, which decides where a run without a value ranks.
_SUMMARY_METRICS = {
    "steps": False,
    "episodes": False,
    "seconds": False,
    "unique_states": True,
    "greedy_return": True,
    "greedy_success_rate": True,
    "first_positive_step": False,
    "time_to_learn": False,
    "regret": False,
}
_METRICS_WITH_ARGUMENT = {
    "steps_to_states": False,
    "states_at_step": True,
    "first_episode_above": False,
    "first_step_above": False,
    "episodes_above": True,
}
_EXAMPLES = {"steps_to_states": "95%", "states_at_step": "40000"}

UNSOLVED = "unsolved"
NOT_APPLICABLE = "n/a"

RETURN_WINDOW = 10
CURVES = {
    "unique_states": "Unique states seen",
    "return": f"Return (mean of the last {RETURN_WINDOW} episodes)",
    "regret": "Cumulative regret",
}


class RunData:
    """A run's files, each read at most once."""

    def __init__(self, folder: Path, summary: dict[str, Any] | None = None) -> None:
        self.folder = folder
        self.summary = summary or files.read_json(folder / files.SUMMARY)

    @cached_property
    def config(self) -> dict[str, Any]:
        return files.read_config(self.folder)

    @cached_property
    def episodes(self) -> pd.DataFrame:
        return self._table(files.EPISODES, "episodes")

    @cached_property
    def first_seen(self) -> np.ndarray:
        return self._table(files.STATES, "unique_states")["step"].to_numpy()

    def _table(self, name: str, count: str | None = None) -> pd.DataFrame:
        """A CSV file, which must have as many rows as the summary's ``count``."""
        path = files.newest_log(self.folder / name)
        try:
            table = pd.read_csv(path, dtype=float)
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        if count and len(table) < self.summary[count]:
            raise ValueError(f"{path} is cut short: it has {len(table):,} of {self.summary[count]:,} rows")
        return table

    def curve(self, name: str, axis: str, grid: np.ndarray) -> np.ndarray:
        """The curve at each of the steps or episodes in ``grid``. After the run's end it stays level."""
        if axis == "episodes":
            ends = np.concatenate([[0], self.episodes["step"], [self.summary["steps"]]])
            grid = ends[np.minimum(grid, len(ends) - 1).astype(int)]
        if name == "unique_states":
            return np.searchsorted(self.first_seen, grid, side="right").astype(float)
        if name == "return":
            steps, values = self.episodes["step"], self.episodes["return"].rolling(RETURN_WINDOW, 1).mean()
        elif "regret" in self.summary:
            table = self._table(files.REGRET)
            steps, values = table["step"], table["regret"]
        else:
            return np.full(len(grid), np.nan)
        return np.concatenate([[np.nan], values])[np.searchsorted(steps, grid, side="right")]


@dataclass(frozen=True)
class Metric:
    """A column of the table, written as ``greedy_return`` or ``steps_to_states(95%)``."""

    name: str
    argument: str | None = None

    @classmethod
    def parse(cls, text: Any) -> "Metric":
        """Read a metric, or say what is wrong with it."""
        match = re.fullmatch(r"\s*(.*?)\s*(?:\(\s*(.*?)\s*\))?\s*", str(text), re.DOTALL)
        assert match
        name, argument = check_choice("metric", match[1], _SUMMARY_METRICS | _METRICS_WITH_ARGUMENT), match[2]
        if name in _SUMMARY_METRICS:
            if argument is not None:
                raise ValueError(f"metric {name} takes no argument, got {text!r}")
            return cls(name)
        # TOML allows 40_000 elsewhere in the file.
        argument = (argument or "").replace("_", "")
        if name == "steps_to_states" and argument:
            states_needed(argument, 1)
        elif not re.fullmatch(r"[0-9]+" if name == "states_at_step" else r"-?[0-9]+(\.[0-9]+)?", argument):
            example = _EXAMPLES.get(name, "100")
            raise ValueError(f"metric {name} needs an argument, as in {name}({example}), got {text!r}")
        return cls(name, argument)

    def __str__(self) -> str:
        return self.name if self.argument is None else f"{self.name}({self.argument})"

    @property
    def worst(self) -> float:
        """Where a run without a value ranks."""
        return -math.inf if (_SUMMARY_METRICS | _METRICS_WITH_ARGUMENT)[self.name] else math.inf

    def ranked(self, values: Iterable[float | str]) -> list[float]:
        """The values, with ``worst`` for each run that has none."""
        return [self.worst if isinstance(value, str) else value for value in values]

    def value(self, run: RunData) -> float | str:
        """The number, ``UNSOLVED`` if its event never happened, or ``NOT_APPLICABLE``."""
        if self.argument is None:
            value = run.summary.get(self.name, NOT_APPLICABLE)
            return UNSOLVED if value is None else value
        if self.name == "steps_to_states":
            needed = states_needed(self.argument, run.config["n_states"])
            return int(run.first_seen[needed - 1]) if len(run.first_seen) >= needed else UNSOLVED
        if self.name == "states_at_step":
            return int(np.searchsorted(run.first_seen, int(self.argument), side="right"))
        above = np.flatnonzero(run.episodes["return"] > float(self.argument))
        if self.name == "episodes_above":
            return len(above)
        if not len(above):
            return UNSOLVED
        return int(run.episodes["step"][above[0]]) if self.name == "first_step_above" else int(above[0]) + 1


@dataclass(frozen=True)
class Scaling:
    """A metric against an argument of the environments, on logarithmic axes.

    :param reference: An exponent to draw for comparison.
    """

    argument: str
    metric: Metric
    reference: float | None = None

    def __post_init__(self) -> None:
        if self.metric.name.startswith("greedy_"):
            raise ValueError(f"{self.metric} does not suit a logarithmic axis; choose a count or a time")
        if self.reference is not None:
            check_number("reference", self.reference, -10, 10)

    def sizes(self, env_args: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
        """Each environment's value of the argument, given each one's arguments by its label."""
        labels: dict[float, str] = {}
        for label, arguments in env_args.items():
            given = dict(flatten(arguments))
            size = given[check_choice(f"argument in the args of {label!r}:", self.argument, given)]
            if labels.setdefault(check_positive(self.argument, size), label) != label:
                raise ValueError(f"{labels[size]!r} and {label!r} both have {self.argument} = {size}")
        return {label: size for size, label in labels.items()}

    def to_dict(self) -> dict[str, Any]:
        """Plain data, for ``sweep.json``."""
        return {**vars(self), "metric": str(self.metric)}
