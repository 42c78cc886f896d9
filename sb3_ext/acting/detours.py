"""The ways in which training leaves the best-scoring action: holds, habits, forced tries and epsilon."""

import numpy as np

from sb3_ext.acting.actor import Actor, choose_greedily, choose_randomly, remember
from sb3_ext.compiled.hashing import uniform
from sb3_ext.compiled.jit import Flags, FlagTable, IndexTable, Indices, kernel, part
from sb3_ext.compiled.structs import Struct
from sb3_ext.replay.groups import count_of
from sb3_ext.replay.ring import Ring, has_terminated, pair_key

SHORTEST_HOLD, LONGEST_HOLD = 4, 100
# The chance of holding the action whose hold was last followed by a change.
REUSE_CHANCE = 0.5
# The share of the episodes with forced tries that also have habits.
HABIT_CHANCE = 0.5
NONE = -1


class Detours(Struct):
    epsilon: float
    holds: bool = True  # whether there are any
    forced_tries: float  # 0 while there are none
    # For each env's holds:
    idle: FlagTable  # the outputs that have left the present state as it was
    steps_left: Indices
    held: IndexTable  # the last action held in the present state
    led_somewhere: IndexTable
    # For each env's episode:
    habits_left: Indices
    n_steps: Indices
    n_finds: Indices  # of new state-action pairs
    n_forced: Indices
    was_forced: Flags

    def __init__(self, actor: Actor) -> None:
        super().__init__(idle=np.zeros_like(actor.legal), was_forced=np.zeros_like(actor.explores))
        self.steps_left, self.n_steps, self.n_finds, self.n_forced = np.zeros(
            (4, len(actor.actions)), np.int64
        )
        self.habits_left = np.zeros_like(self.n_steps)
        self.held, self.led_somewhere = np.full((2, *actor.actions.shape), NONE, np.int64)


@part
def _duration(actor: Actor) -> int:
    """n steps or more with chance 4 / n, after Dabney et al. (2020)."""
    return min(int(SHORTEST_HOLD / (1 - uniform(actor.random))), LONGEST_HOLD)


@kernel
def begin_episode(actor: Actor, detours: Detours, env: int) -> None:
    actor.lengths[env] = detours.n_steps[env] = detours.n_finds[env] = detours.n_forced[env] = 0
    detours.idle[env].fill(False)
    detours.steps_left[env], detours.held[env, 0] = 0, NONE
    may_have_habits = detours.holds and detours.forced_tries > 0 and actor.surveys[env]
    has_habits = may_have_habits and uniform(actor.random) < HABIT_CHANCE
    detours.habits_left[env] = _duration(actor) if has_habits else 0


@part
def _copy(source: IndexTable, target: IndexTable, env: int) -> None:
    for head in range(source.shape[1]):
        target[env, head] = source[env, head]


@part
def _hold(actor: Actor, detours: Detours, env: int) -> bool:
    """Hold a random action for a while, once no action has changed the state. Returns whether it does.

    The agent may then be among states that look alike, where only repeating an action gets it anywhere and
    a penalty on repeats would forbid that. A hold ends early if the state changes.
    """
    is_stuck = not detours.steps_left[env]
    for a in range(actor.legal.shape[1]):
        is_stuck &= detours.idle[env, a] or not actor.legal[env, a]
    if is_stuck:
        detours.idle[env].fill(False)  # so that every action is tried again wherever the hold leads
        detours.steps_left[env] = _duration(actor)
        choose_randomly(actor, env)
        reuses = detours.led_somewhere[env, 0] != NONE and uniform(actor.random) < REUSE_CHANCE
        _copy(detours.led_somewhere if reuses else actor.actions, detours.held, env)
    for head in range(actor.actions.shape[1]):
        if detours.steps_left[env] and not actor.legal[env, detours.held[env, head]]:
            detours.steps_left[env] = 0
    if detours.steps_left[env]:
        _copy(detours.held, actor.actions, env)
    return detours.steps_left[env] > 0


@part
def _keep_habit(actor: Actor, detours: Detours, env: int) -> bool:
    """Do again what this episode last did in this state, unless that did nothing. Returns whether it does.

    This holds a whole policy, as crossing states that look alike by turns needs.
    """
    trail, length = actor.trail[env], actor.lengths[env]
    for back in range(1, 1 + min(length, len(trail)) * (detours.habits_left[env] > 0)):
        step = trail[(length - back) % len(trail)]
        if step[0] == actor.states[env]:
            for output in step[1:]:
                if back == 1 or not actor.legal[env, output]:
                    return False
            for head in range(actor.actions.shape[1]):
                actor.actions[env, head] = step[1 + head]
            detours.habits_left[env] -= 1
            return True
    return False


@part
def _force(actor: Actor, ring: Ring, env: int, coef: float) -> bool:
    """Take the action tried least here, if fewer than coef sqrt(N) of the state's N visits have tried it.

    Every action is then tried without end, in a share of the steps that falls to zero. One unlucky outcome
    cannot rule it out. This is the forced exploration of Garivier and Kaufmann (2016).
    """
    action = actor.actions[env]
    for head in range(len(action)):
        greedy, rarest, least, visits = action[head], NONE, 0, 0
        for a in range(actor.heads[head], actor.heads[head + 1]):
            action[head] = a
            tries = count_of(ring.pairs, pair_key(actor.states[env], action))
            visits += tries
            if actor.legal[env, a] and (rarest == NONE or tries < least):
                rarest, least = a, tries
        if least < coef * visits**0.5:
            action[head] = rarest
            return True
        action[head] = greedy
    return False


@kernel
def choose(actor: Actor, detours: Detours, ring: Ring) -> None:
    """Fill in the actions that training takes."""
    choose_greedily(actor)
    for env in range(len(actor.actions)):
        detours.was_forced[env] = False
        if actor.is_greedy[env]:
            continue
        is_holding = detours.holds and actor.explores[env] and _hold(actor, detours, env)
        is_holding = is_holding or _keep_habit(actor, detours, env)
        may_force = detours.forced_tries > 0 and actor.surveys[env] and not is_holding
        detours.was_forced[env] = may_force and _force(actor, ring, env, detours.forced_tries)
        if uniform(actor.random) < detours.epsilon:
            choose_randomly(actor, env)


@kernel
def note_steps(actor: Actor, detours: Detours, ring: Ring) -> None:
    """Take in each env's newest step."""
    for env in range(ring.n_envs):
        index = (ring.n_added - ring.n_envs + env) % ring.size
        is_find = count_of(ring.pairs, ring.pair_keys[index]) == 1
        detours.n_steps[env] += 1
        detours.n_finds[env] += is_find
        detours.n_forced[env] += detours.was_forced[env] and not is_find
        if not detours.steps_left[env]:  # or else the penalty on repeats would undo the hold
            remember(actor, env)
        if ring.states[index] != ring.next_states[index] or has_terminated(ring, index):
            if detours.held[env, 0] != NONE:
                _copy(detours.held, detours.led_somewhere, env)
            detours.idle[env].fill(False)
            detours.steps_left[env], detours.held[env, 0] = 0, NONE
        elif detours.steps_left[env]:
            detours.steps_left[env] -= 1
        else:
            for output in ring.actions[index]:
                detours.idle[env, output] = True
