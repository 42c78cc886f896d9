"""Forward passes and gradient steps for any network, by autograd."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch as th
from torch import nn
from torch.utils._pytree import tree_map

from sb3_ext.compiled.rmsprop import FLUSH_BELOW
from sb3_ext.networks.heads.dimensions import Head
from sb3_ext.networks.layers.linear import FanOutLinear
from sb3_ext.networks.q import EnsembleQNetwork, Networks
from sb3_ext.observations.batches import ObservationBatch, Reader
from sb3_ext.observations.inputs import to_device
from sb3_ext.replay.batch import Backup, Batch
from sb3_ext.values.targets import Steps, mean_loss

# Adam's moments for a weight that gets no gradient fade into denormals, which are slow on many CPUs.
FLUSH_INTERVAL = 128


def clip_members_(gradients: list[Any], max_norm: float) -> None:
    """Clip each member's gradient to ``max_norm`` by its own length. Members lie on the first axis."""
    squares: Any = sum((g * g).reshape(len(g), -1).sum(1) for g in gradients)
    factors = (max_norm / (squares**0.5 + 1e-6)).clip(max=1)
    for gradient in gradients:
        gradient *= factors.reshape(-1, *[1] * (gradient.ndim - 1))


def members_first(network: EnsembleQNetwork, parameter: th.Tensor, gradient: Any) -> Any:
    """A view of ``parameter``'s gradient, a tensor or an array, that has the members on its first axis."""
    if network.n_apart == 1:
        return gradient[None]
    first = network.q_net[0]
    is_fan_out = isinstance(first, FanOutLinear) and parameter is first.weight
    return gradient.swapaxes(0, 1) if is_fan_out else gradient


def paired(source: EnsembleQNetwork, follower: EnsembleQNetwork) -> list[tuple[th.Tensor, th.Tensor]]:
    """Their weights, and then their batch statistics, side by side."""
    own = [[*net.trained_parameters(), *net.features_extractor.buffers()] for net in (source, follower)]
    return list(zip(*own, strict=True))


def follow(pairs: list[tuple[th.Tensor, th.Tensor]], tau: float) -> None:
    """Move each follower's weights a share of the way to its source's, and copy its batch statistics."""
    for source, follower in pairs:
        if tau < 1 and isinstance(source, nn.Parameter):
            follower.data.lerp_(source.data, tau)
        else:
            follower.data.copy_(source.data)


class Learner:
    """The plain computation.

    :param anchors: each member's loss gains pull |its parameters - its anchors|^2
    """

    def __init__(
        self, networks: Networks, reader: Reader, anchors: Sequence[th.Tensor] = (), pull: float = 0.0
    ) -> None:
        self.online, self.target, self.average, self.optimizer = networks
        self.reader, self.anchors, self.pull, self.parts = reader, anchors, pull, networks.parts()
        online = self.online
        self.parameters = online.trained_parameters()
        # Batch statistics and dropout treat two copies of a row differently from one.
        random_layers = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)
        self.can_merge_rows = not any(isinstance(layer, random_layers) for layer in online.modules())
        self._steps = 0

    @th.no_grad()
    def values(self, observations: ObservationBatch, memory: np.ndarray, average: bool = False) -> np.ndarray:
        """Q with its prior, shaped (batch, estimates, actions)."""
        network = self.average if average and self.average else self.online
        return network.estimates(observations.inputs, to_device(memory, observations.device)).cpu().numpy()

    @th.no_grad()
    def carries(self, observations: ObservationBatch, memory: np.ndarray) -> np.ndarray:
        """The core's new ones, by the weights that ``predict`` uses."""
        network = self.average or self.online
        carries = network.recur(observations.inputs, to_device(memory, observations.device))[1]
        return carries.contiguous().cpu().numpy()

    def load(self, observations: ObservationBatch) -> None:
        """Get ready to meet these."""

    def heads(self) -> tuple[Head, Head]:
        """The twins of the online and the average network's, if they have one."""
        online, average = (network.head.twin() for network in (self.online, self.average or self.online))
        return online, average

    @th.enable_grad()
    def update(self, batch: Batch, backup: Backup, max_norm: float) -> float:
        """One optimiser step on the sum over members of each one's mean loss. Returns the mean loss."""
        online, old = self._passes(self.reader.of_ids(batch.ids[: batch.n_ids]), batch, backup)
        longest = np.diff(np.flatnonzero(~batch.follows), prepend=-1).max()
        tensors = {name: to_device(getattr(batch, name), online.device) for name in Steps._fields[1:]}
        heads: Any = self.online.head and (self.online.head, (self.target or self.online).head)
        loss = mean_loss(online, old, Steps(batch.heads.tolist(), **tensors), backup, longest, heads)
        self.optimizer.zero_grad()
        (loss * self.online.n_estimates).backward()
        self._descend(max_norm)
        return loss.item()

    def start_update(self, batch: Batch, backup: Backup, max_norm: float) -> None:
        """``update``, which may go on beside the caller until ``finish_update``."""
        self._loss = self.update(batch, backup, max_norm)

    def finish_update(self) -> float:
        return self._loss

    def refresh(self) -> None:
        """Notice changes from outside."""

    def update_target(self, tau: float) -> None:
        assert self.target is not None
        follow(paired(self.online, self.target), tau)

    def _passes(
        self, observations: ObservationBatch, batch: Batch, backup: Backup
    ) -> tuple[th.Tensor, th.Tensor]:
        """The online and the target network's Q, in the rows where the loss needs them."""
        inputs = observations.inputs, to_device(batch.memory[: batch.n_ids], observations.device)
        n_acted = batch.n_acted if self.online.core is None else batch.n_ids  # since rows link to others

        def passed(network: EnsembleQNetwork, rows: Any) -> th.Tensor:
            return network.estimates(*tree_map(itemgetter(rows), inputs))

        online = passed(self.online, slice(n_acted))
        with th.no_grad():
            needs_rest = n_acted < len(observations) and (backup.double_q or self.target is None)
            rest = passed(self.online, slice(n_acted, None)) if needs_rest else None
        online = online if rest is None else th.cat([online, rest])
        if self.target is None:
            return online, online.detach()
        with th.no_grad():
            if backup.advantage_coef or backup.unbiased or self.online.core is not None:
                return online, passed(self.target, slice(None))
            needed = to_device(np.unique(batch.next_rows), online.device)
            old = online.new_zeros(len(observations), *online.shape[1:])
            old[needed] = passed(self.target, needed)
        return online, old

    def _descend(self, max_norm: float) -> None:
        """Step on the gradients that the parameters hold, and on that of the pull towards any anchors."""
        for parameter, anchor in zip(self.parameters, self.anchors, strict=True) if self.pull else ():
            if parameter.grad is not None:
                parameter.grad.add_(parameter.data - anchor, alpha=2 * self.pull)
        trained = [(p, p.grad) for p in self.parameters if p.grad is not None]
        clip_members_([members_first(self.online, p, gradient) for p, gradient in trained], max_norm)
        self.optimizer.step()
        self._steps += 1
        if self._steps % FLUSH_INTERVAL == 0:
            for state in self.optimizer.state.values():
                for moment in filter(th.is_tensor, state.values()):
                    moment.masked_fill_(moment.abs() < float(FLUSH_BELOW), 0)
