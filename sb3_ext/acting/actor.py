"""The one rule by which every agent chooses, and what it carries from step to step."""

import numpy as np

from sb3_ext.acting.plans import Exploring, Playing
from sb3_ext.compiled.hashing import Random, uniform
from sb3_ext.compiled.jit import (
    Cube,
    Doubles,
    F,
    FlagTable,
    IndexCube,
    IndexTable,
    Indices,
    Matrix,
    Vector,
    kernel,
    part,
)
from sb3_ext.compiled.structs import Struct
from sb3_ext.networks.heads.curve import N_CELLS
from sb3_ext.networks.heads.dimensions import Head, begin, couple, embed, find_tops, load_own, value_of
from sb3_ext.replay.memories import TRAIL_STEPS

# N is off by up to this share. Exact counts would have the actions take turns, and one of them would get the
# blame for whatever happens at a fixed time that the observations do not show.
JITTER = 0.25


class Actor(Struct):
    """Each env takes the legal action with the best score:

        task_weight Q_task[estimate] + beta (Q_explore[member] + optimism - loop_penalty N)

    Q_explore is Q_novel or an ensemble. N counts this action in this very state, in this episode. A term that
    an agent lacks stays zero. N is jittered, and ties are broken at random. But an env that ``is_greedy``
    acts as ``predict`` does, taking the first of the best by

        Q_task[estimate] + curiosity Q_novel - repeat_penalty N

    If Q_task has a head, each dimension's scores follow from the choices before it.
    """

    heads: Indices
    random: Random
    task_weight: float = 1.0
    loop_penalty: float = 0.0
    exploring_weight: float = 1.0
    has_head: bool
    head: Head
    greedy_head: Head
    # For each env's episode:
    exploring: Exploring
    playing: Playing
    members: Indices
    trail: IndexCube  # each step's state and then its action, in a ring
    lengths: Indices
    # For each env's step:
    states: Indices
    legal: FlagTable
    task_values: Cube
    exploring_values: Cube
    optimism: Matrix
    actions: IndexTable  # one output of each head
    peaks: Matrix  # the best position in each output's cell, for heads that are fine
    positions: Matrix

    def __init__(
        self, n_envs: int, heads: np.ndarray, random: Random, trail_steps: int = TRAIL_STEPS
    ) -> None:
        super().__init__(heads=heads, random=random, exploring=Exploring(n_envs), playing=Playing(n_envs))
        self.members, self.lengths, self.states = np.zeros((3, n_envs), np.int64)
        self.trail = np.zeros((n_envs, trail_steps, len(heads)), np.int64)
        self.legal = np.ones((n_envs, heads[-1]), bool)
        self.task_values, self.exploring_values = np.zeros((2, n_envs, 1, heads[-1]), F)
        self.optimism, self.peaks = np.zeros((2, n_envs, heads[-1]), F)
        self.positions = np.zeros((n_envs, len(heads) - 1), F)
        self.actions = np.zeros((n_envs, len(heads) - 1), np.int64)


@kernel
def repeats_of(actor: Actor, env: int) -> Doubles:
    """N, for each output."""
    trail, repeats = actor.trail, np.zeros(actor.legal.shape[1])
    for step in range(min(actor.lengths[env], trail.shape[1])):
        if trail[env, step, 0] == actor.states[env]:
            for head in range(1, trail.shape[2]):
                repeats[trail[env, step, head]] += 1
    return repeats


@kernel
def other_terms(actor: Actor, env: int) -> Doubles:
    """Each output's score, without Q_task's term."""
    penalty = actor.playing.repeat_penalties[env] if actor.playing.is_greedy[env] else actor.loop_penalty
    repeats = repeats_of(actor, env) if penalty else np.zeros(actor.legal.shape[1])
    exploring, scores = actor.exploring_values[env, actor.members[env]], np.empty(len(repeats))
    for a in range(len(scores)):
        if actor.playing.is_greedy[env]:
            scores[a] = actor.playing.curiosities[env] * exploring[a] - penalty * repeats[a]
            continue
        if repeats[a]:
            repeats[a] *= 1 + JITTER * (2 * uniform(actor.random) - 1)
        novelty = exploring[a] + actor.optimism[env, a] - penalty * repeats[a]
        scores[a] = actor.exploring_weight * actor.exploring.betas[env] * novelty
    return scores


@part
def _task_scores(actor: Actor, env: int, k: int) -> Vector:
    """Those of head ``k``'s outputs, once the earlier heads have been chosen. It fills in their ``peaks``."""
    estimate, first = actor.playing.estimates[env], actor.heads[k]
    if not actor.has_head:
        return actor.task_values[env, estimate, first:]
    head = actor.greedy_head if actor.playing.is_greedy[env] else actor.head
    load_own(head, k, actor.task_values, env, estimate)
    if k:
        embed(head, k - 1, actor.positions[env, k - 1], F(1))
        couple(head, k)
    else:
        begin(head, actor.task_values, env, estimate)
    find_tops(head, k)
    for j in range(actor.heads[k + 1] - first):
        level = F(j / (N_CELLS - 1))
        is_flat = head.is_fine[k] and value_of(head, k, level) == head.tops[j]  # as until a reward is found
        actor.peaks[env, first + j] = level if is_flat else head.choices[j]
    return head.tops


@kernel
def choose_greedily(actor: Actor) -> None:
    """Fill in ``actions`` and ``positions``."""
    for env in range(len(actor.actions)):
        scores, is_greedy = other_terms(actor, env), actor.playing.is_greedy[env]
        for head in range(len(actor.heads) - 1):
            task, best, n_tied = _task_scores(actor, env, head), -1, 0
            for a in range(actor.heads[head], actor.heads[head + 1]):
                scores[a] += (1.0 if is_greedy else actor.task_weight) * task[a - actor.heads[head]]
                if actor.legal[env, a] and (best < 0 or scores[a] > scores[best]):
                    best, n_tied = a, 1
                elif actor.legal[env, a] and not is_greedy and scores[a] == scores[best]:
                    n_tied += 1
                    best = a if uniform(actor.random) * n_tied < 1 else best
            actor.actions[env, head], actor.positions[env, head] = best, actor.peaks[env, best]


@kernel
def choose_randomly(actor: Actor, env: int) -> None:
    """Give this env any legal action."""
    for head in range(len(actor.heads) - 1):
        n_legal = 0
        for a in range(actor.heads[head], actor.heads[head + 1]):
            n_legal += actor.legal[env, a]
            if actor.legal[env, a] and uniform(actor.random) * n_legal < 1:
                actor.actions[env, head] = a


@kernel
def remember(actor: Actor, env: int) -> None:
    """Add this env's state and action to its trail."""
    step = actor.lengths[env] % actor.trail.shape[1]
    actor.trail[env, step, 0] = actor.states[env]
    for head in range(actor.actions.shape[1]):
        actor.trail[env, step, 1 + head] = actor.actions[env, head]
    actor.lengths[env] += 1
