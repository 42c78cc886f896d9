"""The CNN that Q-networks and bonuses have for small images."""

from collections.abc import Sequence

import torch as th
from torch import nn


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
