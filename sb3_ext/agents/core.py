"""The one DQN update, and the acting loop's hooks, shared by every deep agent."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.agents import targets
from sb3_ext.agents.base import BaseDQN
from sb3_ext.buffers import Windows
from sb3_ext.observations import ObservationBatch, merge_duplicates

# Scalers are fitted on at most this many observations of the warm-up.
MAX_WARM_UP_SAMPLE = 1000
LOGGED_STEPS = 64


class DQNCore(BaseDQN):
    """DQN over Q-values of shape (batch, members, actions). ``BaseDQN`` lists its settings.

    An agent changes it through the small hooks at the end of this class, and adds no training loop.
    """

    def q_values(self, observation: Any) -> np.ndarray:
        """Q, the members' mean, for one observation or a batch as ``predict`` takes them: (..., actions)."""
        return self._inspect(self.q_net.member_values, observation).mean(axis=-2)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        if not self.warmed_up:
            self._end_warm_up()
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        buffer = self.replay_buffer
        losses = [self._update(buffer.windows(buffer.draw(batch_size))) for _ in range(gradient_steps)]
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", sum(losses) / max(gradient_steps, 1))

    def _update(self, windows: Windows) -> float:
        """One gradient step on the sum over members of each one's mean loss. Returns the mean loss."""
        buffer, learner = self.replay_buffer, self.learner
        first = windows.indices[:, 0]
        observations, rows = self._distinct(buffer.keys.take(first))
        inputs = learner.prepare(observations)
        actions = self._tensor(buffer.actions.take(first))

        wanted = self._td_targets(windows)
        if self.advantage_coef:
            gaps = targets.action_gap(learner.target_values(inputs).index_select(0, rows), actions)
            wanted.sub_(gaps, alpha=self.advantage_coef)

        values = learner.forward(inputs)
        n_rows, n_members, n_actions = values.shape
        errors = values[rows, :, actions].sub_(wanted)
        if buffer.masks is not None:
            errors *= self._tensor(buffer.masks.reshape(-1, n_members)[first])
        losses, slopes = targets.loss_and_slope(errors, self.loss)

        # Transitions that share an observation add their slopes into its one row.
        by_pair = values.new_zeros(n_rows, n_actions, n_members)
        by_pair.index_put_((rows, actions), slopes.div_(len(first)), accumulate=True)
        learner.descend(by_pair.transpose(1, 2), self.max_grad_norm, *self._anchors())
        return losses.mean().item()

    def _td_targets(self, windows: Windows) -> th.Tensor:
        """Each member's n-step target, from its own target network. Returns (batch, members)."""
        buffer, learner = self.replay_buffer, self.learner
        observations, rows = self._distinct(buffer.next_keys.take(windows.indices[:, -1]))
        inputs = learner.prepare(observations)
        next_values = targets.next_value(
            learner.target_values(inputs),
            learner.values(inputs) if self.double_q else None,
            self._bootstrap_optimism(observations),
        )
        discounts = self._tensor((windows.discounts * (1 - windows.terminated))[:, None])
        return targets.td_target(self._returns(windows), discounts, next_values.index_select(0, rows))

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self.warmed_up and self.steps_seen >= max(learning_starts, 1):
            self._end_warm_up()
        actions = (self._rng.random(n_envs) * self.action_space.n).astype(np.int64)
        if self.warmed_up:
            current = self._last_obs if self._vec_normalize_env is None else self._last_original_obs
            scores = self._action_scores(self._batch(self.replay_buffer.codec.encode(current)))
            actions = np.where(self._rng.random(n_envs) < self.exploration_rate, actions, scores.argmax(1))
        return actions, actions

    def _store_transition(  # type: ignore[override]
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
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        self.steps_seen += self.n_envs
        if self.warmed_up:
            self._observe(self.replay_buffer.newest(self.n_envs))
        if dones.any():
            self._start_episodes(np.flatnonzero(dones))

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any
    ) -> RolloutReturn:  # type: ignore[override]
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

    def _setup_learn(  # type: ignore[override]
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any
    ) -> tuple[int, BaseCallback]:
        resets_envs = reset_num_timesteps or self._last_obs is None
        self.first_budget = self.first_budget or total_timesteps
        setup = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args)
        self._check_finite("observation", self._last_obs)
        current = self._last_obs if self._vec_normalize_env is None else self._last_original_obs
        self.replay_buffer.check_fits(max(map(len, self.replay_buffer.codec.encode(current))))
        if resets_envs:
            self._start_episodes(np.arange(self.n_envs))
        return setup

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self.learner.update_target(self.tau)
        # Against the first budget and all steps ever taken, so that continuing never raises epsilon.
        self.exploration_rate = self.exploration_schedule(1 - self.steps_seen / self.first_budget)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _end_warm_up(self) -> None:
        buffer = self.replay_buffer
        if not buffer.size():
            return  # loaded during its warm-up, without the buffer
        stored = buffer.newest(buffer.keys.size)
        sample = self._rng.choice(stored, min(len(stored), MAX_WARM_UP_SAMPLE), replace=False)
        observations = self._batch(buffer.keys.take(sample).tolist())
        if self.input_scale is not None:
            self.q_net.scaler.fit(observations.inputs)
        self.warmed_up = True
        self._start_learning(observations, stored)

    def _check_finite(self, name: str, values: Any) -> None:
        for array in values.values() if isinstance(values, dict) else (values,):
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise ValueError(
                    f"the environment gave a NaN or infinite {name} at step {self.num_timesteps:,}"
                )

    @th.no_grad()
    def _inspect(self, function: Callable[[Any], th.Tensor], observation: Any) -> np.ndarray:
        self.policy.set_training_mode(False)
        tensors, is_batch = self.policy.obs_to_tensor(observation)
        inputs = preprocess_obs(tensors, self.observation_space, self.policy.normalize_images)
        values = function(inputs).cpu().numpy()
        return values if is_batch else values[0]

    def _recent_observations(self) -> ObservationBatch:
        """What the logged means are taken over."""
        buffer = self.replay_buffer
        return self._batch(buffer.keys.take(buffer.newest(LOGGED_STEPS)).tolist())

    def _batch(self, keys: list[bytes]) -> ObservationBatch:
        codec, normaliser = self.replay_buffer.codec, self._vec_normalize_env
        return ObservationBatch(keys, codec, self.device, normaliser, self.policy.normalize_images)

    def _distinct(self, keys: np.ndarray) -> tuple[ObservationBatch, th.Tensor]:
        """The distinct observations among ``keys``, and each key's row in them."""
        if not self.learner.can_merge_rows:
            return self._batch(keys.tolist()), self._tensor(np.arange(len(keys)))
        distinct, rows = merge_duplicates(keys.tolist())
        return self._batch(distinct), self._tensor(rows)

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        return th.from_numpy(array).to(self.device)

    # Hooks

    def _action_scores(self, observations: ObservationBatch) -> np.ndarray:
        """What each env acts greedily on, shaped (n_envs, actions)."""
        return self.learner.values(self.learner.prepare(observations))[:, 0].cpu().numpy()

    def _returns(self, windows: Windows) -> th.Tensor:
        """Each window's discounted rewards, shaped (batch, 1) or (batch, members)."""
        return self._tensor(self.replay_buffer.returns(windows, self._vec_normalize_env)[:, None])

    def _bootstrap_optimism(self, observations: ObservationBatch) -> th.Tensor | None:
        """What to add to Q inside the target's max."""
        return None

    def _anchors(self) -> tuple[Any, float]:
        """Weights to pull towards, and how hard."""
        return None, 0.0

    def _start_learning(self, observations: ObservationBatch, indices: np.ndarray) -> None:
        """The warm-up has ended: here is a sample of its observations, and all of its transitions."""

    def _observe(self, indices: np.ndarray) -> None:
        """Each env has stored a new transition."""

    def _start_episodes(self, envs: np.ndarray) -> None:
        """These envs have just been reset."""
