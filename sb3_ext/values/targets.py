"""Temporal-difference targets and losses, as pure functions of (batch, members, actions) tensors.

These are the definition. ``compiled/update.py`` computes the same in one loop.
"""

from typing import Any, NamedTuple

import torch as th
from torch.nn import functional as F

# exp() of more than this would leave no room in a float32 for sums of its results.
MAX_EXPONENT = 50.0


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
    unbiased: bool = False  # along a run, ``unbiased_targets``, or else the optimistic backup
    trace: float = 0.0
    cut_trace: float = 0.0
    imitation: float = 0.0
    low: float = -th.inf  # V(s') is clipped to these
    high: float = th.inf
    linear_range: float = th.inf  # see ``expanded``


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


def expanded(outputs: th.Tensor, linear_range: float) -> th.Tensor:
    """The values that a network's outputs z stand for: z down to -L, and 1 - L - exp(-z - L) below that.

    One ruinous action then takes up little of the network's range, and leaves it precise for the others.
    """
    beyond = (-outputs - linear_range).clamp(0, MAX_EXPONENT)
    return outputs + beyond - beyond.expm1()


def steepness(values: th.Tensor, linear_range: float) -> th.Tensor:
    """The slope of ``expanded`` where it gives these values."""
    return (1 - values - linear_range).clamp(min=1)


def td_target(rewards: th.Tensor, discounts: th.Tensor, next_values: th.Tensor) -> th.Tensor:
    """y = r + discount V(s')."""
    return rewards + discounts[:, None] * next_values


def action_gaps(values: th.Tensor) -> th.Tensor:
    """max_b Q(s, b) - Q(s, a). Advantage learning takes a share of it off the target."""
    return values.amax(-1, keepdim=True) - values


def without_gaps(values: th.Tensor, advantage_coef: float) -> th.Tensor:
    """Q, given what advantage learning arrives at: V - (V - Q) / (1 - advantage_coef)."""
    return values + advantage_coef * action_gaps(values)


def optimistic_targets(
    online: th.Tensor, old: th.Tensor, steps: Steps, backup: Backup, length: int
) -> th.Tensor:
    """Each transition's y, shaped (n, members), for runs of up to ``length`` transitions.

    A target depends on the next one in its run, so each pass settles one more from each run's end.
    """
    after, chooser = old[steps.next_rows], online[steps.next_rows] if backup.double_q else None
    wanted = td_target(steps.rewards, steps.discounts, next_value(after, chooser, steps.optimism))
    for _ in range(length - 1):
        move = steps.actions.roll(-1), wanted.roll(-1, 0), backup.trace * steps.follows
        moved = None if chooser is None else moved_towards(chooser, *move)
        value = next_value(moved_towards(after, *move), moved, steps.optimism)
        wanted = td_target(steps.rewards, steps.discounts, value)
    return wanted


def unbiased_targets(
    online: th.Tensor, old: th.Tensor, steps: Steps, backup: Backup, length: int
) -> th.Tensor:
    """y = r + discount (V(s') + c (y' - Q(s', a'))), shaped (n, members), for runs of up to ``length``.

    This is Q(lambda) with off-policy corrections (Harutyunyan et al. 2016). c is ``trace`` if a' was greedy
    and else ``cut_trace``. Since c does not depend on how a' turned out, and y' - Q(s', a') averages to zero
    once Q is right, neither exploring nor luck moves the values that it settles at.

    Where a' was not greedy and y' beat V(s'), a share ``imitation`` of that excess is added too. That does
    favour luck, so an agent lets it fade.
    """
    after, here = old[steps.next_rows], old[steps.rows]
    value = next_value(after, online[steps.next_rows] if backup.double_q else None)
    is_greedy = taken(after, steps.actions.roll(-1)) >= value
    # A member's run stops at a transition that is masked from it.
    follows = steps.follows[:, None] * (1 if steps.masks is None else steps.masks.roll(-1, 0))
    traces = th.where(is_greedy, backup.trace, backup.cut_trace) * follows
    imitation = backup.imitation * follows * ~is_greedy
    expected = taken(without_gaps(here, backup.advantage_coef), steps.actions)
    slopes, wanted = steepness(taken(here, steps.actions), backup.linear_range), expected
    for _ in range(length):
        surprises, excess = (wanted - expected) / slopes, (wanted.roll(-1, 0) - value).clamp(min=0)
        later = value.clamp(backup.low, backup.high) + traces * surprises.roll(-1, 0) + imitation * excess
        wanted = td_target(steps.rewards, steps.discounts, later)
        if steps.costs is not None:
            wanted = wanted - steps.costs[:, None] * wanted.clamp(min=0)
    return wanted


def optimistic_errors(
    online: th.Tensor, old: th.Tensor, steps: Steps, backup: Backup, length: int
) -> th.Tensor:
    """Q(s, a) - y, where y loses a share of the target network's action gap (Bellemare et al. 2016)."""
    wanted = optimistic_targets(online.detach(), old, steps, backup, length)
    wanted = wanted - backup.advantage_coef * taken(action_gaps(old[steps.rows]), steps.actions)
    return taken(online[steps.rows], steps.actions) - wanted


def unbiased_errors(
    online: th.Tensor, old: th.Tensor, steps: Steps, backup: Backup, length: int
) -> th.Tensor:
    """The same with the online network's gap, which then needs no updates of the target to widen.

    Each error is divided by the ``steepness`` at Q(s, a). That does not depend on y, so Q still settles at
    y's mean, however rare or large its parts.
    """
    online, old = expanded(online, backup.linear_range), expanded(old, backup.linear_range)
    wanted = unbiased_targets(online.detach(), old, steps, backup, length)
    here = online[steps.rows]
    wanted = wanted - backup.advantage_coef * taken(action_gaps(here.detach()), steps.actions)
    values = taken(here, steps.actions)
    return (values - wanted) / steepness(values.detach(), backup.linear_range)


def mean_loss(online: th.Tensor, old: th.Tensor, steps: Steps, backup: Backup, length: int = 1) -> th.Tensor:
    """The loss's mean over transitions and members, given the online and the target network's outputs.

    The loss of an error e is e^2, or Huber's: e^2 / 2 up to |e| = 1, and |e| - 1/2 from there.
    """
    errors = (unbiased_errors if backup.unbiased else optimistic_errors)(online, old, steps, backup, length)
    if steps.masks is not None:
        errors = errors * steps.masks
    return F.huber_loss(errors, th.zeros_like(errors)) if backup.huber else errors.square().mean()
