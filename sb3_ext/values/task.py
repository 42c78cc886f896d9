"""Q_task: the value that ``predict`` acts on."""

import math
from collections.abc import Callable

import numpy as np

from sb3_ext.acting.discovery import Discovery
from sb3_ext.networks.q import Networks
from sb3_ext.replay.experience import Experience
from sb3_ext.replay.hindsight import Hindsight
from sb3_ext.storage.parts import Record
from sb3_ext.values.reward_scale import RewardScale
from sb3_ext.values.scaled import ScaledValue
from sb3_ext.values.value import Situation, by_output, no_memory

TRACE = 0.8
# See ``targets.unbiased_targets``.
IMITATION = 0.6
# With hindsight every step bears this share of ``loop_cost``, as a made-up episode's loops are unknown.
UNDER_HINDSIGHT = 0.25
# A young memory's decay is at most this, which a plain cue can still overcome.
MOST_MEMORY_DECAY = 50.0
# No norm follows a core's gating layer, so without a decay its weights wander until they drown all else.
GATING_DECAY = 0.05
# With a core, one batch in so many has sequences this many times as long. What no gradient reaches back to
# looks like noise, and the core would learn to shut it out.
LONG_INTERVAL, LONG_FACTOR = 4, 4


class TaskValue(ScaledValue):
    """Its plain estimate is of the task's own return. Whatever could bias that goes to the hurried one alone.

    :param favours_rare: whether ``distinct_fraction`` applies to it. Where there is a Q_novel, that has it
    """

    def __init__(
        self,
        experience: Experience,
        networks: Callable[[], Networks],
        discovery: Discovery,
        hindsight: Hindsight | None,
        favours_rare: bool,
    ) -> None:
        super().__init__(experience, networks, discovery, RewardScale(), hindsight)
        self.favours_rare, self.is_next_long = favours_rare, False

    @property
    def unit(self) -> float:
        return self.scale.unit

    @property
    def has_hurried(self) -> bool:
        return self.scores.shape[1] > 1

    @property
    def outlier_size(self) -> float:
        """The size of the worst loss or of any jackpot."""
        rewards = [0.0, *self.scale.extremes[0], *self.scale.extremes[1]]
        return max(-min(rewards), max(rewards) * (self.scale.linear_range[1] < math.inf))

    def value_after(self, index: int) -> float:
        """The plain estimate of the return that follows this transition."""
        ring, learner = self.experience.ring, self.learner
        reached = self.experience.reader.of_ids(ring.next_observations[[index]])
        memory = ring.memories[[index]] if learner.online.memory_size else no_memory(1)
        legal = ring.next_legal[[index]] if len(ring.legal) else None
        values = learner.values(reached, memory, average=True)
        outputs = by_output(learner.average or learner.online, values, legal)[0, 0]
        outputs = outputs if legal is None else np.where(legal[0], outputs, outputs.min())
        return self.as_returns(outputs).max().item()

    def tune(self) -> None:
        if (factor := self.settle_scale()) != 1:
            # A unit shrinks only once a huge reward proves to be the exception, and that is then learnt anew.
            for network in self.networks().copies:
                network.scale_output(min(factor, 1))
        super().tune()
        config, sampler, backup = self.config, self.sampler, self.backup
        sampler.distinct_fraction = config.distinct_fraction * self.favours_rare
        sampler.may_pick_by_outcome = self.has_hurried
        sampler.ending_fraction = config.ending_fraction * self.has_hurried
        self.objective.loop_cost = config.loop_cost
        self.objective.step_cost = UNDER_HINDSIGHT * config.loop_cost if self.hindsight else 0.0
        # With nothing new left to find, precision matters more than speed.
        backup.trace, backup.cut_trace = TRACE, 0.0 if self.discovery.has_stalled else config.cut_trace
        backup.hurried, backup.imitation = 1 if self.has_hurried else -1, IMITATION

    def prepare(self, batch_size: int) -> bool:
        self.sampler.length = self.config.n_steps * (LONG_FACTOR if self.is_next_long else 1)
        return super().prepare(batch_size)

    def after_update(self, n_updates: int) -> None:
        super().after_update(n_updates)
        if (network := self.learner.online).has_learnt_core:
            steps = max(self.discovery.steps, self.experience.ring.n_stored)
            strength = min((self.config.memory_decay_steps / steps) ** 3, MOST_MEMORY_DECAY)
            self.decay(network.scale_memory, strength, n_updates)
            self.decay(network.scale_gating, GATING_DECAY, n_updates)
            self.is_next_long = n_updates % LONG_INTERVAL == 0

    def score(self, now: Situation) -> None:
        """An env that is in a trial gets the average weights' values, as ``predict`` does."""
        if not self.scale.unit:
            return
        are_all_greedy = now.n_greedy == len(self.scores)
        self.scores[:] = self.learner.values(now.observations, now.memory, average=are_all_greedy)
        if now.n_greedy and not are_all_greedy:
            averages = self.learner.values(now.observations, now.memory, average=True)
            self.scores[now.is_greedy] = averages[now.is_greedy]

    def log(self, record: Record) -> None:
        record("train/task_value", self.recent_returns().max(2).mean().item())
