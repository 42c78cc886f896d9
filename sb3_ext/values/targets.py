"""Temporal-difference targets and losses, as pure functions of (batch, members, outputs) tensors.

These are the definition. ``compiled/errors.py`` computes the same in one loop.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch as th
from torch.nn import functional as F

from sb3_ext.networks.actions import ActionLayout
from sb3_ext.networks.heads.coupled import CoupledHead
from sb3_ext.replay.batch import Backup

Heads = tuple[CoupledHead, CoupledHead] | None
"""The online and the target network's."""

# exp() of more than this would leave no room in a float32 for sums of its results.
MAX_EXPONENT = 50.0
# An action within this share of the best counts as greedy, since a mean over heads is rounded.
TIE = 1e-6


class Steps(NamedTuple):
    """A ``Batch``, which describes these, as tensors."""

    heads: Sequence[int]
    rows: th.Tensor
    next_rows: th.Tensor
    actions: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor
    follows: th.Tensor
    optimism: th.Tensor
    costs: th.Tensor
    masks: th.Tensor
    legal: th.Tensor
    next_legal: th.Tensor
    positions: th.Tensor = th.empty(0)


class Readings(NamedTuple):
    """What the unbiased backup needs of the networks, each shaped (n, members)."""

    own: th.Tensor  # the online network's Q(s, a)
    own_best: th.Tensor  # and its V(s)
    past: th.Tensor  # the target network's
    past_best: th.Tensor
    next_best: th.Tensor  # its V(s')
    is_next_greedy: th.Tensor  # of the action that followed, where there is one


def taken(values: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """Q(s, a), shaped (batch, members): the mean of the outputs in ``actions``, shaped (batch, heads)."""
    return values.take_along_dim(actions[:, None], dim=2).mean(2)


def best_value(values: th.Tensor, chooser: th.Tensor, legal: th.Tensor, heads: Sequence[int]) -> th.Tensor:
    """V(s) = Q(s, a), for the legal a that maximises ``chooser``. Returns (batch, members).

    With the online network as the chooser of the target network's values, this is double Q.
    """
    scores = chooser.masked_fill(~legal[:, None], -th.inf)
    best = [start + scores[:, :, start:end].argmax(2) for start, end in pairwise(heads)]
    return values.take_along_dim(th.stack(best, dim=2), dim=2).mean(2)


def action_gap(values: th.Tensor, steps: Steps) -> th.Tensor:
    """V(s) - Q(s, a). Advantage learning takes a share of it off the target (Bellemare et al. 2016)."""
    return best_value(values, values, steps.legal, steps.heads) - taken(values, steps.actions)


def with_best_of_others(values: th.Tensor, heads: Sequence[int]) -> th.Tensor:
    """For each output, Q of that choice with every other head at its best."""
    parts = [values[..., start:end] for start, end in pairwise(heads)]
    tops = [part.amax(-1, keepdim=True) for part in parts]
    total = sum(tops)
    return th.cat([part + (total - top) for top, part in zip(tops, parts, strict=True)], dim=-1) / len(parts)


def without_gaps(values: th.Tensor, advantage_coef: float) -> th.Tensor:
    """Advantage learning arrives at V - (V - Q) / (1 - advantage_coef), which this undoes."""
    return values + advantage_coef * (values.amax(-1, keepdim=True) - values)


def taken_and_best(
    outputs: th.Tensor, layout: ActionLayout, head: CoupledHead | None, actions: np.ndarray
) -> th.Tensor:
    """Q of one of the environment's actions for each row of ``outputs``, and V: (batch, members, 2)."""
    count, legal = len(outputs), outputs.new_ones(len(outputs), layout.n_outputs, dtype=th.bool)
    chosen = th.as_tensor(layout.outputs(actions, count), device=outputs.device)
    if head is None:
        best = best_value(outputs, outputs, legal, layout.heads.tolist())
        return th.stack([taken(outputs, chosen), best], dim=2)
    best = head.best_value(outputs, outputs, legal)
    positions = outputs.new_tensor(layout.positions(actions, count))
    return th.stack([best - head.shortfall(outputs, legal, chosen, positions)[0], best], dim=2)


def moved_towards(values: th.Tensor, actions: th.Tensor, later: th.Tensor, traces: th.Tensor) -> th.Tensor:
    """Q(s', a') += trace (y' - Q(s', a')), for the action a' that was taken and its target y'.

    The max over the result is the optimistic backup: good news travels back along a sequence, and the
    results of a bad action do not.
    """
    shift = traces[:, None] * (later - taken(values, actions))
    return values + shift[:, :, None] * F.one_hot(actions, values.shape[2]).sum(1, keepdim=True)


def expanded(outputs: th.Tensor, low: float, high: float) -> th.Tensor:
    """The values that a network's outputs z stand for: z from low to high, and exponential beyond them.

    Above, it is high + exp(z - high) - 1, and below likewise. One ruinous action or one jackpot then takes up
    little of the network's range, and leaves it precise for the others.
    """
    below, above = (beyond.clamp(0, MAX_EXPONENT) for beyond in (low - outputs, outputs - high))
    return outputs - (below.expm1() - below) + (above.expm1() - above)


def steepness(values: th.Tensor, low: float, high: float) -> th.Tensor:
    """The slope of ``expanded`` where it gives these values."""
    return 1 + th.maximum(low - values, values - high).clamp(min=0)


def td_target(rewards: th.Tensor, discounts: th.Tensor, next_values: th.Tensor) -> th.Tensor:
    """y = r + discount V(s')."""
    return rewards + discounts[:, None] * next_values


def optimistic_targets(
    online: th.Tensor, old: th.Tensor, steps: Steps, backup: Backup, length: int
) -> th.Tensor:
    """y = r + discount max (Q + optimism)(s', .), shaped (n, members), for sequences of up to ``length``.

    A target depends on the next one in its sequence, so each pass settles one more from each one's end.
    """
    after, chooser = old[steps.next_rows], (online if backup.double_q else old)[steps.next_rows]
    optimism, next_actions = steps.optimism[:, None], steps.actions.roll(-1, 0)
    wanted = steps.rewards
    for n_settled in range(length):
        traces = backup.trace * steps.follows * (n_settled > 0)
        hopes = moved_towards(after, next_actions, wanted.roll(-1, 0), traces) + optimism
        choices = moved_towards(chooser, next_actions, wanted.roll(-1, 0), traces) + optimism
        wanted = td_target(
            steps.rewards, steps.discounts, best_value(hopes, choices, steps.next_legal, steps.heads)
        )
    return wanted


def read(online: th.Tensor, old: th.Tensor, steps: Steps, double_q: bool, heads: Heads = None) -> Readings:
    here, before, after = online[steps.rows], old[steps.rows], old[steps.next_rows]
    chooser = online[steps.next_rows] if double_q else after
    if heads is None:
        own_best, past_best = (best_value(each, each, steps.legal, steps.heads) for each in (here, before))
        value = best_value(after, chooser, steps.next_legal, steps.heads)
        is_greedy = taken(after, steps.actions.roll(-1, 0)) >= value - TIE * value.abs()
        own, past = taken(here, steps.actions), taken(before, steps.actions)
        return Readings(own, own_best, past, past_best, value, is_greedy)
    head, old_head = heads
    own_best, past_best = (head.best_value(each, each, steps.legal) for each in (here, before))
    own = own_best - head.shortfall(here, steps.legal, steps.actions, steps.positions)[0]
    shortfall, is_greedy = old_head.shortfall(before, steps.legal, steps.actions, steps.positions)
    value = head.best_value(after, chooser, steps.next_legal)
    return Readings(own, own_best, past_best - shortfall.detach(), past_best, value, is_greedy.roll(-1, 0))


def unbiased_targets(values: Readings, steps: Steps, backup: Backup, length: int) -> th.Tensor:
    """y = r + discount (V(s') + c (y' - Q(s', a'))), shaped (n, members), for sequences of up to ``length``.

    This is Q(lambda) with off-policy corrections (Harutyunyan et al. 2016). c is ``trace`` if a' was greedy
    and else ``cut_trace``. Since c does not depend on how a' turned out, and y' - Q(s', a') averages to zero
    once Q is right, neither exploring nor luck moves the values that it settles at.

    The hurried estimate differs in two ways, either of which can change the best policy. A step loses its
    cost, which is a share of a positive y. And where a' was not greedy and y' beat V(s'), a share
    ``imitation`` of that excess is added, which favours luck.
    """
    value, is_greedy, past = values.next_best, values.is_next_greedy, values.past
    # A member's sequence stops at a transition that is masked from it.
    follows = steps.follows[:, None] * steps.masks.roll(-1, 0)
    traces = th.where(is_greedy, backup.trace, backup.cut_trace) * follows
    is_hurried = th.arange(past.shape[1], device=past.device) == backup.hurried
    imitation = backup.imitation * follows * ~is_greedy * is_hurried
    expected = past + backup.advantage_coef * (values.past_best - past)
    slopes, wanted = steepness(past, backup.linear_low, backup.linear_high), expected
    for _ in range(length):
        surprises, excess = (wanted - expected) / slopes, (wanted.roll(-1, 0) - value).clamp(min=0)
        later = value.clamp(backup.low, backup.high) + traces * surprises.roll(-1, 0) + imitation * excess
        wanted = td_target(steps.rewards, steps.discounts, later)
        wanted = wanted - steps.costs[:, None] * is_hurried * wanted.clamp(min=0)
    return wanted


def optimistic_errors(
    online: th.Tensor, old: th.Tensor, steps: Steps, backup: Backup, length: int
) -> th.Tensor:
    """Q(s, a) - y, where y loses a share of the target network's action gap."""
    wanted = optimistic_targets(online.detach(), old, steps, backup, length)
    wanted = wanted - backup.advantage_coef * action_gap(old[steps.rows], steps)
    return taken(online[steps.rows], steps.actions) - wanted


def unbiased_errors(outputs: Readings, steps: Steps, backup: Backup, length: int) -> th.Tensor:
    """The same with the online network's gap, which then needs no updates of the target to widen.

    Each error is divided by the ``steepness`` at Q(s, a). That does not depend on y, so Q still settles at
    y's mean, however rare or large its parts. The error's slope by the network's output is then 1.

    A hurried error is at most 1, or replaying a jackpot would shake the layers that it shares.
    """
    linear = backup.linear_low, backup.linear_high
    values = Readings._make([*(expanded(each.detach(), *linear) for each in outputs[:-1]), outputs[-1]])
    wanted = unbiased_targets(values, steps, backup, length)
    wanted = wanted - backup.advantage_coef * (values.own_best - values.own)
    errors = (values.own - wanted) / steepness(values.own, *linear)
    is_hurried = th.arange(errors.shape[1], device=errors.device) == backup.hurried
    return th.where(is_hurried, errors.clamp(-1, 1), errors) + (outputs.own - outputs.own.detach())


def mean_loss(
    online: th.Tensor, old: th.Tensor, steps: Steps, backup: Backup, length: int = 1, heads: Heads = None
) -> th.Tensor:
    """The loss's mean over transitions and members, given the online and the target network's outputs.

    The loss of an error e is e^2, or Huber's: e^2 / 2 up to |e| = 1, and |e| - 1/2 from there.
    """
    if backup.unbiased:
        errors = unbiased_errors(read(online, old, steps, backup.double_q, heads), steps, backup, length)
    else:
        errors = optimistic_errors(online, old, steps, backup, length)
    errors = errors * steps.masks
    return F.huber_loss(errors, th.zeros_like(errors)) if backup.huber else errors.square().mean()
