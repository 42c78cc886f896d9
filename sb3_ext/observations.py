"""Observations as keys: short, exact byte strings that can be shared, compared and looked up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import check_for_nested_spaces, is_image_space, preprocess_obs
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.networks import flatten_inputs, to_device

WORD = np.dtype("<u4")
# A short observation gains little from the sparse form, and the dense one decodes faster.
MIN_SPARSE_WORDS = 256
# What Python spends on a byte string and its entry in a dictionary.
KEY_OVERHEAD = 120


def check_observation_space(space: spaces.Space) -> None:
    """Refuse observations that are neither an array nor a flat dictionary of arrays."""
    check_for_nested_spaces(space)
    for name, part in space.items() if isinstance(space, spaces.Dict) else [(None, space)]:
        if not isinstance(part, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            where = "the observation" if name is None else f"the observation's {name!r}"
            remedy = "FlattenObservation" if name is None else "FilterObservation"
            raise ValueError(
                f"{where} is a {type(part).__name__}, not an array; try gymnasium.wrappers.{remedy}"
            )


class ObservationCodec:
    """Turns observations into keys and back, bit for bit.

    A key holds the observation's bytes or, when at most a quarter of its 4-byte words are non-zero,
    their indices and then their values. The length tells the two forms apart.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.is_dict = isinstance(space, spaces.Dict)
        self.is_numbers = isinstance(space, spaces.Box | spaces.MultiBinary) and not is_image_space(space)
        parts = space.spaces if isinstance(space, spaces.Dict) else {None: space}
        self._names: list[Any] = list(parts)
        fields = [("", part.dtype, part.shape) for part in parts.values()]
        self._types = [part.dtype for part in parts.values()]
        self._padding = bytes(-np.dtype(fields).itemsize % WORD.itemsize)
        self._record = np.dtype([*fields, ("", np.uint8, (len(self._padding),))])
        self.dense_bytes = self._record.itemsize

    def encode(self, observations: Any) -> list[bytes]:
        """One key for each row of a batch, given as an array or a dictionary of arrays."""
        if not isinstance(observations, dict):
            rows = np.asarray(observations, self._types[0])
            return [self._shorten(row.tobytes() + self._padding) for row in rows]
        parts = [
            np.asarray(observations[name], dtype)
            for name, dtype in zip(self._names, self._types, strict=True)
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
        records = np.frombuffer(data, self._record)
        parts = {name: np.ascontiguousarray(records[f"f{i}"]) for i, name in enumerate(self._names)}
        return parts.get(None, parts)

    def _shorten(self, dense: bytes) -> bytes:
        if self.dense_bytes < MIN_SPARSE_WORDS * WORD.itemsize:
            return dense
        words = np.frombuffer(dense, WORD)
        indices = np.flatnonzero(words != 0)
        if 4 * len(indices) > len(words):
            return dense
        return indices.astype(WORD).tobytes() + words[indices].tobytes()

    def _lengthen(self, key: bytes) -> bytes:
        if len(key) == self.dense_bytes:
            return key
        indices, values = np.frombuffer(key, WORD).reshape(2, -1)
        words = np.zeros(self.dense_bytes // WORD.itemsize, WORD)
        words[indices] = values
        return words.tobytes()


@dataclass
class ObservationBatch:
    """Observations held as keys, and decoded only if something needs their values."""

    keys: list[bytes]
    codec: ObservationCodec
    device: th.device
    normaliser: VecNormalize | None = None
    normalize_images: bool = True
    _inputs: Any = field(default=None, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.keys)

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
        return flatten_inputs(self.inputs).cpu().numpy()

    def _decoded(self) -> Any:
        arrays = self.codec.decode(self.keys)
        return arrays if self.normaliser is None else self.normaliser.normalize_obs(arrays)

    def with_keys(self, keys: list[bytes]) -> Self:
        """Other observations from the same source."""
        return type(self)(keys, self.codec, self.device, self.normaliser, self.normalize_images)

    def unnormalised(self) -> Self:
        """The same observations, as they were before ``VecNormalize``."""
        return self if self.normaliser is None else replace(self, normaliser=None)


def merge_duplicates(keys: list[Any]) -> tuple[list[Any], np.ndarray]:
    """The distinct keys in the order of their first use, and each given key's place among them."""
    distinct = list(dict.fromkeys(keys))
    places = dict(zip(distinct, range(len(distinct)), strict=True))
    return distinct, np.fromiter(map(places.__getitem__, keys), np.int64, len(keys))


class RowCache:
    """Remembers a fixed function's row for each distinct observation. It starts afresh when full."""

    def __init__(self, compute: Callable[[ObservationBatch], np.ndarray], max_bytes: int = 2**27) -> None:
        self._compute = compute
        self._max_bytes = max_bytes
        self._clear()

    def __call__(self, batch: ObservationBatch) -> np.ndarray:
        if self._bytes > self._max_bytes:
            self._clear()
        if missing := list(filterfalse(self._places.__contains__, batch.keys)):
            self._add(batch.with_keys(list(dict.fromkeys(missing))))
        rows = np.fromiter(map(self._places.__getitem__, batch.keys), np.int64, len(batch))
        return self._table.take(rows, 0)

    def _clear(self) -> None:
        self._places: dict[bytes, int] = {}
        self._table = np.empty(0)
        self._bytes = 0

    def _add(self, batch: ObservationBatch) -> None:
        rows = self._compute(batch)
        start, end = len(self._places), len(self._places) + len(batch)
        if end > len(self._table):
            spare = np.empty((end, *rows.shape[1:]), rows.dtype)
            self._table = np.concatenate([self._table, spare]) if start else spare
        self._table[start:end] = rows
        self._places.update(zip(batch.keys, range(start, end), strict=True))
        self._bytes += rows.nbytes + sum(len(key) + KEY_OVERHEAD for key in batch.keys)
