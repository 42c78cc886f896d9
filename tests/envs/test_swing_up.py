import math

import numpy as np
import pytest

from gym_hardexplore.envs.phase_grid import PhaseGrid
from gym_hardexplore.envs.swing_up import CartPoleSwingUp


def episode(env, policy, seed=0):
    observation, _ = env.reset(seed=seed)
    steps = []
    while not (steps and (steps[-1][2] or steps[-1][3])):
        steps.append(env.step(policy(observation)))
        observation = steps[-1][0]
    return steps


def swing_and_balance(observation):
    x, x_dot, sin, cos, theta_dot = observation[:5]
    if cos > 0.85:
        return 2 if 10 * sin + 2.5 * theta_dot + 1.2 * x + 2.4 * x_dot > 0 else 0
    lacking = 1 - cos - theta_dot**2 / 30
    push = -np.sign(theta_dot * cos) * np.clip(2 * lacking, -1, 1) - 1.5 * x - 1.5 * x_dot
    return 1 if abs(push) < 0.2 else 2 if push > 0 else 0


@pytest.mark.parametrize(
    "kwargs",
    [{}, {"height_threshold": 0, "x_reward_threshold": 0.2, "theta_dot_threshold": 3, "move_cost": 0.3}],
)
@pytest.mark.parametrize("policy", [swing_and_balance, lambda _: 0, lambda _: 1])
@pytest.mark.parametrize("ending", [False, True])
def test_agrees_with_bsuite_step_for_step(policy, kwargs, ending):
    bsuite = pytest.importorskip("bsuite.experiments.cartpole_swingup.cartpole_swingup")
    oracle, env = bsuite.CartpoleSwingup(seed=3, **kwargs), CartPoleSwingUp(**kwargs, bsuite_ending=ending)
    env.np_random = np.random.RandomState(3)
    observation, _ = env.reset()
    assert np.allclose(observation, oracle.reset().observation[0], atol=1e-6)
    terminated = truncated = False
    while not (terminated or truncated):
        action = policy(observation)
        observation, reward, terminated, truncated, _ = env.step(action)
        expected = oracle.step(action)
        assert np.abs(observation - expected.observation[0]).max() < 1e-5
        assert abs(reward - expected.reward) < 1e-12 and terminated == expected.last()
    assert env.observation_space.contains(observation) and (terminated or not ending)


def test_balancing_is_a_success_and_doing_nothing_is_not():
    balanced, idle = episode(CartPoleSwingUp(), swing_and_balance), episode(CartPoleSwingUp(), lambda _: 1)
    assert sum(step[1] for step in balanced) > 100 and balanced[-1][4]["is_success"] is True
    assert sum(step[1] for step in idle) == 0 and idle[-1][4]["is_success"] is False
    assert len(idle) == 1_000 and idle[-1][2:4] == (False, True)


@pytest.mark.parametrize("action", [0, 1, 2])
def test_the_last_observation_is_in_bounds_off_each_end_and_when_time_is_up(action):
    env = CartPoleSwingUp()
    last, _, terminated, _, _ = episode(env, lambda _: action)[-1]
    assert last in env.observation_space
    assert terminated == (action != 1) == (last[0] * (action - 1) > 1)


@pytest.mark.parametrize("bolt_at", [0.7, 0.8, 0.9, 2.0])
@pytest.mark.parametrize("seed", range(3))
def test_the_bounds_hold_when_pumping_energy_and_then_bolting(seed, bolt_at):
    def pump(observation):
        x, x_dot, _, cos, theta_dot, time = observation[:6]
        return 2 if time > bolt_at or np.sign(theta_dot) * cos + 0.75 * x + 0.4 * x_dot < 0 else 0

    env = CartPoleSwingUp()
    largest = np.abs([step[0] for step in episode(env, pump, seed)]).max(axis=0)
    assert largest[4] > 40  # The pole really was spun up.
    assert np.all(largest <= env.observation_space.high)
    assert np.all(largest[[1, 4]] < env.observation_space.high[[1, 4]] / 2)


def test_the_seed_fixes_the_start():
    first, again, other = (CartPoleSwingUp().reset(seed=seed)[0] for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_phase_grid_cells():
    env = CartPoleSwingUp()
    grid = PhaseGrid(env)
    cases = {(0, 0): (12, 22), (math.pi / 2, 3): (9, 33), (math.pi + 0.01, 99): (0, 0), (3.13, -99): (24, 44)}
    for (theta, theta_dot), cell in cases.items():
        assert divmod(grid.state_of(env.observation_at(0, 0, theta, theta_dot)), 45) == cell
    assert all(grid.state_of(grid.observation_of(state)) == state for state in range(grid.n_states))
