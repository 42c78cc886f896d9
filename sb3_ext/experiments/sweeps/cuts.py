"""Smaller forms of an experiment: fewer seeds, steps, agents or environments, and the quick form."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from gym_hardexplore.checks import argument_names, check_choice
from sb3_ext.experiments.reports.metrics import STEP, Metric
from sb3_ext.experiments.runs.agents import agent_class, under_dqn
from sb3_ext.experiments.runs.arguments import flatten, nest, overridden
from sb3_ext.experiments.runs.spec import MAX_STEPS, Budget
from sb3_ext.experiments.sweeps.experiment import Experiment, Run

QUICK_STEPS = 120  # a little over one episode of the chain
QUICK_WARM_UP = 100


def only(experiment: Experiment, labels: Sequence[str], added: Sequence[str] = ()) -> Experiment:
    """Keep the environments and the agents with these labels. Where none of a kind is named, keep all.

    A label without its point in a grid stands for every point.

    :param added: Agents that are kept whether they are named or not.
    """
    environments = dict.fromkeys(run.environment for run in experiment.runs)
    agents = dict.fromkeys(run.agent for run in experiment.runs)
    meant: dict[str, list[str]] = defaultdict(list)
    for label in environments | agents:
        meant[label.partition(" (")[0]].append(label)
    meant |= {label: [label] for label in environments | agents}
    named = {each for label in labels for each in meant[check_choice("label", label, meant)]}
    kept_environments, kept_agents = (named & set(known) or set(known) for known in (environments, agents))
    kept_agents |= {each for each in agents for label in added if f"{each} (".startswith(f"{label} (")}

    def is_kept(run: Run) -> bool:
        decides_for_all = run.setting and experiment.shares_tuning
        return run.agent in kept_agents and bool(decides_for_all or run.environment in kept_environments)

    def kept(runs: list[Run]) -> Iterable[Run]:
        chosen = filter(is_kept, runs)
        # A named point of a grid counts as its first, so that the quick form keeps it.
        return (replace(run, point=0) if run.agent in labels else run for run in chosen)

    return _mapped(experiment, kept)


def without_tuning(experiment: Experiment) -> Experiment:
    """Run each tuned agent with its ``args`` alone."""
    if not experiment.trials:
        return experiment
    return _noting(replace(experiment, trials=[]), "not tuned")


def with_seeds(experiment: Experiment, count: int) -> Experiment:
    """Keep each agent's first seeds, and as many tuning seeds."""
    cut = _first_seeds(experiment, count)
    return cut if cut.trials == experiment.trials else _noting(cut, f"tuned on {count} of its seeds")


def with_limit(experiment: Experiment, limit: Budget) -> Experiment:
    """End each run by ``limit``. Schedules still span the file's budget, so it starts as a full run."""
    cut = _mapped(experiment, lambda runs: (replace(run, spec=run.spec.cut(limit)) for run in runs))
    return experiment if cut == experiment else _noting(_measuring_by(cut, limit.steps), f"cut at {limit}")


def quick(experiment: Experiment) -> Experiment:
    """A form that takes every agent through training, tuning and plotting in seconds, and proves nothing."""

    def shrunk(runs: list[Run]) -> Iterable[Run]:
        runs = [run for run in runs if run.point == 0]
        # A scaling plot needs two sizes, and tuning needs two settings.
        chosen = [run for run in runs if run.environment in experiment.quick_environments]
        count = 2 if experiment.scaling else 1
        runs = chosen or _first(runs, count, lambda r: r.spec.env_id, lambda r: r.environment)
        runs = _first(runs, 2, lambda r: (r.environment, r.agent), lambda r: r.setting)
        return (_quick_run(run, experiment.quick_args.get(run.agent, {})) for run in runs)

    small = _measuring_by(_mapped(_first_seeds(experiment, 1), shrunk), QUICK_STEPS)
    return _noting(replace(small, name=f"{experiment.name}-quick", stored=None), "quick form, not a result")


def _quick_run(run: Run, overrides: dict[str, Any]) -> Run:
    spec, arguments = run.spec, dict(run.spec.agent_args)
    if "learning_starts" in argument_names(agent_class(under_dqn(spec).agent)):
        arguments["learning_starts"] = QUICK_WARM_UP
    items = overridden(flatten(arguments), flatten(overrides))
    budget, seed = Budget(steps=QUICK_STEPS), 1 if run.setting else 0
    if seed == spec.eval_env_args.get("mapping_seed"):
        seed += 2  # or it would train on the held-out level
    if spec.eval_every:
        spec = replace(spec, eval_every=QUICK_STEPS, curve_episodes=1)
    spec = replace(spec, budget=budget, full_budget=None)
    return replace(run, spec=replace(spec, seed=seed, agent_args=nest(items), eval_episodes=1))


def _mapped(experiment: Experiment, change: Callable[[list[Run]], Iterable[Run]]) -> Experiment:
    return replace(experiment, runs=list(change(experiment.runs)), trials=list(change(experiment.trials)))


def _first_seeds(experiment: Experiment, count: int) -> Experiment:
    return _mapped(
        experiment,
        lambda runs: _first(
            runs, count, lambda r: (r.environment, r.agent, r.setting), lambda r: r.spec.seed
        ),
    )


def _first(
    runs: list[Run], count: int, group: Callable[[Run], Hashable], key: Callable[[Run], Hashable]
) -> list[Run]:
    """In each group, the runs whose key is among its first ``count`` different ones."""
    ranks: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)
    return [run for run in runs if (seen := ranks[group(run)]).setdefault(key(run), len(seen)) < count]


def _measuring_by(experiment: Experiment, steps: int | None) -> Experiment:
    """Move ``states_at_step`` back to the last step, so that its column says what it holds."""

    def moved(metric: Metric) -> Metric:
        if metric.kind.argument is not STEP:
            return metric
        return replace(metric, argument=str(min(int(str(metric.argument)), steps or MAX_STEPS)))

    scaling = experiment.scaling
    return replace(
        experiment,
        metrics=list(dict.fromkeys(map(moved, experiment.metrics))),
        tuning_metrics=list(dict.fromkeys(map(moved, experiment.tuning_metrics))),
        scores={task: replace(own, metric=moved(own.metric)) for task, own in experiment.scores.items()},
        scaling=scaling and replace(scaling, metric=moved(scaling.metric)),
    )


def _noting(experiment: Experiment, note: str) -> Experiment:
    look = experiment.look
    look = replace(look, title=f"{look.title} ({note})") if look.title else look
    return replace(experiment, title=f"{experiment.title} ({note})", look=look)
