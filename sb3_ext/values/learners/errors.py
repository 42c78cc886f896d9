"""The twin of ``values/targets.py``: a batch's loss and its slopes, in one loop."""

import numpy as np

from sb3_ext.compiled.jit import (
    Cube,
    F,
    FlagTable,
    IndexTable,
    Indices,
    Matrix,
    Single,
    U,
    in_place,
    inlined,
    part,
)
from sb3_ext.replay.batch import Backup, Batch
from sb3_ext.values.learners.readings import (
    IS_NEXT_GREEDY,
    N_READINGS,
    NEXT_BEST,
    OWN,
    OWN_BEST,
    PAST,
    PAST_BEST,
)

MAX_EXPONENT, TIE = F(50), F(1e-6)


@part
def _expand(values: Cube, low: Single, high: Single) -> None:
    """``targets.expanded``, in place."""
    flat = values.reshape(values.size)
    for j in range(len(flat)):
        if not low <= flat[j] <= high:
            beyond = min(max(low - flat[j], flat[j] - high), MAX_EXPONENT)
            flat[j] += (np.expm1(beyond) - beyond) * (F(1) if flat[j] > high else F(-1))


@inlined
def _steepness(value: Single, low: Single, high: Single) -> Single:
    """``targets.steepness``."""
    return F(1) + max(low - value, value - high, F(0))


@inlined
def _taken(values: Cube, row: int, member: int, actions: IndexTable, i: int) -> Single:
    """``targets.taken``, for the action of transition ``i``."""
    total = values[U(row), U(member), U(actions[U(i), 0])]
    if actions.shape[1] == 1:
        return total
    for head in range(1, actions.shape[1]):
        total += values[row, member, actions[i, head]]
    return total / F(actions.shape[1])


@inlined
def _best(
    values: Cube, chooser: Cube, row: int, member: int, heads: Indices, legal: FlagTable, i: int
) -> Single:
    """``targets.best_value``, among the actions that row ``i`` of ``legal`` allows."""
    total, a = F(0), U(0)
    for head in range(1, len(heads)):
        top, value, end = F(-np.inf), F(np.nan), U(heads[U(head)])
        while a < end:
            score, own = chooser[U(row), U(member), a], values[U(row), U(member), a]
            is_better = legal[U(i), a] & (score > top)
            top, value, a = score if is_better else top, own if is_better else value, a + U(1)
        total += value
    return total / F(len(heads) - 1)


@part
def optimistic_errors(online: Cube, old: Cube, batch: Batch, backup: Backup) -> Matrix:
    """``targets.optimistic_errors``."""
    _, n_members, n_outputs = online.shape
    errors, later = np.empty((len(batch.rows), n_members), F), np.zeros(n_members, F)
    choosing, trace = online if backup.double_q else old, F(backup.trace)
    hopes, choices = np.empty((1, 1, n_outputs), F), np.empty((1, 1, n_outputs), F)
    heads, actions = batch.heads, batch.actions
    for i in range(len(errors) - 1, -1, -1):
        row, after = batch.rows[i], batch.next_rows[i]
        for k in range(n_members):
            for a in range(n_outputs):
                hopes[0, 0, a] = old[after, k, a] + batch.optimism[i, a]
                choices[0, 0, a] = choosing[after, k, a] + batch.optimism[i, a]
            for head in range(batch.actions.shape[1] if batch.follows[i] else 0):
                a = batch.actions[i + 1, head]
                hopes[0, 0, a] += trace * (later[k] - _taken(old, after, k, actions, i + 1))
                choices[0, 0, a] += trace * (later[k] - _taken(choosing, after, k, actions, i + 1))
            value = _best(hopes, choices, 0, 0, heads, batch.next_legal, i)
            later[k] = batch.rewards[i, k] + batch.discounts[i] * value
            gap = _best(old, old, row, k, heads, batch.legal, i) - _taken(old, row, k, actions, i)
            errors[i, k] = _taken(online, row, k, actions, i) - (later[k] - F(backup.advantage_coef) * gap)
    return errors


@in_place
def _read(online: Cube, old: Cube, choosing: Cube, batch: Batch, readings: Cube) -> None:
    heads, actions, legal, next_legal = batch.heads, batch.actions, batch.legal, batch.next_legal
    for i in range(len(batch.rows)):
        row, after, follows = batch.rows[i], batch.next_rows[i], batch.follows[i]
        for k in range(online.shape[1]):
            readings[OWN, i, k] = _taken(online, row, k, actions, i)
            readings[PAST, i, k] = _taken(old, row, k, actions, i)
            readings[OWN_BEST, i, k] = _best(online, online, row, k, heads, legal, i)
            readings[PAST_BEST, i, k] = _best(old, old, row, k, heads, legal, i)
            readings[NEXT_BEST, i, k] = value = _best(old, choosing, after, k, heads, next_legal, i)
            is_greedy = follows and _taken(old, after, k, actions, i + 1) >= value - TIE * abs(value)
            readings[IS_NEXT_GREEDY, i, k] = is_greedy


@part
def read(online: Cube, old: Cube, batch: Batch, double_q: bool) -> Cube:
    """``targets.read``, for a network without a head."""
    readings = np.empty((N_READINGS, len(batch.rows), online.shape[1]), F)
    _read(online, old, online if double_q else old, batch, readings)
    return readings


@part
def unbiased_errors(readings: Cube, batch: Batch, backup: Backup) -> Matrix:
    """``targets.unbiased_errors``. It expands the readings."""
    advantage_coef, n_members = F(backup.advantage_coef), readings.shape[2]
    low, high = F(backup.linear_low), F(backup.linear_high)
    if low > -np.inf or high < np.inf:
        _expand(readings[:IS_NEXT_GREEDY], low, high)
    errors = np.empty((len(batch.rows), n_members), F)
    targets, surprises = np.zeros(n_members, F), np.zeros(n_members, F)  # of the step after this one
    for i in range(len(errors) - 1, -1, -1):
        for k in range(n_members):
            value, past, own = readings[NEXT_BEST, i, k], readings[PAST, i, k], readings[OWN, i, k]
            later = min(max(value, F(backup.low)), F(backup.high))
            if batch.follows[i]:  # the rest is a toss of a coin, which is quicker without a branch
                imitated = F(backup.imitation * (k == backup.hurried)) * max(targets[k] - value, F(0))
                traced, cut = F(backup.trace) * surprises[k], F(backup.cut_trace) * surprises[k] + imitated
                extra = traced if readings[IS_NEXT_GREEDY, i, k] else cut
                later += extra if batch.masks[i + 1, k] > 0 else F(0)
            wanted = batch.rewards[i, k] + batch.discounts[i] * later
            targets[k] = wanted = wanted - batch.costs[i] * F(k == backup.hurried) * max(wanted, F(0))
            past_gap, gap = readings[PAST_BEST, i, k] - past, readings[OWN_BEST, i, k] - own
            surprises[k] = (wanted - advantage_coef * past_gap - past) / _steepness(past, low, high)
            errors[i, k] = (own + advantage_coef * gap - wanted) / _steepness(own, low, high)
            if k == backup.hurried:
                errors[i, k] = min(max(errors[i, k], F(-1)), F(1))
    return errors


@part
def loss_and_slopes(errors: Matrix, batch: Batch, huber: bool) -> float:
    """The errors' mean loss. Each becomes the slope, by its Q(s, a), of the loss's sum over the members."""
    total = 0.0
    for i in range(len(errors)):
        for k in range(errors.shape[1]):
            error = errors[i, k] * batch.masks[i, k]
            slope = min(max(error, F(-1)), F(1)) if huber else F(2) * error
            total += (error - slope / F(2)) * slope if huber else error * error
            errors[i, k] = slope / F(len(errors))
    return total / errors.size


@part
def spread(batch: Batch, by_taken: Matrix, slopes: Cube) -> None:
    """From the slopes by each Q(s, a) to those by the outputs, for a network without a head."""
    n_heads = batch.actions.shape[1]
    for i in range(len(by_taken)):
        for k in range(by_taken.shape[1]):
            for head in range(n_heads):
                slopes[batch.rows[i], k, batch.actions[i, head]] += by_taken[i, k] / F(n_heads)
