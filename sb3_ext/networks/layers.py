"""Layers, among them those that run every member of an ensemble at once."""

from collections.abc import Sequence
from functools import partial

import torch as th
from torch import nn
from torch.func import functional_call, stack_module_state, vmap

from sb3_ext.networks.tensors import Inputs, copy_of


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


class HurriedLinear(nn.Linear):
    """A second output layer beside the plain one, and whether trials have chosen it."""

    is_chosen: th.Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.register_buffer("is_chosen", th.tensor(False))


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
    """Like modules, one for each member, on a shared input.

    Every parameter and buffer, and the output, gains a leading member axis.

    :param at_once: run them as one computation, which not every module allows
    """

    def __init__(self, members: list[nn.Module], at_once: bool) -> None:
        super().__init__()
        self.stack, self.n_members, self.at_once = copy_of(members[0]), len(members), at_once
        parameters, buffers = stack_module_state(members)
        own = dict(self.stack.named_parameters()) | dict(self.stack.named_buffers())
        stacked = {id(own[name]): nn.Parameter(p, p.requires_grad) for name, p in parameters.items()}
        stacked |= {id(own[name]): tensor for name, tensor in buffers.items()}
        for part in self.stack.modules():  # by identity, so that tied weights stay tied
            for name, tensor in [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]:
                setattr(part, name, stacked[id(tensor)])

    def forward(self, inputs: Inputs) -> th.Tensor:
        state = dict(self.stack.named_parameters()) | dict(self.stack.named_buffers())
        run = partial(functional_call, self.stack, args=(inputs,))
        if self.at_once:
            return vmap(run)(state)
        return th.stack([run({name: t[k] for name, t in state.items()}) for k in range(self.n_members)])
