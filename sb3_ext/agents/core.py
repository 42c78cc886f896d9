"""The one DQN update, and the acting loop's hooks, shared by every deep agent."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv
from torch.utils._pytree import tree_map

from sb3_ext.agents.base import READING_SETTINGS
from sb3_ext.agents.epsilon import EpsilonDQN
from sb3_ext.agents.validation import check_changes, check_normaliser
from sb3_ext.buffers import Windows
from sb3_ext.compiled.sampling import merge
from sb3_ext.last_observations import keep_last_observations
from sb3_ext.observations import HashedBatch, ObservationBatch, stored_size
from sb3_ext.values.learners import Learner
from sb3_ext.values.learners.autograd import follow
from sb3_ext.values.targets import Backup, Steps, without_gaps

# Scalers are fitted on at most this many observations of the warm-up.
MAX_WARM_UP_SAMPLE = 1000
LOGGED_STEPS = 64
# Updates between two looks for what a callback may have changed, such as a new layer or hook.
LOOK_INTERVAL = 500
# Steps between two looks at how far the observations' entries have moved.
RANGE_INTERVAL = 32
# Actions may differ by less than one update's jitter, so ``predict`` averages the weights: over this share
# of the updates so far, up to a limit.
SMOOTHING_SHARE, MAX_SMOOTHING_UPDATES = 0.05, 2500
SMOOTHING_INTERVAL = 32


class DQNCore(EpsilonDQN):
    """DQN over Q-values of shape (batch, members, actions). ``BaseDQN`` lists its settings.

    An agent changes it through the small hooks at the end of this class, and adds no training loop.
    """

    _next_look = _unsmoothed = 0

    def q_values(self, observation: Any) -> np.ndarray:
        """Each action's discounted return in the task's own units, as far as it has been learnt.

        It takes one observation or a batch, as ``predict`` does, and gives (..., actions). An ensemble's is
        the members' mean. With ``two_values=False`` it holds any bonus too.
        """
        return self._as_returns(self._inspect(self.policy.greedy_net.member_values, observation)).mean(
            axis=-2
        )

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        if not self.warmed_up:
            self._end_warm_up()
        if self._n_updates >= self._next_look or self.policy.optimizer is not self.learner.optimizer:
            self._next_look = self._n_updates + LOOK_INTERVAL
            self._follow_changes()
        self.policy.set_training_mode(True)
        self._update_learning_rate([learner.optimizer for learner in self._learners()])
        for name in READING_SETTINGS:  # a user may have changed them on the model
            setattr(self.replay_buffer, name, getattr(self, name))
        losses = [self._update(batch_size) for _ in range(gradient_steps)]
        self._n_updates += gradient_steps
        if self.policy.smoothed:
            self._smooth(gradient_steps)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self._record_loss("train/loss", sum(losses) / max(gradient_steps, 1))

    def _smooth(self, gradient_steps: int) -> None:
        """Move the weights that ``predict`` uses towards the online ones."""
        self._unsmoothed += gradient_steps
        span = min(SMOOTHING_SHARE * self._n_updates, MAX_SMOOTHING_UPDATES)
        if self._unsmoothed >= max(min(span, SMOOTHING_INTERVAL), 1):
            follow(self.q_net, self.policy.smoothed_net, min(self._unsmoothed / span, 1))
            self._unsmoothed = 0

    def _follow_changes(self) -> None:
        self._make_learners()

    def _record_loss(self, name: str, loss: float) -> None:
        if not math.isfinite(loss):
            raise ValueError(
                f"training diverged at step {self.num_timesteps:,}: the loss is not finite; "
                "lower learning_rate, or check the size of the rewards and bonuses"
            )
        self.logger.record(name, loss)

    def _update(self, batch_size: int) -> float:
        """One gradient step on n-step returns. Returns the mean loss."""
        buffer = self.replay_buffer
        windows = buffer.windows(buffer.draw(batch_size))
        first, last = np.ascontiguousarray(windows.indices[:, 0]), windows.indices[:, -1]
        observations, rows, next_rows = self._stored(first, last + buffer.keys.size)
        steps = Steps(
            rows,
            next_rows,
            buffer.actions.take(first),
            self._returns(windows).astype(np.float32),
            windows.discounts * ~windows.terminated,
            optimism=self._optimism_at(observations, next_rows),
            masks=buffer.member_masks(first),
        )
        backup = Backup(self.double_q, self.advantage_coef, self.loss == "huber")
        return self.learner.update(observations, steps, backup, self.max_grad_norm, *self._anchors())

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self.warmed_up and self.steps_seen >= max(learning_starts, 1):
            self._end_warm_up()
        n_actions = int(self.action_space.n)
        if not self.warmed_up:
            actions = self._rng.integers(n_actions, size=n_envs)
            return actions, actions
        actions = self._choose_actions(self._batch(self._current_keys()))
        for env in range(n_envs):
            if self._rng.random() < self.exploration_rate:
                actions[env] = self._rng.integers(n_actions)
        return actions, actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        normaliser = self._vec_normalize_env
        # VecNormalize would clip an infinite reward, and store the original.
        self._check_finite("reward", reward if normaliser is None else normaliser.get_original_reward())
        self._check_finite("observation", new_obs)
        ended = dones.nonzero()[0]
        for env in ended:
            self._check_finite("observation", infos[env].get("terminal_observation"))
        if len(ended) or normaliser is not None:
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        else:  # the same, without a deep copy
            self._last_original_obs, self._last_obs = self._last_obs, new_obs
            self.replay_buffer.add(self._last_original_obs, new_obs, buffer_action, reward, dones, infos)
        self.steps_seen += self.n_envs
        if self.warmed_up:
            if self.input_ranges and self.steps_seen // self.n_envs % RANGE_INTERVAL == 0:
                self._follow_ranges()
            self._observe(self.replay_buffer.newest(self.n_envs))
            ended = (dones | self._interrupted()).nonzero()[0]
        if len(ended):
            self._start_episodes(ended)

    def _follow_ranges(self) -> None:
        buffer = self.replay_buffer
        recent = self._batch(buffer.keys.take(buffer.newest(RANGE_INTERVAL * self.n_envs)).tolist())
        if self.input_ranges.follow(self.q_net.scaler, recent.inputs):
            for learner in self._learners():
                learner.refresh()

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any
    ) -> RolloutReturn:
        rollout = super().collect_rollouts(env, callback, *args, **kwargs)
        if not rollout.continue_training:
            # Stable-Baselines3 drops the step on which a callback stopped it: often the rewarded one.
            step = callback.locals
            dones, infos = step["dones"], step["infos"]
            self._update_info_buffer(infos, dones)
            self._store_transition(
                self.replay_buffer, step["buffer_actions"], step["new_obs"], step["rewards"], dones, infos
            )
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            self._episode_num += int(dones.sum())
        return rollout

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any
    ) -> tuple[int, BaseCallback]:
        check_normaliser(self._vec_normalize_env, self.get_env())
        resets_envs = reset_num_timesteps or self._last_obs is None
        check_changes(self)
        setup = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args)
        keep_last_observations(self.env)
        self._next_look = 0
        self._check_finite("observation", self._last_obs)
        self.replay_buffer.check_fits(max(map(stored_size, self._current_keys())))
        for learner in self._learners():
            learner.refresh()
        if resets_envs:
            self._start_episodes(np.arange(self.n_envs))
        return setup

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self.learner.update_target(self.tau)
        self._lower_epsilon()

    def _end_warm_up(self) -> None:
        buffer = self.replay_buffer
        if not buffer.size():
            return  # loaded during its warm-up, without the buffer
        stored = buffer.newest(buffer.keys.size)
        sample = self._rng.choice(stored, min(len(stored), MAX_WARM_UP_SAMPLE), replace=False)
        observations = self._batch(buffer.keys.take(sample).tolist())
        if self.input_scale is not None:
            self.input_ranges.fit(self.q_net.scaler, observations.inputs)
        for learner in self._learners():
            learner.refresh()
        self.warmed_up = True
        self._start_learning(observations, stored)

    def _check_finite(self, name: str, values: Any) -> None:
        for array in map(np.asarray, values.values() if isinstance(values, dict) else (values,)):
            if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
                raise ValueError(
                    f"the environment gave a NaN or infinite {name} at step {self.num_timesteps:,}"
                )

    @th.no_grad()
    def _inspect(
        self, function: Callable[[Any], th.Tensor], observation: Any, denoiser: Any = None
    ) -> np.ndarray:
        self.policy.set_training_mode(False)
        tensors, is_batch = self.policy.obs_to_tensor(observation)
        if denoiser is not None and self._vec_normalize_env is None:
            tensors = obs_as_tensor(
                denoiser.arrays(tree_map(lambda t: t.cpu().numpy(), tensors)), self.device
            )
        inputs = preprocess_obs(tensors, self.observation_space, self.policy.normalize_images)
        values = function(inputs).cpu().numpy()
        return values if is_batch else values[0]

    def _current_keys(self) -> list[bytes]:
        current = self._last_obs if self._vec_normalize_env is None else self._last_original_obs
        return self.replay_buffer.codec.encode(current)

    def _recent_observations(self) -> ObservationBatch:
        """What the logged means are taken over."""
        buffer = self.replay_buffer
        return self._batch(buffer.keys.take(buffer.newest(LOGGED_STEPS)).tolist())

    def _batch(self, keys: list[bytes]) -> ObservationBatch:
        codec, normaliser = self.replay_buffer.codec, self._vec_normalize_env
        return ObservationBatch(keys, codec, self.device, normaliser, self.policy.normalize_images)

    def _stored(
        self, places: np.ndarray, more: np.ndarray, plain: bool = False
    ) -> tuple[ObservationBatch, np.ndarray, np.ndarray]:
        """The distinct observations at two lists of places in the buffer's ``all_keys``, and their rows.

        One pass then serves a state however often it occurs, as s and as s'.

        :param plain: without their noise
        """
        buffer, table = self.replay_buffer, np.empty((3, len(places) + len(more)), np.int64)
        all_keys, hashes = (
            (buffer.plain_keys, buffer.plain_hashes) if plain else (buffer.all_keys, buffer.hashes)
        )
        count = merge(hashes, places, more, self.learner.can_merge_rows, table)
        keys = all_keys.take(table[1, :count]).tolist()
        batch = HashedBatch(
            keys, buffer.codec, self.device, self._vec_normalize_env, self.policy.normalize_images
        )
        batch.hashes = table[2, :count]
        return batch, table[0, : len(places)], table[0, len(places) :]

    def _optimism_at(
        self, observations: ObservationBatch, rows: np.ndarray, weights: Any = None
    ) -> np.ndarray | None:
        """``_bootstrap_optimism`` in ``rows``, times their ``weights``. Only what is needed is computed."""
        needed = np.bincount(rows, weights).nonzero()[0]
        if not len(needed) or (found := self._bootstrap_optimism(observations, needed)) is None:
            return None
        optimism = found.take(needed.searchsorted(rows), 0, mode="clip").astype(np.float32, copy=False)
        return optimism if weights is None else optimism * weights[:, None]

    # Hooks

    def _learners(self) -> list[Learner]:
        return [self.learner]

    def _as_returns(self, outputs: np.ndarray) -> np.ndarray:
        """The returns that the network's outputs stand for, with actions on the last axis."""
        return without_gaps(th.from_numpy(outputs), self.advantage_coef).numpy()

    def _choose_actions(self, observations: ObservationBatch) -> np.ndarray:
        """Each env's action, unless epsilon picks a random one."""
        return self._action_scores(observations).argmax(1)

    def _action_scores(self, observations: ObservationBatch) -> np.ndarray:
        """What each env acts greedily on, shaped (n_envs, actions)."""
        return self.learner.values(observations)[:, 0]

    def _returns(self, windows: Windows) -> np.ndarray:
        """Each window's discounted rewards, shaped (batch, 1) or (batch, members)."""
        return self.replay_buffer.returns(windows, self._vec_normalize_env)[:, None]

    def _bootstrap_optimism(self, observations: ObservationBatch, rows: np.ndarray) -> np.ndarray | None:
        """What to add to Q inside the target's max, in these rows: (rows, actions) or (rows, 1)."""
        return None

    def _anchors(self) -> tuple[Any, float]:
        """Weights to pull towards, and how hard."""
        return None, 0.0

    def _start_learning(self, observations: ObservationBatch, indices: np.ndarray) -> None:
        """The warm-up has ended: here is a sample of its observations, and all of its transitions."""

    def _observe(self, indices: np.ndarray) -> None:
        """Each env has stored a new transition."""

    def _interrupted(self) -> np.ndarray | bool:
        """Whether each env's episode has gone on for so long that the agent should act as in a new one."""
        return False

    def _start_episodes(self, envs: np.ndarray) -> None:
        """These envs have just been reset or interrupted."""
