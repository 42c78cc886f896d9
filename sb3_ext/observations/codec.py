"""Observations as keys: short, exact byte strings that can be shared, compared and looked up."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.observations.identity import frame_digest
from sb3_ext.observations.spaces import category_sizes, is_picture, parts_of

WORD = np.dtype("<u4")
# A short observation gains little from the sparse form, and the dense one decodes faster.
MIN_SPARSE_WORDS = 256
# A stack is held frame by frame if its frames are this large. Repeats are looked for among so many.
MIN_FRAME_BYTES = 2048
MAX_SHARED_FRAMES = 4096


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
        parts = parts_of(space)
        self._names: list[Any] = list(parts)
        self._in_order = [(name, parts[name], is_picture(parts[name])) for name in sorted(parts)]
        self._categories = {  # for each one-hot input, the entry that it is about and its value
            name: (np.arange(len(sizes)).repeat(sizes), np.concatenate(list(map(np.arange, sizes))))
            for name, sizes in category_sizes(space).items()
        }
        self._is_floats = isinstance(space, spaces.Box) and not is_picture(space)
        fields = [("", part.dtype, part.shape) for part in parts.values()]
        self._types = [part.dtype for part in parts.values()]
        self._sizes = [math.prod(part.shape or ()) for part in parts.values()]
        self._padding = bytes(-np.dtype(fields).itemsize % WORD.itemsize)
        self._record = np.dtype([*fields, ("", np.uint8, (len(self._padding),))])
        flat = [("", dtype, (size,)) for dtype, size in zip(self._types, self._sizes, strict=True)]
        self._flat_record = np.dtype([*flat, ("", np.uint8, (len(self._padding),))])
        self.dense_bytes = self._record.itemsize
        self._is_short = self.dense_bytes < MIN_SPARSE_WORDS * WORD.itemsize
        shape = space.shape or ()
        is_stack = share_frames and len(shape) == 3 and shape[0] > 1
        self._frame_bytes = (self.dense_bytes - len(self._padding)) // shape[0] if is_stack else 0
        self._frames: dict[bytes, tuple[bytes, bytes]] = {}

    def encode(self, observations: Any, count: int = -1) -> list[bytes]:
        """One key for each row of a batch, given as an array or a dictionary of arrays.

        :param count: how many rows there must be. A batch of one may lack its first axis
        """
        rows = self.dense_rows(observations, count)
        return rows if self._is_short else list(map(self.shorten, rows))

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
        if count == 1:
            return [b"".join([*map(np.ndarray.tobytes, parts), self._padding])]
        records = np.zeros(len(parts[0]), self._flat_record)
        for i, part in enumerate(parts):
            records[f"f{i}"] = part
        return records.view(f"V{self.dense_bytes}").tolist()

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

    def as_inputs(self, batch: Any, scales_pictures: bool) -> np.ndarray:
        """A row of floats for each observation, with categories one-hot."""
        if self._is_floats:  # the same, sooner
            return np.ascontiguousarray(batch.reshape(len(batch), -1), np.float32)
        pieces = []
        for name, _, has_pixels in self._in_order:
            array = batch if name is None else batch[name]
            rows = array.reshape(len(array), -1)
            if name in self._categories:
                columns, values = self._categories[name]
                rows = rows.take(columns, 1) == values
            pieces.append(np.divide(rows, 255, dtype=np.float32) if has_pixels and scales_pictures else rows)
        return np.ascontiguousarray(pieces[0] if len(pieces) == 1 else np.concatenate(pieces, 1), np.float32)

    def is_as_decoded(self, batch: Any) -> bool:
        """Whether ``batch`` holds only arrays that a trip through keys would not change."""
        for name, part, _ in self._in_order:
            array = batch if name is None else batch[name]
            is_array = isinstance(array, np.ndarray) and array.flags.writeable
            if not (is_array and array.dtype == part.dtype and array.shape[1:] == part.shape):
                return False
        return not self.is_dict or len(batch) == len(self._names)

    def shorten(self, dense: bytes) -> bytes:
        if self._is_short:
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
                self._frames[frame] = frame, frame_digest(frame)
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
