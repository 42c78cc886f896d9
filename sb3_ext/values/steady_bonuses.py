"""The values of a bonus that learns in batches, kept from one batch to the next."""

from typing import Any

import numpy as np

from sb3_ext.bonuses.driver import BonusDriver
from sb3_ext.observations.batches import Reader

MAX_KEPT = 2**16


class SteadyBonuses:
    """Replay meets the same states on every step, and asking torch again would give the same values."""

    def __init__(self, driver: BonusDriver, reader: Reader) -> None:
        self.driver, self.reader = driver, reader
        # A subclass may have changed anything, so it does not inherit this.
        is_steady = vars(type(driver.bonus)).get("_changes_only_with_a_batch")
        self._waiting: Any = driver.bonus.waiting if is_steady else None
        self._known: dict[int, list[float]] = {}
        self._n_batches = 0

    def forget(self) -> None:
        self._known.clear()

    def values(self, ids: np.ndarray) -> np.ndarray:
        """``driver.values``, in which an observation may occur many times."""
        known, driver, reader = self._known, self.driver, self.reader
        if self._waiting is None or reader.normaliser is not None:
            distinct, rows = np.unique(ids, return_inverse=True)
            return driver.values(reader.of_ids(distinct))[rows]
        n_batches = self._waiting.n_batches
        if n_batches != self._n_batches or len(known) > MAX_KEPT:
            self._n_batches = n_batches
            self.forget()
        listed = ids.tolist()
        if new := [own for own in dict.fromkeys(listed) if own not in known]:
            known.update(zip(new, driver.values(reader.of_ids(np.array(new))).tolist(), strict=True))
        return np.array(list(map(known.__getitem__, listed)), np.float32)
