"""One value for the task's reward and another for novelty, after Agent57 (Badia et al. 2020)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.agents.core import DQNCore
from sb3_ext.agents.episodes import Episodes
from sb3_ext.agents.ladder import Ladder
from sb3_ext.agents.learners import Learner, make_learner
from sb3_ext.agents.policies import MlpPolicy
from sb3_ext.agents.reward_scale import RewardScale
from sb3_ext.agents.targets import Backup, Steps
from sb3_ext.agents.validation import check_two_values
from sb3_ext.compiled.sampling import draw_runs
from sb3_ext.observations import ObservationBatch

# Shrinking touches every weight, so it waits until this much is due.
LEAST_DECAY = 0.005


class TwoValueCore(DQNCore):
    """The core with ``two_values``: Q_task learns the reward alone, and Q_novel learns novelty alone.

    It acts on Q_task + beta (Q_novel + optimism), with one beta for each episode, and ``predict`` is
    greedy on Q_task. Both learn from runs of ``n_steps`` steps. Without a bonus there is only Q_task.

    :param two_values: False is one Q for both reward and bonus, which has no use for the other options
    :param betas: the weights of novelty, largest first. Episodes with the last are the exploiting ones
    :param exploit_share: of the steps, for exploiting, while that does worse than the best episode
    :param revisit_penalty: Q_novel's cost of reaching an observation already seen in the episode
    :param first_visits_only: Q_novel earns a bonus only on reaching one that is not (Zhang et al. 2021)
    :param carry_on: Q_novel bootstraps over an ending into the next episode, so it has no cause to avoid one
    :param novelty_gamma: Q_novel's discount
    :param novelty_trace: how far its target at a step follows the next one's, along a run
    :param novelty_advantage: as ``advantage_coef``, which is then Q_task's alone
    :param revisit_cost: the share of a positive Q_task that a revisit loses, unless the task is slippery
    :param loop_cost: the same, for a step from an observation to which its episode later came back
    :param trace: as ``novelty_trace``, for Q_task
    :param cut_trace: the same, where the next action was not greedy and did worse
    :param best_fraction: share of Q_task's replay drawn from the 20 best episodes
    :param input_decay: weight decay, as AdamW's, of Q_task's first linear layer
    :param centre_rewards: take the warm-up's median off every reward, which keeps the best policy
    :param clip_values: keep Q_task's V(s') within what the rewards seen allow
    """

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        *,
        two_values: bool = False,
        betas: Sequence[float] = (1e4, 0.3, 0.01),
        exploit_share: float = 0.6,
        revisit_penalty: float = 0.03,
        first_visits_only: bool = True,
        carry_on: bool = True,
        novelty_gamma: float = 0.98,
        novelty_trace: float = 1.0,
        novelty_advantage: float = 0.75,
        revisit_cost: float = 0.1,
        loop_cost: float = 0.2,
        trace: float = 0.8,
        cut_trace: float = 0.24,
        best_fraction: float = 0.25,
        input_decay: float = 0.0,
        centre_rewards: bool = True,
        clip_values: bool = True,
        **kwargs: Any,
    ) -> None:
        self.two_values, self.betas, self.exploit_share = two_values, betas, exploit_share
        self.revisit_penalty, self.first_visits_only = revisit_penalty, first_visits_only
        self.carry_on, self.novelty_gamma, self.revisit_cost = carry_on, novelty_gamma, revisit_cost
        self.novelty_trace, self.novelty_advantage = novelty_trace, novelty_advantage
        self.input_decay, self._decay_due = input_decay, 0.0
        self.trace, self.cut_trace, self.best_fraction = trace, cut_trace, best_fraction
        self.loop_cost, self.centre_rewards, self.clip_values = loop_cost, centre_rewards, clip_values
        super().__init__(policy, env, **kwargs)

    def q_values(self, observation: Any) -> np.ndarray:
        values = super().q_values(observation)
        return self._in_rewards(values) if self.two_values else values

    def novelty_values(self, observation: Any) -> np.ndarray:
        """Q_novel for one observation or a batch, as ``predict`` takes them: (..., actions)."""
        if not self.has_novelty:
            raise ValueError("this agent has no value of novelty: that needs a bonus, and two_values=True")
        return self._inspect(self.policy.novelty_net.member_values, observation)[..., 0, :]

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
        self._decay_inputs()
        return self._update_task(batch_size)

    def _decay_inputs(self) -> None:
        """Forget what is no longer borne out: a long observation has many entries to overfit to."""
        self._decay_due += self.input_decay * self.policy.optimizer.param_groups[0]["lr"]
        if self._decay_due >= LEAST_DECAY:
            self.q_net.scale_inputs(math.exp(-self._decay_due))
            self._decay_due = 0.0

    def _update_task(self, batch_size: int) -> float:
        buffer, episodes, scale = self.replay_buffer, self._episodes, self.reward_scale
        indices, follows = self._draw_runs(
            batch_size, episodes.best, self.distinct_fraction * (not self.has_novelty)
        )
        observations, rows, next_rows = self._stored(indices, indices + buffer.keys.size)
        ended = buffer.dones.take(indices) > buffer.timeouts.take(indices)
        costs = None
        if episodes.is_predictable:  # where chance brings the agent back, its choice is not to blame
            revisits, loops = episodes.revisits.take(indices), episodes.loops.take(indices)
            costs = np.maximum(revisits * self.revisit_cost, loops * self.loop_cost)
        steps = Steps(
            rows,
            next_rows,
            buffer.actions.take(indices),
            scale.scaled(buffer.rewards.take(indices), ended)[:, None],
            np.float32(self.gamma) * ~ended,
            follows,
            costs=costs,
        )
        bounds = scale.bounds if self.clip_values else ()
        backup = Backup(
            self.double_q,
            self.advantage_coef,
            self.loss == "huber",
            True,
            self.trace,
            self.cut_trace,
            *bounds,
        )
        return self.learner.update(observations, steps, backup, self.max_grad_norm)

    def _update_novelty(self, batch_size: int) -> float:
        buffer = self.replay_buffer
        indices, follows = self._draw_runs(batch_size, (), self.distinct_fraction)
        next_places, revisits = indices + buffer.keys.size, self._episodes.revisits.take(indices)
        ended = (buffer.dones.take(indices) > buffer.timeouts.take(indices)).nonzero()[0]
        discounts = np.full(len(indices), self.novelty_gamma, np.float32)
        if not self.carry_on:
            discounts[ended] = 0
        elif len(ended):
            next_places[ended] = buffer.following_places(indices[ended])
        observations, rows, next_rows = self._stored(indices, next_places)

        earning = 1 - revisits if self.first_visits_only else np.ones_like(revisits)
        rewards, bonuses = revisits * -self.revisit_penalty, self._bonus_rewards(indices)
        if bonuses is not None:
            rewards += earning * bonuses
        optimism = self._optimism_at(observations, next_rows, earning)
        steps = Steps(
            rows, next_rows, buffer.actions.take(indices), rewards[:, None], discounts, follows, optimism
        )
        backup = Backup(False, self.novelty_advantage, self.loss == "huber", False, self.novelty_trace)
        return self.novelty_learner.update(observations, steps, backup, self.max_grad_norm)

    def _draw_runs(
        self, batch_size: int, best: Any, distinct_fraction: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Runs around steps of the ``best`` episodes, then distinct pairs, then recent steps, then any."""
        buffer, n_runs = self.replay_buffer, math.ceil(batch_size / self.n_steps)
        chances = self._rng.random((n_runs + 1, 3))
        round_best, round_distinct, _ = chances[-1].tolist()  # rounding at random keeps small shares
        n_best = int(n_runs * self.best_fraction + round_best) if len(best) else 0
        favoured = [best.item(int(chance * len(best))) for chance in chances[:n_best, 1].tolist()]
        if n_distinct := int((n_runs - n_best) * distinct_fraction + round_distinct):
            favoured += buffer.draw_distinct(n_distinct)
        return draw_runs(
            *(chances, np.array(favoured, np.int64), self.recent_fraction, self.recent_steps),
            *(self.n_steps, batch_size, buffer.continues.ravel(), buffer.n_envs),
            *(buffer.pos * buffer.n_envs, buffer.n_stored()),
        )

    def _catch_up(self) -> None:
        """Take in the buffer's new steps, whoever stored them."""
        buffer, scale = self.replay_buffer, self.reward_scale
        if not self._episodes.describes(buffer):
            self._episodes: Episodes = Episodes(buffer)
        for index in self._episodes.catch_up():
            scale.note(buffer.rewards.item(index), buffer.dones.item(index) > buffer.timeouts.item(index))
        if (factor := scale.settle(self.gamma)) != 1:
            self.q_net.scale_output(factor)
            self.q_net_target.scale_output(factor)

    # Acting

    def _action_scores(self, observations: ObservationBatch) -> np.ndarray:
        if not self.two_values:
            return self._add_optimism(super()._action_scores(observations), observations)
        unit = self.reward_scale.unit
        if not self.has_novelty:
            # While every value is zero, the greedy action would always be the first.
            shape = len(observations), int(self.action_space.n)
            scores = super()._action_scores(observations) if unit else 1e-6 * self._rng.random(shape)
            return self._add_optimism(self._task_weight() * scores if unit else scores, observations)
        novelty = self._add_optimism(self.novelty_learner.values(observations)[:, 0], observations)
        scores = np.array([[self.betas[rung]] for rung in self.ladder.rungs.tolist()]) * novelty
        return scores + self._task_weight() * super()._action_scores(observations) if unit else scores

    def _start_learning(self, observations: ObservationBatch, indices: np.ndarray) -> None:
        if self.two_values:
            if self.centre_rewards:
                rewards = np.sort(self.replay_buffer.rewards.take(indices))
                self.reward_scale.base = rewards.item(len(rewards) // 2)
            self._catch_up()

    def _observe(self, indices: np.ndarray) -> None:
        if not self.two_values:
            return
        self._catch_up()
        buffer, episodes = self.replay_buffer, self._episodes
        for env, index in enumerate(indices.tolist() if self.has_novelty else ()):
            self.ladder.step(env, buffer.is_only_one(index))
            if buffer.dones.item(index):
                extremes = episodes.best_return, episodes.worst_return
                self.ladder.finish(env, episodes.returns[env], *extremes, self.exploit_share)

    def _start_episodes(self, envs: np.ndarray) -> None:
        for env in envs if self.has_novelty else ():
            self.ladder.start(env)

    def dump_logs(self) -> None:
        if self.two_values and self.warmed_up:
            record, recent = self.logger.record, self._recent_observations()
            record("train/task_value", self._in_rewards(self.learner.values(recent).max(2).mean().item()))
            if self.has_novelty:
                record("train/novelty_value", self.novelty_learner.values(recent).max(2).mean().item())
                steps, returns = self.ladder.steps, self.ladder.returns
                for beta, taken in zip(self.betas, steps.tolist(), strict=True):
                    record(f"exploration/share_beta_{beta:g}", taken / max(steps.sum().item(), 1))
                if returns:
                    record("rollout/exploit_rew_mean", sum(returns) / len(returns))
        super().dump_logs()

    def _in_rewards(self, values: Any) -> Any:
        return values * (self.reward_scale.unit or 1.0) + self.reward_scale.offset

    # Parts

    def _setup_model(self) -> None:
        if self.format_version == 1:
            self.two_values = False  # files of that format do not have the setting
        super()._setup_model()
        if self.two_values:
            self.reward_scale, self._episodes = RewardScale(), Episodes(self.replay_buffer)
        if self.has_novelty:
            self.ladder = Ladder(len(self.betas), self.n_envs)

    def _make_learners(self) -> None:
        super()._make_learners()
        if self.has_novelty:
            policy, present = self.policy, getattr(self, "novelty_learner", None)
            parts = policy.novelty_net, None, policy.novelty_optimizer
            self.novelty_learner: Learner = make_learner(policy, *parts, present)

    def _follow_changes(self) -> None:
        super()._follow_changes()
        if self.two_values:  # rewards may have been rewritten in the buffer
            buffer, stored = self.replay_buffer, slice(self.replay_buffer.size())
            self.reward_scale.note_all(buffer.rewards[stored], buffer.dones[stored] > buffer.timeouts[stored])

    def _check_settings(self) -> None:
        super()._check_settings()
        check_two_values(self, TwoValueCore.__init__.__kwdefaults__ or {})

    def _policy_settings(self) -> dict[str, Any]:
        own = {"two_values": True, "novelty": self.has_novelty} if self.two_values else {}
        return super()._policy_settings() | own

    def _learners(self) -> list[Learner]:
        return [self.learner, self.novelty_learner] if self.has_novelty else [self.learner]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "novelty_learner", "_episodes"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        modules, tensors = super()._get_torch_save_params()
        modules += ["reward_scale"] * self.two_values
        modules += ["policy.novelty_optimizer", "ladder"] * self.has_novelty
        return modules, tensors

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
