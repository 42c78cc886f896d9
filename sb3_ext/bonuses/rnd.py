"""Random network distillation (Burda et al. 2018)."""

from collections.abc import Sequence

import torch as th
from gymnasium import spaces

from gym_hardexplore.checks import check_integer, check_positive
from sb3_ext.bonuses.base import Bonus, Waiting
from sb3_ext.bonuses.embedding import embedding_network, standardised
from sb3_ext.observations.inputs import Inputs, flatten_inputs
from sb3_ext.observations.scaling import RunningMoments


def prediction_error(prediction: th.Tensor, target: th.Tensor) -> th.Tensor:
    """The squared error's mean (not its sum) over the last axis."""
    return (prediction - target).square().mean(dim=-1)


class RND(Bonus):
    """b(s) = mean (f(s) - g(s))^2 / running std, where g is a frozen random network and f learns it.

    Inputs are standardised entry by entry and clipped to +-5.

    :param embedding_size: outputs of f and g
    :param net_arch: their hidden layers
    :param convolutional: start them with a small CNN. An agent's default is to do as its Q-network does
    :param learning_rate: of f's Adam optimiser
    :param update_every: f takes one step on each run of this many new states
    :param channels_last: of the CNN's input. An agent and the wrapper work it out from the space
    """

    state_only = _changes_only_with_a_batch = True

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete | None = None,
        embedding_size: int = 64,
        net_arch: Sequence[int] = (64, 64),
        convolutional: bool = False,
        learning_rate: float = 5e-4,
        update_every: int = 32,
        channels_last: bool | None = None,
    ) -> None:
        super().__init__(observation_space, action_space)
        layers = observation_space, net_arch, embedding_size, convolutional, channels_last
        self.predictor = embedding_network(*layers)
        self.target = embedding_network(*layers).requires_grad_(False)
        self.input_moments = RunningMoments([spaces.flatdim(observation_space)])
        self.error_moments = RunningMoments()
        self.waiting = Waiting(check_integer("update_every", update_every, 1))
        rate = check_positive("learning_rate", learning_rate)
        self.optimiser = th.optim.Adam(self.predictor.parameters(), lr=rate)

    def start(self, observations: Inputs) -> None:
        rows = flatten_inputs(observations)
        self.input_moments.update(rows)
        with th.no_grad():
            self.error_moments.update(self._errors(rows))

    @th.no_grad()
    def forward(self, observations: Inputs) -> th.Tensor:
        return self.error_moments.divide(self._errors(flatten_inputs(observations))).unsqueeze(1)

    @th.enable_grad()
    def update(self, observations: Inputs, actions: th.Tensor, next_observations: Inputs) -> None:
        for (rows,) in self.waiting.push(flatten_inputs(next_observations)):
            self.input_moments.update(rows)
            errors = self._errors(rows)
            self.error_moments.update(errors.detach())
            self.optimiser.zero_grad()
            errors.mean().backward()
            self.optimiser.step()

    def _errors(self, rows: th.Tensor) -> th.Tensor:
        return prediction_error(*self._embeddings(rows))

    def _embeddings(self, rows: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        rows = standardised(rows, self.input_moments, self.focus)
        return self.predictor(rows), self.target(rows)
