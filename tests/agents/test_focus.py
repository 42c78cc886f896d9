"""A bonus heeds most the cells that an action changes by themselves."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ext import ApproxRND, BonusDQN
from sb3_ext.observations.focus import aloneness_of, focus_weights

HELD = 2, 3


class Scenery(gym.Env):
    """Action 0 redraws all cells but one, action 1 switches that one, and action 2 does nothing."""

    observation_space, action_space = spaces.Box(0, 1, (5, 6, 6), np.uint8), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.view, self.n_steps = self.drawn(0), 0
        return self.view.copy(), {}

    def drawn(self, held):
        kinds = self.np_random.integers(3, size=(6, 6))
        kinds[HELD] = held
        return np.uint8(kinds == np.arange(5)[:, None, None])

    def step(self, action):
        held, self.n_steps = self.view[:, HELD[0], HELD[1]], self.n_steps + 1
        if action == 0:
            self.view = self.drawn(held.argmax())
        elif action == 1:
            held[:2] = held[1], held[0]
        return self.view.copy(), 0.0, False, self.n_steps == 20, {}


def test_weights_by_hand():
    moving, taking = np.array([[1, 1, 1, 1, 0]] * 2, bool), np.array([[1, 0, 0, 0, 0]] * 2, bool)
    # Cell 0 has 5/8 in all, so (2 + 2 * 5/8) / 4 when taking. The others that changed have 1/4.
    assert aloneness_of([(moving, 1.0), (taking, 0.0)]).tolist() == [3.25, 1, 1, 1, 0]
    # It changes on half of the steps whatever is done.
    assert aloneness_of([(moving, 1.0), (taking, 0.5)]).tolist() == [1.625, 1, 1, 1, 0]
    np.testing.assert_allclose(focus_weights(np.array([4, 3.9, 0, 9])), np.array([30, 1, 1, 30]) / 450.5**0.5)


def test_a_clock_and_a_still_view_get_no_focus():
    moving, waiting = np.ones((9, 30), bool), np.eye(1, 30, dtype=bool).repeat(9, 0)
    assert (aloneness_of([(moving, 1.0), (waiting, 1.0)]) <= 1).all()
    assert (aloneness_of([(moving[:0], 0.0)]) == 1).all()


@pytest.mark.parametrize("name", ["approx-rnd", "rnd", "noveld", "e3b"])
def test_every_bonus_is_given_the_cell_that_changes_alone_and_keeps_it(name, small, tmp_path):
    model = small(name, Scenery(), denoise=False).learn(300)
    focus = model.bonus.focus.view(5, 6, 6)
    assert (focus > 2).nonzero()[:, 1:].unique(dim=0).tolist() == [list(HELD)]
    assert focus.square().mean() == pytest.approx(1)
    model.save(tmp_path / "model")
    loaded, view = BonusDQN.load(tmp_path / "model", device="cpu"), Scenery().reset(seed=0)[0]
    assert th.equal(loaded.bonus.focus, model.bonus.focus)
    if name in ("approx-rnd", "rnd"):
        np.testing.assert_allclose(loaded.bonus_values(view), model.bonus_values(view), rtol=1e-5)


@pytest.mark.parametrize("settings", [{"focus": False}, {"bonus_alone": True}, {"two_values": False}])
def test_it_can_be_switched_off(settings, small):
    assert small("approx-rnd", Scenery(), **settings).learn(300).bonus.focus.tolist() == 1


def test_a_grid_that_is_seen_whole_gets_none(small):
    assert small("approx-rnd", "KeyDoor-v0").learn(600).bonus.focus.tolist() == 1


@pytest.mark.parametrize("features", ["frozen", "live"])
def test_a_new_layout_is_familiar_and_a_new_thing_is_not(features, small):
    def contrast(**settings):
        env = Scenery()
        model = small("approx-rnd", env, denoise=False, bonus_kwargs={"features": features}, **settings)
        model.learn(600)
        new_thing, old_thing = (np.stack([env.drawn(held) for _ in range(50)]) for held in (4, 1))
        return model.bonus_values(new_thing).mean() / model.bonus_values(old_thing).mean()

    assert contrast() > 1.5 * contrast(focus=False)


def test_it_forgets_only_what_is_in_focus(small):
    bonus = small("approx-rnd", Scenery(), denoise=False).learn(300).bonus
    gap, (n_inputs, n_signals) = bonus.predictor.gap, bonus.gradients.first_block
    gap.data.fill_(10)
    bonus.age_focus(4000, np.random.default_rng(0))
    first, is_held = gap[: n_inputs * n_signals].view(n_inputs, -1)[:-1], bonus.focus > 2
    assert (gap != 10).sum() == first[is_held].numel()
    assert first[is_held].mean() == pytest.approx(10 * np.exp(-0.5), abs=0.2)
    assert first[is_held].var() == pytest.approx(1 - np.exp(-1), abs=0.2)


def test_a_network_of_one_s_own_is_left_as_it_is(small):
    class Own(ApproxRND):
        @classmethod
        def for_agent(cls, observation_space, action_space, network, example):
            return cls(th.nn.Sequential(th.nn.Flatten(), th.nn.Linear(180, 3)), example)

    assert small("dqn", Scenery(), bonus=Own).learn(300).bonus.focus.tolist() == 1
