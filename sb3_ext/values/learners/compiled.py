"""The same steps as ``Learner``, by compiled kernels, for networks whose layers all have twins.

On networks this small, torch's bookkeeping costs many times as much as the arithmetic. The arrays
here are views of the torch parameters, so the policy stays an ordinary module.
"""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_ext.compiled.calls import address_of
from sb3_ext.compiled.second_core import second_core
from sb3_ext.networks.compile import compile_network
from sb3_ext.networks.heads.dimensions import Head
from sb3_ext.networks.layers.twin import Site
from sb3_ext.observations.batches import ObservationBatch
from sb3_ext.observations.cells import Cells
from sb3_ext.observations.rows import contents
from sb3_ext.replay.batch import Backup, Batch
from sb3_ext.values.learners.adam import PackedAdam, is_plain, wake_all_rows
from sb3_ext.values.learners.autograd import Learner, follow
from sb3_ext.values.learners.passes import Chains, core_outputs, q_values
from sb3_ext.values.learners.rmsprop import PackedRMSprop
from sb3_ext.values.learners.steps import Weights, move_target, pack
from sb3_ext.values.learners.update import Update, is_ready, learn, learn_if_ready

# The prior networks' values are remembered for this many observations, in up to 64 MB.
MAX_PRIOR_SLOTS, MAX_PRIOR_VALUES = 2**19, 2**24
_LEARN = address_of(learn)


class CompiledLearner(Learner):
    """Its cost follows the inputs that are not zero, however many others there are."""

    _compiled_for: Any = None
    _given: tuple[Any, ...]  # what the job was last told

    def __getstate__(self) -> dict[str, Any]:
        """A copy's arrays would no longer be views, so it compiles its own when it is refreshed."""
        views = "_compiled_for", "chains", "weights", "packed", "job", "_given"
        return {name: value for name, value in vars(self).items() if name not in views}

    def refresh(self) -> None:
        """Compile afresh if weights were moved or frozen, inputs scaled anew, or an optimiser loaded."""
        if self._signature() != self._compiled_for:
            self._compile()
            self._compiled_for = self._signature()
        online, chains = self.online, self.chains
        chains.prior_scale = online.prior_scale if online.prior else 0.0
        # The prior's values are remembered by id, unless the inputs drift.
        remembers = online.prior and not self.reader.normaliser
        shape = online.n_members, int(online.action_space.n)
        n_slots = min(MAX_PRIOR_VALUES // math.prod(shape), MAX_PRIOR_SLOTS) if remembers else 0
        if len(chains.prior_ids) != n_slots:  # fresh memory is slow to touch
            chains.prior_ids = np.empty(n_slots, np.int64)
            chains.prior_values = np.empty((n_slots, *shape), np.float32)
        chains.prior_ids.fill(0)

    def values(self, observations: ObservationBatch, memory: np.ndarray, average: bool = False) -> np.ndarray:
        while not (values := q_values(self.chains, observations.ids, memory, average)).shape[1]:
            self.load(observations)
        return values

    def carries(self, observations: ObservationBatch, memory: np.ndarray) -> np.ndarray:
        while not (outputs := core_outputs(self.chains, observations.ids, memory)).shape[1]:
            self.load(observations)
        return outputs[:, -len(self._gains) :] / self._gains

    def load(self, observations: ObservationBatch) -> None:
        self.chains.online.load(observations)

    def heads(self) -> tuple[Head, Head]:
        return self.chains.online.head, self.chains.average.head

    def update(self, batch: Batch, backup: Backup, max_norm: float) -> float:
        job = self._job_for(batch, backup, max_norm)
        if not learn_if_ready(job):
            self._load_batch(batch)
            learn_if_ready(job)
        return self._concluded(job)

    def start_update(self, batch: Batch, backup: Backup, max_norm: float) -> None:
        job = self._job_for(batch, backup, max_norm)
        if not is_ready(job):
            self._load_batch(batch)
        second_core.start(_LEARN, job)

    def finish_update(self) -> float:
        second_core.finish()
        return self._concluded(self.job)

    def _job_for(self, batch: Batch, backup: Backup, max_norm: float) -> Update:
        job, packed = self.job, self.packed
        adam = packed.tuned() if type(packed) is PackedAdam else None
        if (given := (batch, backup, max_norm, packed)) != self._given:
            job.batch, job.backup, job.max_norm, self._given = batch, backup, max_norm, given
            job.is_packed, job.has_adam = packed is not None, adam is not None
            if adam is not None:
                job.adam = adam
        return job

    def _load_batch(self, batch: Batch) -> None:
        if self.reader.passing is not None:  # these need no decoding, and are usually all that is missing
            self.load(self.reader.passing)
        while not is_ready(self.job):
            self.load(self.reader.of_ids(batch.ids[: batch.n_ids]))

    def _concluded(self, job: Update) -> float:
        """Take any step that the job has left. Returns its loss."""
        if type(self.packed) is PackedRMSprop:
            self.packed.step()
        elif self.packed is None:
            for parameter, own in self.weights.gradients.items():
                parameter.grad = own if parameter.requires_grad else None
            self._descend(job.max_norm)
            self.weights.gradient[:] = 0
        return job.loss

    def update_target(self, tau: float) -> None:
        move_target(self.weights, tau)

    def _signature(self) -> list[Any]:
        networks = filter(None, (self.online, self.target, self.average, self.online.prior))
        tensors = [parameter for network in networks for parameter in network.trained_parameters()]
        moments = [moment for state in self.optimizer.state.values() for moment in state.values()]
        return [
            [tensor.data_ptr() for tensor in (*tensors, *moments, *self.anchors) if th.is_tensor(tensor)],
            self.online.describe(),  # which has such settings as a leak
            is_plain(self.optimizer, type(self.optimizer), self.parameters),
            contents(self.online.scaler, *(m for m in self.online.modules() if isinstance(m, Cells))),
        ]

    def _compile(self) -> None:
        online, optimizer, tables = self.online, self.optimizer, self.reader.tables
        targets = self.target.trained_parameters() if self.target else []
        self.weights = weights = Weights(online, self.parameters, targets, online.n_apart)
        gradients = {parameter: own.numpy() for parameter, own in weights.gradients.items()}
        touched = {p: weights.touched[first : first + len(p)] for p, first in weights.sparse.items()}
        chain = compile_network(online, Site(tables, gradients=gradients, touched=touched))
        self.chains = Chains(online=chain, average=chain, has_target=bool(targets))
        self.chains.prior_ids, self.chains.prior_values = (
            np.empty(0, np.int64),
            np.empty((0, 0, 0), np.float32),
        )
        for name, network in {"target": self.target, "average": self.average, "prior": online.prior}.items():
            if network is not None:
                # Only the online network's rows are loaded, so the others must read a grid as it does.
                buffers = (each.features_extractor.buffers() for each in (online, network))
                follow(list(zip(*buffers, strict=True)), 1.0)
                setattr(self.chains, name, compile_network(network, Site(tables)))
        self._gains = online.core.gains.numpy() if online.core else np.ones(0)
        self.packed: PackedAdam | PackedRMSprop | None = None
        if is_plain(optimizer, th.optim.Adam, self.parameters):
            self.packed = PackedAdam(optimizer, self.parameters, weights)
        elif is_plain(optimizer, th.optim.RMSprop, self.parameters):
            self.packed = PackedRMSprop(optimizer, self.parameters, weights)
        else:
            wake_all_rows(optimizer)
        self.job = Update(chains=self.chains, weights=weights, anchors=pack([*self.anchors]), pull=self.pull)
        self._given = ()
