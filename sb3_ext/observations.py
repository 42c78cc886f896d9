"""Observations as keys: short, exact byte strings that can be shared, compared and looked up."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.networks.tensors import flatten_inputs, to_device

WORD = np.dtype("<u4")
# A short observation gains little from the sparse form, and the dense one decodes faster.
MIN_SPARSE_WORDS = 256
# What Python spends on a byte string and its entry in a dictionary.
KEY_OVERHEAD = 120
# A stack is held frame by frame if its frames are this large. Repeats are looked for among so many.
MIN_FRAME_BYTES = 2048
MAX_SHARED_FRAMES = 4096
_FLATTENED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.Dict, spaces.Tuple)


def check_observation_space(space: spaces.Space) -> None:
    """Refuse observations that Stable-Baselines3 cannot turn into a network's inputs."""
    parts = space.items() if isinstance(space, spaces.Dict) else [(None, space)]
    if not parts:
        raise ValueError("the observation is an empty Dict")
    for name, part in parts:
        if fault := _fault_of(part):
            where = "the observation" if name is None else f"the observation's {name!r}"
            is_lost = name is not None and not isinstance(part, _FLATTENED)
            remedy = "FilterObservation" if is_lost else "FlattenObservation"
            raise ValueError(f"{where} is {fault}; try gymnasium.wrappers.{remedy}")


def _fault_of(space: spaces.Space) -> str:
    kind = type(space).__name__
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return f"a {kind}, not an array"
    if np.any(getattr(space, "start", 0)):
        return f"a {kind} that is not numbered from 0"
    if isinstance(space, spaces.MultiDiscrete) and len(space.shape) != 1:
        return f"a {kind} with {len(space.shape)} axes, not one"
    if isinstance(space, spaces.Box) and not (space.shape and all(space.shape)):
        return f"a {kind} of shape {space.shape}"
    return ""


class StackKey(bytes):
    """The key of a stack of frames: their digests. It shares the frames themselves with its neighbours."""

    frames: tuple[bytes, ...]


def stored_size(key: bytes) -> int:
    """What each key like this adds to a buffer. A stack that repeats a frame is taken to be a film."""
    if not isinstance(key, StackKey):
        return len(key)
    return len(key.frames[0]) * (len(key.frames) if len(set(key.frames)) == len(key.frames) else 1)


class ObservationCodec:
    """Turns observations into keys and back, bit for bit.

    A key holds the observation's bytes or, when at most a quarter of its 4-byte words are non-zero,
    their indices and then their values. The length tells the two forms apart.

    :param share_frames: give each large, dense image with its channels first a ``StackKey``
    """

    def __init__(self, space: spaces.Space, share_frames: bool = False) -> None:
        self.space = space
        self.is_dict = isinstance(space, spaces.Dict)
        self.is_numbers = isinstance(space, spaces.Box | spaces.MultiBinary) and not is_image_space(space)
        parts = space.spaces if isinstance(space, spaces.Dict) else {None: space}
        self._names: list[Any] = list(parts)
        fields = [("", part.dtype, part.shape) for part in parts.values()]
        self._types = [part.dtype for part in parts.values()]
        self._sizes = [math.prod(part.shape or ()) for part in parts.values()]
        self._padding = bytes(-np.dtype(fields).itemsize % WORD.itemsize)
        self._record = np.dtype([*fields, ("", np.uint8, (len(self._padding),))])
        self.dense_bytes = self._record.itemsize
        shape = space.shape or ()
        is_stack = share_frames and len(shape) == 3 and shape[0] > 1
        self._frame_bytes = (self.dense_bytes - len(self._padding)) // shape[0] if is_stack else 0
        self._frames: dict[bytes, tuple[bytes, bytes]] = {}

    def encode(self, observations: Any, count: int = -1) -> list[bytes]:
        """One key for each row of a batch, given as an array or a dictionary of arrays.

        :param count: how many rows there must be. A batch of one may lack its first axis
        """
        if not self.is_dict:
            rows = np.asarray(observations, self._types[0]).reshape(count, self._sizes[0])
            return [self._shorten(row.tobytes() + self._padding) for row in rows]
        parts = [
            np.asarray(observations[name], dtype).reshape(count, size)
            for name, dtype, size in zip(self._names, self._types, self._sizes, strict=True)
        ]
        return [
            self._shorten(b"".join(part.tobytes() for part in row) + self._padding)
            for row in zip(*parts, strict=True)
        ]

    def decode(self, keys: Sequence[bytes]) -> Any:
        """The batch that ``keys`` stand for, in fresh arrays."""
        data = bytearray().join(keys)
        if len(data) < len(keys) * self.dense_bytes:
            data = bytearray().join(map(self._lengthen, keys))
        if not (self.is_dict or self._padding):  # the same, sooner
            return np.frombuffer(data, self._types[0]).reshape(len(keys), *self.space.shape or ())
        records = np.frombuffer(data, self._record)
        # Always copied: a field of a single record counts as contiguous, whatever its strides.
        parts = {name: records[f"f{i}"].copy() for i, name in enumerate(self._names)}
        return parts.get(None, parts)

    def _shorten(self, dense: bytes) -> bytes:
        if self.dense_bytes < MIN_SPARSE_WORDS * WORD.itemsize:
            return dense
        words = np.frombuffer(dense, WORD)
        if 4 * np.count_nonzero(words) > len(words):
            return self._by_frame(dense) if self._frame_bytes >= MIN_FRAME_BYTES else dense
        indices = np.flatnonzero(words != 0)
        return indices.astype(WORD).tobytes() + words[indices].tobytes()

    def _by_frame(self, dense: bytes) -> StackKey:
        if len(self._frames) > MAX_SHARED_FRAMES:
            self._frames.clear()
        known = []
        for start in range(0, len(dense) - len(self._padding), self._frame_bytes):
            frame = dense[start : start + self._frame_bytes]
            if frame not in self._frames:
                self._frames[frame] = frame, hashlib.sha256(frame).digest()[:16]
            known.append(self._frames[frame])
        frames, digests = zip(*known, strict=True)
        key = StackKey(b"".join(digests))
        key.frames = frames
        return key

    def _lengthen(self, key: bytes) -> bytes:
        if isinstance(key, StackKey):
            return b"".join((*key.frames, self._padding))
        if len(key) == self.dense_bytes:
            return key
        indices, values = np.frombuffer(key, WORD).reshape(2, -1)
        words = np.zeros(self.dense_bytes // WORD.itemsize, WORD)
        words[indices] = values
        return words.tobytes()


class ObservationBatch:
    """Observations held as keys, and decoded only if something needs their values."""

    sparse: tuple[Any, Any] = None, None  # see RowTable
    _inputs: Any = None

    def __init__(
        self,
        keys: list[bytes],
        codec: ObservationCodec,
        device: th.device,
        normaliser: VecNormalize | None = None,
        normalize_images: bool = True,
    ) -> None:
        self.keys, self.codec, self.device = keys, codec, device
        self.normaliser, self.normalize_images = normaliser, normalize_images

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def hashes(self) -> np.ndarray:
        """Of the keys. They have 64 bits, so they can stand for the keys within one process."""
        return np.array(list(map(hash, self.keys)), np.int64)

    @property
    def cacheable(self) -> bool:
        """Whether a key always means the same input. Under ``VecNormalize`` it does not."""
        return self.normaliser is None

    @property
    def inputs(self) -> Any:
        """What networks take: float tensors, with categories one-hot and images in [0, 1]."""
        if self._inputs is None:
            arrays = self._decoded()
            convert: Any = obs_as_tensor if self.codec.is_dict else to_device
            tensors = convert(arrays, self.device)
            self._inputs = preprocess_obs(tensors, self.codec.space, self.normalize_images)
        return self._inputs

    @property
    def rows(self) -> np.ndarray:
        """The same inputs in NumPy, each flattened to one row."""
        if self.codec.is_numbers:
            return self._decoded().reshape(len(self.keys), -1).astype(np.float32, copy=False)
        if isinstance(space := self.codec.space, spaces.Discrete):
            return (self._decoded().reshape(-1, 1) == np.arange(space.n)).astype(np.float32)
        return flatten_inputs(self.inputs).cpu().numpy()

    def _decoded(self) -> Any:
        arrays = self.codec.decode(self.keys)
        return arrays if self.normaliser is None else self.normaliser.normalize_obs(arrays)

    def with_keys(self, keys: list[bytes]) -> "ObservationBatch":
        """Other observations from the same source."""
        return ObservationBatch(keys, self.codec, self.device, self.normaliser, self.normalize_images)

    def subset(self, rows: np.ndarray) -> "ObservationBatch":
        """These rows, with what has been worked out for them."""
        subset = self.with_keys(list(map(self.keys.__getitem__, rows.tolist())))
        identity, sparse = self.sparse
        if sparse is not None:
            subset.sparse = identity, (sparse[0].take(rows, 0), *sparse[1:])
        return subset

    def unnormalised(self) -> "ObservationBatch":
        """The same observations, as they were before ``VecNormalize``."""
        if self.normaliser is None:
            return self
        return ObservationBatch(self.keys, self.codec, self.device, None, self.normalize_images)


class HashedBatch(ObservationBatch):
    """A batch whose hashes are known already."""

    hashes: Any = None
