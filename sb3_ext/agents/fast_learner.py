"""The same steps as ``Learner``, written out by hand for ReLU networks on flat inputs.

On networks this small, autograd's bookkeeping costs more than the arithmetic.
"""

from typing import Any, NamedTuple

import torch as th

from sb3_ext.agents.learner import Learner, clip_members_, members_first
from sb3_ext.agents.optimisers import LazyAdam
from sb3_ext.agents.policies import EnsembleQNetwork, MlpPolicy
from sb3_ext.agents.sparse import MAX_NON_ZEROS, MIN_INPUTS, SparseRows
from sb3_ext.observations import ObservationBatch, RowCache

Layers = list[tuple[th.Tensor, th.Tensor]]


class Prepared(NamedTuple):
    features: th.Tensor | SparseRows
    prior: th.Tensor | None  # (batch, members, actions), already scaled


def layer_views(tensors: list[th.Tensor]) -> Layers:
    """An MLP's weights and biases (or their gradients), viewed alike for one member or many.

    The first layer is (in, members * out) and (members * out,). The others are (members, in, out)
    and (members, 1, out).
    """
    layers = list(zip(tensors[::2], tensors[1::2], strict=True))
    (weight, bias), others = layers[0], layers[1:]
    if weight.dim() == 2:
        return [(weight.T, bias), *((w.T.unsqueeze(0), b.view(1, 1, -1)) for w, b in others)]
    return [(weight.flatten(1), bias.flatten()), *((w.mT, b) for w, b in others)]


def activations(layers: Layers, features: th.Tensor | SparseRows, n_members: int) -> list[th.Tensor]:
    """Each layer's output, shaped (members, batch, out). All but the last have passed through a ReLU."""
    weight, bias = layers[0]
    first = (
        features.affine(weight, bias)
        if isinstance(features, SparseRows)
        else th.addmm(bias, features, weight)
    )
    outputs = [first.unsqueeze(0) if n_members == 1 else first.unflatten(1, (n_members, -1)).transpose(0, 1)]
    for weight, bias in layers[1:]:
        outputs.append(th.baddbmm(bias, outputs[-1].relu_(), weight))
    return outputs


class FastLearner(Learner):
    """Adds a hand-written backward pass, cached priors, and the sparse paths where the data allows."""

    def __init__(self, policy: MlpPolicy) -> None:
        super().__init__(policy)
        self._n_members = self.online.n_members
        self._lazy_adam = LazyAdam(self.optimizer, self.parameters[0])
        prior = self.online.prior
        self._frozen = [*self.online.scaler.buffers(), *(prior.trained_parameters() if prior else ())]
        self._watched = [*self.parameters, *self.target_parameters, *self._frozen]
        self._signature: list[int] = []

    def prepare(self, batch: ObservationBatch) -> Prepared:
        self._refresh()
        features = self._sparse_features(batch) if batch.cacheable else None
        if features is None:
            features = self._dense_features(batch)
        if not self._prior_layers:
            return Prepared(features, None)
        return Prepared(features, self._priors(batch) if batch.cacheable else self._prior_values(batch))

    def values(self, inputs: Prepared) -> th.Tensor:
        return self._with_prior(activations(self._layers, inputs.features, self._n_members), inputs)

    def target_values(self, inputs: Prepared) -> th.Tensor:
        return self._with_prior(activations(self._target_layers, inputs.features, self._n_members), inputs)

    def forward(self, inputs: Prepared) -> th.Tensor:
        self._features = inputs.features
        self._activations = activations(self._layers, inputs.features, self._n_members)
        return self._with_prior(self._activations, inputs)

    def descend(self, slopes: th.Tensor, max_norm: float, anchors: Any = None, pull: float = 0.0) -> None:
        signals = self._backward(slopes)
        features, weight_gradient = self._features, self._gradient_layers[0][0]
        for parameter, gradient in zip(self.parameters, self._gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient
        if not isinstance(features, SparseRows):
            th.mm(features.T, signals, out=weight_gradient)
        elif pull or not self._lazy_adam.is_exact:
            rows, row_gradients = features.weight_gradient(signals)
            weight_gradient.zero_()[rows] = row_gradients
        else:
            self._descend_lazily(*features.weight_gradient(signals), max_norm)
            return
        self._add_pull(anchors, pull)
        self._clip(self._gradients, self._flat_gradient.dot(self._flat_gradient), max_norm)
        self._lazy_adam.settle()
        self._changed_rows = None
        self._step()

    def update_target(self, tau: float) -> None:
        self._refresh()
        if tau < 1:
            super().update_target(tau)
            return
        pairs = list(zip(self.parameters, self.target_parameters, strict=True))
        versions = [tensor._version for tensor in pairs[0]]  # these only rise if someone else writes
        if self._changed_rows is not None and versions == self._versions:
            source, copy = (tensor.data for tensor in pairs.pop(0))
            rows = self._changed_rows.nonzero().squeeze(1)
            copy.index_copy_(0, rows, source.index_select(0, rows))
        for source, copy in pairs:
            copy.data.copy_(source.data)
        self._versions: list[int] = versions
        self._changed_rows: th.Tensor | None = self._row_flags.zero_()

    def _backward(self, slopes: th.Tensor) -> th.Tensor:
        """Fill in every gradient but the first weight's. Returns that layer's (batch, members * out) signal."""
        signals = slopes.transpose(0, 1).contiguous()
        for index in range(len(self._layers) - 1, 0, -1):
            inputs = self._activations[index - 1]
            weight_gradient, bias_gradient = self._gradient_layers[index]
            th.bmm(signals.mT, inputs, out=weight_gradient.mT)
            th.sum(signals, 1, keepdim=True, out=bias_gradient)
            signals = th.bmm(signals, self._layers[index][0].mT)
            signals.mul_(inputs.sign())  # ReLU's derivative, as its output is never negative
        signals = signals.transpose(0, 1).flatten(1)
        th.sum(signals, 0, out=self._gradient_layers[0][1])
        return signals

    def _descend_lazily(self, rows: th.Tensor, row_gradients: th.Tensor, max_norm: float) -> None:
        self.parameters[0].grad = None
        first, others = row_gradients.flatten(), self._flat_gradient[self.parameters[0].numel() :]
        gradients = [row_gradients.view(len(rows), self._n_members, -1), *self._gradients[1:]]
        self._clip(gradients, first.dot(first) + others.dot(others), max_norm)
        self._lazy_adam.step(rows, row_gradients)
        if self._changed_rows is not None:
            self._changed_rows.index_fill_(0, rows, True)
        self._step()

    def _clip(self, gradients: list[th.Tensor], squared_length: th.Tensor, max_norm: float) -> None:
        # No member can be over the limit if all of them together are under it.
        if squared_length.item() > max_norm**2:
            pairs = zip(self.parameters, gradients, strict=True)
            clip_members_([members_first(self.online, *pair) for pair in pairs], max_norm)

    @staticmethod
    def _with_prior(outputs: list[th.Tensor], inputs: Prepared) -> th.Tensor:
        values = outputs[-1].transpose(0, 1)
        return values if inputs.prior is None else inputs.prior + values

    def _prior_values(self, batch: ObservationBatch) -> th.Tensor:
        outputs = activations(self._prior_layers, self._dense_features(batch), self._n_members)
        return outputs[-1].transpose(0, 1) * self.online.prior_scale

    def _dense_features(self, batch: ObservationBatch) -> th.Tensor:
        inputs = batch.inputs
        if isinstance(inputs, dict):
            return self.online.features(inputs)
        return self._scale(inputs).flatten(1)  # the same, without the cost of calling three modules

    def _sparse_features(self, batch: ObservationBatch) -> SparseRows | None:
        """The batch in sparse form, until any input is met that has too many non-zero entries."""
        if self._widest > MAX_NON_ZEROS:
            return None
        columns, values = self._sparse_rows(batch)[:, :, : self._widest].unbind(1)
        return SparseRows(columns.long(), values.float()) if self._widest <= MAX_NON_ZEROS else None

    def _largest_entries(self, batch: ObservationBatch) -> th.Tensor:
        features = self._dense_features(batch)
        self._widest = max(self._widest, int(features.count_nonzero(dim=1).max()))
        columns = features.abs().topk(MAX_NON_ZEROS).indices
        return th.stack([columns.double(), features.gather(1, columns).double()], dim=1)

    def _refresh(self) -> None:
        """Rebuild the views and caches if weights were moved, or the prior or scaler was written to."""
        signature = list(map(th.Tensor.data_ptr, self._watched)) + [t._version for t in self._frozen]
        if signature == self._signature:
            return
        self._signature = signature
        self._layers, self._target_layers = _layers_of(self.online), _layers_of(self.target)
        self._prior_layers = _layers_of(self.online.prior) if self.online.prior else []
        self._scale = self.online.scaler.forward
        sizes = [parameter.numel() for parameter in self.parameters]
        self._flat_gradient = self.parameters[0].new_empty(sum(sizes))
        parts = zip(self._flat_gradient.split(sizes), self.parameters, strict=True)
        self._gradients = [part.view_as(parameter) for part, parameter in parts]
        self._gradient_layers = layer_views(self._gradients)
        self._priors = RowCache(self._prior_values)
        self._sparse_rows = RowCache(self._largest_entries)
        self._widest = 1 if self.online.features_dim >= MIN_INPUTS else MAX_NON_ZEROS + 1
        self._row_flags = self._flat_gradient.new_zeros(len(self.parameters[0]), dtype=th.bool)
        self._changed_rows = None


def _layers_of(network: EnsembleQNetwork) -> Layers:
    return layer_views([parameter.data for parameter in network.q_net.parameters()])


def make_learner(policy: MlpPolicy) -> Learner:
    """The fastest learner that is exact for this policy."""
    return FastLearner(policy) if policy.is_plain_mlp else Learner(policy)
