"""RND as the code of OPIQ (Rashid et al. 2020) has it, which was the thesis's baseline."""

import math
from collections.abc import Sequence

import torch as th
from gymnasium import spaces
from torch import nn

from gym_hardexplore.checks import check_flag, check_integer, check_positive
from sb3_ext.bonuses.base import Bonus, Waiting
from sb3_ext.bonuses.embedding import embedding_network
from sb3_ext.observations.inputs import Inputs, flatten_inputs

MAX_REWARD = 1.0
MAX_GRAD_NORM = 5.0


class OpiqRND(Bonus):
    """b(s, a) = min(1, scale |f(s) - g(s)|^2), for the state that a step leaves.

    Unlike ``RND``, it has raw inputs, a summed error, no running scale, and RMSprop.

    :param scale: the coefficient. It acts before the cap, so leave the agent's ``reward_coef`` at 1
    :param convolutional: start f and g with two unpadded convolutions
    :param capped: False leaves out the min, as OPIQ does where it clips no reward

    The other arguments are ``RND``'s.
    """

    _changes_only_with_a_batch = True

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        scale: float = 0.1,
        embedding_size: int = 64,
        net_arch: Sequence[int] = (256,),
        convolutional: bool = False,
        learning_rate: float = 5e-4,
        update_every: int = 32,
        capped: bool = True,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.scale = check_positive("scale", scale)
        self.cap = MAX_REWARD if check_flag("capped", capped) else math.inf
        layers = observation_space, net_arch, embedding_size, convolutional, None
        self.predictor = embedding_network(*layers, padding=0)
        self.target = embedding_network(*layers, padding=0).requires_grad_(False)
        self.waiting = Waiting(check_integer("update_every", update_every, 1))
        rate = check_positive("learning_rate", learning_rate)
        self.optimiser = th.optim.RMSprop(self.predictor.parameters(), lr=rate)

    @th.no_grad()
    def forward(self, observations: Inputs) -> th.Tensor:
        errors = self._squares(flatten_inputs(observations)).sum(1, keepdim=True)
        return (self.scale * errors).clamp(max=self.cap).expand(-1, int(self.action_space.n))

    @th.enable_grad()
    def update(self, observations: Inputs, actions: th.Tensor, next_observations: Inputs) -> None:
        for (rows,) in self.waiting.push(flatten_inputs(observations)):
            self.optimiser.zero_grad()
            self._squares(rows).mean().backward()
            nn.utils.clip_grad_norm_(self.predictor.parameters(), MAX_GRAD_NORM)
            self.optimiser.step()

    def _squares(self, rows: th.Tensor) -> th.Tensor:
        return (self.predictor(rows) - self.target(rows)).square()
