"""Check an experiment's runs, give each its folder, and find out which still need training."""

import hashlib
import json
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sb3_ext.experiments.reports.ledger import LEDGER
from sb3_ext.experiments.reports.metrics import RunData
from sb3_ext.experiments.runs import folder as files
from sb3_ext.experiments.runs.agents import first_release_switches
from sb3_ext.experiments.runs.arguments import flatten, labelled
from sb3_ext.experiments.runs.building import build_model, make_config, resolve
from sb3_ext.experiments.runs.environments import learning_clock, training_envs
from sb3_ext.experiments.runs.folder import MANIFEST, slug
from sb3_ext.experiments.runs.spec import RunSpec
from sb3_ext.experiments.sweeps.experiment import Experiment, Run
from sb3_ext.experiments.sweeps.toml_tables import naming
from sb3_ext.experiments.sweeps.tuning import Values, best_setting


@dataclass(frozen=True)
class Job:
    """A resolved run and its folder.

    :param state: ``new``, ``unfinished``, ``finished``, ``changed`` (the sweep last ran it with other
        settings, in another folder), ``outdated`` (a default of the agent or the user's own code
        has changed since, ``train --resume`` gave it another budget, or it is to be run again) or
        ``waiting`` (for tuning, until when its settings and folder mean nothing).
    :param setting: The values of its tuned arguments.
    :param settings: All of the agent's arguments here, with their defaults.
    """

    environment: str
    agent: str
    spec: RunSpec
    folder: Path
    state: str
    setting: str = ""
    settings: dict[str, Any] | None = None

    def __str__(self) -> str:
        return f"{labelled(self.agent, self.setting)} on {self.environment}, seed {self.spec.seed}"


@dataclass(frozen=True)
class Plan:
    """The tuning runs, and the runs that are reported."""

    trials: list[Job]
    runs: list[Job]

    @property
    def jobs(self) -> list[Job]:
        return [*self.trials, *self.runs]


class Planner:
    """Builds each agent once on each environment, so that every mistake shows before anything trains.

    :ivar unwanted: With ``rerun``, the folders of earlier runs that have yet to be set aside.
    """

    def __init__(self, experiment: Experiment, out: Path, rerun: bool = False) -> None:
        self.experiment, self.out = experiment, out
        self.unwanted = set(out.glob("runs/*/*/*")) if rerun else set()
        self._configs: dict[tuple[str, str, str], dict[str, Any]] = {}
        self._earlier: dict[tuple[Any, ...], Path] = {}
        if (out / MANIFEST).exists():
            manifest = files.read_json(out / MANIFEST)
            self._earlier = {
                (run["environment"], run["agent"], run.get("setting", ""), run["seed"]): out / run["folder"]
                for run in (*manifest["trials"], *manifest["runs"])
                if run["folder"] and (out / run["folder"]).exists()
            }
        elif not files.is_vacant(out, LEDGER):
            raise ValueError(f"{out} holds something other than a sweep; choose another --out")

    def plan(self, tuning_is_over: bool = False) -> Plan:
        """Where the sweep stands now.

        :param tuning_is_over: Whether a tuning run that has not finished has failed, and is not waited for.
        """
        trials, groups = [], defaultdict(list)
        for run in self.experiment.trials:
            trials.append(self._job(run, labelled(run.agent, run.setting)))
            groups[run.environment, run.agent].append((run, trials[-1]))
        winners = {pair: self._winner(group, tuning_is_over) for pair, group in groups.items()}
        runs = []
        for run in self.experiment.runs:
            pair = (run.environment, run.agent)
            if pair not in winners:
                runs.append(self._job(run, run.agent))
            elif winner := winners[pair]:
                runs.append(
                    self._job(replace(winner, spec=replace(winner.spec, seed=run.spec.seed)), run.agent)
                )
            else:
                runs.append(Job(*pair, run.spec, self.out, "waiting"))
        return Plan(trials, runs)

    def _job(self, run: Run, folder_label: str) -> Job:
        key = (run.environment, run.agent, run.setting)
        with naming(f"{labelled(run.agent, run.setting)} on {run.environment}"):
            spec = resolve(run.spec)
            if key not in self._configs:
                self._configs[key] = _try_out(spec, self.experiment, is_tuned=bool(run.setting))
        folder = self.out / run_folder(replace(run, agent=folder_label), spec)
        if not (folder / files.CONFIG).exists():
            state = "new" if self._earlier.get((*key, spec.seed), folder) == folder else "changed"
        elif folder in self.unwanted or _is_outdated(files.read_config(folder), spec, self._configs[key]):
            state = "outdated"
        else:
            state = "finished" if (folder / files.SUMMARY).exists() else "unfinished"
        return Job(
            run.environment, run.agent, spec, folder, state, run.setting, self._configs[key]["settings"]
        )

    def _winner(self, trials: list[tuple[Run, Job]], tuning_is_over: bool) -> Run | None:
        finished = [job.state == "finished" for _, job in trials]
        if not (any if tuning_is_over else all)(finished):
            return None
        metrics = self.experiment.tuning_metrics
        values: dict[str, list[Values]] = defaultdict(list)
        for run, job in trials:
            data = RunData(job.folder) if job.state == "finished" else None
            values[run.setting].append([metric.value(data) if data else "failed" for metric in metrics])
        with naming(trials[0][0].environment):
            best = best_setting(metrics, values)
        return next(run for run, _ in trials if run.setting == best)


def run_folder(run: Run, resolved: RunSpec) -> Path:
    """A path that depends only on the run's own labels, settings and seed."""
    # Runs from before these switches existed had them off, and keep their folders.
    off = ("two_values", False), ("bounded", False)
    arguments = {name: value for name, value in resolved.agent_args.items() if (name, value) not in off}
    specification = replace(resolved, agent_args=arguments).to_dict()
    identity = json.dumps([run.environment, run.agent, specification], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
    return Path("runs", slug(run.environment), slug(run.agent), f"seed-{resolved.seed}-{digest}")


def changed_defaults(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """An argument that only one of them has was added or removed by an upgrade, which changes no result.

    The exceptions are the switches that ask for the first release's agents.
    """
    old = first_release_switches(saved) | dict(flatten(saved))
    return [
        name
        for name, value in flatten(current)
        if name != "seed" and _named(old.get(name, value)) != _named(value)
    ]


def _named(value: Any) -> Any:
    """One of our classes goes by its name alone, so that moving it retrains nothing."""
    return value.partition(":")[2] if isinstance(value, str) and re.match(r"sb3_ext[\w.]*:", value) else value


def _is_outdated(saved: dict[str, Any], spec: RunSpec, current: dict[str, Any]) -> bool:
    has_other_budget = saved["run"]["budget"] != vars(spec.budget)
    has_other_code = saved.get("modules", current["modules"]) != current["modules"]
    return (
        has_other_budget or has_other_code or bool(changed_defaults(saved["settings"], current["settings"]))
    )


def _try_out(spec: RunSpec, experiment: Experiment, is_tuned: bool) -> dict[str, Any]:
    with training_envs(spec) as (env, envs):
        config = make_config(spec, env, build_model(spec, env, envs))
    # A table can say n/a, but a winner or an exponent needs numbers.
    needed = [*experiment.tuning_metrics] if is_tuned else []
    needed += [experiment.scaling.metric] if experiment.scaling else []
    if any(metric.name == "time_to_learn" for metric in needed) and not learning_clock(env):
        raise ValueError("only DeepSea has a time_to_learn; give tuning and scaling another metric")
    for metric in needed:
        if metric.kind.is_greedy and not spec.eval_episodes:
            raise ValueError(f"{metric} needs eval_episodes of at least 1")
    for metric in (*experiment.metrics, *needed):
        metric.check(spec, config["n_states"])
    return config
