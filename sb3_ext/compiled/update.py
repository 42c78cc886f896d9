"""A batch's Q-values, and its loss and gradient: the whole of an update but the optimiser's step."""

import numpy as np

from sb3_ext.compiled.batch import Backup, Batch
from sb3_ext.compiled.dense import add_transposed_times
from sb3_ext.compiled.errors import loss_and_slopes
from sb3_ext.compiled.jit import Cube, F, Indices, Matrix, Single, Vector, inlined, kernel, part
from sb3_ext.compiled.mlp import Network, backward, first_weights, forward
from sb3_ext.compiled.sparse import Rows, add_outer_products


@part
def _copy(source: Cube, row: int, target: Cube, place: int, size: int) -> None:
    own, other = target.ravel()[place * size :], source.ravel()[row * size :]
    for j in range(size):
        own[j] = other[j]


@part
def _add_prior(values: Cube, prior: Cube, scale: Single) -> None:
    own, other = values.reshape(values.size), prior.reshape(prior.size)
    for j in range(len(own)):
        own[j] += scale * other[j]


@part
def _prior_values(network: Network, rows: Rows, memory: Matrix, ids: Indices) -> Cube:
    """p never changes, so only the rows that are not remembered need a pass."""
    (bounds, columns, entries), known, (n_slots, n_members, n_outputs) = (
        rows,
        network.prior_ids,
        network.prior_values.shape,
    )
    if not n_slots:
        return forward(network, network.prior, rows, memory, False)[0]
    values, size = np.empty((len(bounds), n_members, n_outputs), F), n_members * n_outputs
    places, new_bounds, count = np.empty(len(bounds), np.int64), np.empty_like(bounds), 0
    for i in range(len(bounds)):
        if known[ids[i] % n_slots] == ids[i]:
            _copy(network.prior_values, ids[i] % n_slots, values, i, size)
        else:
            places[count], new_bounds[count, 0], new_bounds[count, 1] = i, bounds[i, 0], bounds[i, 1]
            count += 1
    if count:
        new = forward(network, network.prior, (new_bounds[:count], columns, entries), memory, False)[0]
        for row, i in enumerate(places[:count]):
            known[ids[i] % n_slots] = ids[i]
            _copy(new, row, values, i, size)
            _copy(new, row, network.prior_values, ids[i] % n_slots, size)
    return values


@inlined
def _by_estimate(network: Network, values: Cube) -> Cube:
    n_outputs = values.shape[1] * values.shape[2] // network.n_estimates
    return values.reshape((len(values), network.n_estimates, n_outputs))


@kernel
def q_values(network: Network, weights: Vector, rows: Rows, memory: Matrix) -> Cube:
    """f + prior_scale p, shaped (batch, estimates, outputs)."""
    values = forward(network, weights, rows, memory, False)[0]
    if len(network.prior):
        _add_prior(values, forward(network, network.prior, rows, memory, False)[0], F(network.prior_scale))
    return _by_estimate(network, values)


@kernel
def loss_and_gradient(network: Network, rows: Rows, batch: Batch, backup: Backup) -> float:
    """The mean loss. It fills in the network's gradient, and flags the inputs that have any."""
    (bounds, columns, entries), has_target = rows, len(network.target) > 0
    acted = bounds[: batch.n_acted], columns, entries
    online, tape = forward(
        network, network.weights, acted if has_target and not backup.double_q else rows, batch.memory, True
    )
    old = forward(network, network.target, rows, batch.memory, False)[0] if has_target else online
    if len(network.prior):
        fixed = _prior_values(network, rows, batch.memory, batch.ids)
        _add_prior(online, fixed, F(network.prior_scale))
        if has_target:
            _add_prior(old, fixed, F(network.prior_scale))
    slopes = np.zeros((batch.n_acted, online.shape[1], online.shape[2]), F)
    online, old = _by_estimate(network, online), _by_estimate(network, old)
    loss = loss_and_slopes(online, old, batch, backup, _by_estimate(network, slopes))
    signals = backward(network, slopes, tape)
    of_features, of_memory = first_weights(network, network.gradient)
    n_features = len(network.touched) - network.memory_size
    add_outer_products(acted, signals, of_features, network.by_input, network.touched[:n_features])
    if network.memory_size:
        add_transposed_times(batch.memory[: batch.n_acted], signals, of_memory)
        network.touched[n_features:] = True
    return loss
