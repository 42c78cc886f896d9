"""The published algorithms' one value: plain n-step returns of the rewards, with any bonus in them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch as th

from sb3_ext.compiled.jit import Cube, DoubleTable, F, IndexTable, Indices, kernel
from sb3_ext.networks.q import Networks
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.experience import Experience
from sb3_ext.replay.hindsight import Hindsight
from sb3_ext.replay.memories import arrange_rows
from sb3_ext.replay.ring import Ring
from sb3_ext.replay.samplers import draw_sequences, gather
from sb3_ext.values.optimism import Optimism
from sb3_ext.values.targets import without_gaps
from sb3_ext.values.value import Value


@kernel
def windows(ring: Ring, starts: Indices, n_steps: int) -> tuple[IndexTable, Indices]:
    """Follow each transition for ``n_steps``, or to its episode's end or the newest step.

    Returns their indices, shaped (batch, n_steps), and each one's length. A short one repeats its last index.
    """
    indices, lengths = np.empty((len(starts), n_steps), np.int64), np.ones(len(starts), np.int64)
    for i, index in enumerate(starts):
        for step in range(n_steps):
            if step and ring.continues[index]:
                index, lengths[i] = (index + ring.n_envs) % ring.size, step + 1
            indices[i, step] = index
    return indices, lengths


@kernel
def n_step_returns(rewards: Cube, lengths: Indices, gamma: float) -> DoubleTable:
    """The sum over i < length of gamma^i r_i, from (batch, n_steps, members) to (batch, members)."""
    returns = np.zeros((len(rewards), rewards.shape[2]))
    for row, member in np.ndindex(returns.shape):
        for i in range(lengths[row]):
            returns[row, member] += gamma**i * rewards[row, i, member]
    return returns


class NStepValue(Value):
    """Q in the task's own units.

    :ivar scale: what optimism is multiplied by: the largest reward seen, if that is over 1
    """

    SAVED = ("scale",)

    def __init__(
        self,
        experience: Experience,
        networks: Callable[[], Networks],
        hindsight: Hindsight | None,
        bonus: Optimism | None = None,
        anchors: Sequence[th.Tensor] = (),
    ) -> None:
        super().__init__(experience, networks, hindsight, anchors)
        self.bonus, self.scale = bonus, 1.0

    def in_task_units(self, values: th.Tensor) -> th.Tensor:
        return without_gaps(values, self.config.advantage_coef)

    def tune(self) -> None:
        config, normaliser = self.config, self.experience.reader.normaliser
        # VecNormalize has already brought its rewards to the scale that the coefficients suit.
        if config.scale_with_reward and not (normaliser and normaliser.norm_reward):
            self.scale = max(self.scale, self.experience.episodes.extremes[:, 1].max().item())
        self.exploring_weight = self.scale
        self.sampler.distinct_fraction = config.distinct_fraction
        self.sampler.recent_fraction = config.recent_fraction
        self.backup.double_q, self.backup.huber = config.double_q, config.loss == "huber"
        self.backup.advantage_coef = config.advantage_coef

    def fill(self, batch: Batch) -> None:
        config, ring = self.config, self.experience.ring
        draw_sequences(self.sampler, self.experience.episodes, batch)
        gather(ring, batch)
        indices, lengths = windows(ring, batch.indices, config.n_steps)
        last, rewards = indices[:, -1], ring.rewards[indices]
        batch.next_rows[:], batch.ended[:] = ring.next_observations[last], ring.terminations(last)
        if self.hindsight:  # a step with another goal stands alone
            places, paid, ended = self.hindsight.relabel(batch)
            rewards[places, 0], batch.ended[places] = paid, ended
            lengths[places], last[places] = 1, batch.indices[places]
        if len(ring.legal):
            batch.next_legal[:] = ring.next_legal[last]
        arrange_rows(ring, batch, last.copy())
        batch.rewards[:] = n_step_returns(self._shaped(rewards, indices), lengths, config.gamma)
        batch.discounts[:] = config.gamma**lengths * ~batch.ended
        if self.bonus is not None:
            self.bonus.fill_optimism(batch, self.scale * config.bootstrap_coef)

    def _shaped(self, rewards: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """These transitions' rewards, with any normalising, bonus and noise: (batch, n_steps, members)."""
        ring, normaliser = self.experience.ring, self.experience.reader.normaliser
        if normaliser is not None:
            rewards = normaliser.normalize_reward(rewards)
        if self.bonus is not None and self.config.reward_coef:
            bonuses = self.bonus.rewards(indices.ravel()).reshape(indices.shape)
            rewards = rewards + self.config.reward_coef * bonuses
        noisy = rewards[:, :, None] + ring.noise[indices] if len(ring.noise) else rewards[:, :, None]
        return np.ascontiguousarray(noisy, F)
