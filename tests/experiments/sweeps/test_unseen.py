"""Nothing may train on these tasks, so they are only read and built."""

from dataclasses import replace

import pytest

from sb3_ext.experiments.runs.building import resolve
from sb3_ext.experiments.runs.environments import make_env
from sb3_ext.experiments.sweeps.experiment import load_experiment, shipped_experiments

UNSEEN = load_experiment("unseen")
TASKS = {run.environment: run.spec for run in UNSEEN.runs}
# The other tasks' packages are not in the test extra.
SHAPES = {
    "UnlockPickup": (20, 7, 7),
    "LavaCrossing": (20, 7, 7),
    "LavaGap": (20, 7, 7),
    "RedBlueDoors": (12, 6, 3),
}


def test_every_task_has_a_scale_and_nothing_is_tuned():
    assert len(TASKS) >= 10 and UNSEEN.scores.keys() == TASKS.keys()
    assert not UNSEEN.trials and min(run.spec.seed for run in UNSEEN.runs) >= 100


def test_no_other_experiment_has_one_of_its_tasks():
    def ids(name):
        return {run.spec.env_id.rpartition(":")[2] for run in load_experiment(name).runs}

    others = set().union(*map(ids, shipped_experiments().keys() - {"unseen"}))
    assert not ids("unseen") & others


def test_it_names_real_agents_and_arguments():
    specs = {run.agent: replace(run.spec, env_id="CartPole-v1") for run in UNSEEN.runs}
    assert all(resolve(spec).agent_args.items() >= spec.agent_args.items() for spec in specs.values())


@pytest.mark.parametrize("label", SHAPES)
def test_a_task_builds(label):
    with make_env(TASKS[label]) as env:
        observation, _ = env.reset(seed=0)
        assert observation in env.observation_space and observation.shape == SHAPES[label]
