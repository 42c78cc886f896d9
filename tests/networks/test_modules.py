import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_ext.networks.layers.linear import FanOutLinear, StackedLinear
from sb3_ext.networks.layers.stacked import StackedModule
from sb3_ext.networks.small_cnn import SmallCNN
from sb3_ext.observations.scaling import InputScaler, RunningMoments


def fitted(inputs, widths=1.0):
    scaler = InputScaler(th.ones(inputs.shape[1:]) * th.tensor(widths), 0.5)
    scaler.fit(inputs)
    return scaler


def test_running_moments_do_not_depend_on_how_rows_are_batched():
    rows = np.random.default_rng(0).normal([5, -1], [3, 0.1], (7 * 3 + 2 * 5 + 1, 2)).astype("float32")
    moments = RunningMoments([2])
    # Seven steps of three envs, two of five, then one row.
    for batch in th.from_numpy(rows).split([3] * 7 + [5] * 2 + [1]):
        moments.update(batch)
    np.testing.assert_allclose(moments.mean, rows.mean(0), rtol=1e-5)
    np.testing.assert_allclose(moments.std, rows.std(0), rtol=1e-4)


def test_the_scaler_removes_a_still_background_exactly():
    moving = th.eye(16)[:5].view(5, 4, 4)
    background = th.rand(4, 4).masked_fill(moving.sum(0) > 0, 0)
    # One pixel in 16 is lit, so a root mean square of 0.5 needs a height of 2.
    assert th.equal(fitted(background + moving)(background + moving), 2 * moving)


def test_the_scaler_ignores_the_units_of_a_vector():
    inputs = th.randn(50, 3, generator=th.Generator().manual_seed(0))
    other_units = inputs * th.tensor([100, 1, 0.1]) + 3
    th.testing.assert_close(fitted(other_units)(other_units), fitted(inputs)(inputs), atol=1e-4, rtol=0)
    assert fitted(inputs)(inputs).square().mean().sqrt() == pytest.approx(0.5)


def test_the_scaler_stays_tame_when_little_has_moved():
    assert fitted(th.full((9, 1), 7.0))(th.tensor([[8.0]])) == 1
    rare_flag = (th.arange(1000) == 0).float()[:, None]
    assert fitted(rare_flag)(th.ones(1, 1)) == 2


def test_an_entry_that_random_play_barely_moves_is_not_blown_up():
    hanging = th.tensor([[-1.0, -1], [-0.999, 0], [-0.998, 1]])  # the cosine of a pole's angle, and its speed
    assert fitted(hanging, [2, th.inf])(th.tensor([[1.0, 0]])).abs().max() < 10
    assert fitted(hanging, [0.002, th.inf]).scale[0] > 500


def test_member_layers_equal_a_loop_over_members():
    first, second, inputs = FanOutLinear(3, 4, 5), StackedLinear(3, 5, 2), th.randn(6, 4)
    for k, outputs in enumerate(second(first(inputs))):
        hidden = inputs @ first.weight[:, k] + first.bias[k]
        th.testing.assert_close(outputs, hidden @ second.weight[k].T + second.bias[k])


@pytest.mark.parametrize("at_once", [False, True])
def test_stacked_modules_equal_a_loop_over_members(at_once):
    members = [nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten()) for _ in range(3)]
    stacked, inputs = StackedModule(members, at_once), th.randn(4, 1, 5, 5)
    th.testing.assert_close(stacked(inputs), th.stack([member(inputs) for member in members]))
    th.testing.assert_close(stacked.stack[1].running_mean, th.stack([m[1].running_mean for m in members]))


@pytest.mark.parametrize("shape", [(1, 24, 24), (7, 7, 3), (5, 5), (4, 3, 3), (1, 1, 9)])
def test_the_small_cnn_sees_every_pixel_of_any_image(shape):
    th.manual_seed(0)
    cnn, images = SmallCNN(shape), th.randn(8, *shape, requires_grad=True)
    outputs = cnn(images)
    outputs.sum().backward()
    assert outputs.shape == (8, cnn.out_features)
    assert images.grad.abs().sum(0).min() > 0
