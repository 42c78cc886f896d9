import json
import os
import sys
from unittest import mock

import pytest

from sb3_ext.experiments.runs.spec import Budget, RunSpec
from sb3_ext.experiments.runs.training import train_run
from sb3_ext.experiments.sweeps.planning import Job
from sb3_ext.experiments.sweeps.ray_backend import _train_all, task_resources
from sb3_ext.experiments.sweeps.sweep import Driver


def test_a_flat_network_stays_on_the_cpu_beside_a_gpu_and_the_folder_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.manual_seed_all", lambda seed: None)
    train_run(tmp_path, RunSpec("approx-rnd", "CartPole-v1", budget=Budget(5), eval_episodes=1))
    assert json.loads((tmp_path / "config.json").read_text())["device"] == "cpu"


@pytest.mark.parametrize(("device", "gpus"), [("auto", 0), ("cpu", 0), ("cuda", 1), ("cuda:0", 1)])
def test_a_ray_task_sees_a_gpu_only_if_it_asks(device, gpus):
    resources = task_resources(RunSpec("dqn", "CartPole-v1", agent_args={"device": device}))
    hidden = resources.get("runtime_env") == {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}
    assert (resources["num_gpus"], hidden) == (gpus, not gpus)


def test_a_task_that_ray_kills_for_memory_is_tried_three_times_in_all(tmp_path, monkeypatch):
    """Ray itself would retry it for ever, unless its own retries are off."""
    errors, ray = pytest.importorskip("ray.exceptions"), mock.Mock()
    ray.exceptions, ray.cluster_resources = errors, lambda: {"CPU": 1}
    ray.wait, ray.get.side_effect = lambda running, timeout: [running], errors.OutOfMemoryError("killed")
    monkeypatch.setitem(sys.modules, "ray", ray)
    job = Job("a", "b", RunSpec("dqn", "CartPole-v1"), tmp_path, "new")
    (outcome,) = _train_all([job], Driver(os.getpid(), tmp_path / "pause"), 1)
    assert (outcome.error, ray.get.call_count) == ("OutOfMemoryError: killed", 3)
    assert ray.remote.call_args.kwargs["max_retries"] == 0
