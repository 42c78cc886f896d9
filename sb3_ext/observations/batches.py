"""Batches of stored observations, which are decoded only if something needs their values."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.observations.codec import ObservationCodec
from sb3_ext.observations.identity import id_of
from sb3_ext.observations.inputs import to_device
from sb3_ext.observations.normalising import Normalising
from sb3_ext.observations.rows import Tables
from sb3_ext.observations.spaces import within_bounds

T = TypeVar("T")


@dataclass
class Reader:
    """How keys become a network's inputs.

    :param keys: by id, for the observations that replay holds
    :param passing: those that hindsight made up for the present batch, given as arrays
    :param tables: the sparse rows that have been worked out
    """

    codec: ObservationCodec
    device: th.device
    normaliser: VecNormalize | None = None
    normalize_images: bool = True
    keys: dict[int, bytes] = field(default_factory=dict)
    passing: "ObservationBatch | None" = None
    tables: Tables = field(default_factory=Tables)
    _normalising: Normalising = field(default_factory=Normalising)

    def use_normaliser(self, normaliser: VecNormalize | None) -> None:
        self.normaliser = normaliser
        self.follow_normaliser()

    def follow_normaliser(self) -> None:
        """Tell the tables if a step or a callback has changed how observations are normalised."""
        if self._normalising.has_changed(self.normaliser):
            self.tables.follow(self._normalising.for_kernels(self.normaliser, self.codec.space))

    def of_keys(self, keys: list[bytes]) -> "ObservationBatch":
        batch = ObservationBatch(self)
        batch.keys = keys
        return batch

    def of_ids(self, ids: np.ndarray, arrays: Any = None) -> "ObservationBatch":
        """:param arrays: their values if those are at hand, which saves decoding them"""
        batch = ObservationBatch(self)
        batch.ids, batch.given = ids, arrays
        return batch

    def example(self) -> "ObservationBatch":
        """One observation, as near to zero as its bounds allow."""
        space, zeros = self.codec.space, self.codec.decode([bytes(self.codec.dense_bytes)])
        return self.of_keys(self.codec.encode(within_bounds(zeros, space)))


class _Lazy(Generic[T]):
    """``functools.cached_property``, without the lock that costs a microsecond before Python 3.12."""

    def __init__(self, method: Callable[[Any], T]) -> None:
        self._method, self.__doc__ = method, method.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        value = vars(instance)[self._method.__name__] = self._method(instance)
        return value


class ObservationBatch:
    """Observations held as ids or keys, and decoded only if something needs their values."""

    given: Any = None

    def __init__(self, reader: Reader) -> None:
        self.reader, self.device = reader, reader.device

    def __len__(self) -> int:
        return len(self.ids if "ids" in vars(self) else self.keys)

    @_Lazy
    def keys(self) -> list[bytes]:
        held, passing = self.reader.keys, self.reader.passing
        if self is passing:
            return self.reader.codec.encode(self.given, len(self))
        made_up = {} if passing is None or held.keys() >= {*self.ids.tolist()} else passing.by_id
        return [held[own] if own in held else made_up[own] for own in self.ids.tolist()]

    @_Lazy
    def by_id(self) -> dict[int, bytes]:
        return dict(zip(self.ids.tolist(), self.keys, strict=True))

    @_Lazy
    def ids(self) -> np.ndarray:
        return np.array(list(map(id_of, self.keys)), np.int64)

    @_Lazy
    def inputs(self) -> Any:
        """What networks take: float tensors, with categories one-hot and images in [0, 1]."""
        codec = self.reader.codec
        convert: Any = obs_as_tensor if codec.is_dict else to_device
        return preprocess_obs(convert(self.arrays, self.device), codec.space, self.reader.normalize_images)

    @_Lazy
    def rows(self) -> np.ndarray:
        """The same inputs in NumPy, as ``flatten_inputs`` lays them out."""
        return self.reader.codec.as_inputs(self.arrays, self.reader.normalize_images)

    @property
    def raw_rows(self) -> np.ndarray:
        """The same before ``VecNormalize``."""
        return self.reader.codec.as_inputs(self._raw_arrays(), self.reader.normalize_images)

    @_Lazy
    def arrays(self) -> Any:
        """As the agent's environment would give them."""
        arrays, normaliser = self._raw_arrays(), self.reader.normaliser
        return arrays if normaliser is None else normaliser.normalize_obs(arrays)

    def _raw_arrays(self) -> Any:
        codec = self.reader.codec
        is_usable = self.given is not None and codec.is_as_decoded(self.given)
        return self.given if is_usable else codec.decode(self.keys)

    def subset(self, rows: Any) -> "ObservationBatch":
        """These rows, given as indices or a slice."""
        if self is self.reader.passing:
            return self.reader.of_ids(self.ids[rows], {name: part[rows] for name, part in self.given.items()})
        if "keys" not in vars(self):
            return self.reader.of_ids(self.ids[rows])
        return self.reader.of_keys([self.keys[row] for row in np.arange(len(self))[rows]])

    def unnormalised(self) -> "ObservationBatch":
        """The same observations, as they were before ``VecNormalize``."""
        if self.reader.normaliser is None:
            return self
        reader = self.reader
        return Reader(reader.codec, reader.device, None, reader.normalize_images).of_keys(self.keys)
