"""Observations as keys: short, exact byte strings that can be shared, compared and looked up."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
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
        return list(map(self.shorten, self.dense_rows(observations, count)))

    def dense_rows(self, observations: Any, count: int = -1) -> list[bytes]:
        """The same rows before ``shorten``."""
        if not self.is_dict:
            array = np.asarray(observations, self._types[0])
            if count == 1 and array.size == self._sizes[0]:  # the same, sooner
                return [array.tobytes() + self._padding]
            return [row.tobytes() + self._padding for row in array.reshape(count, self._sizes[0])]
        parts = [
            np.asarray(observations[name], dtype).reshape(count, size)
            for name, dtype, size in zip(self._names, self._types, self._sizes, strict=True)
        ]
        return [b"".join(part.tobytes() for part in row) + self._padding for row in zip(*parts, strict=True)]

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

    def shorten(self, dense: bytes) -> bytes:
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


def within_bounds(observations: Any, space: Any) -> Any:
    """A batch with each ``Box`` clipped to its bounds."""
    if isinstance(space, spaces.Dict):
        return {name: within_bounds(observations[name], part) for name, part in space.items()}
    return observations.clip(space.low, space.high) if isinstance(space, spaces.Box) else observations


def id_of(key: bytes) -> int:
    """64 bits that stand for an observation, and are the same in every process."""
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), signed=True)


@dataclass
class Reader:
    """How keys become a network's inputs.

    :param keys: by id, for the observations that replay holds
    :param passing: the same, for those that hindsight made up for the present batch
    :param tables: the sparse rows that have been worked out (see ``RowMaker``)
    """

    codec: ObservationCodec
    device: th.device
    normaliser: VecNormalize | None = None
    normalize_images: bool = True
    keys: dict[int, bytes] = field(default_factory=dict)
    passing: dict[int, bytes] = field(default_factory=dict)
    tables: dict[int, Any] = field(default_factory=dict)

    def of_keys(self, keys: list[bytes]) -> "ObservationBatch":
        batch = ObservationBatch(self)
        batch.keys = keys
        return batch

    def of_ids(self, ids: np.ndarray) -> "ObservationBatch":
        batch = ObservationBatch(self)
        batch.ids = ids
        return batch

    def example(self) -> "ObservationBatch":
        """One observation, as near to zero as its bounds allow."""
        space, zeros = self.codec.space, self.codec.decode([bytes(self.codec.dense_bytes)])
        return self.of_keys(self.codec.encode(within_bounds(zeros, space)))


class ObservationBatch:
    """Observations held as ids or keys, and decoded only if something needs their values."""

    sparse: tuple[Any, Any] = None, None  # see RowMaker

    def __init__(self, reader: Reader) -> None:
        self.reader, self.device = reader, reader.device

    def __len__(self) -> int:
        return len(self.ids if "ids" in vars(self) else self.keys)

    @cached_property
    def keys(self) -> list[bytes]:
        held, passing = self.reader.keys, self.reader.passing
        return [held[own] if own in held else passing[own] for own in self.ids.tolist()]

    @cached_property
    def ids(self) -> np.ndarray:
        return np.array(list(map(id_of, self.keys)), np.int64)

    @cached_property
    def inputs(self) -> Any:
        """What networks take: float tensors, with categories one-hot and images in [0, 1]."""
        codec = self.reader.codec
        convert: Any = obs_as_tensor if codec.is_dict else to_device
        return preprocess_obs(
            convert(self._decoded(), self.device), codec.space, self.reader.normalize_images
        )

    @property
    def rows(self) -> np.ndarray:
        """The same inputs in NumPy, each flattened to one row."""
        codec = self.reader.codec
        if codec.is_numbers:
            return self._decoded().reshape(len(self.keys), -1).astype(np.float32, copy=False)
        if isinstance(codec.space, spaces.Discrete):
            return (self._decoded().reshape(-1, 1) == np.arange(codec.space.n)).astype(np.float32)
        return flatten_inputs(self.inputs).cpu().numpy()

    def _decoded(self) -> Any:
        arrays, normaliser = self.reader.codec.decode(self.keys), self.reader.normaliser
        return arrays if normaliser is None else normaliser.normalize_obs(arrays)

    def subset(self, rows: Any) -> "ObservationBatch":
        """These rows, given as indices or a slice."""
        if "keys" not in vars(self):
            return self.reader.of_ids(self.ids[rows])
        return self.reader.of_keys([self.keys[row] for row in np.arange(len(self))[rows]])

    def unnormalised(self) -> "ObservationBatch":
        """The same observations, as they were before ``VecNormalize``."""
        if self.reader.normaliser is None:
            return self
        return replace(self.reader, normaliser=None, tables={}).of_keys(self.keys)
