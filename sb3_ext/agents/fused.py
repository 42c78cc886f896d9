"""The loop's three stages as one compiled call each. They call the very kernels that its parts call.

A stage first lists the observations that it needs. If a table lacks the rows of some, it returns False, and
carries on from that list once Python has added them.
"""

from typing import Any

import numpy as np

from sb3_ext.acting.actor import Actor
from sb3_ext.acting.detours import Detours, choose, note_steps
from sb3_ext.agents.loop import Loop
from sb3_ext.bonuses.approx_rnd import ApproxRND
from sb3_ext.compiled.batch import Backup, Batch
from sb3_ext.compiled.gradient_features import Projection, project, root_mean_squares, signed_errors
from sb3_ext.compiled.jit import Cube, F, IndexTable, Indices, Vector, kernel, part
from sb3_ext.compiled.mlp import Network
from sb3_ext.compiled.sparse import Rows
from sb3_ext.compiled.steps import Adam, adam_step, clip
from sb3_ext.compiled.structs import Struct
from sb3_ext.compiled.table import RowTable, find_rows
from sb3_ext.compiled.update import loss_and_gradient, q_values
from sb3_ext.replay.episodes import Episodes, read_steps
from sb3_ext.replay.memories import Recurrence, read_memories
from sb3_ext.replay.samplers import Sampler
from sb3_ext.values.learners.adam import PackedAdam
from sb3_ext.values.novelty import NoveltyObjective, fill_novelty_batch
from sb3_ext.values.optimism import Optimism, steps_to_show
from sb3_ext.values.recent_bonuses import RecentBonuses, forget_states, rows_to_evaluate, spread_bonuses
from sb3_ext.values.task import TaskObjective, TaskValue, draw_task_batch, scale_task_batch
from sb3_ext.values.value import Value


class Learning(Struct):
    """One value's parts. If it ``is_on``, it has them all."""

    is_on: bool
    sees_observations: bool  # or else states
    network: Network
    adam: Adam
    sampler: Sampler
    batch: Batch
    backup: Backup
    objective: TaskObjective  # unless it is Q_novel
    scores: Cube
    loss: float


class Step(Struct):
    """The loop's parts. Python calls any bonus but approximate RND's ``projection``, between the stages."""

    actor: Actor
    detours: Detours
    episodes: Episodes
    observations: Indices
    task: Learning
    ensemble: Learning
    novelty: Learning
    novelty_objective: NoveltyObjective
    reads_memories: bool
    recurrence: Recurrence
    has_projection: bool
    projection: Projection
    recent: RecentBonuses
    shown: Indices  # the transitions that the bonus learns from
    action_coef: float
    bootstrap_coef: float
    max_grad_norm: float
    has_ended: bool  # whether the last step ended an episode
    table: RowTable
    bonus_table: RowTable
    wanted: Indices  # the observations that this stage needs
    n_wanted: int
    is_waiting: bool  # for their rows
    bounds: IndexTable  # of those rows in ``table``
    bonus_bounds: IndexTable


@part
def _want(step: Step, ids: Indices) -> None:
    for own in ids:
        step.wanted[step.n_wanted] = own
        step.n_wanted += 1


@part
def _has_rows(step: Step) -> bool:
    wanted = step.wanted[: step.n_wanted]
    n_missing = find_rows(step.table, wanted, step.bounds)
    n_missing += find_rows(step.bonus_table, wanted, step.bonus_bounds) if step.has_projection else 0
    step.is_waiting = n_missing > 0
    step.n_wanted *= step.is_waiting
    return not step.is_waiting


@part
def _rows(table: RowTable, bounds: IndexTable) -> Rows:
    return bounds, table.columns, table.values


@part
def _put(target: Vector, source: Vector, factor: float) -> None:
    for j in range(len(target)):
        target[j] = factor * source[j]


@kernel
def act(step: Step) -> bool:
    actor, n = step.actor, len(step.observations)
    if not step.is_waiting:
        _want(step, step.observations)
        _want(step, actor.states)
    if not _has_rows(step):
        return False
    seen, n_greedy = _rows(step.table, step.bounds[:n]), 0
    for is_greedy in actor.is_greedy:
        n_greedy += is_greedy
    for value in (step.task, step.ensemble, step.novelty):
        if value.is_on and n_greedy < n:
            rows = seen if value.sees_observations else _rows(step.table, step.bounds[n : 2 * n])
            _put(
                value.scores.ravel(),
                q_values(value.network, value.network.weights, rows, actor.memory).ravel(),
                1.0,
            )
    if n_greedy:
        smoothed = q_values(step.task.network, step.task.network.smoothed, seen, actor.memory)
        for env in range(n):
            if actor.is_greedy[env]:
                _put(step.task.scores[env].ravel(), smoothed[env].ravel(), 1.0)
    if step.has_projection and n_greedy < n:
        errors = signed_errors(step.projection, _rows(step.bonus_table, step.bonus_bounds[n : 2 * n]))
        _put(actor.optimism.ravel(), root_mean_squares(errors).ravel(), step.action_coef)
    choose(actor, step.detours, step.episodes.ring)
    return True


@kernel
def observe(step: Step) -> bool:
    ring, n_heads = step.episodes.ring, step.actor.actions.shape[1]
    # Where a user has added steps of their own, Python catches the memories up.
    n_read = ring.n_envs * (step.reads_memories and step.recurrence.n_read + ring.n_envs == ring.n_added)
    if not step.is_waiting:
        step.has_ended = read_steps(step.episodes)
        note_steps(step.actor, step.detours, ring)
        steps_to_show(ring, ring.n_added - ring.n_envs, ring.n_envs, step.actor.random, step.shown)
        for i in range(len(step.shown) * n_heads):
            _want(step, ring.states[step.shown[i // n_heads] :][:1])
        _want(step, step.observations[:n_read])
    if not _has_rows(step):
        return False
    if n_read:
        start = len(step.shown) * n_heads
        read_memories(step.recurrence, ring, _rows(step.table, step.bounds[start : start + n_read]))
    if step.has_projection:
        outputs = np.empty(len(step.shown) * n_heads, np.int64)
        for i in range(len(outputs)):
            outputs[i] = ring.actions[step.shown[i // n_heads], i % n_heads]
        forget_states(step.recent, step.wanted[: len(outputs)])
        project(step.projection, _rows(step.bonus_table, step.bonus_bounds[: len(outputs)]), outputs)
    return True


@part
def _add_optimism(step: Step, batch: Batch) -> None:
    rows = rows_to_evaluate(step.recent, batch, F(step.bootstrap_coef))
    if not len(rows):
        return
    bounds = np.empty((len(rows), 2), np.int64)
    for i, row in enumerate(rows):
        bounds[i, 0], bounds[i, 1] = step.bonus_bounds[row, 0], step.bonus_bounds[row, 1]
    bonuses = root_mean_squares(signed_errors(step.projection, _rows(step.bonus_table, bounds)))
    spread_bonuses(step.recent, step.episodes.ring, batch, rows, bonuses, F(step.bootstrap_coef))


@kernel
def draw(step: Step) -> None:
    novelty = step.novelty
    if novelty.is_on:
        fill_novelty_batch(step.novelty_objective, novelty.sampler, step.episodes, novelty.batch)
        _want(step, novelty.batch.ids[: novelty.batch.n_ids])
    for value in (step.ensemble, step.task):
        if value.is_on:
            draw_task_batch(value.objective, value.sampler, step.episodes, value.batch)
            scale_task_batch(value.objective, step.episodes.ring, value.batch)
            _want(step, value.batch.ids[: value.batch.n_ids])


@kernel
def update(step: Step) -> bool:
    if not step.n_wanted:
        draw(step)
    if not _has_rows(step):
        return False
    if step.has_projection:
        _add_optimism(step, step.novelty.batch)
    start = 0
    for value in (step.novelty, step.ensemble, step.task):
        if value.is_on:
            rows = _rows(step.table, step.bounds[start : start + value.batch.n_ids])
            value.loss = loss_and_gradient(value.network, rows, value.batch, value.backup)
            clip(value.network, step.max_grad_norm)
            adam_step(value.network, value.adam)
            start += value.batch.n_ids
    return True


def _is_learning(value: Value) -> bool:
    return not isinstance(value, TaskValue) or value.scale.unit > 0


class FusedLoop(Loop):
    """From the first update on, it takes the fused step if that covers its parts, and else ``Loop``'s."""

    step: Step | None = None
    _batch_size = 0
    _called_bonus: Optimism | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, step=None)  # a copy's learners make new views

    def act(self, observations: Any, epsilon: float) -> np.ndarray:
        if self.step is None:
            return super().act(observations, epsilon)
        self._look(observations)
        self.detours.epsilon = epsilon
        if self._called_bonus:
            self._called_bonus.score(self.experience.reader.of_ids(self.actor.states))
        step = self.step
        is_done = act(step)
        if not is_done and self._takes_arrays:  # the usual cause is at hand, and needs no decoding
            dense = np.array(observations, F, order="C").reshape(len(observations), -1)
            step.table.add(self.observations, dense, self._tables[0][1], len(step.wanted))
            is_done = act(step)
        while not is_done:
            self._add_rows(step)
            is_done = act(step)
        return self.actor.actions

    def observe(self) -> None:
        step, ring = self.step, self.experience.buffer.ring
        if (
            step is None
            or ring is not step.episodes.ring
            or ring.n_added - step.episodes.n_read != ring.n_envs
        ):
            self.step = None  # a user has changed the buffer
            super().observe()
            return
        while not observe(step):
            self._add_rows(step)
        if step.has_ended:
            step.episodes.rank_finished()
        if self._called_bonus:
            self._called_bonus.observe()
        self._follow_events()

    def update(self, batch_size: int, n_updates: int) -> list[float]:
        step = self.step
        if step is None or batch_size != self._batch_size:
            losses = super().update(batch_size, n_updates)
            self.step, self._batch_size = self._linked(batch_size) if self._is_covered() else None, batch_size
            return losses
        for adam in self._adams:
            adam.current()
        if self._called_bonus:
            draw(step)
            self._called_bonus.add_to(step.novelty.batch)
        while not update(step):
            self._add_rows(step)
        self._after_update(n_updates)
        return [learning.loss for learning in self._learnings]

    def refresh(self) -> None:
        self.step = None
        super().refresh()

    def tune(self) -> None:
        super().tune()
        if self.step is not None and self._numbers() != self._linked_with:
            self.step = None

    def _numbers(self) -> tuple[Any, ...]:
        config = self.experience.config
        coefficients = config.action_coef, config.bootstrap_coef, config.reward_coef, config.thompson
        return (
            self.experience.episodes,
            list(map(_is_learning, self.values)),
            config.max_grad_norm,
            coefficients,
        )

    def _is_covered(self) -> bool:
        config, reader = self.experience.config, self.experience.reader
        if (
            not isinstance(self.main, TaskValue)
            or self.main.hindsight
            or reader.normaliser
            or config.prior_l2
        ):
            return False
        packed = (getattr(value.learner, "packed", None) for value in self.values)
        return all(isinstance(each, PackedAdam) for each in packed)

    def _linked(self, batch_size: int) -> Step:
        experience, task = self.experience, list[Any](self.values)[-1]
        step = Step(actor=self.actor, detours=self.detours, observations=self.observations)
        step.episodes, step.max_grad_norm = experience.episodes, experience.config.max_grad_norm
        step.table = task.learner.rows.table(experience.reader)
        self._link_values(step)
        n_shown, n_envs = self._link_bonus(step), len(self.observations)
        most = max(4 * batch_size, 2 * n_envs, n_shown * self.actor.actions.shape[1] + n_envs)
        step.shown, step.wanted = np.zeros(n_shown, np.int64), np.zeros(most, np.int64)
        step.bounds, step.bonus_bounds = np.zeros((2, most, 2), np.int64)
        self._tables = [(step.table, task.learner.rows, step.bounds)]
        if self.bonus and step.has_projection and step.bonus_table is not step.table:
            self._tables.append((step.bonus_table, self.bonus.bonus.shortcut.rows, step.bonus_bounds))
        if self.memories and task.learner.rows.only_scales:
            step.reads_memories, step.recurrence = True, self.memories.rule
        self._takes_arrays = experience.reader.codec.is_numbers and task.learner.rows.only_scales
        self._linked_with = self._numbers()
        return step

    def _link_values(self, step: Step) -> None:
        step.task, step.ensemble, step.novelty = Learning(), Learning(), Learning()
        self._adams, self._learnings = [], []
        for value in list[Any](self.values):
            if isinstance(value, TaskValue):
                learning = step.task if value is self.main else step.ensemble
                learning.sees_observations, learning.objective = True, value.objective
            else:
                learning, step.novelty_objective = step.novelty, value.objective
            self._learnings.append(learning)
            if _is_learning(value):
                learner: Any = value.learner
                learning.is_on, learning.network, learning.adam = (
                    True,
                    learner.network,
                    learner.packed.current(),
                )
                learning.sampler, learning.batch, learning.backup = value.sampler, value.batch, value.backup
                learning.scores = value.scores
                self._adams.append(learner.packed)

    def _link_bonus(self, step: Step) -> int:
        """Returns how many transitions the compiled bonus learns from at each step."""
        config, reader = self.experience.config, self.experience.reader
        bonus: Any = self.bonus and self.bonus.bonus
        is_compiled = isinstance(bonus, ApproxRND) and bonus.shortcut.takes(reader)
        step.has_projection = is_compiled and not (config.reward_coef or config.thompson)
        self._called_bonus = None if step.has_projection else self.bonus
        if not (self.bonus and step.has_projection):
            return 0
        step.projection, step.bonus_table = bonus.shortcut.projection(), bonus.shortcut.rows.table(reader)
        step.action_coef, step.bootstrap_coef = config.action_coef, config.bootstrap_coef
        step.recent = self.bonus.recent
        return len(self.observations) + bonus.n_replayed

    def _add_rows(self, step: Step) -> None:
        """A table that has to start afresh loses other rows, which the stage will then ask for too."""
        for table, maker, bounds in self._tables:
            missing = {*step.wanted[: step.n_wanted][bounds[: step.n_wanted, 0] < 0].tolist()}
            if missing:
                batch = self.experience.reader.of_ids(np.array([*missing], np.int64))
                table.add(batch.ids, maker.dense(batch), maker, len(step.wanted))
