"""The fast gradient features, against torch.func and against one backward pass for each pair."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from sb3_ext.bonuses.approx import gradients
from sb3_ext.bonuses.approx.gradients import GradientFeatures, autodiff_gradients
from sb3_ext.networks.layers.linear import InputLinear
from sb3_ext.networks.small_cnn import SmallCNN

ACTIONS = np.array([0, 2, 1, 1, 0, 2])


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.out = nn.Linear(5, 5), nn.Linear(5, 3)

    def forward(self, x):
        return self.out(self.shared(self.shared(x).tanh()).tanh())


class OwnWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.out = nn.Parameter(th.tensor(0.7)), nn.Linear(5, 3)

    def forward(self, x):
        return self.out((self.gain * x).sin())


def convolutions(**settings):
    return nn.Sequential(nn.Conv2d(2, 4, 3, **settings), nn.Tanh(), nn.Flatten(), nn.LazyLinear(3))


def as_agents_have(first=nn.Linear, hook=None):
    layers = first(5, 7), nn.ReLU(), nn.Linear(7, 6), nn.ReLU(), nn.Linear(6, 3, bias=False)
    if hook:
        layers[1].register_forward_hook(hook)
    return nn.Sequential(nn.Tanh(), nn.Flatten(), *layers)


NETWORKS = {
    "agent's": (as_agents_have, (5,)),
    "agent's, by input": (lambda: as_agents_have(InputLinear), (5,)),
    "agent's, hooked": (lambda: as_agents_have(hook=lambda layer, given, output: 2 * output), (5,)),
    "mlp": (lambda: nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3)), (5,)),
    "no bias": (lambda: nn.Sequential(nn.Linear(5, 7, bias=False), nn.Tanh(), nn.Linear(7, 3)), (5,)),
    "in place": (lambda: nn.Sequential(nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Linear(7, 3)), (5,)),
    "layer norm": (lambda: nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 3)), (5,)),
    "dropout": (lambda: nn.Sequential(nn.Linear(5, 7), nn.Dropout(), nn.Linear(7, 3)), (5,)),
    "sequence": (lambda: nn.Sequential(nn.Linear(5, 2), nn.Flatten(), nn.Linear(8, 3)), (4, 5)),
    "layer used twice": (Twice, (5,)),
    "own weights": (OwnWeights, (5,)),
    "small cnn": (lambda: nn.Sequential(SmallCNN((2, 9, 7)), nn.LazyLinear(3)), (2, 9, 7)),
    "dilated": (lambda: convolutions(dilation=2, padding=(1, 2), stride=(2, 1), bias=False), (2, 9, 7)),
    "grouped": (lambda: convolutions(groups=2), (2, 9, 7)),
    "reflected": (lambda: convolutions(padding=1, padding_mode="reflect"), (2, 9, 7)),
}


def build(name):
    th.manual_seed(0)
    make, shape = NETWORKS[name]
    network, inputs = make(), th.randn(6, *shape)
    network(inputs)
    return network.eval(), inputs


def one_by_one(network, inputs):
    rows = []
    for value in network(inputs).flatten():
        parts = th.autograd.grad(value, list(network.parameters()), retain_graph=True)
        rows.append(th.cat([part.flatten() for part in parts]))
    return th.stack(rows)


@pytest.mark.parametrize("name", NETWORKS)
def test_fast_features_agree_with_torch_func(name):
    network, inputs = build(name)
    plain = autodiff_gradients(network, [n for n, _ in network.named_parameters()], inputs).flatten(0, 1)
    th.testing.assert_close(plain, one_by_one(network, inputs))
    features = GradientFeatures(network, inputs[:1])(inputs)
    # The two list the parameters in different orders.
    th.testing.assert_close(features.dense().flatten(0, 1).sort().values, plain.sort().values)
    th.testing.assert_close(features.gram(features), plain @ plain.T, atol=1e-4, rtol=1e-4)


def test_an_agents_relu_network_needs_no_autograd(monkeypatch):
    monkeypatch.delattr(th.autograd, "grad")
    network, inputs = build("agent's")
    features = GradientFeatures(network, inputs[:1])
    taken = features(inputs, th.as_tensor(ACTIONS)).dense()[:, 0]
    th.testing.assert_close(taken, features(inputs).dense()[range(6), ACTIONS])


@pytest.mark.parametrize("name", ["mlp", "small cnn", "dilated"])
def test_ordinary_layers_never_need_torch_func(name, monkeypatch):
    monkeypatch.setattr(gradients, "autodiff_gradients", None)
    network, inputs = build(name)
    assert GradientFeatures(network, inputs[:1]).size == sum(p.numel() for p in network.parameters())


@pytest.mark.parametrize("name", ["mlp", "small cnn", "layer norm"])
def test_products_equal_those_of_the_dense_features(name):
    network, inputs = build(name)
    module = GradientFeatures(network, inputs[:1])
    features, actions = module(inputs), th.tensor([2, 0, 1, 1, 0, 2])
    phi, matrix, weights = features.dense(), th.randn(module.size, 4), th.randn(6, 3, 4)
    th.testing.assert_close(features.times(matrix), phi @ matrix)
    th.testing.assert_close(features.unit_length().dense(), phi / phi.norm(dim=2, keepdim=True))
    th.testing.assert_close(module(inputs, actions).dense()[:, 0], phi[range(6), actions])
    expected = matrix + th.einsum("bap,bak->pk", phi, weights)
    features.add_to(matrix, weights)
    th.testing.assert_close(matrix, expected)


def test_the_copy_follows_its_source_only_when_refreshed():
    network, inputs = build("mlp")
    module = GradientFeatures(network, inputs[:1])
    before = module(inputs).dense()
    network[2].weight.data *= 2
    assert th.equal(module(inputs).dense(), before)
    module.refresh()
    th.testing.assert_close(module(inputs).dense(), GradientFeatures(network, inputs[:1])(inputs).dense())
    assert all(p.grad is None and p.requires_grad for p in network.parameters())


def test_atari_sized_batches_are_split_into_bounded_pieces():
    network = nn.Sequential(NatureCNN(spaces.Box(0, 255, (4, 84, 84), "uint8")), nn.Linear(512, 18))
    inputs = th.rand(64, 4, 84, 84)
    module = GradientFeatures(network, inputs[:1])
    pieces = list(module.chunks(inputs))
    assert th.equal(th.cat(pieces), inputs)
    held = sum(x.numel() + s.numel() for x, s in module(pieces[0]).blocks)
    assert held <= gradients.MAX_CHUNK_FLOATS < 64 * 18 * module.size / 100
