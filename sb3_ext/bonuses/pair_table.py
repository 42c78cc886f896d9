"""An exact fast path for the projection predictor, when features are frozen and states repeat."""

from collections.abc import Callable
from itertools import filterfalse

import numpy as np
import torch as th

from sb3_ext.bonuses.base import KeyedBatch
from sb3_ext.bonuses.gradients import Block, Features
from sb3_ext.bonuses.predictors import ProjectionPredictor
from sb3_ext.networks import Inputs, to_device

MAX_PAIRS = 4096  # a Gram matrix of 64 MB
MAX_FEATURE_FLOATS = 2**25
FLUSH_INTERVAL = 64


class PairTable:
    """The features, Gram matrix and present errors of every state met so far, for all actions.

    An update adds X' w to the gap, which changes the error of any pair by phi X' w: a few rows of
    the Gram matrix. So the table keeps the errors current and only sums up w. The true gap is the
    predictor's plus ``pending``. Each state's features are computed once, when it is first met.
    """

    def __init__(
        self,
        features_of: Callable[[Inputs], Features],
        predictor: ProjectionPredictor,
        n_actions: int,
        floats_per_state: int,
    ) -> None:
        self._features_of = features_of
        self._predictor = predictor
        self._n_actions = n_actions
        self._capacity = min(MAX_PAIRS // n_actions, MAX_FEATURE_FLOATS // floats_per_state)
        self._places: dict[bytes, int] = {}
        self._blocks: list[Block] = []
        pairs, gap = self._capacity * n_actions, predictor.gap
        self._gram = gap.new_empty(pairs, pairs)
        self._errors = gap.new_zeros(self._capacity, n_actions, gap.shape[1])
        self._weights = th.zeros_like(self._errors)
        self._updates = 0

    def find(self, batch: KeyedBatch) -> th.Tensor | None:
        """Each observation's place in the table, or None if there is no room for the new ones."""
        places = self._places
        if missing := list(dict.fromkeys(filterfalse(places.__contains__, batch.keys))):
            if len(places) + len(missing) > self._capacity:
                return None
            self._add(batch.with_keys(missing))
        return to_device(np.array(list(map(places.__getitem__, batch.keys))), self._gram.device)

    def errors(self, places: th.Tensor) -> th.Tensor:
        """The signed errors, shaped (batch, actions, k)."""
        return self._errors.index_select(0, places)

    def update(self, places: th.Tensor, actions: th.Tensor) -> None:
        """``ProjectionPredictor.update`` on these pairs."""
        pairs, errors = actions.add(places, alpha=self._n_actions), self._pair_errors
        rows = self._pair_gram.index_select(0, pairs)
        weights = self._predictor.solve(rows.index_select(1, pairs), errors.index_select(0, pairs))
        errors.addmm_(rows.T, weights)
        self._pair_weights.index_add_(0, pairs, weights)
        self._updates += 1
        if self._updates % FLUSH_INTERVAL == 0:
            errors.masked_fill_(errors.abs() < 1e-12, 0)  # before they fade into slow denormals

    def add_pending(self, gap: th.Tensor) -> None:
        """Add to ``gap``, in place, all the updates made through this table."""
        if count := len(self._places):
            self._first(count).add_to(gap, self._weights[:count])

    def _first(self, count: int) -> Features:
        return Features([Block(x[:count], s[:count]) for x, s in self._blocks])

    def _add(self, batch: KeyedBatch) -> None:
        features = self._features_of(batch.inputs)
        if not self._blocks:
            self._blocks = [
                Block(*(part.new_empty(self._capacity, *part.shape[1:]) for part in block))
                for block in features.blocks
            ]
        start, end = len(self._places), len(self._places) + len(batch.keys)
        for stored, block in zip(self._blocks, features.blocks, strict=True):
            stored.inputs[start:end], stored.signals[start:end] = block
        self._places.update(zip(batch.keys, range(start, end), strict=True))

        rows = features.gram(self._first(end))
        first, last = start * self._n_actions, end * self._n_actions
        self._gram[first:last, :last] = rows
        self._gram[:last, first:last] = rows.T
        self._pair_gram = self._gram[:, :last]
        self._pair_errors, self._pair_weights = (t[:end].flatten(0, 1) for t in (self._errors, self._weights))
        pending = rows @ self._pair_weights
        self._errors[start:end] = self._predictor(features) + pending.unflatten(0, (-1, self._n_actions))
