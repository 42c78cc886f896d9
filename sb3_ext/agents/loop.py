"""The one step of every DQN agent. A recipe chooses the parts, and nothing here knows which it chose."""

from typing import Any

import numpy as np

from sb3_ext.acting.actor import Actor, choose_randomly
from sb3_ext.acting.betas import BetaScheduler
from sb3_ext.acting.candidates import Evidence
from sb3_ext.acting.discovery import Discovery
from sb3_ext.acting.dither import dither, place_randomly
from sb3_ext.acting.overrides import ExplorationOverrides, begin_episode, choose, note_steps
from sb3_ext.acting.plans import Exploring, Progress
from sb3_ext.acting.trials import Trials
from sb3_ext.acting.turns import Turns
from sb3_ext.agents.policies import MlpPolicy
from sb3_ext.agents.tally import Tally
from sb3_ext.networks.extractors import GridExtractor
from sb3_ext.observations.batches import ObservationBatch
from sb3_ext.observations.ranges import InputRanges
from sb3_ext.replay.experience import Experience
from sb3_ext.replay.hindsight import GoalBuffer, Hindsight
from sb3_ext.replay.memories import Memories, recall
from sb3_ext.storage.parts import Part
from sb3_ext.values.averaging import Averaging
from sb3_ext.values.focusing import follow_focus
from sb3_ext.values.optimism import Optimism
from sb3_ext.values.value import Situation, Value

# Scalers are fitted on at most this many observations of the warm-up.
MAX_WARM_UP_SAMPLE = 1000
# Steps between two looks at how the observations' entries have moved.
RANGE_INTERVAL = 128
# A buffer that has been emptied is a fair sample of the task again after this many steps at most.
REFILL_STEPS = 20_000


class Loop:
    """What every agent has. ``assemble`` adds what its recipe has chosen."""

    def __init__(self, experience: Experience, policy: MlpPolicy) -> None:
        n_envs = experience.n_envs
        self.experience, self.policy = experience, policy
        self.memories = Memories(experience, policy.q_net.core, self._carries) if policy.memory else None
        self.hindsight = Hindsight(experience) if isinstance(experience.buffer, GoalBuffer) else None
        self.averaging, self.evidence, self.tally = Averaging(policy), Evidence(), Tally(experience)
        self.progress, self.input_ranges = Progress(n_envs), InputRanges()
        self.discovery = Discovery(experience, self.progress)
        self.actor = Actor(n_envs, experience.layout.heads, experience.random)
        self.overrides = ExplorationOverrides(self.actor, self.progress)
        self.observations = np.zeros(n_envs, np.int64)  # the ids that were last acted on
        self.memory = np.zeros((n_envs, policy.q_net.memory_size), np.float32)

    def assemble(
        self,
        main: Value,
        explorer: Value | None = None,
        bonus: Optimism | None = None,
        exploring: BetaScheduler | Exploring | None = None,
        turns: Turns | None = None,
        trials: Trials | None = None,
    ) -> None:
        """Show the actor what each part writes for it.

        :param main: SB3's ``q_net``, which holds the task's rewards
        :param explorer: the value that is weighed against it by beta
        :param turns: of the explorer's members, or else of ``main``'s
        """
        self.main, self.explorer, self.bonus, self.trials = main, explorer, bonus, trials
        self.values, actor = [explorer, main] if explorer else [main], self.actor
        scheduler = exploring if isinstance(exploring, BetaScheduler) else None
        actor.task_values, actor.has_head = main.scores, self.policy.q_net.head is not None
        if explorer:
            actor.exploring_values = explorer.scores
        if bonus:
            actor.optimism = bonus.scores
        if exploring:
            actor.exploring = exploring.exploring if isinstance(exploring, BetaScheduler) else exploring
        if trials:
            actor.playing = trials.playing
        if turns and explorer:
            actor.members = turns.members
        elif turns:
            actor.playing.estimates = turns.members
        chosen = filter(None, [scheduler, turns, trials, bonus])
        self.parts: list[Part] = [self.experience, self.discovery, *chosen, *self.values, self.tally]
        self.parts += filter(None, [self.memories])  # after the values, whose learner it asks

    # A step

    def act(self, observations: Any, epsilon: float) -> np.ndarray:
        """Each env's action."""
        now = self._look(observations)
        self.main.score(now)
        actor, layout = self.actor, self.experience.layout
        any_explores = now.n_greedy < len(self.observations)
        if self.explorer and (any_explores or any(actor.playing.curiosities.tolist())):
            self.explorer.score(now)
        if self.bonus and any_explores:
            self.bonus.score(now.states)
        if actor.has_head:
            actor.head, actor.greedy_head = self.main.learner.heads()
        choose(actor, self.overrides, self.experience.ring, epsilon)
        if layout.has_fine:
            dither(actor)
        return layout.actions(actor.actions, actor.positions)

    def observe(self) -> None:
        """Each env's step has been added to the buffer."""
        self.experience.catch_up()
        note_steps(self.actor, self.overrides, self.experience.ring)
        if len(self.observations) > 1:  # all at once, or each of the updates would stop for one of them
            self._load_newest()
        if self.bonus:
            self.bonus.observe()
        if self.memories:
            self.memories.catch_up()
        self._follow_events()

    def update(self, batch_size: int, n_updates: int) -> list[float]:
        """Gradient step number ``n_updates`` of each value. Returns their losses."""
        self.experience.reader.follow_normaliser()
        main, explorer = self.main, self.explorer
        losses = main.update_beside(explorer, batch_size) if explorer else [main.update(batch_size)]
        main.after_update(n_updates)
        self.averaging.count_update(is_settled=self.discovery.has_stalled)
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

    def _follow_events(self) -> None:
        episodes, ring = self.experience.episodes, self.experience.ring
        if episodes.has_breaks:
            envs = (episodes.is_done | episodes.is_interrupted & episodes.interrupts).nonzero()[0]
            for part in self.parts:
                part.end_episodes(envs)
            self.begin_episodes(envs)
        elif episodes.has_news:
            self.tune()
        if self.trials and ring.n_added >= self.trials.next_cut:
            self.trials.cut()
            self.tune()
        if ring.n_added // ring.n_envs % RANGE_INTERVAL == 0:
            self._follow_ranges()
            self._follow_focus()

    # Now and then

    def act_randomly(self, observations: Any) -> np.ndarray:
        """``act``, during the warm-up."""
        self._look(observations)
        actor, layout = self.actor, self.experience.layout
        for env in range(len(self.observations)):
            choose_randomly(actor, env)
            if layout.has_fine:
                place_randomly(actor, env)
        return layout.actions(actor.actions, actor.positions)

    def start(self, is_untrained: bool) -> None:
        """End the warm-up, which is all that the buffer holds."""
        experience = self.experience
        stored = experience.ring.newest(experience.ring.size)
        chosen = experience.random.generator.choice(
            stored, min(len(stored), MAX_WARM_UP_SAMPLE), replace=False
        )
        sample = experience.observations(chosen)
        if is_untrained:
            self.policy.fit_extractor(sample.inputs)
        if is_untrained and experience.config.input_scale is not None:
            self.input_ranges.fit(self.policy.q_net.scaler, sample.inputs)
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
            begin_episode(self.actor, self.overrides, env)
        self.tune()

    def tune(self) -> None:
        for part in self.parts:
            part.tune()
        config, actor, overrides = self.experience.config, self.actor, self.overrides
        actor.task_weight, actor.exploring_weight = self.main.task_weight, self.main.exploring_weight
        actor.loop_penalty = config.loop_penalty
        overrides.holds, overrides.forced_tries = config.hold_actions, self.discovery.forced_tries
        overrides.tries_combinations = config.forced_tries > 0 and self.experience.layout.n_heads > 1
        self.policy.choose_estimate(self.evidence.choice(has_state=False).is_hurried)

    def refresh(self) -> None:
        self.averaging.refresh()
        for part in self.parts:
            part.refresh()

    def _look(self, observations: Any) -> Situation:
        experience, states = self.experience, self.actor.states
        experience.reader.follow_normaliser()
        for env, (own, state) in enumerate(experience.buffer.identify(observations)):
            self.observations[env], states[env] = own, state
        if self.memories:
            recall(experience.ring, self.observations, self.memory)
        seen = experience.reader.of_ids(self.observations, observations)
        denoised = seen if experience.denoiser is None else experience.reader.of_ids(states)
        n_greedy = len(self.trials.running) if self.trials else 0
        return Situation(seen, denoised, self.memory, self.actor.playing.is_greedy, n_greedy)

    def _load_newest(self) -> None:
        ring = self.experience.ring
        reached = self.experience.reader.of_ids(ring.next_observations[ring.newest_row])
        for value in self.values:
            value.learner.load(reached)

    def _carries(self, observations: ObservationBatch, memory: np.ndarray) -> np.ndarray:
        return self.main.learner.carries(observations, memory)

    def _follow_focus(self) -> None:
        config, extractor = self.experience.config, self.policy.q_net.features_extractor
        if self.bonus and config.focus and config.input_scale and type(extractor) is GridExtractor:
            follow_focus(self.bonus, extractor, RANGE_INTERVAL * self.experience.n_envs)

    def _follow_ranges(self) -> None:
        ring, scaler = self.experience.ring, self.policy.q_net.scaler
        recent = self.experience.observations(ring.newest(RANGE_INTERVAL * ring.n_envs))
        if self.input_ranges and self.input_ranges.follow(scaler, recent.inputs):
            self.refresh()
            self.tune()
