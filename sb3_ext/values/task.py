"""Q_task: the value of the task's own rewards, learnt steadily whatever their size."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_ext.acting.actor import Actor
from sb3_ext.acting.discovery import Discovery
from sb3_ext.compiled.batch import Batch
from sb3_ext.compiled.jit import kernel
from sb3_ext.compiled.structs import Struct
from sb3_ext.observations import ObservationBatch
from sb3_ext.parts import Record
from sb3_ext.replay.episodes import Episodes
from sb3_ext.replay.experience import Experience
from sb3_ext.replay.memories import arrange_rows
from sb3_ext.replay.ring import Ring, has_terminated
from sb3_ext.replay.samplers import Sampler, draw_sequences, gather
from sb3_ext.values.reward_scale import RewardScale, centred
from sb3_ext.values.targets import expanded, without_gaps
from sb3_ext.values.value import Value

TRACE = 0.8
# Shrinking touches every weight, so it waits until this much is due.
LEAST_DECAY = 0.005
# See ``targets.unbiased_targets``.
IMITATION = 0.6


class TaskObjective(Struct):
    gamma: float
    base: float
    unit: float
    loop_cost: float


@kernel
def draw_task_batch(objective: TaskObjective, sampler: Sampler, episodes: Episodes, batch: Batch) -> None:
    """Transitions, with their rewards in the task's own units."""
    ring = episodes.ring
    draw_sequences(sampler, episodes, batch)
    gather(ring, batch)
    for i, index in enumerate(batch.indices):
        batch.rewards[i].fill(ring.rewards[index])
        batch.ended[i] = has_terminated(ring, index)
        batch.costs[i] = objective.loop_cost * episodes.opens_loop[index]
        if sampler.takes_luck:  # for the hurried estimate alone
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


class TaskValue(Value):
    """Q in units of the rewards seen, learnt along sequences of ``n_steps`` steps.

    Its plain estimate is of the task's own return. Whatever could bias that goes to the hurried one alone.

    :param favours_rare: whether ``distinct_fraction`` applies to it. Where there is a Q_novel, that has it
    """

    IS_BOOTSTRAPPED = False

    def __init__(
        self,
        experience: Experience,
        policy: Any,
        actor: Actor,
        discovery: Discovery,
        scale: RewardScale,
        favours_rare: bool,
    ) -> None:
        super().__init__(experience, policy, actor)
        self.discovery, self.scale, self.favours_rare = discovery, scale, favours_rare
        self.objective = TaskObjective()
        self.sampler.is_unbiased = self.backup.unbiased = True

    @property
    def unit(self) -> float:
        return self.scale.unit

    @property
    def luck(self) -> float:
        """The size of the worst loss or of any jackpot."""
        rewards = [0.0, *self.scale.extremes[0], *self.scale.extremes[1]]
        return max(-min(rewards), max(rewards) * (self.scale.linear_range[1] < math.inf))

    @property
    def advantage_coef(self) -> float:
        return self.config.advantage_coef

    def as_returns(self, outputs: np.ndarray) -> np.ndarray:
        values = expanded(th.from_numpy(outputs), *self.scale.linear_range)
        values = without_gaps(values, self.advantage_coef, self.actor.heads.tolist())
        return values.numpy() * (self.scale.unit or 1.0) + self.scale.offset

    def value_after(self, index: int) -> float:
        """The plain estimate of the return that follows this transition."""
        ring, reader = self.experience.ring, self.experience.reader
        memory = ring.memories[[index]] if self.policy.memory else None
        outputs = self.learner.values(reader.of_ids(ring.next_observations[[index]]), memory, smoothed=True)[
            0, 0
        ]
        outputs = np.where(ring.next_legal[index], outputs, outputs.min()) if len(ring.legal) else outputs
        return self.as_returns(outputs).max().item()

    def start(self, sample: Any, indices: np.ndarray) -> None:
        ring, config = self.experience.ring, self.config
        self.scale.start(
            ring.rewards[indices], ring.terminations(indices), config.gamma, config.centre_rewards
        )

    def tune(self) -> None:
        config, episodes, scale = self.config, self.experience.episodes, self.scale
        scale.note(episodes.extremes.tolist(), episodes.smallest, episodes.stakes)
        if (factor := scale.settle(config.gamma)) != 1:
            self.rescale(factor)
        has_hurried = self.learner.online.hurried is not None

        sampler = self.sampler
        sampler.length, sampler.best_fraction = config.n_steps, config.best_fraction
        sampler.distinct_fraction = config.distinct_fraction * self.favours_rare
        sampler.recent_fraction, sampler.takes_luck = config.recent_fraction, has_hurried

        objective = self.objective
        objective.gamma, objective.base, objective.unit = config.gamma, scale.base, scale.unit
        objective.loop_cost = config.loop_cost

        backup = self.backup
        backup.double_q, backup.huber = config.double_q, config.loss == "huber"
        backup.advantage_coef, backup.trace = self.advantage_coef, TRACE
        # With nothing new left to find, precision matters more than speed.
        backup.cut_trace = 0.0 if self.discovery.has_dried_up else config.cut_trace
        backup.hurried, backup.imitation = 1 if has_hurried else -1, IMITATION
        backup.low, backup.high = scale.bounds if config.clip_values else (-math.inf, math.inf)
        backup.linear_low, backup.linear_high = scale.linear_range

    def rescale(self, factor: float) -> None:
        """The unit has changed, so that values would keep their meaning if multiplied by ``factor``."""
        # A unit shrinks only once a huge reward proves to be the exception, and that is then learnt anew.
        for network in {self.policy.q_net, self.policy.q_net_target, self.policy.greedy_net}:
            network.scale_output(min(factor, 1))

    def score(self, observations: ObservationBatch, states: ObservationBatch) -> None:
        if not self.scale.unit:
            return
        is_greedy = self.actor.is_greedy
        if not is_greedy.all():
            super().score(observations, states)
        if is_greedy.any():
            self.scores[is_greedy] = self.learner.values(observations, self.actor.memory, smoothed=True)[
                is_greedy
            ]

    def new_batch(self, size: int) -> Batch:
        batch = super().new_batch(size)
        batch.is_bootstrapped = self.IS_BOOTSTRAPPED
        return batch

    def fill(self, batch: Batch) -> None:
        draw_task_batch(self.objective, self.sampler, self.experience.episodes, batch)
        if self.hindsight:
            places, rewards, ended = self.hindsight.relabel(batch)
            batch.rewards[places], batch.ended[places], batch.costs[places] = rewards[:, None], ended, 0
            if self.scale.note_rewards(rewards, ended):
                self.tune()
        scale_task_batch(self.objective, self.experience.ring, batch)

    def update(self, batch_size: int) -> float:
        if self.hindsight and not self.scale.unit:  # only another goal may have paid yet
            self.fill(self.new_batch(batch_size))
        return super().update(batch_size) if self.scale.unit else 0.0  # until then there is nothing to learn

    def after_update(self, n_updates: int) -> None:
        """Forget what is no longer borne out: a long observation has many entries to overfit to."""
        if self.config.input_decay and self.scale.unit:
            each = self.config.input_decay * self.learner.optimizer.param_groups[0]["lr"]
            if each and n_updates % (interval := math.ceil(LEAST_DECAY / each)) == 0:
                self.learner.online.scale_inputs(math.exp(-interval * each))

    def log(self, record: Record) -> None:
        record("train/task_value", self.recent_returns().max(2).mean().item())
