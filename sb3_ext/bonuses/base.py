"""The interface that every bonus has."""

import inspect
from typing import Any, Protocol, Self

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ext.networks import Inputs, to_device


class KeyedBatch(Protocol):
    """Observations as an agent holds them: a key for each, and their values on demand."""

    keys: list[bytes]
    device: th.device

    @property
    def inputs(self) -> Inputs: ...

    @property
    def rows(self) -> np.ndarray: ...

    @property
    def cacheable(self) -> bool: ...

    def with_keys(self, keys: list[bytes]) -> Self: ...

    def unnormalised(self) -> Self: ...


class SavesOptimisers(nn.Module):
    """A module whose ``state_dict`` also holds the optimisers among its attributes."""

    def get_extra_state(self) -> dict[str, Any]:
        return {name: optimiser.state_dict() for name, optimiser in self._optimisers().items()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        for name, optimiser in self._optimisers().items():
            optimiser.load_state_dict(state[name])

    def _optimisers(self) -> dict[str, th.optim.Optimizer]:
        return {name: value for name, value in vars(self).items() if isinstance(value, th.optim.Optimizer)}


class Bonus(SavesOptimisers):
    """A measure of how little the agent knows. Subclass it, and write ``forward`` and ``update``.

    An agent builds it as ``MyBonus(observation_space, action_space, **bonus_kwargs)``. Observations
    arrive as float tensors (or a dictionary of them), with categories one-hot and images in [0, 1].
    Parameters, buffers and any optimiser held as an attribute are saved with the agent.
    A batch may be a single row, so use ``LayerNorm`` in place of ``BatchNorm``.
    """

    state_only: bool = False
    """Whether the bonus ignores the action. As a reward, such a bonus is that of the next state."""

    n_replayed: int = 0
    """How many transitions from the replay buffer the agent adds to each ``update``."""

    def __init__(
        self, observation_space: spaces.Space | None = None, action_space: spaces.Discrete | None = None
    ) -> None:
        super().__init__()
        self.observation_space: Any = observation_space
        self.action_space: Any = action_space

    def forward(self, observations: Inputs) -> th.Tensor:
        """The bonus, shaped (batch, actions), or (batch, 1) if ``state_only``."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(observations)")

    def update(self, observations: Inputs, actions: th.Tensor, next_observations: Inputs) -> None:
        """Learn from transitions. Each new one is passed once; ``actions`` is (batch,)."""
        raise NotImplementedError(
            f"{type(self).__name__} must define update(observations, actions, next_observations)"
        )

    def start(self, observations: Inputs) -> None:
        """Called once, before any update, with observations from the agent's random warm-up."""

    @classmethod
    def for_agent(
        cls,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        network: nn.Module,
        example: Inputs,
        **kwargs: Any,
    ) -> Self:
        """Build the bonus. Override this to use the agent's Q-``network``, or an ``example`` batch of one."""
        return cls(observation_space, action_space, **kwargs)

    @th.no_grad()
    def evaluate(self, batch: KeyedBatch) -> np.ndarray:
        """``forward`` as agents call it. Override it to make use of the observations' keys."""
        return self(batch.inputs).float().cpu().numpy()

    def learn(self, batch: KeyedBatch, actions: np.ndarray, next_batch: KeyedBatch) -> None:
        """``update`` as agents call it. Override it to make use of the observations' keys."""
        self.update(batch.inputs, to_device(actions, batch.device), next_batch.inputs)


def checked_values(bonus: Bonus, batch: KeyedBatch, action_space: Any) -> np.ndarray:
    """``bonus.evaluate``, refusing what would silently spoil acting or learning."""
    values = bonus.evaluate(batch)
    expected = (len(batch.keys), 1 if bonus.state_only else int(action_space.n))
    if values.shape != expected:
        raise ValueError(f"{type(bonus).__name__} must return shape {expected}, got {tuple(values.shape)}")
    if np.count_nonzero(np.isnan(values)):
        raise ValueError(f"{type(bonus).__name__} returned NaN; check that the observations are finite")
    return values


def default_arguments(kind: type[Bonus]) -> dict[str, Any]:
    """A shipped bonus's options. They are saved in full, so that a file outlives a change of defaults."""
    _, _, *options = inspect.signature(kind).parameters.values()
    return {option.name: option.default for option in options}


class Waiting(nn.Module):
    """Holds rows back until there are ``size`` of them. Those still waiting are saved."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self._rows: list[list[th.Tensor]] = []

    def push(self, *columns: th.Tensor) -> list[list[th.Tensor]]:
        """Add rows, given as tensors of equal length, and return the batches that are now full."""
        device = columns[0].device
        self._rows += [list(row) for row in zip(*(column.clone() for column in columns), strict=True)]
        batches = []
        while len(self._rows) >= self.size:
            rows, self._rows = self._rows[: self.size], self._rows[self.size :]
            batches.append([th.stack([t.to(device) for t in column]) for column in zip(*rows, strict=True)])
        return batches

    def get_extra_state(self) -> list[list[th.Tensor]]:
        return list(self._rows)

    def set_extra_state(self, state: list[list[th.Tensor]]) -> None:
        self._rows = list(state)
