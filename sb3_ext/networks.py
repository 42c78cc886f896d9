"""Layers and normalisers, in plain torch."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.func import functional_call, stack_module_state, vmap

CPU = th.device("cpu")
# torch has no public way to ask whether a module, a parameter or an optimiser has hooks.
_HOOKS = (
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    *("_post_accumulate_grad_hooks", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
)

Inputs = th.Tensor | dict[str, th.Tensor]
"""A batch as networks take it: float tensors, with categories one-hot and images in [0, 1]."""


def has_hooks(part: Any) -> bool:
    return any(getattr(part, name, None) for name in _HOOKS)


def to_device(array: np.ndarray, device: th.device) -> th.Tensor:
    tensor = th.from_numpy(array)
    return tensor if device == CPU else tensor.to(device)


def flatten_inputs(inputs: Inputs) -> th.Tensor:
    """One row for each observation, a dictionary's parts side by side in the order of their names."""
    if isinstance(inputs, dict):
        return th.cat([inputs[name].flatten(1) for name in sorted(inputs)], dim=1)
    return inputs.flatten(1)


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


class DictScaler(nn.Module):
    """An ``InputScaler`` for each part of a dictionary."""

    def __init__(self, widths: dict[str, th.Tensor], size: float) -> None:
        super().__init__()
        self.names = list(widths)
        self.parts: Any = nn.ModuleList(InputScaler(part, size) for part in widths.values())

    def fit(self, inputs: dict[str, th.Tensor]) -> None:
        for name, part in zip(self.names, self.parts, strict=True):
            part.fit(inputs[name])

    def forward(self, inputs: dict[str, th.Tensor]) -> dict[str, th.Tensor]:
        return {name: part(inputs[name]) for name, part in zip(self.names, self.parts, strict=True)}


def scaler_for(space: spaces.Space, size: float | None) -> Any:
    """The scaler of these observations. Without a ``size`` it leaves them as they are."""

    def widths(part: Any) -> th.Tensor:
        if isinstance(part, spaces.Box):
            return th.tensor(part.high).float() - th.tensor(part.low).float()
        return th.ones(part.shape if isinstance(part, spaces.MultiBinary) else spaces.flatdim(part))

    if size is None:
        return nn.Identity()
    if isinstance(space, spaces.Dict):
        return DictScaler({name: widths(part) for name, part in space.items()}, size)
    return InputScaler(widths(space), size)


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


class LeakyReLU(nn.LeakyReLU):
    """Steep enough below zero that an input which has switched off every unit still learns quickly."""

    def __init__(self) -> None:
        super().__init__(0.2)


class SmallCNN(nn.Module):
    """Two 3x3 convolutions of stride 2, flattened. It takes images of any size, even without channels.

    :param channels_last: None is whether the last axis is the shortest
    """

    def __init__(
        self, shape: Sequence[int], channels: int = 16, channels_last: bool | None = None, padding: int = 1
    ) -> None:
        super().__init__()
        if len(shape) not in (2, 3):
            raise ValueError(f'a CNN needs images, got observations of shape {shape}; use "MlpPolicy"')
        is_shortest = len(shape) == 3 and shape[2] < min(shape[:2])
        self.channels_last = is_shortest if channels_last is None else channels_last
        example = self._channels_first(th.zeros(1, *shape))
        self.layers = nn.Sequential(
            nn.Conv2d(example.shape[1], channels, 3, stride=2, padding=padding),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, stride=2, padding=padding),
            nn.ReLU(),
            nn.Flatten(),
        )
        self.out_features: int = self.layers(example).shape[1]

    def forward(self, images: th.Tensor) -> th.Tensor:
        return self.layers(self._channels_first(images))

    def _channels_first(self, images: th.Tensor) -> th.Tensor:
        if images.dim() == 3:
            return images.unsqueeze(1)
        return images.permute(0, 3, 1, 2) if self.channels_last else images


def _like_linear(shape: tuple[int, ...], fan_in: int) -> nn.Parameter:
    """Drawn as ``nn.Linear`` draws its weights and biases."""
    return nn.Parameter(th.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))


class InputLinear(nn.Module):
    """``nn.Linear`` with its weight shaped (in, out), so that what one input touches lies side by side."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = _like_linear((in_features, out_features), in_features)
        self.bias = _like_linear((out_features,), in_features)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return nn.functional.linear(inputs, self.weight.T, self.bias)


class FanOutLinear(nn.Module):
    """A linear layer for each member, on one shared input: (batch, in) to (members, batch, out).

    The weight is (in, members, out), for the reason that ``InputLinear`` gives.
    """

    def __init__(self, n_members: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = _like_linear((in_features, n_members, out_features), in_features)
        self.bias = _like_linear((n_members, 1, out_features), in_features)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        outputs = (inputs @ self.weight.flatten(1)).unflatten(1, self.weight.shape[1:])
        return outputs.transpose(0, 1) + self.bias


class StackedLinear(nn.Module):
    """A linear layer for each member: (members, batch, in) to (members, batch, out)."""

    def __init__(self, n_members: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = _like_linear((n_members, out_features, in_features), in_features)
        self.bias = _like_linear((n_members, 1, out_features), in_features)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return th.baddbmm(self.bias, inputs, self.weight.mT)


class StackedModule(nn.Module):
    """Like modules, one for each member, run as one computation on a shared input.

    Every parameter and buffer, and the output, gains a leading member axis.
    """

    def __init__(self, members: list[nn.Module]) -> None:
        super().__init__()
        self.stack = copy.deepcopy(members[0])
        parameters, buffers = stack_module_state(members)
        for name, tensor in (parameters | buffers).items():
            owner, _, attribute = name.rpartition(".")
            value = nn.Parameter(tensor, tensor.requires_grad) if name in parameters else tensor
            setattr(self.stack.get_submodule(owner), attribute, value)

    def forward(self, inputs: Inputs) -> th.Tensor:
        state = dict(self.stack.named_parameters()) | dict(self.stack.named_buffers())
        return vmap(lambda own: functional_call(self.stack, own, (inputs,)), randomness="different")(state)
