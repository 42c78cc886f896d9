"""The same steps as ``Learner``, written out in NumPy for (leaky) ReLU networks on flat inputs.

On networks this small, torch's bookkeeping costs several times as much as the arithmetic. The arrays
here are views of the torch parameters, so the policy stays an ordinary module.
"""

from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_ext.agents.learner import Learner, clip_members_, members_first
from sb3_ext.agents.optimisers import FlatAdam, is_plain_adam, pack
from sb3_ext.agents.policies import MlpPolicy
from sb3_ext.agents.sparse import MAX_NON_ZEROS, MIN_INPUTS, SparseRows
from sb3_ext.networks import CPU, InputScaler
from sb3_ext.observations import ObservationBatch, RowCache

Layers = list[tuple[np.ndarray, np.ndarray]]


class Prepared(NamedTuple):
    features: np.ndarray | SparseRows
    prior: np.ndarray | None  # (batch, members, actions), already scaled


def layer_views(tensors: list[Any]) -> Layers:
    """An MLP's weights and biases (or their gradients), as ``activations`` takes them.

    A bias is (members * out,). A weight is (in, members * out) if all members share its input,
    and otherwise (members, in, out).
    """
    arrays = [tensor.data.numpy() for tensor in tensors]
    weights = [weight.swapaxes(-1, -2) for weight in arrays[::2]]
    if arrays[0].ndim == 3:
        weights[0] = arrays[0].reshape(len(arrays[0]), -1)
    return [(weight, bias.ravel()) for weight, bias in zip(weights, arrays[1::2], strict=True)]


def split(array: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """(batch, members * n) as (members, batch, n), if ``weight`` has a member axis."""
    return array if weight.ndim == 2 else array.reshape(len(array), len(weight), -1).swapaxes(0, 1)


def product(inputs: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Each member's inputs times its own weight, from (batch, members * in) to (batch, members * out)."""
    if weight.ndim == 2:
        return inputs @ weight
    outputs = np.empty((len(inputs), len(weight) * weight.shape[2]), np.float32)
    np.matmul(split(inputs, weight), weight, out=split(outputs, weight))
    return outputs


def activations(layers: Layers, features: Any, leak: np.float32) -> list[np.ndarray]:
    """The features and each layer's output, (batch, members * out). Hidden ones are rectified."""
    outputs = [features]
    for weight, bias in layers:
        if len(outputs) > 1:
            np.maximum(outputs[-1], outputs[-1] * leak if leak else 0, out=outputs[-1])
        outputs.append(product(outputs[-1], weight))
        outputs[-1] += bias
    return outputs


class FastLearner(Learner):
    """Adds a hand-written backward pass, cached priors, and the sparse paths where the data allows."""

    _widest: int  # the most non-zero entries that any input has had
    _changed_rows: np.ndarray | None  # the first weight's rows that differ from the target's, if known

    def __init__(self, policy: MlpPolicy) -> None:
        super().__init__(policy)
        self._leak = np.float32(getattr(policy.activation_fn(), "negative_slope", 0))
        prior = self.online.prior
        self._frozen = [*self.online.scaler.buffers(), *(prior.trained_parameters() if prior else ())]
        self._watched = [*self.parameters, *self.target_parameters, *self._frozen]
        self._rebuild()

    def prepare(self, batch: ObservationBatch) -> Prepared:
        self._refresh()
        features = self._features_of(batch)
        if not self._prior_layers:
            return Prepared(features, None)
        return Prepared(features, self._priors(batch) if batch.cacheable else self._prior_values(batch))

    def values(self, inputs: Prepared) -> np.ndarray:
        return self._with_prior(activations(self._layers, inputs.features, self._leak), inputs.prior)

    def target_values(self, inputs: Prepared) -> np.ndarray:
        return self._with_prior(activations(self._target_layers, inputs.features, self._leak), inputs.prior)

    def forward(self, inputs: Prepared) -> np.ndarray:
        self._activations: list[Any] = activations(self._layers, inputs.features, self._leak)
        return self._with_prior(self._activations, inputs.prior)

    def descend(self, slopes: np.ndarray, max_norm: float, anchors: Any = None, pull: float = 0.0) -> None:
        signals = self._backward(slopes.reshape(len(slopes), -1))
        features, weight_gradient = self._activations[0], self._gradient_layers[0][0]
        if not isinstance(features, SparseRows):
            np.matmul(features.T, signals, out=weight_gradient)
        elif pull or not (self._adam and self._adam.can_skip_rows):
            rows, row_gradients = features.weight_gradient(signals)
            weight_gradient.fill(0)
            weight_gradient[rows] = row_gradients
        else:
            self._descend_rows(self._adam, *features.weight_gradient(signals), max_norm)
            return
        if pull or not self._adam:
            for parameter, gradient in zip(self.parameters, self._gradients, strict=True):
                parameter.grad = gradient
            self._add_pull(anchors, pull)
        self._clip(self._gradient_arrays, self._gradient @ self._gradient, max_norm)
        self._changed_rows = None
        if self._adam:
            self._adam.step(self._gradient)
        else:
            self.optimizer.step()
        self._count_step()

    def update_target(self, tau: float) -> None:
        self._refresh()
        if tau < 1:
            self._target_weights += tau * (self._weights - self._target_weights)
            return
        # These only rise if someone else writes to the first weights.
        versions = self.parameters[0]._version, self.target_parameters[0]._version
        first, start = self._layers[0][0], 0
        if self._changed_rows is not None and versions == self._versions:
            rows, start = self._changed_rows.nonzero(), first.size
            self._target_layers[0][0][rows] = first[rows]
        self._target_weights[start:] = self._weights[start:]
        self._versions: tuple[int, int] = versions
        self._changed_rows = np.zeros(len(first), bool)

    def _backward(self, signals: np.ndarray) -> np.ndarray:
        """Fill in every gradient but the first weight's, and return that layer's signal."""
        for index in range(len(self._layers) - 1, 0, -1):
            inputs, weight = self._activations[index], self._layers[index][0].swapaxes(-1, -2)
            weight_gradient, bias_gradient = self._gradient_layers[index]
            by_member = split(signals, weight).swapaxes(-1, -2)
            np.matmul(by_member, split(inputs, weight), out=weight_gradient.swapaxes(-1, -2))
            np.add.reduce(signals, 0, out=bias_gradient)
            signals = product(signals, weight)
            signals *= np.maximum(inputs > 0, self._leak) if self._leak else inputs > 0
        np.add.reduce(signals, 0, out=self._gradient_layers[0][1])
        return signals

    def _descend_rows(self, adam: FlatAdam, rows: np.ndarray, gradients: np.ndarray, max_norm: float) -> None:
        others = self._gradient[self._layers[0][0].size :]
        parts = [gradients.reshape(len(rows), self.online.n_members, -1), *self._gradient_arrays[1:]]
        self._clip(parts, np.vdot(gradients, gradients) + others @ others, max_norm)
        adam.step_rows(self._gradient, rows, gradients)
        if self._changed_rows is not None:
            self._changed_rows[rows] = True
        self._count_step()

    def _clip(self, gradients: list[np.ndarray], squared_length: Any, max_norm: float) -> None:
        # No member can be over the limit if all of them together are under it.
        if squared_length > max_norm**2:
            pairs = zip(self.parameters, gradients, strict=True)
            clip_members_([members_first(self.online, *pair) for pair in pairs], max_norm)

    def _with_prior(self, outputs: list[np.ndarray], prior: np.ndarray | None) -> np.ndarray:
        values = outputs[-1].reshape(len(outputs[-1]), self.online.n_members, -1)
        return values if prior is None else prior + values

    def _prior_values(self, batch: ObservationBatch) -> np.ndarray:
        outputs = activations(self._prior_layers, self._features_of(batch), self._leak)
        return self._with_prior(outputs, None) * np.float32(self.online.prior_scale)

    def _features_of(self, batch: ObservationBatch) -> np.ndarray | SparseRows:
        """The first layer's input: sparse, until one is met that has too many non-zero entries."""
        if batch.cacheable and self._widest <= MAX_NON_ZEROS:
            entries = self._entries(batch)
            if (widest := self._widest) <= MAX_NON_ZEROS:
                columns, values = entries[:, 0, :widest], entries[:, 1, :widest]
                return SparseRows(columns.astype(np.intp), values.astype(np.float32))
        return self._dense_features(batch)

    def _dense_features(self, batch: ObservationBatch) -> np.ndarray:
        if batch.codec.is_dict:
            return self.online.features(batch.inputs).numpy()
        return self._scale(batch.rows)

    def _largest_entries(self, batch: ObservationBatch) -> np.ndarray:
        features = self._dense_features(batch)
        self._widest = max(self._widest, int(np.count_nonzero(features, axis=1).max()))
        columns = np.argsort(features == 0, axis=1, kind="stable")[:, :MAX_NON_ZEROS]
        return np.stack([columns, np.take_along_axis(features, columns, 1)], axis=1)

    def _signature(self) -> list[int]:
        return list(map(th.Tensor.data_ptr, self._watched)) + [tensor._version for tensor in self._frozen]

    def _refresh(self) -> None:
        """Rebuild the views and caches if weights were moved, or the prior or scaler was written to."""
        if self._signature() != self._built_for:
            self._rebuild()

    def _rebuild(self) -> None:
        self._gradients = [th.zeros_like(parameter) for parameter in self.parameters]
        groups: tuple[list[Any], ...] = self.parameters, self.target_parameters, self._gradients
        self._weights, self._target_weights, self._gradient = map(pack, groups)
        self._layers, self._target_layers, self._gradient_layers = map(layer_views, groups)
        self._gradient_arrays = [gradient.numpy() for gradient in self._gradients]
        self._adam = FlatAdam(self.optimizer, self._weights) if is_plain_adam(self.optimizer) else None
        prior, scaler = self.online.prior, self.online.scaler
        self._prior_layers = layer_views(prior.trained_parameters()) if prior else []
        self._scale = scaler.for_rows() if isinstance(scaler, InputScaler) else np.asarray
        self._priors, self._entries = RowCache(self._prior_values), RowCache(self._largest_entries)
        self._widest = 1 if self.online.features_dim >= MIN_INPUTS else MAX_NON_ZEROS + 1
        self._changed_rows = None
        self._built_for: list[int] = self._signature()


def make_learner(policy: MlpPolicy) -> Learner:
    """The fastest learner that is exact for this policy."""
    return FastLearner(policy) if policy.is_plain_mlp and policy.device == CPU else Learner(policy)
