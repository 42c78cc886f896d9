"""The twin of ``targets.read`` for a network with a ``CoupledHead``, and the slopes back through it."""

import numpy as np

from sb3_ext.compiled.jit import Cube, F, FlagTable, Matrix, Single, Vector, in_place, inlined, part
from sb3_ext.compiled.lanes import LANES, load, store, where_positive, zeros
from sb3_ext.networks.heads.dimensions import (
    BLAME,
    CONTEXT,
    NEAR,
    Head,
    activate,
    begin,
    best_of,
    couple,
    embed,
    find_features,
    load_own,
    value_of,
)
from sb3_ext.replay.batch import Batch

# The fields of ``targets.Readings``, on the first axis of an array.
OWN, OWN_BEST, PAST, PAST_BEST, NEXT_BEST, IS_NEXT_GREEDY, N_READINGS = range(7)
# For each dimension, the best choice by its own scores and by its coupled ones.
OWN_TOP, COUPLED_TOP = range(2)


@inlined
def _choice(head: Head, k: int, batch: Batch, i: int) -> Single:
    return batch.positions[i, k] if head.is_fine[k] else F(batch.actions[i, k] - head.heads[k])


@in_place
def _read_step(
    head: Head, outputs: Cube, member: int, batch: Batch, i: int, tops: Matrix
) -> tuple[Single, Single, bool]:
    """Q(s, a), V(s) and whether a counts as greedy. It fills in ``tops``."""
    row, n_heads, best, shortfall, is_greedy = batch.rows[i], len(head.is_fine), F(0), F(0), True
    begin(head, outputs, row, member)
    for k in range(n_heads):
        load_own(head, k, outputs, row, member)
        top, choice = best_of(head, k, batch.legal, i)
        best, tops[k, OWN_TOP] = best + top, choice
        if k:
            embed(head, k - 1, _choice(head, k - 1, batch, i), F(1))
            couple(head, k)
            top, choice = best_of(head, k, batch.legal, i)
        taken, tops[k, COUPLED_TOP] = _choice(head, k, batch, i), choice
        shortfall += top - value_of(head, k, taken)
        is_greedy &= abs(choice - taken) < NEAR
    return (best - shortfall) / F(n_heads), best / F(n_heads), is_greedy


@in_place
def _best_value(
    head: Head, outputs: Cube, chooser: Cube, row: int, member: int, legal: FlagTable, i: int
) -> Single:
    total = F(0)
    for k in range(len(head.is_fine)):
        load_own(head, k, chooser, row, member)
        choice = best_of(head, k, legal, i)[1]
        load_own(head, k, outputs, row, member)
        total += value_of(head, k, choice)
    return total / F(len(head.is_fine))


@part
def read_through(
    head: Head, old_head: Head, online: Cube, old: Cube, batch: Batch, double_q: bool
) -> tuple[Cube, Cube]:
    """The readings, and the online network's ``tops`` for each transition and member in turn."""
    n, n_members = len(batch.rows), online.shape[1]
    readings = np.zeros((N_READINGS, n, n_members), F)
    tops = np.empty((n * n_members, len(head.is_fine), 2), F)
    choosing = online if double_q else old
    for i in range(n):
        for m in range(n_members):
            own_tops = tops[i * n_members + m]
            readings[PAST, i, m], readings[PAST_BEST, i, m], is_greedy = _read_step(
                old_head, old, m, batch, i, own_tops
            )
            readings[IS_NEXT_GREEDY, i - 1, m] = is_greedy
            readings[OWN, i, m], readings[OWN_BEST, i, m], _ = _read_step(head, online, m, batch, i, own_tops)
            readings[NEXT_BEST, i, m] = _best_value(
                head, old, choosing, batch.next_rows[i], m, batch.next_legal, i
            )
    return readings, tops


@in_place
def _add_features(head: Head, k: int, choice: Single, factor: Single, target: Vector, start: int) -> None:
    if head.is_fine[k]:
        find_features(head, k, choice)
        store(target, start, load(target, start) + load(head.features, 0) * factor)
    else:
        target[start + int(choice)] += factor


@in_place
def _back_through_coupling(head: Head, k: int, by_scores: Vector, by_hidden: Vector) -> None:
    activate(head)
    start, gradient = head.starts[k], head.weight_gradient
    for at in range(0, CONTEXT, LANES):
        active, total = load(head.active, at), zeros()
        for j in range(head.starts[k + 1] - start):
            store(gradient, (start + j, at), load(gradient, (start + j, at)) + active * by_scores[j])
            total += load(head.weight, (start + j, at)) * by_scores[j]
        store(by_hidden, at, load(by_hidden, at) + where_positive(active, total, zeros()))


@in_place
def _back_through_embedding(head: Head, k: int, choice: Single, by_hidden: Vector) -> None:
    embed(head, k, choice, F(-1))
    start, gradient = head.starts[k], head.embeddings_gradient
    low, high = find_features(head, k, choice)
    for j in range(low, high):
        for at in range(0, CONTEXT, LANES):
            store(
                gradient,
                (start + j, at),
                load(gradient, (start + j, at)) + load(by_hidden, at) * head.features[j],
            )


@part
def spread_through(
    head: Head, online: Cube, batch: Batch, tops: Cube, by_taken: Matrix, slopes: Cube
) -> None:
    """Given the loss's slopes by each Q(s, a), add to those by the outputs and to the head's gradients."""
    n_heads, n_members = len(head.is_fine), online.shape[1]
    by_scores, by_hidden = np.empty(len(head.scores), F), np.empty(CONTEXT, F)
    for i in range(len(by_taken)):
        for m in range(n_members):
            share, by_outputs, at = by_taken[i, m] / F(n_heads), slopes[batch.rows[i], m], i * n_members + m
            begin(head, online, batch.rows[i], m)
            for k in range(n_heads - 1):
                embed(head, k, _choice(head, k, batch, i), F(1))
            by_hidden.fill(0)
            blame = share
            for k in range(n_heads - 1, -1, -1):
                start, size = head.starts[k], head.starts[k + 1] - head.starts[k]
                taken, top = _choice(head, k, batch, i), tops[at, k, COUPLED_TOP]
                by_scores[:size] = 0
                _add_features(head, k, taken, blame, by_scores, 0)
                _add_features(head, k, top, -blame, by_scores, 0)
                _add_features(head, k, tops[at, k, OWN_TOP], share, by_outputs, start)
                for j in range(size):
                    by_outputs[start + j] += by_scores[j]
                if k:
                    _back_through_coupling(head, k, by_scores, by_hidden)
                    _back_through_embedding(head, k - 1, _choice(head, k - 1, batch, i), by_hidden)
                if abs(taken - top) >= NEAR:
                    blame = share * F(BLAME)
            for j in range(head.weight.shape[1]):
                by_outputs[head.starts[n_heads] + j] += by_hidden[j]
