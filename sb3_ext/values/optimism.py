"""A bonus's three uses: when acting, inside the target's max, and as a reward."""

from typing import Any

import numpy as np
import torch as th

from sb3_ext.bonuses.driver import BonusDriver, NewSteps
from sb3_ext.compiled.hashing import Random, below
from sb3_ext.compiled.jit import F, Flags, IndexTable, Indices, Vector, kernel
from sb3_ext.observations.batches import ObservationBatch
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.experience import LOGGED_STEPS, Experience
from sb3_ext.replay.ring import Ring
from sb3_ext.storage.parts import Part, Record
from sb3_ext.values.recent_bonuses import RecentBonuses, forget_states, rows_to_evaluate, spread_bonuses
from sb3_ext.values.steady_bonuses import SteadyBonuses

# A bonus that is not stored catches up on the warm-up's transitions this many at a time.
CATCH_UP_SIZE = 8


@kernel
def steps_to_show(
    ring: Ring, random: Random, first: int, count: int, n_replayed: int
) -> tuple[Indices, Indices, IndexTable, Indices, Flags, Vector]:
    """``count`` transitions from number ``first``, and then random ones.

    It gives their indices, states, actions and next states, and whether each of the ``count`` ended its
    episode, and its reward.
    """
    before, after = np.empty(count + n_replayed, np.int64), np.empty(count + n_replayed, np.int64)
    actions = np.empty((len(before), ring.actions.shape[1]), np.int64)
    indices = np.empty_like(before)
    ended, rewards = np.empty(count, np.bool_), np.empty(count, F)
    for i in range(len(before)):
        index = (first + i) % ring.size if i < count else below(random, min(ring.n_added, ring.size))
        indices[i], before[i], after[i] = index, ring.states[index], ring.next_states[index]
        for head in range(actions.shape[1]):
            actions[i, head] = ring.actions[index, head]
        if i < count:
            ended[i], rewards[i] = ring.dones[index] > 0, ring.rewards[index]
    return indices, before, actions, after, ended, rewards


class Optimism(Part):
    """Feeds a bonus each step's states, and gives its values to the actor and to the batches.

    :param sees_outputs: whether the bonus takes actions as the network's outputs, or as the env's
    :ivar scores: its term of the actor's scores, shaped (envs, outputs)
    """

    def __init__(self, experience: Experience, driver: BonusDriver, sees_outputs: bool) -> None:
        self.experience, self.config = experience, experience.config
        self.driver, self.sees_outputs = driver, sees_outputs
        self.bonus: Any = driver.bonus
        self.scores = np.zeros((experience.n_envs, experience.layout.n_outputs), F)
        self.recent = RecentBonuses(experience.layout.n_outputs)
        self.steady = SteadyBonuses(driver, experience.reader)
        self.error_rows = np.zeros(experience.n_envs, np.int64)
        self.n_unpaid = 0  # how many of the newest transitions have yet to be given a stored bonus

    def score(self, states: ObservationBatch) -> None:
        coef = self.config.action_coef
        if coef and self.config.thompson:
            errors = self.bonus.evaluate_errors(states)
            self.scores[:] = coef * errors[np.arange(len(errors)), :, self.error_rows]
        else:
            self.scores[:] = coef and coef * self.driver.values(states)

    def add_to(self, batch: Batch) -> None:
        """Give Q_novel's batch its bonuses."""
        if self.config.reward_coef:
            batch.rewards[:, 0] += self.config.reward_coef * batch.earns * self.rewards(batch.indices)
        self.fill_optimism(batch, self.config.bootstrap_coef)

    def fill_optimism(self, batch: Batch, coef: float) -> None:
        """coef b(s', .), for the transitions that earn it. Only what is needed is computed."""
        if len(rows := rows_to_evaluate(self.recent, batch, coef)):
            bonuses = self.driver.values(self.experience.reader.of_ids(batch.ids[rows]))
            spread_bonuses(
                self.recent, self.experience.ring, batch, rows, np.ascontiguousarray(bonuses), coef
            )

    def rewards(self, indices: np.ndarray) -> np.ndarray:
        """What these transitions earn: b(s'), b(s, a), or what was stored."""
        ring, state_only = self.experience.ring, self.bonus.state_only
        if self.driver.is_stored:
            if np.isnan(ring.earned[indices]).any():
                self._pay()
            return np.nan_to_num(ring.earned[indices])
        # Computed now, not when the step was stored, so that old steps lose their novelty.
        values = self.steady.values((ring.next_states if state_only else ring.states)[indices])
        if state_only:
            return values[:, 0]
        return values[np.arange(len(values))[:, None], ring.actions[indices]].mean(1)

    def set_focus(self, weights: th.Tensor) -> None:
        self._pay()  # what is owed was earned under the old ones
        self.bonus.set_focus(weights)
        self.refresh()

    def refresh(self) -> None:
        self.recent.expiries.fill(0)
        self.steady.forget()
        ring = self.experience.ring
        if self.driver.is_stored and not len(ring.earned):
            ring.earned = np.zeros(ring.size, np.float32)
        if self.driver.is_stored:
            recent = ring.newest(self.driver.steps_at_once * ring.n_envs)
            self.n_unpaid = int(np.isnan(ring.earned[recent]).sum())

    def start(self, sample: ObservationBatch, indices: np.ndarray) -> None:
        ring, denoiser = self.experience.ring, self.experience.denoiser
        states = sample if denoiser is None else sample.reader.of_keys(list(map(denoiser, sample.keys)))
        size = ring.n_envs if self.driver.is_stored else CATCH_UP_SIZE
        pieces = np.split(indices, range(size, len(indices), size))
        earned = self.driver.warm_up(states, (self._steps(piece.item(0), len(piece)) for piece in pieces))
        if self.driver.is_stored:
            ring.earned[indices] = np.concatenate(list[Any](earned))

    def observe(self) -> None:
        """Each env has stored a new transition."""
        ring, n_envs = self.experience.ring, self.experience.n_envs
        if not self.driver.is_stored:
            self.driver.step(self._steps(ring.n_added - n_envs, n_envs))
            return
        ring.earned[ring.newest_row] = np.nan
        self.n_unpaid += n_envs
        if self.n_unpaid >= min(self.driver.steps_at_once * ring.n_envs, ring.size):
            self._pay()

    def begin_episodes(self, envs: np.ndarray) -> None:
        self._pay()
        self.driver.forget(envs.tolist())
        if self.config.thompson:
            self.error_rows[envs] = self.experience.random.generator.integers(self.bonus.k, size=len(envs))

    def stop(self) -> None:
        self._pay()  # the episodes' memories are not saved, so a loaded model could not

    def log(self, record: Record) -> None:
        ring = self.experience.ring
        if not self.driver.is_stored:
            record("exploration/bonus", self.driver.values(self.experience.recent_states()).mean().item())
        elif ring.n_stored > self.n_unpaid:
            record(
                "exploration/bonus", np.nanmean(ring.earned[ring.newest(LOGGED_STEPS + self.n_unpaid)]).item()
            )

    def _pay(self) -> None:
        """Store the bonuses that are owed. They wait only until one is replayed, or an episode ends."""
        if self.n_unpaid:
            ring = self.experience.ring
            indices, self.n_unpaid = ring.newest(self.n_unpaid), 0
            ring.earned[indices] = self.driver.step(self._steps(indices.item(0), len(indices)))

    def _steps(self, first: int, count: int) -> NewSteps:
        """These consecutive transitions, followed by any replayed ones that the bonus asks for."""
        experience, bonus, layout = self.experience, self.bonus, self.experience.layout
        shown = steps_to_show(experience.ring, experience.random, first, count, bonus.n_replayed)
        indices, before, outputs, after, ended, rewards = shown
        forget_states(self.recent, after if bonus.state_only else before)
        takes_outputs = self.sees_outputs or layout.is_plain  # plain outputs are the actions, as int64
        if takes_outputs and layout.n_heads > 1:  # a transition is then shown once for each head
            before, after = before.repeat(layout.n_heads), after.repeat(layout.n_heads)
        actions, of_ids = (
            outputs.ravel() if takes_outputs else experience.buffer.actions_at(indices),
            experience.reader.of_ids,
        )
        return NewSteps(of_ids(before), actions, of_ids(after), ended, experience.n_envs, rewards)
