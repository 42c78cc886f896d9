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


@part
def _loss_and_slopes(values: Cube, old_values: Cube, steps: Steps, backup: Backup, slopes: Cube) -> float:
    """``targets.mean_loss``. ``slopes`` gains its sum over the members' derivative by ``values``."""
    rows, next_rows, actions, rewards, discounts, follows, optimism, costs, masks = steps
    double_q, advantage_coef, huber, peng, trace, cut_trace, low, high = backup
    n, (_, n_members, n_actions) = len(rows), values.shape
    later, total = np.zeros(n_members, F), 0.0
    for i in range(n - 1, -1, -1):
        row, after, action = rows[i], next_rows[i], actions[i]
        for k in range(n_members):
            is_followed = len(follows) > 0 and follows[i] and (len(masks) == 0 or masks[i + 1, k] > 0)
            next_action = actions[i + 1] if is_followed else -1
            value, top, taken, best = F(0), F(0), F(0), old_values[row, k, 0]
            for a in range(n_actions):
                old = old_values[after, k, a]
                chooser = values[after, k, a] if double_q else old
                if a == next_action and not peng:
                    old, chooser = old + trace * (later[k] - old), chooser + trace * (later[k] - chooser)
                if len(optimism):
                    extra = optimism[i, min(a, optimism.shape[1] - 1)]
                    old, chooser = old + extra, chooser + extra
                if a == 0 or chooser > top:
                    value, top = old, chooser
                taken, best = old if a == next_action else taken, max(best, old_values[row, k, a])
            if peng and next_action >= 0:
                value += (cut_trace if taken < value and later[k] < value else trace) * (later[k] - value)
            value = low if value < low else high if value > high else value
            later[k] = wanted = rewards[i, min(k, rewards.shape[1] - 1)] + discounts[i] * value
            if len(costs):
                wanted -= costs[i] * max(wanted, F(0))
            wanted -= advantage_coef * (best - old_values[row, k, action])
            error = (values[row, k, action] - wanted) * (masks[i, k] if len(masks) else F(1))
            slope = min(max(error, F(-1)), F(1)) if huber else F(2) * error
            total += (error - slope / F(2)) * slope if huber else error * error
            slopes[row, k, action] += slope / F(n)
    return total / (n * n_members)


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
    if len(target) and advantage_coef:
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
