"""Check an experiment's runs, give each its folder, and find out which still need training."""

import hashlib
import json
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sb3_ext.experiments.reports.metrics import HELD_OUT, RunData, check_evaluated
from sb3_ext.experiments.runs import folder as files
from sb3_ext.experiments.runs.arguments import flatten, labelled
from sb3_ext.experiments.runs.building import PACKAGE, build_model, make_config, resolve
from sb3_ext.experiments.runs.environments import learning_clock, training_envs
from sb3_ext.experiments.runs.folder import MANIFEST, slug
from sb3_ext.experiments.runs.spec import RunSpec
from sb3_ext.experiments.sweeps.experiment import Experiment, Run
from sb3_ext.experiments.sweeps.stored import Names, StoredRun, read_stored
from sb3_ext.experiments.sweeps.toml_tables import naming
from sb3_ext.experiments.sweeps.tuning import Values, best_setting, best_shared_setting, check_units


@dataclass(frozen=True)
class Job:
    """A resolved run and its folder.

    :param state: ``new``, ``unfinished``, ``finished``, ``changed`` (the sweep last ran it with other
        settings, in another folder), ``outdated`` (a default of the agent or the user's own code
        has changed since, ``train --resume`` gave it another budget, or it is to be run again), ``stored``
        (the experiment's file of finished runs has it) or ``waiting`` (for tuning, until when its
        settings and folder mean nothing).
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

    @property
    def names(self) -> Names:
        return self.environment, self.agent, self.setting, self.spec.seed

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

    :param store: The file that will take the finished runs. If it is the experiment's own, it may be new.
    :ivar unwanted: With ``rerun``, the folders of earlier runs that have yet to be set aside.
    :ivar unused: The stored runs that have a planned one's names but cannot stand in for it, with the reason.
    """

    def __init__(
        self, experiment: Experiment, out: Path, rerun: bool = False, store: Path | None = None
    ) -> None:
        self.experiment, self.out = experiment, out
        self.unwanted = set(out.glob("runs/*/*/*")) if rerun else set()
        file = experiment.stored
        is_new = file and store and not store.exists() and store.resolve() == file.resolve()
        self.stored = read_stored(file) if file and not (rerun or is_new) else {}
        self.unused: dict[Names, str] = {}
        _check_experiment(experiment)
        self._configs: dict[tuple[str, str, str], dict[str, Any]] = {}
        self._earlier: dict[tuple[Any, ...], Path] = {}
        if (out / MANIFEST).exists():
            manifest = files.read_manifest(out)
            self._earlier = {
                (run["environment"], run["agent"], run["setting"], run["seed"]): out / run["folder"]
                for run in (*manifest["trials"], *manifest["runs"])
                if run["folder"] and (out / run["folder"]).exists()
            }
        elif not files.is_vacant(out):
            raise ValueError(f"{out} holds something other than a sweep; choose another --out")

    def plan(self, tuning_is_over: bool = False) -> Plan:
        """Where the sweep stands now.

        :param tuning_is_over: Whether a tuning run that has not finished has failed, and is not waited for.
        """
        trials, groups = [], defaultdict(list)
        for run in self.experiment.trials:
            trials.append(self._job(run, labelled(run.agent, run.setting)))
            groups[self._group(run)].append((run, trials[-1]))
        winners = {key: self._winner(group, tuning_is_over) for key, group in groups.items()}
        runs = []
        for run in self.experiment.runs:
            if (key := self._group(run)) not in winners:
                runs.append(self._job(run, run.agent))
                continue
            # Until there is a winner, the first setting shows whether the agent suits this environment.
            chosen = winners[key] or groups[key][0][0]
            spec = replace(run.spec, agent_args=chosen.spec.agent_args)
            tuned = replace(run, spec=spec, setting=chosen.setting)
            if winners[key]:
                runs.append(self._job(tuned, run.agent))
            else:
                self._resolved(tuned)
                runs.append(Job(run.environment, run.agent, run.spec, self.out, "waiting"))
        return Plan(trials, runs)

    def _group(self, run: Run) -> tuple[str, str]:
        """What the runs that have one winner share."""
        return "" if self.experiment.shares_tuning else run.environment, run.agent

    def _resolved(self, run: Run) -> tuple[RunSpec, dict[str, Any]]:
        """Its specification, and the ``config.json`` of a run that differs only in its seed."""
        key = (run.environment, run.agent, run.setting)
        with naming(f"{labelled(run.agent, run.setting)} on {run.environment}"):
            spec = resolve(run.spec)
            if spec.eval_env_args:
                spec.held_out()  # checked for every seed, since each has its own mapping_seed
            if key not in self._configs:
                self._configs[key] = _try_out(run, spec, self.experiment)
        return spec, self._configs[key]

    def _job(self, run: Run, folder_label: str) -> Job:
        spec, config = self._resolved(run)
        names = run.environment, run.agent, run.setting, spec.seed
        folder = self.out / run_folder(replace(run, agent=folder_label), spec)
        is_finished = (folder / files.SUMMARY).exists()
        is_unpacked = is_finished and "stored_in" in files.read_json(folder / files.SUMMARY)
        is_stored = (is_unpacked or not is_finished) and self._stands_in(names, spec, config)
        # One that was unpacked has no logs, so it serves only while the file still holds it.
        is_stale = is_unpacked and not (is_stored and StoredRun.of(names, folder) == self.stored[names])
        if not (folder / files.CONFIG).exists():
            state = "new" if self._earlier.get(names, folder) == folder else "changed"
        elif is_stale or folder in self.unwanted or _is_outdated(files.read_config(folder), spec, config):
            state = "outdated"
        else:
            state = "finished" if is_finished else "unfinished"
        state = "stored" if is_stored and state != "finished" else state
        return Job(run.environment, run.agent, spec, folder, state, run.setting, config["settings"])

    def _stands_in(self, names: Names, spec: RunSpec, current: dict[str, Any]) -> bool:
        if names not in self.stored:
            return False
        saved = self.stored[names].config
        if (version := saved["versions"].get(PACKAGE)) != current["versions"][PACKAGE]:
            self.unused[names] = f"are from version {version}, not {current['versions'][PACKAGE]}"
        elif saved["run"] != json.loads(json.dumps(spec.to_dict())) or _is_outdated(saved, spec, current):
            self.unused[names] = "have other settings or code"
        return names not in self.unused

    def _data(self, job: Job) -> RunData | None:
        if job.state == "stored":
            return self.stored[job.names].data(job.folder)
        return RunData(job.folder) if job.state == "finished" else None

    def _winner(self, trials: list[tuple[Run, Job]], tuning_is_over: bool) -> Run | None:
        found = [self._data(job) for _, job in trials]
        if not (any if tuning_is_over else all)(found):
            return None
        metrics = self.experiment.tuning_metrics
        values: dict[str, dict[str, list[Values]]] = defaultdict(lambda: defaultdict(list))
        for (run, _), data in zip(trials, found, strict=True):
            values[run.environment][run.setting].append(
                [m.value(data) if data else "failed" for m in metrics]
            )
        with naming(", ".join(values)):
            if self.experiment.shares_tuning:
                best = best_shared_setting(metrics, values, self.experiment.scores)
            else:
                best = best_setting(metrics, *values.values())
        return next(run for run, _ in trials if run.setting == best)


def run_folder(run: Run, resolved: RunSpec) -> Path:
    """A path that depends only on the run's own labels, settings and seed."""
    identity = json.dumps([run.environment, run.agent, resolved.to_dict()], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
    return Path("runs", slug(run.environment), slug(run.agent), f"seed-{resolved.seed}-{digest}")


def changed_defaults(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """The settings that differ. One that only one of them has counts, since it may have become a constant."""
    old, new = ({name: _named(value) for name, value in flatten(each)} for each in (saved, current))
    return [name for name in new | old if name != "seed" and old.get(name, ...) != new.get(name, ...)]


def _named(value: Any) -> Any:
    """One of our classes goes by its name alone, so that moving it retrains nothing."""
    return value.partition(":")[2] if isinstance(value, str) and re.match(r"sb3_ext[\w.]*:", value) else value


def _is_outdated(saved: dict[str, Any], spec: RunSpec, current: dict[str, Any]) -> bool:
    has_other_budget = saved["run"]["budget"] != vars(spec.budget)
    has_other_code = any(saved[key] != current[key] for key in ("modules", "revision"))
    has_other_settings = bool(changed_defaults(saved["settings"], current["settings"]))
    return has_other_budget or has_other_code or has_other_settings


def _check_experiment(experiment: Experiment) -> None:
    if experiment.shares_tuning and experiment.trials:
        tuned = {run.environment for run in experiment.trials}
        scores = {task: score for task, score in experiment.scores.items() if task in tuned}
        check_units(experiment.tuning_metrics[0], scores)
    if experiment.stored:
        metrics = [*experiment.metrics, *experiment.tuning_metrics]
        metrics += [each.metric for each in (experiment.scaling, *experiment.scores.values()) if each]
        wanted = [*(metric.name for metric in metrics if metric.kind.read), *experiment.curves]
        if lacking := [name for name in wanted if name not in ("greedy_area", "greedy_return")]:
            raise ValueError(
                f"stored runs have no logs, which {lacking[0]} needs; leave out one or the other"
            )


def _try_out(run: Run, spec: RunSpec, experiment: Experiment) -> dict[str, Any]:
    with training_envs(spec) as (env, envs):
        config = make_config(spec, env, build_model(spec, env, envs))
    # A table can say n/a, but a winner, an exponent or a score needs numbers.
    needed = [*experiment.tuning_metrics] if run.setting else []
    needed += [each.metric for each in (experiment.scaling, experiment.scores.get(run.environment)) if each]
    if "greedy_return" in experiment.curves:
        check_evaluated(spec)
    if any(metric.name == "time_to_learn" for metric in needed) and not learning_clock(env):
        raise ValueError("only DeepSea has a time_to_learn; give tuning, scaling and scores another metric")
    for metric in needed:
        if metric.kind.is_greedy and not spec.eval_episodes:
            raise ValueError(f"{metric} needs eval_episodes of at least 1")
        if metric.name in HELD_OUT.values() and not spec.eval_env_args:
            raise ValueError(f"{metric} needs eval_args on this environment")
    for metric in (*experiment.metrics, *needed):
        metric.check(spec, config["n_states"])
    return config
