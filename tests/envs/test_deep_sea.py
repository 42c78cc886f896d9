import numpy as np
import pytest

from gym_hardexplore.envs.deep_sea import DeepSea, LearningClock, time_to_learn


@pytest.mark.filterwarnings("ignore:Environment is in debug mode")
@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(
    ("size", "mapping_seed", "cost", "randomise"),
    [(10, 42, 0.01, True), (3, 7, 0.1, True), (4, 0, 0.01, False)],
)
def test_agrees_with_bsuite_step_for_step(size, mapping_seed, cost, randomise, stochastic):
    bsuite = pytest.importorskip("bsuite.environments.deep_sea")
    oracle = bsuite.DeepSea(size, not stochastic, cost, randomise, seed=5, mapping_seed=mapping_seed)
    env = DeepSea(size, mapping_seed, cost, stochastic, randomise)
    env.np_random = np.random.RandomState(5)
    rng, bad = np.random.default_rng(0), 0
    for episode in range(200):
        assert np.array_equal(env.reset()[0], oracle.reset().observation)
        for _ in range(size):
            action = env.action_for(int(rng.random() < (0.95 if episode % 2 else 0.4)))
            observation, reward, terminated, truncated, info = env.step(action)
            expected = oracle.step(action)
            assert np.array_equal(observation, expected.observation)
            assert (reward, terminated, truncated) == (expected.reward, expected.last(), False)
        bad += info["bad_episode"]
        assert info["state_id"] == -1 and bad == oracle.bsuite_info()["total_bad_episodes"]
    assert oracle.bsuite_info()["denoised_return"] > 10  # The comparison reached the treasure.


def test_one_action_sequence_earns_the_best_return_every_episode():
    env, actions = DeepSea(), np.random.RandomState(42).binomial(1, 0.5, [10, 10]).diagonal()
    for seed in (None, 1, 2, None):
        env.reset(seed=seed)
        assert sum(env.step(action)[1] for action in actions) == pytest.approx(0.99)


def test_sizes_and_optimal_returns():
    assert (DeepSea().n_states, DeepSea(1_000).n_states) == (55, 500_500)
    assert DeepSea().optimal_return == pytest.approx(0.99)
    assert DeepSea(move_cost=0.1).optimal_return == pytest.approx(0.9)
    assert DeepSea(stochastic=True).optimal_return == pytest.approx(0.3809, abs=5e-5)


def test_the_stochastic_model_by_hand():
    model = DeepSea(4, stochastic=True, randomise_actions=False).model()
    # State 2 is row 1, column 1. The next row holds states 3, 4 and 5.
    assert model.next_states[2].tolist() == [[3, 3], [5, 4]]
    assert model.probabilities[2].tolist() == [[1, 0], [0.75, 0.25]]
    assert model.rewards[[2, 9]].tolist() == [[0, -0.0025], [0, 0.9975]]
    assert np.all(model.next_states[6:] == -1)


@pytest.mark.parametrize(
    ("episodes", "stochastic", "expected"),
    [
        ([], False, None),
        ([False], False, 1),
        ([True] * 9 + [False], False, None),  # 9/10 is not below 0.9
        ([True] * 9 + [False] * 2 + [True] * 50, False, 11),
        ([False] * 99, True, None),
        ([False] * 150, True, 100),
        ([True] * 80 + [False] * 30, True, 101),
    ],
)
def test_time_to_learn(episodes, stochastic, expected):
    assert time_to_learn(episodes, stochastic) == expected


@pytest.mark.parametrize("stochastic", [False, True])
def test_a_random_policy_does_not_learn(stochastic):
    env, clock = DeepSea(stochastic=stochastic), LearningClock(stochastic)
    env.reset(seed=0)
    for actions in np.random.default_rng(0).integers(2, size=(2_000, 10)):
        env.reset()
        clock.record([env.step(action) for action in actions][-1][4]["bad_episode"])
    assert clock.time_to_learn is None
