"""Exact visit counts: the bonus that the others approximate."""

import hashlib
from collections import OrderedDict
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from gym_hardexplore.checks import check_flag, check_integer, check_positive
from sb3_ext.bonuses.base import Bonus, KeyedBatch
from sb3_ext.networks import Inputs, flatten_inputs


class CountBonus(Bonus):
    """b(s, a) = (1 + N(s, a))^-power, where N counts visits to exactly this observation.

    :param power: how fast the bonus fades
    :param state_only: count arrivals in a state, not pairs
    :param max_states: past this many states, the one visited longest ago is forgotten
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        power: float = 0.5,
        state_only: bool = False,
        max_states: int = 500_000,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.power = check_positive("power", power)
        self.state_only = check_flag("state_only", state_only)
        self.max_states = check_integer("max_states", max_states, 1)
        self._unseen = [0] * (1 if state_only else int(action_space.n))
        self._counts: OrderedDict[int, list[int]] = OrderedDict()

    def forward(self, observations: Inputs) -> th.Tensor:
        rows = flatten_inputs(observations)
        return th.from_numpy(self._values(rows.cpu().numpy())).to(rows.device)

    def update(self, observations: Inputs, actions: th.Tensor, next_observations: Inputs) -> None:
        rows = flatten_inputs(next_observations if self.state_only else observations)
        self._count(rows.cpu().numpy(), actions.tolist())

    # VecNormalize's statistics drift, so a normalised observation would never repeat.
    def evaluate(self, batch: KeyedBatch) -> np.ndarray:
        return self._values(batch.unnormalised().rows)

    def learn(self, batch: KeyedBatch, actions: np.ndarray, next_batch: KeyedBatch) -> None:
        self._count((next_batch if self.state_only else batch).unnormalised().rows, actions.tolist())

    def _values(self, rows: np.ndarray) -> np.ndarray:
        counts = np.array([self._counts.get(state, self._unseen) for state in _digests(rows)], np.float32)
        return (1 + counts) ** -self.power

    def _count(self, rows: np.ndarray, actions: list[int]) -> None:
        for state, action in zip(_digests(rows), actions, strict=True):
            self._counts.setdefault(state, self._unseen.copy())[0 if self.state_only else action] += 1
            self._counts.move_to_end(state)
            if len(self._counts) > self.max_states:
                self._counts.popitem(last=False)

    def get_extra_state(self) -> dict[str, Any]:
        return {"states": th.tensor(list(self._counts)), "counts": th.tensor(list(self._counts.values()))}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._counts = OrderedDict(zip(state["states"].tolist(), state["counts"].tolist(), strict=True))


def _digests(rows: np.ndarray) -> list[int]:
    """64 bits for each row: the same in every process, and small however large the observation is."""
    arrays = np.ascontiguousarray(rows)
    return [int.from_bytes(hashlib.sha256(row).digest()[:8], signed=True) for row in arrays]
