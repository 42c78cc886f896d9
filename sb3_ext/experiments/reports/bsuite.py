"""bsuite's exploration scores (Osband et al. 2020), from the rows that its own logger would have written."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import pandas as pd

from gym_hardexplore.envs.deep_sea import is_logged_by_bsuite

# Each experiment's episodes, and how many settings it has in bsuite.
EPISODES = {"deep_sea": 10_000, "deep_sea_stochastic": 10_000, "cartpole_swingup": 1_000}
SETTINGS = {"deep_sea": 21, "deep_sea_stochastic": 21, "cartpole_swingup": 20}
FORGIVEN_EPISODES = 100
BEST_MEAN_RETURN, GOOD_RETURN = 700, 100


def experiment_of(env_id: str, env_args: dict[str, Any]) -> str:
    """The name of bsuite's experiment on this environment."""
    name = env_id.rpartition(":")[2]
    if name == "DeepSea-v0":
        return "deep_sea_stochastic" if env_args.get("stochastic") else "deep_sea"
    if name != "CartPoleSwingUp-v0":
        raise ValueError(f"only DeepSea-v0 and CartPoleSwingUp-v0 have a bsuite_score, not {env_id}")
    return "cartpole_swingup"


def _setting_number(name: str, arguments: dict[str, Any]) -> float:
    """Its place in bsuite's sweep, which is a whole number for bsuite's own settings."""
    if name == "cartpole_swingup":
        return round(20 * arguments.get("height_threshold", 0.5), 6)
    return (arguments.get("size", 10) - 10) / 2


def is_official(spec: dict[str, Any]) -> bool:
    """Whether a run has one of bsuite's own sizes or heights, and its budget."""
    name = experiment_of(spec["env_id"], spec["env_args"])
    has_its_budget = spec["budget"] == {"steps": None, "episodes": EPISODES[name]}
    return has_its_budget and _setting_number(name, spec["env_args"]) in range(SETTINGS[name])


def bsuite_log(spec: dict[str, Any], episodes: pd.DataFrame) -> pd.DataFrame:
    """A run's episodes, with the rows and columns that bsuite's analysis reads."""
    arguments = spec["env_args"]
    name = experiment_of(spec["env_id"], arguments)
    log = episodes[["episode", "step"]].astype(int).rename(columns={"step": "steps"})
    log["total_return"] = episodes["return"].cumsum()
    if name == "cartpole_swingup":
        log["height_threshold"] = arguments.get("height_threshold", 0.5)
        log["best_episode"] = episodes["return"].cummax().clip(lower=0)
    elif "bad" not in episodes:
        raise ValueError("this run did not record its bad episodes, so bsuite_score needs --rerun")
    else:
        log["size"] = arguments.get("size", 10)
        log["total_bad_episodes"] = episodes["bad"].cumsum()
    log = log.assign(bsuite_env=name, bsuite_id=f"{name}/{_setting_number(name, arguments):g}")
    return log[log["episode"].map(is_logged_by_bsuite).astype(bool) & (log["episode"] <= EPISODES[name])]


def bsuite_score(log: pd.DataFrame) -> float:
    """One setting's share of its experiment's score, from 0 to 1."""
    if log.empty:
        return 0.0
    last = log.iloc[-1]
    if last["bsuite_env"] == "cartpole_swingup":
        earned = min(max(last["total_return"] / last["episode"] / BEST_MEAN_RETURN, 0), 1)
        return float(earned + (last["best_episode"] > GOOD_RETURN)) / 2
    threshold, earliest = (0.9, 1) if last["bsuite_env"] == "deep_sea" else (0.8, 100)
    beats_dithering = log["episode"].between(earliest, 2.0 ** last["size"] + FORGIVEN_EPISODES - 1)
    return float((beats_dithering & (log["total_bad_episodes"] / log["episode"] < threshold)).any())


def score_table(runs: Sequence[tuple[str, str, str, float | str]]) -> list[list[str]]:
    """Each agent's mean in each experiment, and the mean of those three. A run that failed scores 0.

    :param runs: each one's agent, experiment, environment and score
    """
    values: dict[str, dict[str, list[float | str]]] = defaultdict(lambda: defaultdict(list))
    settings = defaultdict(set)
    for agent, name, environment, score in runs:
        values[agent][name].append(0.0 if score == "failed" else score)
        settings[name].add(environment)

    def mean(scores: Sequence[Any]) -> float | str:
        words = [score for score in scores if isinstance(score, str)]
        return words[0] if words else fmean(scores) if scores else "not run"

    table = [
        ["Agent", *(f"{name} ({len(settings[name])} of {n})" for name, n in SETTINGS.items()), "Exploration"]
    ]
    for agent, own in values.items():
        means = [mean(own[name]) for name in SETTINGS]
        table.append([agent, *(m if isinstance(m, str) else f"{m:.3f}" for m in [*means, mean(means)])])
    return table
