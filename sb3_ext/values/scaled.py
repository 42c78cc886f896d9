"""A value of the task's own rewards, learnt steadily whatever their size."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch as th

from sb3_ext.acting.discovery import Discovery
from sb3_ext.compiled.jit import kernel
from sb3_ext.compiled.structs import Struct
from sb3_ext.networks.q import Networks
from sb3_ext.observations.batches import ObservationBatch
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.episodes import Episodes
from sb3_ext.replay.experience import Experience
from sb3_ext.replay.hindsight import Hindsight
from sb3_ext.replay.memories import arrange_rows
from sb3_ext.replay.ring import Ring, has_terminated
from sb3_ext.replay.samplers import Sampler, draw_sequences, gather
from sb3_ext.values.reward_scale import RewardScale, centred
from sb3_ext.values.targets import expanded, without_gaps
from sb3_ext.values.value import Value

# Shrinking touches every weight, so it waits until this much is due, and for so many updates.
LEAST_DECAY, LEAST_INTERVAL = 0.005, 8


class TaskObjective(Struct):
    gamma: float
    base: float
    unit: float
    loop_cost: float
    step_cost: float


@kernel
def draw_task_batch(objective: TaskObjective, sampler: Sampler, episodes: Episodes, batch: Batch) -> None:
    """Transitions, with their rewards in the task's own units."""
    ring = episodes.ring
    draw_sequences(sampler, episodes, batch)
    gather(ring, batch)
    for i, index in enumerate(batch.indices):
        batch.rewards[i].fill(ring.rewards[index])
        batch.ended[i] = has_terminated(ring, index)
        batch.costs[i] = max(objective.loop_cost * episodes.opens_loop[index], objective.step_cost)
        if sampler.may_pick_by_outcome:  # for the hurried estimate alone
            batch.masks[i, 0] = not batch.lucky[i]


@kernel
def scale_task_batch(objective: TaskObjective, ring: Ring, batch: Batch) -> None:
    """Give each member its noise, and centre and scale the rewards."""
    arrange_rows(ring, batch, batch.indices)
    for i, index in enumerate(batch.indices):
        for k in range(batch.rewards.shape[1]):
            reward = batch.rewards[i, k] + (
                ring.noise[index, k] if len(ring.noise) and batch.is_bootstrapped else 0.0
            )
            batch.rewards[i, k] = (
                centred(reward, batch.ended[i], objective.base, objective.gamma) / objective.unit
            )
        batch.discounts[i] = 0.0 if batch.ended[i] else objective.gamma


class ScaledValue(Value):
    """Q in units of the rewards seen, learnt along sequences of ``n_steps`` steps.

    :ivar gap_share: its share of ``advantage_coef``
    """

    IS_BOOTSTRAPPED = False
    gap_share = 1.0

    def __init__(
        self,
        experience: Experience,
        networks: Callable[[], Networks],
        discovery: Discovery,
        scale: RewardScale,
        hindsight: Hindsight | None,
        anchors: Sequence[th.Tensor] = (),
    ) -> None:
        super().__init__(experience, networks, hindsight, anchors)
        self.discovery, self.scale, self.objective = discovery, scale, TaskObjective()
        self.sampler.is_unbiased = self.backup.unbiased = True

    @property
    def task_weight(self) -> float:  # type: ignore[override]
        return 1.0 if self.config.scale_with_reward else self.scale.unit

    @property
    def advantage_coef(self) -> float:
        return self.config.advantage_coef * self.gap_share

    def in_task_units(self, values: th.Tensor) -> th.Tensor:
        values = without_gaps(expanded(values, *self.scale.linear_range), self.advantage_coef)
        return values * (self.scale.unit or 1.0) + self.scale.offset

    def start(self, sample: ObservationBatch, indices: np.ndarray) -> None:
        ring, config = self.experience.ring, self.config
        if not config.compress_outliers:
            self.scale.max_ratio = math.inf
        self.scale.start(
            ring.rewards[indices], ring.terminations(indices), config.gamma, config.centre_rewards
        )

    def settle_scale(self) -> float:
        """Take in new rewards. Returns the factor by which values must change to keep their meaning."""
        episodes = self.experience.episodes
        self.scale.note(episodes.extremes.tolist(), episodes.smallest, episodes.stakes)
        return self.scale.settle(self.config.gamma)

    def tune(self) -> None:
        """What every subclass sets, once it has settled the scale."""
        config, scale, sampler, objective, backup = (
            self.config,
            self.scale,
            self.sampler,
            self.objective,
            self.backup,
        )
        sampler.length, sampler.best_fraction = config.n_steps, config.best_fraction
        sampler.distinct_fraction, sampler.recent_fraction = config.distinct_fraction, config.recent_fraction
        objective.gamma, objective.base, objective.unit = config.gamma, scale.base, scale.unit
        backup.double_q, backup.huber = config.double_q, config.loss == "huber"
        backup.advantage_coef = self.advantage_coef
        backup.low, backup.high = scale.bounds if config.clip_values else (-math.inf, math.inf)
        backup.linear_low, backup.linear_high = scale.linear_range

    def new_batch(self, size: int) -> Batch:
        batch = super().new_batch(size)
        batch.is_bootstrapped = self.IS_BOOTSTRAPPED
        return batch

    def fill(self, batch: Batch) -> None:
        draw_task_batch(self.objective, self.sampler, self.experience.episodes, batch)
        if self.hindsight:
            places, rewards, ended = self.hindsight.relabel(batch)
            batch.rewards[places], batch.ended[places] = rewards[:, None], ended
            batch.costs[places] = self.objective.step_cost
            if self.scale.note_rewards(rewards, ended):
                self.tune()
        scale_task_batch(self.objective, self.experience.ring, batch)

    def prepare(self, batch_size: int) -> bool:
        if self.hindsight and not self.scale.unit:  # only another goal may have paid yet
            self.fill(self.new_batch(batch_size))
        return bool(self.scale.unit) and super().prepare(batch_size)

    def after_update(self, n_updates: int) -> None:
        """Forget what is no longer borne out: a long observation has many entries to overfit to."""
        self.decay(self.learner.online.scale_inputs, self.config.input_decay, n_updates)

    def decay(self, scale: Callable[[float], None], strength: float, n_updates: int) -> None:
        """Weight decay, as AdamW's. Until there is something to learn, nothing would undo it, so it waits."""
        each = strength and self.scale.unit and strength * self.learner.optimizer.param_groups[0]["lr"]
        if each and n_updates % (interval := max(math.ceil(LEAST_DECAY / each), LEAST_INTERVAL)) == 0:
            scale(math.exp(-interval * each))
