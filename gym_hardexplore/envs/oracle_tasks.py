"""Seeded generators of small tasks, one for each way in which an agent can get an easy task wrong."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gym_hardexplore.envs.oracle_actions import agreeing, aimed
from gym_hardexplore.envs.oracle_model import (
    END,
    Task,
    best_memoryless,
    optimal_q_values,
    policy_values,
    random_value,
)

N_STATES, N_ACTIONS = 10, 3
# The chances of an action's intended move and of its two others.
SURE, SLIPPERY = (1.0, 0.0, 0.0), (0.7, 0.2, 0.1)

Rng = np.random.Generator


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


def _shuffled_actions(rng: Rng, count: int) -> np.ndarray:
    """That many orders of the actions, one to a row."""
    return rng.permuted(np.tile(np.arange(N_ACTIONS), (count, 1)), axis=1)


def _changing(task: Task, rng: Rng, early_rewards: np.ndarray) -> Task:
    """The task pays those for its first 1,000 to 2,000 steps."""
    return replace(task, early_rewards=early_rewards, early_steps=int(rng.integers(1000, 2001)))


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


def striped(rng: Rng) -> Task:
    """A corridor whose cells are by turns plain and of this episode's colour. Its end pays best.

    In each cell one action walks on, one stays and one leaves, which pays only at the start.
    """
    length, n_colours = rng.integers(6, 11), rng.integers(2, 5)
    cells = 1 + np.arange(n_colours * length).reshape(n_colours, length)
    states = np.arange(1 + cells.size)
    looks, onwards = np.zeros_like(states), states + 1
    looks[cells[:, ::2]], looks[cells[:, 1::2]] = 1, 2 + np.arange(n_colours)[:, None]
    onwards[cells[:, -1]] = END
    walk, stay, leave = range(N_ACTIONS)
    next_states = np.full((len(states), N_ACTIONS, n_colours), END)
    probabilities, rewards = np.zeros(next_states.shape), np.zeros(next_states.shape)
    next_states[:, walk], next_states[:, stay], probabilities[..., 0] = onwards[:, None], states[:, None], 1
    next_states[0, walk], probabilities[0, walk] = cells[:, 0], 1 / n_colours
    rewards[cells[:, -1], walk], rewards[0, leave] = 1, rng.uniform(0.3, 0.6)
    places = states[:, None], _shuffled_actions(rng, looks.max() + 1)[looks]
    return Task(next_states[places], probabilities[places], rewards[places], looks=looks)


def aliased(rng: Rng) -> Task:
    """Sure moves and five exits, where ten states have six looks. The best way meets one look twice."""
    while True:
        looks = np.append(0, rng.permutation([1, 1, 2, 2, 3, 3, 4, 4, 5]))
        task = replace(_with_exits(_graph(rng, SURE), rng, [1, 0.6, 0.3, 0, 0]), looks=looks)
        actions, value = best_memoryless(task)
        # Where states look alike, random play can beat every fixed choice, and would then be no scale.
        if value < random_value(task) + 0.2:
            continue
        way = [0]
        while (state := task.next_states[way[-1], actions[looks[way[-1]]], 0]) != END:
            way.append(state)
        if len(set(looks[way])) < len(way):
            return task


def skewed(rng: Rng) -> Task:
    """Sure moves, whose rewards have a heavy tail of gains or of losses. The usual reward misleads."""
    chances, sizes = np.array([0.75, 0.2, 0.04, 0.01]), np.array([0, 1.5, 4, 10])
    task, ranks = _graph(rng, tuple(chances)), _shuffled_actions(rng, N_STATES)
    task.next_states[:] = task.next_states[..., :1]
    # Each state's best action leads by enough for a hundred tries to show it. The next one hides losses.
    tails = np.where(ranks == 1, -1, 1)[..., None] * (sizes - chances @ sizes)
    return replace(task, rewards=(ranks == 0)[..., None] + tails)


def jackpot(rng: Rng) -> Task:
    """Dense rewards, after a first step that pays thousands once in 50 episodes, whatever the action.

    Every policy wins it as often, so the score depends on the small rewards alone.
    """
    task = dense(rng)
    task.next_states[task.next_states == 0] = 1
    task.next_states[0], task.probabilities[0] = 1, (0.98, 0.02, 0)
    task.rewards[0] = 0, 10 ** rng.uniform(3, 4), 0
    return replace(task, time_limit=20)


def redrawn(rng: Rng) -> Task:
    """Dense rewards, which are all drawn again during the run. The first best policy then does badly."""
    while True:
        graph = _graph(rng, SURE)
        early, final = _paying(graph, rng, -1, 1), _paying(graph, rng, -1, 1)
        stale = policy_values(final, np.eye(N_ACTIONS)[optimal_q_values(early).argmax(1)])[0]
        if stale < (random_value(final) + optimal_q_values(final)[0].max()) / 2:
            return _changing(final, rng, early.rewards)


def overtaken(rng: Rng) -> Task:
    """Three exits. During the run, the one that paid nothing becomes the best."""
    task = _with_exits(_graph(rng, SURE), rng, [2, 1, 0.5])
    return _changing(task, rng, np.where(task.rewards == 2, 0, task.rewards))


def hazards(rng: Rng) -> Task:
    """A corridor to a goal. Standing still is free, a careful step may lose, and a rash one often does."""
    states, (careful, rash, stay) = np.arange(N_STATES), range(N_ACTIONS)
    next_states = np.full((N_STATES, N_ACTIONS, 2), END)
    risks, rewards = np.zeros((N_STATES, N_ACTIONS)), np.tile([0.0, -1.0], (N_STATES, N_ACTIONS, 1))
    next_states[:-1, [careful, rash], 0], next_states[:, stay, 0] = states[1:, None], states
    risks[:, careful], risks[:, rash] = rng.uniform(0.01, 0.04, N_STATES), rng.uniform(0.3, 0.5, N_STATES)
    rewards[-1, [careful, rash], 0] = 1
    places = states[:, None], _shuffled_actions(rng, N_STATES)
    return Task(next_states[places], np.stack([1 - risks, risks], axis=2)[places], rewards[places])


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
        striped,
        aliased,
        skewed,
        jackpot,
        redrawn,
        overtaken,
        hazards,
        aimed,
        agreeing,
    )
}


def generate(kind: str, seed: int) -> Task:
    """A task of this kind, with its rewards in units of anything from a hundredth to a hundred."""
    rng = np.random.default_rng([seed, *kind.encode()])
    task, unit = KINDS[kind](rng), 10 ** rng.uniform(-2, 2)
    early = None if task.early_rewards is None else unit * task.early_rewards
    return replace(task, rewards=unit * task.rewards, noise=unit * task.noise, early_rewards=early)
