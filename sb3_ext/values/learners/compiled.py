"""The same steps as ``Learner``, by compiled kernels, for (leaky) ReLU networks on flat inputs.

On networks this small, torch's bookkeeping costs many times as much as the arithmetic. The arrays
here are views of the torch parameters, so the policy stays an ordinary module.
"""

import math
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_ext.compiled.batch import Backup, Batch
from sb3_ext.compiled.mlp import Network, layout_of
from sb3_ext.compiled.steps import clip, follow
from sb3_ext.compiled.table import RowMaker
from sb3_ext.compiled.update import loss_and_gradient, q_values
from sb3_ext.observations import ObservationBatch
from sb3_ext.values.learners.adam import PackedAdam, is_plain, pack, wake_all_rows
from sb3_ext.values.learners.autograd import Learner
from sb3_ext.values.learners.rmsprop import PackedRMSprop

# The prior networks' values are remembered for this many observations, in up to 64 MB.
MAX_PRIOR_SLOTS, MAX_PRIOR_VALUES = 2**19, 2**24


class CompiledLearner(Learner):
    """Its cost follows the inputs that are not zero, however many others there are."""

    _packed_for: Any = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _packed_for=None)  # a copy's arrays are no longer views

    def refresh(self) -> None:
        """Take in the scaler. Make new views if weights were moved or frozen, or an optimiser loaded."""
        online = self.online
        if self._signature() != self._packed_for:
            self._pack()
        self.network.prior_scale = online.prior_scale
        self._forget_priors(remembers=bool(online.prior) and not online.memory_size)
        extractor: Any = online.features_extractor
        extractor = extractor.flatten if type(extractor) is FlattenExtractor else extractor
        self.rows = RowMaker(online.scaler, extractor, online.features_dim)

    def values(
        self, observations: ObservationBatch, memory: np.ndarray | None = None, smoothed: bool = False
    ) -> np.ndarray:
        memory = (
            np.zeros((len(observations), self.online.memory_size), np.float32) if memory is None else memory
        )
        weights = self.network.smoothed if smoothed else self.network.weights
        return q_values(self.network, weights, self.rows(observations), memory)

    def update(self, observations: ObservationBatch, batch: Batch, backup: Backup, max_norm: float) -> float:
        if observations.reader.normaliser is not None:  # whose statistics drift
            self._forget_priors(remembers=False)
        loss = loss_and_gradient(self.network, self.rows(observations), batch, backup)
        self.descend(max_norm)
        return loss

    def update_target(self, tau: float) -> None:
        follow(self.network, tau)

    def descend(self, max_norm: float) -> None:
        """Step on the gradient that ``network`` holds."""
        network = self.network
        if self.packed is None:
            for parameter, own in zip(self.parameters, self._gradients, strict=True):
                parameter.grad = own if parameter.requires_grad else None
            self._descend(max_norm)
            network.gradient[:] = 0
            return
        if self.pull:
            for parameter, own, anchor in zip(self.parameters, self._gradients, self.anchors, strict=True):
                own.add_(parameter.data - anchor, alpha=2 * self.pull)
            network.touched[:] = True
        clip(network, max_norm)
        self.packed.step()

    def _forget_priors(self, remembers: bool) -> None:
        shape = self.online.n_members, int(self.online.action_space.n)
        n_slots = min(MAX_PRIOR_VALUES // math.prod(shape), MAX_PRIOR_SLOTS) if remembers else 0
        self.network.prior_ids = np.zeros(n_slots, np.int64)
        self.network.prior_values = np.empty((n_slots, *shape), np.float32)

    def _priors(self) -> list[nn.Parameter]:
        return self.online.prior.trained_parameters() if self.online.prior else []

    def _averages(self) -> list[nn.Parameter]:
        return self.smoothed.trained_parameters() if self.smoothed else []

    def _signature(self) -> list[Any]:
        tensors = *self.parameters, *self.target_parameters, *self._priors(), *self._averages()
        moments = [moment for state in self.optimizer.state.values() for moment in state.values()]
        addresses = [tensor.data_ptr() for tensor in (*tensors, *moments) if th.is_tensor(tensor)]
        return [
            addresses,
            type(self.optimizer),
            is_plain(self.optimizer, type(self.optimizer), self.parameters),
        ]

    def _pack(self) -> None:
        online, optimizer = self.online, self.optimizer
        n_outputs = int(online.action_space.n) * online.n_estimates // online.n_members
        widths = [online.features_dim + online.memory_size, *online.net_arch, n_outputs]
        by_input = not isinstance(online.q_net[0], nn.Linear)
        self._gradients = [th.zeros_like(parameter) for parameter in self.parameters]
        self.network = Network(
            layout=layout_of(widths, online.n_members),
            by_input=by_input,
            layer_norm=online.layer_norm,
            leak=getattr(online.activation_fn(), "negative_slope", 0),
            weights=pack(self.parameters),
            target=pack(self.target_parameters),
            n_estimates=online.n_estimates,
            prior=pack(self._priors()),
            gradient=pack(self._gradients),
            n_rows=widths[0] if by_input else 0,
            memory_size=online.memory_size,
            row_size=online.n_members * widths[1],
            touched=np.zeros(widths[0], bool),
        )
        self.network.smoothed = pack(self._averages()) if self.smoothed else self.network.weights
        self.packed: PackedAdam | PackedRMSprop | None = None
        if is_plain(optimizer, th.optim.Adam, self.parameters):
            self.packed = PackedAdam(optimizer, self.parameters, self.network)
        elif is_plain(optimizer, th.optim.RMSprop, self.parameters):
            self.packed = PackedRMSprop(optimizer, self.parameters, self.network)
        else:
            wake_all_rows(optimizer, self.parameters[0])
        self._packed_for = self._signature()
