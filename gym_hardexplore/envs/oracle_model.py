"""A small task as tables, and the exact values of policies on it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

END = -1
TIME_LIMIT = 50
GAMMA = 0.99
# After this many backups, what is left of any error is GAMMA to that power: 1e-13 of it.
N_BACKUPS = 3000
MAX_POLICIES = 10_000
MAX_PLAYED_STEPS = 10_000
N_SAMPLED_EPISODES = 100


@dataclass(frozen=True, eq=False)
class Task:
    """S states and A actions, each of which has M outcomes. An episode starts in state 0."""

    next_states: np.ndarray  # (S, A, M); END terminates the episode
    probabilities: np.ndarray  # (S, A, M)
    rewards: np.ndarray  # (S, A, M)
    noise: float = 0.0  # the standard deviation of what is added to every reward
    time_limit: int | None = TIME_LIMIT
    legal: np.ndarray | None = None  # (S, A)
    dials: tuple[int, ...] = ()  # if any, an action is a value on each, and A counts their combinations
    is_continuous: bool = False  # whether each dial is a number from -1 to 1, and takes its nearest value
    looks: np.ndarray | None = None  # (S,): each state's observation, from 0, if some look alike
    early_rewards: np.ndarray | None = None  # (S, A, M): paid in place of ``rewards`` at first
    early_steps: int = 0  # for how long, counted across episodes


def legal_actions(task: Task) -> np.ndarray:
    """(S, A), true where the action is allowed."""
    return np.ones(task.rewards.shape[:2], bool) if task.legal is None else task.legal


def looks_of(task: Task) -> np.ndarray:
    """(S,), the number of each state's observation."""
    return np.arange(len(task.rewards)) if task.looks is None else task.looks


def always(task: Task, actions: Any) -> np.ndarray:
    """The probabilities of taking these actions for sure, on a new last axis."""
    return (np.asarray(actions)[..., None] == np.arange(task.rewards.shape[1])).astype(float)


def _expectations(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """P(s' | s, a) as (S, A, S), without the chance of terminating, and r(s, a) as (S, A)."""
    arrivals = task.next_states[..., None] == np.arange(len(task.rewards))
    return (task.probabilities[..., None] * arrivals).sum(2), (task.probabilities * task.rewards).sum(2)


def policy_values(task: Task, policies: np.ndarray) -> np.ndarray:
    """V = (I - GAMMA P)^-1 r, from action probabilities: (..., S, A) to (..., S)."""
    moves, rewards = _expectations(task)
    system = np.eye(len(moves)) - GAMMA * np.einsum("...sa,sat->...st", policies, moves)
    return np.linalg.solve(system, (policies * rewards).sum(-1, keepdims=True))[..., 0]


def random_value(task: Task) -> float:
    """The first state's value under uniformly random legal actions."""
    legal = legal_actions(task)
    return float(policy_values(task, legal / legal.sum(axis=1, keepdims=True))[0])


def optimal_q_values(task: Task) -> np.ndarray:
    """Q*, by value iteration: (S, A). An illegal action's is minus infinity."""
    (moves, rewards), legal = _expectations(task), legal_actions(task)
    q_values = np.zeros(rewards.shape)
    for _ in range(N_BACKUPS):
        before = q_values
        q_values = np.where(legal, rewards + GAMMA * (moves @ before.max(axis=1)), -np.inf)
        if np.array_equal(q_values, before):
            break
    return q_values


def best_memoryless(task: Task) -> tuple[np.ndarray, float]:
    """The best action for each observation, and the first state's value then, by trying every policy."""
    looks, legal = looks_of(task), legal_actions(task)
    choices = [np.flatnonzero(legal[looks == look].all(axis=0)) for look in range(looks.max() + 1)]
    policies = np.array(list(itertools.islice(itertools.product(*choices), MAX_POLICIES + 1)))
    if len(policies) > MAX_POLICIES:
        raise ValueError(f"a task with looks may have at most {MAX_POLICIES:,} memoryless policies")
    values = policy_values(task, always(task, policies[:, looks]))[:, 0]
    return policies[values.argmax()], float(values.max())


def played_value(task: Task, act: Callable[[int, Any], tuple[int, Any]]) -> float:
    """The first state's value under a policy that carries something, by following every possible episode.

    :param act: From a state and the carry, which starts as None, to an action and a new carry.
        Past the time limit, which it has never outlasted, it acts as on an episode's first step.
    """
    beyond = policy_values(task, always(task, [act(state, None)[0] for state in range(len(task.rewards))]))
    value = 0.0
    branches: list[tuple[int, Any, int, float]] = [(0, None, 0, 1.0)]
    for _ in range(MAX_PLAYED_STEPS):
        if not branches:
            return float(value)
        state, carry, steps, weight = branches.pop()
        if steps == task.time_limit:
            value += weight * beyond[state]
            continue
        action, carry = act(state, carry)
        pair = state, action
        value += weight * task.probabilities[pair] @ task.rewards[pair]
        for after, chance in zip(task.next_states[pair], task.probabilities[pair], strict=True):
            if chance and after != END:
                branches.append((int(after), carry, steps + 1, weight * chance * GAMMA))
    raise ValueError(f"this task's possible episodes have more than {MAX_PLAYED_STEPS:,} steps in all")


def sampled_value(task: Task, act: Callable[[int, Any], tuple[int, Any]]) -> float:
    """``played_value``, estimated from some episodes, for a task that leaves too much to chance.

    A policy is worth as much as the one with no past that takes each action in each state as often, with
    steps discounted. Only those shares are sampled, so no reward's luck enters.
    """
    rng, (n_states, n_actions, n_outcomes) = np.random.default_rng(0), task.rewards.shape
    taken = np.zeros((n_states, n_actions))
    for _ in range(N_SAMPLED_EPISODES):
        state, carry = 0, None
        for step in range(task.time_limit or round(1 / (1 - GAMMA))):
            action, carry = act(state, carry)
            taken[state, action] += GAMMA**step
            outcome = rng.choice(n_outcomes, p=task.probabilities[state, action])
            if (state := task.next_states[state, action, outcome].item()) == END:
                break
    for state in np.flatnonzero(~taken.any(axis=1)).tolist():
        taken[state, act(state, None)[0]] = 1
    return float(policy_values(task, taken / taken.sum(axis=1, keepdims=True))[0])
