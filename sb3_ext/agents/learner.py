"""Forward passes and gradient steps for any network, by autograd."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import polyak_update
from torch import nn

from sb3_ext.agents.optimisers import FLUSH_INTERVAL, flush_denormals
from sb3_ext.agents.policies import EnsembleQNetwork, MlpPolicy
from sb3_ext.networks import FanOutLinear, to_device
from sb3_ext.observations import ObservationBatch


def clip_members_(gradients: list[Any], max_norm: float) -> None:
    """Clip each member's gradient to ``max_norm`` by its own length. Members lie on the first axis."""
    squares: Any = sum((g * g).reshape(len(g), -1).sum(1) for g in gradients)
    factors = (max_norm / (squares**0.5 + 1e-6)).clip(max=1)
    for gradient in gradients:
        gradient *= factors.reshape(-1, *[1] * (gradient.ndim - 1))


def members_first(network: EnsembleQNetwork, parameter: th.Tensor, gradient: Any) -> Any:
    """A view of ``parameter``'s gradient, a tensor or an array, that has the members on its first axis."""
    if network.n_members == 1:
        return gradient[None]
    first = network.q_net[0]
    is_fan_out = isinstance(first, FanOutLinear) and parameter is first.weight
    return gradient.swapaxes(0, 1) if is_fan_out else gradient


class Learner:
    """The plain computation. Values are arrays of (batch, members, actions), and include the prior."""

    def __init__(self, policy: MlpPolicy) -> None:
        self.optimizer = policy.optimizer
        self.online, self.target = policy.q_net, policy.q_net_target
        self.parameters = self.online.trained_parameters()
        self.target_parameters = self.target.trained_parameters()
        # Batch statistics and dropout treat two copies of a row differently from one.
        random_layers = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)
        self.can_merge_rows = not any(isinstance(layer, random_layers) for layer in self.online.modules())
        # For one network, fewer calls save more than the rows that a joint pass does not need cost.
        self.prefers_one_pass = self.can_merge_rows and self.online.n_members == 1
        self._steps = 0

    def prepare(self, batch: ObservationBatch) -> Any:
        """The batch in the form that the passes below take."""
        return batch.inputs

    @th.no_grad()
    def values(self, inputs: Any) -> np.ndarray:
        return self.online.member_values(inputs).cpu().numpy()

    @th.no_grad()
    def target_values(self, inputs: Any) -> np.ndarray:
        return self.target.member_values(inputs).cpu().numpy()

    @th.enable_grad()
    def forward(self, inputs: Any) -> np.ndarray:
        """``values``, remembering what the next ``descend`` needs."""
        self._outputs = self.online.member_values(inputs)
        return self._outputs.detach().cpu().numpy()

    def descend(self, slopes: np.ndarray, max_norm: float, anchors: Any = None, pull: float = 0.0) -> None:
        """One optimiser step, given the loss's derivative with respect to the last ``forward``.

        With ``anchors``, the loss gains pull |parameters - anchors|^2.
        """
        self.optimizer.zero_grad()
        self._outputs.backward(to_device(slopes, self._outputs.device))
        self._add_pull(anchors, pull)
        trained = [(p, p.grad) for p in self.parameters if p.grad is not None]
        clip_members_([members_first(self.online, p, gradient) for p, gradient in trained], max_norm)
        self.optimizer.step()
        self._count_step()

    def update_target(self, tau: float) -> None:
        polyak_update(self.parameters, self.target_parameters, tau)
        statistics = self.online.features_extractor.buffers(), self.target.features_extractor.buffers()
        for source, copy in zip(*statistics, strict=True):
            copy.copy_(source)

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps % FLUSH_INTERVAL == 0:
            flush_denormals(self.optimizer)

    def _add_pull(self, anchors: Any, pull: float) -> None:
        if pull:
            for parameter, anchor in zip(self.parameters, anchors, strict=True):
                if parameter.grad is not None:
                    parameter.grad.add_(parameter.data - anchor, alpha=2 * pull)
