"""The head for fine and coupled actions, against brute force and against its twin."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy.interpolate import BSpline

from sb3_ext.networks.actions import ActionLayout
from sb3_ext.networks.heads import curve
from sb3_ext.networks.heads.coupled import CoupledHead
from sb3_ext.values.learners import CompiledLearner, Learner
from sb3_ext.values.targets import taken_and_best

SPACES = {
    "one lever": spaces.Box(-2, 4, (1,)),
    "three levers": spaces.Box(np.float32([0, -1, 5]), np.float32([1, 1, 9])),
    "counts": spaces.Box(np.array([0, -100, 3]), np.array([4, 100, 3]), dtype=np.int64),
    "dials": spaces.MultiDiscrete([3, 20, 2]),
}


def random_head(space, n_rows):
    th.manual_seed(0)
    head = CoupledHead(layout := ActionLayout(space, None)).requires_grad_(False)
    head.weight.normal_(0, 0.2)
    return layout, head, th.randn(n_rows, 1, head.width)


def test_a_term_is_scipys_quadratic_spline():
    order, positions = 7, np.linspace(0, 1, 101)
    knots = np.arange(-2, curve.N_SEGMENTS + 3) / curve.N_SEGMENTS
    points = curve.WAVE_SIZE / order * np.cos(np.pi * order * (knots[1:-2] + knots[2:-1]) / 2)
    terms = curve.terms_at(th.tensor(positions, dtype=th.float32))
    np.testing.assert_allclose(terms[:, order], BSpline(knots, points, 2)(positions), atol=1e-5)


def test_peaks_are_the_highest_points_of_their_cells():
    weights, grid = th.randn(200, curve.N_TERMS, generator=th.manual_seed(0)), th.linspace(0, 1, 4001)
    (tops, positions), values = curve.peaks(weights), weights @ curve.terms_at(grid).T
    cells = values[:, :1001], values[:, 1000:3001], values[:, 3000:]
    th.testing.assert_close(tops, th.stack([cell.amax(1) for cell in cells], 1), atol=1e-4, rtol=0)
    th.testing.assert_close(tops, (curve.terms_at(positions) * weights[:, None]).sum(2), atol=1e-4, rtol=0)


def test_choosing_in_turn_finds_the_best_of_all_combinations():
    layout, head, outputs = random_head(spaces.MultiDiscrete([5, 4, 6]), 20)
    every = np.array(list(itertools.product(range(5), range(4), range(6))))
    chosen = layout.as_actions(*head.choose(outputs[:, 0], th.zeros(1, 15)))
    for row, action in zip(outputs, chosen, strict=True):
        values, best = taken_and_best(row.expand(len(every), 1, -1), layout, head, every)[:, 0].T
        assert every[values.argmax()].tolist() == action.tolist()
        assert values.max().item() == pytest.approx(best[0].item(), abs=1e-5)


def test_no_continuous_action_beats_the_chosen_one():
    layout, head, outputs = random_head(space := SPACES["three levers"], 500)
    space.seed(0)
    chosen = layout.as_actions(*head.choose(outputs[:, 0], th.zeros(1, 9))).numpy()
    th.testing.assert_close(*taken_and_best(outputs, layout, head, chosen).unbind(2), atol=1e-4, rtol=0)
    values, best = taken_and_best(outputs, layout, head, np.array([space.sample() for _ in outputs])).unbind(
        2
    )
    assert (values < best).all()


def test_its_size_is_in_proportion_to_the_dimensions():
    few, many = (CoupledHead(ActionLayout(spaces.Box(-1, 1, (n,)), None)) for n in (10, 1000))
    assert [100 * p.numel() for p in few.parameters()] == [p.numel() for p in many.parameters()]


class Masked(gym.Wrapper):
    def action_masks(self):
        return np.concatenate([np.arange(n) != self.np_random.integers(n) for n in self.action_space.nvec])


@pytest.mark.parametrize("settings", [{}, {"double_q": True}, {"memory": True}], ids=str)
@pytest.mark.parametrize("space", SPACES)
def test_the_twin_has_autograds_loss_and_gradient(space, settings, small):
    env = gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda a: np.sin([a.sum()]), SPACES[space])
    model = small("approx-rnd", Masked(env) if space == "dials" else env, **settings).learn(120)
    for parameter in model.q_net.trained_parameters():
        parameter.data += 0.1 * th.randn_like(parameter)
    value, steps = model.loop.main, []
    value.fill(batch := value.new_batch(64))
    for kind in (CompiledLearner, Learner):
        networks = value.networks()._replace(optimizer=th.optim.SGD(model.q_net.trained_parameters(), lr=1))
        before = [p.detach().clone() for p in model.q_net.trained_parameters()]
        learner = kind(networks, model.loop.experience.reader)
        learner.refresh()
        loss = learner.update(batch, value.backup, np.inf)
        steps.append([loss, [p.data - old for p, old in zip(learner.parameters, before, strict=True)]])
        for parameter, old in zip(learner.parameters, before, strict=True):
            parameter.data.copy_(old)
    assert all(change.any() for change in steps[0][1])
    th.testing.assert_close(*steps, atol=1e-4, rtol=1e-3)
