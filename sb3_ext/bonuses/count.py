"""Exact visit counts: the bonus that the others approximate."""

from collections import OrderedDict
from typing import Any

import torch as th
from gymnasium import spaces

from gym_hardexplore.checks import check_flag, check_integer, check_positive
from sb3_ext.bonuses.base import Bonus
from sb3_ext.bonuses.digests import digests
from sb3_ext.networks.tensors import Inputs, flatten_inputs


class CountBonus(Bonus):
    """b(s, a) = (1 + N(s, a))^-power, where N counts visits to exactly this observation.

    :param power: how fast the bonus fades
    :param state_only: count arrivals in a state, not pairs
    :param max_states: past this many states, the one visited longest ago is forgotten
    """

    unnormalised = True  # a normalised observation would never repeat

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
        counts = [self._counts.get(state, self._unseen) for state in digests(rows)]
        return (1 + rows.new_tensor(counts)) ** -self.power

    def update(self, observations: Inputs, actions: th.Tensor, next_observations: Inputs) -> None:
        states = digests(next_observations if self.state_only else observations)
        for state, action in zip(states, actions.tolist(), strict=True):
            self._counts.setdefault(state, self._unseen.copy())[0 if self.state_only else action] += 1
            self._counts.move_to_end(state)
            if len(self._counts) > self.max_states:
                self._counts.popitem(last=False)

    def get_extra_state(self) -> dict[str, Any]:
        return {"states": th.tensor(list(self._counts)), "counts": th.tensor(list(self._counts.values()))}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._counts = OrderedDict(zip(state["states"].tolist(), state["counts"].tolist(), strict=True))
