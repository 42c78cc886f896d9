"""The replay buffer of every deep agent."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.memory import check_memory
from sb3_ext.observations import KEY_OVERHEAD, ObservationCodec
from sb3_ext.pair_groups import Pair, PairGroups
from sb3_ext.storage.formats import check_format

FORMAT_VERSION = 2
# Repeats are looked for among this many recent distinct observations, or the buffer's size if less.
MAX_SHARED_KEYS = 2**16
# What ``PairGroups`` spends on a transition whose pair is new.
GROUP_OVERHEAD = 300


class Windows(NamedTuple):
    """Runs of up to n consecutive transitions, as indices into the buffer's flattened arrays."""

    indices: np.ndarray  # (batch, n); a run that ends early repeats its last index
    weights: np.ndarray  # (batch, n): gamma^i, or 0 past the run's end
    discounts: np.ndarray  # (batch,): gamma^length
    terminated: np.ndarray  # (batch,): whether it ends in a real ending, as opposed to a time-out


@lru_cache(maxsize=8)
def _discount_tables(gamma: float, n_steps: int) -> tuple[np.ndarray, np.ndarray]:
    """A window's weights and its final discount, for each length from 0 to ``n_steps``."""
    powers = (gamma ** np.arange(n_steps + 1)).astype(np.float32)
    return np.tri(n_steps + 1, n_steps, -1, dtype=np.float32) * powers[:-1], powers


def _read_only(arrays: Any) -> Any:
    """A write to a copy would be lost without a word."""
    for array in arrays.values() if isinstance(arrays, dict) else [arrays]:
        array.flags.writeable = False
    return arrays


class TransitionBuffer(ReplayBuffer):
    """A replay buffer that keeps each observation once, as a key (see ``ObservationCodec``).

    It adds n-step windows, biases to recent steps and to rare ones, and a bootstrap mask and reward
    noise for each transition and ensemble member.

    :param n_steps: length of the windows that returns are summed over
    :param gamma: discount within a window
    :param recent_fraction: share of each batch drawn from the last ``recent_steps`` transitions
    :param distinct_fraction: share of the rest drawn evenly over distinct (observation, action) pairs
    :param n_members: how many masks and noise values a transition has
    :param mask_prob: chance that a member learns from a transition
    :param reward_noise: standard deviation of each member's noise on a reward
    """

    earned: np.ndarray | None = None  # each transition's bonus, if its agent's is stored when earned
    n_unpaid = 0  # how many of the newest have yet to be given theirs

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
        recent_fraction: float = 0.0,
        recent_steps: int = 1,
        distinct_fraction: float = 0.0,
        n_members: int = 1,
        mask_prob: float = 1.0,
        reward_noise: float = 0.0,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError("optimize_memory_usage is not supported: each observation is already kept once")
        # ReplayBuffer's own constructor would allocate two dense copies of every observation.
        rows = max(buffer_size // n_envs, 1)
        BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self.format_version = FORMAT_VERSION
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = n_steps, gamma
        self.recent_fraction, self.recent_steps = recent_fraction, recent_steps
        self.distinct_fraction = distinct_fraction
        self.n_members, self.mask_prob, self.reward_noise = n_members, mask_prob, reward_noise
        self.check_fits(observation_bytes=0)

        shape = (rows, n_envs)
        self.keys = np.empty(shape, object)
        self.next_keys = np.empty(shape, object)
        self.actions = np.zeros((*shape, 1), np.int64)
        self.rewards = np.zeros(shape, np.float32)
        self.dones = np.zeros(shape, np.float32)
        self.timeouts = np.zeros(shape, np.float32)
        self.continues = np.zeros(shape, bool)  # whether the next row holds this episode's next step
        self.masks = np.ones((*shape, n_members), bool) if mask_prob < 1 else None
        self.noise = np.zeros((*shape, n_members), np.float32) if reward_noise > 0 else None
        self._start_transient_state()

    def __getstate__(self) -> dict[str, Any]:
        transient: tuple[str, ...] = ("codec", "rng", "n_added", "all_keys", "hashes", "_shared", "_groups")
        transient += "denoiser", "plain_keys", "plain_hashes"
        return {name: value for name, value in vars(self).items() if name not in transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("this replay buffer", state["format_version"], FORMAT_VERSION)
        vars(self).update(state, format_version=FORMAT_VERSION)
        self._start_transient_state()

    def _start_transient_state(self) -> None:
        self.codec = ObservationCodec(self.observation_space, share_frames=True)
        # Flat, with the next observations after the others: a transition's are keys.size places apart.
        both = np.stack([self.keys, self.next_keys])
        self.all_keys, (self.keys, self.next_keys) = both.ravel(), both
        self.hashes = np.zeros(both.size, np.int64)
        stored = self.size() * self.n_envs
        for start in (0, self.keys.size):
            self.hashes[start : start + stored] = list(map(hash, self.all_keys[start : start + stored]))
        self.rng = np.random.default_rng()  # an agent puts its own here
        self.n_added = (self.pos + self.full * self.buffer_size) * self.n_envs  # at least, if it was loaded
        self._shared: dict[bytes, bytes] = {}
        self.set_denoiser(None)

    def set_denoiser(self, denoiser: Callable[[bytes], bytes] | None) -> None:
        """``plain_keys`` and ``plain_hashes`` follow ``all_keys`` and ``hashes``, through ``denoiser``."""
        self.denoiser, self.plain_keys, self.plain_hashes = denoiser, self.all_keys, self.hashes
        self._groups: PairGroups | None = None  # built when first drawn from
        if denoiser is not None:
            self.plain_keys, self.plain_hashes = self.all_keys.copy(), self.hashes.copy()
            self._denoise(range(self.size() * self.n_envs), denoiser)

    def _denoise(self, indices: range, denoiser: Callable[[bytes], bytes]) -> None:
        size, keys = self.keys.size, self.all_keys
        for place in (*(index + size for index in indices), *indices):
            before = (place - self.n_envs) % size + size  # an observation is mostly the last step's next
            is_known = place < size and keys.item(place) is keys.item(before)
            key = self.plain_keys.item(before) if is_known else denoiser(keys.item(place))
            self.plain_keys[place], self.plain_hashes[place] = self._shared.setdefault(key, key), hash(key)

    def check_fits(self, observation_bytes: int) -> None:
        """Refuse a buffer that would outgrow the memory if no observation ever repeated."""
        extras = self.n_members * ((self.mask_prob < 1) + 4 * (self.reward_noise > 0))
        extras += GROUP_OVERHEAD * (self.distinct_fraction > 0)
        transitions = self.buffer_size * self.n_envs
        needed = transitions * (observation_bytes + KEY_OVERHEAD + extras)
        check_memory(f"a replay buffer of {transitions:,} transitions", needed, "lower buffer_size")

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """A dense, read-only copy of the stored observations, shaped (size, n_envs, ...)."""
        return _read_only(self._decode(self.keys[: self.size()]))

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        """A dense, read-only copy of the stored next observations, shaped (size, n_envs, ...)."""
        return _read_only(self._decode(self.next_keys[: self.size()]))

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        keys, next_keys = self.codec.encode(obs, self.n_envs), self.codec.encode(next_obs, self.n_envs)
        actions = np.asarray(action).reshape(self.n_envs, 1)
        infos = [infos] if isinstance(infos, dict) else infos
        row, previous = self.pos, self.pos - 1
        if len(self._shared) > min(MAX_SHARED_KEYS, self.keys.size):
            self._shared.clear()
        indices = range(row * self.n_envs, (row + 1) * self.n_envs)
        if self._groups is not None and self.full:
            for index in indices:
                self._groups.drop_oldest(self._pair(index))
        share = self._shared.setdefault
        for env, (key, next_key) in enumerate(zip(keys, next_keys, strict=True)):
            # Comparing keys also catches the silent reset after loading, or after set_env.
            follows = not self.dones[previous, env] and self.next_keys[previous, env] == key
            self.continues[previous, env] = follows
            self.continues[row, env] = False
            self.keys[row, env] = self.next_keys[previous, env] if follows else share(key, key)
            self.next_keys[row, env] = share(next_key, next_key)
            self.hashes[indices[env]], self.hashes[indices[env] + self.keys.size] = hash(key), hash(next_key)
            if self.handle_timeout_termination:
                self.timeouts[row, env] = infos[env].get("TimeLimit.truncated", False)
        self.actions[row] = actions
        self.rewards[row] = reward
        self.dones[row] = done
        if self.masks is not None:
            self.masks[row] = self.rng.random(self.masks.shape[1:]) < self.mask_prob
        if self.noise is not None:
            self.noise[row] = self.rng.normal(0, self.reward_noise, self.noise.shape[1:])
        if self.earned is not None:
            self.earned[row] = 0
        if self.denoiser is not None:
            self._denoise(indices, self.denoiser)
        if self._groups is not None:
            for index in indices:
                self._groups.add(self._pair(index), index)
        self.n_added += self.n_envs
        self.pos = (row + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def earn(self, indices: np.ndarray, bonuses: np.ndarray) -> None:
        """Store these transitions' bonuses."""
        if self.earned is None:
            self.earned = np.zeros_like(self.rewards)
        self.earned.put(indices, bonuses)
        self.n_unpaid = 0

    def has_unpaid(self, indices: np.ndarray) -> bool:
        """Whether any of these transitions has yet to be given its bonus."""
        return ((self.pos * self.n_envs - 1 - indices) % self.keys.size).min() < self.n_unpaid

    def member_rewards(self, indices: np.ndarray) -> np.ndarray:
        """These transitions' rewards, shaped (batch, 1), or (batch, members) with each one's noise."""
        rewards = self.rewards.take(indices)[:, None]
        return rewards if self.noise is None else rewards + self.noise.reshape(-1, self.n_members)[indices]

    def member_masks(self, indices: np.ndarray) -> np.ndarray | None:
        """1 where a member learns from one of these transitions, shaped (batch, members)."""
        if self.masks is None:
            return None
        return self.masks.reshape(-1, self.n_members)[indices].astype(np.float32)

    def newest(self, count: int) -> np.ndarray:
        """Flat indices of the last ``count`` transitions (or all, if fewer), oldest first."""
        end = self.pos * self.n_envs
        return np.arange(end - min(count, self.size() * self.n_envs), end) % self.keys.size

    def n_stored(self) -> int:
        """How many transitions there are to sample from."""
        if not self.size():
            raise ValueError("cannot sample from an empty replay buffer")
        return self.size() * self.n_envs

    def following_places(self, indices: np.ndarray) -> np.ndarray:
        """In ``all_keys``, where each one's env next acted, after any reset; or else its next observation."""
        following = (indices + self.n_envs) % self.keys.size
        return np.where(following // self.n_envs == self.pos, indices + self.keys.size, following)

    def draw(self, count: int) -> np.ndarray:
        """Flat indices of ``count`` random transitions: recent ones, uniform ones, then distinct ones."""
        stored = self.n_stored()
        recent = round(count * self.recent_fraction)
        distinct = round((count - recent) * self.distinct_fraction)
        ages = self.rng.random(count - distinct)
        ages[:recent] *= min(self.recent_steps, stored)
        ages[recent:] *= stored
        indices = (self.pos * self.n_envs - 1 - ages.astype(np.int64)) % self.keys.size
        return np.concatenate([indices, self.draw_distinct(distinct)]) if distinct else indices

    def draw_distinct(self, count: int) -> list[int]:
        """Flat indices of ``count`` transitions, drawn evenly over distinct (observation, action) pairs."""
        self.n_stored()
        return self._grouped().draw(count, self.rng)

    def draw_alike(self, index: int) -> int:
        """Any one of the stored transitions that have this one's observation and action."""
        members = self._grouped().members(self._pair(index))
        return members[int(self.rng.random() * len(members))]

    def tries(self, plain_key: bytes) -> np.ndarray:
        """How many stored transitions took each action on this observation."""
        groups, space = self._grouped(), cast(spaces.Discrete, self.action_space)
        return np.array([groups.count((plain_key, action)) for action in range(space.n)])

    def counts(self, indices: np.ndarray) -> np.ndarray:
        """How many stored transitions have each of these ones' observation and action."""
        return np.array(list(map(self._grouped().count, map(self._pair, indices.tolist()))), np.float32)

    def n_pairs(self) -> int:
        """How many distinct (observation, action) pairs are stored."""
        return len(self._grouped())

    def terminations(self, indices: Any) -> np.ndarray:
        """Whether each of these transitions really ended its episode, as opposed to timing out."""
        return self.dones.take(indices) > self.timeouts.take(indices)

    def is_only_one(self, index: int) -> bool:
        """Whether no other stored transition has this one's observation and action."""
        return self._grouped().count(self._pair(index)) == 1

    def windows(self, starts: np.ndarray) -> Windows:
        """Follow each transition for ``n_steps``, or to its episode's end or the newest step."""
        indices, lengths = starts[None].repeat(self.n_steps, axis=0), np.ones_like(starts)
        for step in range(1, self.n_steps):
            going = self.continues.take(indices[step - 1])
            indices[step] = (indices[step - 1] + going * self.n_envs) % self.keys.size
            lengths += going
        weights, discounts = _discount_tables(self.gamma, self.n_steps)
        terminated = self.terminations(indices[-1])
        return Windows(indices.T, weights.take(lengths, axis=0), discounts.take(lengths), terminated)

    def returns(self, windows: Windows, env: VecNormalize | None = None) -> np.ndarray:
        """Each window's discounted sum of rewards, shaped (batch,)."""
        rewards = self._normalize_reward(self.rewards.take(windows.indices), env)
        return np.einsum("bn,bn->b", rewards, windows.weights)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """A batch in Stable-Baselines3's own form, for its tools and for users' code."""
        windows = self.windows(self.draw(batch_size))
        first, last = windows.indices[:, 0], windows.indices[:, -1]

        def tensors(keys: np.ndarray) -> Any:
            arrays = self._normalize_obs(self._decode(keys), env)
            if isinstance(arrays, dict):
                return {name: self.to_torch(array) for name, array in arrays.items()}
            return self.to_torch(arrays)

        samples = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return samples(
            observations=tensors(self.keys.take(first)),
            actions=self.to_torch(self.actions.take(first)[:, None]),
            next_observations=tensors(self.next_keys.take(last)),
            dones=self.to_torch(windows.terminated[:, None].astype(np.float32)),
            rewards=self.to_torch(self.returns(windows, env)[:, None]),
            discounts=self.to_torch(windows.discounts[:, None]),
        )

    def reset(self) -> None:
        super().reset()
        self.keys.fill(None)
        self.next_keys.fill(None)
        self._shared.clear()
        self._groups, self.n_added, self.n_unpaid = None, 0, 0

    def _pair(self, index: int) -> Pair:
        return self.plain_keys.item(index), self.actions.item(index)

    def _grouped(self) -> PairGroups:
        if self._groups is None:
            self._groups = PairGroups()
            for index in self.newest(self.keys.size).tolist():
                self._groups.add(self._pair(index), index)
        return self._groups

    def _decode(self, keys: np.ndarray) -> Any:
        arrays = self.codec.decode(keys.ravel().tolist())
        if isinstance(self.obs_shape, dict):
            return {name: arrays[name].reshape(*keys.shape, *shape) for name, shape in self.obs_shape.items()}
        return arrays.reshape(*keys.shape, *self.obs_shape)
