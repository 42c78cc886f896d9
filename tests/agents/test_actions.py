"""Factored actions and masks, under every DQN agent."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_ext import make_agent
from sb3_ext.networks.actions import ActionLayout

SPACES = {
    "start": spaces.Discrete(3, start=-1),
    "few dials": spaces.MultiDiscrete([[2, 3], [2, 2]], start=[[1, 0], [0, -4]]),
    "many dials": spaces.MultiDiscrete([5, 4, 6]),
    "switches": spaces.MultiBinary(7),
    "one lever": spaces.Box(-2, 4, (1,)),
    "counts": spaces.Box(np.array([0, -100]), np.array([4, 100]), dtype=np.int64),
    "many levers": spaces.Box(
        np.float64([[0, -1], [5, 2], [0, 0]]), np.float64([[1, 1], [5, 3], [9, 9]]), dtype=float
    ),
}
LAYERS = {"compiled": {"net_arch": [8]}, "autograd": {"net_arch": [8], "activation_fn": th.nn.Tanh}}


class Strict(gym.Env):
    """Four states in a ring. It refuses an action that is outside its space or its mask."""

    observation_space = spaces.Box(0, 1, (4,))

    def __init__(self, action_space, mask_by=None):
        self.action_space, self.mask_by = action_space, mask_by
        self.sizes = np.ravel(getattr(action_space, "nvec", getattr(action_space, "n", 0)))
        if mask_by == "method":
            self.action_masks = lambda: np.concatenate(self.masks())

    def masks(self):
        return tuple(((np.arange(size) + self.steps) % 2).astype(np.int8) for size in self.sizes)

    def look(self):
        masks = {"info": lambda: np.concatenate(self.masks()), "tuple": self.masks}.get(self.mask_by)
        return np.eye(4, dtype="f")[self.steps % 4], {"action_mask": masks()} if masks else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look()

    def step(self, action):
        assert self.action_space.contains(action), action
        if self.mask_by:
            assert all(mask[value] for mask, value in zip(self.masks(), np.ravel(action), strict=True))
        self.steps += 1
        observation, info = self.look()
        return observation, float(np.sum(action) + self.steps % 2), False, self.steps == 5, info


def test_a_box_is_cut_into_levels_and_few_actions_share_a_head():
    joint = ActionLayout(spaces.Box(np.float32([0, -2]), np.float32([1, 2])), 3)
    assert joint.heads.tolist() == [0, 9]
    assert joint.actions(np.array([[0], [5], [8]])).tolist() == [[0, -2], [0.5, 2], [1, 2]]
    assert joint.outputs([[0.4, 1.7]], 1).tolist() == [[5]]
    apart = ActionLayout(spaces.MultiDiscrete([5, 13]), 3)
    assert apart.heads.tolist() == [0, 5, 18] and apart.actions(np.array([[4, 7]])).tolist() == [[4, 2]]
    assert ActionLayout(spaces.MultiDiscrete([8, 8]), 3).n_heads == 1
    assert ActionLayout(spaces.Box(-1, 1, (100,)), 5).n_outputs == 500


def test_without_levels_a_box_is_fine_and_few_whole_numbers_are_all_outputs():
    layout = ActionLayout(SPACES["counts"], None)
    assert layout.heads.tolist() == [0, 5, 8] and layout.is_fine.tolist() == [False, True]
    assert layout.outputs([[3, 60]], 1).tolist() == [[3, 7]]
    assert layout.actions(np.array([[3, 7]]), np.float32([[0, 0.8]])).tolist() == [[3, 60]]


@pytest.mark.parametrize("space", ["one lever", "counts", "many levers"])
def test_replay_holds_the_actions_that_were_taken(space, small, tmp_path):
    taken, env = [], Strict(SPACES[space])
    model = small(
        "approx-rnd", gym.wrappers.TransformAction(env, lambda a: taken.append(a.ravel()) or a, None)
    )
    model.learn(60).save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_allclose(model.replay_buffer.actions[:60, 0], taken, atol=1e-5)
    assert len(np.unique(np.array(taken)[:, -1])) > 10


def test_action_levels_is_exactly_that_grid_and_its_files_suit_a_model_without(small, tmp_path):
    space, states = spaces.Box(0, 1, (2,)), np.eye(4, dtype="f")
    coarse, fine = small("approx-rnd", Strict(space), action_levels=3), small("approx-rnd", Strict(space))
    coarse.learn(100).save_replay_buffer(tmp_path / "buffer")
    assert set(coarse.replay_buffer.actions.ravel()) == {0, 0.5, 1}
    fine.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_array_equal(fine.replay_buffer.actions, coarse.replay_buffer.actions)
    fine.learn(20, reset_num_timesteps=False).save_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match="action_levels None"):
        coarse.load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match="need action_levels=3"):
        fine.set_parameters(coarse.get_parameters())
    fine.replay_buffer.reset()
    fine.set_parameters(coarse.get_parameters())
    np.testing.assert_array_equal(fine.q_values(states), coarse.q_values(states))


@pytest.mark.parametrize("space", SPACES)
def test_the_greedy_actions_value_is_the_largest_q_value(space, small):
    model, states = small("dqn", Strict(SPACES[space]), trial_share=0).learn(80), np.eye(4, dtype="f")
    actions = model.predict(states, deterministic=True)[0]
    np.testing.assert_allclose(model.q_values(states, actions), model.q_values(states).max(1), rtol=1e-2)
    assert model.q_values(states[0], actions[0]).shape == ()
    for wrong, message in [(actions[:3], "for each of 4 observations"), (actions + 300.0, "not all in")]:
        with pytest.raises(ValueError, match=message):
            model.q_values(states, wrong)


def test_hundreds_of_dimensions_are_learnt():
    env = Strict(spaces.MultiBinary(200))
    model = make_agent("approx-rnd", env, seed=100, gamma=0.0).learn(1500)
    assert model.predict(np.eye(4, dtype="f"), deterministic=True)[0].mean() > 0.75


@pytest.mark.parametrize("space", SPACES)
def test_every_agent_trains_saves_and_predicts(name, space, small, tmp_path):
    path = list(LAYERS)[(len(name) + len(space)) % 2]
    model = small(name, Strict(SPACES[space]), policy_kwargs=LAYERS[path])
    before = model.policy.parameters_to_vector()
    model.learn(24).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    assert (model.policy.parameters_to_vector() != before).any()
    loaded, states = type(model).load(tmp_path / "model", Strict(SPACES[space])), np.eye(4, dtype="f")
    actions = loaded.predict(states, deterministic=True)[0]
    assert all(action in SPACES[space] for action in [*actions, loaded.predict(states[0])[0][()]])
    np.testing.assert_array_equal(actions, model.policy.predict(states, deterministic=True)[0])
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert loaded.learn(4, reset_num_timesteps=False).replay_buffer.size() == 28


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Box(-np.inf, 1, (2,)), "must be bounded"),
        (spaces.Tuple([spaces.Discrete(2)]), "actions must be Discrete, MultiDiscrete"),
        (spaces.Discrete(10**6), "the limit is 65,536"),
    ],
)
def test_other_actions_are_refused(space, message, small):
    with pytest.raises(ValueError, match=message):
        small("approx-rnd", Strict(space))


@pytest.mark.parametrize("space", [spaces.Discrete(5), spaces.MultiDiscrete([2, 3]), SPACES["many dials"]])
def test_no_agent_ever_takes_an_illegal_action(name, space, small):
    mask_by = ["method", "info", "tuple"][(len(name) + spaces.flatdim(space)) % 3]
    env = make_vec_env(lambda: Strict(space, mask_by), 2)
    model = small(name, env, exploration_final_eps=0.3, policy_kwargs=list(LAYERS.values())[len(name) % 2])
    assert model.learn(40).learn(10, reset_num_timesteps=False).learn(20)._n_updates > 20


@pytest.mark.parametrize("mask_by", ["method", "info"])
@pytest.mark.parametrize("kind", [DummyVecEnv, SubprocVecEnv])
def test_masks_pass_through_wrappers_and_processes_into_replay(kind, mask_by, small):
    env = VecNormalize(VecFrameStack(kind([lambda: Monitor(Strict(spaces.Discrete(4), mask_by))] * 2), 2))
    ring = small("approx-rnd", env).learn(30).replay_buffer.ring
    env.close()
    is_odd = np.arange(30) // 2 % 5 % 2 == 1
    assert (ring.legal[:30, 0] == is_odd).all() and (ring.next_legal[:8, 0] != is_odd[:8]).all()
    if kind is DummyVecEnv or mask_by == "info":  # a worker resets before its method can be asked
        assert ring.next_legal[8, 0]


def test_predict_honours_masks_when_greedy_when_random_and_when_given_none(small, tmp_path):
    small("approx-rnd", Strict(spaces.Discrete(4), "method")).learn(40).save(tmp_path / "model")
    model, states = type(small("approx-rnd")).load(tmp_path / "model"), np.eye(4, dtype="f")
    assert model.predict(states, deterministic=True, action_masks=np.eye(4))[0].tolist() == [0, 1, 2, 3]
    assert (model.predict(states, deterministic=True)[0] % 2).tolist() == [1, 0, 1, 0]
    assert evaluate_policy(model, Monitor(Strict(spaces.Discrete(4), "method")), 2)[0] > 0
    model.exploration_rate = 1.0
    assert {model.predict(states[0], action_masks=[1, 0, 0, 1])[0].item() for _ in range(50)} == {0, 3}
    with pytest.warns(UserWarning, match="Give predict action_masks"):
        model.predict(np.zeros(4, "f"))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 1], "with 3 entries"),
        ([0, 0, 0], "no legal action"),
        ([0, 2, 1], "True or 1"),
        ([[1], [1], [1]], "flat"),
    ],
)
def test_a_bad_mask_is_named(mask, message, small):
    env = Strict(spaces.Discrete(3))
    env.action_masks = lambda: np.array(mask)
    with pytest.raises(ValueError, match=message):
        small("bsp", env).learn(5)


def test_a_terminal_state_may_have_no_legal_action(small):
    class Ending(Strict):
        def step(self, action):
            observation, reward, _, ended, info = super().step(action)
            return observation, reward, ended, False, {"action_mask": info["action_mask"] * (not ended)}

    model = small("approx-rnd", Ending(spaces.Discrete(3), "info")).learn(40)
    assert np.isfinite(model.q_values(np.eye(4, dtype="f"))).all()


@pytest.mark.parametrize(
    ("agent", "kind"), [("approx-rnd", "masked"), ("approx-rnd", "factored"), ("bsp", "dials")]
)
def test_the_best_policy_is_learnt(agent, kind):
    env = gym.make("OracleMDP-v0", kind=kind, mapping_seed=105)
    actions, _ = (
        make_agent(agent, env, seed=105).learn(5000).predict(np.eye(10, dtype="f"), deterministic=True)
    )
    assert env.unwrapped.optimality(actions) >= 0.95


@pytest.mark.parametrize(
    ("name", "settings", "each"),
    [
        ("approx-rnd", {}, 4),
        ("bsp", {}, 4),
        ("approx-rnd", {"action_levels": 5}, 1),
        ("approx-rnd-action", {}, 1),
    ],
)
def test_only_fine_actions_get_more_updates(name, settings, each):
    assert make_agent(name, make_vec_env("Pendulum-v1", 2), **settings).gradient_steps == 2 * each
    assert make_agent(name, make_vec_env("CartPole-v1", 2)).gradient_steps == 2
