"""Check an experiment's runs, give each its folder, and find out which still need training."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sb3_ext.experiments import folder as files
from sb3_ext.experiments.arguments import flatten
from sb3_ext.experiments.building import build_model, make_config, resolve
from sb3_ext.experiments.environments import make_env
from sb3_ext.experiments.experiment import Experiment, Run, naming
from sb3_ext.experiments.folder import slug
from sb3_ext.experiments.report import MANIFEST
from sb3_ext.experiments.spec import RunSpec, states_needed


@dataclass(frozen=True)
class Job:
    """A resolved run and its folder.

    :param state: ``new``, ``unfinished``, ``finished``, ``changed`` (the sweep last ran it with other
        settings, in another folder) or ``outdated`` (a default of the agent has changed since).
    """

    environment: str
    agent: str
    spec: RunSpec
    folder: Path
    state: str

    def __str__(self) -> str:
        return f"{self.agent} on {self.environment}, seed {self.spec.seed}"


def plan(experiment: Experiment, out: Path) -> list[Job]:
    """Build each agent once on each environment, so that every mistake shows before anything trains."""
    earlier = set()
    if (out / MANIFEST).exists():
        runs = files.read_json(out / MANIFEST)["runs"]
        earlier = {(r["environment"], r["agent"], r["seed"]) for r in runs if (out / r["folder"]).exists()}
    elif not files.is_vacant(out):
        raise ValueError(f"{out} holds something other than a sweep; choose another --out")
    jobs, settings = [], {}
    for run in experiment.runs:
        pair = (run.environment, run.agent)
        with naming(f"{run.agent} on {run.environment}"):
            spec = resolve(run.spec)
            if pair not in settings:
                settings[pair] = _try_out(spec, experiment)
        folder = out / run_folder(run, spec)
        if not (folder / files.CONFIG).exists():
            state = "changed" if (*pair, spec.seed) in earlier else "new"
        elif _defaults_differ(files.read_config(folder)["settings"], settings[pair]):
            state = "outdated"
        else:
            state = "finished" if (folder / files.SUMMARY).exists() else "unfinished"
        jobs.append(Job(*pair, spec, folder, state))
    return jobs


def run_folder(run: Run, resolved: RunSpec) -> Path:
    """A path that depends only on the run's own labels, settings and seed."""
    identity = json.dumps([run.environment, run.agent, asdict(resolved)], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
    return Path("runs", slug(run.environment), slug(run.agent), f"seed-{resolved.seed}-{digest}")


def _try_out(spec: RunSpec, experiment: Experiment) -> dict[str, Any]:
    with make_env(spec.env_id, spec.env_args) as env:
        config = make_config(spec, env, build_model(spec, env))
    for metric in experiment.metrics:
        if metric.name == "steps_to_states":
            states_needed(str(metric.argument), config["n_states"])
        if metric.name == "states_at_step" and spec.budget.spent(int(str(metric.argument)) - 1, 0):
            raise ValueError(f"{metric} lies beyond the budget of {spec.budget}")
    return config["settings"]


def _defaults_differ(saved: dict[str, Any], current: dict[str, Any]) -> bool:
    """An argument that only one of them has was added or removed by an upgrade, which changes no result."""
    old = dict(flatten(saved))
    return any(name != "seed" and old.get(name, value) != value for name, value in flatten(current))
