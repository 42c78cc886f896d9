"""What keeps an agent from walking in circles within one episode."""

import numpy as np

# An episode longer than this forgets its oldest observations.
MAX_OBSERVATIONS = 10_000
SHORTEST_HOLD, LONGEST_HOLD = 4, 100
# The chance of holding the action whose hold was last followed by a change.
REUSE_CHANCE = 0.5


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
    a penalty on repeats would forbid that. A hold lasts n steps or more with chance 4 / n, after Dabney et
    al. (2020), or until the observation changes.
    """

    def __init__(self, n_actions: int) -> None:
        self._n_actions = n_actions
        self._idle: set[int] = set()
        self._steps_left = 0
        self._action: int | None = None  # the last one held on this observation
        self._led_somewhere: int | None = None

    @property
    def is_holding(self) -> bool:
        return self._steps_left > 0

    def held_action(self, rng: np.random.Generator) -> int | None:
        if not self.is_holding and len(self._idle) == self._n_actions:
            self._idle.clear()  # so that every action is tried again wherever the hold leads
            self._steps_left = min(int(SHORTEST_HOLD / (1 - rng.random())), LONGEST_HOLD)
            is_new = self._led_somewhere is None or rng.random() >= REUSE_CHANCE
            self._action = int(rng.integers(self._n_actions)) if is_new else self._led_somewhere
        return self._action if self.is_holding else None

    def note(self, action: int, has_moved: bool) -> None:
        if has_moved:
            self._led_somewhere = self._led_somewhere if self._action is None else self._action
            self.clear()
        elif self.is_holding:
            self._steps_left -= 1
        else:
            self._idle.add(action)

    def clear(self) -> None:
        self._idle.clear()
        self._action, self._steps_left = None, 0
