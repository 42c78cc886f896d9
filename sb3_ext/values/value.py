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
from sb3_ext.values.averaging import Averaging
from sb3_ext.values.learners import Learner, make_learner


class Value(Part):
    """One Q-function. A subclass is its objective: it fills a batch, and sets the ``backup`` in ``tune``."""

    LOSS = "train/loss"

    def __init__(self, experience: Experience, policy: Any, actor: Actor) -> None:
        self.experience, self.config, self.policy, self.actor = experience, experience.config, policy, actor
        self.sampler, self.backup = Sampler(random=experience.random), Backup()
        self.learner: Learner = make_learner(policy, *self.networks())
        self.batch = Batch(0, 0, actor.heads)

    def networks(self) -> tuple[EnsembleQNetwork, EnsembleQNetwork | None, th.optim.Optimizer]:
        """The online one, any target, and the optimiser."""
        raise NotImplementedError

    def score(self, observations: ObservationBatch, states: ObservationBatch) -> None:
        """Give the actor this value's term of its scores."""
        raise NotImplementedError

    def fill(self, batch: Batch) -> None:
        """Draw transitions, and work out their rewards and discounts."""
        raise NotImplementedError

    def refresh(self) -> None:
        self.learner = make_learner(self.policy, *self.networks(), self.learner)
        self.learner.refresh()
        self.batch = Batch(0, 0, self.actor.heads)

    def new_batch(self, size: int) -> Batch:
        return Batch(size, self.learner.online.n_members, self.actor.heads, self.learner.online.memory_size)

    def update(self, batch_size: int) -> float:
        """One gradient step. Returns the mean loss."""
        batch, learner = self.batch, self.learner
        if len(batch.indices) != batch_size:
            self.batch = batch = self.new_batch(batch_size)
            batch.merges = learner.can_merge_rows
        self.fill(batch)
        observations = self.experience.reader.of_ids(batch.ids[: batch.n_ids])
        return learner.update(observations, batch, self.backup, self.config.max_grad_norm)


class MainValue(Value):
    """The value that holds the task's rewards: SB3's ``q_net``, which ``predict`` is greedy on.

    :ivar anchors: the weights that ``prior_l2`` pulls towards
    """

    anchors: Any = ()
    hindsight: Hindsight | None = None

    def __init__(self, experience: Experience, policy: Any, actor: Actor) -> None:
        super().__init__(experience, policy, actor)
        self.averaging = Averaging(policy)

    def networks(self) -> tuple[EnsembleQNetwork, EnsembleQNetwork, th.optim.Optimizer]:
        return self.policy.q_net, self.policy.q_net_target, self.policy.optimizer

    def as_returns(self, outputs: np.ndarray) -> np.ndarray:
        """The returns that the network's outputs stand for, which lie on the last axis."""
        raise NotImplementedError

    @property
    def repeat_penalty(self) -> float:
        """The actor's, in ``predict``."""
        return 0.0

    def refresh(self) -> None:
        super().refresh()
        self.learner.anchors, self.learner.pull = self.anchors, self.config.prior_l2
        self.averaging.refresh()

    def score(self, observations: ObservationBatch, states: ObservationBatch) -> None:
        self.actor.task_values[:] = self.learner.values(observations, self.actor.memory)

    def recent_returns(self) -> np.ndarray:
        """What the logged values are taken over: (steps, members, outputs)."""
        indices = self.experience.ring.newest(LOGGED_STEPS)
        memory = memories_before(self.experience.ring, indices) if self.policy.memory else None
        return self.as_returns(self.learner.values(self.experience.observations(indices), memory))

    def after_update(self, n_updates: int) -> None:
        """Update number ``n_updates`` has been made."""
        self.averaging.count_update()
