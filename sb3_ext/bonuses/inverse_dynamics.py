"""Features learnt by telling which action was taken (Pathak et al. 2017), as ICM and E3B use."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from gym_hardexplore.checks import check_flag, check_integer, check_positive
from sb3_ext.bonuses.base import Bonus, Waiting
from sb3_ext.bonuses.embedding import embedding_network, mlp, standardised
from sb3_ext.observations.inputs import Inputs, flatten_inputs
from sb3_ext.observations.scaling import RunningMoments

HEAD_WIDTH = 128


def choices_of(space: spaces.Space) -> list[range]:
    """The values that each dimension of an action can take. A continuous action has no such dimensions."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        ends = space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec)
        return list(map(range, np.ravel(space.start), np.ravel(ends)))
    if isinstance(space, spaces.MultiBinary):
        return [range(2)] * spaces.flatdim(space)
    if isinstance(space, spaces.Box):
        return []
    raise ValueError(f"actions must be Discrete, MultiDiscrete, MultiBinary or Box, got {space}")


class InverseDynamicsBonus(Bonus):
    """Learns phi so that g(phi(s), phi(s')) gives the action. phi then ignores what no action affects.

    Inputs are standardised entry by entry and clipped to +-5.

    :param embedding_size: outputs of phi
    :param net_arch: its hidden layers
    :param convolutional: start it with a small CNN. An agent's default is to do as its own network does
    :param learning_rate: of Adam
    :param update_every: one step is taken on each run of this many new transitions
    :param channels_last: of the CNN's input. An agent and the wrapper work it out from the space
    :param normalise: divide by the running standard deviation of the rewards
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: Any,
        embedding_size: int = 64,
        net_arch: Sequence[int] = (64, 64),
        convolutional: bool = False,
        learning_rate: float = 5e-4,
        update_every: int = 32,
        channels_last: bool | None = None,
        normalise: bool = True,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.embedding_size, self.choices = embedding_size, choices_of(action_space)
        self.action_size = sum(map(len, self.choices)) or spaces.flatdim(action_space)
        layers = net_arch, embedding_size, convolutional, channels_last
        self.encoder = embedding_network(observation_space, *layers)
        self.inverse_model = nn.Sequential(*mlp(2 * embedding_size, [HEAD_WIDTH, self.action_size]))
        self.input_moments = RunningMoments([spaces.flatdim(observation_space)])
        self.reward_moments = RunningMoments() if check_flag("normalise", normalise) else None
        self.waiting = Waiting(check_integer("update_every", update_every, 1))
        rate = check_positive("learning_rate", learning_rate)
        self.optimiser = th.optim.Adam(self.parameters(), lr=rate, fused=True)

    def features(self, observations: Inputs) -> th.Tensor:
        """phi, shaped (batch, embedding_size)."""
        return self.encoder(standardised(flatten_inputs(observations), self.input_moments, self.focus))

    def loss(self, features: th.Tensor, actions: th.Tensor, next_features: th.Tensor) -> th.Tensor:
        """The cross-entropy of g's guess, averaged over an action's dimensions, or else its squared error."""
        guesses = self.inverse_model(th.cat([features, next_features], dim=1))
        taken = self.action_vectors(actions)
        if not self.choices:
            return F.mse_loss(guesses, taken)
        sizes = list(map(len, self.choices))
        return th.stack(list(map(F.cross_entropy, guesses.split(sizes, 1), taken.split(sizes, 1)))).mean()

    def action_vectors(self, actions: th.Tensor) -> th.Tensor:
        """One-hot in each dimension, or flattened if continuous: (batch, action_size)."""
        rows = actions.reshape(len(actions), -1)
        if not self.choices:
            return rows.float()
        columns = zip(rows.long().T, self.choices, strict=True)
        return th.cat([F.one_hot(column - own.start, len(own)) for column, own in columns], dim=1).float()

    def scaled(self, rewards: th.Tensor) -> th.Tensor:
        return rewards if self.reward_moments is None else self.reward_moments.normalise(rewards)

    def start(self, observations: Inputs) -> None:
        self.input_moments.update(flatten_inputs(observations))

    @th.enable_grad()
    def update(self, observations: Inputs, actions: th.Tensor, next_observations: Inputs) -> None:
        steps = flatten_inputs(observations), actions, flatten_inputs(next_observations)
        for rows, taken, next_rows in self.waiting.push(*steps):
            self.input_moments.update(next_rows)
            self.optimiser.zero_grad()
            self.loss(self.features(rows), taken, self.features(next_rows)).backward()
            self.optimiser.step()
