import pytest
import torch as th
from gymnasium import spaces

from sb3_ext.bonuses.count import CountBonus
from sb3_ext.bonuses.rnd import RND, prediction_error

SPACE, ACTIONS = spaces.Box(-9, 9, (3,)), spaces.Discrete(2)
A, B, C = th.eye(3).split(1)


def test_the_error_is_a_mean_and_not_a_sum():
    assert prediction_error(th.tensor([1.0, 2.0]), th.zeros(2)) == 2.5


def test_rnd_learns_the_next_states_and_its_target_stays_put():
    th.manual_seed(0)
    bonus = RND(SPACE, update_every=2, learning_rate=3e-3)
    target = [p.clone() for p in bonus.target.parameters()]
    bonus.start(th.eye(3))
    for _ in range(100):
        bonus.update(th.cat([C, C]), th.tensor([0, 0]), th.cat([A, B]))
    assert bonus(th.eye(3)).shape == (3, 1)
    assert bonus(th.cat([A, B])).max() < bonus(C) / 100
    assert all(map(th.equal, target, bonus.target.parameters()))


@pytest.mark.parametrize("count", [1, 7])
def test_rnd_stays_small_after_a_warm_up_in_one_state(count):
    th.manual_seed(0)
    bonus = RND(SPACE)
    bonus.start(A.repeat(count, 1))
    assert 0 < bonus(B) < 10


def test_rnd_standardises_and_clips_its_inputs():
    bonus = RND(SPACE)
    bonus.start(th.tensor([[1.0, 0, 5], [3, 4, 7]]))  # means 2, 2, 6 and deviations 1, 2, 1
    inputs = th.tensor([[1.0, -2, 5]])
    expected = prediction_error(bonus.predictor(inputs), bonus.target(inputs)) / bonus.error_moments.std
    th.testing.assert_close(bonus(th.tensor([[3.0, -2, 100]]))[0], expected)


def test_counts_by_hand():
    bonus = CountBonus(SPACE, ACTIONS)
    bonus.update(th.cat([A, A, A, B]), th.tensor([1, 1, 1, 0]), th.cat([C] * 4))
    th.testing.assert_close(bonus(th.eye(3)), th.tensor([[1, 0.5], [2**-0.5, 1], [1, 1]]))


def test_state_counts_are_of_arrivals():
    bonus = CountBonus(SPACE, ACTIONS, power=1, state_only=True)
    bonus.update(th.cat([A, A, B]), th.tensor([1, 0, 0]), th.cat([C] * 3))
    th.testing.assert_close(bonus(th.eye(3)), th.tensor([[1], [1], [0.25]]))


@pytest.mark.parametrize("reload", [False, True])
def test_a_full_table_forgets_the_state_visited_longest_ago(reload):
    bonus = CountBonus(SPACE, ACTIONS, power=1, max_states=2)
    bonus.update(th.cat([A, B, A]), th.tensor([0, 0, 0]), th.eye(3))
    if reload:
        state, bonus = bonus.state_dict(), CountBonus(SPACE, ACTIONS, power=1, max_states=2)
        bonus.load_state_dict(state)
    bonus.update(C, th.tensor([0]), C)
    th.testing.assert_close(bonus(th.eye(3))[:, 0], th.tensor([1 / 3, 1, 1 / 2]))
