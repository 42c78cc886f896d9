"""With their defaults, the agents end with the best policy on tasks that tempt a heuristic into another."""

import gymnasium as gym
import numpy as np
import pytest
import small_tasks as tasks
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from gym_hardexplore import make
from sb3_ext import ApproxRNDDQN, IntrinsicRewardWrapper, make_agent
from sb3_ext.experiments.runs.evaluation import Player
from sb3_ext.experiments.sweeps.experiment import load_experiment

STEPS = 3000
DRAWS = (np.arange(1000, dtype="f") + 0.5) / 1000


@pytest.fixture(params=["approx-rnd", "bsp"])
def train(request, seed):
    return lambda env, steps=STEPS, **settings: make_agent(request.param, env, seed=seed, **settings).learn(
        steps
    )


def greedy(model, observations):
    return model.predict(np.array(observations, "f"), deterministic=True)[0]


def value_of(model, task):
    actions = greedy(model, np.eye(task.n_states))
    return task.policy_value(np.eye(task.action_space.n)[actions])


@pytest.mark.parametrize(
    ("make_task", "steps", "best"),
    [
        (tasks.stay, STEPS, 0.99 * 0.1 / 0.01),
        (tasks.retry, STEPS, -1 / (1 - 0.75 * 0.99)),
        (tasks.quit_or_pay, STEPS, 0),
        (tasks.gamble, STEPS, 0.99**7),
        (tasks.cliff, STEPS, -(1 - 0.99**5) / 0.01),
        (tasks.slip, 20_000, (0.495 / 0.505) ** 4 * 0.5 / 0.505),
        (tasks.laps, 20_000, 7.5 * 0.99**14 / (1 - 0.99**15)),
    ],
    ids=["stay", "retry", "quit", "gamble", "cliff", "slip", "laps"],
)
def test_a_tabular_task(train, make_task, steps, best):
    task = make_task()
    assert value_of(train(task, steps), task) == pytest.approx(best, abs=1e-6)


@pytest.mark.parametrize(("bet", "best"), [((30, 0.1, 0), 3), ((-100, 0.03, 2), 1)], ids=["jackpot", "ruin"])
def test_a_rare_outcome_counts_in_proportion(train, bet, best):
    task = tasks.gamble(*bet)  # in 3,000 steps, one sample in twenty has too few ruins to show them
    assert value_of(train(task, 3 * STEPS), task) == pytest.approx(0.99**7 * best)


def test_offer(train):
    takes = greedy(train(tasks.Offer()), DRAWS[:, None])
    value = (takes * DRAWS).mean() / (1 - 0.99 * (1 - takes.mean()))
    assert value > 0.98 * 0.877


def test_cue(train):
    assert (greedy(train(tasks.Cue()), DRAWS[:, None]) == (DRAWS > 0.5)).mean() > 0.95


def test_exploring_does_not_blame_one_action_for_a_hidden_time_limit(seed):
    """If the two actions took turns, one of them would always be the 20th, and would seem fatal."""
    model = make_agent("approx-rnd", task := tasks.Cue(), betas=[1e4], seed=seed).learn(1200)
    last_actions = model.replay_buffer.actions[219:1200:20]
    assert task.steps_in_all == 1200 and 0.2 < last_actions.mean() < 0.8


@pytest.mark.parametrize(("cost", "right"), [(1e4, 1), (1e7, 0)])
def test_penalty(train, cost, right):
    model = train(tasks.Penalty(cost, right))
    assert greedy(model, np.eye(4)).tolist() == [0, 1, 2, 3]
    values = model.q_values(np.eye(4, dtype="f"))
    assert values.max(1) == pytest.approx(right, abs=0.25) and (values[:, 4] < -cost / 10).all()


@pytest.mark.parametrize(("size", "bounds"), [(1, (500, 1)), (1e6, (np.inf, np.inf))], ids=["small", "huge"])
def test_late_flag(train, size, bounds):
    model = train(tasks.LateFlag(size, bounds))
    assert greedy(model, [[0, 0], [500, 0], [0, size], [500, size]]).tolist() == [0, 0, 1, 1]


def test_corridor(train):
    random = tasks.Corridor()
    random.reset(seed=0)
    for action in np.random.default_rng(0).integers(4, size=20 * STEPS):
        if any(random.step(action)[2:4]):
            random.reset()
    train(task := tasks.Corridor())
    assert task.arrivals >= random.arrivals / 20 > 5


def mean_return(model, env, episodes=20):
    env.reset(seed=0)
    return evaluate_policy(model, Monitor(env), episodes)[0]


@pytest.mark.parametrize(
    ("kind", "steps"), [(tasks.Stripes, 6000), (tasks.EndlessStripes, 6000), (tasks.Hall, 10_000)]
)
def test_cells_that_look_alike_are_walked_through(train, kind, steps):
    assert mean_return(train(kind(), steps), kind()) == 1


@pytest.mark.parametrize("lucky_step", [500, 5500])
def test_one_jackpot_does_not_flatten_the_other_rewards(train, lucky_step):
    assert mean_return(train(tasks.Quiz(lucky_step), 6000), tasks.Quiz(), 1) == 4


def test_a_large_wage_does_not_drown_a_small_reward(train):
    assert greedy(train(tasks.salary()), np.eye(6)).tolist() == [0, 1] * 3


def test_a_late_jackpot_does_not_blow_up_values_that_were_learnt():
    task = make("OracleMDP-v0", kind="jackpot", mapping_seed=3)
    model = make_agent("approx-rnd", task, seed=3).learn(5000)
    values = model.q_values(np.eye(10, dtype="f"))[1:]  # the first state holds the jackpot
    np.testing.assert_allclose(values, task.unwrapped.optimal_q_values()[1:], rtol=0.4)


def test_a_free_action_does_not_beat_a_goal_that_costs_to_reach(train):
    assert mean_return(train(tasks.CostlyMoves(), 10_000), tasks.CostlyMoves(), 1) == pytest.approx(0.9)


def test_a_better_goal_that_appears_later_is_taken(train):
    assert mean_return(train(tasks.BetterGoal(2000), 12_000), tasks.BetterGoal(), 1) == 2


def test_a_memory_stays_in_use_however_long_training_goes_on(seed):
    model = make_agent("approx-rnd", tasks.CueThenNoise(), memory=True, seed=seed)
    for _ in range(3):
        assert mean_return(model.learn(4000, reset_num_timesteps=False), tasks.CueThenNoise(), 100) >= 0.95


def test_a_memory_does_not_learn_luck_by_heart():
    task = make("OracleMDP-v0", kind="skewed")
    player = Player(make_agent("approx-rnd", task, memory=True, seed=0).learn(5000), task)
    assert player.optimality(task.unwrapped) >= 0.9


def test_a_good_model_stays_good_when_it_trains_on_without_its_buffer(seed, tmp_path):
    task = "MiniGrid-DoorKey-5x5-v0"
    make_agent("approx-rnd", task, seed=seed).learn(12_000).save(tmp_path / "model")
    model = ApproxRNDDQN.load(tmp_path / "model", make(task))
    assert mean_return(model.learn(2000, reset_num_timesteps=False), make(task)) > 0.95


def test_values(train):
    task = tasks.quit_or_pay(10)
    values = train(task).q_values(np.eye(6, dtype="f"))
    assert values[0] == pytest.approx([0, 4.61], abs=0.15)
    np.testing.assert_allclose(values, task.optimal_q_values(), atol=0.05 * 10)


def test_values_of_a_task_whose_returns_lie_between_0_and_1(train):
    task = tasks.tabular([[(tasks.END, 0.25), (1, 0)], [(0, 0), (2, 0)], [(2, 0), (tasks.END, 1)]])
    np.testing.assert_allclose(train(task).q_values(np.eye(3, dtype="f")), task.optimal_q_values(), atol=0.03)


@pytest.mark.parametrize("agent", ["wrapper", "ppo-rnd"])
def test_a_bonus_does_not_pay_for_staying_alive(agent, seed):
    env = make_vec_env(tasks.NearGoal)
    if agent == "wrapper":
        model = PPO("MlpPolicy", IntrinsicRewardWrapper(env), seed=seed, device="cpu")
    else:
        model = make_agent(agent, env, seed=seed)
    assert evaluate_policy(model.learn(STEPS), Monitor(tasks.NearGoal()), 1)[0] == 1


def test_the_demo_ends_with_the_optimal_return():
    (spec,) = [run.spec for run in load_experiment("demo").runs if run.spec.agent == "approx-rnd"]
    model = ApproxRNDDQN("MlpPolicy", gym.make(spec.env_id), seed=spec.seed).learn(spec.budget.steps)
    assert evaluate_policy(model, model.get_env(), 1)[0] == 11


def test_a_sample_of_the_oracle_suite():
    """The whole suite allows one miss in twenty, so a sample of it allows one too."""
    sample = {
        "approx-rnd": ("slippery", "lottery", "endless"),
        "bsp": ("traps", "noisy", "loops"),
        "rnd": ("hurried",),
        "dqn": ("costs",),
    }
    scores = []
    for agent, kinds in sample.items():
        for kind in kinds:
            env = gym.make("OracleMDP-v0", kind=kind, mapping_seed=100)
            model = make_agent(agent, env, seed=100).learn(5000)
            scores.append(env.unwrapped.optimality(greedy(model, np.eye(10))))
    worst, second_worst, *_ = sorted(scores)
    assert worst >= 0.9 and second_worst >= 0.95


@pytest.mark.parametrize("kind", ["aimed", "agreeing"])
def test_the_best_of_very_many_actions(train, kind, seed):
    env = gym.make("OracleMDP-v0", kind=kind, mapping_seed=seed)
    assert env.unwrapped.optimality(greedy(train(env, 5000), np.eye(3))) >= 0.95


@pytest.mark.parametrize("kind", [tasks.Aim, tasks.Dials])
def test_actions_are_fine_and_are_chosen_together(train, kind):
    assert mean_return(train(kind(), 4000), kind(), 1) >= 0.95
