"""The ways in which training leaves the best-scoring action: holds, habits, forced tries and epsilon."""

import numpy as np

from sb3_ext.acting.actor import Actor, choose_greedily, choose_randomly, remember
from sb3_ext.acting.plans import Progress
from sb3_ext.compiled.hashing import below, uniform
from sb3_ext.compiled.jit import Flags, FlagTable, IndexTable, Indices, kernel, part
from sb3_ext.compiled.structs import Struct
from sb3_ext.replay.groups import count_of
from sb3_ext.replay.ring import Ring, has_terminated, pair_key

SHORTEST_HOLD, LONGEST_HOLD = 4, 100
# The chance of holding the action whose hold was last followed by a change.
REUSE_CHANCE = 0.5
# The share of the episodes with forced tries that also have habits.
HABIT_CHANCE = 0.5
# The share of those episodes' steps that look for a seldom-tried combination, and in how many draws.
COMBINATION_CHANCE, N_DRAWS = 0.5, 4
NONE = -1


class ExplorationOverrides(Struct):
    holds: bool = True  # whether there are any
    forced_tries: float  # 0 while there are none
    tries_combinations: bool
    # For each env's holds:
    idle: FlagTable  # the outputs that have left the present state as it was
    steps_left: Indices
    held: IndexTable  # the last action held in the present state
    led_somewhere: IndexTable
    # For each env's episode:
    habits_left: Indices
    progress: Progress
    was_forced: Flags

    def __init__(self, actor: Actor, progress: Progress) -> None:
        super().__init__(idle=np.zeros_like(actor.legal), progress=progress)
        self.steps_left, self.habits_left = np.zeros((2, len(actor.actions)), np.int64)
        self.was_forced = np.zeros(len(actor.actions), bool)
        self.held, self.led_somewhere = np.full((2, *actor.actions.shape), NONE, np.int64)


@part
def _duration(actor: Actor) -> int:
    """n steps or more with chance 4 / n, after Dabney et al. (2020)."""
    return min(int(SHORTEST_HOLD / (1 - uniform(actor.random))), LONGEST_HOLD)


@kernel
def begin_episode(actor: Actor, overrides: ExplorationOverrides, env: int) -> None:
    progress = overrides.progress
    actor.lengths[env] = progress.n_steps[env] = progress.n_finds[env] = progress.n_forced[env] = 0
    overrides.idle[env].fill(False)
    overrides.steps_left[env], overrides.held[env, 0] = 0, NONE
    may_have_habits = overrides.holds and overrides.forced_tries > 0 and actor.exploring.surveys[env]
    has_habits = may_have_habits and uniform(actor.random) < HABIT_CHANCE
    overrides.habits_left[env] = _duration(actor) if has_habits else 0


@part
def _copy(source: IndexTable, target: IndexTable, env: int) -> None:
    for head in range(source.shape[1]):
        target[env, head] = source[env, head]


@part
def _hold(actor: Actor, overrides: ExplorationOverrides, env: int) -> bool:
    """Hold a random action for a while, once no action has changed the state. Returns whether it does.

    The agent may then be among states that look alike, where only repeating an action gets it anywhere and
    a penalty on repeats would forbid that. A hold ends early if the state changes.
    """
    is_stuck = not overrides.steps_left[env]
    for a in range(actor.legal.shape[1]):
        is_stuck &= overrides.idle[env, a] or not actor.legal[env, a]
    if is_stuck:
        overrides.idle[env].fill(False)  # so that every action is tried again wherever the hold leads
        overrides.steps_left[env] = _duration(actor)
        choose_randomly(actor, env)
        reuses = overrides.led_somewhere[env, 0] != NONE and uniform(actor.random) < REUSE_CHANCE
        _copy(overrides.led_somewhere if reuses else actor.actions, overrides.held, env)
    for head in range(actor.actions.shape[1]):
        if overrides.steps_left[env] and not actor.legal[env, overrides.held[env, head]]:
            overrides.steps_left[env] = 0
    if overrides.steps_left[env]:
        _copy(overrides.held, actor.actions, env)
    return overrides.steps_left[env] > 0


@part
def _keep_habit(actor: Actor, overrides: ExplorationOverrides, env: int) -> bool:
    """Do again what this episode last did in this state, unless that did nothing. Returns whether it does.

    This holds a whole policy, as crossing states that look alike by turns needs.
    """
    trail, length = actor.trail[env], actor.lengths[env]
    for back in range(1, 1 + min(length, len(trail)) * (overrides.habits_left[env] > 0)):
        step = trail[(length - back) % len(trail)]
        if step[0] == actor.states[env]:
            for output in step[1:]:
                if back == 1 or not actor.legal[env, output]:
                    return False
            for head in range(actor.actions.shape[1]):
                actor.actions[env, head] = step[1 + head]
            overrides.habits_left[env] -= 1
            return True
    return False


@part
def _force(actor: Actor, ring: Ring, env: int, coef: float) -> bool:
    """Take the action tried least here, if fewer than coef sqrt(N) of the state's N visits have tried it.

    Every action is then tried without end, in a share of the steps that falls to zero. One unlucky outcome
    cannot rule it out. This is the forced exploration of Garivier and Kaufmann (2016).

    With several heads, it looks at the actions that differ in one of them.
    """
    action = actor.actions[env]
    head = below(actor.random, len(action)) if len(action) > 1 else 0
    greedy, rarest, least, visits = action[head], NONE, 0, 0
    for a in range(actor.heads[head], actor.heads[head + 1]):
        action[head] = a
        tries = count_of(ring.pairs, pair_key(actor.states[env], action))
        visits += tries
        if actor.legal[env, a] and (rarest == NONE or tries < least):
            rarest, least = a, tries
    action[head] = rarest if least < coef * visits**0.5 else greedy
    return least < coef * visits**0.5


@part
def _try_combination(actor: Actor, ring: Ring, env: int) -> bool:
    """Take a random action that has had far fewer tries here than the chosen one, if a few draws find one.

    What explores sees each head by itself, and would miss a combination of values that are all familiar.
    """
    action, state = actor.actions[env], actor.states[env]
    chosen, tries = action.copy(), count_of(ring.pairs, pair_key(state, action))
    least = tries**0.5
    for _ in range(N_DRAWS * (tries > 0)):
        choose_randomly(actor, env)
        count = count_of(ring.pairs, pair_key(state, action))
        if count < least:
            chosen, least = action.copy(), float(count)
    for head in range(len(action)):
        action[head] = chosen[head]
    return least < tries**0.5


@kernel
def choose(actor: Actor, overrides: ExplorationOverrides, ring: Ring, epsilon: float) -> None:
    """Fill in the actions that training takes."""
    choose_greedily(actor)
    for env in range(len(actor.actions)):
        overrides.was_forced[env] = False
        if actor.playing.is_greedy[env]:
            continue
        is_holding = overrides.holds and actor.exploring.explores[env] and _hold(actor, overrides, env)
        is_holding = is_holding or _keep_habit(actor, overrides, env)
        may_force = overrides.forced_tries > 0 and actor.exploring.surveys[env] and not is_holding
        overrides.was_forced[env] = may_force and _force(actor, ring, env, overrides.forced_tries)
        may_combine = overrides.tries_combinations and actor.exploring.surveys[env] and not is_holding
        if may_combine and uniform(actor.random) < COMBINATION_CHANCE:
            overrides.was_forced[env] |= _try_combination(actor, ring, env)
        if uniform(actor.random) < epsilon:
            choose_randomly(actor, env)


@kernel
def note_steps(actor: Actor, overrides: ExplorationOverrides, ring: Ring) -> None:
    """Take in each env's newest step."""
    for env in range(ring.n_envs):
        index = (ring.n_added - ring.n_envs + env) % ring.size
        is_find = count_of(ring.pairs, ring.pair_keys[index]) == 1
        overrides.progress.n_steps[env] += 1
        overrides.progress.n_finds[env] += is_find
        overrides.progress.n_forced[env] += overrides.was_forced[env] and not is_find
        if not overrides.steps_left[env]:  # or else the penalty on repeats would undo the hold
            remember(actor, env)
        if ring.states[index] != ring.next_states[index] or has_terminated(ring, index):
            if overrides.held[env, 0] != NONE:
                _copy(overrides.held, overrides.led_somewhere, env)
            overrides.idle[env].fill(False)
            overrides.steps_left[env], overrides.held[env, 0] = 0, NONE
        elif overrides.steps_left[env]:
            overrides.steps_left[env] -= 1
        else:
            for output in ring.actions[index]:
                overrides.idle[env, output] = True
