"""The intrinsic curiosity module (Pathak et al. 2017)."""

from typing import Any

import torch as th
from gymnasium import spaces
from torch import nn

from gym_hardexplore.checks import check_number
from sb3_ext.bonuses.base import Transitions
from sb3_ext.bonuses.embedding import mlp
from sb3_ext.bonuses.inverse_dynamics import HEAD_WIDTH, InverseDynamicsBonus


class ICM(InverseDynamicsBonus):
    """b = |f(phi(s), a) - phi(s')|^2 / 2: the error of a forward model f, in learnt features.

    The loss is (1 - beta) times the inverse model's, plus beta times the mean of b. As in the authors'
    code, both shape phi. It also takes the arguments of ``InverseDynamicsBonus``.

    :param beta: the forward model's share of the loss
    """

    steps_at_once = 32

    def __init__(
        self, observation_space: spaces.Space, action_space: Any, beta: float = 0.2, **kwargs: Any
    ) -> None:
        super().__init__(observation_space, action_space, **kwargs)
        self.beta = check_number("beta", beta, 0, 1)
        size = self.embedding_size
        self.forward_model = nn.Sequential(*mlp(size + self.action_size, [HEAD_WIDTH, size]))
        self.optimiser.add_param_group({"params": self.forward_model.parameters()})

    def surprise(self, features: th.Tensor, actions: th.Tensor, next_features: th.Tensor) -> th.Tensor:
        """b, shaped (batch,)."""
        predicted = self.forward_model(th.cat([features, self.action_vectors(actions)], dim=1))
        return (predicted - next_features).square().sum(1) / 2

    def loss(self, features: th.Tensor, actions: th.Tensor, next_features: th.Tensor) -> th.Tensor:
        step = features, actions, next_features
        return (1 - self.beta) * super().loss(*step) + self.beta * self.surprise(*step).mean()

    def step_reward(self, steps: Transitions) -> th.Tensor:
        features, next_features = self.features(steps.observations), self.features(steps.next_observations)
        return self.scaled(self.surprise(features, steps.actions, next_features))
