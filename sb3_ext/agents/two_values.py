"""One value for the task's reward and another for novelty, after Agent57 (Badia et al. 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_ext.agents.settings import auto, usual_defaults
from sb3_ext.agents.task_value import TaskValueCore
from sb3_ext.agents.trackers.ladder import Ladder
from sb3_ext.agents.validation import check_idle, check_novelty
from sb3_ext.observations import ObservationBatch
from sb3_ext.values.learners import Learner, make_learner
from sb3_ext.values.targets import Backup, Steps

# As a share of a new pair, in deciding how many steps a beta gets.
FORCED_TRY_WORTH = 0.01
# Once nothing is new, Q_novel earns this over sqrt(N), so that it leads back to pairs that were seldom tried.
RETRY_BONUS = 0.5
OPTIONS = (
    *("betas", "exploit_share", "revisit_penalty", "first_visits_only", "carry_on"),
    *("novelty_gamma", "novelty_trace", "novelty_advantage"),
)


@dataclass(eq=False, repr=False, kw_only=True)
class TwoValueCore(TaskValueCore):
    """With ``two_values``, Q_task learns the reward alone, and Q_novel learns novelty alone.

    It acts on Q_task + beta (Q_novel + optimism), with one beta for each episode, and ``predict`` is
    greedy on Q_task. Without a bonus there is only Q_task, and the options after the first are refused.

    :param two_values: False is one Q for both reward and bonus. Its bonus pays for not ending an episode
    :param betas: the weights of novelty, largest first. Episodes with the last are the exploiting ones
    :param exploit_share: of the steps, for exploiting, while that does worse than the best episode
    :param revisit_penalty: Q_novel's cost of reaching an observation already seen in the episode
    :param first_visits_only: Q_novel earns a bonus only on reaching one that is not (Zhang et al. 2021)
    :param carry_on: Q_novel bootstraps over an ending into the next episode, so it has no cause to avoid one
    :param novelty_gamma: Q_novel's discount. ``gamma`` is Q_task's
    :param novelty_trace: how far its target at a step follows the next one's, along a run
    :param novelty_advantage: as ``advantage_coef``, which is then Q_task's alone
    """

    SWITCH = "two_values"

    two_values: bool = True
    betas: Sequence[float] = (1e4, 0.3, 0.01)
    exploit_share: float = 0.6
    revisit_penalty: float = auto(0.03)
    first_visits_only: bool = auto(True)
    carry_on: bool = True
    novelty_gamma: float = 0.98
    novelty_trace: float = 1.0
    novelty_advantage: float = 0.75

    def novelty_values(self, observation: Any) -> np.ndarray:
        """Q_novel for one observation or a batch, as ``predict`` takes them: (..., actions)."""
        if not self.has_novelty:
            raise ValueError("this agent has no value of novelty: that needs a bonus, and two_values=True")
        return self._inspect(self.policy.novelty_net.member_values, observation, self._denoiser)[..., 0, :]

    @property
    def has_novelty(self) -> bool:
        """Whether there is a Q_novel."""
        return self.two_values and self._has_bonus()

    # Learning

    def _update(self, batch_size: int) -> float:
        if not self.two_values:
            return super()._update(batch_size)
        self._catch_up()
        if self.has_novelty:
            self._record_loss("train/novelty_loss", self._update_novelty(batch_size))
        if not self.reward_scale.unit:
            return 0.0
        return self._update_task(batch_size, self.distinct_fraction * (not self.has_novelty))

    def _update_novelty(self, batch_size: int) -> float:
        buffer = self.replay_buffer
        indices, follows = self._draw_runs(batch_size, self.distinct_fraction, unbiased=False)
        next_places, revisits = indices + buffer.keys.size, self._episodes.revisits.take(indices)
        ended = buffer.terminations(indices).nonzero()[0]
        discounts = np.full(len(indices), self.novelty_gamma, np.float32)
        if not self.carry_on:
            discounts[ended] = 0
        elif len(ended):
            next_places[ended] = buffer.following_places(indices[ended])
        observations, rows, next_rows = self._stored(indices, next_places, plain=True)

        earning = 1 - revisits if self.first_visits_only else np.ones_like(revisits)
        rewards, bonuses = revisits * -self.revisit_penalty, self._bonus_rewards(indices)
        if bonuses is not None:
            rewards += earning * bonuses
        if self.forced_tries and self.discovery.has_dried_up:
            rewards += RETRY_BONUS / np.sqrt(buffer.counts(indices))
        optimism = self._optimism_at(observations, next_rows, earning)
        steps = Steps(
            rows, next_rows, buffer.actions.take(indices), rewards[:, None], discounts, follows, optimism
        )
        backup = Backup(
            double_q=False, advantage_coef=self.novelty_advantage, huber=True, trace=self.novelty_trace
        )
        return self.novelty_learner.update(observations, steps, backup, self.max_grad_norm)

    def _rescale(self, factor: float) -> None:
        # A unit shrinks only once a ruinous loss proves to be the exception, and that is then learnt anew.
        for network in {self.q_net, self.q_net_target, self.policy.greedy_net}:
            network.scale_output(min(factor, 1))

    # Acting

    def _action_scores(self, observations: ObservationBatch) -> np.ndarray:
        if not self.two_values:
            return self._add_optimism(super()._action_scores(observations), observations)
        unit, plain = self.reward_scale.unit, self._plain(observations)
        if not self.has_novelty:
            # While every value is zero, the greedy action would always be the first.
            shape = len(observations), int(self.action_space.n)
            scores = super()._action_scores(observations) if unit else 1e-6 * self._rng.random(shape)
            return self._add_optimism(self._task_weight() * scores if unit else scores, plain)
        novelty = self._add_optimism(self.novelty_learner.values(plain)[:, 0], plain)
        scores = np.array([[self.betas[rung]] for rung in self.ladder.rungs.tolist()]) * novelty
        return scores + self._task_weight() * super()._action_scores(observations) if unit else scores

    def _observe(self, indices: np.ndarray) -> None:
        super()._observe(indices)
        if not self.has_novelty:
            return
        buffer, episodes = self.replay_buffer, self._episodes
        for env, index in enumerate(indices.tolist()):
            self.ladder.step(env, buffer.is_only_one(index) or FORCED_TRY_WORTH * self._was_forced[env])
            if buffer.dones.item(index) or episodes.interrupted[env]:
                total = None if episodes.interrupted[env] else episodes.returns[env]
                self.ladder.finish(
                    env, total, episodes.best_return, episodes.worst_return, self.exploit_share
                )

    def _explores(self, env: int) -> bool:
        return not self.has_novelty or self.ladder.rungs[env] < len(self.betas) - 1

    def _surveys(self, env: int) -> bool:
        return not self.has_novelty or self.ladder.rungs[env] == len(self.betas) - 2

    def _start_episodes(self, envs: np.ndarray) -> None:
        super()._start_episodes(envs)
        for env in envs if self.has_novelty else ():
            self.ladder.start(env)

    def dump_logs(self) -> None:
        if self.has_novelty and self.warmed_up:
            record, recent = self.logger.record, self._plain(self._recent_observations())
            record("train/novelty_value", self.novelty_learner.values(recent).max(2).mean().item())
            steps, returns = self.ladder.steps, self.ladder.returns
            for beta, taken in zip(self.betas, steps.tolist(), strict=True):
                record(f"exploration/share_beta_{beta:g}", taken / max(steps.sum().item(), 1))
            if returns:
                record("rollout/exploit_rew_mean", sum(returns) / len(returns))
        super().dump_logs()

    # Parts

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.has_novelty:
            self.ladder = Ladder(len(self.betas), self.n_envs)

    def _make_learners(self) -> None:
        super()._make_learners()
        if self.has_novelty:
            policy, present = self.policy, getattr(self, "novelty_learner", None)
            parts = policy.novelty_net, None, policy.novelty_optimizer
            self.novelty_learner: Learner = make_learner(policy, *parts, present)

    def _check_settings(self) -> None:
        super()._check_settings()
        check_novelty(self)
        if not self.has_novelty:
            needs = "a bonus" if self.two_values else "two_values=True"
            check_idle(self, OPTIONS, usual_defaults(TwoValueCore), needs)

    def _policy_settings(self) -> dict[str, Any]:
        own = {"two_values": True, "novelty": self.has_novelty} if self.two_values else {}
        return super()._policy_settings() | own

    def _learners(self) -> list[Learner]:
        return [self.learner, self.novelty_learner] if self.has_novelty else [self.learner]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "novelty_learner"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        modules, tensors = super()._get_torch_save_params()
        return modules + ["policy.novelty_optimizer", "ladder"] * self.has_novelty, tensors

    # Hooks

    def _has_bonus(self) -> bool:
        return False

    def _task_weight(self) -> float:
        """What Q_task, in its units, is multiplied by when acting."""
        return 1.0

    def _add_optimism(self, scores: np.ndarray, observations: ObservationBatch) -> np.ndarray:
        """``scores``, shaped (n_envs, actions), with whatever else draws each env to an action."""
        return scores

    def _bonus_rewards(self, indices: np.ndarray) -> np.ndarray | None:
        """What these transitions earn besides the task's reward."""
        return None
