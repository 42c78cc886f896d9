"""Temporal-difference targets and losses, as pure functions of (batch, members, actions) tensors.

These are the definition. ``compiled/update.py`` computes the same in one loop.
"""

from typing import Any, NamedTuple

import torch as th
from torch.nn import functional as F


class Steps(NamedTuple):
    """A batch of transitions, as arrays or as tensors. ``rows`` are places in a batch of observations."""

    rows: Any  # (n,)
    next_rows: Any  # (n,)
    actions: Any  # (n,)
    rewards: Any  # (n, 1) or (n, members)
    discounts: Any  # (n,): 0 after a real ending
    follows: Any = None  # (n,): whether the next entry is this transition's successor
    optimism: Any = None  # (n, actions) or (n, 1): added to Q(s', .) inside the max
    costs: Any = None  # (n,): the share of a positive target that is taken off
    masks: Any = None  # (n, members): 1 where a member learns from the transition


class Backup(NamedTuple):
    """How targets are built from ``Steps``."""

    double_q: bool
    advantage_coef: float
    huber: bool
    peng: bool = False  # along a run, Peng's backup, or else the optimistic one
    trace: float = 0.0
    cut_trace: float = 0.0
    low: float = -th.inf  # V(s') is clipped to these
    high: float = th.inf


def taken(values: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """Q(s, a) for each row's action. Returns (batch, members)."""
    return values.take_along_dim(actions[:, None, None], dim=2)[:, :, 0]


def next_value(
    target_values: th.Tensor, online_values: th.Tensor | None = None, optimism: th.Tensor | None = None
) -> th.Tensor:
    """V(s') = max_a (Q_target + optimism)(s', a), for each member. Returns (batch, members).

    With ``online_values`` (double Q), the action is the one that maximises Q_online + optimism.
    """
    extra = 0 if optimism is None else optimism[:, None]
    if online_values is None:
        return (target_values + extra).amax(2)
    chosen = (online_values + extra).argmax(2, keepdim=True)
    return (target_values + extra).take_along_dim(chosen, dim=2)[:, :, 0]


def moved_towards(values: th.Tensor, actions: th.Tensor, later: th.Tensor, traces: th.Tensor) -> th.Tensor:
    """Q(s', a') += trace (y' - Q(s', a')), for the action a' that was taken and its target y'.

    The max over the result is the optimistic backup: good news travels back along a run, and the
    results of a bad action do not.
    """
    shift = traces.view(len(later), -1) * (later - taken(values, actions))
    return values + shift[:, :, None] * F.one_hot(actions, values.shape[2])[:, None]


def peng_value(
    value: th.Tensor, of_taken: th.Tensor, later: th.Tensor, trace: float, cut: float
) -> th.Tensor:
    """(1 - trace) V(s') + trace y' (Peng and Williams 1996).

    The trace is ``cut`` where a' was not greedy and y' bears that out, so that a run of exploring
    drags the greedy policy's value down less.
    """
    return value.lerp(later, th.where((of_taken < value) & (later < value), cut, trace))


def td_target(rewards: th.Tensor, discounts: th.Tensor, next_values: th.Tensor) -> th.Tensor:
    """y = r + discount V(s')."""
    return rewards + discounts[:, None] * next_values


def action_gaps(values: th.Tensor) -> th.Tensor:
    """max_b Q(s, b) - Q(s, a). Advantage learning takes a share of it off the target."""
    return values.amax(2, keepdim=True) - values


def targets_along_runs(
    online: th.Tensor, old: th.Tensor, steps: Steps, backup: Backup, length: int
) -> th.Tensor:
    """Each transition's y, shaped (n, members), for runs of up to ``length`` transitions.

    A target depends on the next one in its run, so each pass settles one more from each run's end.
    A member's run stops at a transition that is masked from it.
    """
    after, chooser = old[steps.next_rows], online[steps.next_rows] if backup.double_q else None

    def target(value: th.Tensor) -> th.Tensor:
        return td_target(steps.rewards, steps.discounts, value.clamp(backup.low, backup.high))

    greedy = next_value(after, chooser, steps.optimism)
    wanted, next_actions = target(greedy), steps.actions.roll(-1)
    for _ in range(length - 1):
        follows = steps.follows[:, None] & (True if steps.masks is None else steps.masks.roll(-1, 0) > 0)
        later = wanted.roll(-1, 0)
        if backup.peng:
            value = peng_value(greedy, taken(after, next_actions), later, backup.trace, backup.cut_trace)
            wanted = target(th.where(follows, value, greedy))
        else:
            move = next_actions, later, backup.trace * follows
            moved = None if chooser is None else moved_towards(chooser, *move)
            wanted = target(next_value(moved_towards(after, *move), moved, steps.optimism))
    return wanted


def mean_loss(online: th.Tensor, old: th.Tensor, steps: Steps, backup: Backup, length: int = 1) -> th.Tensor:
    """The loss's mean over transitions and members, given the online and the target network's Q.

    The loss of an error e is e^2, or Huber's: e^2 / 2 up to |e| = 1, and |e| - 1/2 from there.
    """
    wanted = targets_along_runs(online.detach(), old, steps, backup, length)
    if steps.costs is not None:
        wanted = wanted - steps.costs[:, None] * wanted.clamp(min=0)
    wanted = wanted - backup.advantage_coef * taken(action_gaps(old[steps.rows]), steps.actions)
    errors = taken(online[steps.rows], steps.actions) - wanted
    if steps.masks is not None:
        errors = errors * steps.masks
    return F.huber_loss(errors, th.zeros_like(errors)) if backup.huber else errors.square().mean()
