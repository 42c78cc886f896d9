"""Each predictor against its oracle, and the compiled form against the plain computation."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_ext.bonuses.approx_rnd import ApproxRND
from sb3_ext.observations.batches import Reader
from sb3_ext.observations.codec import ObservationCodec
from sb3_ext.observations.scaling import InputScaler

CODEC = ObservationCodec(spaces.Box(-9, 9, (4,)))


@pytest.fixture(autouse=True)
def seeded():
    th.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


def build(network=None, **settings):
    return ApproxRND(network or mlp(), th.zeros(1, 4), **settings)


def batch_of(rows):
    return Reader(CODEC, th.device("cpu")).of_keys(CODEC.encode(rows.numpy()))


def test_ridge_gives_the_width_of_linucb():
    ridge, seen, probes = 0.3, th.randn(12, 4) * th.tensor([2, 1, 0.3, 0]), th.randn(5, 4)
    inverse = np.linalg.inv(seen.numpy().T @ seen.numpy() + ridge * np.eye(4))
    widths = np.sqrt(ridge * np.einsum("bi,ij,bj->b", probes, inverse, probes))

    def bonus(**settings):
        # A linear network's gradient is its input.
        module = build(
            nn.Linear(4, 1, bias=False), predictor="ridge", ridge=ridge, unit_length=False, **settings
        )
        module.update(seen, th.zeros(12, dtype=th.long), seen)
        return module(th.cat([probes, seen]))[:, 0].numpy()

    np.testing.assert_allclose(bonus(k=None)[:5], widths, rtol=1e-4)
    np.testing.assert_allclose(bonus(k=40_000, target_noise=ridge**0.5), bonus(k=None), rtol=0.02)
    assert np.all(bonus(k=40_000)[5:] < 0.7 * bonus(k=None)[5:]), "without noise it must be too sure"


def test_sgd_takes_the_step_that_autograd_takes():
    bonus = build(predictor="sgd", k=3, update_every=2, unit_length=False, learning_rate=0.05)
    gap = bonus.predictor.gap.clone().requires_grad_()
    optimiser = th.optim.RMSprop([gap], lr=0.05)
    for _ in range(4):
        rows, actions = th.randn(2, 4), th.tensor([1, 0])
        bonus.update(rows[:1], actions[:1], rows[:1])
        th.testing.assert_close(bonus.predictor.gap, gap.detach())  # still waiting for the second pair
        bonus.update(rows[1:], actions[1:], rows[1:])
        optimiser.zero_grad()
        (bonus.gradients(rows).dense()[[0, 1], actions] @ gap).square().mean().backward()
        optimiser.step()
        th.testing.assert_close(bonus.predictor.gap, gap.detach())
        saved = copy.deepcopy(bonus.predictor.optimiser.state_dict())
        state = saved["state"][0]
        state["square_avg"] *= 0.99 ** (state["step"] - state.pop("row_steps"))[:, None]  # decay still due
        th.testing.assert_close(saved, optimiser.state_dict())


@pytest.mark.parametrize("changes_path", [False, True], ids=["compiled", "as on a GPU and back"])
def test_sgd_skips_the_unused_features_without_changing_any_step(changes_path):
    network = nn.Sequential(nn.Linear(30, 40), nn.ReLU(), nn.Linear(40, 2))
    bonus = ApproxRND(network, th.zeros(1, 30), predictor="sgd", k=3, unit_length=False)
    gap = bonus.predictor.gap.clone().requires_grad_()
    optimiser = th.optim.RMSprop([gap], lr=0.01)
    for step in range(140):
        bonus.predictor._is_compiled = lambda step=step: not changes_path or step // 25 % 2 == 0
        rows, actions = th.eye(30)[th.randint(30, (2,))], th.randint(2, (2,))
        for batch in (rows, th.randn(9, 30)):  # by the loop, and by BLAS
            expected = bonus.gradients(batch).dense() @ gap.detach()
            th.testing.assert_close(bonus.errors(batch), expected, atol=1e-4, rtol=0)
        bonus.update(rows, actions, rows)
        bonus.load_state_dict(copy.deepcopy(bonus.state_dict()))
        optimiser.zero_grad()
        (bonus.gradients(rows).dense()[[0, 1], actions] @ gap).square().mean().backward()
        optimiser.step()
    th.testing.assert_close(bonus.predictor.gap, gap.detach(), atol=1e-4, rtol=0)
    if changes_path:
        th.testing.assert_close(bonus.predictor.optimiser.state_dict(), optimiser.state_dict())


def test_sgd_takes_a_pair_whose_features_are_all_zero():
    bonus, rows = build(nn.Linear(4, 2, bias=False), predictor="sgd"), th.zeros(2, 4)
    before = bonus.predictor.gap.clone()
    bonus.update(rows, th.tensor([0, 1]), rows)
    assert th.equal(bonus.predictor.gap, before) and not bonus(rows).any()


def test_projection_matches_its_closed_form():
    bonus, rows, actions = build(k=3, ridge=0.7), th.randn(5, 4), th.tensor([0, 1, 1, 0, 1])
    phi = bonus.gradients(rows).dense()[range(5), actions].double()
    phi /= phi.norm(dim=1, keepdim=True)
    # The ridge regression from the old gap, in its primal form.
    expected = th.linalg.solve(phi.T @ phi + 0.7 * th.eye(phi.shape[1]), 0.7 * bonus.predictor.gap.double())
    bonus.update(rows, actions, rows)
    th.testing.assert_close(bonus.predictor.gap, expected.float())


def test_a_fresh_bonus_is_near_one_and_a_visit_halves_it():
    bonus, row = build(k=4000), th.randn(1, 4)
    fresh = bonus(row)[0, 1].item()
    assert fresh == pytest.approx(1, abs=0.05)
    for visits in (1, 2, 3):
        bonus.update(row, th.tensor([1]), row)
        assert bonus(row)[0, 1].item() == pytest.approx(fresh / 2**visits, rel=1e-4)


def test_the_scaled_measure_divides_by_the_spread_of_past_errors():
    bonus, rows, actions = build(measure="scaled_mse"), th.randn(9, 4), th.ones(9, dtype=th.long)
    past = bonus.errors(rows)[:, 1].square().mean(1)
    bonus.update(rows, actions, rows)
    th.testing.assert_close(bonus(rows), bonus.errors(rows).square().mean(2) / past.std(correction=0))


@pytest.mark.parametrize(("features", "follows_after"), [("live", 0), ("periodic", 3), ("frozen", None)])
def test_when_features_follow_the_network(features, follows_after):
    network, row = mlp(), th.randn(1, 4)
    bonus = build(network, features=features, refresh_every=3)
    network[0].weight.data += 1
    followed = []
    for _ in range(5):
        bonus(row)
        followed.append(th.equal(bonus.gradients.network[0].weight, network[0].weight))
        bonus.update(row, th.tensor([0]), row)
    assert followed == [follows_after is not None and i >= follows_after for i in range(5)]


def scaled_mlp(hidden=(8,), extractor=None):
    scaler = InputScaler(th.ones(4), 2.0)
    scaler.fit(th.randn(6, 4))
    return nn.Sequential(scaler, extractor or nn.Flatten(), *create_mlp(4, 2, list(hidden)))


@pytest.mark.parametrize("hidden", [[], [7], [7, 4, 6]])
@pytest.mark.parametrize("settings", [{}, {"unit_length": False, "k": 3, "ridge": 0.3}])
@pytest.mark.parametrize("has_torso", [False, True])
def test_the_compiled_form_changes_nothing(hidden, settings, has_torso):
    torso = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).requires_grad_(False) if has_torso else None
    states, fast = th.randn(30, 4), build(scaled_mlp(hidden, torso), **settings)
    plain = copy.deepcopy(fast)
    for step in range(30):
        rows, actions = states[th.randint(2 + step // 2, (1 + step % 7,))], th.randint(2, (1 + step % 7,))
        fast.learn(batch_of(rows), actions.numpy(), batch_of(rows))
        plain.update(rows, actions, rows)
        np.testing.assert_allclose(fast.evaluate(batch_of(states)), plain(states), atol=2e-4, rtol=1e-3)
    np.testing.assert_allclose(fast.evaluate_errors(batch_of(states)), plain.errors(states), atol=5e-4)
    assert fast.shortcut.takes(batch_of(states))


def test_what_the_compiled_form_does_not_cover_goes_by_autograd():
    class Doubled(ApproxRND):
        def forward(self, observations):
            return 2 * super().forward(observations)

    rows = th.randn(3, 4)
    networks = [scaled_mlp().append(nn.Tanh()), scaled_mlp(extractor=nn.Linear(4, 4)), mlp()]
    for bonus in [*map(build, networks), Doubled(scaled_mlp(), th.zeros(1, 4))]:
        np.testing.assert_allclose(bonus.evaluate(batch_of(rows)), bonus(rows), rtol=1e-5)


@pytest.mark.parametrize("measure", ["rms", "scaled_mse"])
def test_a_cap_lowers_only_the_bonuses_above_it(measure):
    free, rows = build(scaled_mlp(), measure=measure), th.randn(9, 4)
    cap = free(rows).median().item()
    capped = build(scaled_mlp(), measure=measure, cap=cap)
    capped.load_state_dict(free.state_dict())
    np.testing.assert_allclose(
        capped.evaluate(batch_of(rows)), np.minimum(free(rows).numpy(), cap), rtol=1e-4
    )


def test_loading_replaces_what_the_compiled_form_held():
    bonus, other, rows = build(scaled_mlp()), build(scaled_mlp()), th.randn(3, 4)
    bonus.learn(batch_of(rows), np.array([0, 1, 0]), batch_of(rows))
    bonus.load_state_dict(other.state_dict())
    np.testing.assert_allclose(bonus.evaluate(batch_of(rows)), other(rows), rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"predictor": "rigde"}, "did you mean 'ridge'"),
        ({"k": 0}, "k must be"),
        ({"k": None}, "k must be"),
        ({"ridge": 0}, "ridge must be"),
        ({"cap": 0}, "cap must be"),
        ({"target_noise": -1}, "target_noise must be"),
        ({"k": 10**8}, "GB"),
        (
            {"network": nn.Sequential(nn.Linear(4, 2000), nn.Linear(2000, 2)), "predictor": "ridge"},
            "up to 10,000 parameters",
        ),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        build(**settings)
