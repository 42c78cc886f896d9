"""The same steps as ``Learner``, by compiled kernels, for (leaky) ReLU networks on flat inputs.

On networks this small, torch's bookkeeping costs many times as much as the arithmetic. The arrays
here are views of the torch parameters, so the policy stays an ordinary module.
"""

from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_ext.compiled import mlp, update
from sb3_ext.compiled import steps as vectors
from sb3_ext.compiled.table import RowTable
from sb3_ext.networks.q import EnsembleQNetwork
from sb3_ext.observations import ObservationBatch
from sb3_ext.values.learners.adam import PackedAdam, is_plain, pack, wake_all_rows
from sb3_ext.values.learners.autograd import Learner, clip_members_, members_first
from sb3_ext.values.learners.rmsprop import PackedRMSprop
from sb3_ext.values.targets import Backup, Steps

_NO_FLAGS, _NO_VECTOR, _NO_MATRIX = np.empty(0, bool), np.empty(0, np.float32), np.empty((0, 0), np.float32)
_VERSION, _IS_TRAINED = attrgetter("_version"), attrgetter("requires_grad")


@lru_cache(maxsize=16)
def _as_vector(backup: Backup) -> np.ndarray:
    return np.array(backup, np.float32)


class CompiledLearner(Learner):
    """Its cost follows the inputs that are not zero, however many others there are."""

    def __init__(
        self, online: EnsembleQNetwork, target: EnsembleQNetwork | None, optimizer: th.optim.Optimizer
    ) -> None:
        super().__init__(online, target, optimizer)
        widths = [online.features_dim, *online.net_arch, int(online.action_space.n)]
        self._by_input = not isinstance(online.q_net[0], nn.Linear)
        leak = np.float32(getattr(online.activation_fn(), "negative_slope", 0))
        self._shape = mlp.layout_of(widths, online.n_members), self._by_input, online.layer_norm, leak
        self._row_size = online.n_members * widths[1]
        self._n_rows = widths[0] if self._by_input else 0  # rows that can be skipped
        self._prior_parameters = online.prior.trained_parameters() if online.prior else []
        self._scaling = list(online.scaler.buffers())
        self._watched = [*self.parameters, *self.target_parameters, *self._prior_parameters, *self._scaling]
        self._built_for: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_built_for": None}  # a copy's arrays are no longer views

    def values(self, observations: ObservationBatch) -> np.ndarray:
        if self._built_for is None:
            self.refresh()
        rows = self._table(observations)
        return update.q_values(rows, self._weights, self._prior_weights, self.online.prior_scale, self._shape)

    def update(
        self,
        observations: ObservationBatch,
        steps: Steps,
        backup: Backup,
        max_norm: float,
        anchors: Any = None,
        pull: float = 0.0,
    ) -> float:
        self.refresh()
        follows, optimism, costs, masks = steps[5:]
        given = (
            *steps[:5],
            _NO_FLAGS if follows is None else follows,
            _NO_MATRIX if optimism is None else optimism,
            _NO_VECTOR if costs is None else costs,
            _NO_MATRIX if masks is None else masks,
        )
        loss = update.loss_and_gradient(
            self._table(observations),
            given,
            _as_vector(backup),
            self._weights,
            self._target_weights,
            self._prior_weights,
            self.online.prior_scale,
            self._shape,
            self._gradient,
            self._touched,
        )
        self._step(max_norm, anchors, pull)
        return loss

    def update_target(self, tau: float) -> None:
        self.refresh()
        # These only rise if someone else writes to the first weights.
        versions = self.parameters[0]._version, self.target_parameters[0]._version
        if versions != self._versions:
            self._versions: Any = versions
            self._changed[:] = True
        vectors.follow(self._target_weights, self._weights, tau, self._row_size, self._changed)

    def _step(self, max_norm: float, anchors: Any, pull: float) -> None:
        gradient, touched = self._gradient, self._touched[: self._n_rows]
        if self._packed is None:
            for parameter, own in zip(self.parameters, self._gradients, strict=True):
                parameter.grad = own if parameter.requires_grad else None
            self._descend(max_norm, anchors, pull)
            gradient[:], self._changed[:] = 0, True
            return
        if pull:
            for parameter, own, anchor in zip(self.parameters, self._gradients, anchors, strict=True):
                own.add_(parameter.data - anchor, alpha=2 * pull)
            touched[:] = True
        # No member can be over the limit if all of them together are under it.
        if vectors.squared_length(gradient, self._row_size, touched) > max_norm**2:
            self._clip(max_norm)
        self._packed.step(gradient, touched, self._changed)

    def _clip(self, max_norm: float) -> None:
        first, *others = (own.numpy() for own in self._gradients)
        rows = self._touched.nonzero()[0] if self._by_input else slice(None)
        parts = [first[rows], *others]
        clip_members_(
            [members_first(self.online, *pair) for pair in zip(self.parameters, parts, strict=True)], max_norm
        )
        first[rows] = parts[0]

    def _signature(self) -> list[Any]:
        return [
            *map(th.Tensor.data_ptr, self._watched),
            *map(_VERSION, self._scaling),
            *map(_IS_TRAINED, self.parameters),
            id(self.optimizer.state),  # loading replaces it
        ]

    def refresh(self) -> None:
        """Make the views afresh if weights were moved or frozen, or the scaler or optimiser was loaded."""
        if self._signature() == self._built_for:
            return
        self._gradients = [th.zeros_like(parameter) for parameter in self.parameters]
        self._weights, self._gradient = pack(self.parameters), pack(self._gradients)
        self._target_weights, self._prior_weights = (
            pack(group) if group else _NO_VECTOR for group in (self.target_parameters, self._prior_parameters)
        )
        self._versions = None
        self._touched, self._changed = np.zeros(self.online.features_dim, bool), np.ones(self._n_rows, bool)
        self._packed: PackedAdam | PackedRMSprop | None = None
        if is_plain(self.optimizer, th.optim.Adam, self.parameters):
            self._packed = PackedAdam(self.optimizer, self._weights, self._n_rows, self._row_size)
        elif is_plain(self.optimizer, th.optim.RMSprop, self.parameters):
            self._packed = PackedRMSprop(self.optimizer, self._weights)
        else:
            wake_all_rows(self.optimizer, self.parameters[0])
        extractor: Any = self.online.features_extractor
        extractor = extractor.flatten if type(extractor) is FlattenExtractor else extractor
        self._table = RowTable(self.online.scaler, extractor, self.online.features_dim)
        self._state = self.optimizer.state  # held, so that its id is not reused
        self._built_for = self._signature()
