"""The twin of ``Optimism`` for the default bonus, which would otherwise spend most of its time in Python.

Each kernel gives up if an observation's row has yet to be worked out, and leaves that step to ``Optimism``.
"""

from typing import Any

import numpy as np

from sb3_ext.bonuses.approx.projection import Projection, bonuses, project
from sb3_ext.compiled.hashing import Random
from sb3_ext.compiled.jit import F, Indices, Matrix, kernel
from sb3_ext.networks.chain import is_loaded
from sb3_ext.observations.batches import ObservationBatch
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.ring import Ring
from sb3_ext.values.optimism import Optimism, steps_to_show
from sb3_ext.values.recent_bonuses import RecentBonuses, forget_states, rows_to_evaluate, spread_bonuses


@kernel
def _score(projection: Projection, ids: Indices, coef: float, scores: Matrix) -> bool:
    if not is_loaded(projection.chain, ids):
        return False
    values = bonuses(projection, ids)
    for env, output in np.ndindex(scores.shape):
        scores[env, output] = F(coef) * values[env, output]
    return True


@kernel
def _fill_optimism(
    projection: Projection, recent: RecentBonuses, ring: Ring, batch: Batch, coef: float
) -> bool:
    rows = rows_to_evaluate(recent, batch, F(coef))
    ids = np.empty_like(rows)
    for i, row in enumerate(rows):
        ids[i] = batch.ids[row]
    if not is_loaded(projection.chain, ids):
        return False
    if len(ids):
        spread_bonuses(recent, ring, batch, rows, bonuses(projection, ids), F(coef))
    return True


@kernel
def _observe(
    projection: Projection, recent: RecentBonuses, ring: Ring, random: Random, n_replayed: int
) -> bool:
    n_drawn = random.count
    states, outputs = steps_to_show(ring, random, ring.n_added - ring.n_envs, ring.n_envs, n_replayed)[1:3]
    if not is_loaded(projection.chain, states):
        random.count = n_drawn  # so that a run does not depend on what a table holds
        return False
    forget_states(recent, states)
    ids = np.empty(outputs.size, np.int64)
    for i in range(len(ids)):
        ids[i] = states[i // outputs.shape[1]]
    project(projection, ids, outputs.ravel())
    return True


class ProjectedOptimism(Optimism):
    """For ``ApproxRND``. Without its ``Shortcut``, this is plain ``Optimism``."""

    _projection: Projection | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_projection": None}  # it holds addresses

    def refresh(self) -> None:
        super().refresh()
        reader, shortcut = self.experience.reader, self.bonus.shortcut
        self._projection = shortcut.projection(reader) if shortcut.takes(reader) else None

    def score(self, states: ObservationBatch) -> None:
        projection, config = self._projection, self.config
        if config.thompson or not (
            projection and _score(projection, states.ids, config.action_coef, self.scores)
        ):
            super().score(states)

    def fill_optimism(self, batch: Batch, coef: float) -> None:
        projection, ring = self._projection, self.experience.ring
        if not (projection and _fill_optimism(projection, self.recent, ring, batch, coef)):
            super().fill_optimism(batch, coef)

    def observe(self) -> None:
        projection, ring, random = self._projection, self.experience.ring, self.experience.random
        if not (projection and _observe(projection, self.recent, ring, random, self.bonus.n_replayed)):
            super().observe()
