"""The one DQN update, and the acting loop's hooks, shared by every deep agent."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.agents import targets
from sb3_ext.agents.base import BaseDQN
from sb3_ext.agents.validation import check_normaliser
from sb3_ext.buffers import Windows
from sb3_ext.observations import ObservationBatch, merge_duplicates

# Scalers are fitted on at most this many observations of the warm-up.
MAX_WARM_UP_SAMPLE = 1000
LOGGED_STEPS = 64


class Passes(NamedTuple):
    """What the networks say about one batch."""

    values: np.ndarray  # online Q of the distinct observations: (rows, members, actions)
    rows: np.ndarray  # each transition's row in ``values``: (batch,)
    old_values: Any  # the target network's ``values``, if advantage learning needs them
    next_values: np.ndarray  # V(s'), each member's from its own target network: (batch, members)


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
        if not math.isfinite(sum(losses)):
            raise ValueError(
                f"training diverged at step {self.num_timesteps:,}: the loss is not finite; "
                "lower learning_rate, or check the size of the rewards and bonuses"
            )
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", sum(losses) / max(gradient_steps, 1))

    def _update(self, windows: Windows) -> float:
        """One gradient step on the sum over members of each one's mean loss. Returns the mean loss."""
        buffer, learner = self.replay_buffer, self.learner
        first, last = windows.indices[:, 0], windows.indices[:, -1]
        passes = self._joint_passes if self.double_q and learner.prefers_one_pass else self._separate_passes
        values, rows, old_values, next_values = passes(buffer.keys.take(first), buffer.next_keys.take(last))
        actions, discounts = buffer.actions.take(first), windows.discounts * ~windows.terminated

        wanted = targets.td_target(self._returns(windows), discounts[:, None], next_values)
        if self.advantage_coef:
            wanted -= self.advantage_coef * targets.taken(targets.action_gaps(old_values), rows, actions)
        errors = targets.taken(values, rows, actions) - wanted
        if buffer.masks is not None:
            errors *= buffer.masks.reshape(-1, buffer.n_members)[first]
        loss, slopes = targets.loss_and_slopes(errors, self.loss)

        # Transitions that share an observation add their slopes into its one row.
        _, n_members, n_actions = values.shape
        places = (rows[:, None] * n_members + np.arange(n_members)) * n_actions + actions[:, None]
        summed = np.bincount(places.ravel(), slopes.ravel(), values.size).astype(np.float32)
        learner.descend(summed.reshape(values.shape) / len(first), self.max_grad_norm, *self._anchors())
        return loss

    def _separate_passes(self, keys: np.ndarray, next_keys: np.ndarray) -> Passes:
        learner = self.learner
        observations, next_rows = self._distinct(next_keys)
        inputs = learner.prepare(observations)
        next_values = targets.next_value(
            learner.target_values(inputs),
            learner.values(inputs) if self.double_q else None,
            self._bootstrap_optimism(observations),
        )
        observations, rows = self._distinct(keys)
        inputs = learner.prepare(observations)
        old_values = learner.target_values(inputs) if self.advantage_coef else None
        return Passes(learner.forward(inputs), rows, old_values, next_values.take(next_rows, 0))

    def _joint_passes(self, keys: np.ndarray, next_keys: np.ndarray) -> Passes:
        """``_separate_passes`` with double Q, running each network once on all the observations."""
        distinct, rows = merge_duplicates(next_keys.tolist() + keys.tolist())
        next_rows, rows = rows[: len(keys)], rows[len(keys) :]
        inputs = self.learner.prepare(self._batch(distinct))
        values, old_values = self.learner.forward(inputs), self.learner.target_values(inputs)
        # The next observations come first, and only they need a bonus.
        optimism = self._bootstrap_optimism(self._batch(distinct[: max(next_rows.tolist()) + 1]))
        if optimism is None:
            next_values = targets.next_value(old_values, values)
        else:
            next_values = targets.next_value(old_values[: len(optimism)], values[: len(optimism)], optimism)
        return Passes(values, rows, old_values, next_values.take(next_rows, 0))

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self.warmed_up and self.steps_seen >= max(learning_starts, 1):
            self._end_warm_up()
        n_actions = int(self.action_space.n)
        if not self.warmed_up:
            actions = self._rng.integers(n_actions, size=n_envs)
            return actions, actions
        actions = self._action_scores(self._batch(self._current_keys())).argmax(1)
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
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        self.steps_seen += self.n_envs
        if self.warmed_up:
            self._observe(self.replay_buffer.newest(self.n_envs))
        if len(ended):
            self._start_episodes(ended)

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
        self.first_budget = self.first_budget or total_timesteps
        setup = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args)
        self._check_finite("observation", self._last_obs)
        self.replay_buffer.check_fits(max(map(len, self._current_keys())))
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
        for array in map(np.asarray, values.values() if isinstance(values, dict) else (values,)):
            if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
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

    def _distinct(self, keys: np.ndarray) -> tuple[ObservationBatch, np.ndarray]:
        """The distinct observations among ``keys``, and each key's row in them."""
        if not self.learner.can_merge_rows:
            return self._batch(keys.tolist()), np.arange(len(keys))
        distinct, rows = merge_duplicates(keys.tolist())
        return self._batch(distinct), rows

    # Hooks

    def _action_scores(self, observations: ObservationBatch) -> np.ndarray:
        """What each env acts greedily on, shaped (n_envs, actions)."""
        return self.learner.values(self.learner.prepare(observations))[:, 0]

    def _returns(self, windows: Windows) -> np.ndarray:
        """Each window's discounted rewards, shaped (batch, 1) or (batch, members)."""
        return self.replay_buffer.returns(windows, self._vec_normalize_env)[:, None]

    def _bootstrap_optimism(self, observations: ObservationBatch) -> np.ndarray | None:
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
