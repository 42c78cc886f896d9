"""What every value is made of: a sampler, an objective and a learner."""

from typing import Any

import numpy as np
import torch as th

from sb3_ext.acting.actor import Actor
from sb3_ext.compiled.batch import Backup, Batch
from sb3_ext.networks.q import EnsembleQNetwork
from sb3_ext.observations import ObservationBatch
from sb3_ext.parts import Part
from sb3_ext.replay.experience import LOGGED_STEPS, Experience
from sb3_ext.replay.hindsight import Hindsight
from sb3_ext.replay.memories import memories_before
from sb3_ext.replay.samplers import Sampler
from sb3_ext.values.learners import Learner, make_learner


class Value(Part):
    """One Q-function. A subclass is its objective: it fills a batch, and sets the ``backup`` in ``tune``.

    :ivar scores: its term of the actor's scores, shaped (envs, estimates, outputs)
    :ivar anchors: the weights that ``prior_l2`` pulls towards
    """

    LOSS = "train/loss"
    anchors: Any = ()
    hindsight: Hindsight | None = None

    def __init__(self, experience: Experience, policy: Any, actor: Actor) -> None:
        self.experience, self.config, self.policy, self.actor = experience, experience.config, policy, actor
        self.sampler, self.backup = Sampler(random=experience.random), Backup()
        self.learner: Learner = make_learner(policy, *self.networks())
        self.batch = Batch(0, 0, actor.heads)
        n_envs, n_outputs = actor.legal.shape
        self.scores = np.zeros((n_envs, self.learner.online.n_estimates, n_outputs), np.float32)

    def networks(self) -> tuple[EnsembleQNetwork, EnsembleQNetwork | None, th.optim.Optimizer]:
        """The online one, any target, and the optimiser."""
        return self.policy.q_net, self.policy.q_net_target, self.policy.optimizer

    def fill(self, batch: Batch) -> None:
        """Draw transitions, and work out their rewards and discounts."""
        raise NotImplementedError

    def as_returns(self, outputs: np.ndarray) -> np.ndarray:
        """The returns that the network's outputs stand for, which lie on the last axis."""
        raise NotImplementedError

    def score(self, observations: ObservationBatch, states: ObservationBatch) -> None:
        """Fill in ``scores``."""
        self.scores[:] = self.learner.values(observations, self.actor.memory)

    def refresh(self) -> None:
        self.learner = learner = make_learner(self.policy, *self.networks(), self.learner)
        learner.anchors, learner.pull = self.anchors, self.config.prior_l2 if self.anchors else 0.0
        is_smoothed = self.policy.smoothed and learner.online is self.policy.q_net
        learner.smoothed = self.policy.smoothed_net if is_smoothed else None
        learner.refresh()
        self.batch = Batch(0, 0, self.actor.heads)

    def new_batch(self, size: int) -> Batch:
        return Batch(size, self.scores.shape[1], self.actor.heads, self.learner.online.memory_size)

    def update(self, batch_size: int) -> float:
        """One gradient step. Returns the mean loss."""
        batch, learner = self.batch, self.learner
        if len(batch.indices) != batch_size:
            self.batch = batch = self.new_batch(batch_size)
            batch.merges = learner.can_merge_rows
        self.fill(batch)
        observations = self.experience.reader.of_ids(batch.ids[: batch.n_ids])
        return learner.update(observations, batch, self.backup, self.config.max_grad_norm)

    def after_update(self, n_updates: int) -> None:
        """Update number ``n_updates`` has been made."""

    def recent_returns(self) -> np.ndarray:
        """What the logged values are taken over: (steps, members, outputs)."""
        indices = self.experience.ring.newest(LOGGED_STEPS)
        memory = memories_before(self.experience.ring, indices) if self.policy.memory else None
        outputs = self.learner.values(self.experience.observations(indices), memory)
        return self.as_returns(outputs[:, : self.learner.online.n_members])
