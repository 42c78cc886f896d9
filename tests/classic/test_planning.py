import gymnasium as gym
import numpy as np
import pytest

from gym_hardexplore.envs.finite import TabularModel
from sb3_ext.classic import LSVI, RLSVI, UCB, RegretCallback, policy_value, value_iteration

# In state 0, action 0 pays 1 and ends; action 1 reaches state 1 half the time, where the actions pay 0 and 4.
GAMBLE = TabularModel(
    next_states=np.array([[[-1, -1], [1, -1]], [[-1, -1], [-1, -1]]]),
    probabilities=np.full((2, 2, 2), 0.5),
    rewards=np.array([[1.0, 0.0], [0.0, 4.0]]),
    start=np.array([1.0, 0.0]),
    horizon=2,
)


def test_values_worked_out_by_hand():
    solution = value_iteration(GAMBLE)
    assert solution.q_values.tolist() == [[[1, 2], [0, 4]], [[1, 0], [0, 4]]]
    assert solution.optimal_return == 2
    assert policy_value(GAMBLE, np.array([[0.5, 0.5], [0.25, 0.75]])) == 0.5 * 1 + 0.5 * 0.5 * 3
    assert policy_value(GAMBLE, np.eye(2)[solution.q_values.argmax(axis=2)]) == 2


@pytest.mark.parametrize(
    ("env_id", "arguments", "best"),
    [("RandomisedChain-v0", {}, 11), ("DeepSea-v0", {}, 0.99), ("DeepSea-v0", {"stochastic": True}, 0.3809)],
)
def test_optimal_returns(env_id, arguments, best):
    model = gym.make(env_id, **arguments).unwrapped.model()
    assert value_iteration(model).optimal_return == pytest.approx(best, abs=5e-5)


@pytest.mark.parametrize(("steps_left", "best"), [(124, 0), (125, 10)])
def test_the_maze_takes_125_steps(steps_left, best):
    env = gym.make("RandomMaze-v0")
    q_values = value_iteration(env.unwrapped.model()).q_values[-steps_left:]
    state, total = env.reset()[1]["state_id"], 0
    assert q_values[0, state].max() == best
    for step in range(steps_left):
        _, reward, _, _, info = env.step(q_values[step, state].argmax())
        state, total = info["state_id"], total + reward
    assert total == best


def test_exact_regret_is_the_shortfall_where_nothing_is_random():
    regret = RegretCallback()
    agent = RLSVI(gym.make("DeepSea-v0", size=4), seed=0).learn(4 * 60, callback=regret)
    # The first episode knows no state, so it is uniform: 2 of 4 moves cost 0.0025, and 1 in 16 finds 1.
    assert regret.regrets[0] == pytest.approx(0.99 - (1 / 16 - 0.005))
    assert regret.regrets[-20:] == pytest.approx(
        [0.99 - e["r"] for e in agent.ep_info_buffer][-20:], abs=1e-6
    )


def test_exact_regret_counts_epsilon():
    regret = RegretCallback()
    LSVI(gym.make("DeepSea-v0", size=2, move_cost=0), epsilon=0.5, seed=0).learn(200, callback=regret)
    assert regret.regrets[-1] == pytest.approx(1 - 0.75**2)


def test_exact_regret_refuses_what_it_cannot_know():
    shifted = gym.wrappers.TransformObservation(gym.make("DeepSea-v0"), lambda x: x / 2, None)
    for agent, message in [
        (UCB("DeepSea-v0"), "fixed for an episode"),
        (RLSVI("LinearBandit-v0"), "finite environment"),
        (RLSVI(shifted), "own observations"),
    ]:
        with pytest.raises(ValueError, match=message):
            agent.learn(1, callback=RegretCallback())


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"env\.unwrapped\.model"):
        value_iteration(gym.make("DeepSea-v0"))
    with pytest.raises(ValueError, match="shape"):
        policy_value(GAMBLE, np.ones(2))
    with pytest.raises(ValueError, match="sum to 1"):
        policy_value(GAMBLE, np.ones((2, 2)))
