"""Experiment files: TOML that names environments, agents, seeds, a budget and metrics."""

import itertools
import math
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gym_hardexplore.checks import check_choice, check_integer
from gym_hardexplore.envs.maze_layout import read_layout
from sb3_ext.experiments.reports.intervals import BANDS, DEFAULT_BAND
from sb3_ext.experiments.reports.metrics import CURVES, Metric, Scaling
from sb3_ext.experiments.runs.arguments import describe, flatten, labelled, nest, overridden
from sb3_ext.experiments.runs.spec import DEFAULT_EVAL_EPISODES, MAX_SEED, Budget, RunSpec, Stop
from sb3_ext.experiments.sweeps.toml_tables import check_distinct, get, get_tables, naming, read_toml

FORMAT = 1
MAX_RUNS = 10_000
MAX_ENVIRONMENTS = 60
MAX_LABEL_LENGTH = 200
SHIPPED = Path(__file__).parents[1] / "shipped"

_KEYS = (
    *("format", "title", "seeds", "budget", "stop", "eval_episodes"),
    *("metrics", "curves", "band", "scaling", "tuning", "n_envs"),
)
_ENVIRONMENT_KEYS = ("id", "label", "args", "grid", "layout", "budget", "stop", "wrappers", "frame_stack")
_AGENT_KEYS = ("name", "label", "args", "grid", "tune", "seeds", "quick", "n_envs")

_Items = list[tuple[str, Any]]


@dataclass(frozen=True)
class Run:
    """One run of an experiment.

    :param agent: Its label, followed by its point in the grid.
    :param point: The number of that point, from 0.
    :param setting: The values of its tuned arguments, once it has them.
    """

    environment: str
    agent: str
    spec: RunSpec
    point: int = 0
    setting: str = ""


@dataclass(frozen=True)
class Experiment:
    """An experiment file, with its grids and seeds multiplied out.

    :param trials: The tuning runs. Any of ``runs`` with the same environment and agent waits for them.
    :param quick_args: By agent, the arguments that differ in the quick form.
    """

    name: str
    title: str
    metrics: list[Metric]
    curves: list[str]
    runs: list[Run]
    band: str = DEFAULT_BAND
    scaling: Scaling | None = None
    trials: list[Run] = field(default_factory=list)
    tuning_metrics: list[Metric] = field(default_factory=list)
    quick_args: dict[str, dict[str, Any]] = field(default_factory=dict)


class _Variant(NamedTuple):
    """An agent at one point of its grid, and perhaps at one setting of its tuned arguments."""

    label: str
    point: int
    setting: str
    seeds: list[int]
    fields: dict[str, Any]


def shipped_experiments() -> dict[str, Path]:
    """The experiment files that come with the package, by name."""
    return {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}


def experiment_path(name: str | Path) -> Path:
    """The file itself, or a shipped experiment's if ``name`` is a bare word that names one."""
    path, shipped = Path(name), shipped_experiments()
    if name in shipped or (str(name) == path.stem and not path.is_file()):
        return shipped[check_choice("experiment", name, shipped)]
    return path


def load_experiment(name: str | Path) -> Experiment:
    """Read a file or a shipped experiment. This imports nothing that the file names."""
    path = experiment_path(name)
    with naming(str(path)):
        return _parse(read_toml(path), path)


def _parse(data: dict[str, Any], path: Path) -> Experiment:
    if "format" in data and data["format"] != FORMAT:
        raise ValueError(f"format is {data['format']!r}, and this version reads only format = {FORMAT}")
    _check_keys(data, (*_KEYS, "environments", "agents"))
    if "format" not in data:
        raise ValueError(f"the file must start with: format = {FORMAT}")
    metrics = _metrics(data, ["unique_states", "greedy_return"])
    tuning_seeds, tuning_metrics = _tuning(data, metrics)

    environments: list[tuple[str, dict[str, Any]]] = []
    for table in get_tables(data, "environments"):
        environments += _environments(table, data, path, len(environments))
    check_distinct("environment label", (label for label, _ in environments))

    variants: list[_Variant] = []
    count = 0
    quick_args: dict[str, Any] = {}
    for table in get_tables(data, "agents"):
        with naming(f"agent {table.get('label', table.get('name', 'without a name'))!r}"):
            _check_keys(table, _AGENT_KEYS)
            # Counted first, so that a huge grid is never multiplied out.
            count += len(environments) * _count_runs(table, data, tuning_seeds)
            if count > MAX_RUNS:
                raise ValueError(f"{count:,} runs are more than the limit of {MAX_RUNS:,}; split the file")
            own = list(_variants(table, data, tuning_seeds))
            variants += own
            quick = _arguments(flatten(get(table, "quick", dict, {})))
            quick_args |= {variant.label: quick for variant in own}
    check_distinct("agent label", (variant.label for variant in variants if not variant.setting))
    if tuning_seeds and not any(variant.setting for variant in variants):
        raise ValueError("tuning is given, but no agent has a tune table to say which values to try")

    eval_episodes = data.get("eval_episodes", DEFAULT_EVAL_EPISODES)
    runs = [
        Run(env_label, label, RunSpec(seed=seed, eval_episodes=eval_episodes, **env, **agent), point, setting)
        for env_label, env in environments
        for label, point, setting, seeds, agent in variants
        for seed in seeds
    ]
    return Experiment(
        name=path.stem,
        title=get(data, "title", str, path.stem),
        metrics=metrics,
        curves=[check_choice("curve", name, CURVES) for name in get(data, "curves", list, ["unique_states"])],
        runs=[run for run in runs if not run.setting],
        band=check_choice("band", data.get("band", DEFAULT_BAND), BANDS),
        scaling=_scaling(data, metrics, {label: env["env_args"] for label, env in environments}),
        trials=[run for run in runs if run.setting],
        tuning_metrics=tuning_metrics,
        quick_args=quick_args,
    )


def _tuning(data: dict[str, Any], metrics: list[Metric]) -> tuple[list[int], list[Metric]]:
    if "tuning" not in data:
        return [], []
    table = get(data, "tuning", dict)
    with naming("tuning"):
        _check_keys(table, ("seeds", "metrics"))
        return _seeds(table), _metrics(table, [str(metrics[0])])


def _scaling(data: dict[str, Any], metrics: list[Metric], env_args: dict[str, Any]) -> Scaling | None:
    if "scaling" not in data:
        return None
    table = get(data, "scaling", dict)
    with naming("scaling"):
        _check_keys(table, ("argument", "metric", "reference"))
        metric = Metric.parse(get(table, "metric", str, str(metrics[0])))
        scaling = Scaling(get(table, "argument", str), metric, table.get("reference"))
        scaling.sizes(env_args)
        return scaling


def _environments(
    table: dict[str, Any], top: dict[str, Any], path: Path, earlier: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The label and settings of each point in an environment's grid."""
    with naming(f"environment {table.get('label', table.get('id', 'without an id'))!r}"):
        _check_keys(table, _ENVIRONMENT_KEYS)
        if (count := earlier + _count_points(table, "grid")) > MAX_ENVIRONMENTS:
            raise ValueError(f"{count:,} environments are more than the limit of {MAX_ENVIRONMENTS}")
        env_id, arguments, drawn = get(table, "id", str), dict(get(table, "args", dict, {})), []
        if "layout" in table:
            file = path.parent / get(table, "layout", str)
            drawn.append(("layout", read_layout(file, arguments.pop("symbols", None))))
        fixed = [*flatten(arguments), *drawn]
        budget, stop = get(top | table, "budget", dict), get(top | table, "stop", dict, {})
        _check_keys(budget, ("steps", "episodes"))
        _check_keys(stop, ("learnt", "states", "return_above"))
        fields = {"env_id": env_id, "budget": Budget(**budget), "stop": Stop(**stop)}
        fields["wrappers"] = list(map(_wrapper, get(table, "wrappers", list) if "wrappers" in table else ()))
        fields["frame_stack"] = table.get("frame_stack", 1)
        for text, items in _points(table, "grid"):
            yield labelled(_label(table, env_id), text), {**fields, "env_args": _arguments(fixed + items)}


def _wrapper(entry: Any) -> dict[str, Any]:
    table = entry if isinstance(entry, dict) else {"class": entry}
    with naming("wrappers"):
        _check_keys(table, ("class", "args"))
        return {"class": get(table, "class", str), "args": _arguments(flatten(get(table, "args", dict, {})))}


def _count_runs(table: dict[str, Any], top: dict[str, Any], tuning_seeds: list[int]) -> int:
    trials = _count_points(table, "tune") * len(tuning_seeds) if "tune" in table else 0
    return _count_points(table, "grid") * (len(get(top | table, "seeds", list)) + trials)


def _variants(table: dict[str, Any], top: dict[str, Any], tuning_seeds: list[int]) -> Iterator[_Variant]:
    name, fixed, seeds = get(table, "name", str), flatten(get(table, "args", dict, {})), _seeds(top | table)
    agent, settings = {"agent": name, "n_envs": (top | table).get("n_envs")}, []
    if "tune" in table:
        if not get(table, "tune", dict):
            raise ValueError("tune is empty")
        if not tuning_seeds:
            raise ValueError("tune needs seeds of its own, at the top: tuning = { seeds = [0, 1, 2] }")
        if shared := set(seeds) & set(tuning_seeds):
            raise ValueError(f"seed {min(shared)} is also a tuning seed, which would flatter the winner")
        settings = _points(table, "tune")
        check_distinct("tuned setting", (setting for setting, _ in settings))
    for point, (text, items) in enumerate(_points(table, "grid")):
        label = labelled(_label(table, name), text)
        yield _Variant(label, point, "", seeds, agent | {"agent_args": _arguments(fixed + items)})
        for setting, tuned in settings:
            fields = agent | {"agent_args": _arguments(overridden(fixed, tuned) + items)}
            yield _Variant(label, point, setting, tuning_seeds, fields)


def _axes(table: dict[str, Any], key: str) -> dict[str, list[Any]]:
    axes = flatten(get(table, key, dict, {}))
    check_distinct(f"{key} argument", (axis for axis, _ in axes))
    return {axis: get({axis: values}, axis, list) for axis, values in axes}


def _count_points(table: dict[str, Any], key: str) -> int:
    return math.prod(map(len, _axes(table, key).values()))


def _points(table: dict[str, Any], key: str) -> list[tuple[str, _Items]]:
    """Every combination of a table of lists, as text and as arguments."""
    axes, points = _axes(table, key), []
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        # An axis named "a,b" gives each of its values to both arguments.
        tied = [(part.strip(), value) for axis, value in point.items() for part in axis.split(",")]
        points.append((describe(point), tied))
    return points


def _arguments(items: _Items) -> dict[str, Any]:
    # TOML has no null.
    return nest((name, None if value in ("none", "None") else value) for name, value in items)


def _seeds(table: dict[str, Any]) -> list[int]:
    seeds = [check_integer("a seed", seed, 0, MAX_SEED) for seed in get(table, "seeds", list)]
    check_distinct("seed", seeds)
    return seeds


def _metrics(table: dict[str, Any], default: list[str]) -> list[Metric]:
    metrics = [Metric.parse(text) for text in get(table, "metrics", list, default)]
    check_distinct("metric", map(str, metrics))
    return metrics


def _label(table: dict[str, Any], default: str) -> str:
    label = get(table, "label", str, default)
    # Not isprintable(), which also refuses no-break spaces and the joiners of Persian and emoji.
    has_controls = any(unicodedata.category(character) in ("Cc", "Zl", "Zp") for character in label)
    if not label.strip() or has_controls or len(label) > MAX_LABEL_LENGTH:
        raise ValueError(f"a label must be one line of 1 to {MAX_LABEL_LENGTH} characters")
    return label


def _check_keys(table: dict[str, Any], valid: tuple[str, ...]) -> None:
    for key in table:
        if key in _KEYS and key not in valid and valid in (_ENVIRONMENT_KEYS, _AGENT_KEYS):
            raise ValueError(f"{key} belongs at the top of the file, above every [table]")
        check_choice("key", key, valid)
