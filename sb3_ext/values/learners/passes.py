"""A batch's Q-values, and its loss and gradient: the whole of an update but the optimiser's step."""

import numpy as np

from sb3_ext.compiled.jit import Cube, F, Indices, Matrix, Single, in_place, kernel, part
from sb3_ext.compiled.lanes import LANES, load, store
from sb3_ext.compiled.scratch import clear_scratch
from sb3_ext.compiled.structs import Struct
from sb3_ext.networks.chain import Chain, backward, estimates, forward, is_loaded, run
from sb3_ext.replay.batch import Backup, Batch
from sb3_ext.values.learners.errors import loss_and_slopes, optimistic_errors, read, spread, unbiased_errors
from sb3_ext.values.learners.readings import read_through, spread_through


class Chains(Struct):
    """One value's networks, compiled."""

    online: Chain
    average: Chain
    has_target: bool
    target: Chain
    prior_scale: float  # 0 if there is no prior
    prior: Chain
    prior_ids: Indices  # the observations whose prior values are remembered, each in the slot of its id
    prior_values: Cube


@in_place
def _copy(source: Matrix, row: int, target: Matrix, place: int) -> None:
    for j in range(0, source.shape[1], LANES):
        store(target, (place, j), load(source, (row, j)))


@part
def _add_prior(values: Cube, prior: Cube, scale: Single) -> None:
    own, other = values.ravel(), prior.ravel()
    for j in range(len(own)):
        own[j] += scale * other[j]


@part
def _prior_values(chains: Chains, ids: Indices, memory: Matrix) -> Cube:
    """p never changes, so only the rows that are not remembered need a pass."""
    known, (n_slots, n_members, n_outputs) = chains.prior_ids, chains.prior_values.shape
    if not n_slots:
        return estimates(chains.prior, ids, memory)
    size = n_members * n_outputs
    values, remembered = np.empty((len(ids), size), F), chains.prior_values.reshape((n_slots, size))
    places, new_ids, count = np.empty_like(ids), np.empty_like(ids), 0
    for i, own in enumerate(ids):
        if known[own % n_slots] == own:
            _copy(remembered, own % n_slots, values, i)
        else:
            places[count], new_ids[count] = i, own
            count += 1
    if count:
        new = estimates(chains.prior, new_ids[:count], memory).reshape((count, size))
        for row, own in enumerate(new_ids[:count]):
            known[own % n_slots] = own
            _copy(new, row, values, places[row])
            _copy(new, row, remembered, own % n_slots)
    return values.reshape((len(ids), n_members, n_outputs))


@kernel
def q_values(chains: Chains, ids: Indices, memory: Matrix, is_average: bool) -> Cube:
    """f + prior_scale p, shaped (batch, estimates, outputs), or nothing until the rows are loaded."""
    if not is_loaded(chains.online, ids):
        return np.empty((0, 0, 0), F)
    values = estimates(chains.average if is_average else chains.online, ids, memory)
    if chains.prior_scale:
        _add_prior(values, _prior_values(chains, ids, memory), F(chains.prior_scale))
    return values


@kernel
def core_outputs(chains: Chains, ids: Indices, memory: Matrix) -> Matrix:
    """Those of the average network, or nothing until the rows are loaded."""
    if not is_loaded(chains.online, ids):
        return np.empty((0, 0), F)
    clear_scratch()
    tape = [memory]
    run(chains.average.trunk[: chains.average.core + 1], ids, tape)
    return tape[-1].copy()


@part
def loss_and_gradient(chains: Chains, batch: Batch, backup: Backup) -> float:
    """The mean loss. It fills in the online network's gradient. The rows must be loaded."""
    clear_scratch()
    ids, memory = batch.ids[: batch.n_ids], batch.memory
    # The target goes first, so that both passes use the same piece of the processor's cache.
    old = estimates(chains.target, ids, memory) if chains.has_target else np.empty((0, 0, 0), F)
    needs_all = backup.double_q or not chains.has_target
    online, tape = forward(chains.online, ids if needs_all else ids[: batch.n_acted], memory, True)
    old = old if chains.has_target else online
    if chains.prior_scale:
        fixed = _prior_values(chains, ids, memory)
        _add_prior(online, fixed, F(chains.prior_scale))
        if chains.has_target:
            _add_prior(old, fixed, F(chains.prior_scale))
    slopes = np.zeros((batch.n_acted, online.shape[1], online.shape[2]), F)
    if chains.online.has_head:
        head = chains.online.head
        readings, tops = read_through(head, chains.target.head, online, old, batch, backup.double_q)
        errors = unbiased_errors(readings, batch, backup)
        loss = loss_and_slopes(errors, batch, backup.huber)
        spread_through(head, online, batch, tops, errors, slopes)
    else:
        if backup.unbiased:
            errors = unbiased_errors(read(online, old, batch, backup.double_q), batch, backup)
        else:
            errors = optimistic_errors(online, old, batch, backup)
        loss = loss_and_slopes(errors, batch, backup.huber)
        spread(batch, errors, slopes)
    backward(chains.online, ids, tape, slopes)
    return loss
