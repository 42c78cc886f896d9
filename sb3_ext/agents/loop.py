"""The one step of every DQN agent. A recipe chooses the parts, and nothing here knows which it chose."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_ext.acting.actor import Actor, choose_randomly
from sb3_ext.acting.candidates import Evidence
from sb3_ext.acting.detours import Detours, begin_episode, choose, note_steps
from sb3_ext.acting.discovery import Discovery
from sb3_ext.acting.trials import Trials
from sb3_ext.agents.tally import Tally
from sb3_ext.networks.input_ranges import InputRanges
from sb3_ext.parts import Part
from sb3_ext.replay.experience import Experience
from sb3_ext.replay.memories import Memories, recall
from sb3_ext.values.averaging import Averaging
from sb3_ext.values.optimism import Optimism
from sb3_ext.values.task import TaskValue
from sb3_ext.values.value import Value

# Scalers are fitted on at most this many observations of the warm-up.
MAX_WARM_UP_SAMPLE = 1000
# Steps between two looks at how far the observations' entries have moved.
RANGE_INTERVAL = 128
# A buffer that has been emptied is a fair sample of the task again after this many steps at most.
REFILL_STEPS = 20_000


class Loop:
    """What every agent has. ``assemble`` adds what its recipe has chosen."""

    def __init__(self, experience: Experience, policy: Any) -> None:
        buffer = experience.buffer
        self.experience = experience
        self.actor = Actor(buffer.n_envs, buffer.layout.heads, experience.random)
        self.actor.memory = np.zeros((buffer.n_envs, policy.q_net.memory_size), np.float32)
        self.memories = Memories(experience, policy) if policy.memory else None
        self.averaging, self.evidence, self.tally = Averaging(policy), Evidence(), Tally(experience)
        self.detours = Detours(self.actor)
        self.discovery, self.input_ranges = Discovery(experience, self.detours), InputRanges()
        self.observations = np.zeros(buffer.n_envs, np.int64)  # the ids that were last acted on

    def assemble(
        self,
        main: Value,
        explorer: Value | None = None,
        bonus: Optimism | None = None,
        plans: Sequence[Part] = (),
        trials: Trials | None = None,
    ) -> None:
        """
        :param main: SB3's ``q_net``, which holds the task's rewards
        :param explorer: the value that is weighed against it by beta
        :param plans: what decides how each episode explores
        """
        self.main, self.explorer, self.bonus, self.trials = main, explorer, bonus, trials
        self.values = [explorer, main] if explorer else [main]
        self.actor.task_values = main.scores
        if explorer:
            self.actor.exploring_values = explorer.scores
        chosen = filter(None, [self.memories, *plans, trials, bonus])
        self.parts: list[Part] = [self.experience, self.discovery, *chosen, *self.values, self.tally]

    # A step

    def act(self, observations: Any, epsilon: float) -> np.ndarray:
        """Each env's action, as one output of each head."""
        experience, actor = self.experience, self.actor
        self._look(observations)
        seen = experience.reader.of_ids(self.observations)
        states = seen if experience.denoiser is None else experience.reader.of_ids(actor.states)
        for value in self.values:
            value.score(seen, states)
        if self.bonus:
            self.bonus.score(states)
        self.detours.epsilon = epsilon
        choose(actor, self.detours, experience.ring)
        return actor.actions

    def observe(self) -> None:
        """Each env's step has been added to the buffer."""
        self.experience.catch_up()
        note_steps(self.actor, self.detours, self.experience.ring)
        if self.bonus:
            self.bonus.observe()
        self._follow_events()

    def update(self, batch_size: int, n_updates: int) -> list[float]:
        """Gradient step number ``n_updates`` of each value. Returns their losses."""
        losses = [value.update(batch_size) for value in self.values]
        self._after_update(n_updates)
        return losses

    def slow_down_while_refilling(self, steps_seen: int) -> None:
        """Lower the rate that Q_task has just been given, if it was loaded without its buffer.

        It would otherwise fit the first few steps, and forget the rest of the task.
        """
        ring = self.experience.ring
        if self.trials and ring.n_added < (wanted := min(steps_seen, ring.size, REFILL_STEPS)):
            for group in self.main.learner.optimizer.param_groups:
                group["lr"] *= ring.n_added / wanted

    def update_targets(self, tau: float) -> None:
        for value in self.values:
            if value.learner.target is not None:
                value.learner.update_target(tau)

    def _after_update(self, n_updates: int) -> None:
        self.main.after_update(n_updates)
        self.averaging.count_update(is_settled=self.discovery.has_dried_up)

    def _follow_events(self) -> None:
        episodes, ring = self.experience.episodes, self.experience.ring
        if self.memories:
            self.memories.catch_up()
        if episodes.has_breaks:
            envs = (episodes.is_done | episodes.is_interrupted & episodes.interrupts).nonzero()[0]
            for part in self.parts:
                part.end_episodes(envs)
            if self.memories and self.memories.fit_if_due():
                self.refresh()
            self.begin_episodes(envs)
        elif episodes.has_news:
            self.tune()
        if self.trials and ring.n_added >= self.trials.next_cut:
            self.trials.cut()
            self.tune()
        if ring.n_added // ring.n_envs % RANGE_INTERVAL == 0:
            self._follow_ranges()

    # Now and then

    def act_randomly(self, observations: Any) -> np.ndarray:
        """``act``, during the warm-up."""
        self._look(observations)
        for env in range(len(self.observations)):
            choose_randomly(self.actor, env)
        return self.actor.actions

    def start(self, fits_scaler: bool) -> None:
        """End the warm-up, which is all that the buffer holds."""
        experience = self.experience
        stored = experience.ring.newest(experience.ring.size)
        chosen = experience.random.generator.choice(
            stored, min(len(stored), MAX_WARM_UP_SAMPLE), replace=False
        )
        sample = experience.observations(chosen)
        if fits_scaler:
            self.input_ranges.fit(self.main.learner.online.scaler, sample.inputs)
        for part in self.parts:
            part.begin_episodes(np.arange(len(self.observations)))
            part.start(sample, stored)
        self.refresh()
        experience.catch_up()
        self.tune()

    def begin_episodes(self, envs: np.ndarray) -> None:
        for part in self.parts:
            part.begin_episodes(envs)
        for env in envs.tolist():
            begin_episode(self.actor, self.detours, env)
        self.tune()

    def tune(self) -> None:
        self.experience.episodes.has_news = False
        config, main = self.experience.config, self.main
        for part in self.parts:
            part.tune()
        main.policy.choose_estimate(self.evidence.choice(has_state=False).is_hurried)
        self.actor.loop_penalty = config.loop_penalty
        if isinstance(main, TaskValue):
            self.actor.task_weight = 1.0 if config.scale_with_reward else main.scale.unit

    def refresh(self) -> None:
        self.averaging.refresh()
        for part in self.parts:
            part.refresh()

    def _look(self, observations: Any) -> None:
        for env, (own, state) in enumerate(self.experience.buffer.identify(observations)):
            self.observations[env], self.actor.states[env] = own, state
        if self.memories:
            recall(self.experience.ring, self.observations, self.actor.memory)

    def _follow_ranges(self) -> None:
        ring, scaler = self.experience.ring, self.main.learner.online.scaler
        recent = self.experience.observations(ring.newest(RANGE_INTERVAL * ring.n_envs))
        if self.input_ranges and self.input_ranges.follow(scaler, recent.inputs):
            self.refresh()
            self.tune()
