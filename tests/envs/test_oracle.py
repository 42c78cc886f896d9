"""The generated tasks, and their exact scores against linear algebra and against playing them."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from gym_hardexplore.envs.oracle import OracleMDP, TabularTask
from gym_hardexplore.envs.oracle_tasks import END, KINDS, Task


def two_doors():
    """Stay for 0.1 a step, or leave for 2."""
    return TabularTask(Task(np.array([[[0], [END]]]), np.ones((1, 2, 1)), np.array([[[0.1], [2.0]]])))


def test_values_and_scores_by_hand():
    task, random = two_doors(), (0.05 + 1) / (1 - 0.495)
    np.testing.assert_allclose(task.optimal_q_values(), [[10, 2]])
    assert task.policy_value(np.full((1, 2), 0.5)) == pytest.approx(random)
    assert [task.optimality([action]) for action in (0, 1)] == pytest.approx(
        [1, (2 - random) / (10 - random)]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_best_values_solve_the_linear_system_of_their_policy(kind):
    env = OracleMDP(kind, 3)
    task, q_values = env.task, env.optimal_q_values()
    moves, rewards = np.zeros((10, 11)), np.zeros(10)
    for state, action in enumerate(q_values.argmax(1)):
        np.add.at(moves[state], task.next_states[state, action], task.probabilities[state, action])
        rewards[state] = task.probabilities[state, action] @ task.rewards[state, action]
    np.testing.assert_allclose(q_values.max(1), np.linalg.solve(np.eye(10) - 0.99 * moves[:, :10], rewards))
    best, worst = q_values.argmax(1), np.where(np.isinf(q_values), np.inf, q_values).argmin(1)
    assert env.optimality(as_actions(env, best)) == pytest.approx(1)
    assert env.optimality(as_actions(env, worst)) < 0.5


def as_actions(env, numbers):
    return np.transpose(np.unravel_index(numbers, env.task.dials)) if env.task.dials else numbers


def tabular_policy(env, seed, steps=5000):
    """Always take the action tried least, and then plan on the outcomes seen."""
    shape = env.task.rewards.shape[:2]
    tries, rewards, moves = np.zeros(shape), np.zeros(shape), np.zeros((*shape, 10))
    banned = np.zeros(shape) if env.task.legal is None else 1e9 * ~env.task.legal
    state = env.reset(seed=seed)[0].argmax()
    for _ in range(steps):
        action = (tries + banned)[state].argmin()
        observation, reward, terminated, truncated, _ = env.step(as_actions(env, action))
        tries[state, action] += 1
        rewards[state, action] += reward
        moves[state, action, observation.argmax()] += not terminated
        state = (env.reset()[0] if terminated or truncated else observation).argmax()
    q_values = np.zeros(shape)
    for _ in range(1000):
        q_values = (rewards + 0.99 * moves @ q_values.max(1)) / tries.clip(1) - banned
    return as_actions(env, q_values.argmax(1))


def test_a_tabular_learner_gets_the_suite_right_in_its_steps():
    envs = [(OracleMDP(kind, seed), seed) for kind in KINDS for seed in range(105, 110)]
    assert sum(env.optimality(tabular_policy(env, seed)) >= 0.95 for env, seed in envs) >= len(envs) - 1


@pytest.mark.parametrize("kind", ["slippery", "lottery", "noisy", "endless", "factored"])
def test_gymnasiums_checker_passes(kind):
    check_env(gym.make("OracleMDP-v0", kind=kind).unwrapped, skip_render_check=True)


@pytest.mark.parametrize(("kind", "length"), [("dense", 50), ("endless", None)])
def test_the_time_limit(kind, length):
    env = OracleMDP(kind)
    env.reset(seed=0)
    assert next((step for step in range(1, 300) if any(env.step(0)[2:4])), None) == length


def test_a_seed_draws_one_task():
    first, again, other = (OracleMDP("dense", seed).task.rewards for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="did you mean 'lottery'"):
        OracleMDP("lotery")
    with pytest.raises(ValueError, match="each of 10 states, got 2"):
        OracleMDP().optimality([0, 1])
    with pytest.raises(ValueError, match="each action must be an integer from 0 to 2"):
        OracleMDP().optimality([3] * 10)
    with pytest.raises(ValueError, match="is illegal in state 0"):
        (env := OracleMDP("masked")).step(env.reset()[1]["action_mask"].argmin())
    with pytest.raises(gym.error.ResetNeeded):
        OracleMDP().step(0)
