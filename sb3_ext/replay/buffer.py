"""The replay buffer of every deep agent, as Stable-Baselines3 and its users see it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.compiled.hashing import Random
from sb3_ext.networks.actions import ActionLayout
from sb3_ext.observations.codec import ObservationCodec
from sb3_ext.observations.identity import id_of
from sb3_ext.replay.groups import Groups
from sb3_ext.replay.ring import Ring, append, group_pairs
from sb3_ext.storage.capacity import check_memory
from sb3_ext.storage.migrations import BUFFER_FORMAT, upgrade_buffer

# What a transition takes if it never repeats, besides its observation: the columns, groups and dictionaries.
BYTES_EACH = 300
# Observations that no transition names are dropped each time that this share of the buffer is overwritten.
SWEEP_SHARE = 1 / 8
# The ids of recent observations are remembered, up to this many bytes of them.
MAX_RECENT_BYTES = 2**20
SAVED_COLUMNS = (
    *("observations", "next_observations", "actions", "rewards", "dones", "timeouts", "continues"),
    *("legal", "next_legal", "masks", "noise", "earned", "positions"),
)


def _column(name: str) -> Any:
    """One of the ring's, shaped (rows, n_envs, ...) as in Stable-Baselines3, or None if it is not in use."""

    def read(buffer: "TransitionBuffer") -> np.ndarray | None:
        flat = getattr(buffer.ring, name)
        return flat.reshape(-1, buffer.n_envs, *flat.shape[1:]) if len(flat) else None

    return property(read, lambda buffer, values: np.copyto(getattr(buffer, name), values))


def _read_only(arrays: Any) -> Any:
    """A write to a copy would be lost without a word."""
    for array in arrays.values() if isinstance(arrays, dict) else [arrays]:
        array.flags.writeable = False
    return arrays


class TransitionBuffer(ReplayBuffer):
    """A ``Ring`` of columns, and each distinct observation once, as a key (see ``ObservationCodec``).

    :param action_levels: see ``ActionLayout``
    :param n_members: how many masks and noise values a transition has
    :param mask_prob: chance that a member learns from a transition
    :param reward_noise: standard deviation of each member's noise on a reward
    """

    rewards, dones, timeouts = _column("rewards"), _column("dones"), _column("timeouts")
    masks, noise, earned = _column("masks"), _column("noise"), _column("earned")
    _last: tuple[list[bytes], list[tuple[int, int]]]  # the rows that were last identified, and their ids

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        action_levels: int | None = 3,
        n_members: int = 1,
        mask_prob: float = 1.0,
        reward_noise: float = 0.0,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError("optimize_memory_usage is not supported: each observation is already kept once")
        # ReplayBuffer's own constructor would allocate two dense copies of every observation.
        rows = max(buffer_size // n_envs, 1)
        BaseBuffer.__init__(self, rows, observation_space, spaces.flatten_space(action_space), device, n_envs)
        self.action_space, self.action_levels = action_space, action_levels
        self.format_version, self.optimize_memory_usage = BUFFER_FORMAT, False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_members, self.mask_prob, self.reward_noise = n_members, mask_prob, reward_noise
        self.keys: dict[int, bytes] = {}
        self._make_helpers()
        self.check_fits(observation_bytes=0)
        self.reset()

    def _make_helpers(self) -> None:
        self.codec = ObservationCodec(self.observation_space, share_frames=True)
        self.layout = ActionLayout(self.action_space, self.action_levels)
        self.random = Random()  # an agent puts its own here
        self.denoiser: Callable[[bytes], bytes] | None = None
        self._forget_recent()

    def reset(self) -> None:
        super().reset()
        size = self.buffer_size * self.n_envs
        self.ring, self.denoiser = Ring(size, self.n_envs, self.layout.n_heads), None
        if self.layout.has_fine:
            self.ring.positions = np.zeros((size, self.layout.n_heads), np.float32)
        if self.mask_prob < 1:
            self.ring.masks = np.ones((size, self.n_members), bool)
        if self.reward_noise > 0:
            self.ring.noise = np.zeros((size, self.n_members), np.float32)
        self._sweep()

    def __getstate__(self) -> dict[str, Any]:
        helpers = "ring", "codec", "layout", "random", "denoiser", "_recent", "_last"
        state = {name: value for name, value in vars(self).items() if name not in helpers}
        ring, stored = self.ring, slice(self.ring.n_stored)
        named = np.union1d(ring.observations[stored], ring.next_observations[stored]).tolist()
        columns = {name: column[stored] for name in SAVED_COLUMNS if len(column := getattr(ring, name))}
        return state | {"keys": {own: self.keys[own] for own in named}, "columns": columns}

    def __setstate__(self, state: dict[str, Any]) -> None:
        upgrade_buffer(state, id_of)
        columns = state.pop("columns")
        vars(self).update(state)
        self._make_helpers()
        self.ring = ring = Ring(self.buffer_size * self.n_envs, self.n_envs, self.layout.n_heads)
        ring.n_added = (self.pos + self.full * self.buffer_size) * self.n_envs
        for name, values in columns.items():
            setattr(ring, name, np.zeros((ring.size, *values.shape[1:]), values.dtype))
            getattr(ring, name)[: len(values)] = values
        self.set_denoiser(None)

    def check_fits(self, observation_bytes: int) -> None:
        """Refuse a buffer that would outgrow the memory if no observation ever repeated."""
        extras = (8 + 4 * self.layout.has_fine) * self.layout.n_heads + self.n_members * (
            (self.mask_prob < 1) + 4 * (self.reward_noise > 0)
        )
        transitions = self.buffer_size * self.n_envs
        needed = transitions * ((1 + SWEEP_SHARE) * observation_bytes + BYTES_EACH + extras)
        check_memory(f"a replay buffer of {transitions:,} transitions", needed, "lower buffer_size")

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """A dense, read-only copy of the stored observations, shaped (size, n_envs, ...)."""
        return _read_only(self.decode(self.ring.observations.reshape(-1, self.n_envs)[: self.size()]))

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        """A dense, read-only copy of the stored next observations, shaped (size, n_envs, ...)."""
        return _read_only(self.decode(self.ring.next_observations.reshape(-1, self.n_envs)[: self.size()]))

    @property
    def actions(self) -> np.ndarray:  # type: ignore[override]
        """A read-only copy of the environment's actions, shaped (rows, n_envs, dimensions)."""
        return _read_only(self.actions_at(slice(None)).reshape(self.buffer_size, self.n_envs, -1))

    def actions_at(self, indices: np.ndarray | slice) -> np.ndarray:
        """These transitions' actions, as the environment took them."""
        positions = self.ring.positions[indices] if self.layout.has_fine else None
        return self.layout.actions(self.ring.actions[indices], positions)

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        ring, n_envs = self.ring, self.n_envs
        if self.pos != ring.n_added // n_envs % self.buffer_size:
            raise ValueError("a TransitionBuffer's pos cannot be set; empty it with reset()")
        outputs = self.layout.outputs(action, n_envs)
        if not 0 <= min(numbers := outputs.ravel().tolist()) <= max(numbers) < self.layout.n_outputs:
            raise ValueError(f"the actions {numbers} are not all in {self.action_space}")
        here, after = self.identify(obs), self.identify(next_obs)
        rewards, dones = np.asarray(reward).ravel().tolist(), np.asarray(done).ravel().tolist()
        infos = [infos] if isinstance(infos, dict) else infos
        if not len(rewards) == len(dones) == len(infos) == n_envs:
            raise ValueError(f"add needs a reward, a done and an info for each of {n_envs} envs")
        for env, info in enumerate(infos):
            timeout = self.handle_timeout_termination and bool(info.get("TimeLimit.truncated"))
            append(
                ring, *here[env], outputs[env], float(rewards[env]), *after[env], bool(dones[env]), timeout
            )
        if self.layout.has_fine:
            ring.positions[ring.newest_row] = self.layout.positions(action, n_envs)
        if self.mask_prob < 1:
            self.masks[self.pos] = self.random.generator.random((n_envs, self.n_members)) < self.mask_prob
        if self.reward_noise > 0:
            self.noise[self.pos] = self.random.generator.normal(
                0, self.reward_noise, (n_envs, self.n_members)
            )
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0
        if self.full and self.pos % max(int(SWEEP_SHARE * self.buffer_size), 16) == 0:
            self._sweep()

    def leave_grid(self) -> None:
        """Hold the same actions as a buffer without ``action_levels`` would."""
        ring, actions = self.ring, self.actions_at(slice(None))
        self.action_levels, self.layout = None, ActionLayout(self.action_space, None)
        ring.actions = self.layout.outputs(actions, ring.size)
        if self.layout.has_fine:
            ring.positions = self.layout.positions(actions, ring.size).astype(np.float32)
        self.set_denoiser(self.denoiser)  # which groups the pairs again

    def mark_legal(self, legal: np.ndarray, next_legal: np.ndarray) -> None:
        """Note which outputs each env could choose before its newest step, and after it."""
        ring = self.ring
        if not len(ring.legal):
            check_memory("the action masks in replay", 2 * ring.size * legal.shape[1], "lower buffer_size")
            ring.legal, ring.next_legal = np.ones((2, ring.size, legal.shape[1]), bool)
        newest = ring.newest_row
        ring.legal[newest], ring.next_legal[newest] = legal, next_legal

    def identify(self, observations: Any) -> list[tuple[int, int]]:
        """Each env's observation and its state, as ids. Their keys are kept."""
        rows = self.codec.dense_rows(observations, self.n_envs)
        if rows != self._last[0]:  # each is met three times running, and comparing is quicker than hashing
            self._last = rows, [self._recent.get(row) or self._identify_anew(row) for row in rows]
        return self._last[1]

    def _forget_recent(self) -> None:
        self._recent: dict[bytes, tuple[int, int]] = {}
        self._last = [], []

    def _identify_anew(self, row: bytes) -> tuple[int, int]:
        if len(self._recent) > max(MAX_RECENT_BYTES // (len(row) + BYTES_EACH), 4 * self.n_envs):
            self._recent.clear()
        key = self.codec.shorten(row)
        own = self.keep(key)
        self._recent[row] = ids = own, own if self.denoiser is None else self.keep(self.denoiser(key))
        return ids

    def keep(self, key: bytes) -> int:
        """Hold an observation until the next sweep at least, and return its id."""
        self.keys.setdefault(own := id_of(key), key)
        return own

    def _sweep(self) -> None:
        ring, stored = self.ring, slice(self.ring.n_stored)
        columns = ring.observations, ring.next_observations, ring.states, ring.next_states
        held = np.fromiter(self.keys, np.int64, len(self.keys))
        named = np.concatenate([column[stored] for column in columns[: 4 if self.denoiser else 2]])
        for own in held[~np.isin(held, named, kind="sort")].tolist():
            del self.keys[own]
        self._forget_recent()

    def set_denoiser(self, denoiser: Callable[[bytes], bytes] | None) -> None:
        """From now on, and for what is stored, a state is what ``denoiser`` makes of an observation."""
        ring, stored = self.ring, self.ring.n_stored
        self.denoiser, ring.states, ring.next_states = denoiser, ring.observations, ring.next_observations
        self._forget_recent()
        if denoiser is not None:
            both = [ring.observations[:stored], ring.next_observations[:stored]]
            ids, places = np.unique(np.concatenate(both), return_inverse=True)
            states = np.array([self.keep(denoiser(self.keys[own])) for own in ids.tolist()], np.int64)
            ring.states, ring.next_states = np.zeros((2, ring.size), np.int64)
            ring.states[:stored], ring.next_states[:stored] = states[places].reshape(2, stored)
        ring.pairs = Groups(ring.size)
        group_pairs(ring)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Single steps, drawn evenly, in Stable-Baselines3's own form, for its tools and for users' code."""
        if not self.size():
            raise ValueError("cannot sample from an empty replay buffer")
        return self._get_samples(np.random.randint(self.ring.n_stored, size=batch_size), env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        def tensors(ids: np.ndarray) -> Any:
            arrays = self._normalize_obs(self.decode(ids[batch_inds]), env)
            if isinstance(arrays, dict):
                return {name: self.to_torch(array) for name, array in arrays.items()}
            return self.to_torch(arrays)

        ring = self.ring
        samples = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return samples(
            observations=tensors(ring.observations),
            actions=self.to_torch(self.actions_at(batch_inds).reshape(len(batch_inds), -1)),
            next_observations=tensors(ring.next_observations),
            dones=self.to_torch(ring.terminations(batch_inds)[:, None].astype(np.float32)),
            rewards=self.to_torch(self._normalize_reward(ring.rewards[batch_inds, None], env)),
        )

    def decode(self, ids: np.ndarray) -> Any:
        """The observations of these ids, whose axes come first."""
        arrays = self.codec.decode(list(map(self.keys.__getitem__, ids.ravel().tolist())))
        if isinstance(self.obs_shape, dict):
            return {name: arrays[name].reshape(*ids.shape, *shape) for name, shape in self.obs_shape.items()}
        return arrays.reshape(*ids.shape, *self.obs_shape)
