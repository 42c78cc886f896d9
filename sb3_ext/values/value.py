"""What every value is made of: a sampler, an objective and a learner."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_ext.networks.q import EnsembleQNetwork, Networks
from sb3_ext.observations.batches import ObservationBatch
from sb3_ext.observations.inputs import to_device
from sb3_ext.replay.batch import Backup, Batch
from sb3_ext.replay.experience import LOGGED_STEPS, Experience
from sb3_ext.replay.hindsight import Hindsight
from sb3_ext.replay.memories import memories_before
from sb3_ext.replay.samplers import Sampler
from sb3_ext.storage.parts import Part
from sb3_ext.values.learners import Learner, make_learner
from sb3_ext.values.targets import with_best_of_others


class Situation(NamedTuple):
    """What each env is about to act on.

    :param states: the observations without their noise
    :param is_greedy: whether it is in a trial, as ``n_greedy`` of them are
    """

    observations: ObservationBatch
    states: ObservationBatch
    memory: np.ndarray
    is_greedy: np.ndarray
    n_greedy: int


class Value(Part):
    """One Q-function. A subclass is its objective: it fills a batch, and sets the ``backup`` in ``tune``.

    :param networks: gives the policy's present ones, since a user may replace any
    :param anchors: the weights that ``prior_l2`` pulls towards
    :ivar scores: its term of the actor's scores, shaped (envs, estimates, the last layer's width)
    """

    LOSS = "train/loss"
    # If it is the task's value: what the actor multiplies it by, and the terms that explore.
    task_weight = exploring_weight = 1.0

    def __init__(
        self,
        experience: Experience,
        networks: Callable[[], Networks],
        hindsight: Hindsight | None = None,
        anchors: Sequence[th.Tensor] = (),
    ) -> None:
        self.experience, self.config, self.heads = experience, experience.config, experience.layout.heads
        self.networks, self.hindsight, self.anchors = networks, hindsight, anchors
        self.sampler, self.backup = Sampler(random=experience.random), Backup()
        self.pull = self.config.prior_l2 if anchors else 0.0
        self.learner = Learner(networks(), experience.reader, anchors, self.pull)  # until ``refresh``
        self.scores = np.zeros(
            (experience.n_envs, self.learner.online.n_estimates, self.learner.online.width), np.float32
        )
        self.batch = Batch(0, 0, self.heads)

    def fill(self, batch: Batch) -> None:
        """Draw transitions, and work out their rewards and discounts."""
        raise NotImplementedError

    def in_task_units(self, values: th.Tensor) -> th.Tensor:
        """The returns that these Qs of whole actions stand for. The best action's must be among them."""
        raise NotImplementedError

    def as_returns(self, outputs: np.ndarray) -> np.ndarray:
        """The return of each output on the last axis, with every other head at its best."""
        return self.in_task_units(with_best_of_others(th.from_numpy(outputs), self.heads.tolist())).numpy()

    def score(self, now: Situation) -> None:
        """Fill in ``scores``."""
        self.scores[:] = self.learner.values(now.observations, now.memory)

    def refresh(self) -> None:
        reader = self.experience.reader
        self.learner = make_learner(self.networks(), reader, self.anchors, self.pull, self.learner)
        self.learner.refresh()
        self.batch = Batch(0, 0, self.heads)

    def new_batch(self, size: int) -> Batch:
        batch = Batch(size, self.scores.shape[1], self.heads, self.learner.online.memory_size)
        batch.merges = self.learner.can_merge_rows
        return batch

    def prepare(self, batch_size: int) -> bool:
        """Fill ``batch`` for the learner's next step. Returns whether there is anything to learn."""
        if len(self.batch.indices) != batch_size:
            self.batch = self.new_batch(batch_size)
        self.fill(self.batch)
        return True

    def update(self, batch_size: int) -> float:
        """One gradient step. Returns the mean loss."""
        if not self.prepare(batch_size):
            return 0.0
        return self.learner.update(self.batch, self.backup, self.config.max_grad_norm)

    def update_beside(self, other: "Value", batch_size: int) -> list[float]:
        """The same for both, this one's on any second core. Returns the other's loss, and then its own."""
        if not self.prepare(batch_size):
            return [other.update(batch_size), 0.0]
        self.learner.start_update(self.batch, self.backup, self.config.max_grad_norm)
        try:
            loss = other.update(batch_size)
        finally:
            own = self.learner.finish_update()
        return [loss, own]

    def after_update(self, n_updates: int) -> None:
        """Update number ``n_updates`` has been made."""

    def recent_returns(self) -> np.ndarray:
        """What the logged values are taken over: (steps, members, outputs)."""
        ring, online = self.experience.ring, self.learner.online
        indices = ring.newest(LOGGED_STEPS)
        memory = memories_before(ring, indices) if online.memory_size else no_memory(len(indices))
        outputs = self.learner.values(self.experience.observations(indices), memory)
        return self.as_returns(by_output(online, outputs[:, : online.n_members]))


@th.no_grad()
def by_output(network: EnsembleQNetwork, values: np.ndarray, legal: np.ndarray | None = None) -> np.ndarray:
    """The network's own, on arrays."""
    if network.head is None:
        return values
    flags = None if legal is None else to_device(legal, network.device)
    return network.by_output(to_device(values, network.device), flags).cpu().numpy()


def no_memory(n_rows: int) -> np.ndarray:
    return np.zeros((n_rows, 0), np.float32)
