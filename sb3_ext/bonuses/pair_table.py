"""An exact fast path for the projection predictor, when features are frozen and states repeat."""

from collections.abc import Callable
from itertools import filterfalse

import numpy as np

from sb3_ext.bonuses.base import KeyedBatch
from sb3_ext.bonuses.gradients import Block, Features
from sb3_ext.bonuses.predictors import ProjectionPredictor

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
        features_of: Callable[[KeyedBatch], Features],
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
        pairs = self._capacity * n_actions
        # Rows a power of two apart would fight over the same cache lines.
        self._gram = np.empty((pairs, pairs + 16), np.float32)
        self._errors = np.zeros((pairs, predictor.gap.shape[1]), np.float32)
        self._weights = np.zeros_like(self._errors)
        self._updates = 0

    def find(self, batch: KeyedBatch) -> np.ndarray | None:
        """Each observation's place in the table, or None if there is no room for the new ones."""
        places = self._places
        if missing := list(dict.fromkeys(filterfalse(places.__contains__, batch.keys))):
            if len(places) + len(missing) > self._capacity:
                return None
            self._add(batch.with_keys(missing))
        return np.fromiter(map(places.__getitem__, batch.keys), np.intp, len(batch.keys))

    def errors(self, places: np.ndarray) -> np.ndarray:
        """The signed errors, shaped (batch, actions, k)."""
        return self._errors.reshape(self._capacity, self._n_actions, -1).take(places, 0)

    def update(self, places: np.ndarray, actions: np.ndarray) -> None:
        """``ProjectionPredictor.update`` on these pairs."""
        pairs, used = places * self._n_actions + actions, len(self._places) * self._n_actions
        errors, rows = self._errors[:used], self._gram[pairs, :used]
        weights = self._predictor.solve(rows.take(pairs, 1), errors.take(pairs, 0))
        errors += rows.T @ weights
        # A pair may be given twice; then each copy carries the sum.
        self._weights[pairs] += (pairs[:, None] == pairs).astype(np.float32) @ weights
        self._updates += 1
        if self._updates % FLUSH_INTERVAL == 0:
            errors[np.abs(errors) < 1e-12] = 0  # before they fade into slow denormals

    def add_pending(self, gap: np.ndarray) -> None:
        """Add to ``gap``, in place, all the updates made through this table."""
        if count := len(self._places):
            weights = self._weights[: count * self._n_actions].reshape(count, self._n_actions, -1)
            self._first(count).add_to(gap, weights)

    def _first(self, count: int) -> Features:
        return Features([Block(x[:count], s[:count]) for x, s in self._blocks])

    def _add(self, batch: KeyedBatch) -> None:
        features = self._features_of(batch)
        if not self._blocks:
            self._blocks = [
                Block(*(np.empty((self._capacity, *part.shape[1:]), np.float32) for part in block))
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
        settled = self._predictor.errors(features).reshape(len(rows), -1)
        self._errors[first:last] = settled + rows @ self._weights[:last]
