import json

import pytest

from sb3_ext.experiments.ray_backend import task_resources
from sb3_ext.experiments.spec import Budget, RunSpec
from sb3_ext.experiments.training import train_run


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
