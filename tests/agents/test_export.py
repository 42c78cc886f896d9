"""An exported policy takes the actions that predict does, step after step."""

import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from gym_hardexplore import make
from sb3_ext import BonusDQN


class Lamps(gym.Env):
    """Two of three lamps are lit, and only those may be chosen."""

    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(3), place=spaces.Discrete(2))
    action_space = spaces.Discrete(3)

    def show(self):
        return {"action_mask": np.int8(np.arange(3) != self.np_random.integers(3)), "place": self.steps % 2}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        self.steps += 1
        return self.show(), float(action), False, self.steps == 12, {}


def dials():
    space = spaces.MultiDiscrete([40, 30])
    return gym.wrappers.TransformAction(make("RandomisedChain-v0", length=4), lambda a: a.sum() % 2, space)


def levers():
    env, space = make("Pendulum-v1", max_episode_steps=15), spaces.Box(-1, 2, (3,))
    return gym.wrappers.TransformAction(env, lambda a: a.mean(keepdims=True), space)


CURIOUS = 4
TASKS = {
    "chain": lambda: make("RandomisedChain-v0", length=4),
    "noisy maze": lambda: make("RandomMaze-v0", noise=0.02, max_episode_steps=15),
    "pendulum": lambda: make("Pendulum-v1", max_episode_steps=15),
    "pixels": lambda: make("KeyDoor-v0", size=6, obs_type="pixels", max_episode_steps=15),
    "mission": lambda: make("BabyAI-GoToObj-v0", max_episode_steps=15),
    "masks": Lamps,
    "dials": dials,
    "levers": levers,
}


def trained(small, task, agent="approx-rnd", choice=3, **settings):
    """Its values differ between actions and estimates, and it follows the candidate with this number."""
    model = small(agent, TASKS[task](), learning_starts=70, **settings).learn(72)
    with th.no_grad():
        for parameter in model.q_net.trained_parameters():
            parameter.add_(0.05 * th.randn_like(parameter))
        for parameter in model.policy.novelty_net.trained_parameters() if choice == CURIOUS else ():
            parameter.add_(0.2 * th.randn_like(parameter))
        if model.q_net.hurried is not None:  # or one action might always be the best
            seen = model.loop.experience.recent_observations().inputs
            model.q_net.hurried.bias -= model.q_net.estimates(seen)[:, 1].mean(0)
    model.evidence.load_state_dict(model.evidence.state_dict() | {"assumed": choice, "n_rounds": 0})
    model.evidence._without_state = model.evidence.choice()._replace(avoids_repeats=False, is_curious=False)
    return model


def assert_acts_as_predict(model, make_env, run, state):
    env, carried, starts, taken = (
        model._wrap_env(make_vec_env(make_env, 2, seed=0)),
        None,
        np.ones(2, bool),
        set(),
    )
    observations = env.reset()
    for _ in range(35):
        expected, carried = model.predict(observations, carried, starts, deterministic=True)
        actions, state = run(model.policy.obs_to_tensor(observations)[0], state * th.tensor(~starts)[:, None])
        np.testing.assert_allclose(actions, expected, atol=1e-3)  # a flat curve's peak magnifies rounding
        observations, _, starts, _ = env.step(expected)
        taken.add(expected.tobytes())
    return len(taken)


@pytest.mark.parametrize(("memory", "choice"), [(False, 3), (True, 3), (False, CURIOUS)])
@pytest.mark.parametrize("task", TASKS)
def test_the_module_is_predict(task, memory, choice, small):
    model = trained(small, task, choice=choice, memory=memory, repeat_penalty=0.3)
    whole = model.export_policy()
    assert assert_acts_as_predict(model, TASKS[task], whole, whole.initial_state(2)) > 1


@pytest.mark.parametrize("agent", ["bsp", "approx-rnd-action"])
def test_other_agents_too_and_no_state_where_none_is_needed(agent, small):
    for memory in (False, True):
        model = trained(small, "pendulum", agent, choice=0, memory=memory)
        whole = model.export_policy()
        assert_acts_as_predict(model, TASKS["pendulum"], whole, whole.initial_state(2))
        assert bool(whole.state_size) == memory


def test_a_fixed_summary_too():
    model = BonusDQN.load(Path(__file__).parents[1] / "fixtures/stateful-4/memory.zip")
    whole = model.export_policy()
    assert assert_acts_as_predict(model, lambda: gym.make("CartPole-v1"), whole, whole.initial_state(2)) > 1


@pytest.mark.parametrize(("task", "memory"), [("pixels", True), ("masks", False)])
def test_torch_export_and_onnx_keep_that(task, memory, small, tmp_path):
    model = trained(small, task, choice=3 if memory else CURIOUS, memory=memory, repeat_penalty=0.3)
    whole, env = model.export_policy(), model._wrap_env(make_vec_env(TASKS[task], 2))
    example = model.policy.obs_to_tensor(env.reset())[0], whole.initial_state(2)
    program = th.export.export(whole, example)
    assert assert_acts_as_predict(model, TASKS[task], program.module(), example[1]) > 1

    th.onnx.export(program, f=tmp_path / "policy.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    def run(observations, state):
        given = [*(observations.values() if isinstance(observations, dict) else [observations]), state]
        feed = {each.name: part.numpy() for each, part in zip(session.get_inputs(), given, strict=True)}
        return map(th.from_numpy, session.run(None, feed))

    assert assert_acts_as_predict(model, TASKS[task], run, example[1]) > 1


def test_an_export_can_move_to_another_device(small):
    whole = trained(small, "noisy maze", repeat_penalty=0.3).export_policy().to("meta")
    observations = th.zeros(1, *whole.network.observation_space.shape, device="meta")
    assert whole.noise and whole(observations, whole.initial_state())[1].is_meta


def test_a_policy_by_itself_refuses_another_state(small):
    model = trained(small, "pendulum", memory=True)
    with pytest.raises(ValueError, match="what predict last returned for these 1 envs"):
        copy.deepcopy(model.policy).predict(np.zeros(3), model.predict(np.zeros(3))[1])
