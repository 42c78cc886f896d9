"""Numbers and curves read from a finished run's folder."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gym_hardexplore.checks import check_choice, check_number, check_positive
from sb3_ext.experiments.reports.bsuite import bsuite_log, bsuite_score, experiment_of
from sb3_ext.experiments.runs import folder as files
from sb3_ext.experiments.runs.arguments import flatten
from sb3_ext.experiments.runs.spec import RunSpec, Stop, states_needed

UNSOLVED = "unsolved"
NOT_APPLICABLE = "n/a"

RETURN_WINDOW = 10
CURVES = {
    "unique_states": "Unique states seen",
    "return": f"Return (mean of the last {RETURN_WINDOW} episodes)",
    "regret": "Cumulative regret",
    "greedy_return": "Greedy return",
}
LOGGED = "log:"


def check_curve(name: Any) -> str:
    """One of ``CURVES``, or a logged value: ``train/loss``, or ``log:loss`` if it has no slash."""
    is_logged = isinstance(name, str) and ("/" in name or name.startswith(LOGGED))
    return name if is_logged else check_choice("curve", name, CURVES)


def curve_stem(name: str) -> str:
    """What a curve's files are called."""
    return name if name in CURVES else f"log-{files.slug(name.removeprefix(LOGGED))}"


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

    @cached_property
    def evaluations(self) -> pd.DataFrame:
        return self._table(files.EVALUATIONS)

    @cached_property
    def progress(self) -> pd.DataFrame:
        return self._table(files.PROGRESS, dtype=None)

    def _table(self, name: str, count: str | None = None, dtype: Any = float) -> pd.DataFrame:
        """A CSV file, which must have as many rows as the summary's ``count``."""
        path = files.newest_log(self.folder / name)
        try:
            table = pd.read_csv(path, dtype=dtype, low_memory=False)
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
        if name == "greedy_return":
            return np.interp(grid, self.evaluations["step"], self.evaluations["greedy_return"])
        if name == "return":
            steps, values = self.episodes["step"], self.episodes["return"].rolling(RETURN_WINDOW, 1).mean()
        elif name == "regret" and name in self.summary:
            table = self._table(files.REGRET)
            steps, values = table["step"], table["regret"]
        elif name not in CURVES and (column := name.removeprefix(LOGGED)) in self.progress:
            steps = self.progress["time/total_timesteps"]
            values = pd.to_numeric(self.progress[column], errors="coerce").ffill()
        else:
            return np.full(len(grid), np.nan)
        return np.concatenate([[np.nan], values])[np.searchsorted(steps, grid, side="right")]


class Argument(NamedTuple):
    """What goes between a metric's brackets."""

    pattern: str
    example: str


STATES = Argument(".+", "95%")
STEP = Argument("[0-9]+", "40000")
RETURN = Argument(r"-?[0-9]+(\.[0-9]+)?", "100")


class Kind(NamedTuple):
    """A metric's definition.

    :param read: From a run and the argument, to the value, or None if its event never happened.
        Without it, the value is the one of that name in the run's summary.
    """

    more_is_better: bool
    argument: Argument | None = None
    read: Callable[[RunData, str], Any] | None = None
    is_greedy: bool = False
    check: Callable[[RunSpec], Any] | None = None  # refuses a run that could not have it


def _steps_to_states(run: RunData, target: str) -> int | None:
    return _first(run.first_seen[states_needed(target, run.config["n_states"]) - 1 :])


def _above(run: RunData, level: str) -> pd.DataFrame:
    return run.episodes[run.episodes["return"] > float(level)]


def _first(values: Iterable[float]) -> int | None:
    return next(map(int, values), None)


def check_evaluated(spec: RunSpec) -> None:
    if not spec.eval_every:
        raise ValueError('a greedy curve, or the area under it, needs eval_every, as in eval_every = "10%"')


def _check_bsuite(spec: RunSpec) -> None:
    experiment_of(spec.env_id, {})
    if spec.stop not in (Stop(), Stop(learnt="bsuite")):
        raise ValueError('bsuite_score sees only the episodes that bsuite logs; give stop.learnt = "bsuite"')


def _bsuite_score(run: RunData, _: str) -> float:
    return bsuite_score(bsuite_log(run.config["run"], run.episodes))


def _greedy_area(run: RunData, _: str) -> float:
    """The mean height of the greedy curve. After an early stop it stays level to the budget's end."""
    steps, values = run.evaluations["step"].to_numpy(), run.evaluations["greedy_return"].to_numpy()
    budget = run.config["run"]["budget"]
    end = budget["steps"] or math.inf
    if budget.get("episodes") and run.summary["episodes"]:  # the rest are taken to be as long as these
        end = min(end, steps[-1] * budget["episodes"] / run.summary["episodes"])
    end = max(end, steps[-1])
    area = np.diff(steps) @ (values[1:] + values[:-1]) / 2 + (end - steps[-1]) * values[-1]
    return float(area / end)


# Each figure of the training levels, and its twin on the held-out ones.
HELD_OUT = {f"greedy_{name}": f"held_out_{name}" for name in ("return", "success_rate", "optimality")}
METRICS = {
    "steps": Kind(False),
    "episodes": Kind(False),
    "seconds": Kind(False),
    "unique_states": Kind(True),
    "greedy_return": Kind(True, is_greedy=True),
    "greedy_success_rate": Kind(True, is_greedy=True),
    "greedy_optimality": Kind(True, is_greedy=True),
    **dict.fromkeys(HELD_OUT.values(), Kind(True, is_greedy=True)),
    "greedy_area": Kind(True, read=_greedy_area, is_greedy=True, check=check_evaluated),
    "bsuite_score": Kind(True, read=_bsuite_score, check=_check_bsuite),
    "first_positive_step": Kind(False),
    "time_to_learn": Kind(False),
    "regret": Kind(False),
    "steps_to_states": Kind(False, STATES, _steps_to_states),
    "states_at_step": Kind(True, STEP, lambda run, step: int((run.first_seen <= int(step)).sum())),
    "first_episode_above": Kind(False, RETURN, lambda run, level: _first(_above(run, level).index + 1)),
    "first_step_above": Kind(False, RETURN, lambda run, level: _first(_above(run, level)["step"])),
    "episodes_above": Kind(True, RETURN, lambda run, level: len(_above(run, level))),
}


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
        name, argument = check_choice("metric", match[1], METRICS), match[2]
        if (wanted := METRICS[name].argument) is None:
            if argument is not None:
                raise ValueError(f"metric {name} takes no argument, got {text!r}")
            return cls(name)
        argument = (argument or "").replace("_", "")  # TOML allows 40_000 elsewhere in the file
        if not re.fullmatch(wanted.pattern, argument):
            raise ValueError(f"metric {name} needs an argument, as in {name}({wanted.example}), got {text!r}")
        if wanted is STATES:
            states_needed(argument, 1)
        return cls(name, argument)

    @property
    def kind(self) -> Kind:
        return METRICS[self.name]

    def check(self, spec: RunSpec, n_states: int | None) -> None:
        """Refuse an argument that means nothing for this run."""
        if self.kind.check:
            self.kind.check(spec)
        if self.kind.argument is STATES:
            states_needed(str(self.argument), n_states)
        if self.kind.argument is STEP and spec.budget.spent(int(str(self.argument)) - 1, 0):
            raise ValueError(f"{self} lies beyond the budget of {spec.budget}")

    def __str__(self) -> str:
        return self.name if self.argument is None else f"{self.name}({self.argument})"

    @property
    def worst(self) -> float:
        """Where a run without a value ranks."""
        return -math.inf if self.kind.more_is_better else math.inf

    def ranked(self, values: Iterable[float | str]) -> list[float]:
        """The values, with ``worst`` for each run that has none."""
        return [self.worst if isinstance(value, str) else value for value in values]

    def value(self, run: RunData) -> float | str:
        """The number, ``UNSOLVED`` if its event never happened, or ``NOT_APPLICABLE``."""
        read = self.kind.read
        value = read(run, str(self.argument)) if read else run.summary.get(self.name, NOT_APPLICABLE)
        return UNSOLVED if value is None else value


def with_held_out(metrics: Sequence[Metric]) -> list[Metric]:
    """The metrics with both returns among them, and with each held-out figure after its twin."""
    pairs = {name: (Metric(pair[0]), Metric(pair[1])) for pair in HELD_OUT.items() for name in pair}
    wanted = [*metrics, Metric("greedy_return")]
    return list(dict.fromkeys(each for metric in wanted for each in pairs.get(metric.name, (metric,))))


@dataclass(frozen=True)
class Score:
    """A task's normalisation: ``low`` scores 0 and ``high`` scores 1. Nothing is clipped."""

    metric: Metric
    low: float
    high: float

    def __post_init__(self) -> None:
        rise = check_number("high", self.high) - check_number("low", self.low)
        if not rise or (rise > 0) != self.metric.kind.more_is_better:
            better, side = ("more", "above") if self.metric.kind.more_is_better else ("less", "below")
            raise ValueError(
                f"{better} is better for {self.metric}, so high (a score of 1) must be {side} low"
            )

    def of(self, values: Sequence[float | str], task: str) -> list[float]:
        """The scores of all runs on a task. One with no value gets 0, or the lowest if that is less."""
        if NOT_APPLICABLE in values:
            raise ValueError(f"cannot score {task} by {self.metric}, which it does not report")
        scores = [None if isinstance(v, str) else (v - self.low) / (self.high - self.low) for v in values]
        lowest = min([0.0, *(score for score in scores if score is not None)])
        return [lowest if score is None else score for score in scores]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, for ``sweep.json``."""
        return {**vars(self), "metric": str(self.metric)}


@dataclass(frozen=True)
class Scaling:
    """A metric against an argument of the environments, on logarithmic axes.

    :param reference: An exponent to draw for comparison.
    """

    argument: str
    metric: Metric
    reference: float | None = None

    def __post_init__(self) -> None:
        if self.metric.kind.is_greedy:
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
