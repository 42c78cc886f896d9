"""Learning the task's value steadily, whatever its rewards: for the two values and the ensembles alike."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch as th

from sb3_ext.agents.core import DQNCore
from sb3_ext.agents.settings import usual_defaults
from sb3_ext.agents.targets import Backup, Steps
from sb3_ext.agents.trackers.denoise import Denoiser, find_noise
from sb3_ext.agents.trackers.episodes import Episodes
from sb3_ext.agents.trackers.loops import EpisodeCounts
from sb3_ext.agents.trackers.reward_scale import RewardScale
from sb3_ext.agents.validation import check_idle, check_task_value
from sb3_ext.compiled.sampling import draw_runs
from sb3_ext.observations import ObservationBatch

# Shrinking touches every weight, so it waits until this much is due.
LEAST_DECAY = 0.005
OPTIONS = (
    *("revisit_cost", "loop_cost", "trace", "cut_trace", "best_fraction"),
    *("input_decay", "centre_rewards", "clip_values", "denoise"),
)


@dataclass(eq=False, repr=False, kw_only=True)
class TaskValueCore(DQNCore):
    """Q in units of the rewards seen, learnt along runs of ``n_steps`` steps, with LayerNorm.

    These options, but for ``loop_penalty``, are refused by an agent that has that learner switched off.

    :param loop_penalty: when acting, taken off for each time that this very observation and action have
        occurred in this episode
    :param revisit_cost: the share of a positive Q that a revisit loses, unless the task is slippery
    :param loop_cost: the same, for a step from an observation to which its episode later came back
    :param trace: how far the target at a step follows the next one's, along a run
    :param cut_trace: the same, where the next action was not greedy and did worse
    :param best_fraction: share of the replay drawn from the 20 best episodes
    :param input_decay: weight decay, as AdamW's, of the first linear layer
    :param centre_rewards: take the warm-up's median off every reward, which keeps the best policy
    :param clip_values: keep V(s') within what the rewards seen allow
    :param denoise: if the warm-up shows white noise in the observations, judge what is new without it
    """

    SWITCH: ClassVar[str]  # the argument that turns this learner on

    loop_penalty: Any = None
    revisit_cost: float = 0.1
    loop_cost: float = 0.2
    trace: float = 0.8
    cut_trace: float = 0.24
    best_fraction: float = 0.25
    input_decay: float = 0.0
    centre_rewards: bool = True
    clip_values: bool = True
    denoise: bool = True

    def __post_init__(self) -> None:
        self._decay_due = 0.0
        self.noise_grids: dict[Any, Any] = {}
        super().__post_init__()

    @classmethod
    def load(cls, *args: Any, **kwargs: Any) -> Self:
        if cls.SWITCH in kwargs:
            raise ValueError(f"load() cannot change {cls.SWITCH}: the networks differ")
        return super().load(*args, **kwargs)

    @property
    def is_scaled(self) -> bool:
        """Whether this learner is on."""
        return getattr(self, self.SWITCH)

    def q_values(self, observation: Any) -> np.ndarray:
        return self._in_rewards(super().q_values(observation))

    def get_parameters(self) -> dict[str, dict]:
        grids = {name: th.tensor(np.stack(grid)) for name, grid in self.noise_grids.items()}
        return super().get_parameters() | ({"noise": grids} if grids else {})

    def _take_own_parameters(self, parameters: dict[str, Any], data: dict[str, Any] | None) -> None:
        if grids := parameters.pop("noise", None):
            self.noise_grids = {name: tuple(grid.numpy(force=True)) for name, grid in grids.items()}
            self._make_denoiser()

    def dump_logs(self) -> None:
        if self.is_scaled and self.warmed_up:
            values = self.learner.values(self._recent_observations())
            self.logger.record("train/task_value", self._in_rewards(values.max(2).mean().item()))
            if self.noise_grids:
                entries = sum(np.count_nonzero(widths) for _, widths in self.noise_grids.values())
                self.logger.record("exploration/noisy_entries", entries)
        super().dump_logs()

    def _in_rewards(self, values: Any) -> Any:
        if not self.is_scaled:
            return values
        return values * (self.reward_scale.unit or 1.0) + self.reward_scale.offset

    # Learning

    def _update_task(self, batch_size: int, distinct_fraction: float) -> float:
        self._decay_inputs()
        buffer, episodes = self.replay_buffer, self._episodes
        indices, follows = self._draw_runs(batch_size, episodes.best, distinct_fraction)
        observations, rows, next_rows = self._stored(indices, indices + buffer.keys.size)
        ended = buffer.dones.take(indices) > buffer.timeouts.take(indices)
        costs = None
        if episodes.is_predictable:  # where chance brings the agent back, its choice is not to blame
            revisits, loops = episodes.revisits.take(indices), episodes.loops.take(indices)
            costs = np.maximum(revisits * self.revisit_cost, loops * self._loop_cost())
        steps = Steps(
            rows,
            next_rows,
            buffer.actions.take(indices),
            self.reward_scale.scaled((episodes.averages or buffer).member_rewards(indices), ended[:, None]),
            np.float32(self.gamma) * ~ended,
            follows,
            costs=costs,
            masks=buffer.member_masks(indices),
        )
        along_runs: Any = (
            True,
            self.trace,
            self.cut_trace,
            *(self._value_bounds() if self.clip_values else ()),
        )
        backup = Backup(self.double_q, self._advantage_coef(), self.loss == "huber", *along_runs)
        return self.learner.update(observations, steps, backup, self.max_grad_norm, *self._anchors())

    def _decay_inputs(self) -> None:
        """Forget what is no longer borne out: a long observation has many entries to overfit to."""
        self._decay_due += self.input_decay * self.policy.optimizer.param_groups[0]["lr"]
        if self._decay_due >= LEAST_DECAY:
            self.q_net.scale_inputs(math.exp(-self._decay_due))
            self._decay_due = 0.0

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
        if buffer.denoiser is not self._denoiser or not self._episodes.describes(buffer):
            buffer.set_denoiser(self._denoiser)
            self._episodes: Episodes = self._make_episodes()
        rewards = self._episodes.rewards
        for index in self._episodes.catch_up():
            scale.note(rewards.item(index), buffer.dones.item(index) > buffer.timeouts.item(index))
        if (factor := scale.settle(self.gamma)) != 1:
            self._rescale(factor)

    def _follow_changes(self) -> None:
        super()._follow_changes()
        if self.is_scaled:  # rewards may have been rewritten in the buffer
            buffer, stored = self.replay_buffer, slice(self.replay_buffer.size())
            ended = buffer.dones[stored] > buffer.timeouts[stored]
            self.reward_scale.note_all(self._stored_rewards()[stored], ended)

    # Acting

    def _plain(self, observations: ObservationBatch) -> ObservationBatch:
        """The observations without their noise."""
        if self._denoiser is None:
            return observations
        return observations.with_keys(list(map(self._denoiser, observations.keys)))

    def _without_loops(self, scores: np.ndarray, plain: ObservationBatch, weight: float = 1.0) -> np.ndarray:
        if self.loop_penalty:
            for row, counts, key in zip(scores, self._episode_counts, plain.keys, strict=True):
                row -= weight * self.loop_penalty * counts[key]
        return scores

    def _start_learning(self, observations: ObservationBatch, indices: np.ndarray) -> None:
        if self.is_scaled:
            self.noise_grids = find_noise(self.replay_buffer) if self.denoise else {}
            self._make_denoiser()
            self.reward_scale.start(self.replay_buffer.rewards.take(indices), self.centre_rewards)
            self._catch_up()

    def _observe(self, indices: np.ndarray) -> None:
        if self.is_scaled:
            self._catch_up()
        if self.loop_penalty:
            buffer = self.replay_buffer
            for counts, index in zip(self._episode_counts, indices.tolist(), strict=True):
                counts.add(buffer.plain_keys.item(index), buffer.actions.item(index))

    def _start_episodes(self, envs: np.ndarray) -> None:
        for env in envs:
            self._episode_counts[env].clear()

    # Parts

    def _setup_model(self) -> None:
        if self.format_version == 1:
            setattr(self, self.SWITCH, False)  # files of that format do not have the setting
        super()._setup_model()
        self._episode_counts = [EpisodeCounts(int(self.action_space.n)) for _ in range(self.n_envs)]
        self._make_denoiser()
        if self.is_scaled:
            self.reward_scale, self._episodes = self._make_reward_scale(), self._make_episodes()

    def _make_denoiser(self) -> None:
        grids, codec = self.noise_grids, self.replay_buffer.codec
        self._denoiser = Denoiser(grids, codec) if grids and self.denoise else None

    def _check_settings(self) -> None:
        super()._check_settings()
        check_task_value(self)
        if not self.is_scaled:
            check_idle(self, OPTIONS, usual_defaults(TaskValueCore), f"{self.SWITCH}=True")

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_episodes", "_episode_counts", "_denoiser"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        modules, tensors = super()._get_torch_save_params()
        return modules + ["reward_scale"] * self.is_scaled, tensors

    # Hooks

    def _make_reward_scale(self) -> RewardScale:
        return RewardScale()

    def _make_episodes(self) -> Episodes:
        return Episodes(self.replay_buffer)

    def _stored_rewards(self) -> np.ndarray:
        """What the unit must cover, read afresh."""
        return self.replay_buffer.rewards

    def _value_bounds(self) -> tuple[float, float]:
        return self.reward_scale.bounds

    def _loop_cost(self) -> float:
        return self.loop_cost

    def _advantage_coef(self) -> float:
        return self.advantage_coef

    def _rescale(self, factor: float) -> None:
        """The unit has changed, so that values would keep their meaning if multiplied by ``factor``."""
