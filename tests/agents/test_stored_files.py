"""What each format's release stored still opens whole. Never remake these files."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from gym_hardexplore import make
from sb3_ext import IntrinsicRewardWrapper, make_agent
from sb3_ext.agents.policies import MlpPolicy
from sb3_ext.agents.registry import AGENTS

FOLDERS = sorted((Path(__file__).parents[1] / "fixtures").glob("format-*"))
EXPECTED = {folder: json.loads((folder / "expected.json").read_text()) for folder in FOLDERS}
MODELS = [pytest.param(f, name, id=f"{f.name}-{name}") for f in FOLDERS for name in EXPECTED[f]["models"]]
STATEFUL = [
    pytest.param(path.parent, path.stem, id=f"{path.parent.name}-{path.stem}")
    for path in sorted(FOLDERS[0].parent.glob("stateful-*/*.zip"))
]
each_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


@pytest.mark.parametrize(("folder", "name"), MODELS)
def test_a_model_acts_as_it_did_and_trains_on(folder, name, tmp_path):
    (path,) = folder.glob(f"{name}-observations.np?")
    expected = EXPECTED[folder]["models"][name]
    observations = dict(np.load(path)) if path.suffix == ".npz" else np.load(path)
    kind, env = AGENTS[expected["agent"]].load_class(), gym.make(expected["env"], **expected["args"])
    model = kind.load(folder / f"{name}.zip", env, device="cpu")
    assert model.predict(observations, deterministic=True)[0].tolist() == expected["actions"]
    if "best_values" in expected:
        scale, outputs = (
            model.reward_scale,
            model.q_net(th.tensor(observations)).numpy(force=True),
        )
        values = outputs.max(1) * (scale.unit or 1) + scale.offset
        np.testing.assert_allclose(values, expected["best_values"], rtol=1e-4, atol=1e-4)
    if "q_values" in expected:
        np.testing.assert_allclose(
            model.q_values(observations)[0], expected["q_values"], rtol=1e-4, atol=1e-4
        )
    for method in {"novelty_values", "bonus_values"} & expected.keys():
        np.testing.assert_allclose(getattr(model, method)(observations[0]), expected[method], atol=1e-4)
    if "buffer" in expected:
        model.load_replay_buffer(folder / f"{name}-buffer.pkl")
        for field, total in expected["buffer"].items():
            assert getattr(model.replay_buffer, field)[: expected["steps"]].sum() == pytest.approx(total)
    before = model.policy.parameters_to_vector()
    model.learn(20, reset_num_timesteps=False).save(tmp_path / "again")
    assert model.num_timesteps > expected["steps"] and (model.policy.parameters_to_vector() != before).any()
    assert kind.load(tmp_path / "again").settings() == model.settings()


@pytest.mark.parametrize(("folder", "name"), STATEFUL)
def test_a_model_given_its_state_acts_as_it_did_and_trains_on(folder, name, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())[name]
    kind, env = AGENTS[expected["agent"]].load_class(), make(expected["env"], **expected["args"])
    (observations,) = np.load(folder / f"{name}-observations.npz").values()
    kind.load(folder / f"{name}.zip", device="cpu").save(tmp_path / "again")
    model, state, actions = kind.load(tmp_path / "again", env, device="cpu"), None, []
    for observation in observations:
        action, state = model.predict(observation, state, deterministic=True)
        actions.append(action.tolist())
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-3)
    np.testing.assert_allclose(model.q_values(observations[0]), expected["q_values"], rtol=1e-4, atol=1e-4)
    if "bonus_values" in expected:
        np.testing.assert_allclose(model.bonus_values(observations[0]), expected["bonus_values"], atol=1e-4)
    if (buffer := folder / f"{name}-buffer.pkl").exists():
        model.load_replay_buffer(buffer)
    before = model.policy.parameters_to_vector()
    assert (model.learn(20, reset_num_timesteps=False).policy.parameters_to_vector() != before).any()


def test_a_memory_from_between_releases_is_named():
    with pytest.raises(ValueError, match="format 6, which no release wrote"):
        AGENTS["dqn"].load_class().load(FOLDERS[0].parent / "unreleased-memory.zip")


@pytest.mark.parametrize(("name", "settings"), [("approx-rnd", {}), ("bsp", {"n_members": 3})])
def test_a_new_model_takes_the_parameters_of_a_format_2_file(name, settings):
    folder = FOLDERS[0]
    expected, observations = EXPECTED[folder]["models"][name], np.load(folder / f"{name}-observations.npy")
    env = gym.make(expected["env"], **expected["args"])
    model = make_agent(name, env, policy_kwargs={"net_arch": [8, 8]}, **settings)
    model.set_parameters(folder / f"{name}.zip")
    assert model.predict(observations, deterministic=True)[0].tolist() == expected["actions"]


@each_format
def test_a_policy_saved_alone(folder):
    policy, observations = (
        MlpPolicy.load(folder / "bsp-policy.pt"),
        np.load(folder / "bsp-smoothed-observations.npy"),
    )
    actions = policy.predict(observations, deterministic=True)[0]
    assert actions.tolist() == EXPECTED[folder]["models"]["bsp-smoothed"]["actions"]


@each_format
def test_a_wrapper(folder):
    env = IntrinsicRewardWrapper.load(
        folder / "wrapper.zip", make_vec_env("DeepSea-v0", 2, env_kwargs={"size": 4})
    )
    np.testing.assert_allclose(env.bonus_values(env.reset()), EXPECTED[folder]["wrapper"], rtol=1e-4)
    assert (env.coef, env.centre_bonus) == (0.2, folder.name != "format-2")


@each_format
def test_a_run_folder_is_evaluated_and_extended(folder, hardexplore):
    shutil.copytree(folder / "run", "run")
    summary = json.loads(Path("run/summary.json").read_text())
    assert f"{summary['greedy_return']:g}" in hardexplore("eval run").out
    assert hardexplore("train --resume run --steps 120").status == 0
    assert json.loads(Path("run/summary.json").read_text())["steps"] == 120
