"""Counts within one episode, which keep an agent from walking in circles."""

import numpy as np

# An episode longer than this forgets its oldest observations.
MAX_OBSERVATIONS = 10_000


class EpisodeCounts:
    """How often each exact observation and action have occurred in one env's present episode."""

    def __init__(self, n_actions: int) -> None:
        self._unseen = np.zeros(n_actions, np.float32)
        self._counts: dict[int, np.ndarray] = {}  # by hash, so that large images are not kept alive

    def __len__(self) -> int:
        return len(self._counts)

    def __getitem__(self, key: bytes) -> np.ndarray:
        return self._counts.get(hash(key), self._unseen)

    def add(self, key: bytes, action: int) -> None:
        self._counts.setdefault(hash(key), self._unseen.copy())[action] += 1
        if len(self._counts) > MAX_OBSERVATIONS:
            del self._counts[next(iter(self._counts))]

    def clear(self) -> None:
        self._counts.clear()
