"""The generated tasks, and their exact scores against linear algebra and against playing them."""

import hashlib
import itertools
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from gym_hardexplore.envs.oracle import OracleMDP, TabularTask
from gym_hardexplore.envs.oracle_tasks import END, KINDS, Task, generate

LOOK_ALIKE, CHANGING = ["striped", "aliased"], ["redrawn", "overtaken"]
FIRST_KINDS = list(KINDS)[:15]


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


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in LOOK_ALIKE])
def test_the_best_values_solve_the_linear_system_of_their_policy(kind):
    env = OracleMDP(kind, 3)
    task, q_values = env.task, env.optimal_q_values()
    n = env.n_states
    moves, rewards = np.zeros((n, n + 1)), np.zeros(n)
    for state, action in enumerate(q_values.argmax(1)):
        np.add.at(moves[state], task.next_states[state, action], task.probabilities[state, action])
        rewards[state] = task.probabilities[state, action] @ task.rewards[state, action]
    np.testing.assert_allclose(q_values.max(1), np.linalg.solve(np.eye(n) - 0.99 * moves[:, :n], rewards))
    best, worst = q_values.argmax(1), np.where(np.isinf(q_values), np.inf, q_values).argmin(1)
    assert env.optimality(as_actions(env, best)) == pytest.approx(1)
    assert env.optimality(as_actions(env, worst)) < 0.5


def as_actions(env, numbers):
    if not env.task.dials:
        return numbers
    places = np.transpose(np.unravel_index(numbers, env.task.dials))
    return np.float32(2 * places / np.subtract(env.task.dials, 1) - 1) if env.task.is_continuous else places


def tabular_policy(env, seed, steps=5000, forgets=False):
    """Always take the action tried least, and then plan on the outcomes seen, or on the latest rewards."""
    shape = env.task.rewards.shape[:2]
    tries, rewards, moves = np.zeros(shape), np.zeros(shape), np.zeros((*shape, env.n_states))
    banned = np.zeros(shape) if env.task.legal is None else 1e9 * ~env.task.legal
    state = env.reset(seed=seed)[0].argmax()
    for _ in range(steps):
        action = (tries + banned)[state].argmin()
        observation, reward, terminated, truncated, _ = env.step(as_actions(env, action))
        tries[state, action] += 1
        rewards[state, action] = tries[state, action] * reward if forgets else rewards[state, action] + reward
        moves[state, action, observation.argmax()] += not terminated
        state = (env.reset()[0] if terminated or truncated else observation).argmax()
    q_values = np.zeros(shape)
    for _ in range(1000):
        q_values = (rewards + 0.99 * moves @ q_values.max(1)) / tries.clip(1) - banned
    return as_actions(env, q_values.argmax(1))


def test_a_tabular_learner_gets_the_suite_right_in_its_steps():
    envs = [(OracleMDP(kind, seed), seed) for kind in FIRST_KINDS for seed in range(105, 110)]
    assert sum(env.optimality(tabular_policy(env, seed)) >= 0.95 for env, seed in envs) >= len(envs) - 1


def searched_policy(env, seed, steps=5000):
    """Always play the memoryless policy tried least, and then choose the one with the best mean return."""
    rng, policies = np.random.default_rng(seed), all_policies(env)
    returns, tries = np.zeros((2, len(policies)))
    env.reset(seed=seed)
    while env.steps_taken < steps:
        policy = rng.choice(policies[tries == tries.min()])
        total, seen = play(env, policy)
        would_have_played_it = (policies[:, seen] == policy[seen]).all(1)
        returns, tries = returns + total * would_have_played_it, tries + would_have_played_it
    return policies[(returns / tries.clip(1)).argmax()]


def all_policies(env):
    return np.array(list(itertools.product(range(3), repeat=env.n_observations)))


def play(env, policy):
    """An episode's discounted return, and the observations that it acted on."""
    (observation, _), total, seen, is_over = env.reset(), 0, [], False
    while not is_over:
        seen.append(observation.argmax())
        observation, reward, terminated, truncated, _ = env.step(policy[seen[-1]])
        total, is_over = total + 0.99 ** (len(seen) - 1) * reward, terminated or truncated
    return total, sorted(set(seen))


@pytest.mark.parametrize("kind", [kind for kind in list(KINDS)[15:] if kind != "aimed"])
def test_a_simple_learner_gets_each_later_kind_right_in_its_steps(kind):
    for seed in range(10):
        env = OracleMDP(kind, seed)
        if kind in LOOK_ALIKE:
            policy = searched_policy(env, seed)
        else:
            policy = tabular_policy(env, seed, forgets=kind in CHANGING)
        assert env.optimality(policy) >= 0.95, seed


def test_three_levels_are_too_few_for_the_aimed_kind():
    scores = []
    for env in (OracleMDP("aimed", seed) for seed in range(10)):
        grid = np.float32(list(itertools.product([-1, 0, 1], repeat=len(env.task.dials))))
        scores.append(max(map(env.optimality, itertools.product(grid[:9], repeat=3))))
        with pytest.raises(ValueError, match="must be in Box"):
            env.optimality([grid[0] - 1] * 3)
    assert max(scores) < 0.95


def two_alike_cells():
    """A start and two cells that look alike. Only going on and then turning earns 1, and turning 0.4."""
    next_states = np.array([[1, END], [2, END], [END, END]])[..., None]
    rewards = np.array([[0, 0], [0, 0.4], [0, 1]])[..., None]
    return TabularTask(Task(next_states, np.ones((3, 2, 1)), rewards, looks=np.array([0, 1, 1])))


def test_look_alike_states_are_scored_against_the_best_memoryless_policy():
    env, best, random = two_alike_cells(), 0.99 * 0.4, 0.99 * 0.4 / 4 + 0.99**2 / 8
    assert env.observation_of(1).tolist() == env.observation_of(2).tolist() == [0, 1]
    assert env.optimality([0, 1]) == pytest.approx(1)
    assert env.optimality([0, 0]) == pytest.approx(-random / (best - random))

    def counting(observation, info, carry):
        return int(carry == 2), (carry or 0) + 1

    for is_exact in (True, False):
        score = env.played_optimality(counting, is_exact)
        assert score == pytest.approx((0.99**2 - random) / (best - random))


def test_a_sampled_score_weighs_a_state_s_actions_by_when_they_are_taken():
    """Staying pays nothing and leaving 1. The policy leaves on its third step."""
    env = TabularTask(Task(np.array([[[0], [END]]]), np.ones((1, 2, 1)), np.array([[[0.0], [1.0]]])))
    random = 0.5 / (1 - 0.99 / 2)
    score = env.played_optimality(lambda _, __, carry: (int(carry == 2), (carry or 0) + 1), is_exact=False)
    assert score == pytest.approx((0.99**2 - random) / (1 - random))


@pytest.mark.parametrize("kind", [*LOOK_ALIKE, "dense"])
def test_playing_a_memoryless_policy_gives_its_score(kind):
    env = OracleMDP(kind, 1)
    for policy in np.random.default_rng(0).integers(3, size=(30, env.n_observations)):
        played = env.played_optimality(lambda seen, *_, policy=policy: (policy[seen.argmax()], None))
        assert played == pytest.approx(env.optimality(policy))


@pytest.mark.parametrize("seed", range(3))
def test_the_policy_that_earns_most_in_play_scores_1(seed):
    env = OracleMDP("aliased", seed)
    assert env.optimality(max(all_policies(env), key=lambda p: play(env, p)[0])) == pytest.approx(1)


@pytest.mark.parametrize("seed", range(3))
def test_the_striped_corridor_is_best_walked_in_every_colour(seed):
    env = OracleMDP("striped", seed)
    q_values, looks = env.optimal_q_values(), env.task.looks
    length = (env.n_states - 1) // (env.n_observations - 2)
    assert q_values[0].max() == pytest.approx(0.99**length * env.task.rewards.max())
    assert looks[1:5].tolist() == [1, 2, 1, 2]
    walking = q_values.argmax(1)[np.unique(looks, return_index=True)[1]]
    assert env.optimality(walking) == pytest.approx(1)
    assert env.played_optimality(lambda seen, *_: (walking[seen.argmax()], None)) == pytest.approx(1)


def test_a_jackpot_is_huge_and_changes_no_score():
    env = OracleMDP("jackpot")
    rewards, policy = env.task.rewards.copy(), [0] * 10
    assert rewards[0].max() > 1000 * abs(rewards[1:]).max()
    rewards[0] = 0
    without = TabularTask(replace(env.task, rewards=rewards))
    assert env.optimality(policy) == pytest.approx(without.optimality(policy))


def test_rewards_change_once_and_scores_are_of_the_final_ones():
    task = replace(two_doors().task, early_rewards=np.array([[[0.0], [5.0]]]), early_steps=2)
    env, fresh = TabularTask(task), TabularTask(task)
    assert env.optimality([0]) == pytest.approx(1)
    assert [play(env, [1])[0] for _ in range(4)] == [5, 5, 2, 2]
    fresh.skip_to_final_rewards()
    assert play(fresh, [1])[0] == 2


TEMPTING = {
    "skewed": lambda task: task.rewards[..., :1].repeat(4, axis=2),  # the usual reward
    "redrawn": lambda task: task.early_rewards,
    "overtaken": lambda task: task.early_rewards,
    "hazards": lambda task: task.rewards.clip(max=0),  # as if there were no goal
}


@pytest.mark.parametrize("kind", TEMPTING)
def test_the_tempting_policy_is_wrong(kind):
    for seed in range(10):
        env = OracleMDP(kind, seed)
        mistaken = TabularTask(replace(env.task, rewards=TEMPTING[kind](env.task)))
        assert env.optimality(mistaken.optimal_q_values().argmax(1)) < 0.9, seed


def test_the_published_tasks_never_change():
    digest = hashlib.sha256()
    for task in (generate(kind, seed) for kind in FIRST_KINDS for seed in (0, 105)):
        for table in (task.next_states.astype(np.int64), task.probabilities.round(8), task.rewards.round(8)):
            digest.update(table.tobytes())
    assert digest.hexdigest()[:16] == "ea1bc1ae0a735784"


@pytest.mark.parametrize(
    "kind", ["slippery", "lottery", "noisy", "endless", "factored", "striped", "redrawn"]
)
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
    with pytest.raises(ValueError, match="each of 10 observations, got 2"):
        OracleMDP().optimality([0, 1])
    with pytest.raises(ValueError, match="each action must be an integer from 0 to 2"):
        OracleMDP().optimality([3] * 10)
    with pytest.raises(ValueError, match="is illegal in state 0"):
        (env := OracleMDP("masked")).step(env.reset()[1]["action_mask"].argmin())
    with pytest.raises(ValueError, match="at most 10,000 memoryless policies"):
        TabularTask(replace(OracleMDP().task, looks=np.arange(10))).optimality([0] * 10)
    with pytest.raises(ValueError, match="more than 10,000 steps in all"):
        OracleMDP("slippery").played_optimality(lambda *_: (0, None))
    with pytest.raises(gym.error.ResetNeeded):
        OracleMDP().step(0)
