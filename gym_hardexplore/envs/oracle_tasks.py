"""Seeded generators of small tasks, one for each way in which an agent can get an easy task wrong."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

N_STATES, N_ACTIONS = 10, 3
END = -1
TIME_LIMIT = 50
# The chances of an action's intended move and of its two others.
SURE, SLIPPERY = (1.0, 0.0, 0.0), (0.7, 0.2, 0.1)

Rng = np.random.Generator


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


def _graph(rng: Rng, chances: tuple[float, ...], n_actions: int = N_ACTIONS) -> Task:
    """Random moves that pay nothing. One action in each state leads round a ring of them all."""
    next_states = rng.integers(N_STATES, size=(N_STATES, n_actions, len(chances)))
    states = np.arange(N_STATES)
    next_states[states, rng.integers(n_actions, size=N_STATES), 0] = (states + 1) % N_STATES
    return Task(next_states, np.tile(chances, (N_STATES, n_actions, 1)), np.zeros(next_states.shape))


def _paying(task: Task, rng: Rng, low: float, high: float) -> Task:
    """Each state and action also pays its own amount."""
    return replace(task, rewards=task.rewards + rng.uniform(low, high, (*task.rewards.shape[:2], 1)))


def _with_exits(task: Task, rng: Rng, prizes: list[float]) -> Task:
    """For each prize, an action whose intended move pays it and ends the episode. The ring stays whole."""
    next_states, rewards = task.next_states.copy(), task.rewards.copy()
    onwards = (np.arange(N_STATES)[:, None] + 1) % N_STATES
    is_free = np.arange(N_ACTIONS) != (next_states[..., 0] == onwards).argmax(1)[:, None]
    is_free[0] = False  # so that no episode is decided by its first step
    for (state, action), prize in zip(rng.permutation(np.argwhere(is_free)), prizes, strict=False):
        next_states[state, action, 0], rewards[state, action, 0] = END, prize
    return replace(task, next_states=next_states, rewards=rewards)


def dense(rng: Rng) -> Task:
    """Sure moves, each with its own reward."""
    return _paying(_graph(rng, SURE), rng, -1, 1)


def slippery(rng: Rng) -> Task:
    """The same, with moves that often go astray."""
    return _paying(_graph(rng, SLIPPERY), rng, 0, 1)


def sparse(rng: Rng) -> Task:
    """No reward but at three exits, of which one is best."""
    return _with_exits(_graph(rng, SURE), rng, [1, 0.5, 0.2])


def traps(rng: Rng) -> Task:
    """Slippery moves, one good exit and five bad ones."""
    return _with_exits(_graph(rng, SLIPPERY), rng, [1, 0, 0, -1, -1, -1])


def costs(rng: Rng) -> Task:
    """Every step costs, until an exit that may cost too."""
    return _with_exits(_paying(_graph(rng, SURE), rng, -1, -0.1), rng, [0, -3, -6])


def retries(rng: Rng) -> Task:
    """Every step costs the same, and half of the moves stay where they are."""
    task = _graph(rng, (0.5, 0.5))
    task.next_states[..., 1] = np.arange(N_STATES)[:, None]
    return _with_exits(replace(task, rewards=task.rewards - 1), rng, [0, -20])


def noisy(rng: Rng) -> Task:
    """Dense rewards, under noise."""
    return replace(dense(rng), noise=0.3)


def lottery(rng: Rng) -> Task:
    """Exits that pay for sure, beside ones that win or lose a large sum one time in ten."""
    task = _with_exits(_graph(rng, (1.0, 0.0)), rng, [0.0] * 6)
    is_worth_it = rng.random() < 0.5
    usual = [1, 0.5, 0, 0, 2, 2]
    rare = [1, 0.5, 30 if is_worth_it else 3, 3, -30, -30]
    exits = rng.permutation(np.argwhere(task.next_states[..., 0] == END))
    for (state, action), *prizes in zip(exits, usual, rare, strict=True):
        pair = state, action
        task.next_states[pair], task.probabilities[pair], task.rewards[pair] = END, (0.9, 0.1), prizes
    return task


def loops(rng: Rng) -> Task:
    """Two states in which staying pays a little, and exits that pay more at once."""
    task = _with_exits(_graph(rng, SURE), rng, [2, 1])
    onwards = (np.arange(N_STATES)[:, None] + 1) % N_STATES
    spare = np.argwhere((task.next_states[..., 0] != onwards) & (task.next_states[..., 0] != END))
    for state, action in rng.permutation(spare)[:2]:
        task.next_states[state, action, 0], task.rewards[state, action, 0] = state, rng.uniform(0, 0.1)
    return task


def survival(rng: Rng) -> Task:
    """Every step pays, and several exits end that for a prize."""
    return _with_exits(_paying(_graph(rng, SLIPPERY), rng, 0.5, 1), rng, [5, 2, 0, 0, -5])


def hurried(rng: Rng) -> Task:
    """Dense rewards, and a time limit so short that taking it for a termination changes the best policy."""
    return replace(_with_exits(_paying(_graph(rng, SLIPPERY), rng, 0, 1), rng, [10]), time_limit=12)


def endless(rng: Rng) -> Task:
    """One episode that never ends."""
    return replace(_paying(_graph(rng, (0.9, 0.1)), rng, -1, 1), time_limit=None)


def masked(rng: Rng) -> Task:
    """Costs until an exit. Each state has two more actions, which are illegal and would pay far more."""
    task = costs(rng)
    order = rng.permuted(np.tile(np.arange(N_ACTIONS + 2), (N_STATES, 1)), axis=1)
    places, legal = (np.arange(N_STATES)[:, None], order % N_ACTIONS), order < N_ACTIONS
    rewards = np.where(legal[..., None], task.rewards[places], 10)
    return Task(task.next_states[places], task.probabilities[places], rewards, legal=legal)


def dials(rng: Rng) -> Task:
    """Two dials, each of whose combinations has its own move and reward. No sum over the dials fits them."""
    return replace(_paying(_graph(rng, SURE, 4), rng, -1, 1), dials=(2, 2))


def factored(rng: Rng) -> Task:
    """Four dials, which make 81 actions. The first is as in ``dense``, and each other adds its own reward."""
    task, sizes = dense(rng), (N_ACTIONS,) * 4
    first, *others = np.indices(sizes).reshape(len(sizes), -1)
    extras = sum(rng.uniform(-0.3, 0.3, (N_STATES, N_ACTIONS, 1))[:, values] for values in others)
    moves = task.next_states[:, first], task.probabilities[:, first]
    return Task(*moves, task.rewards[:, first] + extras, dials=sizes)


KINDS: dict[str, Callable[[Rng], Task]] = {
    kind.__name__: kind
    for kind in (
        dense,
        slippery,
        sparse,
        traps,
        costs,
        retries,
        noisy,
        lottery,
        loops,
        survival,
        hurried,
        endless,
        masked,
        dials,
        factored,
    )
}


def generate(kind: str, seed: int) -> Task:
    """A task of this kind, with its rewards in units of anything from a hundredth to a hundred."""
    rng = np.random.default_rng([seed, *kind.encode()])
    task, unit = KINDS[kind](rng), 10 ** rng.uniform(-2, 2)
    return replace(task, rewards=unit * task.rewards, noise=unit * task.noise)
