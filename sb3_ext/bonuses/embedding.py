"""The network that turns an observation into a short vector, for the bonuses that need one."""

from collections.abc import Sequence

import torch as th
from gymnasium import spaces
from torch import nn

from gym_hardexplore.checks import check_flag, check_integer
from sb3_ext.networks.small_cnn import SmallCNN
from sb3_ext.observations.scaling import RunningMoments

INPUT_CLIP = 5.0


def standardised(rows: th.Tensor, moments: RunningMoments, focus: th.Tensor) -> th.Tensor:
    """Entry by entry, clipped, and then weighted."""
    return ((rows - moments.mean) / moments.std).clamp(-INPUT_CLIP, INPUT_CLIP) * focus


def mlp(n_inputs: int, widths: Sequence[int]) -> list[nn.Module]:
    """Linear layers of these widths, with ReLUs between them."""
    layers: list[nn.Module] = []
    for width in widths:
        layers += [nn.Linear(n_inputs, width), nn.ReLU()]
        n_inputs = width
    return layers[:-1]


def embedding_network(
    space: spaces.Space,
    net_arch: Sequence[int],
    embedding_size: int,
    convolutional: bool,
    channels_last: bool | None,
    padding: int = 1,
) -> nn.Sequential:
    """From flattened observations to (batch, ``embedding_size``)."""
    widths = [check_integer("net_arch", width, 1) for width in net_arch]
    widths.append(check_integer("embedding_size", embedding_size, 1))
    if not check_flag("convolutional", convolutional):
        return nn.Sequential(*mlp(spaces.flatdim(space), widths))
    cnn = SmallCNN(space.shape or (), channels_last=channels_last, padding=padding)
    return nn.Sequential(nn.Unflatten(1, space.shape or ()), cnn, *mlp(cnn.out_features, widths))
