"""Learning the task's value steadily, whatever its rewards: for the two values and the ensembles alike."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch as th

from sb3_ext.agents.core import DQNCore
from sb3_ext.agents.settings import auto, usual_defaults
from sb3_ext.agents.trackers.denoise import Denoiser, find_noise
from sb3_ext.agents.trackers.discovery import Discovery, least_tried
from sb3_ext.agents.trackers.episodes import Episodes
from sb3_ext.agents.trackers.loops import EpisodeCounts, Persistence
from sb3_ext.agents.unsticking import pair_hashes, recent_pairs, remembering, without_repeats
from sb3_ext.agents.validation import check_idle, check_task_value
from sb3_ext.compiled.sampling import draw_runs
from sb3_ext.networks.tensors import flatten_inputs
from sb3_ext.observations import ObservationBatch
from sb3_ext.values.reward_scale import RewardScale
from sb3_ext.values.targets import Backup, Steps, expanded, without_gaps

# Shrinking touches every weight, so it waits until this much is due.
LEAST_DECAY = 0.005
# The share starts at this, and halves with every 40 good episodes.
IMITATION, IMITATION_FADE = 0.6, 0.25
OPTIONS = (
    *("revisit_cost", "loop_cost", "trace", "cut_trace", "best_fraction"),
    *("input_decay", "centre_rewards", "clip_values", "denoise", "forced_tries"),
)


@dataclass(eq=False, repr=False, kw_only=True)
class TaskValueCore(DQNCore):
    """Q in units of the rewards seen, learnt along runs of ``n_steps`` steps, with LayerNorm.

    These options, but for ``loop_penalty``, are refused by an agent that has that learner switched off.

    :param loop_penalty: when acting, taken off for each time that this very observation and action have
        occurred in this episode
    :param forced_tries: once no new state-action pairs turn up, some episodes take any action that has had
        fewer than this times sqrt(N) of its state's N visits
    :param revisit_cost: in a task that has proved to be partly observed, the share of a positive Q that a
        step loses for closing a loop in which nothing paid
    :param loop_cost: the same, for the step that opened that loop
    :param trace: how much of the next step's error a target takes in, along a run
    :param cut_trace: the same, where the next action was not greedy
    :param best_fraction: share of the replay drawn from the state-action pairs of the 20 best episodes
    :param input_decay: weight decay, as AdamW's, of the first linear layer
    :param centre_rewards: take the warm-up's usual reward off every reward, which keeps the best policy
    :param clip_values: keep V(s') within what the rewards seen allow
    :param denoise: if the warm-up shows white noise in the observations, judge what is new without it
    """

    SWITCH: ClassVar[str]  # the argument that turns this learner on

    loop_penalty: Any = None
    forced_tries: float = auto(3.0)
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
        self.discovery: Discovery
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

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """SB3's ``predict``. Pass the ``state`` that it returns back to it, as ``evaluate_policy`` does.

        In a partly observed task in which no loop pays, the state then keeps it from repeating an action on
        the same observation for ever. In any other task there is no state.
        """
        if not (self.is_scaled and self.discovery.has_partial_view) or self.reward_scale.pays_on_the_way:
            return super().predict(observation, state, episode_start, deterministic)
        values = self._inspect(self.policy.greedy_net.member_values, observation).mean(axis=-2)
        batch_shape, n_actions = values.shape[:-1], values.shape[-1]
        rows = np.atleast_2d(self._inspect(flatten_inputs, observation, self._denoiser))
        pairs, recent = pair_hashes(rows, n_actions), recent_pairs(state, episode_start, len(rows))
        actions = without_repeats(np.atleast_2d(values), pairs, recent).argmax(1)
        if not deterministic and np.random.rand() < self.exploration_rate:
            actions = np.array([self.action_space.sample() for _ in actions])
        return actions.reshape(batch_shape), remembering(recent, pairs, actions)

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
            self.logger.record("train/task_value", self._as_returns(values).max(2).mean().item())
            if self.noise_grids:
                entries = sum(np.count_nonzero(widths) for _, widths in self.noise_grids.values())
                self.logger.record("exploration/noisy_entries", entries)
        super().dump_logs()

    def _as_returns(self, outputs: np.ndarray) -> np.ndarray:
        if not self.is_scaled:
            return super()._as_returns(outputs)
        scale = self.reward_scale
        values = without_gaps(expanded(th.from_numpy(outputs), scale.linear_range), self._advantage_coef())
        return values.numpy() * (scale.unit or 1.0) + scale.offset

    # Learning

    def _update_task(self, batch_size: int, distinct_fraction: float) -> float:
        self._decay_inputs()
        buffer, episodes = self.replay_buffer, self._episodes
        indices, follows = self._draw_runs(batch_size, distinct_fraction, unbiased=True)
        observations, rows, next_rows = self._stored(indices, indices + buffer.keys.size)
        ended = buffer.terminations(indices)
        steps = Steps(
            rows,
            next_rows,
            buffer.actions.take(indices),
            self.reward_scale.scaled((episodes.averages or buffer).member_rewards(indices), ended[:, None]),
            np.float32(self.gamma) * ~ended,
            follows,
            costs=episodes.loops.costs(indices, self._loop_cost(), self.revisit_cost),
            masks=buffer.member_masks(indices),
        )
        low, high = self._value_bounds() if self.clip_values else (-math.inf, math.inf)
        backup = Backup(
            double_q=self._double_q(),
            advantage_coef=self._advantage_coef(),
            huber=self.loss == "huber",
            unbiased=True,
            trace=self.trace,
            cut_trace=self.cut_trace,
            imitation=self._imitation(),
            low=low,
            high=high,
            linear_range=self.reward_scale.linear_range,
        )
        return self.learner.update(observations, steps, backup, self.max_grad_norm, *self._anchors())

    def _imitation(self) -> float:
        """Under a partial view, good news also travels back through exploring steps while it is rare."""
        episodes = self._episodes
        return IMITATION * episodes.trust**IMITATION_FADE if episodes.loops.are_to_blame else 0.0

    def _decay_inputs(self) -> None:
        """Forget what is no longer borne out: a long observation has many entries to overfit to."""
        self._decay_due += self.input_decay * self.policy.optimizer.param_groups[0]["lr"]
        if self._decay_due >= LEAST_DECAY:
            self.q_net.scale_inputs(math.exp(-self._decay_due))
            self._decay_due = 0.0

    def _draw_runs(
        self, batch_size: int, distinct_fraction: float, unbiased: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Runs from pairs of the best episodes, then from distinct pairs, then around recent steps or any.

        :param unbiased: for the task's value. A favoured step then starts its run, since the steps that led
            to it would be a selection of lucky outcomes. Otherwise the best episodes are not favoured
        """
        buffer, n_runs = self.replay_buffer, math.ceil(batch_size / self.n_steps)
        chances = self._rng.random((n_runs + 1, 3))
        round_best, round_distinct, _ = chances[-1].tolist()  # rounding at random keeps small shares
        favoured = self._episodes.draw_best(int(n_runs * self.best_fraction + round_best)) if unbiased else []
        if n_distinct := int((n_runs - len(favoured)) * distinct_fraction + round_distinct):
            favoured += buffer.draw_distinct(n_distinct)
        if unbiased:
            chances[: len(favoured), 2] = 0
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
        for index in self._episodes.catch_up(scale.base):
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

    def _choose_actions(self, observations: ObservationBatch) -> np.ndarray:
        actions = super()._choose_actions(observations)
        for env in range(self.n_envs) if self.is_scaled else ():
            held = self._persistence[env].held_action(self._rng) if self._explores(env) else None
            forced = self._forced_action(env, observations.keys[env])
            self._was_forced[env] = forced is not None
            if held is not None or forced is not None:
                actions[env] = forced if held is None else held
        return actions

    def _forced_action(self, env: int, key: bytes) -> int | None:
        if not (self.forced_tries and self.discovery.has_dried_up and self._surveys(env)):
            return None
        plain_key = key if self._denoiser is None else self._denoiser(key)
        return least_tried(self.replay_buffer.tries(plain_key), self.forced_tries)

    def _start_learning(self, observations: ObservationBatch, indices: np.ndarray) -> None:
        if self.is_scaled:
            buffer = self.replay_buffer
            self.noise_grids = find_noise(buffer) if self.denoise else {}
            self._make_denoiser()
            rewards, ended = buffer.rewards.take(indices), buffer.terminations(indices)
            self.reward_scale.start(rewards, ended, self.gamma, self.centre_rewards)
            self._catch_up()
            self.discovery.note(len(indices), buffer.n_pairs(), self._episodes.loops)

    def _observe(self, indices: np.ndarray) -> None:
        buffer, steps = self.replay_buffer, indices.tolist()
        if self.is_scaled:
            self._catch_up()
            self.discovery.note(len(steps), sum(map(buffer.is_only_one, steps)), self._episodes.loops)
        if self.loop_penalty:
            for counts, persistence, index in zip(
                self._episode_counts, self._persistence, steps, strict=True
            ):
                key, action = buffer.plain_keys.item(index), buffer.actions.item(index)
                if not persistence.is_holding:  # or else the penalty would undo the hold
                    counts.add(key, action)
                has_stayed = key == buffer.plain_keys.item(index + buffer.keys.size)
                persistence.note(action, has_moved=not has_stayed or buffer.terminations(index).item())

    def _interrupted(self) -> np.ndarray | bool:
        return self.is_scaled and self._episodes.interrupted

    def _start_episodes(self, envs: np.ndarray) -> None:
        for env in envs:
            self._episode_counts[env].clear()
            self._persistence[env].clear()

    # Parts

    def _setup_model(self) -> None:
        super()._setup_model()
        n_actions = int(self.action_space.n)
        self._episode_counts = [EpisodeCounts(n_actions) for _ in range(self.n_envs)]
        self._persistence = [Persistence(n_actions) for _ in range(self.n_envs)]
        self._was_forced = [False] * self.n_envs
        self._make_denoiser()
        if self.is_scaled:
            self.reward_scale, self._episodes = self._make_reward_scale(), self._make_episodes()

    def _fresh_trackers(self) -> dict[str, th.nn.Module]:
        return super()._fresh_trackers() | ({"discovery": Discovery()} if self.is_scaled else {})

    def _make_denoiser(self) -> None:
        grids, codec = self.noise_grids, self.replay_buffer.codec
        self._denoiser = Denoiser(grids, codec) if grids and self.denoise else None

    def _check_settings(self) -> None:
        super()._check_settings()
        check_task_value(self)
        if not self.is_scaled:
            check_idle(self, OPTIONS, usual_defaults(TaskValueCore), f"{self.SWITCH}=True")

    def _excluded_save_params(self) -> list[str]:
        own = ["_episodes", "_episode_counts", "_persistence", "_was_forced", "_denoiser"]
        return [*super()._excluded_save_params(), *own]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        modules, tensors = super()._get_torch_save_params()
        return modules + ["reward_scale"] * self.is_scaled, tensors

    # Hooks

    def _explores(self, env: int) -> bool:
        """Whether this env's episode may spend steps on holding an action."""
        return True

    def _surveys(self, env: int) -> bool:
        """Whether this env's episode is one of those that make ``forced_tries``."""
        return True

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

    def _double_q(self) -> bool:
        return self.double_q

    def _advantage_coef(self) -> float:
        return self.advantage_coef

    def _rescale(self, factor: float) -> None:
        """The unit has changed, so that values would keep their meaning if multiplied by ``factor``."""
