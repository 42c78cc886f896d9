"""What keeps an agent from walking in circles within one episode."""

import numpy as np

# An episode longer than this forgets its oldest observations.
MAX_OBSERVATIONS = 10_000
HOLD_CHANCE, LONGEST_HOLD = 0.5, 100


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


class Persistence:
    """Holds a random action for a while, once no action has changed the observation.

    The agent may then be among states that look alike, where only repeating an action gets it anywhere and
    a penalty on repeats would forbid that. A hold lasts n steps or more with chance 1 / n, as in Dabney et
    al. (2020), or until the observation changes.
    """

    def __init__(self, n_actions: int) -> None:
        self._n_actions = n_actions
        self._idle: set[int] = set()
        self._action = self._steps_left = 0

    @property
    def is_holding(self) -> bool:
        return self._steps_left > 0

    def held_action(self, rng: np.random.Generator) -> int | None:
        if not self.is_holding and len(self._idle) == self._n_actions and rng.random() < HOLD_CHANCE:
            self._steps_left = min(int(1 / (1 - rng.random())), LONGEST_HOLD)
            self._action = int(rng.integers(self._n_actions))
        return self._action if self.is_holding else None

    def note(self, action: int, has_moved: bool) -> None:
        if has_moved:
            self.clear()
        else:
            self._idle.add(action)
            self._steps_left = max(self._steps_left - 1, 0)

    def clear(self) -> None:
        self._idle.clear()
        self._steps_left = 0
