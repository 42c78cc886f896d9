"""Sufficient statistics for least-squares value iteration, on a table or on linear features.

Both kinds solve the same regression. With r the rewards, V the values of the next states, z standard
normal and ridge = v / lambda,

    theta = (X'X + ridge I)^-1 (X'(r + gamma V) + ridge prior_mean + noise (X'X + ridge I)^(1/2) z).

With ``noise`` = sqrt(v), the last term is distributed as the sum of N(0, v) on every reward and
N(0, lambda I) on the prior mean. So RLSVI's perturbed data never have to be stored.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from hashlib import blake2b

import numpy as np
import torch as th
from scipy.linalg import cho_solve

from sb3_ext.classic.base import Statistics
from sb3_ext.classic.regression import MAX_FEATURES

Backup = Callable[[np.ndarray], np.ndarray]
FINGERPRINT_BYTES = 16
TERMINAL = -1


def fingerprint(observation: np.ndarray) -> bytes:
    """A short name for an observation. Hashing only what is not zero makes large one-hots cheap."""
    flat = observation.ravel()
    (where,) = (flat != 0).nonzero()
    entries = where.astype(np.int64).tobytes() + flat[where].astype(np.float64).tobytes()
    return blake2b(entries, digest_size=FINGERPRINT_BYTES).digest()


def with_row(array: np.ndarray, row: int) -> np.ndarray:
    """``array``, padded with zeros if it has no such row. Doubling keeps the mean cost constant."""
    if row < len(array):
        return array
    return np.concatenate([array, np.zeros((row + 1, *array.shape[1:]), array.dtype)])


class Experience(Statistics, ABC):
    """Numbers the distinct observations. Memory grows with those, and not with the number of steps."""

    def __init__(self, n_actions: int, max_states: int) -> None:
        self.n_actions, self.max_states = n_actions, max_states
        self.states: dict[bytes, int] = {}
        self.longest_episode = np.ones((), np.int64)
        self._latest: tuple[np.ndarray | None, bytes] = (None, b"")

    @abstractmethod
    def add(
        self, observation: np.ndarray, action: int, reward: float, next_observation: np.ndarray | None
    ) -> None:
        """Count one step; ``next_observation`` is None after a real ending."""

    @abstractmethod
    def regression(self, ridge: float, prior_mean: float, noise: float, rng: np.random.Generator) -> Backup:
        """Draw z once, and return the map from gamma V (states,) to the theta of the formula above."""

    @abstractmethod
    def state_values(self, theta: np.ndarray) -> np.ndarray:
        """max_a Q(s, a) for each numbered state, of shape (states,)."""

    @abstractmethod
    def action_values(self, theta: np.ndarray, observation: np.ndarray) -> np.ndarray:
        """Q(s, .), of shape (actions,)."""

    def _key(self, observation: np.ndarray) -> bytes:
        # The loop passes one array three times: as the next state, to act, and as the state.
        if observation is not self._latest[0]:
            self._latest = observation, fingerprint(observation)
        return self._latest[1]

    def _number(self, observation: np.ndarray) -> int:
        key = self._key(observation)
        if key not in self.states:
            if not np.isfinite(observation).all():
                raise ValueError("an observation holds NaN or infinity")
            if len(self.states) >= self.max_states:
                raise ValueError(
                    f"more than max_states={self.max_states:,} distinct observations: raise max_states, or, "
                    "if states never repeat, discretise them or use a deep agent"
                )
            self.states[key] = len(self.states)
        return self.states[key]

    def state_dict(self) -> dict[str, th.Tensor]:
        keys = np.frombuffer(b"".join(self.states), np.uint8).reshape(-1, FINGERPRINT_BYTES)
        return {**super().state_dict(), "states": th.tensor(keys)}

    def load_state_dict(self, state: dict[str, th.Tensor], strict: bool = True) -> None:
        super().load_state_dict(state)
        self.states = {key.tobytes(): number for number, key in enumerate(state["states"].cpu().numpy())}


class TabularExperience(Experience):
    """One-hot features, for which X'X is the diagonal of visit counts. theta is Q, as (actions, states)."""

    def __init__(self, n_actions: int, max_states: int) -> None:
        super().__init__(n_actions, max_states)
        self.transitions = np.zeros((0, 3), np.int64)  # each distinct (s, a, s')
        self.counts = np.zeros(0)
        self.reward_sums = np.zeros(0)
        self._rows: dict[tuple[int, ...], int] = {}

    def add(
        self, observation: np.ndarray, action: int, reward: float, next_observation: np.ndarray | None
    ) -> None:
        state = self._number(observation)
        transition = state, action, TERMINAL if next_observation is None else self._number(next_observation)
        row = self._rows.get(transition)
        if row is None:
            row = self._rows[transition] = len(self._rows)
            self.transitions = with_row(self.transitions, row)
            self.counts, self.reward_sums = with_row(self.counts, row), with_row(self.reward_sums, row)
            self.transitions[row] = transition
        self.counts[row] += 1
        self.reward_sums[row] += reward

    def regression(self, ridge: float, prior_mean: float, noise: float, rng: np.random.Generator) -> Backup:
        """The slides' (6.4): Q = (ridge prior_mean + sum of r + gamma V) / (ridge + n) + w.

        Here n counts a pair's visits, and w ~ N(0, noise^2 / (ridge + n)).
        """
        rows, shape = len(self._rows), (self.n_actions, len(self.states))
        size = shape[0] * shape[1]
        states, actions, next_states = self.transitions[:rows].T
        pairs, counts = actions * shape[1] + states, self.counts[:rows]
        precision = ridge + np.bincount(pairs, counts, size)
        offset = (ridge * prior_mean + np.bincount(pairs, self.reward_sums[:rows], size)) / precision
        if noise:
            offset += noise * rng.standard_normal(size) / np.sqrt(precision)
        live = next_states != TERMINAL
        pairs, next_states = pairs[live], next_states[live]
        shares = counts[live] / precision[pairs]
        return lambda values: (offset + np.bincount(pairs, shares * values[next_states], size)).reshape(shape)

    def state_values(self, theta: np.ndarray) -> np.ndarray:
        return theta.max(axis=0)

    def action_values(self, theta: np.ndarray, observation: np.ndarray) -> np.ndarray:
        """In a state that was unknown when theta was fitted, all actions tie."""
        state = self.states.get(self._key(observation), theta.shape[1])
        return theta[:, state] if state < theta.shape[1] else np.zeros(self.n_actions)

    def load_state_dict(self, state: dict[str, th.Tensor], strict: bool = True) -> None:
        super().load_state_dict(state)
        used = self.transitions[self.counts > 0].tolist()
        self._rows = {tuple(transition): row for row, transition in enumerate(used)}


class LinearExperience(Experience):
    """Q(s, a) = features(s)[a] . theta, with theta of shape (d,).

    X'V needs every next state, because of the max in V. For each one, ``inflow`` sums the features of
    the pairs that led to it, so that X'V = inflow' V.
    """

    def __init__(
        self,
        n_actions: int,
        max_states: int,
        features: Callable[[np.ndarray], np.ndarray],
        example: np.ndarray,
    ) -> None:
        super().__init__(n_actions, max_states)
        self._features = features
        shape = np.shape(features(example))
        if len(shape) != 2 or shape[0] != n_actions or not 1 <= shape[1] <= MAX_FEATURES:
            raise ValueError(
                f"features must return shape ({n_actions}, d), with d at most {MAX_FEATURES:,}, got {shape}"
            )
        dimension = shape[1]
        self.gram = np.zeros((dimension, dimension))  # X'X
        self.moment = np.zeros(dimension)  # X'r
        self.inflow = np.zeros((0, dimension))
        self.state_features = np.zeros((0, n_actions, dimension))

    def add(
        self, observation: np.ndarray, action: int, reward: float, next_observation: np.ndarray | None
    ) -> None:
        x = self._features_of(observation)[action]
        if next_observation is not None:
            features, known = self._features_of(next_observation), len(self.states)
            state = self._number(next_observation)
            if state == known:
                self.inflow = with_row(self.inflow, state)
                self.state_features = with_row(self.state_features, state)
                self.state_features[state] = features
            self.inflow[state] += x
        self.gram += np.outer(x, x)
        self.moment += reward * x

    def regression(self, ridge: float, prior_mean: float, noise: float, rng: np.random.Generator) -> Backup:
        root = np.linalg.cholesky(self.gram + ridge * np.eye(len(self.gram)))
        target = self.moment + ridge * prior_mean
        if noise:
            target += noise * root @ rng.standard_normal(len(root))
        inflow = self.inflow[: len(self.states)]
        return lambda values: cho_solve((root, True), target + values @ inflow, check_finite=False)

    def state_values(self, theta: np.ndarray) -> np.ndarray:
        return (self.state_features[: len(self.states)] @ theta).max(axis=1)

    def action_values(self, theta: np.ndarray, observation: np.ndarray) -> np.ndarray:
        return self._features_of(observation) @ theta

    def _features_of(self, observation: np.ndarray) -> np.ndarray:
        state = self.states.get(self._key(observation))
        if state is not None:
            return self.state_features[state]
        features = np.array(self._features(observation), np.float64)
        if features.shape != self.state_features.shape[1:] or not np.isfinite(features).all():
            raise ValueError(f"features must return finite numbers of shape {self.state_features.shape[1:]}")
        return features
