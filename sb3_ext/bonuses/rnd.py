"""Random network distillation (Burda et al. 2018)."""

from collections.abc import Sequence

import torch as th
from gymnasium import spaces
from torch import nn

from gym_hardexplore.checks import check_flag, check_integer, check_positive
from sb3_ext.bonuses.base import Bonus, Waiting
from sb3_ext.networks import Inputs, RunningMoments, SmallCNN, flatten_inputs

INPUT_CLIP = 5.0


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

    state_only = True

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
        widths = [check_integer("net_arch", width, 1) for width in net_arch]
        widths.append(check_integer("embedding_size", embedding_size, 1))
        image_shape = (observation_space.shape or ()) if check_flag("convolutional", convolutional) else None
        n_inputs = spaces.flatdim(observation_space)
        self.predictor = _embedding_network(n_inputs, image_shape, channels_last, widths)
        self.target = _embedding_network(n_inputs, image_shape, channels_last, widths).requires_grad_(False)
        self.input_moments = RunningMoments([n_inputs])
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
        rows = ((rows - self.input_moments.mean) / self.input_moments.std).clamp(-INPUT_CLIP, INPUT_CLIP)
        return prediction_error(self.predictor(rows), self.target(rows))


def _embedding_network(
    n_inputs: int, image_shape: Sequence[int] | None, channels_last: bool | None, widths: list[int]
) -> nn.Sequential:
    layers: list[nn.Module] = []
    if image_shape is not None:
        cnn = SmallCNN(image_shape, channels_last=channels_last)
        layers, n_inputs = [nn.Unflatten(1, tuple(image_shape)), cnn], cnn.out_features
    for width in widths:
        layers += [nn.Linear(n_inputs, width), nn.ReLU()]
        n_inputs = width
    return nn.Sequential(*layers[:-1])
