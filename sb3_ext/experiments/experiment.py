"""Experiment files: TOML that names environments, agents, seeds, a budget and metrics."""

import itertools
import math
import tomllib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gym_hardexplore.checks import check_choice, check_integer
from gym_hardexplore.envs.maze_layout import read_layout
from sb3_ext.experiments.arguments import describe, flatten, nest
from sb3_ext.experiments.metrics import CURVES, Metric
from sb3_ext.experiments.spec import DEFAULT_EVAL_EPISODES, MAX_SEED, Budget, RunSpec, Stop

FORMAT = 1
MAX_RUNS = 10_000
MAX_ENVIRONMENTS = 60
MAX_FILE_BYTES = 1_000_000
MAX_LABEL_LENGTH = 200
SHIPPED = Path(__file__).with_name("shipped")

_KEYS = ("format", "title", "seeds", "budget", "stop", "eval_episodes", "metrics", "curves")
_ENVIRONMENT_KEYS = ("id", "label", "args", "layout", "budget", "stop")
_AGENT_KEYS = ("name", "label", "args", "grid", "seeds")
_TYPE_NAMES: dict[type, str] = {str: "text in quotes", list: "a list", dict: "a table"}


@dataclass(frozen=True)
class Run:
    """One run of an experiment. ``agent`` is its label, followed by its point in the grid."""

    environment: str
    agent: str
    spec: RunSpec


@dataclass(frozen=True)
class Experiment:
    """An experiment file, with its grids and seeds multiplied out."""

    name: str
    title: str
    metrics: list[Metric]
    curves: list[str]
    runs: list[Run]


def shipped_experiments() -> dict[str, Path]:
    """The experiment files that come with the package, by name."""
    return {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}


def load_experiment(name: str | Path) -> Experiment:
    """Read a file, or a shipped experiment if ``name`` is a bare word that names one."""
    path, shipped = Path(name), shipped_experiments()
    if name in shipped or (str(name) == path.stem and not path.is_file()):
        path = shipped[check_choice("experiment", name, shipped)]
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    with naming(str(path)):
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"an experiment file may hold at most {MAX_FILE_BYTES:,} bytes")
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError("not UTF-8 text; save the file as UTF-8") from None
        return _parse(tomllib.loads(text), path)


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Say where in the experiment an error lies."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


def _parse(data: dict[str, Any], path: Path) -> Experiment:
    if "format" in data and data["format"] != FORMAT:
        raise ValueError(f"format is {data['format']!r}, and this version reads only format = {FORMAT}")
    _check_keys(data, (*_KEYS, "environments", "agents"))
    if "format" not in data:
        raise ValueError(f"the file must start with: format = {FORMAT}")
    environments = [_environment(table, data, path) for table in _tables(data, "environments")]
    if len(environments) > MAX_ENVIRONMENTS:
        raise ValueError(f"{len(environments):,} environments are more than the limit of {MAX_ENVIRONMENTS}")
    agents = [agent for table in _tables(data, "agents") for agent in _agents(table, data)]
    _check_count(len(environments) * sum(len(seeds) for _, seeds, _ in agents))
    _check_distinct("environment label", (label for label, _ in environments))
    _check_distinct("agent label", (label for label, _, _ in agents))
    eval_episodes = data.get("eval_episodes", DEFAULT_EVAL_EPISODES)
    runs = [
        Run(env_label, label, RunSpec(seed=seed, eval_episodes=eval_episodes, **environment, **agent))
        for env_label, environment in environments
        for label, seeds, agent in agents
        for seed in seeds
    ]
    metrics = [Metric.parse(text) for text in _get(data, "metrics", list, ["unique_states", "greedy_return"])]
    _check_distinct("metric", map(str, metrics))
    curves = [check_choice("curve", name, CURVES) for name in _get(data, "curves", list, ["unique_states"])]
    return Experiment(path.stem, _get(data, "title", str, path.stem), metrics, curves, runs)


def _environment(table: dict[str, Any], top: dict[str, Any], path: Path) -> tuple[str, dict[str, Any]]:
    with naming(f"environment {table.get('label', table.get('id', 'without an id'))!r}"):
        _check_keys(table, _ENVIRONMENT_KEYS)
        env_id, items = _get(table, "id", str), flatten(_get(table, "args", dict, {}))
        if "layout" in table:
            items.append(("layout", read_layout(path.parent / _get(table, "layout", str))))
        budget, stop = _get(top | table, "budget", dict), _get(top | table, "stop", dict, {})
        _check_keys(budget, ("steps", "episodes"))
        _check_keys(stop, ("learnt", "states"))
        fields = {"env_id": env_id, "env_args": _arguments(items), "budget": Budget(**budget)}
        return _label(table, env_id), {**fields, "stop": Stop(**stop)}


def _agents(table: dict[str, Any], top: dict[str, Any]) -> list[tuple[str, list[int], dict[str, Any]]]:
    """The label, seeds and settings of each point in an agent's grid."""
    with naming(f"agent {table.get('label', table.get('name', 'without a name'))!r}"):
        _check_keys(table, _AGENT_KEYS)
        name, fixed = _get(table, "name", str), flatten(_get(table, "args", dict, {}))
        seeds = [check_integer("a seed", seed, 0, MAX_SEED) for seed in _get(top | table, "seeds", list)]
        _check_distinct("seed", seeds)
        grid = dict(flatten(_get(table, "grid", dict, {})))
        _check_count(len(seeds) * math.prod(len(_get(grid, axis, list)) for axis in grid))
        agents = []
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            # An axis named "a,b" gives each of its values to both arguments.
            tied = [(part.strip(), value) for axis, value in point.items() for part in axis.split(",")]
            label = _label(table, name) + (f" ({describe(point)})" if point else "")
            agents.append((label, seeds, {"agent": name, "agent_args": _arguments([*fixed, *tied])}))
        return agents


def _arguments(items: list[tuple[str, Any]]) -> dict[str, Any]:
    # TOML has no null.
    return nest((name, None if value in ("none", "None") else value) for name, value in items)


def _label(table: dict[str, Any], default: str) -> str:
    label = _get(table, "label", str, default)
    if not label.strip() or not label.isprintable() or len(label) > MAX_LABEL_LENGTH:
        raise ValueError(f"a label must be one line of 1 to {MAX_LABEL_LENGTH} characters")
    return label


def _tables(data: dict[str, Any], key: str) -> list[dict[str, Any]]:
    tables = data.get(key)
    if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ValueError(f"the file needs at least one [[{key}]] table, with double brackets")
    return tables


def _get(table: dict[str, Any], key: str, kind: type, default: Any = None) -> Any:
    value = table.get(key, default)
    if value is None:
        raise ValueError(f"{key} is missing")
    if not isinstance(value, kind):
        raise ValueError(f"{key} must be {_TYPE_NAMES[kind]}, got {value!r}")
    if value == []:
        raise ValueError(f"{key} is empty")
    return value


def _check_keys(table: dict[str, Any], valid: tuple[str, ...]) -> None:
    for key in table:
        if key in _KEYS and key not in valid:
            raise ValueError(f"{key} belongs at the top of the file, above every [table]")
        check_choice("key", key, valid)


def _check_distinct(kind: str, values: Iterable[Hashable]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"{kind} {value!r} appears {count} times; each must be different")


def _check_count(runs: int) -> None:
    if runs > MAX_RUNS:
        raise ValueError(f"{runs:,} runs are more than the limit of {MAX_RUNS:,}; split the experiment")
