"""The twin of ``CoupledHead``'s steps, on one dimension of one row at a time.

A choice is one number here: a position if the dimension is continuous, and else a place among its outputs.
"""

import numpy as np

from sb3_ext.compiled.jit import Cube, F, Flags, FlagTable, Indices, Matrix, Single, Vector, in_place, inlined
from sb3_ext.compiled.lanes import LANES, lane, load, permutation, store, sum_of, where_positive, zeros
from sb3_ext.compiled.structs import Struct
from sb3_ext.networks.heads.curve import CELLS, N_SEGMENTS, N_TERMS, PIECES

CONTEXT = 2 * LANES
# A position this close to the best one counts as greedy, so that a trace passes through it.
NEAR = 0.25
# A dimension takes this share of its slope where a later one was not greedy, and may be the one to blame.
# Otherwise the many poor endings of a choice would hide its one good one.
BLAME = 0.3
_LOW, _MIDDLE, _HIGH, _ = CELLS
# The rounds of a knock-out within each cell: pairs of segments, fours, and the middle cell's two fours.
_PAIRS, _FOURS = (permutation([j ^ bit for j in range(LANES)]) for bit in (1, 2))
_EIGHTS = permutation([j ^ 12 * (_MIDDLE <= j < _HIGH) for j in range(LANES)])


class Head(Struct):
    """Its layout and weights, and room to work in."""

    heads: Indices
    starts: Indices
    is_fine: Flags
    weight: Matrix
    embeddings: Matrix
    weight_gradient: Matrix
    embeddings_gradient: Matrix
    by_term: Cube  # the curve's pieces
    by_segment: Cube
    segments: Vector
    hidden: Vector  # the context, and the embeddings so far
    active: Vector  # its ReLU
    scores: Vector  # of the present dimension
    tops: Vector  # for each of its outputs, the best score
    choices: Vector  # and the choice that has it
    features: Vector

    def __init__(self, heads: np.ndarray, starts: np.ndarray, is_fine: np.ndarray) -> None:
        super().__init__(heads=heads, starts=starts, is_fine=is_fine)
        self.by_term, self.by_segment = PIECES, PIECES.T.copy()
        self.hidden, self.active = np.zeros((2, CONTEXT), F)
        self.scores, self.tops, self.choices, self.features = np.zeros((4, np.diff(starts).max()), F)
        self.segments = np.arange(N_SEGMENTS, dtype=F)


@inlined
def begin(head: Head, outputs: Cube, row: int, member: int) -> None:
    """No dimension has been chosen yet."""
    for j in range(0, head.weight.shape[1], LANES):
        store(head.hidden, j, load(outputs, (row, member, head.starts[-1] + j)))


@inlined
def load_own(head: Head, k: int, outputs: Cube, row: int, member: int) -> None:
    """``scores`` become u_k."""
    for j in range(0, head.starts[k + 1] - head.starts[k], LANES):
        store(head.scores, j, load(outputs, (row, member, head.starts[k] + j)))


@inlined
def activate(head: Head) -> None:
    for j in range(0, CONTEXT, LANES):
        hidden = load(head.hidden, j)
        store(head.active, j, where_positive(hidden, hidden, zeros()))


@in_place
def couple(head: Head, k: int) -> None:
    """``scores`` go from u_k to z_k."""
    activate(head)
    weight, scores, start = head.weight, head.scores, head.starts[k]
    first, second = load(head.active, 0), load(head.active, LANES)
    for j in range(start, head.starts[k + 1]):
        scores[j - start] += sum_of(load(weight, (j, 0)) * first + load(weight, (j, LANES)) * second)


@in_place
def _find_peaks(head: Head) -> None:
    """``curve.peaks``."""
    a, b, c, by_term = zeros(), zeros(), zeros(), head.by_term
    for j in range(N_TERMS):
        weight = head.scores[j]
        a += load(by_term, (j, 0, 0)) * weight
        b += load(by_term, (j, 1, 0)) * weight
        c += load(by_term, (j, 2, 0)) * weight
    ends, span = where_positive(b + c, zeros() + 1, zeros()), c * -2
    t = where_positive(b, where_positive(span - b, b / span, ends), ends)
    tops, places = a + t * (b + t * c), (t + load(head.segments, 0)) / N_SEGMENTS
    lead = _PAIRS(tops) - tops
    tops, places = where_positive(lead, _PAIRS(tops), tops), where_positive(lead, _PAIRS(places), places)
    lead = _FOURS(tops) - tops
    tops, places = where_positive(lead, _FOURS(tops), tops), where_positive(lead, _FOURS(places), places)
    lead = _EIGHTS(tops) - tops
    tops, places = where_positive(lead, _EIGHTS(tops), tops), where_positive(lead, _EIGHTS(places), places)
    for cell, first in enumerate((_LOW, _MIDDLE, _HIGH)):
        head.tops[cell], head.choices[cell] = lane(tops, first), lane(places, first)


@inlined
def find_tops(head: Head, k: int) -> None:
    """Fill in ``tops`` and ``choices`` from ``scores``."""
    if head.is_fine[k]:
        _find_peaks(head)
    else:
        for j in range(head.starts[k + 1] - head.starts[k]):
            head.tops[j], head.choices[j] = head.scores[j], j


@in_place
def best_of(head: Head, k: int, legal: FlagTable, i: int) -> tuple[Single, Single]:
    """The best of ``scores`` that row ``i`` of ``legal`` allows, and its choice."""
    find_tops(head, k)
    top, choice, first = F(-np.inf), F(0), head.heads[k]
    for j in range(head.heads[k + 1] - first):
        is_better = legal[i, first + j] & (head.tops[j] > top)
        choice = head.choices[j] if is_better else choice
        top = head.tops[j] if is_better else top
    return top, choice


@inlined
def find_features(head: Head, k: int, choice: Single) -> tuple[int, int]:
    """Fill in ``features`` from the first of these places up to the second. The others stand for zeros."""
    if not head.is_fine[k]:
        head.features[int(choice)] = 1
        return int(choice), int(choice) + 1
    j, by_segment = min(int(choice * F(N_SEGMENTS)), N_SEGMENTS - 1), head.by_segment
    t = choice * F(N_SEGMENTS) - F(j)
    slopes = load(by_segment, (j, 1, 0)) + load(by_segment, (j, 2, 0)) * t
    store(head.features, 0, load(by_segment, (j, 0, 0)) + slopes * t)
    return 0, N_TERMS


@inlined
def value_of(head: Head, k: int, choice: Single) -> Single:
    if not head.is_fine[k]:
        return head.scores[int(choice)]
    find_features(head, k, choice)
    return sum_of(load(head.features, 0) * load(head.scores, 0))


@in_place
def embed(head: Head, k: int, choice: Single, sign: Single) -> None:
    """Add this choice to ``hidden``, or take it out again."""
    first, second, embeddings, start = zeros(), zeros(), head.embeddings, head.starts[k]
    low, high = find_features(head, k, choice)
    for j in range(low, high):
        first += load(embeddings, (start + j, 0)) * head.features[j]
        second += load(embeddings, (start + j, LANES)) * head.features[j]
    store(head.hidden, 0, load(head.hidden, 0) + first * sign)
    store(head.hidden, LANES, load(head.hidden, LANES) + second * sign)
