"""Each layer's twin against autograd, in its outputs and in every gradient, wherever the layer can stand.

A new row of ``TWINS`` needs a row in ``CASES``. For a layer that keeps its input's shape, ``anywhere`` does.
"""

from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_ext.compiled.jit import Cube, Indices, Matrix, kernel
from sb3_ext.networks.chain import Chain, backward, forward
from sb3_ext.networks.compile import TWINS, compile_network, layers_without_twins
from sb3_ext.networks.extractors import GridExtractor, SmallImageExtractor
from sb3_ext.networks.layers import linear, relu
from sb3_ext.networks.layers.landmarks import LandmarkConvolution
from sb3_ext.networks.layers.recurrence import Recurrence
from sb3_ext.networks.layers.twin import Site
from sb3_ext.networks.q import EnsembleQNetwork
from sb3_ext.observations.batches import Reader
from sb3_ext.observations.codec import ObservationCodec
from sb3_ext.observations.inputs import CPU
from sb3_ext.observations.scaling import scaler_for
from sb3_ext.observations.spaces import parts_of

# Products take other paths for a row or two, and for whole tiles. 70 images are more than one chunk.
ROWS, WIDTHS = (1, 2, 7, 70), (13, 32)
IMAGES = {"channels first": (3, 9, 8), "channels last": (9, 8, 3), "no channels": (9, 8)}


def network(width, between=nn.Sequential, depth=2, image=None, convolutions=None, **settings):
    """A Q-network that has ``between()`` after each hidden layer. Given an ``image``, a CNN comes first.

    :param convolutions: the CNN's layers up to its ``Flatten``, given the image's channels
    """
    space = spaces.Box(-9, 9, IMAGES[image] if image else (37,))
    extractor = FlattenExtractor(space)
    if image:
        extractor = SmallImageExtractor(space, channels=5, channels_last=image == "channels last")
    if convolutions:
        extractor.cnn.layers = nn.Sequential(*convolutions(1 if image == "no channels" else 3), nn.Flatten())
        extractor._features_dim = extractor(th.zeros(1, *space.shape)).shape[1]
    settings = {"normalize_images": False, "n_members": 1} | settings
    return EnsembleQNetwork(
        space, spaces.Discrete(3), lambda: extractor, [width] * depth, between, **settings
    )


def places(*names, label="", **settings):
    """Networks, by name, that are yet to be told their width."""
    return {
        f"{name} {label}".strip(): partial(network, **PLACES[name] | settings) for name in names or PLACES
    }


def two_rectifiers(width):
    return nn.Sequential(nn.LayerNorm(width, elementwise_affine=False), nn.LeakyReLU(0.5), nn.LeakyReLU(0.3))


def core(n_features):
    return Recurrence(n_features, 3, 16, nn.ReLU)


PLACES = {
    "plain": {},
    "one of two values": {"two_values": True},
    "with memory": {"make_core": core},
    "before the hurried fork": {"two_values": True, "hurried": True},
    "in an ensemble": {"n_members": 3},
    "in an ensemble with memory": {"n_members": 3, "make_core": core},
    "behind a CNN, with memory": {"image": "channels first", "make_core": core},
    "behind a CNN": {"image": "channels first"},
    "behind a CNN, with a fork": {"image": "channels last", "two_values": True, "hurried": True},
}
ENSEMBLES = "in an ensemble", "in an ensemble with memory"


def on_vectors(make):
    """``make(width)`` after each hidden layer, in every place."""
    return {
        name: lambda width, build=build: build(width, between=partial(make, width))
        for name, build in places().items()
    }


def anywhere(make):
    """``make()`` after each hidden layer, and also after each convolution."""

    def convolutions(channels):
        return [nn.Conv2d(channels, 4, 3), make(), nn.Conv2d(4, 5, 2, stride=2), make()]

    in_cnn = partial(network, image="channels first", convolutions=convolutions)
    return on_vectors(lambda _: make()) | {"in a CNN": in_cnn}


def with_and_without_hidden_layers(*names):
    """The first linear layer reads sparse rows, or a CNN's dense ones. It may also be the last."""
    return places(*names) | {f"{name}, alone": build for name, build in places(*names, depth=0).items()}


def twice(**options):
    """Such a convolution on the observations' sparse rows, and another on dense ones."""

    def convolutions(width, channels):
        return [nn.Conv2d(channels, width, **options), nn.Conv2d(width, 5, **options)]

    return {
        f"{options}, {image}": lambda width, image=image: network(
            width, image=image, convolutions=partial(convolutions, width)
        )
        for image in IMAGES
    }


def on_a_grid(width, space, grids, **settings):
    extractor = GridExtractor(space, grids, filters=width, radius=2)
    return EnsembleQNetwork(
        space, spaces.Discrete(3), lambda: extractor, [width], nn.ReLU, True, 1, **settings
    )


PLANES, SHADES = spaces.Box(-9, 9, (5, 3, 6)), spaces.Box(-9, 9, (2, 6, 5))
BOTH = spaces.Dict([("planes", PLANES), ("context", spaces.Box(-9, 9, (7,))), ("also", SHADES)])
GRIDS = {
    "planes": partial(on_a_grid, space=PLANES, grids=[(None, [0, 1])], two_values=True, hurried=True),
    "shades": partial(on_a_grid, space=SHADES, grids=[(None, [1, 2])], two_values=True),
    "with memory": partial(on_a_grid, space=PLANES, grids=[(None, [0, 1])], make_core=core),
    "two, with a context": partial(
        on_a_grid, space=BOTH, grids=[("planes", [0, 1]), ("also", [1, 2])], two_values=True
    ),
}

CASES = {
    LandmarkConvolution: GRIDS,
    Recurrence: places("with memory", "in an ensemble with memory", "behind a CNN, with memory")
    | {"on a grid": GRIDS["with memory"]},
    nn.Linear: with_and_without_hidden_layers("plain", "behind a CNN") | places("before the hurried fork"),
    linear.InputLinear: with_and_without_hidden_layers(
        "one of two values", "with memory", "behind a CNN, with a fork"
    ),
    linear.HurriedLinear: places("before the hurried fork", "behind a CNN, with a fork"),
    linear.FanOutLinear: with_and_without_hidden_layers(*ENSEMBLES),
    linear.StackedLinear: places(*ENSEMBLES),
    nn.ReLU: anywhere(nn.ReLU),
    nn.LeakyReLU: anywhere(partial(nn.LeakyReLU, 0.3)),
    relu.LeakyReLU: anywhere(relu.LeakyReLU),
    nn.GELU: anywhere(nn.GELU),
    nn.LayerNorm: on_vectors(partial(nn.LayerNorm, eps=0.01, elementwise_affine=False))
    | places("plain", "in an ensemble", between=nn.ReLU, layer_norm=True, label="with a ReLU")
    | places("plain", between=relu.LeakyReLU, layer_norm=True, label="with a leaky one")
    | {"with two rectifiers": on_vectors(two_rectifiers)["plain"]},
    nn.Conv2d: twice(kernel_size=3)
    | twice(kernel_size=1)
    | twice(kernel_size=3, padding=1)
    | twice(kernel_size=3, padding=1, stride=2)
    | twice(kernel_size=2, stride=3)
    | twice(kernel_size=2, dilation=2)
    | twice(kernel_size=(3, 2), padding=(0, 3), stride=(1, 2), dilation=(1, 2)),
    nn.Flatten: {image: partial(network, image=image) for image in IMAGES},
}


@kernel
def both_passes(chain: Chain, ids: Indices, memory: Matrix, slopes: Cube) -> Cube:
    values, tape = forward(chain, ids, memory, True)
    backward(chain, ids, tape, slopes)
    return values


@kernel
def forward_pass(chain: Chain, ids: Indices, memory: Matrix) -> Cube:
    return forward(chain, ids, memory, False)[0]


def observations(reader, count):
    """A still background but for a few entries. Of several, the last is all noise and the second still."""

    def draw(space):
        shape = count, *space.shape
        has_moved = th.rand(shape) < 0.2
        has_moved[1:2] = False
        has_moved[-1] |= count > 1
        return (0.5 + has_moved * th.randn(shape)).numpy()

    parts = {name: draw(part) for name, part in parts_of(reader.codec.space).items()}
    return reader.of_keys(reader.codec.encode(parts.get(None, parts)))


def memories(count, size):
    """Every third row starts an episode. Most others follow a row before them, which another may share."""
    rows = th.randn(count, size)
    if size:
        rows[2::3, :3] = 0
        rows[:, -1] = (th.arange(count) - th.randint(2, (count,))).clamp(min=0) * (th.rand(count) < 0.8)
    return rows


def assert_close(got, expected, name):
    expected = expected.numpy(force=True)
    assert np.abs(expected).max() > 0, name
    np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max(), rtol=0, err_msg=name)


def test_every_twin_has_a_case():
    assert {kind for kind, cases in CASES.items() if cases} == set(TWINS)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    ("kind", "build"),
    [
        pytest.param(kind, build, id=f"{kind.__module__.partition('.')[0]}.{kind.__name__}, {place}")
        for kind, cases in CASES.items()
        for place, build in cases.items()
    ],
)
def test_a_twin_is_autograd(kind, build, width):
    th.manual_seed(1)
    net = build(width)
    assert kind in map(type, net.modules())
    with th.no_grad():
        for parameter in net.parameters():
            parameter.add_(0.1 * th.randn_like(parameter))  # some start at zero
    reader = Reader(ObservationCodec(net.observation_space), CPU)
    net.scaler = scaler_for(net.observation_space, 1.0)
    net.scaler.fit(observations(reader, 30).inputs)
    if isinstance(net.features_extractor, GridExtractor):
        net.features_extractor.fit(observations(reader, 30).inputs)
    gradients = {parameter: np.zeros(parameter.shape, np.float32) for parameter in net.parameters()}
    sparse = [layer.weight for layer in net.modules() if hasattr(layer, "HAS_SPARSE_GRADIENT")]
    touched = {weight: np.zeros(len(weight), bool) for weight in sparse}
    chain = compile_network(net, Site(reader.tables, gradients=gradients, touched=touched))
    frozen = compile_network(net, Site(reader.tables))

    for n_rows in ROWS:  # the gradients add up, on both sides
        batch, memory = observations(reader, n_rows), memories(n_rows, net.memory_size)
        expected = net.estimates(batch.inputs, memory)
        slopes = th.randn(n_rows - n_rows // 4, *expected.shape[1:])  # the last rows are only targets
        expected[: len(slopes)].backward(slopes)
        for each in (chain, frozen):
            each.load(batch)
        assert_close(both_passes(chain, batch.ids, memory.numpy(), slopes.numpy()), expected, "Q")
        assert_close(forward_pass(frozen, batch.ids, memory.numpy()), expected, "Q, without a tape")
        for name, parameter in net.named_parameters():
            assert_close(gradients[parameter], parameter.grad, f"{name}, on {n_rows} rows")
        for weight, flags in touched.items():
            assert flags[weight.grad.flatten(1).any(1).numpy()].all()  # or the optimiser would skip them


@pytest.mark.parametrize(
    "layer",
    [
        nn.Tanh(),
        nn.GELU("tanh"),
        nn.LayerNorm(13),
        nn.Linear(13, 13, bias=False),
        nn.Linear(13, 13).double(),
        type("Subclass", (nn.ReLU,), {})(),
    ],
    ids=str,
)
def test_a_layer_that_no_twin_equals_is_named(layer):
    net = network(13, lambda: layer, depth=1)
    assert layers_without_twins(net) == [layer]
    with pytest.raises(ValueError, match=f"{type(layer).__name__} has no compiled twin"):
        compile_network(net, Site(Reader(ObservationCodec(net.observation_space), CPU).tables))


@pytest.mark.parametrize(
    "options",
    [{"groups": 3}, {"bias": False}, {"padding": "same"}, {"padding": 1, "padding_mode": "circular"}],
    ids=str,
)
def test_a_convolution_that_no_twin_equals_is_named(options):
    layer = nn.Conv2d(3, 6, 3, **options)
    assert layers_without_twins(network(13, image="channels first", convolutions=lambda _: [layer])) == [
        layer
    ]
