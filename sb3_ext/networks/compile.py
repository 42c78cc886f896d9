"""Walking a Q-network, and putting each layer's twin in its place."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ext.networks.chain import Chain
from sb3_ext.networks.extractors import DictExtractor, GridExtractor, image_layers, only_flattens
from sb3_ext.networks.layers import (
    beside,
    convolution,
    flatten,
    gelu,
    landmarks,
    layer_norm,
    linear,
    recurrence,
    relu,
)
from sb3_ext.networks.layers.twin import Image, Site, Twin
from sb3_ext.networks.q import EnsembleQNetwork
from sb3_ext.observations.rows import FeatureRows, Tables

# A layer's twin, or None if it has an option that its twin lacks. A subclass needs its own row.
TWINS: dict[type, Callable[[Any, Site], Twin | None]] = {
    nn.Linear: linear.twin,
    linear.InputLinear: linear.twin,
    linear.HurriedLinear: linear.twin,
    linear.FanOutLinear: linear.twin,
    linear.StackedLinear: linear.twin,
    nn.ReLU: relu.twin,
    nn.LeakyReLU: relu.twin,
    relu.LeakyReLU: relu.twin,
    nn.GELU: gelu.twin,
    nn.LayerNorm: layer_norm.twin,
    nn.Conv2d: convolution.twin,
    nn.Flatten: flatten.twin,
    recurrence.Recurrence: recurrence.twin,
    landmarks.LandmarkConvolution: landmarks.twin,
}


class Walk:
    """:ivar lacking: the layers so far that have no twin"""

    def __init__(self, site: Site) -> None:
        self.site = replace(site, twins_of=self._inner_twins)
        self.lacking: list[nn.Module] = []

    def twins(self, layers: Iterable[nn.Module]) -> list[Twin]:
        """Those of the next layers."""
        twins: list[Twin] = []
        for layer in layers:
            if type(layer) is nn.Sequential:
                twins += self.twins(layer)
            elif type(layer) in TWINS and (twin := self._twin(layer)):
                if not (twins and twins[-1].absorbs(twin)):
                    twins.append(twin)
                is_first = self.site.is_first and not list(layer.parameters())
                self.site = replace(self.site, is_first=is_first, **twin.changes)
            elif type(layer) not in TWINS or not self.lacking:  # past a gap, the sizes are unknown
                self.lacking.append(layer)
        return twins

    def encode(self, space: Any, scaler: nn.Module, extractor: nn.Module) -> list[Twin]:
        """Start at the observations, and go through ``extractor``."""
        is_flat = only_flattens(extractor)
        names = extractor.names if type(extractor) is DictExtractor else []
        flattener = extractor if is_flat and names != sorted(names) else None  # rows are in order of name
        features = FeatureRows(self.site.tables, scaler, flattener, spaces.flatdim(space))
        self.site = replace(self.site, features=features)
        if is_flat:
            return []
        if type(extractor) is GridExtractor:
            return self.twins(reversed(extractor.convolutions))  # each puts its outputs first
        layers, has_channels_last = image_layers(extractor)
        if layers is None:
            self.lacking.append(extractor)
            return []
        shape = np.roll(space.shape, 1).tolist() if has_channels_last else (1, *space.shape)[-3:]
        n_passing = self.site.width
        self.site = replace(self.site, width=0, image=Image(*shape), has_channels_last=has_channels_last)
        twins = self.twins([layers])
        self.site = replace(self.site, width=self.site.width + n_passing)
        return [beside.twin(twins)] if n_passing and twins else twins

    def _twin(self, layer: nn.Module) -> Twin | None:
        is_single = all(p.dtype == th.float32 and p.is_contiguous() for p in layer.parameters())
        reads_first = not self.site.features or list(layer.parameters())
        return TWINS[type(layer)](layer, self.site) if is_single and reads_first else None

    def _inner_twins(self, layers: Sequence[nn.Module], site: Site) -> list[Twin] | None:
        walk = Walk(site)
        twins = walk.twins(layers)
        if walk.lacking and not self.lacking:
            self.lacking += walk.lacking
        return None if walk.lacking else twins


def compile_network(network: EnsembleQNetwork, start: Site) -> Chain:
    """The kernels' version of ``network.estimates``, without its prior. It shares the network's weights."""
    walk = Walk(start)
    trunk, branches = _twins(network, walk)
    if walk.lacking:
        raise ValueError(f"{type(walk.lacking[0]).__name__} has no compiled twin")
    chain = Chain(trunk, branches, splits=network.n_members > 1)
    chain.core = next((place for place, twin in enumerate(trunk) if twin.forward is recurrence.forward), -1)
    if network.head is not None:
        chain.has_head, chain.head = True, network.head.twin(start)
    return chain


def layers_without_twins(network: EnsembleQNetwork) -> list[nn.Module]:
    """What keeps a network on the CPU from being compiled. Asking compiles nothing."""
    _twins(network, walk := Walk(Site(Tables())))
    return walk.lacking + ([] if network.prior is None else layers_without_twins(network.prior))


def _twins(network: EnsembleQNetwork, walk: Walk) -> tuple[list[Twin], list[list[Twin]]]:
    """The trunk's, and each branch's."""
    walk.site = replace(walk.site, width=network.memory_size)
    trunk = walk.encode(network.observation_space, network.scaler, network.features_extractor)
    trunk += walk.twins([] if network.core is None else [network.core])
    mlp: Any = network.q_net
    if type(mlp) is not nn.Sequential or (network.hurried is not None and not network.shares_trunk()):
        walk.lacking.append(mlp)
        return trunk, []
    if network.n_members > 1:
        shared, own = mlp[:1], [mlp[1:]] * network.n_members
    elif network.hurried is not None:
        shared, own = mlp[:-1], [mlp[-1], network.hurried]
    else:
        shared, own = mlp, [nn.Sequential()]
    trunk += walk.twins([shared])
    fork, branches = walk.site, []
    for k, layers in enumerate(own):
        if network.n_members > 1:
            walk.site = replace(fork, member=k, width=fork.width // network.n_members)
        else:
            walk.site = fork
        branches.append(walk.twins([layers]))
    return trunk, branches
