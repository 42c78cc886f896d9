"""Feature extractors that suit themselves to the observation space."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, NatureCNN
from torch import nn

from gym_hardexplore.checks import check_integer
from sb3_ext.networks.layers.landmarks import LandmarkConvolution
from sb3_ext.networks.small_cnn import SmallCNN
from sb3_ext.observations.cells import Cells
from sb3_ext.observations.inputs import Inputs, flatten_inputs
from sb3_ext.observations.spaces import (
    NATURE_CNN_SIDE,
    is_picture,
    parts_of,
)

FILTERS, RADIUS = 64, 4
# A sprite fills only part of a block, so a mean is multiplied up to count beside the next layer's bias.
N_BLOCKS, COARSE_GAIN = 14, 3.0
# A grid's filters are told of the other entries only if that takes at most this many weights each.
MAX_CONTEXT_WEIGHTS = 2**14


def suits_nature_cnn(space: Any) -> bool:
    """Whether ``space`` holds the large uint8 images that Stable-Baselines3's own CNN needs."""
    return is_picture(space) and min(space.shape[1:]) >= NATURE_CNN_SIDE


class GridExtractor(BaseFeaturesExtractor):
    """Every input as it is, and then a ``LandmarkConvolution`` of each grid among them.

    The first suits a view that is centred on the agent, and the second a grid that is seen whole.

    :param grids: each one's name, which is None outside a ``Dict``, and the axes of its rows and columns.
        An agent works them out from the space, and from any ``channels_last``
    :param filters: for each grid
    :param radius: in cells, up to which a filter tells how far away a thing is
    :param normalized_image: whether the policy leaves pictures as they are
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        grids: Sequence[tuple[str | None, Sequence[int]]] = (),
        filters: int = FILTERS,
        radius: int = RADIUS,
        channels_last: dict[str, bool] | bool | None = None,
        normalized_image: bool = False,
    ) -> None:
        filters, radius = check_integer("filters", filters, 1, 4096), check_integer("radius", radius, 0, 100)
        parts, n_inputs = parts_of(observation_space), spaces.flatdim(observation_space)
        super().__init__(observation_space, n_inputs + len(grids) * filters)
        names = sorted(parts) if None not in parts else [None]
        entries = dict(
            zip(names, th.arange(n_inputs).split([spaces.flatdim(parts[n]) for n in names]), strict=True)
        )
        self.names, self.n_inputs, self.convolutions = [name for name, _ in grids], n_inputs, nn.ModuleList()
        others = th.cat([th.arange(0), *(entries[name] for name in names if name not in self.names)])
        for name, axes in grids:
            cells = Cells(parts[name], axes, not normalized_image)
            context = others if len(others) * cells.n_kinds <= MAX_CONTEXT_WEIGHTS else others[:0]
            own = entries[name].view(parts[name].shape)
            self.convolutions.append(LandmarkConvolution(cells, own, context, filters, radius))

    def fit(self, inputs: Inputs) -> None:
        for layer, grid in self._with_grids(inputs):
            layer.cells.fit(grid)

    def cell_numbers(self) -> th.Tensor:
        """For each flattened input, from 0 up. One that is in no grid is a cell by itself."""
        numbers = th.arange(self.n_inputs)
        for i, layer in enumerate[Any](self.convolutions):
            cells = layer.cells.first_kinds().cpu() // layer.cells.n_kinds
            numbers[layer.cells.by_pixel(layer.entries[None])[0]] = (i + 1) * self.n_inputs + cells
        return numbers.unique(return_inverse=True)[1]

    def forward(self, scaled: Inputs, inputs: Inputs | None = None) -> th.Tensor:
        """:param inputs: before each was centred by itself, which would undo the sharing of weights"""
        features = flatten_inputs(scaled)
        shared = (
            layer(grid, features) for layer, grid in self._with_grids(scaled if inputs is None else inputs)
        )
        return th.cat([features, *shared], dim=1)

    def _with_grids(self, inputs: Any) -> Iterator[tuple[Any, th.Tensor]]:
        return zip(self.convolutions, (inputs if n is None else inputs[n] for n in self.names), strict=True)


class SmallImageExtractor(BaseFeaturesExtractor):
    """``SmallCNN``, for images that are small or not uint8.

    :param features_dim: if given, a linear layer of this width follows, as in ``NatureCNN``
    :param channels_last: an agent works it out from the space, or asks for it
    :param padding: of both convolutions
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        channels: int = 16,
        features_dim: int | None = None,
        channels_last: bool | None = None,
        padding: int = 1,
    ) -> None:
        cnn = SmallCNN(observation_space.shape or (), channels, channels_last, padding)
        super().__init__(observation_space, features_dim or cnn.out_features)
        if features_dim:
            cnn.layers.extend([nn.Linear(cnn.out_features, features_dim), nn.ReLU()])
        self.cnn = cnn

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.cnn(observations)


class StridedExtractor(BaseFeaturesExtractor):
    """Two 5x5 convolutions of stride 5, as in data-efficient Rainbow (van Hasselt et al. 2019).

    On 84 x 84 frames it does a sixth of ``NatureCNN``'s arithmetic.

    :param features_dim: if given, a linear layer of this width follows, as in ``NatureCNN``
    :param normalized_image: taken, as ``NatureCNN`` takes it, from a policy that does not scale its images
    """

    def __init__(
        self, observation_space: spaces.Space, features_dim: int | None = None, normalized_image: bool = False
    ) -> None:
        shape = observation_space.shape or ()
        cnn = nn.Sequential(
            nn.Conv2d(shape[0], 32, 5, stride=5),
            nn.ReLU(),
            nn.Conv2d(32, 64, 5, stride=5, padding=2),
            nn.ReLU(),
            nn.Flatten(),
        )
        n_outputs = cnn(th.zeros(1, *shape)).shape[1]
        super().__init__(observation_space, features_dim or n_outputs)
        self.cnn = cnn.extend([nn.Linear(n_outputs, features_dim), nn.ReLU()] if features_dim else [])

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.cnn(observations)


class CoarseExtractor(BaseFeaturesExtractor):
    """A large picture's mean in each of about 14 x 14 blocks, over all its channels.

    To a random CNN nearly every frame is new. To this, only one with something in a new place is.
    """

    def __init__(self, observation_space: spaces.Space) -> None:
        channels, *sides = observation_space.shape or ()
        block = max(sides[0] // N_BLOCKS, 1), max(sides[1] // N_BLOCKS, 1)
        super().__init__(observation_space, (sides[0] // block[0]) * (sides[1] // block[1]))
        mean: Any = nn.Conv2d(channels, 1, block, stride=block)  # which, unlike a pooling layer, has a twin
        nn.init.constant_(mean.weight, COARSE_GAIN / mean.weight.numel())
        nn.init.zeros_(mean.bias)
        self.cnn = nn.Sequential(mean, nn.Flatten())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.cnn(observations)


class DictExtractor(BaseFeaturesExtractor):
    """Stable-Baselines3's ``CombinedExtractor``, but uint8 images of any size find a CNN that fits.

    :param channels_last: for each small image, by its name. An agent works it out, or asks for it
    """

    def __init__(
        self,
        observation_space: spaces.Dict,
        cnn_output_dim: int = 256,
        normalized_image: bool = False,
        channels_last: dict[str, bool] | bool | None = None,
    ) -> None:
        parts: list[nn.Module] = []
        size = 0
        for name, space in observation_space.items():
            if not is_image_space(space, normalized_image=normalized_image):
                parts.append(nn.Flatten())
                size += get_flattened_obs_dim(space)
                continue
            cnn: BaseFeaturesExtractor
            if suits_nature_cnn(space):
                cnn = NatureCNN(space, cnn_output_dim)
            else:
                is_last = channels_last.get(name) if isinstance(channels_last, dict) else channels_last
                cnn = SmallImageExtractor(space, channels_last=is_last)
            parts.append(cnn)
            size += cnn.features_dim
        super().__init__(observation_space, size)
        self.names = list(observation_space)
        self.parts = nn.ModuleList(parts)

    def forward(self, observations: dict[str, th.Tensor]) -> th.Tensor:
        return th.cat(
            [part(observations[name]) for name, part in zip(self.names, self.parts, strict=True)], 1
        )


def is_shipped(kind: type) -> bool:
    """Whether it is ours or Stable-Baselines3's. Another may do anything, such as read inputs as ids."""
    return kind.__module__ in (__name__, BaseFeaturesExtractor.__module__)


def pictures_of(extractor: Any) -> dict[str | None, Cells]:
    """By name, those of a ``GridExtractor``'s grids whose cells are tiles of several pixels."""
    if type(extractor) is not GridExtractor:
        return {}
    grids: Any = zip(extractor.names, extractor.convolutions, strict=True)
    return {name: layer.cells for name, layer in grids if layer.cells.least_tile > 1}


def only_flattens(extractor: nn.Module) -> bool:
    if type(extractor) is GridExtractor:
        return not extractor.convolutions
    is_known = type(extractor) in (nn.Flatten, FlattenExtractor, DictExtractor)
    return is_known and all(
        type(part) is nn.Flatten for part in extractor.modules() if not any(part.children())
    )


def image_layers(extractor: Any) -> tuple[nn.Sequential | None, bool]:
    """What a known CNN does to an image, and whether it takes that with its channels last."""
    if type(extractor) is SmallImageExtractor and type(extractor.cnn) is SmallCNN:
        return extractor.cnn.layers, extractor.cnn.channels_last
    if type(extractor) is NatureCNN:
        return nn.Sequential(extractor.cnn, extractor.linear), False
    return extractor.cnn if type(extractor) in (StridedExtractor, CoarseExtractor) else None, False
