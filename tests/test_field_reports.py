"""Faults that users of similar packages reported, where no one part's own tests cover them."""

import inspect
import json
from importlib.metadata import packages_distributions, requires

import gymnasium as gym
import numpy as np
import pytest
from packaging.requirements import Requirement
from stable_baselines3.common.env_util import make_vec_env
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gym_hardexplore import ENVIRONMENTS
from sb3_ext import RNDDQN, ApproxRNDDQN, BootstrappedDQN, IntrinsicRewardWrapper, make_agent
from sb3_ext.cli import main
from sb3_ext.values.learners import CompiledLearner


def train_from_the_command_line(folder, agent, *flags):
    """The settings that the run recorded."""
    short = ["--steps", "1", "--eval-episodes", "1", "--out", str(folder)]
    assert main(["train", agent, "CartPole-v1", *short, *flags]) == 0
    return json.loads((folder / "config.json").read_text("utf-8"))["settings"]


def test_one_distribution_provides_pygame_and_gymnasiums_extra_asks_for_the_same():
    assert packages_distributions()["pygame"] == ["pygame-ce"]
    for distribution, extra in [("gym-hardexplore", ""), ("gymnasium", "classic-control")]:
        requirements = map(Requirement, requires(distribution))
        needed = {r.name for r in requirements if not r.marker or r.marker.evaluate({"extra": extra})}
        assert {name for name in needed if "pygame" in name} == {"pygame-ce"}


@pytest.mark.parametrize("env_id", ENVIRONMENTS)
def test_a_seed_gives_the_same_trajectory_through_the_wrapper(env_id):
    def trajectory(env):
        env.seed(7)
        return [env.reset(), *(env.step(np.array([action, 1]))[0] for action in [1, 0, 0, 1] * 3)]

    wrapped = IntrinsicRewardWrapper(make_vec_env(env_id, 2), "count", learning_starts=0)
    np.testing.assert_array_equal(trajectory(wrapped), trajectory(make_vec_env(env_id, 2)))


def test_rnds_input_statistics_run_over_time_as_well_as_over_envs():
    env = IntrinsicRewardWrapper(
        make_vec_env("CartPole-v1", 3, seed=0), learning_starts=0, bonus_kwargs={"update_every": 3}
    )
    rows = np.concatenate([env.reset(), *(env.step(np.array([0, 1, 1]))[0] for _ in range(5))])
    np.testing.assert_allclose(env.bonus.input_moments.mean, rows.mean(0), atol=1e-6)
    np.testing.assert_allclose(env.bonus.input_moments.std, rows.std(0), rtol=1e-4)


@pytest.mark.parametrize(
    ("agent", "kind"), [("approx-rnd", ApproxRNDDQN), ("rnd", RNDDQN), ("bsp", BootstrappedDQN)]
)
def test_the_runners_defaults_are_the_constructors(agent, kind, tmp_path):
    settings = kind("MlpPolicy", gym.make("CartPole-v1"), seed=0).settings()
    assert train_from_the_command_line(tmp_path, agent) == settings


def test_an_ensembles_coefficients_reach_its_parts_from_the_command_line(tmp_path):
    values = {"prior_scale": 2.5, "prior_l2": 0.125, "mask_prob": 0.75, "reward_noise": 0.25}
    train_from_the_command_line(tmp_path, "bsp", *(f"--agent-arg={k}={v}" for k, v in values.items()))
    model = BootstrappedDQN.load(tmp_path / "model")
    buffer = model.replay_buffer
    used = model.policy.ensemble_net.prior_scale, model.config.prior_l2, buffer.mask_prob, buffer.reward_noise
    assert used == tuple(values.values())


SHORT = {"learning_starts": 10, "train_freq": 1, "batch_size": 4}


@pytest.mark.skipif("dtype" not in inspect.signature(gym.spaces.Discrete).parameters, reason="too old")
@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
@pytest.mark.parametrize(
    ("agent", "settings"),
    [("approx-rnd", SHORT), ("icm", SHORT), ("ppo", {"n_steps": 10, "batch_size": 10}), ("ucb", {})],
)
def test_actions_have_their_spaces_type(agent, settings, dtype):
    space, sent = gym.spaces.Discrete(2, dtype=dtype), []
    env = gym.wrappers.TransformAction(gym.make("CartPole-v1"), lambda a: sent.append(a) or int(a), space)
    sent.append(make_agent(agent, env, **settings).learn(20).predict(env.reset()[0])[0])
    assert len(sent) == 21 and all(action in space for action in sent)


@pytest.mark.parametrize(
    "register",
    [register_optimizer_step_pre_hook, register_optimizer_step_post_hook, register_module_forward_hook],
)
def test_a_hook_on_all_optimisers_or_modules_is_called_while_it_lasts(register):
    model, called = make_agent("bsp", "CartPole-v1", n_members=2, **SHORT), []
    with register(lambda part, *_: called.append(part)):
        model.learn(20)
    assert (
        max(map(called.count, [model.policy.ensemble_optimizer, model.policy.ensemble_net.q_net[0]]))
        >= model._n_updates
        == 10
    )
    assert type(model.learn(1).loop.main.learner) is CompiledLearner
