"""Normalisers of a network's inputs and of a bonus's outputs."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ext.observations.spaces import parts_of


class InputScaler(nn.Module):
    """Centres inputs on their median, and scales them to a root mean square of ``size``.

    Without it, the one pixel that moves is drowned by all those that never do. The median, unlike
    the mean, leaves a still background at exactly zero, so sparse changes stay sparse. The entries
    of a vector may have different units, so each is first divided by its range; an image's share one.
    It does nothing until ``fit`` is called.

    :param widths: how far each entry can possibly range, shaped like one input; infinite if unknown
    """

    centre: th.Tensor
    scale: th.Tensor

    def __init__(self, widths: th.Tensor, size: float) -> None:
        super().__init__()
        self.size = size
        # Random play covers little of a hard task, so a narrow range counts only if the bounds agree.
        self.least_ranges = (widths / 4).clamp(max=1)
        self.register_buffer("centre", th.zeros_like(widths))
        self.register_buffer("scale", th.ones_like(widths))

    def fit(self, inputs: th.Tensor) -> th.Tensor | None:
        """Returns what each entry, or every entry, is divided by before the common scale."""
        if self.centre.any() or (self.scale != 1).any():
            return None  # loaded with another model's weights, which make sense only on this scale
        self.centre.copy_(inputs.median(dim=0).values)
        ranges = inputs.amax(dim=0) - inputs.amin(dim=0)
        widest = ranges.max()
        if widest == 0:
            return th.ones_like(widest)
        units = widest
        if inputs.dim() == 2:
            # An entry that has not moved yet may move as far as the others later.
            least = self.least_ranges.to(ranges.device).minimum(4 * widest)  # all may be in tiny units
            units = th.where(ranges > 0, ranges, widest).maximum(least)
        spread = ((inputs - self.centre) / units).square().mean().sqrt()
        # One rare flag among still inputs must not be blown up without limit.
        floor = 0.25 / self.centre.numel() ** 0.5
        self.scale.copy_(self.size / (units * spread.clamp(min=floor)))
        return units

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return (inputs - self.centre) * self.scale


class TileScaler(InputScaler):
    """For a small picture. A pixel becomes its difference from the first of its tile, unless it is that one.

    Nothing is lost, and a tile of one colour then costs and weighs what one cell of a grid does.
    """

    firsts: th.Tensor

    def __init__(self, widths: th.Tensor, size: float) -> None:
        super().__init__(widths, size)
        self.register_buffer("firsts", th.arange(widths.numel()))

    def use_tiles(self, firsts: th.Tensor) -> None:
        """:param firsts: for each flattened entry, that of its channel in its tile's first pixel"""
        self.firsts.copy_(firsts)

    def fit(self, inputs: th.Tensor) -> th.Tensor | None:
        if super().fit(self._differences(inputs)) is not None:
            self.scale.mul_((len(self.firsts.unique()) / len(self.firsts)) ** 0.5)
        return None  # so that its scale is never mended

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return super().forward(self._differences(inputs))

    def _differences(self, inputs: th.Tensor) -> th.Tensor:
        flat, is_other = inputs.flatten(1), self.firsts != th.arange(len(self.firsts), device=inputs.device)
        return (flat - flat[:, self.firsts] * is_other).view(inputs.shape)


class DictScaler(nn.Module):
    """An ``InputScaler`` for each part of a dictionary."""

    def __init__(self, parts: dict[str, InputScaler]) -> None:
        super().__init__()
        self.names = list(parts)
        self.parts: Any = nn.ModuleList(parts.values())

    def fit(self, inputs: dict[str, th.Tensor]) -> None:
        for name, part in zip(self.names, self.parts, strict=True):
            part.fit(inputs[name])

    def forward(self, inputs: dict[str, th.Tensor]) -> dict[str, th.Tensor]:
        return {name: part(inputs[name]) for name, part in zip(self.names, self.parts, strict=True)}


def scaler_for(space: spaces.Space, size: float | None, tiled: Collection[str | None] = ()) -> Any:
    """The scaler of these observations. Without a ``size`` it leaves them as they are.

    :param tiled: the names of those that get a ``TileScaler``
    """

    def widths(part: Any) -> th.Tensor:
        if isinstance(part, spaces.Box):
            return th.tensor(part.high).float() - th.tensor(part.low).float()
        return th.ones(part.shape if isinstance(part, spaces.MultiBinary) else spaces.flatdim(part))

    if size is None:
        return nn.Identity()
    kinds = {name: TileScaler if name in tiled else InputScaler for name in parts_of(space)}
    parts = {name: kinds[name](widths(part), size) for name, part in parts_of(space).items()}
    return parts[None] if None in parts else DictScaler(parts)


def scalers_of(scaler: nn.Module) -> dict[Any, Any]:
    """Its parts by their names, or else itself under None."""
    is_dict = isinstance(scaler, DictScaler)
    return dict(zip(scaler.names, scaler.parts, strict=True)) if is_dict else {None: scaler}  # type: ignore[arg-type]


def begins_with_scaler(network: nn.Module) -> bool:
    return isinstance(network, nn.Sequential) and isinstance(network[0], InputScaler | DictScaler)


def weigh_inputs(network: Any, factors: th.Tensor) -> None:
    """Multiply what a network's first module, its scaler, gives. The factors are as ``flatten_inputs``'s."""
    scales = [part.scale for _, part in sorted(scalers_of(network[0]).items())]
    for scale, own in zip(scales, factors.split([each.numel() for each in scales]), strict=True):
        scale.mul_(own.view_as(scale))


class FlatScaler:
    """A scaler's twin, for inputs that ``flatten_inputs`` has laid out: (differences - centre) scale."""

    def __init__(self, scaler: nn.Module, width: int) -> None:
        self.centre, self.scale = np.zeros(width, np.float32), np.ones(width, np.float32)
        firsts, start = np.arange(width), 0
        for _, part in [] if isinstance(scaler, nn.Identity) else sorted(scalers_of(scaler).items()):
            own = slice(start, start + part.centre.numel())
            self.centre[own], self.scale[own] = (
                t.numpy(force=True).ravel() for t in (part.centre, part.scale)
            )
            if isinstance(part, TileScaler):
                firsts[own] = start + part.firsts.numpy(force=True)
            start = own.stop
        self._is_other = (firsts != np.arange(width)).astype(np.float32)
        self._firsts, self.has_tiles = firsts, bool(self._is_other.any())

    def differences(self, rows: np.ndarray) -> np.ndarray:
        return rows - rows.take(self._firsts, 1) * self._is_other if self.has_tiles else rows

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return (self.differences(rows) - self.centre) * self.scale


class RunningMoments(nn.Module):
    """The mean and variance of every row seen so far, however the rows were split into batches."""

    count: th.Tensor
    mean: th.Tensor
    variance: th.Tensor

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("count", th.tensor(0))
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("variance", th.ones(shape))

    def update(self, rows: th.Tensor) -> None:
        self.count += len(rows)
        share = len(rows) / int(self.count)
        mean = rows.mean(dim=0)
        shift = mean - self.mean
        self.variance.lerp_((rows - mean).square().mean(dim=0), share)
        self.variance.addcmul_(shift, shift, value=share * (1 - share))
        self.mean.add_(shift, alpha=share)

    @property
    def std(self) -> th.Tensor:
        return (self.variance + 1e-12).sqrt()

    def divide(self, values: th.Tensor) -> th.Tensor:
        """``values`` over the standard deviation, or as they are while all rows so far have been alike."""
        return values / th.where(self.variance > (1e-3 * self.mean) ** 2, self.std, 1.0)

    def normalise(self, rows: th.Tensor) -> th.Tensor:
        """``update``, then ``divide``."""
        self.update(rows)
        return self.divide(rows)
