"""A batch's Q-values, and its loss and gradient: the whole of an update but the optimiser's step."""

from typing import Annotated, Any

import numba
import numpy as np

from sb3_ext.compiled import mlp
from sb3_ext.compiled.jit import Cube, F, Flags, Indices, Matrix, Vector, kernel, part, tuple_of
from sb3_ext.compiled.mlp import Shape
from sb3_ext.compiled.sparse import Rows, add_outer_products

# As in agents/targets.py. An array that is not given has no rows.
Steps = Annotated[Any, tuple_of(Indices, Indices, Indices, Matrix, Vector, Flags, Matrix, Vector, Matrix)]
Backup = Annotated[Any, numba.float32[::1]]
MAX_EXPONENT = F(50)


@part
def _expand(values: Cube, linear_range: float) -> None:
    """``targets.expanded``, in place."""
    flat = values.reshape(values.size)
    for j in range(len(flat)):
        if flat[j] < -linear_range:
            beyond = min(-flat[j] - linear_range, MAX_EXPONENT)
            flat[j] += beyond - np.expm1(beyond)


@part
def _best(values: Cube, row: int, member: int) -> int:
    best = 0
    for action in range(1, values.shape[2]):
        best = action if values[row, member, action] > values[row, member, best] else best
    return best


@part
def _optimistic_errors(values: Cube, old_values: Cube, steps: Steps, backup: Backup) -> Matrix:
    """``targets.optimistic_errors``."""
    rows, next_rows, actions, rewards, discounts, follows, optimism, _, _ = steps
    double_q, advantage_coef, _, _, trace, _, _, _, _, _ = backup
    _, n_members, n_actions = values.shape
    errors, later = np.empty((len(rows), n_members), F), np.zeros(n_members, F)
    for i in range(len(rows) - 1, -1, -1):
        row, after, action = rows[i], next_rows[i], actions[i]
        next_action = actions[i + 1] if len(follows) > 0 and follows[i] else -1
        for k in range(n_members):
            value, top = F(0), F(0)
            for a in range(n_actions):
                old = old_values[after, k, a]
                chooser = values[after, k, a] if double_q else old
                if a == next_action:
                    old, chooser = old + trace * (later[k] - old), chooser + trace * (later[k] - chooser)
                if len(optimism):
                    extra = optimism[i, min(a, optimism.shape[1] - 1)]
                    old, chooser = old + extra, chooser + extra
                if a == 0 or chooser > top:
                    value, top = old, chooser
            later[k] = rewards[i, min(k, rewards.shape[1] - 1)] + discounts[i] * value
            gap = old_values[row, k, _best(old_values, row, k)] - old_values[row, k, action]
            errors[i, k] = values[row, k, action] - (later[k] - advantage_coef * gap)
    return errors


@part
def _unbiased_errors(values: Cube, old_values: Cube, steps: Steps, backup: Backup) -> Matrix:
    """``targets.unbiased_errors``. It expands both arrays of values."""
    rows, next_rows, actions, rewards, discounts, follows, _, costs, masks = steps
    double_q, advantage_coef, _, _, trace, cut_trace, imitation, low, high, linear_range = backup
    if linear_range < np.inf:
        _expand(values, linear_range)
        _expand(old_values, linear_range)
    n_members = values.shape[1]
    errors = np.empty((len(rows), n_members), F)
    targets, surprises = np.zeros(n_members, F), np.zeros(n_members, F)  # of the step after this one
    for i in range(len(rows) - 1, -1, -1):
        row, after, action = rows[i], next_rows[i], actions[i]
        for k in range(n_members):
            value = old_values[after, k, _best(values if double_q else old_values, after, k)]
            later = low if value < low else high if value > high else value
            if follows[i] and (len(masks) == 0 or masks[i + 1, k] > 0):
                if old_values[after, k, actions[i + 1]] >= value:
                    later += trace * surprises[k]
                else:
                    later += cut_trace * surprises[k] + imitation * max(targets[k] - value, F(0))
            wanted = rewards[i, min(k, rewards.shape[1] - 1)] + discounts[i] * later
            if len(costs):
                wanted -= costs[i] * max(wanted, F(0))
            old, own = old_values[row, k, action], values[row, k, action]
            old_gap = old_values[row, k, _best(old_values, row, k)] - old
            targets[k] = wanted
            surprises[k] = (wanted - advantage_coef * old_gap - old) / max(F(1) - old - linear_range, F(1))
            gap = values[row, k, _best(values, row, k)] - own
            errors[i, k] = (own + advantage_coef * gap - wanted) / max(F(1) - own - linear_range, F(1))
    return errors


@part
def _loss_and_slopes(values: Cube, old_values: Cube, steps: Steps, backup: Backup, slopes: Cube) -> float:
    """``targets.mean_loss``. ``slopes`` gains its sum over the members' derivative by the outputs."""
    rows, _, actions, _, _, _, _, _, masks = steps
    _, _, huber, unbiased, _, _, _, _, _, _ = backup
    if unbiased:
        errors = _unbiased_errors(values, old_values, steps, backup)
    else:
        errors = _optimistic_errors(values, old_values, steps, backup)
    total = 0.0
    for i in range(len(rows) - 1, -1, -1):
        for k in range(errors.shape[1]):
            error = errors[i, k] * (masks[i, k] if len(masks) else F(1))
            slope = min(max(error, F(-1)), F(1)) if huber else F(2) * error
            total += (error - slope / F(2)) * slope if huber else error * error
            slopes[rows[i], k, actions[i]] += slope / F(len(rows))
    return total / errors.size


@part
def _add_prior(values: Cube, prior: Cube, scale: float) -> None:
    own, other = values.reshape(values.size), prior.reshape(prior.size)
    for j in range(len(own)):
        own[j] += scale * other[j]


@kernel
def q_values(rows: Rows, weights: Vector, prior: Vector, prior_scale: float, shape: Shape) -> Cube:
    """f + prior_scale p, shaped (batch, members, actions)."""
    values = mlp.forward(rows, weights, shape, False)[0]
    if len(prior):
        _add_prior(values, mlp.forward(rows, prior, shape, False)[0], prior_scale)
    return values


@part
def _target_values(rows: Rows, target: Vector, shape: Shape, needed: Indices) -> Cube:
    """f of the target network in the ``needed`` rows, and zero in the others."""
    bounds, columns, entries = rows
    places, chosen, count = np.full(len(bounds), -1, np.int64), np.empty((len(needed), 2), np.int64), 0
    for row in needed:
        if places[row] < 0:
            places[row], chosen[count, 0], chosen[count, 1] = count, bounds[row, 0], bounds[row, 1]
            count += 1
    found = mlp.forward((chosen[:count], columns, entries), target, shape, False)[0]
    values = np.zeros((len(bounds), found.shape[1], found.shape[2]), F)
    for row in needed:
        for k in range(found.shape[1]):
            for a in range(found.shape[2]):
                values[row, k, a] = found[places[row], k, a]
    return values


@kernel
def loss_and_gradient(
    rows: Rows,
    steps: Steps,
    backup: Backup,
    weights: Vector,
    target: Vector,
    prior: Vector,
    prior_scale: float,
    shape: Shape,
    gradient: Vector,
    touched: Flags,
) -> float:
    """The mean loss. It fills in ``gradient``, which must be zero, and flags the inputs that have any.

    The rows that were acted on come first. With no ``target`` weights, the online ones serve.
    """
    (bounds, columns, entries), double_q, advantage_coef, n_acted = rows, backup[0], backup[1], 0
    for row in steps[0]:
        n_acted = max(n_acted, row + 1)
    acted = bounds[:n_acted], columns, entries
    values, tape = mlp.forward(rows if double_q or not len(target) else acted, weights, shape, True)
    old = values
    if len(target) and (advantage_coef or backup[3]):
        old = mlp.forward(rows, target, shape, False)[0]
    elif len(target):
        old = _target_values(rows, target, shape, steps[1])
    if len(prior):
        fixed = mlp.forward(rows, prior, shape, False)[0]
        _add_prior(values, fixed, prior_scale)
        if len(target):
            _add_prior(old, fixed, prior_scale)
    slopes = np.zeros((n_acted, values.shape[1], values.shape[2]), F)
    loss = _loss_and_slopes(values, old, steps, backup, slopes)
    signals = mlp.backward(slopes, tape, weights, gradient, shape)
    add_outer_products(acted, signals, mlp.first_weight(gradient, shape), shape[1], touched)
    return loss
