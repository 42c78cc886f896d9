"""The convolution's twin against autograd, on images that take its sparse path and its dense one."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ext.compiled.jit import Cube, F, Indices, kernel
from sb3_ext.compiled.table import add_rows
from sb3_ext.networks.chain import Chain, backward, forward
from sb3_ext.networks.compile import Walk
from sb3_ext.networks.extractors import SmallImageExtractor, StridedExtractor
from sb3_ext.networks.layers.twin import Site
from sb3_ext.observations.rows import Tables


@kernel
def there_and_back(chain: Chain, ids: Indices, slopes: Cube) -> Cube:
    values, tape = forward(chain, ids, np.empty((len(ids), 0), F), True)
    backward(chain, ids, tape, slopes)
    return values


def uneven(space):
    extractor = StridedExtractor(space)
    extractor.cnn = nn.Sequential(
        nn.Conv2d(3, 20, (2, 3), stride=(1, 2), padding=(0, 2)),
        nn.LeakyReLU(),
        nn.Conv2d(20, 5, 3, padding=(1, 0), dilation=2),
        nn.Flatten(),
    )
    return extractor


@pytest.mark.parametrize("n_rows", [1, 13])
@pytest.mark.parametrize("density", [0, 0.001, 0.1, 1])
@pytest.mark.parametrize(
    ("shape", "make"),
    [
        ((4, 84, 84), StridedExtractor),
        ((24, 24, 1), lambda space: SmallImageExtractor(space, padding=0)),
        ((15, 22, 3), lambda space: SmallImageExtractor(space, channels=7, features_dim=200)),
        ((3, 19, 26), uneven),
    ],
)
def test_outputs_and_gradients_are_those_of_autograd(shape, make, density, n_rows):
    th.manual_seed(0)
    space = spaces.Box(-9, 9, shape)
    extractor, images = make(space), th.randn(n_rows, *shape) * (th.rand(n_rows, *shape) < density)
    wanted = extractor(images)
    wanted.backward(slopes := th.randn_like(wanted))

    gradients = {p: np.zeros(p.shape, F) for p in extractor.parameters()}
    twins = Walk(Site(Tables(), gradients=gradients)).encode(space, nn.Identity(), extractor)
    chain, ids, rows = Chain(twins, [[]], splits=False), np.arange(n_rows), images.flatten(1).numpy()
    table, width = chain.sources[0].table, rows.shape[1]
    table.make_room(n_rows, n_rows, width)
    add_rows(table, ids, rows)
    values = there_and_back(chain, ids, slopes.numpy().reshape(n_rows, 1, -1))

    np.testing.assert_allclose(values[:, 0], wanted.detach(), atol=1e-5)
    for parameter, gradient in gradients.items():
        np.testing.assert_allclose(gradient, parameter.grad, atol=1e-4 * parameter.grad.abs().max() + 1e-6)
