"""How a Q-network's outputs stand for actions."""

import math
import reprlib
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

# Up to this many combinations of the dimensions' values, each has an output of its own.
MAX_JOINT_ACTIONS = 64
MAX_OUTPUTS = 65_536
# A fine dimension's outputs stand for what is nearest to its low, to its middle and to its high.
N_LEVELS = 3
# Up to this many, each whole number of a ``Box`` is an output.
MAX_WHOLE_NUMBERS = 64


def _fine_dimensions(space: spaces.Box) -> np.ndarray:
    spans = space.high.ravel().astype(float) - space.low.ravel()
    return spans > 0 if space.dtype.kind == "f" else spans >= MAX_WHOLE_NUMBERS


def levels_of(space: spaces.Space, n_levels: int | None) -> list[np.ndarray]:
    """The values that each dimension of an action can take."""
    if isinstance(space, spaces.Box):
        if not space.is_bounded():
            raise ValueError(f"a Box of actions must be bounded, got {space}; give it finite low and high")
        bounds = space.low.ravel().tolist(), space.high.ravel().tolist(), _fine_dimensions(space).tolist()
        grid = [
            np.linspace(low, high, n_levels or (N_LEVELS if is_fine else int(high - low) + 1))
            for low, high, is_fine in zip(*bounds, strict=True)
        ]
        values = [(row if space.dtype.kind == "f" else row.round()).astype(space.dtype) for row in grid]
        return list(map(np.unique, values)) if n_levels else values
    if isinstance(space, spaces.MultiBinary):
        return [np.arange(2)] * math.prod(space.shape)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        _check_outputs(sizes.sum())
        return [start + np.arange(size) for start, size in zip(np.ravel(space.start), sizes, strict=True)]
    raise ValueError(f"actions must be Discrete, MultiDiscrete, MultiBinary or a bounded Box, got {space}")


def rows_of(masks: Any) -> list[np.ndarray]:
    """The innermost rows of an array, or of nested lists and tuples. Their lengths may differ."""
    is_ragged = isinstance(masks, list | tuple) or (getattr(masks, "dtype", None) == np.dtype(object))
    if is_ragged and len(masks) and (isinstance(masks[0], list | tuple) or np.ndim(masks[0])):
        return [row for part in masks for row in rows_of(part)]
    array = np.atleast_1d(masks)
    return [array] if array.ndim == 1 else [row for part in array for row in rows_of(part)]


def _check_outputs(count: int) -> None:
    if count > MAX_OUTPUTS:
        raise ValueError(
            f"these actions need {count:,} outputs of the network, and the limit is {MAX_OUTPUTS:,}"
        )


class ActionLayout:
    """An action is one output of each head, and a position along each head that is fine.

    While the actions are few there is one head, with an output for each. Otherwise each dimension has one,
    and Q is the mean of the chosen outputs (Seyde et al. 2023), unless a ``CoupledHead`` reads them.

    :param n_levels: of each dimension of a ``Box``. With None it is fine: it takes any value
    :ivar heads: where each head's outputs start, and where the last one's end
    :ivar mask_size: how many entries a mask has: one for each value of each dimension
    """

    def __init__(self, space: spaces.Space, n_levels: int | None) -> None:
        self.space, self._levels = space, levels_of(space, n_levels)
        may_be_fine = isinstance(space, spaces.Box) and n_levels is None
        self.has_fine = may_be_fine and bool(_fine_dimensions(space).any())  # type: ignore[arg-type]
        self._sizes = list(map(len, self._levels))
        self._starts = [0, *accumulate(self._sizes)]
        self._values = np.concatenate(self._levels).astype(space.dtype)
        self.mask_size = self._starts[-1]
        _check_outputs(self.mask_size)
        self.is_plain = isinstance(space, spaces.Discrete) and space.start == 0  # outputs are actions
        # For a joint head: each output's place in ``_values``, in each dimension.
        self._joint: np.ndarray | None = None
        is_few = (
            1 < len(self._sizes) <= MAX_JOINT_ACTIONS // 2 and math.prod(self._sizes) <= MAX_JOINT_ACTIONS
        )
        if is_few and not self.has_fine:
            self._joint = np.indices(self._sizes).reshape(len(self._sizes), -1).T + self._starts[:-1]
        self.heads = np.array(self._starts if self._joint is None else [0, len(self._joint)], np.int64)
        self.n_heads, self.n_outputs = len(self.heads) - 1, int(self.heads[-1])
        self.is_fine = _fine_dimensions(space) if self.has_fine else np.zeros(self.n_heads, bool)  # type: ignore[arg-type]
        self._low, self._high = (np.array([row[end] for row in self._levels], float) for end in (0, -1))
        # A dimension that is not fine has evenly spaced values too, so a position serves for it as well.
        self._n_gaps = np.maximum(np.array(self._sizes) - 1.0, 1)
        self._spans = np.where(self._high > self._low, self._high - self._low, 1)

    def actions(self, outputs: np.ndarray, positions: np.ndarray | None = None) -> np.ndarray:
        """From (n, heads) to n actions, as the environment takes them. No ``positions`` means the levels."""
        if self.is_plain:
            return outputs.astype(self._values.dtype).ravel()
        values = self._values[outputs if self._joint is None else self._joint[outputs[:, 0]]]
        if self.has_fine and positions is not None:
            exact = np.minimum(self._low + positions * self._spans, self._high)
            np.copyto(values, exact if values.dtype.kind == "f" else exact.round(), "unsafe", self.is_fine)
        return values.reshape(len(outputs), *self.space.shape or ())

    def checked(self, actions: Any, count: int) -> np.ndarray:
        """A user's ``count`` actions, shaped (count, dimensions)."""
        given = np.asarray(actions)
        if given.size != count * len(self._sizes):
            raise ValueError(
                f"there must be an action of {self.space} for each of {count} observations, "
                f"got shape {given.shape}"
            )
        given = given.reshape(count, -1)
        is_whole = isinstance(self.space, spaces.Box) or (given % 1 == 0).all()
        if not (is_whole and ((self._low <= given) & (given <= self._high)).all()):
            raise ValueError(f"the actions {reprlib.repr(given.tolist())} are not all in {self.space}")
        return given

    def positions(self, actions: Any, count: int) -> np.ndarray:
        """Where ``count`` actions lie, from 0 at each dimension's low to 1 at its high."""
        shares = (np.asarray(actions).reshape(count, len(self._sizes)) - self._low) / self._spans
        return np.minimum(np.maximum(shares, 0), 1)

    def outputs(self, actions: Any, count: int) -> np.ndarray:
        """The reverse, for ``count`` actions. One from a ``Box`` goes to the nearest levels."""
        given = np.asarray(actions).reshape(count, len(self._sizes))
        if self.is_plain:
            return given.astype(np.int64)
        if self.has_fine:
            return (self.positions(given, count) * self._n_gaps + 0.5).astype(np.int64) + self.heads[:-1]
        distances = abs(given.astype(float).repeat(self._sizes, axis=1) - self._values)
        chosen = [distances[:, start:end].argmin(1) for start, end in pairwise(self._starts)]
        if not isinstance(self.space, spaces.Box) and np.count_nonzero(distances == 0) < given.size:
            raise ValueError(f"the actions {given.tolist()} are not all in {self.space}")
        if self._joint is None:
            return np.stack(chosen, axis=1) + self.heads[:-1]
        return np.ravel_multi_index(chosen, self._sizes)[:, None].copy()

    def best_outputs(self, values: th.Tensor) -> th.Tensor:
        """Of each head, in torch, given (n, outputs)."""
        best = [start + values[:, start:end].argmax(1) for start, end in pairwise(self.heads.tolist())]
        return th.stack(best, dim=1)

    def as_actions(self, outputs: th.Tensor, positions: th.Tensor | None = None) -> th.Tensor:
        """``actions``, in torch."""
        places = outputs if self._joint is None else outputs.new_tensor(self._joint)[outputs[:, 0]]
        values = th.as_tensor(self._values, device=outputs.device)[places]
        if self.has_fine and positions is not None:
            low, high = positions.new_tensor(self._low), positions.new_tensor(self._high)
            exact = th.minimum(low + positions * (high - low), high)
            exact = (exact if values.is_floating_point() else exact.round()).to(values.dtype)
            values = th.where(th.as_tensor(self.is_fine, device=outputs.device), exact, values)
        return values.reshape(-1, *self.space.shape or ())

    def legal_outputs(self, allowed: th.Tensor) -> th.Tensor:
        """``legal``, in torch and unchecked, given (n, ``mask_size``) flags."""
        return allowed if self._joint is None else allowed[:, th.as_tensor(self._joint)].all(2)

    def legal(self, masks: Any, count: int, source: str) -> np.ndarray:
        """Which outputs ``count`` masks allow, shaped (count, outputs). An error names their ``source``."""
        allowed = self._allowed(masks, count, source)
        if not self._has_choices(allowed):
            raise ValueError(f"{source} leaves no legal action, in a state that is not terminal")
        return allowed if self._joint is None else np.ascontiguousarray(allowed[:, self._joint].all(2))

    def allows_an_action(self, mask: Any, source: str) -> bool:
        return self._has_choices(self._allowed(mask, 1, source))

    def _has_choices(self, allowed: np.ndarray) -> bool:
        if allowed.size == self._sizes[0]:  # the same, sooner
            return b"\1" in allowed.tobytes()
        return bool(np.logical_or.reduceat(allowed, self._starts[:-1], axis=1).all())

    def _allowed(self, masks: Any, count: int, source: str) -> np.ndarray:
        """Shaped (count, ``mask_size``)."""
        is_flat = type(masks) is np.ndarray and masks.shape == (self.mask_size,) and masks.dtype != object
        flat = masks[None] if is_flat and count == 1 else self._joined(masks, count, source)
        allowed = flat != 0
        if flat.dtype != bool and b"\1" in (flat != allowed).tobytes():  # sooner than any()
            raise ValueError(f"{source} must hold True or 1 for a legal action, and else False or 0")
        return allowed

    def _joined(self, masks: Any, count: int, source: str) -> np.ndarray:
        rows = rows_of(masks)
        lengths = list(map(len, rows))
        if lengths not in ([self.mask_size] * count, self._sizes * count):
            or_rows = f", or a row for each dimension, of {self._sizes}" if self._sizes[1:] else ""
            raise ValueError(
                f"{source} must be a flat mask for {self.space}, with {self.mask_size} entries{or_rows}; "
                f"for {count} observation{'s' * (count > 1)} it has rows of {reprlib.repr(lengths)}"
            )
        return np.concatenate(rows).reshape(count, -1)
